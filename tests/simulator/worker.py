"""In place of a worker's threads: feeds the real writer and loader, and stands in for liveness and probes."""

from functools import partial

from nixl_connector.handoff import notifications, orders
from nixl_connector.handoff.data.io import Peer
from nixl_connector.handoff.data.loader import Loader
from nixl_connector.handoff.data.outgoing import Link
from nixl_connector.handoff.data.slots import Pools, SlotPool
from nixl_connector.handoff.data.writer import Writer
from nixl_connector.handoff.layer_groups import LayerGroups
from tests.simulator import invariants
from tests.simulator.invariants import require
from tests.simulator.kv import heads_of
from tests.simulator.loop import Gate
from tests.simulator.mover import Mover


class Worker:
    def __init__(self, world, engine, rank, send_slots):
        self.world, self.engine, self.rank = world, engine, rank
        self.heads, self.info = heads_of(engine.tp, rank), engine.info.ranks[rank]
        self.layer_groups = LayerGroups(name for name in engine.layers if name.endswith(".kv"))
        self.sources = {}  # Engines, by session.
        self.gate = Gate()
        self.model = engine.queue(f"model {rank}", lambda work: work(self), self.gate)
        self.orders = engine.queue(f"agent {rank}", self._obey)
        self._bell = engine.queue(f"agent {rank}", self._step)
        self.reports = engine.queue(
            f"control from {rank}", lambda report: engine.control_thread.from_worker(rank, report)
        )
        self.mover, end = Mover(self), self.info.slots + 1
        last_own = world.loop.pick((end - 1, end // 2))  # The loader shares the slots after this one.
        receiving, sending = SlotPool(range(1, end)), SlotPool(range(end + send_slots - 1, last_own, -1))
        receiving.share_with(sending)
        sending.share_with(receiving)
        self.to_receive, self.to_send = Pools(receiving), Pools(sending)
        self.loader = Loader(self.mover, self.info, self.to_receive, engine.settings)
        self.writer = Writer(
            self.mover,
            self.info,
            self.to_send,
            engine.settings.transfer_path,
            done_is_delivery=world.done_is_delivery,
        )

    def wake(self):
        self._bell.ring("poll")

    def tick(self):
        if any(side.poll_s(self.engine.now) is not None for side in (self.loader, self.writer)):
            self.wake()

    def hear(self, notification):
        match notification:
            case notifications.Claims():
                self.writer.take_claims(notification)
            case notifications.Landed():
                self.loader.land(notification, self.engine.now)
            case notifications.Received():
                self.writer.take_receipt(notification)
        self.wake()

    def _step(self, _):
        self.loader.step(self.engine.now)
        self.writer.step(self.engine.now)
        if self.writer.poll_s(self.engine.now) == 0:
            self.wake()
        invariants.check_worker(self)

    def _obey(self, order):
        now = self.engine.now
        match order:
            case orders.WriteShare():
                self.writer.add(order, now)
            case orders.CancelWrites():
                self.writer.cancel(order)
            case orders.LoadShare():
                self.loader.add(order, now)
            case orders.LandPart():
                self.loader.land(order.landed, now)
            case orders.StopLoad():
                self.loader.stop(order)
            case orders.VoidClaims():
                self.loader.void(order)
            case _:
                self._obey_about_peers(order)
                return
        self.wake()

    def _obey_about_peers(self, order):
        match order:
            case orders.ConnectTarget():
                target = self.world.engines_by_id[order.info.engine]
                link = Link(
                    order.session, target.lanes_from(self.engine), order.verify, cost=self.world.link_cost
                )
                self.writer.links[order.session] = link
                for worker in target.workers:
                    link.connect(worker.rank, Peer(worker, worker.info))
                cable = self.world.link(self.engine, target)
                self.engine.queue(f"prober {self.rank}", partial(self._met, target), cable).put(order.session)
            case orders.ConnectSource():
                source = self.sources[order.session] = self.world.engines_by_id[order.info.engine]
                lanes = self.engine.lanes_from(source)
                writers = sorted({lane.source_rank for lane in lanes if lane.target_rank == self.rank})
                feed = self.loader.connect(order, lanes, writers, self.engine.tp)
                for rank in writers:
                    feed.connect(rank, Peer(source.workers[rank], source.workers[rank].info))
            case orders.CheckSource() if self.sources[order.session].is_dead:
                self.reports.put(orders.SourceGone(order.session))
            case orders.Disconnect():
                self.sources.pop(order.session, None)
                for side in (
                    self.writer.links.pop(order.session, None),
                    self.loader.feeds.pop(order.session, None),
                ):
                    require(not (side and side.shares), "one writer", "a peer was forgotten in mid-write")

    def _met(self, peer, session):
        if peer.is_dead or self.world.faults.strikes("break link"):
            self.reports.put(orders.TargetConnected(session, error="no route"))
        else:
            self.reports.put(orders.TargetConnected(session, self.world.link_cost))
