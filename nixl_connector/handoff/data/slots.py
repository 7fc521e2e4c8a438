"""Which of a worker's staging slots are free. A part may fill several neighbours."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Slots:
    first: int
    count: int
    is_pinned: bool = False


class SlotPool:
    def __init__(self, numbers: range, *, is_pinned: bool = False) -> None:
        self.size, self.is_pinned = len(numbers), is_pinned
        self._free = ((1 << len(numbers)) - 1) << numbers.start  # A bit for each slot.

    @property
    def free(self) -> int:
        return self._free.bit_count()

    def find(self, most: int) -> Slots | None:
        """The most free neighbours, up to `most`. Low numbers go first, and so stay in a CPU's cache."""
        firsts, count = self._free, 1
        while count < most and (longer := firsts & firsts >> 1):
            firsts, count = longer, count + 1
        return Slots((firsts & -firsts).bit_length() - 1, count, self.is_pinned) if firsts else None

    def take(self, slots: Slots) -> None:
        self._free &= ~_bits(slots)

    def give_back(self, slots: Slots) -> None:
        self._free |= _bits(slots)


@dataclass(frozen=True, slots=True)
class Pools:
    """The slots for one direction."""

    usual: SlotPool
    pinned: SlotPool | None = None

    def choose(self, through_host: bool) -> SlotPool:
        return self.pinned if through_host and self.pinned is not None else self.usual

    @property
    def in_use(self) -> int:
        return sum(pool.size - pool.free for pool in (self.usual, self.pinned) if pool is not None)


def _bits(slots: Slots) -> int:
    return ((1 << slots.count) - 1) << slots.first
