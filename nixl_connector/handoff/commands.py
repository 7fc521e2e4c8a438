"""What the scheduler's thread and the hub tell each other. Neither ever waits for the other."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.ticket import Ticket

NULL_BLOCK = 0  # As in vLLM, it stands in a block table where there is no block, and never holds KV.


def blocks_at(table: list[int], positions: range) -> tuple[int, ...] | None:
    """None unless the table has a block at each of the positions."""
    found = table[positions.start : positions.stop]
    return tuple(found) if len(found) == len(positions) and NULL_BLOCK not in found else None


class Blocks(NamedTuple):
    """A stretch of one cache group's block table."""

    group: int
    first_position: int
    ids: list[int]


# Commands for the sender.


@dataclass(frozen=True, slots=True)
class Offer:
    """A request has arrived whose first `tokens` tokens are to be handed over."""

    hold: str
    prompt: Prompt
    tokens: int


@dataclass(frozen=True, slots=True)
class Save:
    """With these further blocks, the first `tokens` tokens are final once the workers pass `mark`."""

    hold: str
    mark: int
    tokens: int
    blocks: tuple[Blocks, ...]
    weights: str


@dataclass(frozen=True, slots=True)
class Keep:
    """The request has finished. Its hold lasts this long, unless a peer renews it."""

    hold: str
    lease_s: float
    is_optional: bool = False  # Its taker can do without, so it gives way even while it is renewed.


@dataclass(frozen=True, slots=True)
class Revoke:
    """The hold's blocks may be reused from now on."""

    hold: str
    reason: Reason


@dataclass(frozen=True, slots=True)
class Yield:
    """The cache is short of room. A level, not an amount, so that repeating it evicts nothing more."""

    down_to_blocks: int


# Commands for the receiver.


@dataclass(frozen=True, slots=True)
class Ask:
    """Find out how many of the prompt's first `tokens` tokens the ticket's engine can supply."""

    ask: int
    request_id: str
    ticket: Ticket
    prompt: Prompt
    tokens: int
    weights: str | None


@dataclass(frozen=True, slots=True)
class Load:
    """Fill these block tables with tokens [start, end) once the workers pass `mark`."""

    ask: int
    mark: int
    start: int
    end: int
    tables: list[list[int]]
    starts: dict[int, int] = field(default_factory=dict)  # Of groups whose empty blocks start elsewhere.


@dataclass(frozen=True, slots=True)
class Cancel:
    ask: int


@dataclass(frozen=True, slots=True)
class Reject:
    """The ticket's request never started, so its hold can go."""

    ticket: Ticket


Command = Offer | Save | Keep | Revoke | Yield | Ask | Load | Cancel | Reject


# Events, from the hub.


@dataclass(frozen=True, slots=True)
class Released:
    hold: str


@dataclass(frozen=True, slots=True)
class Available:
    ask: int
    tokens: int
    weights: str


class Outcome(Enum):
    LOADED = auto()
    CANCELLED = auto()
    ASK_AGAIN = auto()  # The KV may yet come, but the request must not sit on blocks until then.
    MISSED = auto()


@dataclass(frozen=True, slots=True)
class Ended:
    """Exactly one for each ask. The `exposed` blocks may still be written, until `Settled` follows."""

    ask: int
    outcome: Outcome
    reason: Reason | None = None
    detail: str = ""
    exposed: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Settled:
    ask: int


Event = Released | Available | Ended | Settled
