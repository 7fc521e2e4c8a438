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

from nixl_connector.config import Settings, SideChannelConfig
from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason, Warnings
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.controller import TICK_S, Controller
from nixl_connector.log import log
from nixl_connector.metrics import Metric, Samples, Stats
from nixl_connector.transport import endpoints
from nixl_connector.transport.control.side_channel import SideChannel
from nixl_connector.transport.reactor import Reactor
from nixl_connector.trust import Address, Trust

STOP_S = 5.0
_decode_report = msgspec.msgpack.Decoder(orders.Report).decode


class ControlThread:
    """The scheduler's end. `on_news` is called, on the control thread, when there are events or samples."""

    def __init__(
        self,
        workers: Sequence[endpoints.WorkerEndpoint],
        *,
        fingerprint: Mapping[str, str],
        settings: Settings,
        trust: Trust,
        where: SideChannelConfig,
        resolved_fingerprint: dict[str, str] | None = None,
        lookahead_tokens: int = 0,
        on_news: Callable[[], None] = lambda: None,
    ) -> None:
        ranks = tuple(endpoint.info for endpoint in workers)
        self.info = wire.EngineInfo(
            secrets.token_hex(12), dict(fingerprint), ranks, settings.verify, resolved_fingerprint
        )
        self._loop = _Loop(workers, trust, where, on_news)
        self.address = self._loop.channel.address
        self.events = self._loop.events  # The scheduler takes them from the left.
        context = Context(self.info, settings, self._loop, lookahead_tokens, self._loop.stats)
        self.controller = self._loop.controller = Controller(
            context
        )  # For inspection only: it belongs to the control thread.
        self._thread = threading.Thread(target=self._loop.run, name="nixl-control", daemon=True)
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

    controller: Controller

    def __init__(
        self,
        workers: Sequence[endpoints.WorkerEndpoint],
        trust: Trust,
        where: SideChannelConfig,
        on_news: Callable[[], None],
    ) -> None:
        self.running = True
        self.inbox: deque[commands.Command] = deque()
        self.events: deque[commands.Event] = deque()
        self.stats, self.published, self.publishing = Stats(), Stats(), threading.Lock()
        self.reactor = Reactor()
        self.channel = SideChannel(self.reactor, where, trust, self)
        self._on_news = on_news
        self._warnings = Warnings()
        self._workers = [endpoints.connect(endpoint) for endpoint in workers]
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
                    self.controller.tick(now)
                    self._publish()
                self.reactor.run_once(tick_at - now)
            except Exception:
                # A bug must not end the thread. Whatever it leaves half done has a deadline.
                log.exception("The control thread failed to handle an input. %s", Reason.INTERNAL.advice)
        self.channel.close()

    def _take_commands(self) -> None:
        while self.inbox:
            self.controller.command(self.inbox.popleft(), time.monotonic())

    def _publish(self) -> None:
        if self.stats.samples:
            with self.publishing:
                self.published.merge(self.stats.take())
            self._on_news()

    # Inputs. Commands go first: a peer or a worker may already be acting on the step that gave them.

    def _from_worker(self, rank: int, frames: list[bytes]) -> None:
        self._take_commands()
        self.controller.report(rank, _decode_report(frames[0]), time.monotonic())

    def from_target(self, route: bytes, frame: bytes) -> None:
        try:
            message = wire.decode_from_target(frame)
        except BadInput:
            self.dropped("malformed")
        else:
            self._take_commands()
            self.controller.as_source.receive(route, message, time.monotonic())

    def from_source(self, address: Address, frame: bytes) -> None:
        try:
            message = wire.decode_from_source(frame)
        except BadInput:
            self.dropped("malformed")
        else:
            self.controller.as_target.receive(address, message, time.monotonic())

    def lost(self, address: Address, detail: str) -> None:
        self.controller.as_target.lost(address, detail, time.monotonic())

    def dropped(self, why: str) -> None:
        self.stats.add(Metric.DROPPED, label=why)
        self._warnings.warn(Reason.UNTRUSTED, time.monotonic(), "Dropped traffic on the side channel", why)

    # The outlet.

    def to_target(self, route: bytes, message: wire.FromSource) -> None:
        if not self.channel.to_target(route, wire.encode(message)):
            self.stats.add(Metric.UNSENT)

    def to_source(self, address: Address, message: wire.FromTarget) -> None:
        if not self.channel.to_source(address, wire.encode(message)):
            self.stats.add(Metric.UNSENT)

    def hang_up(self, address: Address) -> None:
        self.channel.hang_up(address)

    def order(self, rank: int, order: orders.Order) -> None:
        self.reactor.send(self._workers[rank], wire.encode(order))

    def emit(self, event: commands.Event) -> None:
        self._publish()  # So that a request's metrics are there by the time of its answer.
        self.events.append(event)
        self._on_news()
