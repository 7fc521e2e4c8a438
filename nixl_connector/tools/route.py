"""Options and start-up of `nixl-connector route`."""

import argparse
import asyncio
import logging
import re
import resource
import signal
from itertools import pairwise
from typing import Any

from aiohttp import web
from yarl import URL

from nixl_connector import hosts
from nixl_connector.errors import CommandError
from nixl_connector.router.app import Router
from nixl_connector.router.dispatch import Fleet
from nixl_connector.router.pool import Pool
from nixl_connector.tools import arguments
from nixl_connector.trust import LOOPBACK, WILDCARDS, Address

logger = logging.getLogger(__name__)

DRAIN_S = 25  # Within the 30 s that Kubernetes and Slurm allow between SIGTERM and SIGKILL.
_Place = tuple[str, int | None, str]  # A host, a port and a path.

EXAMPLES = """\
  nixl-connector route --prefill 10.0.0.1:8100 --decode 10.0.0.2:8200
  nixl-connector route --prefill p1:8100 --prefill p2:8100 --decode d1:8200 --host 0.0.0.0
  nixl-connector route --prefill p1:8100 --decode d1:8200 --enable-admin
"""


class _Engines(argparse.Action):
    """Collects the URLs of one side."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, words: Any, flag: str | None = None
    ) -> None:
        for before, word in pairwise(words):
            is_local = re.fullmatch(r"(localhost|127\.0\.0\.1)?[-:,\d]+", before)
            if word.lower() == "none" or (word.isdecimal() and not is_local):
                raise argparse.ArgumentError(
                    self,
                    f"{word!r} looks like vllm-router's bootstrap port, which is not needed. Leave it out, "
                    f"or give another engine its own {flag}",
                )
        try:
            urls = [url for word in words for url in arguments.server_urls(word)]
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *urls])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for side in ("prefill", "decode"):
        parser.add_argument(
            f"--{side}",
            metavar="URL",
            nargs="+",
            action=_Engines,
            required=True,
            help=f"a {side} engine; repeat for more",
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
    prefill, decode = (list(dict.fromkeys(side)) for side in (args.prefill, args.decode))
    places = {url: _places(url) for url in prefill + decode}
    of_decode = set().union(*(places[url] for url in decode))
    if both := [url for url in prefill if places[url] & of_decode]:
        raise CommandError(f"{both[0]} is given as both --prefill and --decode; an engine serves one side")
    if own := [url for url in places if _is_own(places[url], args.host, args.port)]:
        raise CommandError(f"{own[0]} is the router's own address; give the router another --port")
    fleet = Fleet(
        prefill=Pool("prefill", prefill, args.prefill_dp_size),
        decode=Pool("decode", decode, args.decode_dp_size),
        concurrent=args.dispatch == "concurrent",
    )
    return Router(fleet, max_body_mib=args.max_body_mib, enable_admin=args.enable_admin)


def _places(url: str) -> set[_Place]:
    """Where a URL leads, so that two spellings of one engine compare equal. A name may not resolve yet."""
    parsed = URL(url)
    host = parsed.host or ""
    found = hosts.resolve(host) or [host]
    return {(LOOPBACK if ip in WILDCARDS else ip, parsed.port, parsed.path) for ip in found}


def _is_own(places: set[_Place], host: str, port: int) -> bool:
    ips = {ip for ip, their_port, _ in places if their_port == port and Address(ip, 0).ip is not None}
    if host in ("", *WILDCARDS):
        return any(map(hosts.is_own, ips))
    return bool(ips and ips & set(hosts.resolve(host)))


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # Each request takes three sockets, and the usual soft limit is 1024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    asyncio.run(_serve(build_router(args), args.host, args.port))
    return 0


async def _serve(router: Router, host: str, port: int) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    runner = router.runner(shutdown_timeout_s=DRAIN_S)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            raise CommandError(
                f"cannot listen on {host!r} port {port}: {error.strerror or error}. Change --host or --port."
            ) from None
        logger.info("serving on %s", arguments.http_url(host, port))
        await stopping.wait()
        logger.info("stopping once requests in flight are done, in %d s at most", DRAIN_S)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.
    finally:
        await runner.cleanup()
