"""A source worker's writes. It sends what targets claim of the shares that its control thread allows.

A claimed part goes out in pieces, which are gathered into slots if that is faster.
"""

import itertools
from collections.abc import Iterable, Iterator

from nixl_connector.config import TransferPath
from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.data.io import InSlots, TransportError, WorkerIO
from nixl_connector.handoff.data.outgoing import Job, Link, Piece, Share
from nixl_connector.handoff.data.slots import Pools, SlotPool, Slots
from nixl_connector.layout.bundles import TARGET
from nixl_connector.layout.located import Cut, Located
from nixl_connector.layout.planner import Lane

# A piece that has been on the wire this long gives up its slots to a peer that lacks them.
STALLED_S = 2.0
SLOW_S = 0.05  # After this long, a peer that can do without slots stops waiting for them.
# Where a finished write may still be on its way, it is taken for lost after this long without a `Received`.
RECEIPT_S = 120.0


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
        share, self._busy[link] = link.open_share(order, now), None
        try:
            share.locate(link.lanes)
        except Exception as error:
            self._abandon(link, share, error)
        self._take_claims(
            link, link.take_early(order.lease, order.grant) if order.relayed is None else [order.relayed]
        )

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
            if piece.number == received.piece:
                piece.stop_awaiting_receipt()

    def step(self, now: float) -> None:
        """Move the pieces on, and start one more for each peer at most, so that peers take turns."""
        self._may_start_more = False
        for link in list(self._busy):
            self._advance_all(link, now)
        for link in list(self._busy):
            if link.may_begin_piece and self._start_piece(link, now):
                self._may_start_more |= link.may_begin_piece

    def poll_s(self, now: float) -> float | None:
        """How soon `step` is due again. None if it can wait for an order."""
        if self._may_start_more:
            return 0
        return min([link.poll_s(now) for link in self._busy], default=None)

    # Claims.

    def _take_claims(self, link: Link, claims: Iterable[notifications.Claim]) -> None:
        for claim in claims:
            if (share := link.shares.get((claim.lease, claim.grant))) is None:
                link.put_aside(claim)
            elif not share.is_abandoned:
                try:
                    link.enqueue(self._plan(link, share, claim))
                except Exception as error:
                    self._abandon(link, share, error)

    def _plan(self, link: Link, share: Share, claim: notifications.Claim) -> Job:
        if link.verify and claim.part.nbytes > self._own.slot_bytes:
            raise ValueError("the claim is too large to be checked in one slot")
        source = share.cut(claim)
        lane = source.located.lane
        peer = link.peers[lane.target_rank]
        target = _destination(lane, peer.info, claim)
        return Job(share, claim, peer, source, target, self._gathers(link, claim, source, target))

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

    def _start_piece(self, link: Link, now: float) -> bool:
        """Returns False if there are no slots for it."""
        job, slots = link.queue[0], None
        nbytes = job.unstarted_bytes
        if job.gathered or link.verify:
            pool = self._pools.choose(job.claim.through_host)
            wanted = min(-(-nbytes // self._own.slot_bytes), 1 if pool.is_pinned else self._own.part_slots)
            if (slots := self._find_slots(link, pool, wanted, now)) is not None:
                pool.take(slots)
                nbytes = min(nbytes, slots.count * self._own.slot_bytes)
            elif link.pieces or not self._goes_without_slots(link, job, pool, now):
                return False
        piece = link.begin_piece(next(self._piece_numbers), nbytes, slots, now)
        self._busy[link] = self._busy.pop(link)
        try:
            if slots is not None:
                self._gather(piece, slots, checks=link.verify)
        except Exception as error:
            self._abandon(link, job.share, error)
        self._advance(link, piece, now)
        return True

    def _find_slots(self, link: Link, pool: SlotPool, wanted: int, now: float) -> Slots | None:
        """A peer leaves slots for others, in case it freezes. Its first piece makes do with what there is."""
        if link.pieces:
            found = pool.find(wanted) if pool.free >= wanted + len(link.pieces) else None
            return found if found is not None and found.count == wanted else None
        if not pool.free and not self._goes_without_slots(link, link.queue[0], pool, now):
            self._recall_a_stalled_piece(pool, now)
        return pool.find(wanted)

    def _gather(self, piece: Piece, slots: Slots, *, checks: bool) -> None:
        checksum = None
        try:
            checksum = self._io.gather(piece.source, slots, checks=checks)
        finally:  # Kernels may be queued even after a failure, and a load may be next in the slots.
            piece.await_gather(checksum, self._io.fence())

    def _advance_all(self, link: Link, now: float) -> None:
        """A peer's writes end in about their order, so none is asked after while one ahead is under way."""
        behind = set()
        for piece in list(link.pieces):
            if piece.handle is None or piece.job.peer.name not in behind:
                self._advance(link, piece, now)
            if piece.handle is not None:
                behind.add(piece.job.peer.name)

    def _advance(self, link: Link, piece: Piece, now: float) -> None:
        share = piece.job.share
        try:
            if piece.posted_at is None:
                if piece.is_ready is not None and not piece.is_ready():
                    return
                if not share.is_abandoned:
                    self._post(link, piece, now)
            if piece.handle is not None and not self._io.is_done(piece.handle):
                return
            if piece.awaits_receipt and piece.posted_at is not None and now >= piece.posted_at + RECEIPT_S:
                raise TransportError(f"a write was not confirmed within {RECEIPT_S:g} s")
        except Exception as error:
            piece.stop_awaiting_receipt()
            self._abandon(link, share, error)
        piece.end_write()
        self._give_back_slots(piece)
        if not piece.awaits_receipt:
            link.end_piece(piece, now)
            self._report_if_over(link, share)

    def _post(self, link: Link, piece: Piece, now: float) -> None:
        job, nbytes = piece.job, piece.source.nbytes
        source = InSlots(piece.slots) if piece.gathered and piece.slots is not None else piece.source
        checksum = None if piece.checksum is None else int(piece.checksum)
        awaits_receipt = not self._done_is_delivery and job.share.order.relayed is None
        number = piece.number if awaits_receipt else None
        landed = notifications.Landed(
            link.session, job.claim.number, nbytes, piece.gathered, checksum, number
        )
        posted = self._io.write(job.peer, source, piece.target, landed)
        piece.post(posted.handle, now, link.expect(nbytes, now), awaits_receipt=awaits_receipt)
        job.share.count_write(posted, landed)

    def _give_back_slots(self, piece: Piece) -> None:
        if (slots := piece.give_up_slots()) is not None:
            self._pools.choose(slots.is_pinned).give_back(slots)

    def _on_the_wire(self, pool: SlotPool, now: float) -> Iterator[tuple[Link, Piece, float]]:
        """The pieces that are being sent from a pool's slots, and for how long."""
        for link in self._busy:
            for piece in link.pieces:
                if piece.slots and piece.posted_at is not None and piece.slots.is_pinned == pool.is_pinned:
                    yield link, piece, now - piece.posted_at

    def _goes_without_slots(self, link: Link, job: Job, pool: SlotPool, now: float) -> bool:
        """Other peers hold every slot and may be frozen. A slow direct write is better than waiting."""
        if (
            not self._own.cache
            or self._path is not TransferPath.AUTO
            or link.verify
            or job.claim.through_host
        ):
            return False
        return min((age_s for *_, age_s in self._on_the_wire(pool, now)), default=0) >= SLOW_S

    def _recall_a_stalled_piece(self, pool: SlotPool, now: float) -> None:
        """The piece may then send the wrong bytes, so its share is not vouched for, and is granted again."""
        for link, piece, age_s in self._on_the_wire(pool, now):
            # The wait doubles each time, or slow peers could take each other's slots for ever.
            if age_s >= STALLED_S * 2**link.recalls:
                if piece.gathered:
                    piece.job.share.spoil()
                self._give_back_slots(piece)
                return

    # Shares.

    def _abandon(self, link: Link, share: Share, error: Exception | None = None) -> None:
        share.abandon(error)
        link.drop_jobs(share)
        # Take the slots back now: the bytes will not be used, and a write to a frozen peer never ends.
        for piece in link.pieces:
            if piece.job.share is share and piece.posted_at is not None:
                self._give_back_slots(piece)
        self._report_if_over(link, share)

    def _report_if_over(self, link: Link, share: Share) -> None:
        if share.is_over:
            link.close_share(share)
            if not link.shares:
                del self._busy[link]
            self._io.report(share.report())


def _destination(lane: Lane, rank: wire.RankInfo, claim: notifications.Claim) -> Cut | Slots:
    if claim.blocks and rank.cache:
        return Located(lane, TARGET, claim.part, claim.blocks).cut(claim.part)
    is_pinned = claim.through_host and rank.pinned is not None
    count, granted = -(-claim.part.nbytes // rank.slot_bytes), rank.pinned_slots if is_pinned else rank.slots
    if claim.blocks or not 1 <= claim.slot <= granted - count + 1:
        raise ValueError("the claim names memory that its sender did not register")
    return Slots(claim.slot, count, is_pinned)
