"""What a target's worker keeps of its loads: shares, and the parts of them that it has claimed."""

from bisect import insort
from collections import Counter, deque
from dataclasses import dataclass, field

from nixl_connector.config import TransferPath
from nixl_connector.handoff import notifications, orders
from nixl_connector.handoff.data.io import Peer, Scatter
from nixl_connector.handoff.data.polling import MAX_POLL_S, write_poll_s
from nixl_connector.handoff.data.slots import Slots
from nixl_connector.handoff.data.windows import Window
from nixl_connector.layout.located import Cut, Located
from nixl_connector.layout.planner import Lane, Part


@dataclass(slots=True, eq=False)
class Span:
    lane: int
    located: Located
    direct: bool
    claimed_bytes: int = 0
    last: Part | None = None

    def next_part(self, limit_bytes: int) -> Part:
        return self.located.lane.next_part(self.located.span, self.last, limit_bytes)

    def claim(self, part: Part) -> bool:
        """Returns whether any of it is left."""
        self.last = part
        self.claimed_bytes += part.nbytes
        return self.claimed_bytes < self.located.span.nbytes


@dataclass(slots=True, eq=False)
class Share:
    order: orders.LoadShare
    spans: deque[Span] = field(default_factory=deque)  # Those with bytes to claim, in turn.
    parts: dict[int, "ClaimedPart"] = field(default_factory=dict)  # By number, until they are in the cache.
    is_stopped: bool = False
    intact: bool = True
    bytes_by_path: Counter[TransferPath] = field(default_factory=Counter)

    def plan(self, spans: list[Span]) -> None:
        self.spans.extend(spans)

    def claim(self, part: "ClaimedPart") -> None:
        """The part is of the first span. Spans take turns, or the source's ranks would write one by one."""
        self.parts[part.number] = part
        if (span := self.spans.popleft()).claim(part.cut.part):
            self.spans.append(span)

    def stop(self) -> None:
        self.is_stopped = True
        self.spans.clear()

    def forget_parts(self) -> None:
        """They refer back to the share, so only the garbage collector would free them."""
        self.parts.clear()

    def note_damage(self) -> None:
        self.intact = False

    def finish(self, part: "ClaimedPart", path: TransferPath) -> None:
        del self.parts[part.number]
        self.bytes_by_path[path] += part.cut.nbytes

    def report(self) -> orders.ShareLoaded:
        order = self.order
        return orders.ShareLoaded(
            order.session, order.ask, order.grant, dict(self.bytes_by_path), self.intact
        )


@dataclass(slots=True, eq=False)
class ClaimedPart:
    share: Share
    number: int
    lane: int
    cut: Cut
    direct: bool
    slots: Slots | None
    missing_bytes: int
    gathered: bool = False
    scatter: Scatter | None = None

    @property
    def source_rank(self) -> int:
        return self.cut.located.lane.source_rank

    @property
    def may_write_blocks(self) -> bool:
        """Once its share has been stopped: by the source, or by a scatter that is already queued."""
        return self.direct or not self.missing_bytes

    def as_claim(self, through_host: bool) -> notifications.Claim:
        order, blocks = self.share.order, tuple(self.cut.block_ids) if self.direct else ()
        slot = 0 if self.slots is None else self.slots.first
        return notifications.Claim(
            order.ask,
            order.lease,
            order.grant,
            self.number,
            self.lane,
            self.cut.part,
            blocks,
            slot,
            through_host,
        )

    def plan(self, scatter: Scatter) -> None:
        self.scatter = scatter

    def land(self, landed: notifications.Landed) -> None:
        self.missing_bytes = max(self.missing_bytes - landed.nbytes, 0)
        self.gathered |= landed.gathered


@dataclass(slots=True, eq=False)
class Feed:
    """This worker's side of a session with a source."""

    order: orders.ConnectSource
    lanes: tuple[Lane, ...]
    window: Window
    fan_out: int  # How many of this engine's workers share the link of one of the source's.
    peers: dict[int, Peer] = field(default_factory=dict)  # By source rank, those that could be connected to.
    shares: dict[int, list[Share]] = field(default_factory=dict)  # By ask.
    waiting: deque[Share] = field(default_factory=deque)  # With parts that wait for room, oldest ask first.
    claims: dict[int, ClaimedPart] = field(default_factory=dict)  # Unanswered, by number.
    missing_bytes: int = 0  # Of those.
    # The memory that its parts have.
    direct_bytes: int = 0
    slots: int = 0
    due_at: float = 0.0  # When all that has been claimed should have landed, or a part last did.
    # Since the last report: the asks that have got further, and the earliest claim that was answered.
    progressed: set[int] = field(default_factory=set)
    first_landed: int | None = None
    reported_at: float = 0.0

    def poll_s(self, now: float) -> float:
        # If claims wait for a landing, it must be seen well before the source has run dry.
        # If it is overdue all the same, the link is shared, and no load ends with the next landing.
        due_in_s = self.due_at - now
        if self.waiting:
            due_in_s *= 1 / 2 if due_in_s > 0 else 2
        return write_poll_s(due_in_s, MAX_POLL_S * min(self.fan_out, 2))

    def connect(self, rank: int, peer: Peer) -> None:
        self.peers[rank] = peer

    def open_share(self, order: orders.LoadShare, now: float) -> Share:
        if not self.shares:
            self.reported_at = self.due_at = now
        self.shares.setdefault(order.ask, []).append(share := Share(order))
        return share

    def enqueue(self, share: Share, spans: list[Span]) -> None:
        share.plan(spans)
        insort(self.waiting, share, key=lambda share: share.order.ask)

    def stop(self, ask: int) -> list[Share]:
        shares = list(self.shares.get(ask, ()))
        self.waiting = deque(share for share in self.waiting if share.order.ask != ask)
        for share in shares:
            share.stop()
        return shares

    def close_share(self, share: Share) -> None:
        ask = share.order.ask
        self.shares[ask].remove(share)
        if not self.shares[ask]:
            del self.shares[ask]
            self.progressed.discard(ask)

    def claim(self, part: ClaimedPart, now: float) -> None:
        """The part is of the first share that waits."""
        self.due_at = max(self.due_at, now) + self.order.cost.wire_s(part.missing_bytes * self.fan_out)
        self.claims[part.number] = part
        self.missing_bytes += part.missing_bytes
        self._count(part, +1)
        self.progressed.add(part.share.order.ask)
        part.share.claim(part)
        if not part.share.spans:
            self.waiting.popleft()

    def land(self, part: ClaimedPart, landed: notifications.Landed, now: float) -> None:
        self.missing_bytes -= min(landed.nbytes, part.missing_bytes)
        # A landing is often announced late, behind the next write, so it never puts the estimate off.
        self.due_at = min(
            max(self.due_at, now), now + self.order.cost.wire_s(self.missing_bytes * self.fan_out)
        )
        self.progressed.add(part.share.order.ask)
        self.first_landed = part.number if self.first_landed is None else min(self.first_landed, part.number)
        part.land(landed)
        if not part.missing_bytes:
            del self.claims[part.number]

    def finish(self, part: ClaimedPart, path: TransferPath) -> None:
        """Nothing more is written for the part, whether or not it has landed."""
        if self.claims.pop(part.number, None):
            self.missing_bytes -= part.missing_bytes
        self._count(part, -1)
        part.share.finish(part, path)

    def report(self, awaited: orders.Awaited, now: float) -> orders.LoadsUnderWay:
        """Loads queue behind each other, so the progress of those ahead is that of the rest too."""
        asks, self.progressed, self.reported_at = self.progressed, set(), now
        if self.first_landed is not None:
            behind = [part.share for part in self.claims.values() if part.number > self.first_landed]
            asks.update(share.order.ask for share in (*behind, *self.waiting))
        self.first_landed = None
        return orders.LoadsUnderWay(self.order.session, tuple(sorted(asks)), awaited)

    def _count(self, part: ClaimedPart, change: int) -> None:
        self.direct_bytes += change * part.cut.nbytes * part.direct
        self.slots += change * part.slots.count if part.slots is not None else 0
