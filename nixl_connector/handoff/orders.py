"""The messages inside an engine, between its hub and each worker's mover. They arrive once and in order."""

from msgspec import Struct

from nixl_connector.handoff.wire import Card, Claim, LinkCost, Receipt
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.layout.planner import Part


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


# Orders, from the hub.


class Join(_Message):
    """The first order: this worker's place in its engine."""

    rank: int
    geometries: tuple[RankGeometry, ...]


class MeetTarget(_Message):
    """Connect to a peer and measure the link. Answered with `Met`."""

    session: str
    card: Card
    verify: bool


class MeetSource(_Message):
    session: str
    card: Card


class Forget(_Message):
    session: str


class Write(_Message):
    """Answered with exactly one `Wrote`, when no more of it can be sent."""

    claim: Claim
    blocks: tuple[int, ...]


class Abandon(_Message):
    """Send no more of this lease's writes than is on its way already."""

    session: str
    lease: int


class Land(_Message):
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


class Watch(_Message):
    """Answered with `Gone` if NIXL has lost every worker of the peer that writes to this one."""

    session: str


Order = Join | MeetTarget | MeetSource | Forget | Write | Abandon | Land | Watch


# Reports, from a mover.


class Passed(_Message):
    """The device has finished all the work that was queued before these marks."""

    marks: tuple[int, ...]


class Met(_Message):
    session: str
    cost: LinkCost | None = None  # None for a worker that sends this peer nothing.
    error: str = ""


class Wrote(_Message):
    session: str
    ask: int
    receipt: Receipt | None  # None: not written, or not in full.
    number: int
    error: str = ""
    broken: bool = False  # NIXL failed, and the connection is of no more use.


class Landed(_Message):
    session: str
    ask: int
    number: int
    intact: bool = True
    error: str = ""


class Gone(_Message):
    session: str


Report = Passed | Met | Wrote | Landed | Gone
