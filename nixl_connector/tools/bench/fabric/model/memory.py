"""Memory that has addresses and no pages, and the record of what the model moved through it."""

import bisect
import enum
import math
import mmap
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from nixl_connector.tools.bench.fabric.model.clock import Process

_MAP_NORESERVE = 0x4000  # Python names it from 3.13 on.


class Kind(enum.Enum):
    CACHE = enum.auto()  # On the GPU, like the next.
    GPU = enum.auto()
    PINNED = enum.auto()


class Area(NamedTuple):
    start: int
    end: int
    kind: Kind
    owner: Process


class Memory:
    def __init__(self) -> None:
        self._areas: list[Area] = []
        self._starts: list[int] = []
        self._mappings: list[mmap.mmap] = []  # Kept, so that no address is used twice.

    def allocate(self, nbytes: int, kind: Kind, owner: Process) -> torch.Tensor:
        self._mappings.append(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE))
        tensor = torch.frombuffer(self._mappings[-1], dtype=torch.uint8)
        index = bisect.bisect(self._starts, start := tensor.data_ptr())
        self._starts.insert(index, start)
        self._areas.insert(index, Area(start, start + nbytes, kind, owner))
        return tensor

    def area_at(self, address: int) -> Area | None:
        """None for memory that is not the model's."""
        index = bisect.bisect(self._starts, address) - 1
        return self._areas[index] if index >= 0 and address < self._areas[index].end else None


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
