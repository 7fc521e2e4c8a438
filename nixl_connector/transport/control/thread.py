"""The thread in the scheduler's process that runs the protocol.

It answers peers and directs the workers on its own, so that no hand-off waits for an engine step.
"""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import msgspec

from nixl_connector.config import Settings
from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason, Warnings
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.controller import TICK_S, Controller
from nixl_connector.log import log
from nixl_connector.metrics import Metric, Samples, Stats
from nixl_connector.transport import endpoints
from nixl_connector.transport.control.address import SideChannelConfig
from nixl_connector.transport.control.resolver import PeerResolver
from nixl_connector.transport.control.side_channel import SideChannel
from nixl_connector.transport.reactor import Reactor
from nixl_connector.trust import Address, Trust

STOP_S = 5.0
ANSWER_S = 60.0  # For `writes`. The thread answers at once unless the whole process is frozen.
MAX_GAP_S = 1.0  # The thread reads its clock ten times a second, so in a longer gap it has not run.
_STRAYS = (
    "The caller has another NIXL_CONNECTOR_SECRET, runs vLLM's built-in connector, or is no engine, like a "
    "port scan or a health check."
)
_decode_report = msgspec.msgpack.Decoder(orders.Report).decode


class ControlThread:
    """The scheduler's handle on the thread. The thread calls `on_news` when it has events or samples."""

    def __init__(
        self,
        workers: Sequence[endpoints.WorkerEndpoint],
        *,
        fingerprint: Mapping[str, str],
        settings: Settings,
        trust: Trust,
        where: SideChannelConfig,
        resolved_fingerprint: dict[str, str] | None = None,
        model_path: str = "",
        lookahead_tokens: int = 0,
        on_news: Callable[[], None] = lambda: None,
        stamp_of: Callable[[int], object] | None = None,
    ) -> None:
        ranks = tuple(endpoint.info for endpoint in workers)
        self.info = wire.EngineInfo(
            secrets.token_hex(12),
            dict(fingerprint),
            ranks,
            settings.verify,
            resolved_fingerprint,
            wire.clip(model_path),
        )
        self._loop = _Loop(workers, self.info, settings, trust, where, lookahead_tokens, on_news, stamp_of)
        self.address = self._loop.channel.address
        self._events = self._loop.events  # The loop appends, and the scheduler's thread takes.
        self.controller = self._loop.controller  # For tests to look at. It belongs to the control thread.
        self._thread = threading.Thread(target=self._loop.run, name="nixl-control", daemon=True)
        self._thread.start()
        self._resolver = PeerResolver(
            settings.prefix_peers if settings.share_prefixes else (),
            self.address,
            lambda addresses: self.post(commands.SetPrefixPeers(addresses)),
        )

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    @property
    def has_samples(self) -> bool:
        return bool(self._loop.published.samples)

    def post(self, command: commands.Command) -> None:
        self._loop.post(command)

    def take_event(self) -> commands.Event | None:
        return self._events.popleft() if self._events else None

    def writes(self) -> commands.Writes:
        """Ask for the writes under way, as they stand after every command posted so far."""
        answer: Future[commands.Writes] = Future()
        self._loop.post(answer)
        return answer.result(ANSWER_S)

    def take_samples(self) -> Samples:
        with self._loop.publishing:
            return self._loop.published.take()

    def stop(self) -> None:
        self._resolver.stop()
        self._loop.stop()
        self._thread.join(STOP_S)


class _Loop:
    """The thread itself. It feeds the controller from sockets and commands, and is its `ControlIO`."""

    def __init__(
        self,
        workers: Sequence[endpoints.WorkerEndpoint],
        info: wire.EngineInfo,
        settings: Settings,
        trust: Trust,
        where: SideChannelConfig,
        lookahead_tokens: int,
        on_news: Callable[[], None],
        stamp_of: Callable[[int], object] | None,
    ) -> None:
        self._running = True
        self._read_at, self._frozen_s = time.monotonic(), 0.0
        self._inbox: deque[commands.Command | Future[commands.Writes]] = deque()
        self.events: deque[commands.Event] = deque()
        self.stats, self.published, self.publishing = Stats(), Stats(), threading.Lock()
        self.reactor = Reactor()
        self.channel = SideChannel(self.reactor, where, trust, self)
        self._on_news = on_news
        self._warnings = Warnings()
        self._workers = [endpoints.connect(endpoint) for endpoint in workers]
        for rank, socket in enumerate(self._workers):
            self.reactor.watch(socket, partial(self._from_worker, rank))
        self.controller = Controller(
            Context(info, settings, self, lookahead_tokens, self.stats, stamp_of=stamp_of)
        )

    def post(self, item: commands.Command | Future[commands.Writes]) -> None:
        """From any thread, like `stop`."""
        self._inbox.append(item)
        if not isinstance(item, commands.UNHURRIED):
            self.reactor.wake()

    def stop(self) -> None:
        self._running = False
        self.reactor.wake()

    def run(self) -> None:
        tick_at, look_ups = 0.0, self.controller.as_target.look_ups
        while self._running:
            try:
                self._take_commands()
                if (now := self._now()) >= look_ups.due_at:
                    # This thread may have been held up for as long as that deadline, with the answer unread.
                    self.reactor.run_once(0)
                    look_ups.expire(now)
                if now >= tick_at:
                    tick_at = now + TICK_S
                    self.channel.tick(time.monotonic())
                    self.controller.tick(now)
                    self._publish()
                self.reactor.run_once(max(0, min(tick_at, look_ups.due_at) - now))
            except Exception:
                _log_bug()
        self.channel.close()

    def _now(self) -> float:
        """The time for deadlines. It stands still while this thread cannot run, and so cannot hear a peer."""
        read_at = time.monotonic()
        frozen_s, self._read_at = read_at - self._read_at - MAX_GAP_S, read_at
        if frozen_s > 0:
            self._frozen_s += frozen_s
            self.controller.was_frozen(frozen_s, read_at - self._frozen_s)
        return read_at - self._frozen_s

    def _take_commands(self) -> None:
        while self._inbox:
            item = self._inbox.popleft()
            try:
                if isinstance(item, Future):
                    item.set_result(self.controller.writes())
                else:
                    self.controller.command(item, self._now())
            except Exception:  # Here, or it would also lose the report or message that the caller has read.
                _log_bug()

    def _publish(self) -> None:
        if self.stats.samples:
            with self.publishing:
                self.published.merge(self.stats.take())
            self._on_news()

    # Inputs. Commands go first: a peer or a worker may already be acting on the step that gave them.

    def _from_worker(self, rank: int, frames: list[bytes]) -> None:
        self._take_commands()
        self.controller.report(rank, _decode_report(frames[0]), self._now())

    def from_target(self, route: bytes, frame: bytes) -> None:
        try:
            message = wire.decode_from_target(frame)
        except BadInput:
            self.dropped("malformed")
        else:
            self._take_commands()
            self.controller.as_source.receive(route, message, self._now())

    def from_source(self, address: Address, frame: bytes) -> None:
        try:
            message = wire.decode_from_source(frame)
        except BadInput:
            self.dropped("malformed")
        else:
            self.controller.as_target.receive(address, message, self._now())

    def lost(self, address: Address, detail: str) -> None:
        self.controller.as_target.lost(address, detail, self._now())

    def dropped(self, why: str) -> None:
        self.stats.add(Metric.DROPPED, label=why)
        self._warnings.warn_of(why, time.monotonic(), f"Dropped traffic on the side channel ({why})", _STRAYS)

    # Outputs.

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


def _log_bug() -> None:
    """A bug in handling one input must not stop all other hand-offs."""
    log.exception("The control thread failed to handle an input. %s", Reason.INTERNAL.advice)
