"""`nixl-connector doctor`: its options, and the order of its checks."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from nixl_connector.config import Settings, read_settings
from nixl_connector.errors import CommandError, SetupError
from nixl_connector.placement import check_key_placement
from nixl_connector.tools import arguments, channel
from nixl_connector.tools.doctor import findings, peers, software
from nixl_connector.tools.doctor.findings import Finding, Status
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
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    if len(args.peer) > MAX_PEERS:
        raise CommandError("--peer can be given twice at most: a prefill engine and a decode engine.")
    console, waiting, found = Console(highlight=False), Console(stderr=True), []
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


def examine(machine: Machine, config: dict[str, Any], addresses: Sequence[Address]) -> Iterator[Finding]:
    versions = list(software.check_versions(installed_version, bool(machine.gpus)))
    yield from versions
    yield from check_hardware(machine)
    try:
        settings = read_settings(config)
    except SetupError as error:
        yield findings.from_error("config", error, "Correct --config.")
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


def _config(text: str) -> dict[str, Any]:
    """Parses --config into a kv_connector_extra_config."""
    try:
        config = json.loads(text) if len(text) <= MAX_CONFIG_CHARS else None
    except (ValueError, RecursionError):
        config = None
    if isinstance(config, dict) and {"kv_connector", "kv_role", "kv_connector_extra_config"} & set(config):
        try:
            check_key_placement(config)
        except SetupError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        through_host = str(config.get("kv_buffer_device")).strip().lower() == "cpu"
        config = config.get("kv_connector_extra_config") or {}
        if through_host and isinstance(config, dict):
            config["transfer_path"] = "host"
    if not isinstance(config, dict):
        raise argparse.ArgumentTypeError('it must be a JSON object, such as \'{"backends": ["UCX"]}\'')
    return config
