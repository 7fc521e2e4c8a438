"""Options and main loop of `nixl-connector up`."""

import argparse
import contextlib
import dataclasses
import os
import secrets
import shlex
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.errors import CommandError
from nixl_connector.tools import arguments, host, launcher, vllm_args
from nixl_connector.tools.launcher import Launch
from nixl_connector.tools.process import POLL_S, Server
from nixl_connector.tools.up.demo import run_demo
from nixl_connector.tools.up.progress import wait_showing_progress

DEFAULT_PORT = 8000
SIDES = ("prefill", "decode")
# Variables that the launcher sets, but for which a value that the user has exported wins.
USER_MAY_SET = ("CUDA_DEVICE_ORDER", *host.cpu_environment())
_ARGUMENT_FLAGS = ("--prefill-args", "--decode-args", "--vllm-args")

UNKNOWN_OPTION_HINT = "Put vLLM's own options after --, as in: up MODEL -- --max-model-len 4096"
EXAMPLES = """\
  nixl-connector up HuggingFaceTB/SmolLM2-135M-Instruct --demo
  nixl-connector up MODEL --prefill 2 --decode 1 --decode-tp 2 --gpus 0,1,2,3
  nixl-connector up MODEL --prefill-args "--max-num-batched-tokens 8192" -- --max-model-len 32768
  nixl-connector up MODEL --prefill 3 --share-prefixes
  nixl-connector up MODEL --router vllm-router --dry-run
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.whole_number(1, 256)
    add_vllm_words = partial(add, metavar="ARGS", type=_split, action="extend")
    add("model", metavar="MODEL", help="a model name or path, as for `vllm serve`")
    for side in SIDES:
        add(f"--{side}", metavar="N", type=count, default=1, help=f"{side} engines (default: 1)")
        add(f"--{side}-tp", metavar="N", type=count, help="tensor-parallel size of each (default: 1)")
        add_vllm_words(f"--{side}-args", help="more vLLM arguments for them")
    add_vllm_words("--vllm-args", help="for both sides; or put them after --")
    add("--gpus", metavar="IDS", type=_gpu_ids, help="such as 0,1 or 0-3; shared if too few (default: all)")
    add(
        "--share-prefixes", action="store_true", help="let every engine load prefixes that another has cached"
    )
    add("--host", default="127.0.0.1", help="the router's address (default: %(default)s)")
    add(
        "--port", type=arguments.port, help=f"the router's port (default: {DEFAULT_PORT}, or else a free one)"
    )
    routers = ("nixl-connector", "vllm-router")
    add("--router", type=str.lower, choices=routers, default=routers[0], help="(default: %(default)s)")
    add(
        "--enable-admin",
        action="store_true",
        help="switch on the router's and engines' reset and pause routes",
    )
    add(
        "--log-dir", metavar="DIR", type=Path, help="for one log per server (default: a new temporary folder)"
    )
    seconds = arguments.whole_number(1, 86400)
    add("--start-timeout", metavar="SECONDS", type=seconds, default=3600, help="(default: %(default)s)")
    add("--demo", action="store_true", help="send one request and show the KV that moved")
    add("--once", action="store_true", help="like --demo, then exit")
    add("--dry-run", action="store_true", help="print the commands instead of running them")


def prepare(words: Sequence[str]) -> list[str]:
    """Joins `--decode-args --enforce-eager` with "=", or argparse would take the value for an option."""
    prepared = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            prepared.append(f"--vllm-args={shlex.join(remaining)}")
        elif word in _ARGUMENT_FLAGS:
            prepared.append(f"{word}={next(remaining, '')}")
        else:
            prepared.append(word)
    return prepared


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error} in {text!r}") from None


def _gpu_ids(text: str) -> list[str]:
    ids: list[str] = []
    for word in text.replace(",", " ").split():
        first, _, last = word.partition("-")
        if word.isdecimal() or first in ("GPU", "MIG"):
            ids.append(word)
        elif first.isdecimal() and last.isdecimal() and int(first) <= int(last) < 1024:
            ids += map(str, range(int(first), int(last) + 1))
        else:
            raise argparse.ArgumentTypeError(f"{word!r} is not a GPU's index or UUID, or a range such as 0-3")
    return list(dict.fromkeys(ids))


def run(args: argparse.Namespace) -> int:
    engines = _plan_engines(args)
    router = launcher.plan_router(args.router, engines, args.host, _port(args), admin=args.enable_admin)
    waves = [*launcher.in_waves(engines), [router]]
    if args.dry_run:
        print(_as_script(waves))
        return 0
    if args.router == "vllm-router" and host.installed_version("vllm-router") is None:
        raise CommandError("vllm-router is not installed here. Run `pip install vllm-router`.")

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    log_dir = (args.log_dir or Path(tempfile.mkdtemp(prefix="nixl-connector-"))).expanduser()
    console.print(f"Starting {args.prefill} prefill and {args.decode} decode. Logs are in {log_dir}")
    wait = partial(wait_showing_progress, timeout_s=args.start_timeout, console=console)
    with (
        _ending_like_ctrl_c(signal.SIGTERM, signal.SIGHUP),
        launcher.running(waves, log_dir, wait) as servers,
    ):
        if args.demo or args.once:
            print(f"\n{_demo(engines, router, servers)}\n", flush=True)
        if not args.once:
            print(f"Serving the OpenAI API at {router.url}/v1 until Ctrl-C.", flush=True)
            _watch(servers)
    return 0


@contextlib.contextmanager
def _ending_like_ctrl_c(*numbers: signal.Signals) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                restore.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


def _plan_engines(args: argparse.Namespace) -> list[Launch]:
    sides = []
    for name in SIDES:
        tp, own = getattr(args, f"{name}_tp"), getattr(args, f"{name}_args")
        arguments = [*(args.vllm_args or []), *(own or []), *([vllm_args.TP, str(tp)] if tp else [])]
        sides.append(launcher.Side(name, getattr(args, name), arguments))
    gpus = _gpus(args, wanted=sum(side.engines * side.workers_per_engine for side in sides))
    env = {name: os.environ[name] for name in USER_MAY_SET if name in os.environ}
    if args.enable_admin:
        env["VLLM_SERVER_DEV_MODE"] = "1"
    if not args.dry_run:
        env[SECRET_VARIABLE] = os.environ.get(SECRET_VARIABLE) or secrets.token_hex(32)
    engines = launcher.plan_engines(args.model, sides, gpus)
    if args.share_prefixes:
        engines = launcher.sharing_prefixes(engines)
    return [dataclasses.replace(engine, env={**engine.env, **env}) for engine in engines]


def _gpus(args: argparse.Namespace, wanted: int) -> list[str] | None:
    """The GPUs to use, or None for a CPU build. A dry run that finds none assumes as many as it wants."""
    version = host.installed_version("vllm")
    if args.dry_run and args.gpus:
        return list(args.gpus)
    if version is None and not args.dry_run:
        raise CommandError(
            "vLLM is not installed beside nixl-connector. Install nixl-connector into the environment "
            "that has vLLM, or run `make demo` in a clone to get a CPU build."
        )
    if version is not None and host.is_cpu_build(version):
        if args.gpus:
            raise CommandError(f"--gpus was given, but vLLM {version} is a CPU build")
        return None
    gpus: list[str] = args.gpus or host.visible_gpus()
    if not gpus and not args.dry_run:
        raise CommandError(f"vLLM {version} needs a GPU, and nvidia-smi shows none. Name yours with --gpus.")
    return gpus or [str(index) for index in range(wanted)]


def _port(args: argparse.Namespace) -> int:
    """The router's port, checked here so that a taken one is refused before the engines load."""
    port: int = args.port or DEFAULT_PORT
    if args.dry_run:
        return port
    if args.port is None and host.bind_error(args.host, port):
        port = host.free_port()
    if error := host.bind_error(args.host, port):
        raise CommandError(f"cannot listen on {args.host!r} port {port}: {error}. Change --host or --port.")
    return port


def _as_script(waves: Sequence[Sequence[Launch]]) -> str:
    """The launch as a shell script. It makes the secret when it runs, so that none is ever printed."""
    lines = [f'export {SECRET_VARIABLE}="${{{SECRET_VARIABLE}:-$(openssl rand -hex 32)}}"']
    for wave in waves:
        for launch in wave:
            env = " ".join(f"{name}={shlex.quote(value)}" for name, value in launch.env.items())
            command = " \\\n  ".join(filter(None, [env, shlex.join(launch.command)]))
            lines += ["", f"# {launch.name}", f"{command} &"]
        lines.append("")
        if wave is not waves[-1]:
            lines += [f"until curl -sf {launch.url}/health; do sleep 1; done" for launch in wave]
    return "\n".join([*lines, "wait"])


def _demo(engines: Sequence[Launch], router: Launch, servers: Sequence[Server]) -> str:
    decoders = [engine for engine in engines if engine.side == "decode"]
    keys = [*vllm_args.take(decoders[0].command, "--api-key")[0], os.environ.get("VLLM_API_KEY")]
    try:
        return run_demo(router.url, [engine.url for engine in decoders], keys[0])
    except CommandError:
        for server in servers:
            server.raise_if_dead()  # A server's death explains more than the failed request does.
        raise


def _watch(servers: Sequence[Server]) -> None:
    """Returns on Ctrl-C, and raises if a server dies first."""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            for server in servers:
                server.raise_if_dead()
            time.sleep(POLL_S)
