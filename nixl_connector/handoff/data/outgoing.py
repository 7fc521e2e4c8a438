"""What a source's worker keeps of its writes: shares, the claims on them, and the pieces of those."""

from collections import deque
from dataclasses import dataclass, field
from typing import SupportsInt

from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.data.io import InSlots, IsPassed, Peer, Posted, TransportError
from nixl_connector.handoff.data.polling import MIN_POLL_S, write_poll_s
from nixl_connector.handoff.data.slots import Slots
from nixl_connector.handoff.data.windows import AHEAD_S, MAX_PIECES, PART_S, PIECES_AT_ONCE
from nixl_connector.layout.bundles import SOURCE
from nixl_connector.layout.located import Cut, Located
from nixl_connector.layout.planner import Lane, Part


@dataclass(slots=True, eq=False)
class Share:
    order: orders.WriteShare
    unclaimed_bytes: int
    spans: dict[int, Located] = field(default_factory=dict)  # By lane.
    unstarted_bytes: int = 0  # Of its claims.
    pieces: int = 0
    is_abandoned: bool = False
    error: str = ""
    is_broken: bool = False
    receipt: wire.Receipt = field(default_factory=lambda: wire.Receipt(False, 0, 0.0))

    @property
    def is_over(self) -> bool:
        return not self.pieces and (self.is_abandoned or not (self.unclaimed_bytes or self.unstarted_bytes))

    def locate(self, lanes: tuple[Lane, ...]) -> None:
        for span in self.order.spans:
            lane = lanes[span.lane].narrowed(self.order.layers)
            self.spans[span.lane] = Located(lane, SOURCE, span.part, span.blocks)

    def cut(self, claim: notifications.Claim) -> Cut:
        """Take a claim's part out of what is unclaimed. Raises ValueError if it is not there."""
        if claim.lane not in self.spans or claim.part.nbytes > self.unclaimed_bytes:
            raise ValueError("the claim is for more than was granted")
        self.unclaimed_bytes -= claim.part.nbytes
        self.unstarted_bytes += claim.part.nbytes
        return self.spans[claim.lane].cut(claim.part)

    def begin_piece(self, nbytes: int) -> None:
        self.unstarted_bytes -= nbytes
        self.pieces += 1

    def end_piece(self) -> None:
        self.pieces -= 1

    def count_write(self, posted: Posted, landed: notifications.Landed) -> None:
        before = self.receipt
        self.receipt = wire.Receipt(
            before.gathered or landed.gathered,
            before.descriptors + posted.descriptors,
            before.post_s + posted.post_s,
            None if self.order.relayed is None else landed.checksum,
            before.spoiled,
        )

    def spoil(self) -> None:
        before = self.receipt
        self.receipt = wire.Receipt(before.gathered, before.descriptors, before.post_s, spoiled=True)

    def abandon(self, error: Exception | None) -> None:
        self.is_abandoned = True
        if error is not None and not self.is_broken:
            self.error, self.is_broken = str(error) or repr(error), isinstance(error, TransportError)

    def report(self) -> orders.ShareWritten:
        order, receipt = self.order, None if self.is_abandoned else self.receipt
        return orders.ShareWritten(order.session, order.ask, order.grant, receipt, self.error, self.is_broken)


@dataclass(slots=True, eq=False)
class Job:
    """A claim that has been checked."""

    share: Share
    claim: notifications.Claim
    peer: Peer
    source: Cut
    target: Cut | Slots
    gathered: bool
    started_bytes: int = 0
    last: Part | None = None  # Of its pieces.

    @property
    def unstarted_bytes(self) -> int:
        return self.source.nbytes - self.started_bytes

    def cut_piece(self, number: int, most_bytes: int, slots: Slots | None) -> "Piece":
        source, target, part = self.source, self.target, self.source.part
        if most_bytes < part.nbytes:
            if isinstance(target, Cut) and source.has_whole_grains:  # Whole tokens are quicker to address.
                part = source.located.lane.next_part(part, self.last, most_bytes)
            else:
                start_byte, nbytes = (
                    part.start_byte + self.started_bytes,
                    min(most_bytes, self.unstarted_bytes),
                )
                part = Part(part.first_token, part.end_token, nbytes, start_byte)
            source = source.located.cut(part)
            target = target.located.cut(part) if isinstance(target, Cut) else target
        where = InSlots(target, self.started_bytes) if isinstance(target, Slots) else target
        self.started_bytes, self.last = self.started_bytes + part.nbytes, part
        self.share.begin_piece(part.nbytes)
        return Piece(self, number, source, where, slots, self.gathered and slots is not None)


@dataclass(slots=True, eq=False)
class Piece:
    """One write."""

    job: Job
    number: int
    source: Cut
    target: Cut | InSlots
    slots: Slots | None  # Until they are given back.
    gathered: bool
    is_ready: IsPassed | None = None
    checksum: SupportsInt | None = None
    posted_at: float | None = None
    due_at: float = 0.0
    handle: int | None = None  # While NIXL has it.
    awaits_receipt: bool = False

    def await_gather(self, checksum: SupportsInt | None, is_ready: IsPassed) -> None:
        self.checksum, self.is_ready = checksum, is_ready

    def post(self, handle: int, now: float, due_at: float, *, awaits_receipt: bool) -> None:
        self.handle, self.posted_at, self.due_at, self.awaits_receipt = handle, now, due_at, awaits_receipt

    def end_write(self) -> None:
        self.handle = None

    def stop_awaiting_receipt(self) -> None:
        self.awaits_receipt = False

    def give_up_slots(self) -> Slots | None:
        slots, self.slots = self.slots, None
        return slots


@dataclass(slots=True, eq=False)
class Link:
    """This worker's side of a session with a target."""

    session: str
    lanes: tuple[Lane, ...]
    verify: bool
    peers: dict[int, Peer] = field(default_factory=dict)  # By target rank.
    cost: wire.LinkCost | None = None
    shares: dict[tuple[int, int], Share] = field(default_factory=dict)  # By lease and grant.
    # Claims that have overtaken their grant. Those whose grant never comes are pushed out in time.
    early: dict[tuple[int, int], list[notifications.Claim]] = field(default_factory=dict)
    early_claims: int = 0
    queue: deque[Job] = field(default_factory=deque)
    pieces: list[Piece] = field(default_factory=list)
    piece_bytes: int = 0  # Of those.
    due_at: float = 0.0  # When the pieces on the wire should all have arrived, or something last happened.
    recalls: int = 0  # How many of its shares in a row were spoiled.

    @property
    def may_begin_piece(self) -> bool:
        count = len(self.pieces)
        if not self.queue or (count and self.pieces[0].posted_at is None):  # The idle link comes first.
            return False
        # More would only delay the landings, which queue behind them.
        return count < PIECES_AT_ONCE or (count < MAX_PIECES and 0 < self._wire_s(self.piece_bytes) < AHEAD_S)

    def poll_s(self, now: float) -> float:
        """A piece's landing is announced only when it is seen to have ended, and claims wait for that."""
        if len(self.pieces) > 1 and 0 < (first_s := self.pieces[0].due_at - now) < 2 * PART_S:
            return first_s + MIN_POLL_S
        return write_poll_s(self.due_at - now)

    def connect(self, rank: int, peer: Peer) -> None:
        self.peers[rank] = peer

    def set_cost(self, cost: wire.LinkCost) -> None:
        self.cost = cost

    def open_share(self, order: orders.WriteShare, now: float) -> Share:
        self.due_at = max(self.due_at, now)
        share = Share(order, sum(span.part.nbytes for span in order.spans))
        self.shares[order.lease, order.grant] = share
        return share

    def close_share(self, share: Share) -> None:
        del self.shares[share.order.lease, share.order.grant]
        if not share.is_abandoned:
            self.recalls = self.recalls + 1 if share.receipt.spoiled else 0

    def put_aside(self, claim: notifications.Claim) -> None:
        self.early.setdefault((claim.lease, claim.grant), []).append(claim)
        self.early_claims += 1
        if self.early_claims > 2 * wire.MAX_CLAIMS:
            self.take_early(*next(iter(self.early)))

    def take_early(self, lease: int, grant: int) -> list[notifications.Claim]:
        found = self.early.pop((lease, grant), [])
        self.early_claims -= len(found)
        return found

    def enqueue(self, job: Job) -> None:
        self.queue.append(job)

    def drop_jobs(self, share: Share) -> None:
        self.queue = deque(job for job in self.queue if job.share is not share)

    def begin_piece(self, number: int, most_bytes: int, slots: Slots | None, now: float) -> Piece:
        """Cut it from the first job in the queue."""
        piece = self.queue[0].cut_piece(number, most_bytes, slots)
        if not piece.job.unstarted_bytes:
            self.queue.popleft()
        self.pieces.append(piece)
        self.piece_bytes += piece.source.nbytes
        self.due_at = max(self.due_at, now)
        return piece

    def expect(self, nbytes: int, now: float) -> float:
        """Returns when these further bytes should have arrived."""
        self.due_at = max(self.due_at, now) + self._wire_s(nbytes)
        return self.due_at

    def end_piece(self, piece: Piece, now: float) -> None:
        self.pieces.remove(piece)
        self.piece_bytes -= piece.source.nbytes
        piece.job.share.end_piece()
        self.due_at = min(max(self.due_at, now), now + self._wire_s(self.piece_bytes))

    def _wire_s(self, nbytes: int) -> float:
        return 0 if self.cost is None else self.cost.wire_s(nbytes)
