"""Where P and D run, and a pair of engines on them."""

import itertools
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nixl_connector.errors import CommandError
from nixl_connector.testing.harness.options import HarnessOptions
from nixl_connector.tools.bench.agent import shared_trust
from nixl_connector.tools.bench.cells import BLOCK_SIZE, CONTENDERS, GEOMETRIES, Cell
from nixl_connector.tools.channel import Channel, NoAnswer
from nixl_connector.tools.listeners import connect, local_listener
from nixl_connector.tools.rpc import Remote, RemoteError
from nixl_connector.trust import Address, Trust

CALL_TIMEOUT_S = 600
EXIT_TIMEOUT_S = 30
# Beyond a wave: vLLM's null block, and room for a request that has nothing to do with the connector.
SPARE_BLOCKS = 64


class Pair:
    """A prefill engine and a decode engine of one contender."""

    def __init__(self, prefiller: Remote, decoder: Remote) -> None:
        self.prefiller = prefiller
        self.decoder = decoder
        self.descriptors = 0.0  # Of the latest wave.
        self._descriptors_so_far = 0.0
        self._seeds = itertools.count()

    def both(self, method: str, *args: Any) -> list[Any]:
        for side in (self.prefiller, self.decoder):
            side.send(method, *args)
        return [self.prefiller.receive(), self.decoder.receive()]

    def prefill(self, cell: Cell) -> tuple[Cell, int, list[Any]]:
        """Returns the arguments of `load`."""
        seed = next(self._seeds)
        return cell, seed, self.prefiller.call("prefill", cell, seed)

    def load(self, cell: Cell, seed: int, tickets: list[Any]) -> float:
        return float(self.decoder.call("load", cell, seed, tickets))

    def settle(self) -> None:
        total = sum(self.both("settle"))
        self.descriptors, self._descriptors_so_far = total - self._descriptors_so_far, total

    def run(self, cell: Cell) -> float:
        """Hands off one wave as a sequential router would, and returns the decode leg's seconds."""
        elapsed_s = self.load(*self.prefill(cell))
        self.settle()
        return elapsed_s


@dataclass(frozen=True)
class Hosts:
    """D always runs here. P runs here too, or at the peer."""

    device: str
    trust: Trust
    prefill_agent: Address
    decode_agent: Address

    @contextmanager
    def processes(self, kind: str, link: str) -> Iterator[Pair]:
        """Start a process on each host, as one of `agent.SIDES`."""
        with _forks(self.trust, self.prefill_agent, self.decode_agent) as forks:
            pair = Pair(*forks)
            pair.both("become", kind, link, _route(self.prefill_agent)[1].is_loopback)
            yield pair

    @contextmanager
    def process_here(self, kind: str) -> Iterator[Remote]:
        """Start one process on this host, for a side that needs no link."""
        with _forks(self.trust, self.decode_agent) as (fork,):
            fork.call("become", kind, "native", True)
            yield fork

    @contextmanager
    def engines(self, contender: str, cell: Cell, cache_blocks: int = 0, **changes: Any) -> Iterator[Pair]:
        """A pair for cells like `cell`, with caches that hold its wave unless `cache_blocks` says more."""
        connector, event_driven = CONTENDERS[contender]
        common = HarnessOptions(
            "kv_both",
            connector,
            model=cell.model,
            device=self.device,
            block_size=BLOCK_SIZE,
            num_blocks=max(cache_blocks, cell.wave_blocks + SPARE_BLOCKS),
            wakeable=True,
            **changes,
        )
        with self.processes("engine", cell.link) as pair:
            tp = GEOMETRIES[cell.geometry].prefill_tp
            here, there = _route(self.prefill_agent)
            prefill = replace(common, role="kv_producer", host=there.host, tp=tp)
            decode = replace(common, role="kv_consumer", host=here.host)
            pair.prefiller.send("start", prefill, event_driven)
            pair.decoder.call("start", decode, event_driven)
            pair.prefiller.receive()
            yield pair

    def describe(self) -> dict[str, str]:
        setting = _describe(self.decode_agent, self.trust, self.device)
        if self.prefill_agent == self.decode_agent:
            return setting | {"hosts": "one"}
        peer = _describe(self.prefill_agent, self.trust, self.device)
        return setting | {"hosts": "two", "prefill host": f"{peer['hardware']}; {peer['software']}"}


@contextmanager
def start_hosts(device: str, peer: Address | None, log: Path) -> Iterator[Hosts]:
    trust = None
    if peer:
        trust, peer = shared_trust(), _resolve(peer)
        _describe(peer, trust, device)  # So that a missing peer shows before vLLM has loaded here.
    with local_listener("the engines' host process", "bench", device, trust=trust, log=log) as (here, trust):
        yield Hosts(device, trust, peer or here, here)


@contextmanager
def _forks(trust: Trust, *addresses: Address) -> Iterator[list[Remote]]:
    """Have the agent at each address fork a process, and end those processes afterwards."""
    with Channel(trust) as channel:
        agents = {address: connect(channel, address, "bench", EXIT_TIMEOUT_S) for address in set(addresses)}
        try:
            forks = [address._replace(port=agents[address].call("fork")) for address in addresses]
            yield [Remote(channel, fork, "bench", CALL_TIMEOUT_S) for fork in forks]
        except NoAnswer as error:
            raise RemoteError(f"lost an engine's process: {error}. Check memory and firewalls") from None
        except KeyboardInterrupt:
            agents.clear()  # A silent peer must not delay the exit. Forks end anyway once we have gone.
            raise
        finally:
            for agent in agents.values():
                try:
                    with suppress(NoAnswer):
                        agent.call("kill_all")
                except RemoteError as error:  # Going on would take the listener back, and spoil both runs.
                    raise CommandError(f"{agent.address}: {error}. Run again once it is free.") from None


def _describe(agent: Address, trust: Trust, device: str) -> dict[str, str]:
    with _forks(trust, agent) as (fork,):
        found: dict[str, str] = fork.call("describe")
    if found["device"] != device:
        raise CommandError(f"the peer runs with --device {found['device']}. Give both hosts the same.")
    return found


def _resolve(peer: Address) -> Address:
    """Look the host up, IPv4 first. The side channel takes every host name for an IPv4 one."""
    try:
        return Address(*min(socket.getaddrinfo(*peer, type=socket.SOCK_STREAM))[4][:2])
    except OSError as error:
        raise CommandError(f"cannot look up {peer.host}: {error.strerror}. Check --peer.") from None


def _route(peer: Address) -> tuple[Address, Address]:
    """Return the IP addresses at this end and at the other of the way to `peer`."""
    family = socket.AF_INET6 if ":" in peer.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)  # For UDP this picks a route and sends nothing.
        return Address(*probe.getsockname()[:2]), Address(*probe.getpeername()[:2])
