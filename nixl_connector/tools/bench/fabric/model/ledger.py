"""The record of what the model has moved, and between which kinds of memory."""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nixl_connector.tools.bench.cells import BLOCK_SIZE
from nixl_connector.tools.bench.fabric.cells import FabricCell
from nixl_connector.tools.bench.fabric.model.clock import Process


class Kind(enum.Enum):
    CACHE = enum.auto()  # On the GPU, like the next.
    GPU = enum.auto()
    PINNED = enum.auto()


class Area(NamedTuple):
    start: int
    end: int
    kind: Kind
    owner: Process


@dataclass
class Ledger:
    """What has moved since the ledger was opened. Bytes are counted by the process that owns the memory."""

    first_move_s: float = math.inf
    landed_s: float = -math.inf  # When the last byte reached a cache.
    out_of_cache_bytes: Counter[Process] = field(default_factory=Counter)
    sent_bytes: Counter[Process] = field(default_factory=Counter)
    received_bytes: Counter[Process] = field(default_factory=Counter)
    into_cache_bytes: Counter[Process] = field(default_factory=Counter)
    transfers: int = 0
    descriptors: int = 0
    kernels: int = 0
    kernel_s: defaultdict[Process, float] = field(default_factory=lambda: defaultdict(float))
    messages: int = 0

    def reopen(self) -> None:
        vars(self).update(vars(Ledger()))

    def move(self, source: Area | None, target: Area | None, nbytes: int, from_s: float, to_s: float) -> None:
        if source is not None and source.kind is Kind.CACHE:
            self.out_of_cache_bytes[source.owner] += nbytes
            self.first_move_s = min(self.first_move_s, from_s)
        if target is not None and target.kind is Kind.CACHE:
            self.into_cache_bytes[target.owner] += nbytes
            self.landed_s = max(self.landed_s, to_s)

    def check(
        self, cell: FabricCell, sources: Sequence[Process], targets: Sequence[Process], answered_s: float
    ) -> None:
        """No bytes exist to compare, so this holds each rank's counts to what the cell's KV must come to."""
        for ranks, what, counted in (
            (sources, "left the cache of", self.out_of_cache_bytes),
            (sources, "were sent by", self.sent_bytes),
            (targets, "were received by", self.received_bytes),
            (targets, "reached the cache of", self.into_cache_bytes),
        ):
            token_bytes = cell.rank_bytes_per_token(len(ranks))
            least, most = cell.loaded_tokens * token_bytes, cell.wave_blocks * BLOCK_SIZE * token_bytes
            for rank in ranks:
                if not least <= counted[rank] <= most:
                    raise ValueError(f"{counted[rank]} bytes {what} {rank.name}, and not {least} to {most}")
        if self.landed_s > answered_s:
            raise ValueError("D answered before the last byte had reached its cache")
