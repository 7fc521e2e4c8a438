"""A load, as the grants in which the target asks for it: one for each range of tokens that has become final.

The step that the source is still computing comes in several, each for the layers that it has finished.
The workers cut a grant into parts and move them. It is over once each has loaded its share and the source has
vouched for the whole.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nixl_connector.config import TransferPath
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.layout.bundles import TARGET
from nixl_connector.layout.geometry import Group, Kind
from nixl_connector.layout.planner import Lane

MAX_OPEN_GRANTS = 4  # Of one load. Tokens that become final meanwhile go together in the next.
MAX_SPOILED_GRANTS = 4  # Of one load. Each is made again, which counts as progress.


class Ready(NamedTuple):
    """What is final on the source, beyond the tokens that have been granted in full."""

    tokens: int
    layers: frozenset[str] | None  # Of those that have yet to be granted. None: all layers.
    is_sealed: bool  # It is all that is left of those tokens.


@dataclass(slots=True, eq=False)
class Grant:
    shares: dict[int, tuple[orders.Span, ...]]  # By target rank.
    layers: frozenset[str] | None
    loading: set[int]  # The ranks that have yet to report theirs.
    receipt: wire.Receipt | None = None  # Once the source has vouched.
    intact: bool = True
    bytes_by_path: Counter[TransferPath] = field(default_factory=Counter)

    @property
    def is_over(self) -> bool:
        return self.receipt is not None and not self.loading

    @property
    def is_spoiled(self) -> bool:
        return self.receipt is not None and self.receipt.spoiled

    def vouch(self, receipt: wire.Receipt) -> None:
        self.receipt = receipt

    def end_share(self, rank: int, report: orders.ShareLoaded) -> None:
        self.loading.remove(rank)
        self.intact &= report.intact
        self.bytes_by_path.update(report.bytes_by_path)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Load:
    """The filling of one request's blocks."""

    command: commands.LoadBlocks
    started_at: float
    progress_at: float
    fence_passed: bool = False  # The workers are done with the blocks' earlier use.
    granted_tokens: int = 0  # What the source had ready up to here has been granted.
    # So have these layers, up to the end of the source's step under way.
    ahead_layers: frozenset[str] = frozenset()
    ahead_tokens: int = 0  # Stays 0 for as long as no layer has come ahead of its step's seal.
    grants: dict[int, Grant] = field(default_factory=dict)  # Those that are open, by number.
    next_number: int = 0
    spoiled_grants: int = 0
    first_grant_at: float | None = None
    # For the metrics.
    receipts: list[wire.Receipt] = field(default_factory=list)
    bytes_by_path: Counter[TransferPath] = field(default_factory=Counter)
    # Once it has been stopped: the blocks that each rank has said may still be written, and those pinned.
    exposed: dict[int, tuple[int, ...]] = field(default_factory=dict)
    quarantined: tuple[int, ...] = ()

    @property
    def is_moving(self) -> bool:
        return bool(self.grants)

    @property
    def is_complete(self) -> bool:
        return self.granted_tokens >= self.command.end and not self.is_moving

    @property
    def loading_ranks(self) -> set[int]:
        return {rank for grant in self.grants.values() for rank in grant.loading}

    def pass_fence(self, now: float) -> None:
        self.fence_passed, self.progress_at = True, now

    def note_progress(self, at: float) -> None:
        self.progress_at = max(self.progress_at, at)

    def next_ready(self, status: wire.Status, lanes: Sequence[Lane]) -> Ready | None:
        """What to grant now, if anything."""
        is_full = len(self.grants) >= MAX_OPEN_GRANTS
        if not self.fence_passed or is_full or self.granted_tokens >= self.command.end:
            return None
        if self.ahead_layers and status.ready_tokens >= self.ahead_tokens:
            rest = frozenset().union(*(lane.layers for lane in lanes)) - self.ahead_layers
            return Ready(self.ahead_tokens, rest, is_sealed=True)
        if not self.ahead_layers and status.ready_tokens > self.granted_tokens:
            return Ready(status.ready_tokens, None, is_sealed=True)
        is_same_step = not self.ahead_layers or status.next_tokens == self.ahead_tokens
        layers = status.ready_layers - self.ahead_layers
        return Ready(status.next_tokens, layers, is_sealed=False) if layers and is_same_step else None

    def cut(
        self, lanes: Sequence[Lane], groups: Sequence[Group], ready: Ready
    ) -> dict[int, tuple[orders.Span, ...]]:
        """Each rank's share of what has become final. Raises ValueError if a block table does not fit."""
        command, (ready_tokens, layers, _) = self.command, ready
        shares: dict[int, list[orders.Span]] = {}
        found: dict[tuple[int, range], tuple[int, ...] | None] = {}  # Most lanes have the same blocks.
        for index, lane in enumerate(lanes):
            if layers is not None and layers.isdisjoint(lane.layers):
                continue
            group, narrowed = lane.target_group, lane.narrowed(layers)
            is_state = groups[group].kind is Kind.STATE  # It is final only at the end.
            first, end = lane.span(command.starts.get(group, command.start), command.end)
            first = first if is_state else max(first, lane.floor(self.granted_tokens))
            if ready_tokens < command.end:
                end = 0 if is_state else min(end, lane.floor(ready_tokens))
            if first >= end or not (part := narrowed.whole(first, end)).nbytes:
                continue
            if (group, positions := narrowed.positions(TARGET, part)) not in found:
                found[group, positions] = commands.blocks_at(command.tables[group], positions)
            if (blocks := found[group, positions]) is None:
                raise ValueError(f"vLLM has given {lane} no block for some token from {first} on")
            shares.setdefault(lane.target_rank, []).append(orders.Span(index, part, blocks))
        if ready.is_sealed:
            self.granted_tokens, self.ahead_layers = ready_tokens, frozenset()
        else:
            self.ahead_tokens, self.ahead_layers = ready_tokens, self.ahead_layers.union(layers or ())
        return {rank: tuple(spans) for rank, spans in shares.items()}

    def open_grant(
        self, shares: dict[int, tuple[orders.Span, ...]], layers: frozenset[str] | None, now: float
    ) -> int:
        if not self.is_moving:
            self.progress_at = now
        if self.first_grant_at is None:
            self.first_grant_at = now
        number = self.next_number
        self.next_number += 1
        self.grants[number] = Grant(shares, layers, set(shares))
        return number

    def close_grant(self, number: int) -> Grant:
        grant = self.grants.pop(number)
        self.spoiled_grants += grant.is_spoiled
        if grant.receipt is not None and not grant.is_spoiled:
            self.add_receipt(grant.receipt)
            self.bytes_by_path.update(grant.bytes_by_path)
        return grant

    def add_receipt(self, receipt: wire.Receipt) -> None:
        self.receipts.append(receipt)

    def expose(self, rank: int, blocks: tuple[int, ...]) -> None:
        self.exposed[rank] = blocks

    def review_quarantine(self) -> bool:
        """Work out which blocks may still be written: all of a share, until its rank has said which.

        Returns whether that has changed.
        """
        blocks: set[int] = set()
        for grant in self.grants.values():
            for rank in grant.loading:
                spans = () if rank in self.exposed else grant.shares[rank]
                blocks.update(self.exposed.get(rank, ()), *(span.blocks for span in spans))
        before, self.quarantined = self.quarantined, tuple(sorted(blocks))
        return before != self.quarantined
