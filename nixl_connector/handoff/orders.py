"""The messages inside an engine, between its hub and each worker's mover. They arrive once and in order."""

from msgspec import Struct

from nixl_connector.handoff.wire import Card, Claim, LinkCost, Receipt
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.layout.planner import Part


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


# Orders, from the hub.


class Join(_Message, frozen=True):
    """The first order: this worker's place in its engine."""

    rank: int
    geometries: tuple[RankGeometry, ...]


class MeetTarget(_Message, frozen=True):
    """Connect to a peer and measure the link. Answered with `Met`."""

    session: str
    card: Card
    verify: bool


class MeetSource(_Message, frozen=True):
    session: str
    card: Card


class Forget(_Message, frozen=True):
    session: str


class Write(_Message, frozen=True):
    """Answered with exactly one `Wrote`, when no more of it can be sent."""

    claim: Claim
    blocks: tuple[int, ...]


class Abandon(_Message, frozen=True):
    """Send no more of this lease's writes than is on its way already."""

    session: str
    lease: int


class Land(_Message, frozen=True):
    """Scatter a slot into the cache, check the cache against a checksum, or both. Answered with `Landed`."""

    session: str
    ask: int
    number: int
    lane: int
    part: Part
    blocks: tuple[int, ...]
    slot: int
    scatter: bool
    checksum: int | None


class Watch(_Message, frozen=True):
    """Answered with `Gone` if every worker of the peer that writes to this one has ended."""

    session: str


Order = Join | MeetTarget | MeetSource | Forget | Write | Abandon | Land | Watch


# Reports, from a mover.


class Passed(_Message, frozen=True):
    """The device has finished all the work that was queued before these marks."""

    marks: tuple[int, ...]


class Met(_Message, frozen=True):
    session: str
    cost: LinkCost | None = None  # None for a worker that sends this peer nothing.
    error: str = ""


class Wrote(_Message, frozen=True):
    session: str
    ask: int
    receipt: Receipt | None  # None: not written, or not in full.
    number: int
    error: str = ""
    broken: bool = False  # NIXL failed, and the connection is of no more use.


class Landed(_Message, frozen=True):
    session: str
    ask: int
    number: int
    intact: bool = True
    error: str = ""


class Gone(_Message, frozen=True):
    session: str


Report = Passed | Met | Wrote | Landed | Gone
