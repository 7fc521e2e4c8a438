"""A source worker's writes. It sends what targets claim of the shares that its control thread allows.

A claimed part goes out in pieces, which are gathered into slots if that is faster.
"""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import SupportsInt

from nixl_connector.config import TransferPath
from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.data.io import InSlots, IsPassed, Peer, TransportError, WorkerIO
from nixl_connector.handoff.data.polling import poll_s
from nixl_connector.handoff.data.slots import Pools, SlotPool, Slots
from nixl_connector.layout.bundles import SOURCE, TARGET
from nixl_connector.layout.located import Cut, Located
from nixl_connector.layout.planner import Lane

# Enough to gather one while others are on the wire. More would only delay the first one's landing.
MAX_PIECES_PER_PEER = 3
# A piece that has been on the wire this long gives up its slots to a peer that lacks them.
STALLED_S = 2.0


@dataclass(slots=True, eq=False)
class _Share:
    order: orders.WriteShare
    unclaimed_bytes: int
    spans: dict[int, Located] = field(default_factory=dict)  # By lane.
    jobs: int = 0  # Waiting in the queue.
    pieces: int = 0
    is_abandoned: bool = False
    error: str = ""
    is_broken: bool = False
    # For the receipt.
    gathered: bool = False
    descriptors: int = 0
    post_s: float = 0.0
    checksum: int | None = None
    spoiled: bool = False


@dataclass(slots=True, eq=False)
class _Job:
    """A claim that has been checked."""

    share: _Share
    claim: notifications.Claim
    peer: Peer
    source: Cut
    target: Cut | Slots
    gathered: bool
    started_bytes: int = 0


@dataclass(slots=True, eq=False)
class _Piece:
    job: _Job
    number: int
    start_byte: int  # In the job's part.
    source: Cut
    slots: Slots | None  # Until they are given back.
    is_ready: IsPassed | None = None
    checksum: SupportsInt | None = None
    handle: int | None = None
    posted_at: float | None = None
    awaits_receipt: bool = False


@dataclass(slots=True, eq=False)
class Link:
    """This worker's side of a session with a target."""

    session: str
    lanes: tuple[Lane, ...]
    verify: bool
    peers: dict[int, Peer] = field(default_factory=dict)  # By target rank.
    cost: wire.LinkCost | None = None
    shares: dict[tuple[int, int], _Share] = field(default_factory=dict)  # By lease and grant.
    # Claims that have overtaken their grant. Those whose grant never comes are pushed out in time.
    early: deque[notifications.Claim] = field(default_factory=lambda: deque(maxlen=2 * wire.MAX_CLAIMS))
    queue: deque[_Job] = field(default_factory=deque)
    pieces: list[_Piece] = field(default_factory=list)
    moved_at: float = 0.0  # When something last began or ended.
    due_at: float = 0.0  # When the pieces on the wire should all have arrived.
    recalls: int = 0  # In a row.


class Writer:
    def __init__(
        self, io: WorkerIO, own: wire.RankInfo, pools: Pools, path: TransferPath, *, done_is_delivery: bool
    ) -> None:
        """Without `done_is_delivery`, a write is over only once its target has said so."""
        self._io, self._own, self._pools, self._path = io, own, pools, path
        self._done_is_delivery = done_is_delivery
        self.links: dict[str, Link] = {}
        self._busy: dict[Link, None] = {}  # Those with shares. The one served longest ago comes first.
        self._piece_numbers = itertools.count()
        self._may_start_more = False

    def add(self, order: orders.WriteShare, now: float) -> None:
        link = self.links[order.session]
        share = link.shares[order.lease, order.grant] = _Share(order, sum(s.part.nbytes for s in order.spans))
        if link not in self._busy:
            self._busy[link], link.moved_at = None, now
        try:
            for span in order.spans:
                share.spans[span.lane] = Located(link.lanes[span.lane], SOURCE, span.part, span.blocks)
        except Exception as error:
            self._fail(link, share, error)
        early = [claim for claim in link.early if (claim.lease, claim.grant) == (order.lease, order.grant)]
        for claim in early:
            link.early.remove(claim)
        self._take_claims(link, early if order.relayed is None else [order.relayed])

    def cancel(self, order: orders.CancelWrites) -> None:
        link = self.links[order.session]
        for share in [share for share in link.shares.values() if share.order.lease == order.lease]:
            self._abandon(link, share)

    def take_claims(self, claims: notifications.Claims) -> None:
        if (link := self.links.get(claims.session)) is not None:
            self._take_claims(link, claims.claims)

    def take_receipt(self, received: notifications.Received) -> None:
        link = self.links.get(received.session)
        for piece in link.pieces if link is not None else ():
            piece.awaits_receipt &= piece.number != received.piece

    def step(self, now: float) -> None:
        """Move every piece on, and start one more for each peer at most, so that peers take turns."""
        self._may_start_more = False
        for link in list(self._busy):
            for piece in list(link.pieces):
                self._advance(link, piece, now)
        for link in list(self._busy):
            if (new := self._next_piece(link, now)) is not None:
                self._busy[link] = self._busy.pop(link)
                self._start(link, new, now)
                self._may_start_more |= bool(link.queue) and self._has_room(link, link.queue[0])

    def poll_s(self, now: float) -> float | None:
        """How soon `step` is due again. None if it can wait for an order."""
        if self._may_start_more:
            return 0
        return min((poll_s(max(link.due_at, link.moved_at) - now) for link in self._busy), default=None)

    # Claims.

    def _take_claims(self, link: Link, claims: Iterable[notifications.Claim]) -> None:
        for claim in claims:
            if (share := link.shares.get((claim.lease, claim.grant))) is None:
                link.early.append(claim)
            elif not share.is_abandoned:
                try:
                    link.queue.append(self._plan(link, share, claim))
                except Exception as error:
                    self._fail(link, share, error)
                else:
                    share.jobs += 1
                    share.unclaimed_bytes -= claim.part.nbytes

    def _plan(self, link: Link, share: _Share, claim: notifications.Claim) -> _Job:
        nbytes = claim.part.nbytes
        if claim.lane not in share.spans or nbytes > share.unclaimed_bytes:
            raise ValueError("the claim is for more than was granted")
        if link.verify and nbytes > self._own.slot_bytes:
            raise ValueError("the claim is too large to be checked in one slot")
        source, lane = share.spans[claim.lane].cut(claim.part), link.lanes[claim.lane]
        peer = link.peers[lane.target_rank]
        target = _destination(lane, peer.info, claim)
        return _Job(share, claim, peer, source, target, self._gathers(link, claim, source, target))

    def _gathers(self, link: Link, claim: notifications.Claim, source: Cut, target: Cut | Slots) -> bool:
        if not self._own.cache or self._path is TransferPath.STAGED:
            return True
        if self._path is not TransferPath.AUTO or link.cost is None:
            return False
        if claim.through_host and self._pools.pinned is not None:
            return True
        # Gathering saves descriptors only if the source's runs are shorter than the target's.
        run_bytes = source.run_bytes()
        saves = 2 * run_bytes <= (source.nbytes if isinstance(target, Slots) else target.run_bytes())
        return saves and link.cost.copy_pays(run_bytes, self._own.copy_bytes_per_s)

    # Pieces.

    def _wanted_slots(self, link: Link, job: _Job) -> tuple[SlotPool, int]:
        pool = self._pools.choose(job.claim.through_host)
        if not (job.gathered or link.verify):
            return pool, 0
        count = -(-(job.source.nbytes - job.started_bytes) // self._own.slot_bytes)
        return pool, min(count, 1 if pool.is_pinned else self._own.part_slots)

    def _has_room(self, link: Link, job: _Job) -> bool:
        """A peer leaves slots for others, in case it freezes. Its first piece makes do with what there is."""
        pool, wanted = self._wanted_slots(link, job)
        if not (link.pieces and wanted):
            return len(link.pieces) < MAX_PIECES_PER_PEER
        if len(link.pieces) >= min(MAX_PIECES_PER_PEER, pool.free - wanted + 1):
            return False
        return (found := pool.find(wanted)) is not None and found.count == wanted

    def _next_piece(self, link: Link, now: float) -> _Piece | None:
        if not link.queue or not self._has_room(link, job := link.queue[0]):
            return None
        (pool, wanted), slots = self._wanted_slots(link, job), None
        start_byte, source = job.started_bytes, job.source
        nbytes = source.nbytes - start_byte
        if wanted:
            if (slots := pool.find(wanted)) is None or slots.count < wanted:
                self._recall_a_stalled_piece(pool, now)
                if (slots := pool.find(wanted)) is None:
                    return None
            pool.take(slots)
            nbytes = min(nbytes, slots.count * self._own.slot_bytes)
        job.started_bytes += nbytes
        if job.started_bytes == source.nbytes:
            link.queue.popleft()
            job.share.jobs -= 1
        return _Piece(
            job, next(self._piece_numbers), start_byte, _narrowed(source, start_byte, nbytes), slots
        )

    def _start(self, link: Link, piece: _Piece, now: float) -> None:
        link.pieces.append(piece)
        link.moved_at = now
        piece.job.share.pieces += 1
        try:
            if piece.slots is not None:
                piece.checksum = self._io.gather(piece.source, piece.slots, checks=link.verify)
                piece.is_ready = self._io.fence()
        except Exception as error:
            self._fail(link, piece.job.share, error)
        self._advance(link, piece, now)

    def _advance(self, link: Link, piece: _Piece, now: float) -> None:
        share = piece.job.share
        try:
            if piece.posted_at is None:
                if piece.is_ready is not None and not piece.is_ready():
                    return
                if not share.is_abandoned:
                    self._post(link, piece, now)
            if piece.handle is not None and not self._io.is_done(piece.handle):
                return
        except Exception as error:
            piece.awaits_receipt = False
            self._fail(link, share, error)
        piece.handle = None
        self._give_back(piece)
        if piece.awaits_receipt:
            return
        link.pieces.remove(piece)
        link.moved_at = now
        link.due_at = min(link.due_at, now + self._wire_s(link, link.pieces))
        share.pieces -= 1
        self._report_if_over(link, share)

    def _post(self, link: Link, piece: _Piece, now: float) -> None:
        job, share, nbytes = piece.job, piece.job.share, piece.source.nbytes
        source = InSlots(piece.slots) if job.gathered and piece.slots is not None else piece.source
        target = (
            InSlots(job.target, piece.start_byte)
            if isinstance(job.target, Slots)
            else _narrowed(job.target, piece.start_byte, nbytes)
        )
        share.checksum = None if piece.checksum is None else int(piece.checksum)
        piece.awaits_receipt = not self._done_is_delivery and share.order.relayed is None
        number = piece.number if piece.awaits_receipt else None
        landed = notifications.Landed(
            link.session, job.claim.number, nbytes, job.gathered, share.checksum, number
        )
        posted = self._io.write(job.peer, source, target, landed)
        piece.handle, piece.posted_at, link.moved_at = posted.handle, now, now
        link.due_at = max(link.due_at, now) + self._wire_s(link, [piece])
        share.gathered |= job.gathered
        share.descriptors += posted.descriptors
        share.post_s += posted.post_s

    def _wire_s(self, link: Link, pieces: list[_Piece]) -> float:
        nbytes = sum(piece.source.nbytes for piece in pieces if piece.handle is not None)
        return nbytes / link.cost.bytes_per_s if link.cost is not None and link.cost.bytes_per_s else 0

    def _give_back(self, piece: _Piece) -> None:
        if piece.slots is not None:
            self._pools.choose(piece.slots.is_pinned).give_back(piece.slots)
            piece.slots = None

    def _recall_a_stalled_piece(self, pool: SlotPool, now: float) -> None:
        """The piece may then send the wrong bytes, so its share is not vouched for, and is granted again."""
        for link in self._busy:
            for piece in link.pieces:
                if piece.slots is None or piece.posted_at is None or piece.slots.is_pinned != pool.is_pinned:
                    continue
                # The wait doubles each time, or slow peers could take each other's slots for ever.
                if now >= piece.posted_at + STALLED_S * 2**link.recalls:
                    piece.job.share.spoiled |= piece.job.gathered
                    self._give_back(piece)
                    return

    # Shares.

    def _fail(self, link: Link, share: _Share, error: Exception) -> None:
        if not share.is_broken:
            share.error, share.is_broken = str(error) or repr(error), isinstance(error, TransportError)
        self._abandon(link, share)

    def _abandon(self, link: Link, share: _Share) -> None:
        share.is_abandoned, share.jobs, share.unclaimed_bytes = True, 0, 0
        link.queue = deque(job for job in link.queue if job.share is not share)
        # Take the slots back now: the bytes will not be used, and a write to a frozen peer never ends.
        for piece in link.pieces:
            if piece.job.share is share and piece.posted_at is not None:
                self._give_back(piece)
        self._report_if_over(link, share)

    def _report_if_over(self, link: Link, share: _Share) -> None:
        if share.unclaimed_bytes or share.jobs or share.pieces:
            return
        order, receipt = share.order, None
        del link.shares[order.lease, order.grant]
        if not link.shares:
            del self._busy[link]
        if not share.is_abandoned:
            checksum = None if order.relayed is None else share.checksum
            receipt = wire.Receipt(share.gathered, share.descriptors, share.post_s, checksum, share.spoiled)
            link.recalls = link.recalls + 1 if share.spoiled else 0
        self._io.report(
            orders.ShareWritten(order.session, order.ask, order.grant, receipt, share.error, share.is_broken)
        )


def _destination(lane: Lane, rank: wire.RankInfo, claim: notifications.Claim) -> Cut | Slots:
    if claim.blocks and rank.cache:
        return Located(lane, TARGET, claim.part, claim.blocks).cut(claim.part)
    is_pinned = claim.through_host and rank.pinned is not None
    count, granted = -(-claim.part.nbytes // rank.slot_bytes), rank.pinned_slots if is_pinned else rank.slots
    if claim.blocks or not 1 <= claim.slot <= granted - count + 1:
        raise ValueError("the claim names memory that its sender did not register")
    return Slots(claim.slot, count, is_pinned)


def _narrowed(cut: Cut, start_byte: int, nbytes: int) -> Cut:
    if nbytes == cut.nbytes:
        return cut
    return cut.located.cut(replace(cut.part, start_byte=cut.part.start_byte + start_byte, nbytes=nbytes))
