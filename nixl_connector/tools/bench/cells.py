"""What is measured: contenders, cache geometries, and the cells of the matrix."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from nixl_connector.testing.harness.options import Model
from nixl_connector.values import MIB

BLOCK_SIZE = 16


class Contender(NamedTuple):
    connector: str
    event_driven: bool = False  # Whether we stop its NIXL progress thread from spinning.


OURS = "ours"
RAW = "raw"  # One NIXL write with no connector around it.
CONTENDERS = {
    OURS: Contender("ours"),
    "pull": Contender("pull"),
    "push": Contender("push"),
    "pull-event": Contender("pull", event_driven=True),
    "push-event": Contender("push", event_driven=True),
}
SHIPPED_PEERS = ("pull", "push")
EVENT_DRIVEN_PEERS = ("pull-event", "push-event")


class Geometry(NamedTuple):
    model: Model
    prefill_tp: int = 1


_LLAMA_3_8B = Model(layers=32, kv_heads=8, head_size=128)
GEOMETRIES = {
    "llama": Geometry(_LLAMA_3_8B),  # 64 KiB pages
    "shard": Geometry(Model(layers=32, kv_heads=1, head_size=128)),  # One rank of TP 8: 8 KiB pages
    "reshard": Geometry(_LLAMA_3_8B, prefill_tp=2),
    "mla": Geometry(Model(layers=27, kv_heads=1, head_size=576, mla=True)),  # DeepSeek-V2-Lite: 18 KiB pages
}
TOKENS = (256, 2048, 8192)
PLACEMENTS = ("contiguous", "scattered")
# "native" is what UCX picks by itself: a memory copy on one host, the fabric between two.
LINKS = ("tcp", "native")
CONCURRENCY = (1, 16)


def ucx_environment(link: str, device: str, loopback: bool) -> dict[str, str]:
    transports = {"UCX_TLS": "tcp" if device == "cpu" else "tcp,cuda_copy"} if link == "tcp" else {}
    return transports | ({"UCX_NET_DEVICES": "lo"} if loopback else {})


class Cell(msgspec.Struct, frozen=True):
    """`concurrency` hand-offs of `tokens` tokens each, started together: one wave."""

    geometry: str
    layers: int
    link: str
    tokens: int
    concurrency: int = 1
    blocks: str = "scattered"

    @property
    def model(self) -> Model:
        return msgspec.structs.replace(GEOMETRIES[self.geometry].model, layers=self.layers)

    @property
    def wave_blocks(self) -> int:
        return self.concurrency * -(-self.tokens // BLOCK_SIZE)

    @property
    def wave_bytes(self) -> int:
        return self.wave_blocks * BLOCK_SIZE * self.layers * self.model.layer_bytes_per_token

    def __str__(self) -> str:
        return f"{self.geometry}, {self.concurrency} x {self.tokens} tokens, {self.blocks}, {self.link}"


def whole_cell(
    geometry: str, link: str, tokens: int, concurrency: int = 1, blocks: str = "scattered"
) -> Cell:
    return Cell(geometry, GEOMETRIES[geometry].model.layers, link, tokens, concurrency, blocks)


def matrix(
    wave_limit_bytes: int,
    geometries: Sequence[str],
    links: Sequence[str],
    tokens: Sequence[int],
    concurrency: Sequence[int],
    placements: Sequence[str],
) -> list[Cell]:
    """A wave of several hand-offs keeps as many layers as fit the limit, and at least one."""
    cells = []
    for geometry, link, count, length, blocks in itertools.product(
        geometries, links, concurrency, tokens, placements
    ):
        cell = whole_cell(geometry, link, length, count, blocks)
        if count > 1 and cell.wave_bytes > wave_limit_bytes:
            cell = msgspec.structs.replace(
                cell, layers=max(1, cell.layers * wave_limit_bytes // cell.wave_bytes)
            )
        cells.append(cell)
    return cells


def scaling_cells(link: str) -> list[Cell]:
    """The matrix's longest prompt and its largest wave, each at one, three and ten times."""
    factors = (1, 3, 10)
    longer = [whole_cell("shard", link, TOKENS[-1] * factor) for factor in factors]
    return longer + [whole_cell("shard", link, TOKENS[0], CONCURRENCY[-1] * factor) for factor in factors]


def by_engine_pair(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Groups the cells that one pair of engines can serve."""
    groups: dict[tuple[str, int, str], list[Cell]] = {}
    for cell in cells:
        groups.setdefault((cell.geometry, cell.layers, cell.link), []).append(cell)
    return list(groups.values())


def runs_of(wave_bytes: int, at_least: int) -> int:
    """Short runs are the noisy ones, and cheap to repeat. The count is the same for every contender."""
    return max(at_least, 7 if wave_bytes <= 32 * MIB else 3 if wave_bytes <= 128 * MIB else 1)
