"""What the save set and the recv set need from the scheduler's thread, on which they both run."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from nixl_connector.handoff.commands import Command
from nixl_connector.metrics import Stats

Tables = list[list[int]]  # Block ids by cache group and position. A recurrent group has one entry.


class Pins(Protocol):
    """Counted references to cache blocks. A pinned block is not reused, whatever becomes of its request."""

    def pin(self, blocks: Sequence[int]) -> None: ...

    def unpin(self, blocks: Sequence[int]) -> None: ...


@dataclass(frozen=True, slots=True)
class Scheduling:
    pins: Pins
    post: Callable[[Command], None]
    numbers: Iterator[int] = field(default_factory=itertools.count)  # For fences and asks.
    stats: Stats = field(default_factory=Stats)
