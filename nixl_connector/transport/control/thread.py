"""The thread in the scheduler's process that runs the protocol.

It answers peers and directs the workers on its own, so that no hand-off waits for an engine step.
"""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec

from nixl_connector.config import Settings, SideChannel
from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason, Warnings
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.controller import TICK_S, Node
from nixl_connector.log import log
from nixl_connector.metrics import Metric, Samples, Tally
from nixl_connector.transport import endpoints
from nixl_connector.transport.control.side_channel import Channel
from nixl_connector.transport.reactor import Reactor
from nixl_connector.trust import Address, Trust

STOP_S = 5.0
_decode_report = msgspec.msgpack.Decoder(orders.Report).decode


class Hub:
    """The scheduler's end. `on_news` is called, on the hub's thread, when there are events or samples."""

    def __init__(
        self,
        workers: Sequence[endpoints.Port],
        *,
        facts: Mapping[str, str],
        settings: Settings,
        trust: Trust,
        where: SideChannel,
        resolved_facts: dict[str, str] | None = None,
        lookahead_tokens: int = 0,
        on_news: Callable[[], None] = lambda: None,
    ) -> None:
        ranks = tuple(port.card for port in workers)
        self.card = wire.Card(secrets.token_hex(12), dict(facts), ranks, settings.verify, resolved_facts)
        self._loop = _Loop(workers, trust, where, on_news)
        self.address = self._loop.channel.address
        self.events = self._loop.events  # The scheduler takes them from the left.
        context = Context(self.card, settings, self._loop, lookahead_tokens, self._loop.tally)
        self.node = self._loop.node = Node(context)  # For inspection only: it belongs to the hub's thread.
        self._thread = threading.Thread(target=self._loop.run, name="nixl-hub", daemon=True)
        self._thread.start()

    @property
    def has_samples(self) -> bool:
        return bool(self._loop.published.samples)

    def post(self, command: commands.Command) -> None:
        self._loop.inbox.append(command)
        self._loop.reactor.wake()

    def take_samples(self) -> Samples:
        with self._loop.publishing:
            return self._loop.published.take()

    def stop(self) -> None:
        self._loop.running = False
        self._loop.reactor.wake()
        self._thread.join(STOP_S)


class _Loop:
    """Feeds the node, and is its outlet."""

    node: Node

    def __init__(
        self, workers: Sequence[endpoints.Port], trust: Trust, where: SideChannel, on_news: Callable[[], None]
    ) -> None:
        self.running = True
        self.inbox: deque[commands.Command] = deque()
        self.events: deque[commands.Event] = deque()
        self.tally, self.published, self.publishing = Tally(), Tally(), threading.Lock()
        self.reactor = Reactor()
        self.channel = Channel(self.reactor, where, trust, self)
        self._on_news = on_news
        self._warnings = Warnings()
        self._workers = [endpoints.connect(port) for port in workers]
        for rank, socket in enumerate(self._workers):
            self.reactor.watch(socket, partial(self._from_worker, rank))

    def run(self) -> None:
        tick_at = 0.0
        while self.running:
            try:
                self._take_commands()
                if (now := time.monotonic()) >= tick_at:
                    tick_at = now + TICK_S
                    self.channel.tick(now)
                    self.node.tick(now)
                    self._publish()
                self.reactor.run_once(tick_at - now)
            except Exception:
                # A bug must not end the thread. Whatever it leaves half done has a deadline.
                log.exception("The hub failed to handle an input. %s", Reason.INTERNAL.advice)
        self.channel.close()

    def _take_commands(self) -> None:
        while self.inbox:
            self.node.command(self.inbox.popleft(), time.monotonic())

    def _publish(self) -> None:
        if self.tally.samples:
            with self.publishing:
                self.published.merge(self.tally.take())
            self._on_news()

    # Inputs. Commands go first: a peer or a worker may already be acting on the step that gave them.

    def _from_worker(self, rank: int, frames: list[bytes]) -> None:
        self._take_commands()
        self.node.report(rank, _decode_report(frames[0]), time.monotonic())

    def from_target(self, route: bytes, frame: bytes) -> None:
        try:
            message = wire.decode_from_target(frame)
        except BadInput:
            self.dropped("malformed")
        else:
            self._take_commands()
            self.node.sender.receive(route, message, time.monotonic())

    def from_source(self, address: Address, frame: bytes) -> None:
        try:
            message = wire.decode_from_source(frame)
        except BadInput:
            self.dropped("malformed")
        else:
            self.node.receiver.receive(address, message, time.monotonic())

    def lost(self, address: Address, detail: str) -> None:
        self.node.receiver.lost(address, detail, time.monotonic())

    def dropped(self, why: str) -> None:
        self.tally.add(Metric.DROPPED, label=why)
        self._warnings.warn(Reason.UNTRUSTED, time.monotonic(), "Dropped traffic on the side channel", why)

    # The outlet.

    def to_target(self, route: bytes, message: wire.FromSource) -> None:
        if not self.channel.to_target(route, wire.encode(message)):
            self.tally.add(Metric.UNSENT)

    def to_source(self, address: Address, message: wire.FromTarget) -> None:
        if not self.channel.to_source(address, wire.encode(message)):
            self.tally.add(Metric.UNSENT)

    def hang_up(self, address: Address) -> None:
        self.channel.hang_up(address)

    def order(self, rank: int, order: orders.Order) -> None:
        self.reactor.send(self._workers[rank], wire.encode(order))

    def emit(self, event: commands.Event) -> None:
        self._publish()  # So that a request's metrics are there by the time of its answer.
        self.events.append(event)
        self._on_news()
