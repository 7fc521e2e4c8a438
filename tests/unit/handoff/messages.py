"""One example of every wire message."""

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import wire
from nixl_connector.handoff.names import Name
from nixl_connector.layout.geometry import Field, Group, Kind, RankGeometry
from nixl_connector.layout.planner import Part

_FIELD = Field(name="kv", format="bfloat16", group=0, region=0, offset=0, block_stride=64, row_bytes=64)
_GEOMETRY = RankGeometry(groups=(Group(Kind.FULL, 16),), num_blocks=2, region_bytes=(128,), fields=(_FIELD,))
_RANK = wire.RankInfo(
    _GEOMETRY, b"nixl", (wire.Area(4096, 128, 1),), wire.Area(8192, 8192, None), 4096, 1, 1e9
)
_INFO = wire.EngineInfo("e1", {"model": "m"}, (_RANK,), verify=True)

FROM_TARGET = [
    wire.Hello("s", (1,), _INFO),
    wire.Announce("s", 1, Name(70, b"link", {70: b"tail"}), 69, "hold", "weights"),
    wire.LookUp("s", 1, 2, b"link", 48, "weights"),
    wire.Renew("s", (1, 2)),
    wire.Grant("s", 1, 2, 3, ((4, 16, 32),)),
    wire.Claim("s", 1, 2, 3, 4, Part(16, 32, 64, 8), (5, 6), 7),
    wire.Close("s", 1, keep=True),
    wire.Decline("s", "hold"),
    wire.Bye("s"),
    wire.Inquiry("s"),
]
FROM_SOURCE = [
    wire.Welcome("s", 1, _INFO, wire.LinkCost(1e9, 0.5), 30.0),
    wire.Refusal("s", Reason.INCOMPATIBLE, "why"),
    wire.UnknownSession("s", "e1", 2),
    wire.Alive("s"),
    wire.Found("s", 1, 48, True, Reason.WEIGHTS, 0.25, 0.5),
    wire.Status("s", 1, 2, wire.Stage.ADMITTED, 69, 64, "weights"),
    wire.Miss("s", 1, Reason.EXPIRED, "why"),
    wire.Written("s", 1, 3, wire.Receipt(True, 9, 0.5, -10)),
    wire.Closed("s", 1, 2),
    wire.InquiryReply("s", (1,), _INFO),
]
