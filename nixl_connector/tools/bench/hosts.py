"""Where P and D run, and a pair of engines on them."""

import ipaddress
import itertools
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.errors import CommandError
from nixl_connector.testing.harness.options import HarnessOptions
from nixl_connector.tools.bench.agent import READY, shared_secret
from nixl_connector.tools.bench.cells import BLOCK_SIZE, CONTENDERS, GEOMETRIES, Cell
from nixl_connector.tools.bench.channel import Address, Remote
from nixl_connector.tools.host import free_port
from nixl_connector.tools.process import POLL_S, Server

START_TIMEOUT_S = 300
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
    secret: bytes
    prefill_agent: Address
    decode_agent: Address

    @contextmanager
    def processes(self, kind: str, link: str) -> Iterator[Pair]:
        with (
            Remote(self.prefill_agent, self.secret) as prefiller,
            Remote(self.decode_agent, self.secret) as decoder,
        ):
            pair = Pair(prefiller, decoder)
            pair.both("become", kind, link, ipaddress.ip_address(prefiller.agent_host).is_loopback)
            yield pair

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
            prefill = replace(common, role="kv_producer", host=pair.prefiller.agent_host, tp=tp)
            decode = replace(common, role="kv_consumer", host=pair.prefiller.own_host)
            pair.prefiller.send("start", prefill, event_driven)
            pair.decoder.call("start", decode, event_driven)
            pair.prefiller.receive()
            yield pair

    def describe(self) -> dict[str, str]:
        setting = _describe(self.decode_agent, self.secret, self.device)
        if self.prefill_agent == self.decode_agent:
            return setting | {"hosts": "one"}
        peer = _describe(self.prefill_agent, self.secret, self.device)
        return setting | {"hosts": "two", "prefill host": f"{peer['hardware']}; {peer['software']}"}


def _describe(agent: Address, secret: bytes, device: str) -> dict[str, str]:
    with Remote(agent, secret) as remote:
        found: dict[str, str] = remote.call("describe")
    if found["device"] != device:
        raise CommandError(f"the peer runs with --device {found['device']}. Give both hosts the same.")
    return found


@contextmanager
def start_hosts(device: str, peer: Address | None, log: Path) -> Iterator[Hosts]:
    # With a secret on one host too, the connector pays for its authentication as it would in production.
    secret = shared_secret() if peer else secrets.token_hex(32).encode()
    if peer:
        _describe(peer, secret, device)
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "nixl_connector",
        "bench",
        "--device",
        device,
        "--listen",
        f"127.0.0.1:{port}",
    ]
    with ExitStack() as stack:
        environment = {
            SECRET_VARIABLE: secret.decode(errors="surrogateescape"),
            "TMPDIR": stack.enter_context(tempfile.TemporaryDirectory()),
        }
        agent = stack.enter_context(
            Server("the engines' host process", command, url="", log=log, env=environment)
        )
        deadline = time.monotonic() + START_TIMEOUT_S
        while READY not in agent.log_tail():
            agent.raise_if_dead()
            if time.monotonic() > deadline:
                raise CommandError(f"vLLM did not load in {START_TIMEOUT_S} s. The log is {log}")
            time.sleep(POLL_S)
        yield Hosts(device, secret, peer or ("127.0.0.1", port), ("127.0.0.1", port))
