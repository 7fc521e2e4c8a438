"""In place of the control thread and its sockets: feeds the real controller, over an unreliable network."""

from collections import deque

from msgspec.structs import replace

from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control.controller import Controller
from tests.simulator import invariants
from tests.simulator.kv import RememberingContext
from tests.simulator.loop import Gate, Queue

DELAYS_S = (0, 0, 0, 0.3, 1.5, 6, 40)


class Connection:
    """From a target to one life of a source. The connection itself serves as ZeroMQ's route."""

    def __init__(self, world, target, address):
        self.world, self.target, self.address = world, target, address
        self.source = world.engine_at(address)
        self.is_open = True
        link, loop = world.link(self.source, target), world.loop
        self.up = Queue(loop, f"{target.name}>{self.source.name}", self._to_source, link, self.source.gate)
        self.down = Queue(loop, f"{self.source.name}>{target.name}", self._to_target, link, target.gate)
        if self.source.is_dead:
            self.reset()

    def send(self, queue, message):
        if not self.is_open:
            return
        world, loop = self.world, self.world.loop
        fault = world.faults.of_message()
        if fault in (None, "repeat"):
            queue.put(message)
        if fault in ("delay", "repeat"):
            delay = Gate(loop.now + loop.pick(DELAYS_S))
            Queue(loop, f"{queue.name} (late)", queue.handle, delay, *queue.gates).put(message)
        if fault is not None:
            loop.note(queue.name, f"{fault} {message}")

    def reset(self):
        if self.is_open:
            self.is_open = False
            self.down.put("lost")

    def _to_source(self, message):
        if not isinstance(
            message, wire.Hello
        ):  # Its engine info costs more to decode than a whole schedule to run.
            message = wire.decode_from_target(wire.encode(message))
        self.source.control_thread.from_target(self, message)

    def _to_target(self, message):
        control_thread = self.target.control_thread
        if control_thread.dials.get(self.address) is not self:
            return
        if message == "lost":
            control_thread.lost(self.address)
        elif isinstance(message, wire.Welcome):
            takes_samples = message.takes_samples and self.world.heartbeat != "names all"
            control_thread.from_source(self.address, replace(message, takes_samples=takes_samples))
        else:
            control_thread.from_source(self.address, wire.decode_from_source(wire.encode(message)))


class ControlThread:
    def __init__(self, world, engine):
        self._world, self._engine = world, engine
        self.address = engine.address
        self.inbox, self.events, self.dials = deque(), deque(), {}
        self._claimed, self._relayed = deque(), {}
        self._ended_asks, self._known_frozen_s = set(), 0.0
        self._bell = engine.queue("control", self._take_command)
        self.timer = engine.queue("control", self._tick)
        stamp_of = engine.cache.stamps.get if engine.settings.share_prefixes else None
        self.controller = Controller(
            RememberingContext(engine.info, engine.settings, self, world.lookahead_tokens, stamp_of=stamp_of)
        )

    def post(self, command):
        self.inbox.append(command)
        if not isinstance(command, commands.UNHURRIED):
            self._bell.ring("command")

    def take_event(self):
        return self.events.popleft() if self.events else None

    def own_number(self, session, claim):
        """The number that a claim has in our worker. In version 1 it has another on the wire."""
        return self._relayed.get((session, claim.ask, claim.number), claim.number)

    def _now(self):
        now = self._engine.now - self._engine.frozen_s
        if frozen_s := self._engine.frozen_s - self._known_frozen_s:
            self._known_frozen_s = self._engine.frozen_s
            self.controller.was_frozen(frozen_s, now)
        return now

    # Inputs, in the real control thread's order.

    def from_worker(self, rank, report):
        self.take_commands()
        if isinstance(report, orders.Claimed):
            is_open = self.controller.as_target.asks
            self._claimed = deque(claim for claim in report.claims if is_open[claim.ask].close is None)
        self.controller.report(rank, report, self._now())
        invariants.check_controller(self.controller)

    def from_target(self, route, message):
        self.take_commands()
        self.controller.as_source.receive(route, message, self._now())
        invariants.check_controller(self.controller)

    def from_source(self, address, message):
        self.controller.as_target.receive(address, message, self._now())
        invariants.check_controller(self.controller)

    def lost(self, address):
        del self.dials[address]
        self.controller.as_target.lost(address, "it closed the connection", self._now())
        invariants.check_controller(self.controller)

    def take_commands(self):
        while self.inbox:
            self._take_command()

    def _take_command(self, _=None):
        if self.inbox:
            self._world.loop.note(f"{self._engine.name} control", self.inbox[0])
            self.controller.command(self.inbox.popleft(), self._now())
            invariants.check_controller(self.controller)
        if self.inbox:
            self._bell.ring("command")

    def _tick(self, _):
        self.take_commands()
        self.controller.tick(self._now())
        invariants.check_controller(self.controller)

    # Outputs.

    def to_target(self, route, message):
        route.send(route.down, message)

    def to_source(self, address, message):
        if address not in self.dials:
            self.dials[address] = Connection(self._world, self._engine, address)
        if isinstance(message, wire.Hello):
            message = replace(message, versions=(self._world.version,))
        elif isinstance(message, wire.Grant):
            self._world.layer_grants += message.layers is not None
        elif isinstance(message, wire.Claim):
            self._relayed[message.session, message.ask, message.number] = self._claimed.popleft().number
        self.dials[address].send(self.dials[address].up, message)

    def hang_up(self, address):
        if (connection := self.dials.pop(address, None)) is not None:
            connection.is_open = False

    def order(self, rank, order):
        self._engine.workers[rank].orders.put(order)

    def emit(self, event):
        if isinstance(event, commands.AskEnded):
            invariants.require(event.ask not in self._ended_asks, "one result", "an ask ended twice")
            self._ended_asks.add(event.ask)
        self._world.loop.note(f"{self._engine.name} control", event)
        self.events.append(event)
        self._engine.scheduler.wake()
