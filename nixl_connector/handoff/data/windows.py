"""How large a source's parts are, and how much of a worker's memory it may be writing at once.

NIXL cannot cancel a write, so a claim stands until the source has answered it or has died. These limits are
therefore also the most that a frozen peer can tie up.
"""

from dataclasses import dataclass

from nixl_connector.handoff import wire
from nixl_connector.values import MIB

# A part costs each worker about 0.1 ms of Python, so on a fast link it is made to last this long.
PART_S = 0.00125
MAX_PART_S = 0.25  # On a slow link, finished parts must still come often enough to show progress.
MIN_PART_BYTES = 64 * 1024
# What a source keeps posted. It outlasts the milliseconds for which a scheduler can hold the GIL.
AHEAD_S = 0.003
PIECES_AT_ONCE, MAX_PIECES = 4, 16  # A source has more only while they come to less than that.
# A landing is announced behind the pieces that were posted since, so a target has twice as many under way.
PARTS_AT_ONCE = 6
MIN_SLOTS, MAX_SLOTS = 8, 36
DIRECT_S = 0.04  # Direct parts take no memory of ours, so the link is given work for this long.
DIRECT_PARTS_AT_ONCE = 8
MIN_DIRECT_BYTES, MAX_DIRECT_BYTES = 128 * MIB, 2048 * MIB
MAX_CACHE_SHARE = 1 / 8  # Of a small cache, one peer may be writing no more than this.


@dataclass(frozen=True, slots=True)
class Window:
    claims: int
    slots: int
    staged_part_bytes: int
    direct_bytes: int
    most_part_bytes: int
    writers: int

    def direct_bytes_beside(self, others_bytes: int) -> int:
        """Peers share the link, and so the window. Each keeps a little of it, in case the others freeze."""
        return max(self.direct_bytes - others_bytes, min(self.direct_bytes, MIN_DIRECT_BYTES))

    def direct_part_bytes(self, window_bytes: int) -> int:
        """At least two fit for each writer, so that the wire does not wait for the next claim."""
        shared_bytes = max(window_bytes // DIRECT_PARTS_AT_ONCE, min(window_bytes, MIN_DIRECT_BYTES) // 2)
        return min(max(shared_bytes // self.writers, MIN_PART_BYTES), self.most_part_bytes)

    def has_slots_for(self, wanted: int, *, held: int, free: int) -> bool:
        """A peer leaves half as many as it holds, so each further peer that freezes ties up fewer."""
        return not held or (held + wanted <= self.slots and 2 * (free - wanted) >= held + wanted)


def slots_for_a_part(available: int) -> int:
    return max(min(MAX_SLOTS, available * 2 // 3) // PARTS_AT_ONCE, 1)


def slots_for_a_piece(available: int) -> int:
    """A peer leaves a slot free for each piece that it has."""
    return max(available // PIECES_AT_ONCE - 1, 1)


def window_for(
    own: wire.RankInfo, ranks: int, writers: list[wire.RankInfo], cost: wire.LinkCost, *, verify: bool
) -> Window:
    """`own` is one of the target's `ranks` workers, and `writers` are the source's that write to it."""
    part_slots = min(
        int(cost.bytes_per_s * PART_S) // own.slot_bytes,
        slots_for_a_part(own.slots),
        *(rank.part_slots for rank in (own, *writers)),
    )
    part_slots = 1 if verify or cost.through_host else max(part_slots, 1)
    direct_bytes = min(
        max(int(cost.bytes_per_s * DIRECT_S), MIN_DIRECT_BYTES),
        MAX_DIRECT_BYTES,
        int(sum(own.geometry.region_bytes) * MAX_CACHE_SHARE),
    )
    most_bytes = max(int(cost.bytes_per_s * MAX_PART_S), MIN_PART_BYTES)
    if verify:  # Each side checks a part in one slot.
        most_bytes = min(most_bytes, *(rank.slot_bytes for rank in (own, *writers)))
    return Window(
        claims=wire.MAX_CLAIMS // ranks,
        slots=max(MIN_SLOTS, PARTS_AT_ONCE * part_slots),
        staged_part_bytes=min(most_bytes, part_slots * own.slot_bytes),
        direct_bytes=direct_bytes,
        most_part_bytes=most_bytes,
        writers=max(len(writers), 1),
    )
