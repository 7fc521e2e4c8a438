"""`nixl-connector speedtest`: its options, its two processes, and what it leaves behind."""

import argparse
import os
import time
from contextlib import closing
from pathlib import Path
from typing import NoReturn

import msgspec

from nixl_connector.config import TransferPath
from nixl_connector.errors import CommandError, SetupError
from nixl_connector.tools.arguments import address, list_of, one_of, whole_number
from nixl_connector.tools.channel import NoAnswer, trust_for
from nixl_connector.tools.host import installed_version
from nixl_connector.tools.listeners import say_ready, sending_host
from nixl_connector.tools.rpc import Listener, RemoteError
from nixl_connector.tools.speedtest import report
from nixl_connector.tools.speedtest.cells import BLOCK_TOKENS, GEOMETRIES, MAX_TOKENS, matrix
from nixl_connector.tools.speedtest.results import Results
from nixl_connector.trust import Address

EXAMPLES = """\
  nixl-connector speedtest                           from the first GPU to the last
  nixl-connector speedtest --geometries gqa-tp8 --tokens 32k --paths direct,staged
  nixl-connector speedtest --listen 10.0.0.1:7700    on the prefill host
  nixl-connector speedtest --peer 10.0.0.1:7700      on the decode host
"""

DEFAULT_TOKENS = {"cpu": [256], "cuda": [256, 8192]}
MAX_RUNS = 100
PATHS = [path.value for path in TransferPath]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group()
    add("--device", type=str.lower, choices=DEFAULT_TOKENS, help="of the cache (default: cuda, given a GPU)")
    for flag, text in (("--listen", "be the source of --peer runs"), ("--peer", "be that source's target")):
        mode.add_argument(flag, type=address, metavar="HOST:PORT", help=text)
    for flag, parse, text in (
        ("--geometries", one_of(GEOMETRIES), f"some of {', '.join(GEOMETRIES)} (default: all)"),
        ("--tokens", _tokens, "to hand over (default: 256,8k on a GPU, else 256)"),
        ("--paths", one_of(PATHS), f"some of {', '.join(PATHS)} (default: auto)"),
    ):
        add(flag, type=list_of(parse), action="extend", metavar="LIST", help=text)
    add("--runs", type=whole_number(1, MAX_RUNS), default=5, metavar="N", help="of a cell (default: 5)")
    add("--output", type=Path, default="speedtest.json", metavar="FILE", help="(default: speedtest.json)")


def run(args: argparse.Namespace) -> int:
    if installed_version("torch") is None:
        raise CommandError("the caches are torch tensors, and torch is not installed. `pip install torch`.")
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")  # Every engine that a cell stops is an error to NIXL.
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # As in vLLM's workers.
    if where := args.listen or args.peer:
        trust_for(where)  # A missing secret shows before the seconds that torch takes to import.
    try:
        if args.listen:
            _listen(args.listen, _choose_device(args.device))
        return _measure_and_save(args)
    except SetupError as error:
        raise CommandError(str(error)) from None


def _listen(listen: Address, device: str) -> NoReturn:
    from nixl_connector.tools.speedtest.side import Side

    trust = trust_for(listen)
    listener = Listener(listen, trust, "speedtest")
    source = Side(device, trust, listener.channel.reactor.wake, listener.channel.address.host, receives=False)
    say_ready("speedtest", listen)
    listener.serve(source, source.close)


def _measure_and_save(args: argparse.Namespace) -> int:
    results, started_at = Results(), time.monotonic()
    _save(results, args.output)  # So that a bad path shows now, and no earlier result outlives a crash.
    try:
        _measure(args, results)
        results.passed = True
    except CommandError as error:
        results.error = str(error)
        raise
    finally:
        results.seconds = round(time.monotonic() - started_at, 1)
        _save(results, args.output)
    _say(f"Every run brought the right bytes. The results are in {args.output}.")
    return 0


def _measure(args: argparse.Namespace, results: Results) -> None:
    device = _choose_device(args.device)
    from nixl_connector.handoff.data.io import TransportError
    from nixl_connector.tools.speedtest.runner import Runner
    from nixl_connector.transport.worker import batching

    cells = matrix(
        args.geometries or [*GEOMETRIES], args.tokens or DEFAULT_TOKENS[device], args.paths or ["auto"]
    )
    with (
        sending_host("speedtest", args.peer, device) as (remote, trust),
        closing(Runner(remote, trust, device)) as runner,
    ):
        stage = "starting"
        try:
            results.setting = runner.open(cells)
            _say(*report.setting_lines(results.setting))
            stage = "measuring the constants"
            results.constants = runner.constants()
            _say(*report.constant_lines(results.constants))
            _say(report.SPEED_HEADING)
            for cell in cells:
                stage = str(cell)
                results.rows.append(runner.measure(cell, args.runs))
                print(report.speed_line(results.rows[-1]), flush=True)
                _save(results, args.output)
        except (CommandError, RemoteError, SetupError) as error:
            raise CommandError(f"{stage}: {error}") from None
        except NoAnswer as error:
            raise CommandError(f"{stage}: lost the source at {remote.address}: {error}") from None
        except TransportError as error:
            raise CommandError(f"{stage}: NIXL failed ({error}). See `nixl-connector doctor`.") from None
    _say(report.CPU_HEADING, *map(report.cpu_line, results.rows))
    if device == "cuda" and batching.VARIABLE not in results.setting["source"]:  # Or the setting has said it.
        batched = sum(row.batched_copies for row in results.rows)
        _say(f"NIXL's batched copies were on for our hand-offs in {batched} of {len(results.rows)} cells.")


def _choose_device(chosen: str | None) -> str:
    import torch  # Late, as is all that needs it: it takes seconds, which `--help` and bad input must not.

    if chosen != "cpu" and torch.cuda.is_available():
        return "cuda"
    if chosen == "cuda":
        raise CommandError("torch sees no GPU. Install a CUDA build of it, or give --device cpu.")
    return "cpu"


def _tokens(text: str) -> int:
    if (tokens := whole_number(BLOCK_TOKENS, MAX_TOKENS, k=1024)(text)) % BLOCK_TOKENS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a multiple of {BLOCK_TOKENS}, a block's tokens")
    return tokens


def _say(*lines: str) -> None:
    print("", *lines, sep="\n", flush=True)


def _save(results: Results, file: Path) -> None:
    try:
        file.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")
    except OSError as error:
        raise CommandError(f"cannot write {file}: {error.strerror}. Give another --output.") from None
