"""The thread in each worker that moves bytes, on the control thread's orders. It alone uses the NIXL agent.

It polls while a write, a load or a fence is under way, and otherwise sleeps.
"""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import msgspec
import torch

from nixl_connector.config import Settings
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.data.io import IsPassed, Peer, TransportError
from nixl_connector.handoff.data.loader import Loader
from nixl_connector.handoff.data.outgoing import Link
from nixl_connector.handoff.data.polling import SETTLED_S, STALLED_POLL_S, poll_s
from nixl_connector.handoff.data.writer import Writer
from nixl_connector.layout.extents import page_extents
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.layout.planner import pair
from nixl_connector.log import log
from nixl_connector.transport import endpoints
from nixl_connector.transport.reactor import Reactor
from nixl_connector.transport.worker import copying
from nixl_connector.transport.worker.batching import BatchingAgent, may_batch
from nixl_connector.transport.worker.beacon import light_beacon, new_beacon
from nixl_connector.transport.worker.device import Device, Task
from nixl_connector.transport.worker.liveness import LivenessMonitor, Watched
from nixl_connector.transport.worker.mover import Mover
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from nixl_connector.transport.worker.posting_threads import ThreadedAgent
from nixl_connector.transport.worker.probe import Probe, measure_link
from nixl_connector.transport.worker.staging import Staging

IDLE_S = 5.0
STOP_S = 5.0
_PR_SET_TIMERSLACK = 29
_TIMER_SLACK_NS = 1000  # Linux's default would add 50 us to each pause.
_decode_order = msgspec.msgpack.Decoder(orders.Order).decode


class _OutliveBugs:
    """A bug in one order must not end the thread, which serves every peer."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is not None:
            log.error(
                "The worker agent failed to carry out an order. %s", Reason.INTERNAL.advice, exc_info=error
            )
        return isinstance(error, Exception)


def _start_nixl(settings: Settings, *, is_on_gpu: bool) -> NixlAgent:
    if settings.backends != ("UCX",):
        return NixlAgent(settings)
    if is_on_gpu:
        return BatchingAgent(settings) if may_batch() else NixlAgent(settings)
    return NixlAgent(settings) if settings.num_threads else ThreadedAgent(settings)


class WorkerAgent:
    """Moves one worker's KV on a thread of its own. Its public methods are for the model's thread."""

    def __init__(
        self,
        geometry: RankGeometry,
        regions: Sequence[torch.Tensor],
        settings: Settings,
        *,
        receives: bool,
        host: str = "127.0.0.1",
        reserved_bytes: int = 0,
    ) -> None:
        self._assigned = orders.AssignRank(0, ())
        self._watched: dict[str, list[Watched]] = {}  # By session, a source's workers that write to this one.
        self._tasks: list[Task] = []  # Probes. Each is a generator that yields while it waits.
        self._fences: deque[tuple[IsPassed, Sequence[orders.Report]]] = deque()  # In the device's order.
        self._has_fences = False
        self._tasks_moved_at = 0.0
        self._new_tasks: deque[Task] = deque()
        self._running = True
        device = Device(regions[0].device)
        device.select()
        # These are closed in reverse order: the memory and the beacon must outlive the NIXL agent.
        with ExitStack() as started:
            started.callback(device.free_all)
            beacon = started.enter_context(new_beacon())
            self._nixl = _start_nixl(settings, is_on_gpu=device.is_gpu)
            started.callback(self._nixl.close)
            started.callback(device.synchronize)
            self._staging = Staging(self._nixl, device, geometry, regions, settings, receives, reserved_bytes)
            started.callback(self._staging.close)
            light_beacon(beacon, self._staging.info.agent)
            self._liveness = LivenessMonitor(self._nixl, settings, receives=receives)
            started.callback(self._liveness.close)
            mover, own = Mover(self._nixl, self._staging, self._report), self._staging.info
            self._loader = Loader(mover, own, self._staging.to_receive, settings, is_on_gpu=device.is_gpu)
            started.callback(self._loader.close)
            self._writer = Writer(
                mover,
                own,
                self._staging.to_send,
                settings.transfer_path,
                done_is_delivery=self._nixl.done_is_delivery,
            )
            self._reactor = Reactor()
            started.callback(self._reactor.close)
            self._socket, self.endpoint = endpoints.listen(self._staging.info, host)
            self._reactor.watch(self._socket, lambda frames: self._take_order(_decode_order(frames[0])))
            self._close = started.pop_all().close
        self._thread = threading.Thread(target=self._run, name="nixl-worker-agent", daemon=True)
        self._thread.start()

    def fence(self, fences: Sequence[int]) -> None:
        """Report `fences` once the device has done the caller's queued work."""
        self.report_when_done([orders.FencesPassed(tuple(fences))])

    def report_when_done(self, reports: Sequence[orders.Report]) -> None:
        self._fences.append((self._staging.device.fence(), reports))
        if len(self._fences) == 1:  # Or else the thread is polling for an earlier one.
            self._reactor.wake()

    @property
    def batches(self) -> bool:
        """Whether any link has NIXL's batched copies."""
        return isinstance(self._nixl, BatchingAgent) and bool(self._nixl.second_peers)

    def zero(self, group: int, block: int) -> None:
        copying.zero(self._staging.regions, page_extents(self.endpoint.info.geometry, group, block))

    def stop(self) -> None:
        """End the thread, which unregisters the cache and frees the slots."""
        self._running = False
        self._reactor.wake()
        self._thread.join(STOP_S)
        if self._thread.is_alive():
            log.warning(
                "The worker agent has not stopped in %g s, and keeps its memory until it does.", STOP_S
            )

    @torch.inference_mode()  # vLLM may have made the cache in this mode, outside which it cannot be written.
    def _run(self) -> None:
        self._staging.device.adopt_thread()
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_TIMER_SLACK_NS))
        tidied_at = time.monotonic()
        while self._running:
            pause_s = STALLED_POLL_S  # After a failure, which may well come again.
            with _OutliveBugs():
                self._step()
                if (now := time.monotonic()) >= tidied_at + IDLE_S:
                    tidied_at = now
                    self._nixl.tidy()
                    self._liveness.tidy()
                pause_s = self._pause_s(now)
            with _OutliveBugs():
                self._reactor.run_once(pause_s)
        self._close()

    def _step(self) -> None:
        now = time.monotonic()
        self._pass_fences(now)
        while self._new_tasks:
            self._tasks.append(self._new_tasks.popleft())
            self._tasks_moved_at = now
        for task in list(self._tasks):
            if next(task, StopIteration) is StopIteration:
                self._tasks.remove(task)
                self._tasks_moved_at = now
        for frame in self._nixl.take_notifications():
            with _OutliveBugs():
                self._take_notification(notifications.decode(frame), now)
        self._loader.step(now)
        self._writer.step(now)

    def _pass_fences(self, now: float) -> None:
        """Only the oldest is polled, so a step's groups of layers cost no more looks than its seal does."""
        if self._fences and not self._has_fences:
            self._tasks_moved_at = now
        while self._fences and self._fences[0][0]():
            for report in self._fences.popleft()[1]:
                self._report(report)
            # The device is not stuck, but its next group is no nearer for that.
            self._tasks_moved_at = max(self._tasks_moved_at, now - SETTLED_S)
        self._has_fences = bool(self._fences)

    def _take_notification(self, notification: notifications.Notification | None, now: float) -> None:
        match notification:
            case notifications.Claims():
                self._writer.take_claims(notification)
            case notifications.Landed():
                self._loader.land(notification, now)
                if not self._staging.device.is_gpu:  # The scatter is over, so its slots can be claimed for.
                    self._loader.step(now)
            case notifications.Received():
                self._writer.take_receipt(notification)

    def _pause_s(self, now: float) -> float:
        for_tasks = poll_s(self._tasks_moved_at - now) if self._tasks or self._fences else IDLE_S
        pauses = for_tasks, self._loader.poll_s(now), self._writer.poll_s(now)
        return min([pause for pause in pauses if pause is not None])

    def _report(self, report: orders.Report) -> None:
        self._reactor.send(self._socket, wire.encode(report))

    def _take_order(self, order: orders.Order) -> None:
        match order:
            case orders.WriteShare():
                self._writer.add(order, time.monotonic())
            case orders.LoadShare():
                self._loader.add(order, time.monotonic())
            case orders.LandPart():
                self._loader.land(order.landed, time.monotonic())
            case orders.CancelWrites():
                self._writer.cancel(order)
            case orders.StopLoad():
                self._loader.stop(order)
            case orders.VoidClaims():
                self._loader.void(order)
            case orders.AssignRank():
                self._assigned = order
            case orders.ConnectTarget():
                lanes = pair(self._assigned.geometries, [rank.geometry for rank in order.info.ranks])
                link = self._writer.links[order.session] = Link(order.session, lanes, order.verify)
                self._new_tasks.append(self._connect_target(link, order.info))
            case orders.ConnectSource():
                self._connect_source(order)
            case orders.CheckSource():
                self._check_source(order.session)
            case orders.Disconnect():
                self._disconnect(order.session)

    def _connect_target(self, link: Link, info: wire.EngineInfo) -> Task:
        own, own_rank = self._staging.info, self._assigned.rank
        try:
            for rank in sorted({lane.target_rank for lane in link.lanes if lane.source_rank == own_rank}):
                if self._writer.links.get(link.session) is not link:
                    return
                theirs = info.ranks[rank]
                link.connect(rank, peer := Peer(self._nixl.connect(theirs.agent, theirs.beacon), theirs))
                yield from Probe(self._nixl, own, *peer).connect()
                if isinstance(self._nixl, BatchingAgent):
                    yield from self._nixl.try_batches(own, peer)
                if link.cost is None:
                    link.set_cost((yield from measure_link(self._nixl, own, *peer)))
        except Exception as error:
            self._report(
                orders.TargetConnected(link.session, error=f"rank {own_rank} cannot write to it: {error}")
            )
        else:
            self._report(orders.TargetConnected(link.session, link.cost))

    def _connect_source(self, order: orders.ConnectSource) -> None:
        ranks, geometries = order.info.ranks, self._assigned.geometries
        lanes = pair([rank.geometry for rank in ranks], geometries)
        writers = sorted({lane.source_rank for lane in lanes if lane.target_rank == self._assigned.rank})
        feed = self._loader.connect(order, lanes, writers, len(geometries))
        self._watched[order.session] = [
            self._liveness.watch(ranks[r].agent, ranks[r].beacon) for r in writers
        ]
        for rank in () if order.is_relayed else writers:
            with suppress(TransportError):  # The first load then fails, and says so.
                name = self._nixl.connect(ranks[rank].agent, ranks[rank].beacon, to_write=False)
                feed.connect(rank, Peer(name, ranks[rank]))

    def _check_source(self, session: str) -> None:
        # Check every writer, without stopping early: a failure may only show at the check after the first.
        gone = [self._liveness.is_gone(writer) for writer in self._watched[session]]
        if all(gone):
            self._report(orders.SourceGone(session))

    def _disconnect(self, session: str) -> None:
        for side in self._writer.links.pop(session, None), self._loader.feeds.pop(session, None):
            for peer in side.peers.values() if side else ():
                self._nixl.disconnect(peer.name)
        for writer in self._watched.pop(session, ()):
            self._liveness.forget(writer)
