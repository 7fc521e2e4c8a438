"""The thread in each worker that moves bytes, on the control thread's orders. It alone uses the NIXL agent.

Each order that takes time is a generator that yields while it waits. With none under way, the thread sleeps.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
import torch

from nixl_connector.config import Settings
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import orders, wire
from nixl_connector.layout.extents import page_extents
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.layout.planner import Lane, pair
from nixl_connector.log import log
from nixl_connector.transport import endpoints
from nixl_connector.transport.reactor import Reactor
from nixl_connector.transport.worker import copying
from nixl_connector.transport.worker.device import Device, Task, until
from nixl_connector.transport.worker.liveness import LivenessMonitor, Watched, light_beacon, new_beacon
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from nixl_connector.transport.worker.probe import Probe
from nixl_connector.transport.worker.staging import Staging
from nixl_connector.transport.worker.writer import Link, Writer

# Neither NIXL nor CUDA signals a completion, so both are polled.
POLL_SHARE = 1 / 16  # The interval, as a share of the time since anything last happened.
MIN_POLL_S = 50e-6
MAX_POLL_S = 0.001
STALLED_POLL_S = 0.02  # Once nothing has happened for IDLE_S.
IDLE_S = 5.0
STOP_S = 5.0
_decode_order = msgspec.msgpack.Decoder(orders.Order).decode


@dataclass(frozen=True, slots=True)
class _Source:
    lanes: tuple[Lane, ...]
    writers: list[Watched]  # Its workers that write to this one.


class WorkerAgent:
    """Moves one worker's KV on a thread of its own. The model's thread calls `fence`, `zero` and `stop`."""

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
        self._targets: dict[str, Link] = {}
        self._sources: dict[str, _Source] = {}
        self._tasks: list[Task] = []
        self._new_tasks: deque[Task] = deque()
        self._running = True
        device = Device(regions[0].device)
        device.select()
        # These are closed in reverse order: the memory and the beacon must outlive the NIXL agent.
        with ExitStack() as started:
            started.callback(device.free_all)
            beacon = started.enter_context(new_beacon())
            self._nixl = NixlAgent(settings)
            started.callback(self._nixl.close)
            started.callback(device.synchronize)
            self._staging = Staging(self._nixl, device, geometry, regions, settings, receives, reserved_bytes)
            started.callback(self._staging.close)
            started.callback(self._tasks.clear)  # Tasks keep views of the slots alive.
            light_beacon(beacon, self._staging.info.agent)
            self._liveness = LivenessMonitor(self._nixl, settings, receives=receives)
            started.callback(self._liveness.close)
            self._writer = Writer(self._nixl, self._staging, settings.transfer_path, self._report)
            self._reactor = Reactor()
            started.callback(self._reactor.close)
            self._socket, self.endpoint = endpoints.listen(self._staging.info, host)
            self._reactor.watch(self._socket, lambda frames: self._take_order(_decode_order(frames[0])))
            self._close = started.pop_all().close
        self._thread = threading.Thread(target=self._run, name="nixl-worker-agent", daemon=True)
        self._thread.start()

    def fence(self, fences: Sequence[int], *, waits: bool = True) -> None:
        """Report `fences` once the device has done the caller's queued work, or at once if not `waits`."""

        def report_when_passed() -> Task:
            yield from until(is_passed)
            self._report(orders.FencesPassed(tuple(fences)))

        is_passed = self._staging.device.fence() if waits else lambda: True
        self._new_tasks.append(report_when_passed())
        self._reactor.wake()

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
        active_at = tidied_at = time.monotonic()
        while self._running:
            try:
                progressed, now = self._step(), time.monotonic()
                active_at = now if progressed else active_at
                poll_s = _poll_s(now - active_at)
                if self._reactor.run_once(0 if progressed else poll_s if self._tasks else IDLE_S):
                    active_at = time.monotonic()
                if now >= tidied_at + IDLE_S:
                    tidied_at = now
                    self._nixl.tidy()
                    self._liveness.tidy()
            except Exception:
                # A bug in one order must not end the thread, which serves every peer.
                log.exception("The worker agent failed to carry out an order. %s", Reason.INTERNAL.advice)
        self._close()

    def _step(self) -> bool:
        """Run each task until it has to wait. Returns whether any began or ended."""
        while self._new_tasks:
            self._tasks.append(self._new_tasks.popleft())
        progressed = False
        for task in list(self._tasks):
            if next(task, StopIteration) is StopIteration:
                self._tasks.remove(task)
                progressed = True
        for task in self._writer.start():
            progressed = True
            if next(task, StopIteration) is not StopIteration:
                self._tasks.append(task)
        return progressed

    def _report(self, report: orders.Report) -> None:
        self._reactor.send(self._socket, wire.encode(report))

    def _take_order(self, order: orders.Order) -> None:
        match order:
            case orders.WritePart():
                self._writer.add(self._targets[order.claim.session], order)
            case orders.CommitPart():
                self._new_tasks.append(self._commit(order))
            case orders.CancelWrites():
                self._writer.abandon(self._targets[order.session], order.lease)
            case orders.AssignRank():
                self._assigned = order
            case orders.ConnectTarget():
                lanes = pair(self._assigned.geometries, [rank.geometry for rank in order.info.ranks])
                link = self._targets[order.session] = Link(order.info, lanes, order.verify)
                self._new_tasks.append(self._connect_target(order.session, link))
            case orders.ConnectSource():
                self._connect_source(order)
            case orders.CheckSource():
                self._check_source(order.session)
            case orders.Disconnect():
                self._disconnect(order.session)

    def _connect_target(self, session: str, link: Link) -> Task:
        try:
            for rank in sorted(
                {lane.target_rank for lane in link.lanes if lane.source_rank == self._assigned.rank}
            ):
                if self._targets.get(session) is not link:
                    return
                peer = link.peers[rank] = self._nixl.connect(link.info.ranks[rank].agent)
                probe = Probe(self._nixl, self._staging, peer, link.info.ranks[rank])
                yield from probe.connect()
                link.cost = link.cost or (yield from probe.measure())
        except Exception as error:
            self._report(
                orders.TargetConnected(
                    session, error=f"rank {self._assigned.rank} cannot write to it: {error}"
                )
            )
        else:
            self._report(orders.TargetConnected(session, link.cost))

    def _connect_source(self, order: orders.ConnectSource) -> None:
        lanes = pair([rank.geometry for rank in order.info.ranks], self._assigned.geometries)
        writers = {lane.source_rank for lane in lanes if lane.target_rank == self._assigned.rank}
        watched = [self._liveness.watch(order.info.ranks[rank].agent) for rank in writers]
        self._sources[order.session] = _Source(lanes, watched)

    def _check_source(self, session: str) -> None:
        # Check every writer, without stopping early: a failure may only show at the check after the first.
        gone = [self._liveness.is_gone(writer) for writer in self._sources[session].writers]
        if all(gone):
            self._report(orders.SourceGone(session))

    def _disconnect(self, session: str) -> None:
        link, source = self._targets.pop(session, None), self._sources.pop(session, None)
        for peer in link.peers.values() if link else ():
            self._nixl.disconnect(peer)
        for writer in source.writers if source else ():
            self._liveness.forget(writer)

    def _commit(self, order: orders.CommitPart) -> Task:
        intact, problem = True, ""
        try:
            extents = self._sources[order.session].lanes[order.lane].target(order.part, order.blocks)
            if order.scatter:
                self._staging.scatter(extents, order.slot)
            # Read back from the cache, so that the check covers the scatter too.
            found = (
                None
                if order.checksum is None
                else self._staging.checksum(self._staging.gather(extents, order.slot))
            )
            yield from self._staging.device.finish()
            intact = found is None or int(found) == order.checksum
        except Exception as error:
            log.exception("A part could not be copied into the cache.")
            problem = repr(error)
        self._report(orders.CommitFinished(order.session, order.ask, order.number, intact, problem))


def _poll_s(quiet_s: float) -> float:
    return STALLED_POLL_S if quiet_s > IDLE_S else min(max(quiet_s * POLL_SHARE, MIN_POLL_S), MAX_POLL_S)
