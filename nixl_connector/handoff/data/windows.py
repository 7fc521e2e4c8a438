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
# Two parts are with the source, one is being scattered, and one's claim is on its way.
PARTS_AT_ONCE = 4
MIN_SLOTS, MAX_SLOTS = 8, 32
MIN_DIRECT_BYTES, MAX_DIRECT_BYTES = 128 * MIB, 256 * MIB
MAX_CACHE_SHARE = 1 / 8  # Of a small cache, one peer may be writing no more than this.


@dataclass(frozen=True, slots=True)
class Window:
    claims: int
    slots: int
    staged_part_bytes: int
    direct_bytes: int
    direct_part_bytes: int

    def has_slots_for(self, wanted: int, *, held: int, free: int) -> bool:
        """A peer leaves half as many as it holds, so each further peer that freezes ties up fewer."""
        return not held or (held + wanted <= self.slots and 2 * (free - wanted) >= held + wanted)


def slots_for_a_part(available: int) -> int:
    return max(min(MAX_SLOTS, available * 2 // 3) // PARTS_AT_ONCE, 1)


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
    in_flight_bytes = int(cost.bytes_per_s * PART_S * PARTS_AT_ONCE)
    direct_bytes = min(
        max(in_flight_bytes, MIN_DIRECT_BYTES),
        MAX_DIRECT_BYTES,
        int(sum(own.geometry.region_bytes) * MAX_CACHE_SHARE),
    )
    most_bytes = max(int(cost.bytes_per_s * MAX_PART_S), MIN_PART_BYTES)
    if verify:  # Each side checks a part in one slot.
        most_bytes = min(most_bytes, *(rank.slot_bytes for rank in (own, *writers)))
    # Two at a time for each writer, so that the wire does not wait for the next claim.
    direct_part_bytes = max(direct_bytes // (2 * max(len(writers), 1)), MIN_PART_BYTES)
    return Window(
        claims=wire.MAX_CLAIMS // ranks,
        slots=max(MIN_SLOTS, PARTS_AT_ONCE * part_slots),
        staged_part_bytes=min(most_bytes, part_slots * own.slot_bytes),
        direct_bytes=direct_bytes,
        direct_part_bytes=min(most_bytes, direct_part_bytes),
    )
