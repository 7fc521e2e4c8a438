"""What passes between the control thread and each worker agent: orders one way, reports the other.

Unlike the messages between engines, each arrives exactly once and in order.
"""

from enum import Enum, auto

from msgspec import Struct

from nixl_connector.config import TransferPath
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.notifications import Claim, Landed
from nixl_connector.handoff.wire import EngineInfo, LinkCost, Receipt
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.layout.planner import Part


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Span(Struct, frozen=True, array_like=True):
    """What a grant covers of one lane. A worker's spans of a grant are its *share*."""

    lane: int
    part: Part
    blocks: tuple[int, ...]  # In this engine's cache.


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
    cost: LinkCost
    verify: bool
    is_relayed: bool = False  # Claims go out as `Claimed`, and their answers come as `LandPart`.


class Disconnect(_Message, frozen=True):
    session: str


class WriteShare(_Message, frozen=True):
    """Write what the target's workers claim of these spans. Answered with one `ShareWritten`."""

    session: str
    ask: int
    lease: int
    grant: int
    spans: tuple[Span, ...]
    relayed: Claim | None = None  # The only claim, if it came by way of the control threads.
    layers: frozenset[str] | None = None  # None: all that the lanes carry.


class CancelWrites(_Message, frozen=True):
    """Send no more of this lease's writes than is on its way already."""

    session: str
    lease: int


class LoadShare(_Message, frozen=True):
    """Claim these spans from the source's workers. Answered with one `ShareLoaded`."""

    session: str
    ask: int
    lease: int
    grant: int
    spans: tuple[Span, ...]
    layers: frozenset[str] | None = None


class LandPart(_Message, frozen=True):
    landed: Landed


class StopLoad(_Message, frozen=True):
    """Claim no more for this ask. Answered with `LoadStopped`, unless its shares can all end at once."""

    session: str
    ask: int


class VoidClaims(_Message, frozen=True):
    """The source can no longer write for this stopped ask."""

    session: str
    ask: int


class CheckSource(_Message, frozen=True):
    """Look whether the source's workers that write to this one are all dead. If so, report `SourceGone`."""

    session: str


Order = (
    AssignRank
    | ConnectTarget
    | ConnectSource
    | Disconnect
    | WriteShare
    | CancelWrites
    | LoadShare
    | LandPart
    | StopLoad
    | VoidClaims
    | CheckSource
)


# Reports, from a worker agent.


class FencesPassed(_Message, frozen=True):
    """The device has finished all the work that was queued before these fences."""

    fences: tuple[int, ...]


class LayersPassed(_Message, frozen=True):
    """The device has written these further layers' KV, in the step that these fences will seal."""

    fences: tuple[int, ...]
    layers: tuple[str, ...]


class LayersRewritten(_Message, frozen=True):
    """In that step, a layer that may have been reported was written again."""

    fences: tuple[int, ...]


class TargetConnected(_Message, frozen=True):
    session: str
    cost: LinkCost | None = None  # None for a worker that sends this peer nothing.
    error: str = ""


class ShareWritten(_Message, frozen=True):
    """Nothing more is sent of this share."""

    session: str
    ask: int
    grant: int
    receipt: Receipt | None  # None: not written, or not in full.
    error: str = ""
    broken: bool = False  # NIXL failed, and the connection is of no more use.


class ShareLoaded(_Message, frozen=True):
    """Nothing more is written for this share. All of it is in the cache, unless it failed or was stopped."""

    session: str
    ask: int
    grant: int
    bytes_by_path: dict[TransferPath, int] = {}
    intact: bool = True  # Its checksums matched.


class Claimed(_Message, frozen=True):
    session: str
    claims: tuple[Claim, ...]


class LoadFailed(_Message, frozen=True):
    session: str
    ask: int
    reason: Reason
    detail: str


class LoadStopped(_Message, frozen=True):
    session: str
    ask: int
    blocks: tuple[int, ...]  # Those that may still be written.


class Awaited(Enum):
    SOURCE = auto()
    ROOM = auto()  # Other sources have it.
    DEVICE = auto()


class LoadsUnderWay(_Message, frozen=True):
    """Sent regularly while loads from this source take long."""

    session: str
    progressed: tuple[int, ...]  # The asks that have got further since the last one.
    awaited: Awaited


class SlotsInUse(_Message, frozen=True):
    nbytes: int


class SourceGone(_Message, frozen=True):
    session: str


Report = (
    FencesPassed
    | LayersPassed
    | LayersRewritten
    | TargetConnected
    | ShareWritten
    | ShareLoaded
    | Claimed
    | LoadFailed
    | LoadStopped
    | LoadsUnderWay
    | SlotsInUse
    | SourceGone
)
