"""Which of a worker's staging slots are free. A part may fill several neighbours."""

from dataclasses import dataclass

from msgspec import Struct


class Slots(Struct, frozen=True):
    first: int
    count: int
    is_pinned: bool = False


class SlotPool:
    """The slots that one direction may use. Some may be the other's too, for whichever takes them first."""

    def __init__(self, numbers: range, *, is_pinned: bool = False) -> None:
        """Slots are taken in the order of `numbers`, so that the same few stay in a CPU's cache."""
        self.is_pinned, self._is_rising = is_pinned, numbers.step > 0
        self._all, self._taken = sum(1 << number for number in numbers), 0  # A bit for each slot.
        self._other = self

    def share_with(self, other: "SlotPool") -> None:
        self._other = other

    @property
    def free(self) -> int:
        return self._free_bits().bit_count()

    @property
    def in_use(self) -> int:
        return self._taken.bit_count()

    def find(self, most: int) -> Slots | None:
        """The most free neighbours, up to `most`."""
        firsts, count = self._free_bits(), 1
        while count < most and (longer := firsts & firsts >> 1):
            firsts, count = longer, count + 1
        first = (firsts & -firsts if self._is_rising else firsts).bit_length() - 1
        return Slots(first, count, self.is_pinned) if firsts else None

    def take(self, slots: Slots) -> None:
        self._taken |= _bits(slots)

    def give_back(self, slots: Slots) -> None:
        self._taken &= ~_bits(slots)

    def _free_bits(self) -> int:
        return self._all & ~(self._taken | self._other._taken)


def divide(count: int, most_to_send: int, *, receives: bool, is_pinned: bool = False) -> tuple[SlotPool, ...]:
    """The pools to receive into and to send from, out of `count` slots. Slot 0 is for probes.

    Most engines move KV in one direction, so the pools overlap. Each keeps some slots to itself, which the
    other direction's frozen peers cannot tie up.
    """
    sending = min(most_to_send, (count - 1) // 2 if receives else count - 1)
    receiving = count - 1 - min(max((count - 1) // 8, 2), sending) if receives else 0
    to_receive = SlotPool(range(1, 1 + receiving), is_pinned=is_pinned)
    to_send = SlotPool(range(count - 1, count - 1 - sending, -1), is_pinned=is_pinned)
    to_receive.share_with(to_send)
    to_send.share_with(to_receive)
    return to_receive, to_send


@dataclass(frozen=True, slots=True)
class Pools:
    """The slots for one direction."""

    usual: SlotPool
    pinned: SlotPool | None = None

    def choose(self, through_host: bool) -> SlotPool:
        return self.pinned if through_host and self.pinned is not None else self.usual

    @property
    def in_use(self) -> int:
        return self.usual.in_use + (self.pinned.in_use if self.pinned is not None else 0)


def _bits(slots: Slots) -> int:
    return ((1 << slots.count) - 1) << slots.first
