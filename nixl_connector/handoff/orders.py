"""What passes between the control thread and each worker agent: orders one way, reports the other.

Unlike the messages between engines, each arrives exactly once and in order.
"""

from msgspec import Struct

from nixl_connector.handoff.wire import Claim, EngineInfo, LinkCost, Receipt
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.layout.planner import Part


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


# Orders, from the control thread.


class AssignRank(_Message, frozen=True):
    """The first order: this worker's place in its engine."""

    rank: int
    geometries: tuple[RankGeometry, ...]


class ConnectTarget(_Message, frozen=True):
    """Connect to a peer and measure the link. Answered with `TargetConnected`."""

    session: str
    info: EngineInfo
    verify: bool


class ConnectSource(_Message, frozen=True):
    session: str
    info: EngineInfo


class Disconnect(_Message, frozen=True):
    session: str


class WritePart(_Message, frozen=True):
    """Write a claimed part from these blocks. Answered with one `WriteFinished` when nothing more is sent."""

    claim: Claim
    blocks: tuple[int, ...]


class CancelWrites(_Message, frozen=True):
    """Send no more of this lease's writes than is on its way already."""

    session: str
    lease: int


class CommitPart(_Message, frozen=True):
    """Scatter a slot into the cache, verify a checksum, or both. Answered with `CommitFinished`."""

    session: str
    ask: int
    number: int
    lane: int
    part: Part
    blocks: tuple[int, ...]
    slot: int
    scatter: bool
    checksum: int | None


class CheckSource(_Message, frozen=True):
    """Look whether the source's workers that write to this one are all dead. If so, report `SourceGone`."""

    session: str


Order = (
    AssignRank
    | ConnectTarget
    | ConnectSource
    | Disconnect
    | WritePart
    | CancelWrites
    | CommitPart
    | CheckSource
)


# Reports, from a worker agent.


class FencesPassed(_Message, frozen=True):
    """The device has finished all the work that was queued before these fences."""

    fences: tuple[int, ...]


class TargetConnected(_Message, frozen=True):
    session: str
    cost: LinkCost | None = None  # None for a worker that sends this peer nothing.
    error: str = ""


class WriteFinished(_Message, frozen=True):
    session: str
    ask: int
    receipt: Receipt | None  # None: not written, or not in full.
    number: int
    error: str = ""
    broken: bool = False  # NIXL failed, and the connection is of no more use.


class CommitFinished(_Message, frozen=True):
    session: str
    ask: int
    number: int
    intact: bool = True
    error: str = ""


class SourceGone(_Message, frozen=True):
    session: str


Report = FencesPassed | TargetConnected | WriteFinished | CommitFinished | SourceGone
