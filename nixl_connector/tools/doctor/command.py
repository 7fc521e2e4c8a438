"""`nixl-connector doctor`: its options, and the order of its checks."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from nixl_connector.config import Settings
from nixl_connector.errors import CommandError
from nixl_connector.tools import arguments, channel, engine_list
from nixl_connector.tools.doctor import findings, peers, software, transfer_config
from nixl_connector.tools.doctor.findings import Finding, Status
from nixl_connector.tools.doctor.fleet import checks as fleet
from nixl_connector.tools.doctor.fleet.api import KEY_VARIABLE
from nixl_connector.tools.doctor.hardware import check_hardware
from nixl_connector.tools.doctor.links import Links
from nixl_connector.tools.doctor.machine import Machine
from nixl_connector.tools.host import installed_version, is_cpu_build
from nixl_connector.trust import Address

EXAMPLES = """\
  nixl-connector doctor                           this host, in the engine's environment
  nixl-connector doctor --peer 10.0.0.1:5600      and the link from that engine
  nixl-connector doctor --peer 10.0.0.1:5600 --peer 10.0.0.2:5600    and whether the two match
  nixl-connector doctor --config '{"backends": ["LIBFABRIC"]}' --json
  nixl-connector doctor --prefill p1:8100 p2:8100 --decode d1:8200   a whole fleet, from any host
"""

MAX_PEERS = 2
MAX_CONFIG_CHARS = 65_536


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peer",
        type=arguments.address,
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="the side channel of an engine that runs this connector; twice to compare two",
    )
    parser.add_argument(
        "--config",
        type=_config,
        default={},
        metavar="JSON",
        help="the engine's --kv-transfer-config, or only its kv_connector_extra_config",
    )
    for side in engine_list.SIDES:
        parser.add_argument(
            f"--{side}",
            metavar="URL",
            nargs="+",
            action=engine_list.AppendEntries,
            default=[],
            help=f"a {side} engine's HTTP API: check the fleet, and not this host",
        )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    if len(args.peer) > MAX_PEERS:
        raise CommandError("--peer can be given twice at most: a prefill engine and a decode engine.")
    console, waiting, found = Console(highlight=False), Console(stderr=True), []
    if args.prefill or args.decode:
        checks = _examine_fleet(args)
    else:
        checks = examine(Machine(Path("/"), os.environ), args.config, args.peer)
    while True:
        with waiting.status("checking"):
            finding = next(checks, None)
        if finding is None:
            break
        found.append(finding)
        if not args.json:
            console.print(findings.as_row(finding))
    if args.json:
        print(findings.as_json(found))
    return 0 if findings.is_healthy(found) else 1


def examine(machine: Machine, given: dict[str, Any], addresses: Sequence[Address]) -> Iterator[Finding]:
    versions = list(software.check_versions(installed_version, bool(machine.gpus)))
    yield from versions
    yield from check_hardware(machine)
    config, settings, found = transfer_config.read(given)
    yield from found
    if settings is None:
        return
    yield from software.check_side_channel(settings, machine.environ)

    links = None
    if findings.is_healthy(versions):
        on_gpu = machine.gpus and not is_cpu_build(installed_version("torch") or "")
        links = Links(machine, config, settings, "cuda" if on_gpu else "cpu")
        yield from links.check_this_host()
    yield from _examine_peers(addresses, settings, links)


def _examine_peers(
    addresses: Sequence[Address], settings: Settings, links: Links | None
) -> Iterator[Finding]:
    met = []
    for address in addresses:
        try:
            trust = channel.trust_for(address, insecure=settings.insecure)
        except CommandError as error:
            yield findings.from_error("secret", error, "Set the engine's secret here.")
            continue
        peer, found = peers.meet(address, trust)
        yield from found
        if peer is not None:
            met.append(peer)
            yield from links.check_peer(address, trust) if links is not None else ()
    if len(met) == MAX_PEERS:
        yield from peers.check_pair(met[0], met[1], settings)
    elif len(addresses) == len(met) == 1:
        remedy = "Give a second --peer to compare the models and caches of two engines."
        yield Finding("compatible", Status.NOTE, "Only the wire version was compared.", remedy)


def _examine_fleet(args: argparse.Namespace) -> Iterator[Finding]:
    if not (args.prefill and args.decode):
        raise CommandError("give both --prefill and --decode: a hand-off needs one of each.")
    if args.peer or args.config:
        raise CommandError(
            "--peer and --config check an engine's host. Run them apart from --prefill and --decode."
        )
    prefill, decode = _urls(args.prefill), _urls(args.decode)
    if max(len(prefill), len(decode)) > fleet.MAX_ENGINES:
        raise CommandError(f"give at most {fleet.MAX_ENGINES} engines of each side at a time.")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key.isprintable():
        raise CommandError(f"{KEY_VARIABLE} has a control character. Set it to the engines' --api-key.")
    return fleet.examine(prefill, decode, key)


def _urls(entries: Sequence[str]) -> list[str]:
    urls = []
    for entry in entries:
        try:
            found = engine_list.look_up(entry)
        except OSError as error:
            raise CommandError(f"cannot resolve {entry}: {error.strerror}. Give the engines' URLs.") from None
        if not found:
            raise CommandError(f"{entry} has no address. Check the name, and that its engines are ready.")
        urls += found
    return list(dict.fromkeys(urls))


def _config(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text) if len(text) <= MAX_CONFIG_CHARS else None
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise argparse.ArgumentTypeError('it must be a JSON object, such as \'{"backends": ["UCX"]}\'')
    return config
