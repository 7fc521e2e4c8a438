"""A target worker's loads. It claims each share part by part, as it has room, and scatters what lands.

The worker owns its slots, and so knows by itself when one can be claimed for again. Whether the bytes may be
used is not its business: the control thread waits for the source to vouch for them.
"""

import itertools
from collections import deque
from typing import SupportsInt

from msgspec import Struct

from nixl_connector.config import Settings, TransferPath
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.data.incoming import ClaimedPart, Feed, Share, Span
from nixl_connector.handoff.data.io import IsPassed, TransportError, WorkerIO
from nixl_connector.handoff.data.polling import MAX_POLL_S, poll_s
from nixl_connector.handoff.data.slots import Pools, Slots
from nixl_connector.handoff.data.windows import slots_for_a_part, window_for
from nixl_connector.layout.bundles import TARGET
from nixl_connector.layout.located import Located
from nixl_connector.layout.planner import Lane, Part
from nixl_connector.log import log

MAX_QUARANTINED_SHARE = 1 / 4  # Of the blocks. Beyond it every part is staged, so no more can follow.
MAX_REPORT_S = 1.0  # Between reports on loads that take long; or an eighth of the timeout, if that is less.
GAUGE_S = 0.1
# What a part's gather and scatter take of a GPU worker's time, and what they add to a lone load's.
LAUNCH_S, LONE_LAUNCH_S = 0.0002, 0.0005


class _Copy(Struct, frozen=True):
    """A part that has landed, and that the device is scattering or checking."""

    feed: Feed
    part: ClaimedPart
    is_done: IsPassed
    started_at: float
    sent_checksum: int | None
    found_checksum: SupportsInt | None


class Loader:
    def __init__(
        self, io: WorkerIO, own: wire.RankInfo, pools: Pools, settings: Settings, *, is_on_gpu: bool = False
    ) -> None:
        self._io, self._own, self._pools, self._path = io, own, pools, settings.transfer_path
        self._is_on_gpu = is_on_gpu
        self._report_s = min(MAX_REPORT_S, settings.kv_load_timeout / 8)
        self.feeds: dict[str, Feed] = {}
        self._busy: dict[Feed, None] = {}  # Those with shares.
        self._copies: deque[_Copy] = deque()
        self._numbers = itertools.count()
        self._may_claim = False
        self._quarantined: dict[int, int] = {}  # Numbers of blocks, by ask.
        self._gauge, self._gauge_at = 0, 0.0

    def connect(
        self, order: orders.ConnectSource, lanes: tuple[Lane, ...], writers: list[int], ranks: int
    ) -> Feed:
        """`writers` are the source's ranks that write to this worker, which is one of `ranks`."""
        infos = [order.info.ranks[rank] for rank in writers]
        window = window_for(self._own, ranks, infos, order.cost, verify=order.verify)
        fan_out = len({lane.target_rank for lane in lanes if lane.source_rank in writers[:1]}) or 1
        feed = self.feeds[order.session] = Feed(order, lanes, window, fan_out)
        return feed

    def add(self, order: orders.LoadShare, now: float) -> None:
        feed = self.feeds[order.session]
        share, self._busy[feed] = feed.open_share(order, now), None
        try:
            feed.enqueue(share, [self._plan(feed, span, order.layers) for span in order.spans])
        except Exception as error:
            self._fail(share, Reason.INTERNAL, error)
        self._may_claim = True

    def stop(self, order: orders.StopLoad) -> None:
        feed = self.feeds[order.session]
        shares = feed.stop(order.ask)
        for share in shares:
            self._report_if_over(feed, share)
        if parts := [part for share in shares for part in share.parts.values()]:
            blocks = tuple(sorted({b for part in parts if part.may_write_blocks for b in part.cut.block_ids}))
            self._quarantined[order.ask] = len(blocks)
            self._io.report(orders.LoadStopped(order.session, order.ask, blocks))
        self._may_claim = True

    def void(self, order: orders.VoidClaims) -> None:
        feed = self.feeds[order.session]
        for part in [part for part in feed.claims.values() if part.share.order.ask == order.ask]:
            self._finish(feed, part)

    def land(self, landed: notifications.Landed, now: float) -> None:
        feed = self.feeds.get(landed.session)
        if feed is None or (part := feed.claims.get(landed.number)) is None:
            return
        feed.land(part, landed, now)
        if landed.piece is not None:
            self._notify(feed, part, notifications.Received(landed.session, landed.piece))
        if part.missing_bytes:
            return
        if part.slots is None or part.share.is_stopped:
            self._finish(feed, part)
        else:
            self._start_copy(feed, part, part.slots, landed.checksum, now)

    def step(self, now: float) -> None:
        while self._copies and self._has_ended(self._copies[0]):
            copy = self._copies.popleft()
            self._finish(copy.feed, copy.part)
        if self._may_claim:
            self._may_claim = False
            # Peers that have the fewest claims go first, so that a busy one cannot starve the others.
            for feed in sorted(self._busy, key=lambda feed: len(feed.claims)):
                self._claim(feed, now)
        for feed in self._busy:
            if now >= feed.reported_at + self._report_s:
                self._io.report(feed.report(self._awaited(feed, now), now))
                self._may_claim = True  # The writer may have given back slots that both can use.
        if now >= self._gauge_at and (in_use := self._pools.in_use) != self._gauge:
            self._gauge, self._gauge_at = in_use, now + GAUGE_S
            self._io.report(orders.SlotsInUse(in_use * self._own.slot_bytes))

    def poll_s(self, now: float) -> float | None:
        """How soon `step` is due again. None if it can wait for an order."""
        if not self._busy:
            return max(self._gauge_at - now, 0) if self._gauge else None
        if self._copies and any(map(self._is_awaited, self._copies)):
            oldest = self._copies[0]
            copy_s = oldest.part.cut.nbytes / self._own.copy_bytes_per_s
            return max(min(oldest.started_at + copy_s - now, MAX_POLL_S), poll_s(oldest.started_at - now))
        # Relayed answers come as orders, which wake the worker.
        pauses_s = [feed.poll_s(now) for feed in self._busy if not feed.order.is_relayed]
        return min(pauses_s, default=min(GAUGE_S, self._report_s))

    def close(self) -> None:
        """Forget every part. A planned scatter would keep the cache and the slots allocated."""
        for feed in self._busy:
            for share in itertools.chain(*feed.shares.values()):
                share.forget_parts()
        for table in (self.feeds, self._busy, self._copies):
            table.clear()

    def _is_awaited(self, copy: _Copy) -> bool:
        """Whether a claim needs its slots, or its load is about to end."""
        return len(copy.part.share.parts) <= len(self._copies) or any(feed.waiting for feed in self._busy)

    # Claiming.

    def _plan(self, feed: Feed, span: orders.Span, layers: frozenset[str] | None) -> Span:
        located = Located(feed.lanes[span.lane].narrowed(layers), TARGET, span.part, span.blocks)
        return Span(span.lane, located, self._is_direct(feed, located))

    def _is_direct(self, feed: Feed, located: Located) -> bool:
        if not self._own.cache or self._path is not TransferPath.AUTO:
            return bool(self._own.cache) and self._path is TransferPath.DIRECT
        cost, window = feed.order.cost, feed.window
        if cost.through_host and self._pools.pinned is not None:
            return False
        write_bytes = window.direct_part_bytes(window.direct_bytes)
        if located.lane.has_shorter_source_runs:  # It gathers, so a write is no larger than its slots.
            write_bytes = min(write_bytes, window.staged_part_bytes)
        part = located.lane.next_part(located.span, None, write_bytes)
        run_bytes, launch_s = located.cut(part).run_bytes(), 0.0
        if self._is_on_gpu:
            launch_s = LAUNCH_S * -(-part.nbytes // window.staged_part_bytes)
            if not (feed.claims or feed.waiting) and located.span.nbytes <= window.staged_part_bytes:
                launch_s = LONE_LAUNCH_S
        # A scatter counts twice: it competes with decoding, and the source may have to gather as well.
        copy_bytes_per_s = self._own.copy_bytes_per_s / 2
        return not cost.copy_pays(
            run_bytes, copy_bytes_per_s, launch_s * run_bytes / part.nbytes / feed.fan_out
        )

    def _claim(self, feed: Feed, now: float) -> None:
        by_writer: dict[int, list[ClaimedPart]] = {}
        while feed.waiting and len(feed.claims) < feed.window.claims:
            if (part := self._make_room(feed, feed.waiting[0])) is None:
                break
            feed.claim(part, now)
            by_writer.setdefault(part.source_rank, []).append(part)
        for parts in by_writer.values():
            claims = tuple(part.as_claim(feed.order.cost.through_host) for part in parts)
            if feed.order.is_relayed:
                self._io.report(orders.Claimed(feed.order.session, claims))
            else:
                self._notify(feed, parts[0], notifications.Claims(feed.order.session, claims))
        for part in itertools.chain(*by_writer.values()):  # While the bytes are on their way.
            try:
                if part.slots is not None and not part.direct:
                    part.plan(self._io.plan_scatter(part.cut, part.slots))
            except Exception as error:
                self._fail(part.share, Reason.INTERNAL, error)

    def _make_room(self, feed: Feed, share: Share) -> ClaimedPart | None:
        """Cut the share's next part and set memory aside for it, if there is any."""
        window, span, slot_bytes = feed.window, share.spans[0], self._own.slot_bytes
        pool, direct = self._pools.choose(feed.order.cost.through_host), span.direct
        if sum(self._quarantined.values()) >= self._own.geometry.num_blocks * MAX_QUARANTINED_SHARE:
            direct = False
        elif not pool.free and not feed.slots and self._path is TransferPath.AUTO and not pool.is_pinned:
            # Other peers hold every slot and may be frozen. A slow direct write is better than waiting.
            direct = bool(self._own.cache)
        # If other peers hold many of the slots, smaller parts keep several under way all the same.
        staged_bytes = min(window.staged_part_bytes, slots_for_a_part(pool.free + feed.slots) * slot_bytes)
        part, slots = self._next_direct_part(feed, span) if direct else span.next_part(staged_bytes), None
        if part is None:
            return None
        if feed.order.verify or not direct:
            wanted = -(-part.nbytes // slot_bytes)
            if not window.has_slots_for(wanted, held=feed.slots, free=pool.free):
                return None
            if (slots := pool.find(wanted)) is None:
                return None
            if slots.count < wanted:
                part = span.next_part(slots.count * slot_bytes)
            pool.take(slots)
        return ClaimedPart(
            share, next(self._numbers), span.lane, span.located.cut(part), direct, slots, part.nbytes
        )

    def _next_direct_part(self, feed: Feed, span: Span) -> Part | None:
        others_bytes = sum(other.direct_bytes for other in self._busy) - feed.direct_bytes
        window_bytes = feed.window.direct_bytes_beside(others_bytes)
        part = span.next_part(feed.window.direct_part_bytes(window_bytes))
        return None if feed.direct_bytes and feed.direct_bytes + part.nbytes > window_bytes else part

    def _notify(self, feed: Feed, part: ClaimedPart, notification: notifications.Notification) -> None:
        """Tell the worker that writes this part. A claim stands even if sending it seems to fail."""
        try:
            if (peer := feed.peers.get(part.source_rank)) is None:
                raise TransportError("NIXL could not connect to the source's worker")
            self._io.notify(peer, notification)
        except TransportError as error:
            self._fail(part.share, Reason.TRANSPORT, error)

    # Copying, and ending.

    def _start_copy(
        self, feed: Feed, part: ClaimedPart, slots: Slots, checksum: int | None, now: float
    ) -> None:
        found, is_done = None, lambda: True
        try:
            try:
                if not part.direct:
                    assert part.scatter is not None, "its scatter could not be planned"
                    part.scatter()
                if feed.order.verify:  # Read back from the cache, so that the check covers the scatter too.
                    found = self._io.gather(part.cut, slots, checks=True)
            finally:  # Some of the kernels may be queued even after a failure.
                is_done = self._io.fence()
        except Exception as error:
            self._fail(part.share, Reason.INTERNAL, error)
        self._copies.append(_Copy(feed, part, is_done, now, checksum, found))

    def _has_ended(self, copy: _Copy) -> bool:
        try:
            if not copy.is_done():
                return False
            if copy.found_checksum is not None and int(copy.found_checksum) != copy.sent_checksum:
                copy.part.share.note_damage()
        except Exception as error:
            self._fail(copy.part.share, Reason.INTERNAL, error)
        return True

    def _finish(self, feed: Feed, part: ClaimedPart) -> None:
        if part.slots is not None:
            self._pools.choose(part.slots.is_pinned).give_back(part.slots)
        feed.finish(part, self._path_of(feed, part))
        self._may_claim = True
        self._report_if_over(feed, part.share)

    def _path_of(self, feed: Feed, part: ClaimedPart) -> TransferPath:
        if feed.order.cost.through_host or not (
            feed.order.info.ranks[part.source_rank].cache and self._own.cache
        ):
            return TransferPath.HOST
        return TransferPath.DIRECT if part.direct and not part.gathered else TransferPath.STAGED

    def _fail(self, share: Share, reason: Reason, error: Exception) -> None:
        """The control thread answers with `StopLoad`."""
        if reason is Reason.INTERNAL:
            log.exception("A part could not be loaded into the cache.")
        self._io.report(orders.LoadFailed(share.order.session, share.order.ask, reason, str(error)))

    def _report_if_over(self, feed: Feed, share: Share) -> None:
        if share.spans or share.parts:
            return
        feed.close_share(share)
        if share.order.ask not in feed.shares:
            self._quarantined.pop(share.order.ask, None)
        if not feed.shares:
            del self._busy[feed]
        self._io.report(share.report())

    def _awaited(self, feed: Feed, now: float) -> orders.Awaited:
        if self._copies and now >= self._copies[0].started_at + self._report_s:
            return orders.Awaited.DEVICE
        return orders.Awaited.SOURCE if feed.claims else orders.Awaited.ROOM
