"""What passes between the scheduler's thread and the control thread: commands one way, events the other."""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct, field

from nixl_connector.config import TransferPath
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.links import Links
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.offers import Leads, Offer
from nixl_connector.handoff.ticket import Ticket
from nixl_connector.trust import Address

NULL_BLOCK = 0  # As in vLLM, it stands in a block table where there is no block, and never holds KV.
Tables = list[list[int]]  # Block ids by cache group and position. A recurrent group has one entry.


def blocks_at(table: list[int], positions: range) -> tuple[int, ...] | None:
    """The blocks at these positions of a block table, or None if any is missing."""
    found = table[positions.start : positions.stop]
    return tuple(found) if len(found) == len(positions) and NULL_BLOCK not in found else None


class TableSlice(NamedTuple):
    """A stretch of one cache group's block table."""

    group: int
    first_position: int
    ids: list[int]


# Commands about the engine itself.


class Arrived(Struct, frozen=True):
    """From vLLM's input thread: a request has come, which the scheduler will see after the step under way."""

    request_id: str
    prompt: Prompt
    tokens: int
    ticket: Ticket | None  # If it is going to ask.


class Accepted(Struct, frozen=True):
    """The scheduler has seen the request. It comes after the `AddHold` and before the `OpenAsk`."""

    request_id: str


class Stepped(Struct, frozen=True):
    pass


class SetPaused(Struct, frozen=True):
    is_paused: bool


# The control thread is not woken for these. It takes them with its next input, or its next tick.
UNHURRIED = (Arrived, Accepted, Stepped)


# Commands for the engine as a source.


class AddHold(Struct, frozen=True):
    """A request has arrived whose first `tokens` tokens are to be handed over."""

    hold: str
    prompt: Prompt
    tokens: int
    shared_id: str = ""  # The router's for both legs.


class RejectLeg(Struct, frozen=True):
    """From vLLM's input thread: the API server has refused the prefill leg with this id of the router's."""

    shared_id: str


class SaveBlocks(Struct, frozen=True):
    """With these further blocks, the first `tokens` tokens are final once the workers pass `fence`."""

    hold: str
    fence: int
    tokens: int
    blocks: tuple[TableSlice, ...]
    weights: str
    hit_tokens: int = 0  # The request's hit in the prefix cache.


class KeepHold(Struct, frozen=True):
    """The request has finished. Its hold lasts for `keep_s`, or for as long as it has a lease."""

    hold: str
    keep_s: float
    is_optional: bool = False  # A kept conversation, which can be evicted even while it has a lease.


class RevokeHold(Struct, frozen=True):
    """The hold's blocks may be reused from now on."""

    hold: str
    reason: Reason


class EvictHolds(Struct, frozen=True):
    """Evict holds until they pin at most `down_to_blocks`. Repeating the command evicts no more."""

    down_to_blocks: int


class CachedBlocks(NamedTuple):
    """A stretch of one prompt's block table in one cache group."""

    links: Links
    weights: str
    group: int
    first_position: int
    # Two lists, since a tuple for each block of a long prefix hit would cost the scheduler milliseconds.
    blocks: list[int]
    stamps: list[object]  # None for a block that is not in the prefix cache.


class IndexBlocks(Struct, frozen=True):
    """These blocks may be served to peers once the workers pass `fence`."""

    fence: int
    cached: tuple[CachedBlocks, ...]
    step_tokens: int = 0  # If the fence ends a prefill step: all the tokens of that step.


class StopServing(Struct, frozen=True):
    """The prefix cache is being emptied, so end the leases on it."""


# Commands for the engine as a target.


class SetPrefixPeers(Struct, frozen=True):
    """From the resolver's thread."""

    addresses: frozenset[Address]


class LookUp(Struct, frozen=True):
    """Find the best of the peers' cached prefixes, up to `tokens`. vLLM's input thread may send this too."""

    request_id: str
    links: Links
    tokens: int
    weights: str | None
    leads: Leads
    skips_own: bool  # Peers are not asked about what this engine has itself.


class OpenAsk(Struct, frozen=True):
    """Find out how many of the prompt's first `tokens` tokens the ticket's engine can supply."""

    ask: int
    request_id: str
    ticket: Ticket
    prompt: Prompt
    tokens: int
    weights: str | None
    was_stalled: bool = False  # If its hold has gone since, this engine is to blame.
    links: Links | None = None  # The ask is for that engine's prefix cache, and not for the ticket's hold.
    worth_s: float = float("inf")  # How long computing those tokens would take.


class LoadBlocks(Struct, frozen=True):
    """Fill these block tables with tokens [start, end) once the workers pass `fence`."""

    ask: int
    fence: int | None  # None: no work that is queued on them can touch the blocks.
    start: int
    end: int
    tables: Tables
    starts: dict[int, int] = field(default_factory=dict)  # The first token by group, if not `start`.


class CancelAsk(Struct, frozen=True):
    ask: int


class DeclineTicket(Struct, frozen=True):
    """The ticket's request never started, so its hold can go."""

    ticket: Ticket


Command = (
    Arrived
    | Accepted
    | Stepped
    | SetPaused
    | AddHold
    | RejectLeg
    | SaveBlocks
    | KeepHold
    | RevokeHold
    | EvictHolds
    | IndexBlocks
    | StopServing
    | SetPrefixPeers
    | LookUp
    | OpenAsk
    | LoadBlocks
    | CancelAsk
    | DeclineTicket
)


# Events, from the control thread.


class HoldReleased(Struct, frozen=True):
    hold: str
    reason: Reason = Reason.UNKNOWN  # What a later ask would be told. This one, if a target has let it go.
    was_read: bool = False


class TargetsChanged(Struct, frozen=True):
    """What the engines that ask for our KV are like."""

    token_wire_s: float = 0  # A token's time on the slowest link. 0 if they ask only after the prefill.
    take_router_tickets: bool = False  # None is of a release that cannot read those, as far as we can tell.
    window_slack_tokens: int = 0  # How much further back than ours their first block of a window can begin.


class KVAvailable(Struct, frozen=True):
    ask: int
    tokens: int
    weights: str
    hit_tokens: int | None = None  # The source's own prefix-cache hit, if it says.


class PrefixFound(Struct, frozen=True):
    """Answers a `LookUp`."""

    request_id: str
    start: int  # Peers were asked only about the tokens from here on.
    offer: Offer | None = None
    links: bytes = b""  # Those that the offer covers.


class AskOutcome(Enum):
    LOADED = auto()
    CANCELLED = auto()
    ASK_AGAIN = auto()  # The KV may yet come, but the request must not sit on blocks until then.
    MISSED = auto()


class AskReport(Struct, frozen=True):
    """How far an ask got, for metrics and traces."""

    has_answered: bool  # An engine was at the ticket's address.
    # The start and the end of each phase that it reached, on the scheduler's clock.
    phases: dict[str, tuple[float, float]] = field(default_factory=dict)
    tokens: int = 0  # Those that it had blocks for.
    bytes_by_path: dict[TransferPath, int] = field(default_factory=dict)  # Those that were vouched for.

    @property
    def nbytes(self) -> int:
        return sum(self.bytes_by_path.values())

    @property
    def path(self) -> TransferPath | None:
        """The one that most bytes took."""
        return max(self.bytes_by_path, key=self.bytes_by_path.__getitem__, default=None)


class AskEnded(Struct, frozen=True):
    """Exactly one for each ask. The source may write the `quarantined` blocks until `QuarantineShrunk`."""

    ask: int
    outcome: AskOutcome
    reason: Reason | None = None  # Why it missed, or must ask again.
    detail: str = ""
    quarantined: tuple[int, ...] = ()
    to_accept: str | None = None  # The request, if it is to ask again. It counts as arrived until `Accepted`.
    lacks_media: bool = False
    was_stalled: bool = False  # For the request's next `OpenAsk`.
    report: AskReport | None = None  # None if this engine ended it without the source's doing.


class QuarantineShrunk(Struct, frozen=True):
    ask: int
    blocks: tuple[int, ...] = ()  # Those that stay in it.


Event = HoldReleased | TargetsChanged | PrefixFound | KVAvailable | AskEnded | QuarantineShrunk


class Writes(NamedTuple):
    """The writes under way, which the scheduler's thread asks for before the cache's memory is given up."""

    incoming: list[Address]  # The sources that may still write to this engine.
    outgoing: int
