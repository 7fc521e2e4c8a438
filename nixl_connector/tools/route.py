"""Options and start-up of `nixl-connector route`."""

import argparse
import asyncio
import logging
import resource
import signal
from pathlib import Path
from typing import Any

from aiohttp import web

from nixl_connector import values
from nixl_connector.errors import CommandError
from nixl_connector.router.app import MAX_IN_FLIGHT, Router
from nixl_connector.router.errors import is_shortage
from nixl_connector.router.fleet import Fleet, Settings
from nixl_connector.router.pool import Pool
from nixl_connector.tools import arguments, engine_list
from nixl_connector.trust import Address

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_S = 25  # Within the 30 s that Kubernetes and Slurm allow between SIGTERM and SIGKILL.
STUCK_TIMEOUT_S = 45  # Longer than a lease, for which a hung peer can keep a healthy engine from stepping.
REQUEST_TIMEOUT_S = 3600
MAX_TIMEOUT_S = 7 * 24 * 3600
SHORTAGE_LOG_INTERVAL_S = 10

EXAMPLES = """\
  nixl-connector route --prefill 10.0.0.1:8100 --decode 10.0.0.2:8200
  nixl-connector route --prefill p1:8100 --prefill p2:8100 --decode d1:8200 --host 0.0.0.0
  nixl-connector route --prefill p1:8100 --decode d1:8200 --enable-admin
  nixl-connector route --prefill dns+prefill:8000 --decode dns+decode:8000 --host 0.0.0.0
  nixl-connector route --engines-file engines.txt
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for side in ("prefill", "decode"):
        parser.add_argument(
            f"--{side}",
            metavar="URL",
            nargs="+",
            action=engine_list.AppendEntries,
            help=f"a {side} engine, or dns+NAME:PORT for one at each address of a name; repeat for more",
        )
    parser.add_argument(
        "--engines-file",
        metavar="FILE",
        type=Path,
        help="lines of `prefill URL` or `decode URL`, which may change while the router runs",
    )
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=arguments.port, default=8000, help="(default: %(default)s)")
    parser.add_argument(
        "--dispatch",
        type=str.lower,
        choices=("concurrent", "sequential"),
        default="concurrent",
        help="send both legs at once, hiding the transfer behind the prefill, or one after the other "
        "(default: %(default)s)",
    )
    for side in ("prefill", "decode"):
        parser.add_argument(
            f"--{side}-dp-size",
            metavar="N",
            type=arguments.whole_number(1, 1024),
            help=f"data-parallel ranks of each {side} engine (default: read from its /metrics)",
        )
    parser.add_argument(
        "--no-affinity",
        action="store_true",
        help="pick engines by load alone, and not by the prefixes that they have",
    )
    parser.add_argument(
        "--skip-prefill-below",
        metavar="TOKENS",
        type=arguments.whole_number(0, 2**20, k=1024),
        default=0,
        help="let the decode engine compute a prompt of which it lacks fewer tokens than this (default: off)",
    )
    for flag, default_s, meaning in (
        ("--stuck-timeout", STUCK_TIMEOUT_S, "an engine that makes no progress for this long loses its work"),
        ("--request-timeout", REQUEST_TIMEOUT_S, "longest wait for an answer, or for a stream's next event"),
        ("--shutdown-timeout", SHUTDOWN_TIMEOUT_S, "how long requests may finish after SIGTERM"),
    ):
        parser.add_argument(
            flag,
            metavar="SECONDS",
            type=arguments.argument(values.seconds(0.1, MAX_TIMEOUT_S)),
            default=default_s,
            help=f"{meaning} (default: %(default)s)",
        )
    parser.add_argument(
        "--trace-ratio",
        metavar="RATIO",
        type=arguments.argument(values.number(0, 1)),
        default=1,
        help="share of the requests without a traceparent that engines trace, if they export traces; "
        "0 adds no header (default: %(default)s)",
    )
    parser.add_argument(
        "--max-body-mib",
        metavar="N",
        type=arguments.whole_number(1, 4096),
        default=64,
        help="largest request body (default: %(default)s)",
    )
    parser.add_argument(
        "--enable-admin",
        action="store_true",
        help="let any client reset, pause, resume and set the weight version of all engines",
    )


def build_router(args: argparse.Namespace) -> Router:
    if args.skip_prefill_below and args.no_affinity:
        raise CommandError(
            "--skip-prefill-below needs the prefixes that --no-affinity ignores; leave one out"
        )
    flagged = {side: getattr(args, side) or [] for side in engine_list.SIDES}
    engines = engine_list.EngineList(flagged, args.engines_file, Address(args.host, args.port))
    settings = Settings(
        concurrent=args.dispatch == "concurrent",
        affinity=not args.no_affinity,
        skip_prefill_below_tokens=args.skip_prefill_below,
        stuck_timeout_s=args.stuck_timeout,
        request_timeout_s=args.request_timeout,
        trace_ratio=args.trace_ratio,
        max_body_mib=args.max_body_mib,
        enable_admin=args.enable_admin,
    )
    prefill, decode = Pool("prefill", args.prefill_dp_size), Pool("decode", args.decode_dp_size)
    max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return Router(Fleet(engines, prefill, decode, settings), max_descriptors)


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # Each request takes three sockets, and the usual soft limit is 1024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    asyncio.run(_serve(build_router(args), args.host, args.port, args.shutdown_timeout))
    return 0


class _ShortageLog:
    """asyncio logs a traceback for each connection that it cannot accept. This logs a line now and then."""

    def __init__(self) -> None:
        self._next_at = float("-inf")

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not is_shortage(context.get("exception")):
            loop.default_exception_handler(context)
        elif loop.time() >= self._next_at:
            self._next_at = loop.time() + SHORTAGE_LOG_INTERVAL_S
            logger.warning("cannot accept clients: %s. Raise `ulimit -n`", context["exception"].strerror)


async def _serve(router: Router, host: str, port: int, shutdown_timeout_s: float) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, router.fleet.relist_now.set)
    loop.set_exception_handler(_ShortageLog())
    runner = router.runner(shutdown_timeout_s)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            raise CommandError(
                f"cannot listen on {host!r} port {port}: {error.strerror or error}. Change --host or --port."
            ) from None
        logger.info("serving on %s", arguments.http_url(host, port))
        if router.max_in_flight < MAX_IN_FLIGHT:
            logger.info("`ulimit -n` allows %d requests in flight", router.max_in_flight)
        await stopping.wait()
        logger.info("stopping once requests in flight are done, in %g s at most", shutdown_timeout_s)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.
    finally:
        await runner.cleanup()
