"""What passes between two engines' worker agents, as NIXL notifications.

They may be lost or overtake each other, but none arrives twice. They travel as MessagePack arrays, so a field
can be added only at the end, and with a default.
"""

import msgspec
from msgspec import Struct

from nixl_connector.handoff.wire import Count, Token
from nixl_connector.layout.planner import Part


class Claim(Struct, frozen=True, array_like=True):
    """Asks for one part of a grant: into `blocks` if there are any, and else into slots from `slot` on."""

    ask: Count
    lease: Count
    grant: Count
    number: Count  # A worker never uses one twice.
    lane: Count
    part: Part
    blocks: tuple[Count, ...] = ()
    slot: Count = 0
    through_host: bool = False  # Each side that has pinned slots uses those.


class _Notification(Struct, frozen=True, array_like=True):
    session: Token


class Claims(_Notification, frozen=True, tag=0):
    claims: tuple[Claim, ...]


class Landed(_Notification, frozen=True, tag=1):
    """Attached to each write, so NIXL delivers it after the bytes. It does not vouch for them."""

    number: Count
    nbytes: Count  # Less than the claim's, if the source writes that in several pieces.
    gathered: bool
    checksum: int | None = None
    piece: Count | None = None  # If given, the source wants a `Received`.


class Received(_Notification, frozen=True, tag=2):
    """For a source whose NIXL backend reports a write as done before it has arrived."""

    piece: Count


Notification = Claims | Landed | Received
_decoder: msgspec.msgpack.Decoder[Notification] = msgspec.msgpack.Decoder(Notification)


def decode(frame: bytes) -> Notification | None:
    """None for anything else, such as a peer's test of its connection."""
    try:
        return _decoder.decode(frame)
    except (msgspec.DecodeError, ValueError, OverflowError):
        return None
