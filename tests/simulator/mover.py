"""In place of a worker's device and NIXL: kernels that run late, and writes that cannot be cancelled.

A part's stream is a list of values here, one for each strand and token, and a slot holds `CELLS` of them.
"""

from functools import partial

from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.control.context import SETTLE_S
from nixl_connector.handoff.data.io import InSlots, Posted, TransportError
from nixl_connector.layout.bundles import SOURCE
from tests.simulator.invariants import require
from tests.simulator.kv import HEAD_BYTES, SLOT_BYTES, strands_of_lane
from tests.simulator.loop import NEVER, Gate, Queue

CELLS = SLOT_BYTES // HEAD_BYTES


class Later:
    """What a kernel will have worked out."""

    value = None

    def __int__(self):
        require(self.value is not None, "never wrong", "a checksum was read before its kernel had run")
        return self.value


class Mover:
    def __init__(self, worker):
        self._worker, self._engine, self._world = worker, worker.engine, worker.world
        self._stream = self._engine.queue(f"stream {worker.rank}", lambda kernel: kernel())
        self._staging = {}  # Values, by cell.
        self.unarrived = set()
        self._wires = {}  # By peer.
        self._claims = {}  # By number: those that were made here.
        self._slot_owners = {}

    # The device.

    def gather(self, cut, slots, *, checks):
        checksum = Later()

        def kernel():
            values = self.read(cut)
            self._store(InSlots(slots), values)
            checksum.value = hash(tuple(value or 0 for value in values))

        self._stream.put(kernel)
        return checksum if checks else None

    def plan_scatter(self, cut, slots):
        return lambda: self._scatter(cut, slots)

    def _scatter(self, cut, slots):
        ask = self._claims[self._slot_owners[slots.first]].ask
        self._stream.put(lambda: self._fill(ask, cut, self.read(InSlots(slots), len(_cells(cut)[1]))))

    def fence(self):
        passed = []
        self._stream.put(lambda: (passed.append(True), self._worker.wake()))
        return lambda: bool(passed)

    def read(self, place, count=None):
        if isinstance(place, InSlots):
            first = _first_cell(place)
            return [self._staging.get(cell) for cell in range(first, first + count)]
        (heads, cells), part, cache = _cells(place), place.part, self._engine.cache
        lane = place.located.lane
        group = lane.source_group if place.located.side == SOURCE else lane.target_group
        whole = [
            v for h in heads for v in cache.read(h, group, place.block_ids, part.first_token, part.end_token)
        ]
        return whole[cells.start : cells.stop]

    def _store(self, place, values):
        self._staging.update(enumerate(values, _first_cell(place)))

    def _fill(self, ask, cut, values):
        cache, granted = self._engine.cache, self._engine.scheduler.granted.get(ask, {})
        for block in cut.block_ids:
            require(
                granted.get(block) == cache.lives[block], "one writer", "a block in other use was written"
            )
        (heads, cells), part, group = _cells(cut), cut.part, cut.located.lane.target_group
        tokens = part.end_token - part.first_token
        for nth, head in enumerate(heads):
            first, end = max(cells.start - nth * tokens, 0), min(cells.stop - nth * tokens, tokens)
            if first < end:
                found = cache.read(head, group, cut.block_ids, part.first_token, part.end_token)
                found[first:end] = values[nth * tokens + first - cells.start :][: end - first]
                cache.write(head, group, cut.block_ids, part.first_token, found)

    # NIXL.

    def write(self, peer, source, target, landed):
        if self._world.faults.strikes("fail write"):
            raise RuntimeError("a write could not be made")
        self.unarrived.add(write := Write(self._worker, peer.name, source, target, landed))
        return Posted(write, 1, 0.0)

    def is_done(self, write):
        if write.is_broken:
            raise TransportError("the connection broke")
        return write.is_done

    def arrive(self, number, target, values):
        claim = self._claims[number]
        if isinstance(target, InSlots):
            slots = range(target.slots.first, target.slots.first + target.slots.count)
            owners = {self._slot_owners[slot] for slot in slots}
            require(owners == {number}, "one writer", "a slot in other use was written")
            self._store(target, values)
        else:
            self._fill(claim.ask, target, values)

    def notify(self, peer, notification):
        if isinstance(notification, notifications.Claims):
            self._note_claims(notification.claims)
        if peer.name.engine.is_dead and self._world.loop.random() < 0.5:
            raise TransportError("the peer has gone")
        self.send(peer.name, notification)

    def send(self, worker, notification):
        """NIXL repeats no notification, but promises neither their order nor their arrival."""
        world, loop = self._world, self._world.loop
        if worker not in self._wires:
            name, link = (
                f"{self._engine.name} notifies {worker.engine.name}",
                world.link(self._engine, worker.engine),
            )
            self._wires[worker] = Queue(loop, name, worker.hear, link, worker.engine.gate)
        queue, notification = self._wires[worker], notifications.decode(wire.encode(notification))
        if world.faults.strikes("delay"):
            delay = Gate(loop.now + loop.pick((0, 0.3, 1.5, 6, 40)))
            Queue(loop, f"{queue.name} (late)", queue.handle, delay, *queue.gates).put(notification)
        elif not world.faults.strikes("drop"):
            queue.put(notification)

    def report(self, report):
        if isinstance(report, orders.Claimed):
            self._note_claims(report.claims)
        self._worker.reports.put(report)

    def _note_claims(self, claims):
        for claim in claims:
            self._claims[claim.number] = claim
            count = -(-claim.part.nbytes // SLOT_BYTES) if claim.slot else 0
            self._slot_owners |= dict.fromkeys(range(claim.slot, claim.slot + count), claim.number)


class Write:
    """Reading the source, landing and being seen to have landed are steps of their own."""

    def __init__(self, worker, peer, source, target, landed):
        self._worker, self._peer, self._target, self._landed = worker, peer, target, landed
        self.is_done = self.is_broken = False
        self.lost_at = NEVER  # After its connection broke, when the bytes can no longer arrive.
        engine, world = worker.engine, worker.world
        (piece,) = [p for p in worker.writer.links[landed.session].pieces if p.target is target]
        claim, count = piece.job.claim, len(_cells(piece.source)[1])
        self._number = peer.engine.control_thread.own_number(landed.session, claim)
        self._read = partial(worker.mover.read, source, count)
        self._values = None
        self._sender = engine.queue(f"NIXL {worker.rank}", lambda step: step())
        late = Gate(
            world.loop.now + world.loop.pick((0.3, 3, 9, 45)) if world.faults.strikes("write late") else 0
        )
        name = f"{engine.name} writes to {peer.engine.name}"
        self._wire = Queue(world.loop, name, self._arrive, late, world.link(engine, peer.engine))
        self._wire.put(landed)
        if not world.done_is_delivery:  # Such a backend has copied the bytes by the time that it says so.
            self._sender.put(self._send_off)
        if world.faults.strikes("break link"):
            self.sever()
            self._sender.put(partial(self._end, is_broken=True))

    def sever(self):
        self.lost_at = min(self.lost_at, self._worker.world.loop.now + SETTLE_S * 0.9)

    def _send_off(self):
        self._values = self._values or self._read()
        self._end(is_broken=False)

    def _arrive(self, landed):
        world, is_dead = self._worker.world, self._peer.engine.is_dead
        self._worker.mover.unarrived.remove(self)
        if world.loop.now < self.lost_at and not is_dead:
            values = self._values = self._values or self._read()
            if landed.checksum is not None and world.faults.strikes("corrupt"):
                values[0] = -1
            self._peer.mover.arrive(self._number, self._target, values)
            if not world.done_is_delivery:
                self._notify()
        if self.lost_at == NEVER and world.done_is_delivery:
            self._sender.put(partial(self._end, is_broken=is_dead))

    def _end(self, is_broken):
        if not (self.is_done or self.is_broken):
            self.is_done, self.is_broken = not is_broken, is_broken
            if self.is_done and self._worker.world.done_is_delivery:
                self._notify()
            self._worker.wake()

    def _notify(self):
        if self._worker.world.version > 1:  # An earlier release discards them.
            self._worker.mover.send(self._peer, self._landed)


def _first_cell(place):
    return place.slots.first * CELLS + place.start_byte // HEAD_BYTES


def _cells(cut):
    """The strands in a cut's stream, and which of the values of those and its tokens it has."""
    heads, part = strands_of_lane(cut.located.lane), cut.part
    count = len(heads) * (part.end_token - part.first_token)
    if cut.has_whole_grains:
        return heads, range(count)
    return heads, range(part.start_byte // HEAD_BYTES, (part.start_byte + part.nbytes) // HEAD_BYTES)
