"""The messages between engines. The source holds KV and listens; the target dials, asks and grants.

Structs travel as MessagePack maps and unknown fields are ignored, so a field with a default can be
added without a new version. Any message may be lost, repeated or late.
"""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.links import MAX_LINKS
from nixl_connector.handoff.names import DIGEST_BYTES, Name
from nixl_connector.layout.geometry import MAX_FIELDS, RankGeometry
from nixl_connector.layout.planner import Part

VERSIONS = (1, 2)
MAX_FRAME_BYTES = 4 * 2**20
MAX_TEXT_CHARS = 4096
MAX_RANKS = 256
MAX_PEERS = 512  # In each direction.
MAX_ASKS = 8192  # Open at once between two engines.
MAX_GRANTS = 4096  # Unanswered at once between two engines.
MAX_CLAIMS = 4096  # The same, between all their workers.
MAX_SAMPLE = 64  # Asks without blocks that one heartbeat names.
# Of a link's time, what may go into posting descriptors. That thread also waits for the GIL, and plans.
POSTING_SHARE = 1 / 3

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Token = Annotated[str, Meta(pattern=r"\A[\w-]{1,64}\Z")]
Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARS)]
Fingerprint = Annotated[dict[Text, Text], Meta(max_length=256)]
Layers = Annotated[frozenset[Text], Meta(max_length=MAX_FIELDS)]  # By name.
LinkBytes = Annotated[bytes, Meta(max_length=MAX_LINKS * DIGEST_BYTES)]  # One after another.

# The fields that go by another name on the wire. Like each message's tag, these can never change.
_WIRE_NAMES = {"info": "card", "fingerprint": "facts", "resolved_fingerprint": "resolved_facts"}


class Area(Struct, frozen=True):
    """Memory that is registered with NIXL."""

    address: Count
    nbytes: Count
    gpu: Count | None  # The device's index; None for host memory.


class Beacon(Struct, frozen=True):
    """A TCP port that answers with the token for as long as a worker lives."""

    host: Text
    port: Annotated[int, Meta(ge=1, le=65535)]
    token: Token


class RankInfo(Struct, frozen=True):
    """What a peer must know about one worker."""

    geometry: RankGeometry
    agent: bytes  # NIXL's metadata.
    cache: tuple[Area, ...]  # One for each region; none where only the slots are registered.
    staging: Area  # Slot 0 takes probes and is never read; slots 1 to `slots` take parts.
    slot_bytes: Annotated[int, Meta(ge=4096, le=2**32)]
    slots: Count
    copy_bytes_per_s: Amount
    part_slots: Annotated[int, Meta(ge=1, le=2**16)] = 1  # How many neighbouring slots one part may fill.
    # More slots of that size, in pinned host memory, for links on which the GPU's own memory is slow.
    pinned: Area | None = None
    pinned_slots: Count = 0
    beacon: Beacon | None = None  # Only on LIBFABRIC.

    def slot_area(self, prefers_pinned: bool) -> Area:
        return self.pinned if prefers_pinned and self.pinned is not None else self.staging


class EngineInfo(Struct, frozen=True, rename=_WIRE_NAMES):
    engine: Token  # New at every start: configured ids and addresses outlive a process.
    fingerprint: Fingerprint  # What, beyond geometry, determines the KV.
    ranks: Annotated[tuple[RankInfo, ...], Meta(min_length=1, max_length=MAX_RANKS)]
    verify: bool = False
    # As the workers resolved it. Earlier releases send none, and compare the scheduler's `fingerprint`.
    resolved_fingerprint: Fingerprint | None = None
    model_path: Text = ""  # Only to tell the operator which checkpoints differ. Earlier releases send none.


class LinkCost(Struct, frozen=True):
    """Measured on first contact."""

    bytes_per_s: Amount
    descriptor_s: Amount
    through_host: bool = False  # These are the costs between host memories, which are lower than the GPUs'.

    def wire_s(self, nbytes: int) -> float:
        return nbytes / self.bytes_per_s if self.bytes_per_s else 0

    def copy_pays(self, run_bytes: float, copy_bytes_per_s: float, launch_s: float = 0) -> bool:
        """Whether copying a run through a slot is quicker than giving it a descriptor of its own.

        The link sends one run while the next is posted. So if posting takes a small share of the time, it
        costs nothing, and a copy would only take the device from the model. `launch_s` is the run's share
        of what it takes to start the copies and to wait for them.
        """
        return run_bytes < (self.descriptor_s - launch_s) * min(
            copy_bytes_per_s, self.bytes_per_s / POSTING_SHARE
        )


class Message(Struct, frozen=True, tag_field="type", rename=_WIRE_NAMES):
    session: Token  # Chosen by the target for each pairing.


# From the target.


class Hello(Message, frozen=True, tag="hello"):
    versions: Annotated[tuple[int, ...], Meta(max_length=64)]
    info: EngineInfo
    has_asks: bool = False  # Requests wait for this pairing, so their holds must not be evicted meanwhile.
    is_checked: bool = True  # False: the target has enforce_handshake_compat off, and takes any model's KV.
    wants_alive: bool = False  # At once, as the `Welcome` takes a while. `doctor` expects only that.


class Announce(Message, frozen=True, tag="announce"):
    """Asks for the KV of a name, and opens a lease on it."""

    ask: Count
    name: Name
    tokens: Count  # The most that the target can use.
    hold: Text  # From the ticket. Empty: the source's leg may still be on its way.
    weights: Text | None = None  # None: KV of any weight version will do.
    alias: Name | None = None
    # Only with an early ticket, which says nothing of its request. Earlier releases ignore them.
    shared_id: Text = ""  # The router's for both legs.
    is_only_ticket: bool = False
    text: Annotated[bytes, Meta(max_length=DIGEST_BYTES)] = b""  # The prompt's digest without its media,
    media: Count = 0  # and how many items it has.
    # In place of a name and a hold: the ask is for the prefix cache of a source that shares it.
    links: LinkBytes = b""

    @property
    def names(self) -> tuple[Name, ...]:
        return (self.name,) if self.alias is None else (self.alias, self.name)


class LookUp(Message, frozen=True, tag="lookup"):
    """Asks how much of a prompt is in the prefix cache. Only for a source that has said that it shares it."""

    number: Count
    first_link: Count  # The target has the tokens before it.
    links: LinkBytes
    tokens: Count  # The most that is asked about.
    weights: Text | None = None


class Renew(Message, frozen=True, tag="renew"):
    """Keeps the session and these asks' leases alive. Each is answered with its status."""

    asks: Annotated[tuple[Count, ...], Meta(max_length=MAX_ASKS)]
    # If given, all the session's leases are renewed, and `asks` is a sample that makes up for lost messages.
    open_asks: Count | None = None


class Grant(Message, frozen=True, tag="grant"):
    """Asks for a range of tokens to be written, by all ranks. The target's workers tell them where to."""

    ask: Count
    lease: Count
    number: Count  # Rises within a lease, so that a repeated grant is never written twice.
    spans: tuple[tuple[Count, Count, Count], ...]  # Of each: the lane, its first token and its end.
    layers: Layers | None = None  # None: all that the lanes carry.


class Claim(Message, frozen=True, tag="claim"):
    """Only in version 1. Asks for one part to be written: into `blocks` if there are any, else `slot`."""

    ask: Count
    lease: Count
    number: Count  # Rises within a lease, so that a repeated claim is never written twice.
    lane: Count
    part: Part
    blocks: tuple[Count, ...] = ()
    slot: Count = 0


class Close(Message, frozen=True, tag="close"):
    """Ends an ask. Answered with `Closed` once nothing more can be written for it."""

    ask: Count
    keep: bool = False  # The request will ask again, so its hold must stay.
    evictable: bool = False  # But not for a while, so the hold needs no grace period.
    is_settled: bool = False  # The target has no memory set aside for it, and needs no answer.


class Decline(Message, frozen=True, tag="decline"):
    """The ticket will not be used. Needs no pairing, so that a refused target can send it too."""

    hold: Text


class Bye(Message, frozen=True, tag="bye"):
    pass


class Inquiry(Message, frozen=True, tag="inquiry"):
    """For diagnosis. Needs no pairing, and is answered with `InquiryReply`."""


# From the source.


class Welcome(Message, frozen=True, tag="welcome"):
    version: int
    info: EngineInfo
    cost: LinkCost
    lease_s: Amount
    takes_samples: bool = False  # An earlier release renews only the leases that a `Renew` names.
    shares_prefixes: bool = False


class Refusal(Message, frozen=True, tag="refusal"):
    reason: Reason
    detail: Text
    is_own: bool = False  # The target has called itself.


class UnknownSession(Message, frozen=True, tag="stranger"):
    """The session is not known here, so `engine` has no write left under any lease before `lease`."""

    engine: Token
    lease: Count  # A late greeting can open the session again while this message is on its way.


class Alive(Message, frozen=True, tag="alive"):
    step_s: Amount = 0.0  # As in a `Status`, which not every ask gets.


class InquiryReply(Message, frozen=True, tag="profile"):
    versions: Annotated[tuple[int, ...], Meta(max_length=64)]
    info: EngineInfo  # Without NIXL's metadata or any address: those are for paired peers.


class Found(Message, frozen=True, tag="found"):
    """Answers a `LookUp`. Nothing is kept for it."""

    number: Count
    tokens: Count  # Where the prefix ends, or 0.
    may_go_on: bool = False  # Further links could find more.
    refusal: Reason | None = None  # Why it would not be served.
    token_wire_s: Amount = 0.0
    token_s: Amount = 0.0  # How long the source takes to compute a token. 0 if it does not know.


class Stage(StrEnum):
    AWAITED = "awaited"  # No such request has arrived yet.
    QUEUED = "queued"
    ADMITTED = "admitted"  # Being computed, or complete: worth reserving blocks for.


class Status(Message, frozen=True, tag="status"):
    ask: Count
    lease: Count
    stage: Stage
    tokens: Count = 0  # How many the source can prove and supply.
    ready_tokens: Count = 0
    weights: Text = ""
    # Earlier releases send neither of these.
    hit_tokens: Count | None = None  # The source's own prefix-cache hit, for the client's usage report.
    step_s: Amount | None = None  # How long the source's step under way has lasted.
    # Only from version 2 on. The layers that are final up to `next_tokens` already, in the step under way.
    ready_layers: Layers = frozenset()
    next_tokens: Count = 0
    is_rewritten: bool = (
        False  # A layer was written again after it had been offered, so no such offer stands.
    )

    @property
    def progress(self) -> tuple[int, bool, int]:
        """Of two statuses of one lease, the later has more."""
        return self.ready_tokens, self.is_rewritten, len(self.ready_layers)

    @property
    def is_complete(self) -> bool:
        return self.stage is Stage.ADMITTED and self.ready_tokens >= self.tokens


class Miss(Message, frozen=True, tag="miss"):
    ask: Count
    reason: Reason
    detail: Text = ""
    lacks_media: bool = False  # The prompt was prefilled with media that the ask does not have.


class Receipt(Struct, frozen=True):
    """How a grant was written."""

    gathered: bool
    descriptors: Count
    post_s: Amount
    checksum: int | None = None  # Only in version 1.
    spoiled: bool = False  # A write lost its slot to another peer's, so the tokens must be granted again.


class Written(Message, frozen=True, tag="written"):
    """The source's word that it has written all of a grant, and that its blocks were valid throughout."""

    ask: Count
    number: Count
    receipt: Receipt


class Closed(Message, frozen=True, tag="closed"):
    """Nothing more will be written under this lease, or, in answer to `Close`, under any of the ask's."""

    ask: Count
    lease: Count | None = None


FromTarget = Hello | Announce | LookUp | Renew | Grant | Claim | Close | Decline | Bye | Inquiry
FromSource = (
    Welcome | Refusal | UnknownSession | Alive | Found | Status | Miss | Written | Closed | InquiryReply
)

encode = msgspec.msgpack.encode
_from_target: msgspec.msgpack.Decoder[FromTarget] = msgspec.msgpack.Decoder(FromTarget)
_from_source: msgspec.msgpack.Decoder[FromSource] = msgspec.msgpack.Decoder(FromSource)
_DECODE_ERRORS = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)


def decode_from_target(frame: bytes) -> FromTarget:
    try:
        return _from_target.decode(frame)
    except _DECODE_ERRORS as error:
        raise BadInput(str(error)) from None


def decode_from_source(frame: bytes) -> FromSource:
    try:
        return _from_source.decode(frame)
    except _DECODE_ERRORS as error:
        raise BadInput(str(error)) from None


def clip(text: str) -> str:
    """Shorten a text to fit a `Text` field."""
    return text[:MAX_TEXT_CHARS]
