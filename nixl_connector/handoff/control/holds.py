"""Holds: the KV of one prompt each, which a source keeps for its targets and finds by name."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.commands import NULL_BLOCK, SaveBlocks
from nixl_connector.handoff.names import Name
from nixl_connector.handoff.phases import move
from nixl_connector.layout.geometry import Group, Kind

MAX_ENDED_REASONS = 4096
# How long a hold stays once its ticket has come back with another prompt. The requests of a prompt list all
# carry the first one's ticket, and the first may not have asked yet.
LINGER_S = 0.5


class HoldPhase(Enum):
    QUEUED = auto()  # Its request waits to be scheduled.
    SAVING = auto()
    FINISHED = auto()  # Its request has finished, and the hold stays for a target to ask.


HOLD_MOVES = {
    HoldPhase.QUEUED: {HoldPhase.SAVING},
    HoldPhase.SAVING: {HoldPhase.SAVING, HoldPhase.FINISHED},
    HoldPhase.FINISHED: set(),
}


@dataclass(slots=True, eq=False)
class Hold:
    id: str
    name: Name
    tokens: int
    phase: HoldPhase = HoldPhase.QUEUED
    tables: dict[int, list[int]] = field(default_factory=dict)  # Block ids by group and position.
    block_count: int = 0  # Mirrors the save set's pins, so that this thread can choose what to evict.
    ready_tokens: int = 0  # Those that every worker has finished computing.
    weights: str = ""
    leases: set[int] = field(default_factory=set)
    is_optional: bool = False  # A kept conversation, which its target can do without.
    presented: bool = False  # Its ticket has come back, with another prompt.
    # Both count only while the hold is kept and has no lease.
    unleased_since: float = 0.0
    expires_at: float = float("inf")

    @property
    def is_unleased(self) -> bool:
        return self.phase is HoldPhase.FINISHED and not self.leases

    def add_blocks(self, save: SaveBlocks) -> None:
        self.phase = move(HOLD_MOVES, self.phase, HoldPhase.SAVING)
        self.weights = save.weights
        for group, first_position, ids in save.blocks:
            table = self.tables.setdefault(group, [])
            table += [NULL_BLOCK] * (first_position - len(table)) + ids
            self.block_count += len(ids) - ids.count(NULL_BLOCK)

    def make_ready(self, tokens: int) -> None:
        self.ready_tokens = max(self.ready_tokens, tokens)

    def keep(self, keep_s: float, now: float, *, is_optional: bool) -> None:
        self.phase = move(HOLD_MOVES, self.phase, HoldPhase.FINISHED)
        self.unleased_since, self.expires_at = now, now + keep_s
        self.is_optional = is_optional

    def add_lease(self, number: int) -> None:
        self.leases.add(number)

    def remove_lease(self, number: int) -> None:
        self.leases.remove(number)

    def await_next_ask(self, keep_s: float, now: float) -> None:
        self.unleased_since = now
        self.expires_at = max(self.expires_at, now + keep_s)

    def linger(self, now: float) -> None:
        self.presented = True
        self.expires_at = min(self.expires_at, now + LINGER_S)


class Holds:
    def __init__(self, groups: dict[int, Group], lookahead_tokens: int, *, causal: bool) -> None:
        self._groups = groups
        self._lookahead_tokens = lookahead_tokens
        self._causal = causal
        self._by_id: dict[str, Hold] = {}
        self._by_digest: dict[bytes, list[Hold]] = {}
        # Why recent holds ended, by id, for targets that ask too late. A reset is also noted by name, since
        # not every request knows its hold's id: a prompt list shares one ticket, a concurrent leg has none.
        self._ended_reasons: dict[str | bytes, Reason] = {}

    def __iter__(self) -> Iterator[Hold]:
        return iter(list(self._by_id.values()))

    def get(self, hold_id: str) -> Hold | None:
        return self._by_id.get(hold_id)

    def named(self, name: Name) -> list[Hold]:
        return self._by_digest.get(name.digest, [])

    def add(self, hold: Hold) -> None:
        self._by_id[hold.id] = hold
        self._by_digest.setdefault(hold.name.digest, []).append(hold)

    def remove(self, hold: Hold, reason: Reason) -> None:
        del self._by_id[hold.id]
        self._by_digest[hold.name.digest].remove(hold)
        if not self._by_digest[hold.name.digest]:
            del self._by_digest[hold.name.digest]
        self._ended_reasons[hold.id] = reason
        if not reason.is_failure:
            self._ended_reasons.pop(hold.name.digest, None)  # So that it counts as the latest.
            self._ended_reasons[hold.name.digest] = reason
        while len(self._ended_reasons) > MAX_ENDED_REASONS:
            del self._ended_reasons[next(iter(self._ended_reasons))]

    def why_absent(self, hold_id: str) -> Reason:
        return self._ended_reasons.get(hold_id, Reason.UNKNOWN)

    def why_withdrawn(self, name: Name) -> Reason | None:
        """The reset or weight update, if any, that lately ended a hold of this name."""
        return self._ended_reasons.get(name.digest)

    def supply(self, hold: Hold, name: Name, wanted_tokens: int) -> int:
        """How many of the first tokens of the prompt called `name` the hold can stand in for."""
        if not self._causal and name.digest != hold.name.digest:
            return 0
        tokens = min(hold.tokens, wanted_tokens, hold.name.shared_tokens(name) - self._lookahead_tokens)
        if tokens <= 0 or not all(
            _reaches_back(group, hold.tokens, tokens) for group in self._groups.values()
        ):
            return 0
        return tokens


def needed_positions(group: Group, tokens: int) -> range:
    """The part of a block table that lets the token after the first `tokens` be computed."""
    if group.kind is Kind.STATE:
        return range(1)
    first, end = group.needed(0, tokens)
    return range(first // group.block_tokens, -(-end // group.block_tokens))


def _reaches_back(group: Group, held_tokens: int, tokens: int) -> bool:
    """Whether what a group keeps after `held_tokens` includes all that it needs after only `tokens`."""
    if group.kind is Kind.STATE:
        return tokens == held_tokens
    if group.replayed:
        return group.needed(0, tokens)[0] >= group.needed(0, held_tokens)[0]
    return needed_positions(group, tokens).start >= needed_positions(group, held_tokens).start
