"""The target's deadlines: what it repeats, when it gives up, and which engine is then to blame."""

from nixl_connector.fallbacks import Reason, Warnings
from nixl_connector.handoff.commands import AskOutcome
from nixl_connector.handoff.control.asks import Ask, AskPhase
from nixl_connector.handoff.control.awaited import ONLY_TICKET_S
from nixl_connector.handoff.control.context import RETRY_S, SILENCE_S, Context
from nixl_connector.handoff.control.remote_sources import RemoteSource, SourcePhase
from nixl_connector.handoff.control.target import ANSWER_S, Target
from nixl_connector.handoff.orders import Awaited

# For a peer that has offered a prefix and then stops. Workers report a load's progress each second.
PREFIX_STALL_S = 2.0


def _seems_gone(source: RemoteSource, ask: Ask, now: float) -> bool:
    """A source answers a first greeting or an ask at once, however busy its engine. Only pairing is slow."""
    is_pairing = source.has_answered and source.welcome is None
    return not is_pairing and now >= max(ask.asked_at, source.heard_at) + ONLY_TICKET_S


class Watchdog:
    def __init__(self, context: Context, target: Target) -> None:
        self._context, self._pulse = context, context.pulse
        self._target = target
        self._sources, self._asks, self._timers = target.sources, target.asks, target.timers
        self._warnings = Warnings()

    def tick(self, now: float) -> None:
        if self._has_stalled(self._context.settings.kv_lease_duration, now):
            self._pulse.note_stall(now)
        for source in self._sources:
            self._let_go_if_stalled(source, now)
            self._time_out_if_silent(source, now)
        for ask_id in self._timers.due(now, RETRY_S):
            self._check(self._asks[ask_id], now)
        for source in self._sources:
            self._call(source, now)
            self._review(source, now)

    def _has_stalled(self, lease_s: float, now: float) -> bool:
        return self._pulse.is_long_paused(now) or self._pulse.step_s(now) >= lease_s

    def _is_held_up_here(self, now: float) -> bool:
        """Whether our own step is so long that it may be why a peer has got nowhere."""
        return self._pulse.step_s(now) >= self._context.settings.kv_load_timeout / 2

    def _let_go_if_stalled(self, source: RemoteSource, now: float) -> None:
        """Leave the source free to evict the holds of requests that our engine is not going to run soon."""
        lease_s = self._sources.lease_s(source)
        if not self._has_stalled(lease_s, now):
            return
        self._pulse.note_stall(now)
        # A load that has its blocks ends by itself while the engine is paused.
        asks = [ask for ask in self._asks.open_with(source) if ask.load is None or not self._pulse.is_paused]
        for ask in asks:
            self._target.end(ask, now, AskOutcome.ASK_AGAIN, Reason.STALLED)
        if asks:
            state = "is paused" if self._pulse.is_paused else f"has not stepped for {lease_s:g} s"
            what = f"This engine {state}, so {source.address} may evict the KV of {len(asks)} requests"
            self._warnings.warn(Reason.STALLED, now, what)

    def _time_out_if_silent(self, source: RemoteSource, now: float) -> None:
        """A source that answers no call is given up once, for all its asks and those to come."""
        if source.phase is SourcePhase.PAIRING and self._is_held_up_here(now):
            source.excuse_silence(now)  # Its workers cannot finish pairing without ours.
        is_called = source.phase in (SourcePhase.PAIRING, SourcePhase.OPEN)
        if is_called and now >= source.heard_at + self._context.settings.kv_load_timeout:
            source.stall(now)
            for ask in self._asks.open_with(source):
                self._target.miss(ask, now, source.timeout_reason, "it is silent")
            for ask in self._asks.ended_with(source) if source.welcome is None else ():
                self._target.drop(ask)  # It was cancelled, and waited only to be closed.
        elif source.phase is SourcePhase.RETIRED:  # Only an exception in retiring it can have left any.
            for ask in self._asks.open_with(source):
                self._target.miss(ask, now, Reason.PEER_LOST)

    def _check(self, ask: Ask, now: float) -> None:
        """Time the ask out, or send again what has not been answered."""
        source, timeout_s = ask.source, self._context.settings.kv_load_timeout
        if ask.phase is AskPhase.ENDED:
            if source.welcome is not None:
                self._target.close(ask, now)
                self._target.reclaim_if_dead(ask, now)
            return
        if ask.only_waits:
            self._timers.cancel(ask.id)
            return
        if ask.is_for_prefix:
            self._check_prefix(ask, now)
            return
        if now >= ask.silent_since + timeout_s:
            self._time_out(ask, now)
        elif ask.phase is AskPhase.LEASED:
            self._timers.start(ask.id, ask.silent_since + timeout_s)
        elif ask.command.ticket.is_only and _seems_gone(source, ask, now):
            self._target.miss(ask, now, Reason.UNREACHABLE, "the router's address for it may be out of date")
        elif ask.load is not None and now >= max(ask.load.started_at, source.heard_at) + ANSWER_S:
            self._target.end(ask, now, AskOutcome.ASK_AGAIN, Reason.TIMEOUT)
        elif source.welcome is not None and now >= ask.sent_at + RETRY_S:
            self._target.announce(ask, now)

    def _check_prefix(self, ask: Ask, now: float) -> None:
        """Its request can do without it, so the wait is short, and does not stall the source's hand-offs."""
        load, stall_s = ask.load, max(PREFIX_STALL_S, self._context.settings.prefix_lookup_timeout)
        if ask.status is None:
            due_at = ask.asked_at + stall_s
        elif load is not None and load.first_grant_at is not None:
            due_at = min(load.progress_at, load.first_grant_at + ask.command.worth_s) + stall_s
        else:  # It waits for our own step.
            return
        if now < due_at:
            self._timers.start(ask.id, min(due_at, now + RETRY_S))
        else:
            self._target.prefix_peers.note_lapse(ask.source.address, now)
            self._target.miss(ask, now, Reason.TIMEOUT)

    def _time_out(self, ask: Ask, now: float) -> None:
        load, since = ask.load, now - self._context.settings.kv_load_timeout / 2
        awaited = {ask.source.awaited_by(rank, since=since) for rank in ask.loading_ranks}
        is_worker_stuck = load is not None and load.progress_at <= since and Awaited.DEVICE in awaited
        if self._is_held_up_here(now) or is_worker_stuck:
            self._pulse.note_stall(now)
            self._target.end(ask, now, AskOutcome.ASK_AGAIN, Reason.STALLED)
            return
        if load is not None and load.is_moving and awaited != {Awaited.ROOM}:
            ask.source.stall(now)
        self._target.miss(ask, now, ask.source.timeout_reason)

    def _call(self, source: RemoteSource, now: float) -> None:
        """Greet the source again, or renew the leases."""
        if now >= source.call_at and source.phase is SourcePhase.PAIRING:
            self._sources.greet(source, now, has_asks=self._asks.count_open(source) > 0)
        elif now >= source.call_at and source.phase is SourcePhase.OPEN:
            asks = self._asks.take_sample(source) if source.takes_samples else self._asks.open_with(source)
            self._target.renew(source, asks, now)

    def _review(self, source: RemoteSource, now: float) -> None:
        """Forget a source that is of no more use."""
        is_stalled = self._target.is_still_stalled(source)
        if self._asks.count_open(source) or self._asks.is_unsettled(source):
            return
        is_unused = 0 < self._context.settings.engine_ttl <= now - source.used_at
        is_over = source.phase is SourcePhase.RETIRED or is_unused
        if is_over or now >= source.heard_at + SILENCE_S:
            for ask in self._asks.ended_with(source):
                self._target.drop(ask)
            if is_stalled and not is_over:
                self._sources.call_afresh(source, now)
            else:
                self._sources.forget(source)
