"""Holds: the KV of one prompt each, which a source keeps for its targets and finds by name."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.commands import NULL_BLOCK, SaveBlocks
from nixl_connector.handoff.control.context import RETRY_S
from nixl_connector.handoff.control.timers import Timers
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
class Chunk:
    """What a step that has yet to be sealed adds to a hold."""

    tokens: int  # Where it ends.
    passed: Counter[str] = field(default_factory=Counter)  # By layer, how many workers have written it.
    ready_layers: frozenset[str] = frozenset()

    def pass_layers(self, layers: Iterable[str], ranks_by_layer: Mapping[str, int]) -> bool:
        """One more worker has written these. Returns whether it was the last for any."""
        self.passed.update(layers)
        ready = [layer for layer in layers if self.passed[layer] == ranks_by_layer[layer]]
        self.ready_layers = self.ready_layers.union(ready)
        return bool(ready)


@dataclass(slots=True, eq=False)
class Hold:
    id: str
    names: tuple[Name, ...]  # Its name, and its alias if it has one.
    tokens: int
    shared_id: str = ""  # The router's for both legs.
    text: bytes = b""  # If the prompt has media: its digest without them,
    media: int = 0  # and how many items.
    phase: HoldPhase = HoldPhase.QUEUED
    tables: dict[int, list[int]] = field(default_factory=dict)  # Block ids by group and position.
    block_count: int = 0  # Mirrors the save set's pins, so that this thread can choose what to evict.
    ready_tokens: int = 0  # Those that every worker has finished computing.
    chunks: list[Chunk] = field(default_factory=list)  # Those beyond them, in order.
    is_rewritten: bool = False  # A layer was written again after it had been offered.
    weights: str = ""
    hit_tokens: int = 0
    leases: set[int] = field(default_factory=set)
    is_optional: bool = False  # A kept conversation, which its target can do without.
    was_read: bool = False  # Some write from it has been vouched for.
    presented: bool = False  # Its ticket has come back, with another prompt.
    has_grace: bool = True  # False from when its target has said that it will not ask for a while.
    # Both count only while the hold is kept and has no lease.
    unleased_since: float = 0.0
    expires_at: float = float("inf")

    @property
    def is_unleased(self) -> bool:
        return self.phase is HoldPhase.FINISHED and not self.leases

    def is_called(self, names: tuple[Name, ...]) -> bool:
        return any(ours.digest == theirs.digest for ours in self.names for theirs in names)

    def may_be_for(self, shared_id: str) -> bool:
        """False for another request's, which its client could abort at any time."""
        return not (shared_id and self.shared_id) or shared_id == self.shared_id

    def may_be_of(self, weights: str | None) -> bool:
        """False only for a finished hold, since one that is not may be the asker's own."""
        return self.phase is not HoldPhase.FINISHED or weights in (None, self.weights)

    def add_blocks(self, save: SaveBlocks) -> None:
        self.phase = move(HOLD_MOVES, self.phase, HoldPhase.SAVING)
        self.weights, self.hit_tokens = save.weights, save.hit_tokens
        self.chunks.append(Chunk(save.tokens))
        for group, first_position, ids in save.blocks:
            table = self.tables.setdefault(group, [])
            table += [NULL_BLOCK] * (first_position - len(table)) + ids
            self.block_count += len(ids) - ids.count(NULL_BLOCK)

    def make_ready(self, tokens: int) -> None:
        self.ready_tokens = max(self.ready_tokens, tokens)
        self.chunks = [chunk for chunk in self.chunks if chunk.tokens > self.ready_tokens]

    def note_rewritten(self) -> None:
        self.is_rewritten = True

    def note_read(self) -> None:
        self.was_read = True

    def ready_tokens_in(self, layers: frozenset[str] | None) -> int:
        """How many tokens are final in these layers, or with None in all."""
        is_ahead = layers is not None and self.chunks and layers <= self.chunks[0].ready_layers
        return self.chunks[0].tokens if is_ahead else self.ready_tokens

    def keep(self, keep_s: float, now: float, *, is_optional: bool) -> None:
        self.phase = move(HOLD_MOVES, self.phase, HoldPhase.FINISHED)
        self.unleased_since, self.expires_at = now, now + keep_s
        self.is_optional = is_optional

    def add_lease(self, number: int) -> None:
        self.leases.add(number)
        self.has_grace = True

    def remove_lease(self, number: int) -> None:
        self.leases.remove(number)

    def await_next_ask(self, keep_s: float, now: float, *, evictable: bool) -> None:
        self.unleased_since, self.has_grace = now, not evictable
        self.expires_at = max(self.expires_at, now + keep_s)

    def linger(self, now: float) -> None:
        self.presented = True
        self.expires_at = min(self.expires_at, now + LINGER_S)


class Holds:
    """Finds holds by id, by name, and by what is next to expire or to be evicted. No look-up scans them."""

    def __init__(self, groups: dict[int, Group], lookahead_tokens: int, *, causal: bool) -> None:
        self._groups = groups
        self._lookahead_tokens = lookahead_tokens
        self._causal = causal
        self.block_count = 0
        self._by_id: dict[str, Hold] = {}
        self._by_digest: dict[bytes, list[Hold]] = {}
        self._by_text: dict[bytes, list[Hold]] = {}
        self._unfinished: set[str] = set()
        self._expiries: Timers[str] = Timers()
        # Both by `unleased_since`.
        self._unleased: Timers[str] = Timers()
        self._leased_turns: Timers[str] = Timers()
        # Why recent holds ended, for targets that ask too late. It is noted by id and by name, since not
        # every request knows its hold's id: a prompt list shares one ticket, and a concurrent leg has none.
        self._ended_reasons: OrderedDict[str | bytes, Reason] = OrderedDict()

    def __iter__(self) -> Iterator[Hold]:
        return iter(list(self._by_id.values()))

    @property
    def any_unfinished(self) -> bool:
        return bool(self._unfinished)

    def get(self, hold_id: str) -> Hold | None:
        return self._by_id.get(hold_id)

    def named(self, names: tuple[Name, ...]) -> list[Hold]:
        return next(filter(None, (self._by_digest.get(name.digest) for name in names)), [])

    def has_more_media(self, text: bytes, media: int) -> bool:
        return any(hold.media > media for hold in self._by_text.get(text, ()))

    def add(self, hold: Hold) -> None:
        self._by_id[hold.id] = hold
        if hold.media:
            self._by_text.setdefault(hold.text, []).append(hold)
        self._unfinished.add(hold.id)
        for name in hold.names:
            self._by_digest.setdefault(name.digest, []).append(hold)
            self._ended_reasons.pop(name.digest, None)

    def add_blocks(self, hold: Hold, save: SaveBlocks) -> None:
        before = hold.block_count
        hold.add_blocks(save)
        self.block_count += hold.block_count - before

    def refile(self, hold: Hold) -> None:
        """To be called when a hold has been kept, or has gained or lost a lease."""
        self._unfile(hold)
        if hold.phase is not HoldPhase.FINISHED:
            self._unfinished.add(hold.id)
        elif hold.is_unleased:
            self._expiries.start(hold.id, hold.expires_at)
            self._unleased.start(hold.id, hold.unleased_since if hold.has_grace else float("-inf"))
        elif hold.is_optional:
            self._leased_turns.start(hold.id, hold.unleased_since)

    def expired(self, now: float) -> Iterator[Hold]:
        return map(self._by_id.__getitem__, self._expiries.due(now, RETRY_S))

    def take_spare(self, kept_by: float) -> Hold | None:
        """The next to evict: the hold that has been without a lease for longest, or else a leased turn."""
        hold_id = self._unleased.take_first(kept_by) or self._leased_turns.take_first(kept_by)
        return None if hold_id is None else self._by_id[hold_id]

    def remove(self, hold: Hold, reason: Reason) -> None:
        self._unfile(hold)
        del self._by_id[hold.id]
        self.block_count -= hold.block_count
        self._note_end(hold.id, reason)
        if hold.media:
            self._by_text[hold.text].remove(hold)
            if not self._by_text[hold.text]:
                del self._by_text[hold.text]
        for name in hold.names:
            self._by_digest[name.digest].remove(hold)
            if not self._by_digest[name.digest]:
                del self._by_digest[name.digest]
            if reason in (Reason.RESET, Reason.EVICTED, Reason.EXPIRED):
                self._note_end(name.digest, reason)

    def why_absent(self, hold_id: str, names: tuple[Name, ...]) -> Reason | None:
        """Why that hold, or else the last of that name, was taken away before it could be used."""
        keys: list[str | bytes] = [hold_id, *(name.digest for name in names)]
        reasons = map(self._ended_reasons.get, keys)
        return next((reason for reason in reasons if reason not in (None, Reason.UNKNOWN)), None)

    def _unfile(self, hold: Hold) -> None:
        self._unfinished.discard(hold.id)
        for timers in (self._expiries, self._unleased, self._leased_turns):
            timers.cancel(hold.id)

    def _note_end(self, key: str | bytes, reason: Reason) -> None:
        self._ended_reasons[key] = reason
        self._ended_reasons.move_to_end(key)
        if len(self._ended_reasons) > MAX_ENDED_REASONS:
            self._ended_reasons.popitem(last=False)

    def supply(self, hold: Hold, names: tuple[Name, ...], wanted_tokens: int) -> int:
        """How many of the first tokens of the prompt with these names the hold can stand in for."""
        if not self._causal and not hold.is_called(names):
            return 0
        shared_tokens = max(ours.shared_tokens(theirs) for ours in hold.names for theirs in names)
        tokens = min(hold.tokens, wanted_tokens, shared_tokens - self._lookahead_tokens)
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
