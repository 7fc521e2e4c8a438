"""In place of a worker: the model's thread, and a worker agent whose writes cannot be cancelled."""

from functools import partial

from nixl_connector.handoff import orders, wire
from nixl_connector.handoff.control.context import SETTLE_S
from tests.simulator.invariants import require
from tests.simulator.kv import heads_of
from tests.simulator.loop import NEVER, Gate, Queue


class Worker:
    def __init__(self, world, engine, rank):
        self.world, self.engine, self.rank = world, engine, rank
        self.heads = heads_of(engine.tp, rank)
        self.targets, self.sources = {}, {}  # Peers by session.
        self.writes = []
        self.slots, self.slot_owners = {}, {}
        self.gate = Gate()
        self.model = engine.queue(f"model {rank}", lambda work: work(self), self.gate)
        self.orders = engine.queue(f"agent {rank}", self._obey)
        self.reports = engine.queue(
            f"control from {rank}", lambda report: engine.control_thread.from_worker(rank, report)
        )

    def _obey(self, order):
        match order:
            case orders.WritePart():
                self.writes.append(Write(self, self.targets[order.claim.session], order))
            case orders.CommitPart():
                self.engine.queue(f"lander {self.rank}", self._land).put(order)
            case orders.CancelWrites():
                for write in self.writes:
                    write.is_abandoned |= write.claim.lease == order.lease
            case orders.ConnectTarget():
                peer = self.targets[order.session] = self.world.engines_by_id[order.info.engine]
                link = self.world.link(self.engine, peer)
                self.engine.queue(f"prober {self.rank}", partial(self._met, peer), link).put(order.session)
            case orders.ConnectSource():
                self.sources[order.session] = self.world.engines_by_id[order.info.engine]
            case orders.CheckSource() if self.sources[order.session].is_dead:
                self.reports.put(orders.SourceGone(order.session))
            case orders.Disconnect():
                writing = any(write.claim.session == order.session for write in self.writes)
                require(not writing, "one writer", "a peer was forgotten in mid-write")
                self.targets.pop(order.session, None)
                self.sources.pop(order.session, None)

    def _met(self, peer, session):
        if peer.is_dead or self.world.faults.strikes("break link"):
            self.reports.put(orders.TargetConnected(session, error="no route"))
        else:
            self.reports.put(orders.TargetConnected(session, self.world.link_cost))

    def _land(self, order):
        source, intact = self.sources[order.session], True
        lane = self.engine.lanes_from(source)[order.lane]
        if order.scatter:
            self.fill(order.ask, lane, order.part, order.blocks, self.slots[order.slot])
        if order.checksum is not None:
            heads = _heads(source, self.engine, lane)
            found = _read(self.engine, heads, lane.target_group, order.blocks, order.part)
            intact = _checksum(found) == order.checksum
        self.reports.put(orders.CommitFinished(order.session, order.ask, order.number, intact))

    def fill(self, ask, lane, part, blocks, values):
        cache, granted = self.engine.cache, self.engine.scheduler.granted.get(ask, {})
        for block in blocks:
            require(
                granted.get(block) == cache.lives[block], "one writer", "a block in other use was written"
            )
        for head, of_head in values.items():
            cache.write(head, lane.target_group, blocks, part.first_token, of_head)


class Write:
    """Reading the source, landing and being seen to have landed are steps of their own."""

    def __init__(self, worker, target, order):
        self.worker, self.target, self.claim, self._blocks = worker, target, order.claim, order.blocks
        self.is_abandoned = False
        self.lost_at = NEVER  # After its connection broke, when the bytes can no longer arrive.
        self.gate = Gate()
        self._lane = target.lanes_from(worker.engine)[self.claim.lane]
        self._sender = worker.engine.queue(f"writer {worker.rank}", lambda step: step())
        self._sender.put(self._post)

    def _post(self):
        source, world, lane = self.worker.engine, self.worker.world, self._lane
        require(lane.source_rank == self.worker.rank, "never wrong", "a claim went to the wrong worker")
        self.is_abandoned |= world.faults.strikes("fail write")
        if self.is_abandoned:
            self._report()
            return
        heads = _heads(source, self.target, lane)
        self._values = _read(source, heads, lane.source_group, self._blocks, self.claim.part)
        self._checksum = _checksum(self._values) if source.info.verify or self.target.info.verify else None
        if self._checksum is not None and world.faults.strikes("corrupt"):
            self._values[heads[0]][0] = -1
        if world.faults.strikes("write late"):
            self.gate.closed_until = world.loop.now + world.loop.pick((0.3, 3, 9, 45))
        gates = self.gate, world.link(source, self.target)
        Queue(world.loop, f"{source.name} writes to {self.target.name}", self._arrive, *gates).put(self.claim)
        if world.faults.strikes("break link"):
            self.sever()
            self._sender.put(partial(self._report, broken=True))

    def sever(self):
        self.lost_at = min(self.lost_at, self.worker.world.loop.now + SETTLE_S * 0.9)

    def _arrive(self, claim):
        target = self.target.workers[self._lane.target_rank]
        if self.worker.world.loop.now < self.lost_at and not self.target.is_dead:
            if claim.blocks:
                target.fill(claim.ask, self._lane, claim.part, claim.blocks, self._values)
            else:
                is_owner = target.slot_owners[claim.slot] == (claim.ask, claim.number)
                require(is_owner, "one writer", "a slot in other use was written")
                target.slots[claim.slot] = self._values
        if self.lost_at == NEVER:
            self._sender.put(partial(self._report, broken=self.target.is_dead))

    def _report(self, broken=False):
        self.worker.writes.remove(self)
        claim, whole = self.claim, not (broken or self.is_abandoned)
        receipt = wire.Receipt(False, 1, 0.0, self._checksum) if whole else None
        self.worker.reports.put(
            orders.WriteFinished(claim.session, claim.ask, receipt, claim.number, "", broken)
        )


def _heads(source, target, lane):
    return heads_of(source.tp, lane.source_rank) if source.tp > 1 else heads_of(target.tp, lane.target_rank)


def _read(engine, heads, group, blocks, part):
    return {head: engine.cache.read(head, group, blocks, part.first_token, part.end_token) for head in heads}


def _checksum(values):
    return hash(tuple(value or 0 for of_head in values.values() for value in of_head))
