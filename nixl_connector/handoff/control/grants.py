"""Where a load's bytes land: it is cut into parts, and each is granted its own blocks or a staging slot.

NIXL cannot cancel a write, so a grant stands until the source has answered for it or has died. The limits
here are therefore also the most that a frozen peer can tie up.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, zip_longest

from nixl_connector.config import TransferPath
from nixl_connector.handoff import commands, wire
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.remote_sources import RemoteSource
from nixl_connector.handoff.phases import move
from nixl_connector.layout.geometry import Kind
from nixl_connector.layout.planner import Lane, Part
from nixl_connector.values import MIB

# For each peer and target rank. Both cover a millisecond of control latency at 400 Gbit/s.
MAX_DIRECT_BYTES = 128 * MIB
MAX_SLOTS = 8
MAX_CACHE_SHARE = 1 / 8  # Of a small cache, one peer may be writing no more than this.
MAX_QUARANTINED_SHARE = 1 / 4  # Of the blocks. Beyond it every load is staged, so no more can follow.
MAX_PART_S = 0.25  # On a slow link, finished parts must still come often enough to show progress.
MIN_PART_BYTES = 64 * 1024
_WHOLE_BYTES = 2**62


class TransferPhase(Enum):
    WAITING = auto()
    CLAIMED = auto()  # The source may be writing.
    COMMITTING = auto()  # Our own worker is scattering or checking it.


TRANSFER_MOVES = {
    TransferPhase.WAITING: {TransferPhase.CLAIMED},
    TransferPhase.CLAIMED: {TransferPhase.COMMITTING},
    TransferPhase.COMMITTING: set(),
}


@dataclass(slots=True, eq=False)
class PartTransfer:
    """One part on its way."""

    lane: int
    rank: int
    part: Part
    blocks: tuple[int, ...]
    direct: bool
    phase: TransferPhase = TransferPhase.WAITING
    slot: int = 0

    @property
    def may_write_blocks(self) -> bool:
        return self.direct or self.phase is TransferPhase.COMMITTING

    @property
    def direct_bytes(self) -> int:
        return self.part.nbytes if self.direct else 0

    def claim(self, slot: int, *, direct: bool) -> None:
        self.phase = move(TRANSFER_MOVES, self.phase, TransferPhase.CLAIMED)
        self.slot, self.direct = slot, direct

    def commit(self) -> None:
        self.phase = move(TRANSFER_MOVES, self.phase, TransferPhase.COMMITTING)


@dataclass(slots=True, eq=False)
class Load:
    """The filling of one request's blocks, part by part."""

    command: commands.LoadBlocks
    started_at: float
    progress_at: float
    queued_at: float = 0.0  # When its parts last joined the queue for the source.
    fence_passed: bool = False  # The workers are done with the blocks' earlier use.
    cut_tokens: int = 0  # Parts have been cut for what the source had ready up to here.
    waiting: dict[int, deque[PartTransfer]] = field(default_factory=dict)  # By target rank.
    transfers: dict[int, PartTransfer] = field(default_factory=dict)  # By claim number.
    claims: int = 0
    first_claim_at: float | None = None

    @property
    def is_moving(self) -> bool:
        return bool(self.waiting or self.transfers)

    @property
    def is_complete(self) -> bool:
        return self.cut_tokens >= self.command.end and not self.is_moving

    @property
    def waits_for_own_workers(self) -> bool:
        phases = {transfer.phase for transfer in self.transfers.values()}
        return phases == {TransferPhase.COMMITTING}

    def pass_fence(self, now: float) -> None:
        self.fence_passed, self.progress_at = True, now

    def note_progress(self, at: float) -> None:
        self.progress_at = max(self.progress_at, at)

    def enqueue(self, transfers: list[PartTransfer], up_to_tokens: int, now: float) -> None:
        if not self.is_moving:
            self.progress_at = self.queued_at = now
        self.cut_tokens = up_to_tokens
        for transfer in transfers:
            self.waiting.setdefault(transfer.rank, deque()).append(transfer)

    def claim_next(self, rank: int, now: float) -> int:
        """The first part that waits for this rank has been granted its memory. Returns its claim's number."""
        number = self.claims
        self.claims += 1
        self.transfers[number] = self.waiting[rank].popleft()
        if not self.waiting[rank]:
            del self.waiting[rank]
        self.progress_at = now
        if self.first_claim_at is None:
            self.first_claim_at = now
        return number

    def finish(self, number: int) -> PartTransfer:
        return self.transfers.pop(number)


def share_progress(loads: Iterable[Load]) -> None:
    """One source's loads queue behind each other, so the progress of those ahead is that of the rest too."""
    progress_at = float("-inf")
    for load in sorted((load for load in loads if load.is_moving), key=lambda load: load.queued_at):
        load.note_progress(progress_at)
        progress_at = load.progress_at


class GrantTable:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._ranks = context.info.ranks
        # Taken from the end, so that a slot is still in the CPU's cache when it is used again.
        self._free_slots = [list(range(rank.slots, 0, -1)) for rank in self._ranks]
        self._max_direct_bytes = [
            min(MAX_DIRECT_BYTES, int(sum(rank.geometry.region_bytes) * MAX_CACHE_SHARE))
            for rank in self._ranks
        ]
        self._quarantined: dict[int, int] = {}  # Numbers of blocks, by ask. The recv set has them pinned.

    @property
    def quarantined_blocks(self) -> int:
        return sum(self._quarantined.values())

    @property
    def granted_slot_bytes(self) -> int:
        pools = zip(self._ranks, self._free_slots, strict=True)
        return sum((rank.slots - len(free)) * rank.slot_bytes for rank, free in pools)

    def cut(self, source: RemoteSource, load: Load, ready_tokens: int, now: float) -> None:
        """Queue the parts that have become final on the source. Raises ValueError if a table does not fit."""
        command = load.command
        by_lane = []
        for index, lane in enumerate(source.lanes):
            first, end = lane.span(command.starts.get(lane.target_group, command.start), command.end)
            first = max(first, self._boundary(lane, load.cut_tokens))
            if ready_tokens < command.end:
                end = min(end, self._boundary(lane, ready_tokens))
            if first < end:
                by_lane.append(self._transfers(source, index, command.tables[lane.target_group], first, end))
        # The lanes take turns, or the source's ranks would write one after the other.
        load.enqueue(list(filter(None, chain.from_iterable(zip_longest(*by_lane)))), ready_tokens, now)

    def grant(self, source: RemoteSource, load: Load, now: float) -> Iterator[int]:
        """Grant memory to the waiting parts that there is room for. Yields their claims' numbers."""
        for rank, queue in list(load.waiting.items()):
            while queue and source.claims < wire.MAX_CLAIMS and self._make_room(source, queue[0]):
                yield load.claim_next(rank, now)

    def take_back(self, source: RemoteSource, transfer: PartTransfer) -> None:
        source.count_grant(-1, transfer.rank, transfer.direct_bytes, has_slot=bool(transfer.slot))
        if transfer.slot:
            self._free_slots[transfer.rank].append(transfer.slot)

    def quarantine(self, ask: int, transfers: Iterable[PartTransfer]) -> tuple[int, ...]:
        """An ask has ended with these parts under way. Returns the blocks that may still be written."""
        blocks = {block for transfer in transfers if transfer.may_write_blocks for block in transfer.blocks}
        if blocks:
            self._quarantined[ask] = len(blocks)
        return tuple(sorted(blocks))

    def end_quarantine(self, ask: int) -> bool:
        """Returns whether the ask had any blocks in it."""
        return self._quarantined.pop(ask, None) is not None

    def verifies(self, source: RemoteSource) -> bool:
        return self._context.info.verify or (source.welcome is not None and source.welcome.info.verify)

    def _boundary(self, lane: Lane, tokens: int) -> int:
        group = self._ranks[lane.target_rank].geometry.groups[lane.target_group]
        return 0 if group.kind is Kind.STATE else lane.floor(tokens)

    def _transfers(
        self, source: RemoteSource, index: int, table: list[int], first: int, end: int
    ) -> Iterator[PartTransfer]:
        lane, welcome = source.lanes[index], source.welcome
        assert welcome is not None
        rank = self._ranks[lane.target_rank]

        def blocks(part: Part) -> tuple[int, ...]:
            if (found := commands.blocks_at(table, lane.target_positions(part))) is None:
                raise ValueError(f"vLLM has given {lane} no block for token {part.first_token}")
            return found

        def is_scattered() -> bool:
            runs = (
                lane.target_run_bytes(part, blocks(part)) for part in lane.split(first, end, _WHOLE_BYTES)
            )
            # A scatter counts twice: it competes with decoding, and the source may have to gather as well.
            return any(welcome.cost.copy_pays(run_bytes, rank.copy_bytes_per_s / 2) for run_bytes in runs)

        path = self._context.settings.transfer_path
        direct = bool(rank.cache) and (
            path is TransferPath.DIRECT or (path is TransferPath.AUTO and not is_scattered())
        )
        limit_bytes = int(min(welcome.cost.bytes_per_s * MAX_PART_S, MAX_DIRECT_BYTES))
        if direct:  # Two at a time for each writer, so that the wire does not wait for the next claim.
            writers = source.writers[lane.target_rank]
            limit_bytes = min(limit_bytes, self._max_direct_bytes[lane.target_rank] // (2 * writers))
        limit_bytes = max(limit_bytes, MIN_PART_BYTES)
        if self.verifies(source):  # Each side checks a part in one slot.
            limit_bytes = min(limit_bytes, rank.slot_bytes, welcome.info.ranks[lane.source_rank].slot_bytes)
        elif not direct or not self._may_write_direct():
            limit_bytes = min(limit_bytes, rank.slot_bytes)
        for part in lane.split(first, end, limit_bytes):
            yield PartTransfer(index, lane.target_rank, part, blocks(part), direct)

    def _make_room(self, source: RemoteSource, transfer: PartTransfer) -> bool:
        rank, free, nbytes = transfer.rank, self._free_slots[transfer.rank], transfer.part.nbytes
        direct, verify = transfer.direct, self.verifies(source)
        if not self._may_write_direct():
            direct = direct and nbytes > self._ranks[rank].slot_bytes
        elif (
            not free and not source.slots[rank] and self._context.settings.transfer_path is TransferPath.AUTO
        ):
            # Other peers hold every slot and may be frozen. A slow direct write is better than waiting.
            direct = bool(self._ranks[rank].cache)

        granted_bytes, slot = source.direct_bytes[rank], 0
        if direct and granted_bytes and granted_bytes + nbytes > self._max_direct_bytes[rank]:
            return False
        if verify or not direct:
            # A peer holds no more slots than remain free, so each further peer that freezes ties up fewer.
            if source.slots[rank] >= min(MAX_SLOTS, len(free)):
                return False
            slot = free.pop()
        transfer.claim(slot, direct=direct)
        source.count_grant(+1, rank, transfer.direct_bytes, has_slot=bool(slot))
        return True

    def _may_write_direct(self) -> bool:
        return self.quarantined_blocks < self._ranks[0].geometry.num_blocks * MAX_QUARANTINED_SHARE
