"""`nixl-connector conformance`: its options, its two processes, and what it leaves behind."""

import argparse
import logging
import os
import time
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from nixl_connector import config
from nixl_connector.errors import CommandError, SetupError
from nixl_connector.log import log
from nixl_connector.tools.arguments import address, list_of, one_of
from nixl_connector.tools.channel import NoAnswer, trust_for
from nixl_connector.tools.conformance.cases import SECTIONS
from nixl_connector.tools.conformance.results import Results, Verdict
from nixl_connector.tools.host import installed_version
from nixl_connector.tools.listeners import sending_host
from nixl_connector.tools.rpc import Remote, RemoteError
from nixl_connector.trust import Address, Trust

EXAMPLES = """\
  nixl-connector conformance                                      everything, on this host
  nixl-connector conformance --sections tp,mla --paths staged
  nixl-connector conformance --device cuda --listen 10.0.0.1:7700    on the prefill host
  nixl-connector conformance --device cuda --peer 10.0.0.1:7700      on the decode host
"""

PATHS = ("direct", "staged", "host")
MAX_FAILURES_IN_A_ROW = 10  # On a dead link each takes a timeout.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=("cpu", "cuda"),
        default="cpu",
        help="of the caches (default: cpu)",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--listen", type=address, metavar="HOST:PORT", help="be the sending host of --peer runs"
    )
    mode.add_argument(
        "--peer", type=address, metavar="HOST:PORT", help="receive from the host that listens there"
    )
    for name, options, default in (
        ("sections", SECTIONS, "all"),
        ("paths", (*PATHS, "auto"), "all but auto"),
    ):
        text = f"some of {', '.join(options)} (default: {default})"
        parser.add_argument(
            f"--{name}", type=list_of(one_of(options)), action="extend", metavar="LIST", help=text
        )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("conformance.json"),
        metavar="FILE",
        help="for the results (default: conformance.json)",
    )


def run(args: argparse.Namespace) -> int:
    if installed_version("torch") is None:
        raise CommandError("the caches are torch tensors. Run this where vLLM is, or `pip install torch`.")
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")  # Every engine that a case stops is an error to NIXL.
    os.environ.setdefault("UCX_LOG_LEVEL", "error")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    log.setLevel(logging.ERROR)  # Refusals are expected, and each case reports its own trouble.
    try:
        if args.listen:
            _listen(args.listen, args.device)
        return _check(args)
    except SetupError as error:
        raise CommandError(str(error)) from None


def _listen(listen: Address, device: str) -> None:
    trust = trust_for(listen)
    _require(device)
    from nixl_connector.tools.conformance.listener import serve

    serve(listen, trust, device)


def _check(args: argparse.Namespace) -> int:
    results, started_at = Results(), time.monotonic()
    _save(results, args.output)  # So that a bad path shows now, and no earlier pass outlives a crash.
    with sending_host("conformance", args.peer, args.device, lambda: _require(args.device)) as (
        remote,
        trust,
    ):
        try:
            results.setting = _setting(args, remote)
            _run_cases(args, remote, trust, results)
        except (NoAnswer, RemoteError) as error:
            results.error = f"lost the sending process at {remote.address}: {error}"
    results.seconds = round(time.monotonic() - started_at, 1)
    results.passed = not results.error and all(verdict.passed for verdict in results.cases)
    _save(results, args.output)
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(results.matrix())
    for text in (*results.summary(), f"The results are in {args.output}."):
        console.print(text, soft_wrap=True)
    if results.error:
        raise CommandError(results.error)
    return 0 if results.passed else 1


def _run_cases(args: argparse.Namespace, remote: Remote, trust: Trust, results: Results) -> None:
    from nixl_connector.tools.conformance.runner import Runner

    runner, console = Runner(remote, trust, args.device), Console(stderr=True, highlight=False)
    sections, paths = dict.fromkeys(args.sections or SECTIONS), dict.fromkeys(args.paths or PATHS)
    total = len(paths) * sum(len(SECTIONS[section].cases) for section in sections)
    columns = ("{task.description:<20}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)
        for section in sections:
            if not console.is_terminal:
                console.print(f"{len(results.cases)}/{total} {section}")
            for path in paths:
                progress.update(task, description=f"{section}, {path}")
                for verdict in runner.run(section, SECTIONS[section].cases, config.TransferPath(path)):
                    results.cases.append(verdict)
                    progress.advance(task)
                    if _is_hopeless(results.cases):
                        results.error = f"gave up after {MAX_FAILURES_IN_A_ROW} failures in a row"
                        return


def _is_hopeless(verdicts: list[Verdict]) -> bool:
    latest = verdicts[-MAX_FAILURES_IN_A_ROW:]
    return len(latest) == MAX_FAILURES_IN_A_ROW and not any(verdict.passed for verdict in latest)


def _require(device: str) -> None:
    import torch  # Late, as is all that needs it: it takes seconds, which `--help` and bad input must not.

    if device == "cuda" and not torch.cuda.is_available():
        raise CommandError(
            "--device cuda needs a GPU and a CUDA build of torch. See `nixl-connector doctor`."
        )


def _setting(args: argparse.Namespace, remote: Remote) -> dict[str, str]:
    from nixl_connector.testing.model_less.engine import device_name

    return {
        **{name: installed_version(name) or "" for name in ("nixl-connector", "nixl", "torch")},
        "sender": str(args.peer or "this host"),
        **remote.call("describe"),
        "receiver_device": args.device,
        "receiver_device_name": device_name(args.device),
        **{name: os.environ.get(name, "") for name in ("UCX_TLS", "UCX_NET_DEVICES")},
    }


def _save(results: Results, file: Path) -> None:
    try:
        file.write_bytes(results.json())
    except OSError as error:
        raise CommandError(f"cannot write {file}: {error.strerror}. Give another --output.") from None
