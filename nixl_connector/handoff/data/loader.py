"""A target worker's loads. It claims each share part by part, as it has room, and scatters what lands.

The worker owns its slots, and so knows by itself when one can be claimed for again. Whether the bytes may be
used is not its business: the control thread waits for the source to vouch for them.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import SupportsInt

from nixl_connector.config import Settings, TransferPath
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.data.io import IsPassed, Peer, TransportError, WorkerIO
from nixl_connector.handoff.data.polling import poll_s
from nixl_connector.handoff.data.slots import Pools, Slots
from nixl_connector.handoff.data.windows import Window, window_for
from nixl_connector.layout.bundles import TARGET
from nixl_connector.layout.located import Cut, Located
from nixl_connector.layout.planner import Lane, Part
from nixl_connector.log import log

MAX_QUARANTINED_SHARE = 1 / 4  # Of the blocks. Beyond it every part is staged, so no more can follow.
MAX_REPORT_S = 1.0  # Between reports on loads that take long; or an eighth of the timeout, if that is less.
GAUGE_S = 0.1


@dataclass(slots=True, eq=False)
class _Span:
    lane: int
    located: Located
    direct: bool
    unclaimed_bytes: int
    last: Part | None = None


@dataclass(slots=True, eq=False)
class _Share:
    order: orders.LoadShare
    spans: deque[_Span] = field(default_factory=deque)  # Those with bytes to claim, in turn.
    parts: set["_Claimed"] = field(default_factory=set)  # Until they are in the cache.
    is_stopped: bool = False
    intact: bool = True
    bytes_by_path: Counter[TransferPath] = field(default_factory=Counter)


@dataclass(slots=True, eq=False)
class _Claimed:
    source: "Source"
    share: _Share
    number: int
    cut: Cut
    direct: bool
    slots: Slots | None
    missing_bytes: int
    gathered: bool = False


@dataclass(frozen=True, slots=True)
class _Copy:
    """A part that has landed, and that the device is scattering or checking."""

    part: _Claimed
    is_done: IsPassed
    started_at: float
    sent_checksum: int | None
    found_checksum: SupportsInt | None


@dataclass(slots=True, eq=False)
class Source:
    """This worker's side of a session with a source."""

    order: orders.ConnectSource
    lanes: tuple[Lane, ...]
    window: Window
    peers: dict[int, Peer] = field(default_factory=dict)  # By source rank, those that could be connected to.
    shares: dict[int, list[_Share]] = field(default_factory=dict)  # By ask.
    waiting: deque[_Share] = field(default_factory=deque)  # With parts that wait for room, oldest first.
    claims: dict[int, _Claimed] = field(default_factory=dict)  # Unanswered, by number.
    missing_bytes: int = 0
    direct_bytes: int = 0
    slots: int = 0
    moved_at: float = 0.0  # When a part last landed, or the first was claimed.
    progressed: set[int] = field(default_factory=set)  # Asks, since the last report.
    report_at: float = 0.0


class Loader:
    def __init__(self, io: WorkerIO, own: wire.RankInfo, pools: Pools, settings: Settings) -> None:
        self._io, self._own, self._pools, self._path = io, own, pools, settings.transfer_path
        self._report_s = min(MAX_REPORT_S, settings.kv_load_timeout / 8)
        self.sources: dict[str, Source] = {}
        self._busy: dict[Source, None] = {}  # Those with shares.
        self._copies: deque[_Copy] = deque()
        self._numbers = itertools.count()
        self._may_claim = False
        self._quarantined: dict[tuple[str, int], int] = {}  # Numbers of blocks, by session and ask.
        self._gauge, self._gauge_at = 0, 0.0

    def connect(
        self, order: orders.ConnectSource, lanes: tuple[Lane, ...], writers: list[int], ranks: int
    ) -> Source:
        """`writers` are the source's ranks that write to this worker, which is one of `ranks`."""
        infos = [order.info.ranks[rank] for rank in writers]
        window = window_for(self._own, ranks, infos, order.cost, verify=order.verify)
        source = self.sources[order.session] = Source(order, lanes, window)
        return source

    def add(self, order: orders.LoadShare, now: float) -> None:
        source, share = self.sources[order.session], _Share(order)
        if source not in self._busy:
            self._busy[source], source.report_at = None, now + self._report_s
        source.shares.setdefault(order.ask, []).append(share)
        try:
            for span in order.spans:
                located = Located(source.lanes[span.lane], TARGET, span.part, span.blocks)
                share.spans.append(
                    _Span(span.lane, located, self._is_direct(source, located), span.part.nbytes)
                )
        except Exception as error:
            self._fail(share, Reason.INTERNAL, error)
        else:
            source.waiting.append(share)
            self._may_claim = True

    def stop(self, order: orders.StopLoad) -> None:
        source = self.sources[order.session]
        shares = list(source.shares.get(order.ask, ()))
        source.waiting = deque(share for share in source.waiting if share not in shares)
        for share in shares:
            share.is_stopped = True
            share.spans.clear()
            self._report_if_over(source, share)
        if parts := [part for share in shares for part in share.parts]:
            exposed = [part for part in parts if part.direct or not part.missing_bytes]
            blocks = tuple({block for part in exposed for block in part.cut.block_ids})
            self._quarantined[order.session, order.ask] = len(blocks)
            self._io.report(orders.LoadStopped(order.session, order.ask, blocks))
        self._may_claim = True

    def void(self, order: orders.VoidClaims) -> None:
        source = self.sources[order.session]
        for part in [part for part in source.claims.values() if part.share.order.ask == order.ask]:
            source.missing_bytes -= source.claims.pop(part.number).missing_bytes
            self._finish(part)

    def land(self, landed: notifications.Landed, now: float) -> None:
        source = self.sources.get(landed.session)
        if source is None or (part := source.claims.get(landed.number)) is None:
            return
        nbytes = min(landed.nbytes, part.missing_bytes)
        part.missing_bytes -= nbytes
        part.gathered |= landed.gathered
        source.missing_bytes, source.moved_at = source.missing_bytes - nbytes, now
        source.progressed.add(part.share.order.ask)
        if landed.piece is not None:
            self._notify(source, [part], notifications.Received(landed.session, landed.piece))
        if part.missing_bytes:
            return
        del source.claims[part.number]
        if part.slots is None or part.share.is_stopped:
            self._finish(part)
            return
        found, is_done = None, lambda: True
        try:
            if not part.direct:
                self._io.scatter(part.cut, part.slots)
            if source.order.verify:  # Read back from the cache, so that the check covers the scatter too.
                found = self._io.gather(part.cut, part.slots, checks=True)
        except Exception as error:
            self._fail(part.share, Reason.INTERNAL, error)
        try:  # Even after a failure, since some of the kernels may be queued.
            is_done = self._io.fence()
        except Exception as error:
            self._fail(part.share, Reason.INTERNAL, error)
        self._copies.append(_Copy(part, is_done, now, landed.checksum, found))

    def step(self, now: float) -> None:
        while self._copies and self._has_ended(self._copies[0]):
            self._finish(self._copies.popleft().part)
        if self._may_claim:
            self._may_claim = False
            # Peers that have claims for least go first, so that a busy one cannot starve the others.
            for source in sorted(self._busy, key=lambda source: len(source.claims)):
                self._claim(source, now)
        for source in self._busy:
            if now >= source.report_at:
                self._report_on(source, now)
        if now >= self._gauge_at and (in_use := self._pools.in_use) != self._gauge:
            self._gauge, self._gauge_at = in_use, now + GAUGE_S
            self._io.report(orders.SlotsInUse(in_use * self._own.slot_bytes))

    def poll_s(self, now: float) -> float | None:
        """How soon `step` is due again. None if it can wait for an order."""
        pauses = [self._pause_for(source, now) for source in self._busy]
        return min(pauses, default=max(self._gauge_at - now, 0) if self._gauge else None)

    def _pause_for(self, source: Source, now: float) -> float:
        bytes_per_s = source.order.cost.bytes_per_s
        if source.order.is_relayed and not self._copies:  # Its answers come as orders, which wake us.
            return max(source.report_at - now, 0)
        wire_s = source.missing_bytes / bytes_per_s if bytes_per_s else 0
        return poll_s(source.moved_at + wire_s - now)

    # Claiming.

    def _is_direct(self, source: Source, located: Located) -> bool:
        if not self._own.cache or self._path is not TransferPath.AUTO:
            return bool(self._own.cache) and self._path is TransferPath.DIRECT
        cost = source.order.cost
        if cost.through_host and self._pools.pinned is not None:
            return False
        part = located.lane.next_part(located.span, None, source.window.direct_part_bytes)
        # A scatter counts twice: it competes with decoding, and the source may have to gather as well.
        return not cost.copy_pays(located.cut(part).run_bytes(), self._own.copy_bytes_per_s / 2)

    def _claim(self, source: Source, now: float) -> None:
        by_writer: dict[int, list[tuple[_Claimed, notifications.Claim]]] = {}
        if not source.claims:
            source.moved_at = now
        while source.waiting and len(source.claims) < source.window.claims:
            share = source.waiting[0]
            span = share.spans[0]
            if (part := self._make_room(source, share, span)) is None:
                break
            span.last = part.cut.part
            span.unclaimed_bytes -= part.cut.nbytes
            # The lanes take turns, or the source's ranks would write one after the other.
            share.spans.rotate(-1)
            if not span.unclaimed_bytes:
                share.spans.pop()
            if not share.spans:
                source.waiting.popleft()
            claim = notifications.Claim(
                share.order.ask,
                share.order.lease,
                share.order.grant,
                part.number,
                span.lane,
                part.cut.part,
                tuple(part.cut.block_ids) if part.direct else (),
                0 if part.slots is None else part.slots.first,
                source.order.cost.through_host,
            )
            by_writer.setdefault(span.located.lane.source_rank, []).append((part, claim))
        for claimed in by_writer.values():
            session, claims = source.order.session, tuple(claim for _, claim in claimed)
            if source.order.is_relayed:
                self._io.report(orders.Claimed(session, claims))
            else:
                self._notify(source, [part for part, _ in claimed], notifications.Claims(session, claims))

    def _make_room(self, source: Source, share: _Share, span: _Span) -> _Claimed | None:
        """Cut the span's next part and set memory aside for it, if there is any."""
        window, located, slot_bytes = source.window, span.located, self._own.slot_bytes
        pool, direct = self._pools.choose(source.order.cost.through_host), span.direct
        if sum(self._quarantined.values()) >= self._own.geometry.num_blocks * MAX_QUARANTINED_SHARE:
            direct = False
        elif not pool.free and not source.slots and self._path is TransferPath.AUTO:
            # Other peers hold every slot and may be frozen. A slow direct write is better than waiting.
            direct = bool(self._own.cache)
        limit_bytes = window.direct_part_bytes if direct else window.staged_part_bytes
        part, slots = located.lane.next_part(located.span, span.last, limit_bytes), None
        if direct and source.direct_bytes and source.direct_bytes + part.nbytes > window.direct_bytes:
            return None
        if source.order.verify or not direct:
            wanted = -(-part.nbytes // slot_bytes)
            if not window.has_slots_for(wanted, held=source.slots, free=pool.free):
                return None
            if (slots := pool.find(wanted)) is None:
                return None
            if slots.count < wanted:
                part = located.lane.next_part(located.span, span.last, slots.count * slot_bytes)
            pool.take(slots)
            source.slots += slots.count
        claimed = _Claimed(source, share, next(self._numbers), located.cut(part), direct, slots, part.nbytes)
        source.claims[claimed.number] = claimed
        source.missing_bytes += part.nbytes
        source.direct_bytes += part.nbytes * direct
        source.progressed.add(share.order.ask)
        share.parts.add(claimed)
        return claimed

    def _notify(
        self, source: Source, parts: list[_Claimed], notification: notifications.Notification
    ) -> None:
        """Tell the worker that writes these parts. Their claims stand even if that seems to fail."""
        try:
            if (peer := source.peers.get(parts[0].cut.located.lane.source_rank)) is None:
                raise TransportError("NIXL could not connect to the source's worker")
            self._io.notify(peer, notification)
        except TransportError as error:
            self._fail(parts[0].share, Reason.TRANSPORT, error)

    # Ending.

    def _has_ended(self, copy: _Copy) -> bool:
        try:
            if not copy.is_done():
                return False
            if copy.found_checksum is not None and int(copy.found_checksum) != copy.sent_checksum:
                copy.part.share.intact = False
        except Exception as error:
            self._fail(copy.part.share, Reason.INTERNAL, error)
        return True

    def _finish(self, part: _Claimed) -> None:
        source, share = part.source, part.share
        if part.slots is not None:
            self._pools.choose(part.slots.is_pinned).give_back(part.slots)
            source.slots -= part.slots.count
        source.direct_bytes -= part.cut.nbytes * part.direct
        self._may_claim = True
        share.parts.remove(part)
        share.bytes_by_path[self._path_of(part)] += part.cut.nbytes
        self._report_if_over(source, share)

    def _path_of(self, part: _Claimed) -> TransferPath:
        order = part.source.order
        writer = order.info.ranks[part.cut.located.lane.source_rank]
        if order.cost.through_host or not (writer.cache and self._own.cache):
            return TransferPath.HOST
        return TransferPath.DIRECT if part.direct and not part.gathered else TransferPath.STAGED

    def _fail(self, share: _Share, reason: Reason, error: Exception) -> None:
        """The control thread answers with `StopLoad`."""
        if reason is Reason.INTERNAL:
            log.exception("A part could not be loaded into the cache.")
        self._io.report(orders.LoadFailed(share.order.session, share.order.ask, reason, repr(error)))

    def _report_if_over(self, source: Source, share: _Share) -> None:
        if share.spans or share.parts:
            return
        order = share.order
        source.shares[order.ask].remove(share)
        if not source.shares[order.ask]:
            del source.shares[order.ask]
            source.progressed.discard(order.ask)
            self._quarantined.pop((order.session, order.ask), None)
        if not source.shares:
            del self._busy[source]
        self._io.report(
            orders.ShareLoaded(order.session, order.ask, order.grant, dict(share.bytes_by_path), share.intact)
        )

    def _report_on(self, source: Source, now: float) -> None:
        if self._copies and now >= self._copies[0].started_at + self._report_s:
            awaited = orders.Awaited.DEVICE
        else:
            awaited = orders.Awaited.SOURCE if source.claims else orders.Awaited.ROOM
        self._io.report(orders.LoadsUnderWay(source.order.session, tuple(source.progressed), awaited))
        source.progressed.clear()
        source.report_at = now + self._report_s
