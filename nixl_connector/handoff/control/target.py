"""The target's side of a hand-off: it asks, grants, and accepts a load once each grant is vouched for.

What it does when nothing happens is in `watchdog.py`.
"""

import itertools

from msgspec.structs import replace

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.commands import AskOutcome
from nixl_connector.handoff.control import version_1
from nixl_connector.handoff.control.asks import Ask, AskPhase, Asks
from nixl_connector.handoff.control.context import RETRY_S, Context
from nixl_connector.handoff.control.grants import MAX_SPOILED_GRANTS, Load
from nixl_connector.handoff.control.load_metrics import LoadMetrics
from nixl_connector.handoff.control.look_ups import LookUps
from nixl_connector.handoff.control.prefix_index import PrefixIndex
from nixl_connector.handoff.control.prefix_peers import PrefixPeers
from nixl_connector.handoff.control.remote_sources import RemoteSource, RemoteSources, SourcePhase
from nixl_connector.handoff.control.timers import Timers
from nixl_connector.handoff.names import Name, alias_of, name_of, text_digest
from nixl_connector.layout.geometry import Incompatible
from nixl_connector.trust import Address

# vLLM allocates a request's blocks before the source has answered. If it stays silent this long, the blocks
# go back to vLLM while the request goes on asking.
ANSWER_S = 1.0
_FIRST_PLACEHOLDER = 2**62  # Far from the numbers that the scheduler gives its asks.
# What a source says of a hold that it has let go, or of a target that it has.
_GIVEN_UP = (Reason.EVICTED, Reason.EXPIRED, Reason.UNKNOWN, Reason.NOT_ARRIVED, Reason.PEER_LOST)


class Target:
    def __init__(self, context: Context, index: PrefixIndex) -> None:
        self._context, self._pulse = context, context.pulse
        self.sources = RemoteSources(context)
        self.asks = Asks()
        self.prefix_peers = PrefixPeers(context, self.sources, self.asks)
        self.look_ups = LookUps(context, self.sources, self.prefix_peers, index)
        self.relay = version_1.Relay(context, self.asks)
        self._metrics = LoadMetrics(context)
        self.timers: Timers[int] = Timers()  # When the watchdog is to look at each ask next.
        self._placeholders: dict[str, Ask] = {}  # By request.
        self._placeholder_ids = itertools.count(_FIRST_PLACEHOLDER)

    # The scheduler's commands.

    def open_ask(self, command: commands.OpenAsk, now: float) -> None:
        if not self._open(command, now, is_placeholder=False):
            self._context.io.emit(commands.AskEnded(command.ask, AskOutcome.MISSED, Reason.OVERLOADED))

    def open_placeholder(self, arrived: commands.Arrived, now: float) -> None:
        """Ask for a request that is behind a long step, so that its hold is not taken for abandoned."""
        if arrived.ticket is not None and arrived.request_id not in self._placeholders:
            ask_id, request_id = next(self._placeholder_ids), arrived.request_id
            command = commands.OpenAsk(
                ask_id, request_id, arrived.ticket, arrived.prompt, arrived.tokens, None
            )
            self._open(command, now, is_placeholder=True)

    def drop_placeholder(self, request_id: str, now: float) -> None:
        if (ask := self._placeholders.get(request_id)) is not None:
            self.end(ask, now, AskOutcome.ASK_AGAIN)

    def _open(self, command: commands.OpenAsk, now: float, *, is_placeholder: bool) -> bool:
        """Returns False if there are too many peers or asks."""
        source = self.sources.reach(command.ticket.address, now, to_ask=command.links is None)
        if source is None or self.asks.count_open(source) + self.asks.count_ended(source) >= wire.MAX_ASKS:
            return False
        announce = _announcement(source.session, command, is_placeholder=is_placeholder)
        ask = Ask(command, source, announce, now, now, now, is_placeholder=is_placeholder)
        self.asks.enter(ask)
        self.timers.start(ask.id, now + RETRY_S)
        if is_placeholder:
            self._placeholders[ask.request_id] = ask
        # A scheduler that steps while a worker is stuck asks again at once, which would keep the hold.
        is_stuck = self._pulse.step_s(now) >= self.sources.lease_s(source)
        if source.phase is SourcePhase.REFUSED:
            self.miss(ask, now, *source.refusal)
        elif self.is_still_stalled(source):
            self.miss(ask, now, Reason.PEER_STALLED)
        elif ask.is_for_prefix and self.prefix_peers.has_lapsed(source.address):
            self.miss(ask, now, Reason.TIMEOUT)
        elif source.phase is SourcePhase.OPEN and (is_placeholder or not is_stuck):
            self.announce(ask, now)
        return True

    def is_still_stalled(self, source: RemoteSource) -> bool:
        """A stalled source is trusted again once it has spoken, and has settled its claims."""
        if source.stalled_at is not None and not self.asks.is_unsettled(source):
            source.recover_if_heard()
        return source.stalled_at is not None

    def load_blocks(self, command: commands.LoadBlocks, now: float) -> None:
        if (ask := self._unended(command.ask)) is not None:
            self.asks.start_load(ask, command, now)
            self.timers.start(ask.id, now + ANSWER_S)
            self._advance(ask, now)

    def load_fence_passed(self, command: commands.LoadBlocks, now: float) -> None:
        """No worker uses the blocks for an earlier request any more, so they may be written."""
        if (ask := self._unended(command.ask)) is not None and ask.load is not None:
            ask.load.pass_fence(now)
            self._advance(ask, now)

    def cancel_ask(self, command: commands.CancelAsk, now: float) -> None:
        if (ask := self._unended(command.ask)) is not None:
            self.end(ask, now, AskOutcome.CANCELLED)

    def decline_ticket(self, command: commands.DeclineTicket, now: float) -> None:
        if (source := self.sources.reach(command.ticket.address, now, to_ask=False)) is not None:
            self.sources.tell(source, wire.Decline(source.session, command.ticket.hold))

    def abandon(self, ask_id: int, now: float) -> None:
        """A command for this ask has raised."""
        if (ask := self.asks.get(ask_id)) is not None:
            self.miss(ask, now, Reason.INTERNAL)
        else:
            self._context.io.emit(commands.AskEnded(ask_id, AskOutcome.MISSED, Reason.INTERNAL))

    # A source's messages.

    def receive(self, address: Address, message: wire.FromSource, now: float) -> None:
        source = self.sources.get(message.session)
        if source is None or source.address != address:
            return
        source.hear(now)
        match message:
            case wire.Welcome() if source.phase is SourcePhase.PAIRING:
                self._welcome(source, message, now)
            case wire.Refusal() if source.phase is SourcePhase.PAIRING:
                self.prefix_peers.note_refusal(address, message, now)
                self._refused(source, message.reason, message.detail, now)
            case wire.UnknownSession() if source.welcome is not None:
                self._unknown_session(source, message, now)
            case wire.Found():
                self.look_ups.found(source, message, now)
            case wire.Alive() if message.step_s >= self._context.settings.kv_load_timeout:
                self._ask_after_unfinished(source, now)
            case wire.Status() | wire.Miss() | wire.Written() | wire.Closed() if source.welcome is not None:
                if (ask := self.asks.get(message.ask)) is not None and ask.source is source:
                    self._answer(ask, message, now)
                elif isinstance(message, wire.Status):  # A late copy of an announcement opened a lease.
                    self.sources.tell(source, wire.Close(source.session, message.ask, keep=True))

    def lost(self, address: Address, detail: str, now: float) -> None:
        """The connection has closed, or cannot be made."""
        for source in self.sources.at(address):
            source.retire(hung_up=True)
            self.prefix_peers.note_lapse(address, now)
            for ask in self.asks.open_with(source):
                # Another call shows whether the source has died with the leg, or only the connection has.
                if ask.command.ticket.needs_prefill and ask.awaits_prefill:
                    self.end(ask, now, AskOutcome.ASK_AGAIN, Reason.PEER_LOST)
            self._miss_all(source, now, Reason.PEER_LOST if source.welcome else Reason.UNREACHABLE, detail)

    def _welcome(self, source: RemoteSource, welcome: wire.Welcome, now: float) -> None:
        try:
            self.sources.open(source, welcome, now)
        except Incompatible as difference:
            self._refused(source, Reason.INCOMPATIBLE, str(difference), now)
            return
        self.look_ups.welcomed(source)
        cancelled = self.asks.ended_with(source)
        for ask in (*self.asks.open_with(source), *cancelled):
            self.announce(ask, now)
        for ask in cancelled:  # Closing it frees the source's hold.
            self.close(ask, now)

    def _ask_after_unfinished(self, source: RemoteSource, now: float) -> None:
        """The source is stuck in a step. Each ask's own status will tell whether that has cost it its KV."""
        asks = self.asks.open_with(source)
        if unfinished := [ask for ask in asks if ask.status is not None and not ask.status.is_complete]:
            self.renew(source, unfinished, now)

    def _refused(self, source: RemoteSource, reason: Reason, detail: str, now: float) -> None:
        source.refuse(reason, detail)
        self._miss_all(source, now, reason, detail)

    def _unknown_session(self, source: RemoteSource, unknown: wire.UnknownSession, now: float) -> None:
        """The source has forgotten us, or another engine has taken its address."""
        same_engine = source.welcome is not None and unknown.engine == source.welcome.info.engine
        source.retire(hung_up=not same_engine)
        self.look_ups.give_up(source)
        for ask in self.asks.open_with(source):
            # A new session with that address may find the KV of an ask that had no answer.
            outcome = AskOutcome.ASK_AGAIN if ask.phase is AskPhase.ASKING else AskOutcome.MISSED
            self.end(
                ask, now, outcome, self._cause(ask, Reason.PEER_LOST) if same_engine else Reason.PEER_LOST
            )
        for ask in self.asks.ended_with(source):
            if same_engine and ask.status is not None and ask.status.lease < unknown.lease:
                self._void_claims(ask)

    def _answer(
        self, ask: Ask, answer: wire.Status | wire.Miss | wire.Written | wire.Closed, now: float
    ) -> None:
        ask.hear(now)
        if isinstance(answer, wire.Written):
            self._written(ask, answer, now)
        elif ask.phase is AskPhase.ENDED:
            if (
                isinstance(answer, wire.Closed)
                and ask.status is not None
                and answer.lease in (None, ask.status.lease)
            ):
                self._void_claims(ask)
        elif isinstance(answer, wire.Status):
            self._status(ask, answer, now)
        elif isinstance(answer, wire.Miss):
            # With an early ticket, the aborted request may be an earlier copy that the client has resent.
            may_be_anothers = not (ask.announce.hold or ask.announce.shared_id) and ask.admitted is None
            if answer.reason is Reason.PREEMPTED or (answer.reason is Reason.ABORTED and may_be_anothers):
                self.end(ask, now, AskOutcome.ASK_AGAIN, answer.reason)
            else:
                reason = self._cause(ask, answer.reason)
                self.end(ask, now, AskOutcome.MISSED, reason, answer.detail, lacks_media=answer.lacks_media)
            if answer.reason is Reason.TRANSPORT:
                self._break_off(ask.source, answer.detail, now)

    def _break_off(self, source: RemoteSource, detail: str, now: float) -> None:
        source.retire()
        self._miss_all(source, now, Reason.TRANSPORT, detail)

    def _cause(self, ask: Ask, given: Reason) -> Reason:
        """The reason that the source gave for a miss, unless our own stall is what lies behind it."""
        return Reason.STALLED if self._was_stalled(ask) and given in _GIVEN_UP else given

    def _was_stalled(self, ask: Ask) -> bool:
        """Whether our own stall may have held up this ask, or an earlier one of its request."""
        return ask.command.was_stalled or self._pulse.has_delayed(ask.asked_at)

    def _status(self, ask: Ask, status: wire.Status, now: float) -> None:
        known = ask.admitted
        if ask.status is not None and status.lease != ask.status.lease:
            self.end(ask, now, AskOutcome.ASK_AGAIN, Reason.UNKNOWN)
            return
        if not status.is_complete and (status.step_s or 0) >= self._context.settings.kv_load_timeout:
            self.miss(ask, now, Reason.TIMEOUT, f"its step has lasted {status.step_s:.0f} s")
            return
        if known is not None and status.progress <= known.progress:
            return  # Nothing new, or overtaken.
        ask.take_status(status, now)
        if ask.load is None:  # Or it can wait for the load's end, and need not wake the engine for a step.
            self._pass_on_status(ask)
        self._advance(ask, now)

    def _pass_on_status(self, ask: Ask) -> None:
        if (status := ask.take_news()) is not None:
            self._context.io.emit(
                commands.KVAvailable(ask.id, status.tokens, status.weights, status.hit_tokens)
            )

    def _written(self, ask: Ask, written: wire.Written, now: float) -> None:
        if (load := ask.load) is None:
            return
        if ask.source.is_relayed:
            self.relay.written(ask, load, written, now)
        elif ask.phase is not AskPhase.ENDED and (grant := load.grants.get(written.number)) is not None:
            grant.vouch(written.receipt)
            self._close_if_over(ask, load, written.number, now)

    # The workers' reports.

    def share_loaded(self, rank: int, report: orders.ShareLoaded, now: float) -> None:
        ask = self.asks[report.ask]
        assert ask.load is not None
        ask.load.grants[report.grant].end_share(rank, report)
        if ask.phase is AskPhase.ENDED:
            self._shrink_quarantine(ask, ask.load)
        else:
            self._close_if_over(ask, ask.load, report.grant, now)

    def load_failed(self, report: orders.LoadFailed, now: float) -> None:
        ask = self.asks[report.ask]
        if report.reason is Reason.TRANSPORT:
            self._break_off(ask.source, report.detail, now)
        self.miss(ask, now, report.reason, report.detail)

    def load_stopped(self, rank: int, report: orders.LoadStopped) -> None:
        ask = self.asks[report.ask]
        assert ask.load is not None
        ask.load.expose(rank, report.blocks)
        self._shrink_quarantine(ask, ask.load)

    def loads_under_way(self, rank: int, report: orders.LoadsUnderWay, now: float) -> None:
        for load in filter(None, (self.asks[ask_id].load for ask_id in report.progressed)):
            load.note_progress(now)
        if (source := self.sources.get(report.session)) is not None:
            source.note_awaited(rank, report.awaited, now)

    def source_gone(self, rank: int, report: orders.SourceGone, now: float) -> None:
        if (source := self.sources.get(report.session)) is not None:
            source.note_gone(rank, now)

    # Moving a load on, and ending it.

    def announce(self, ask: Ask, now: float) -> None:
        if ask.is_for_prefix and not ask.source.shares_prefixes:
            self.miss(ask, now, Reason.NOT_HELD)
            return
        ask.note_sent(now)
        self.sources.tell(ask.source, ask.announce)

    def renew(self, source: RemoteSource, asks: list[Ask], now: float) -> None:
        leased = tuple(ask.id for ask in asks if ask.phase is AskPhase.LEASED)
        self.sources.renew(source, leased, now, of=self.asks.count_open(source))

    def _advance(self, ask: Ask, now: float) -> None:
        """Grant whatever the source has ready, and end the ask if everything has landed."""
        load, status = ask.load, ask.admitted
        if load is None or ask.status is None:
            return
        # A ticket or an offer may have promised more than there is. A cached prefix is whole only at its end.
        if (
            status is None
            or status.tokens < load.command.end
            or (ask.is_for_prefix and status.tokens > load.command.end)
        ):
            self.end(ask, now, AskOutcome.ASK_AGAIN, Reason.MISMATCH)
            return
        if status.is_rewritten and load.ahead_tokens:
            self.end(ask, now, AskOutcome.ASK_AGAIN, Reason.PREEMPTED)
            return
        lanes = ask.source.lanes
        while ready := load.next_ready(status, lanes):
            try:
                shares = load.cut(lanes, self._context.info.ranks[0].geometry.groups, ready)
            except ValueError as error:
                self.miss(ask, now, Reason.INTERNAL, str(error))
                return
            if shares:
                self._grant(ask, load, shares, ready.layers, now)
        if load.is_complete:
            self._metrics.record(ask, load, now)
            self.end(ask, now, AskOutcome.LOADED)

    def _grant(
        self,
        ask: Ask,
        load: Load,
        shares: dict[int, tuple[orders.Span, ...]],
        layers: frozenset[str] | None,
        now: float,
    ) -> None:
        assert ask.status is not None
        source, lease, number = ask.source, ask.status.lease, load.open_grant(shares, layers, now)
        if source.is_relayed:
            load.grants[number].vouch(version_1.VOUCHED)
        else:
            spans = (
                (s.lane, s.part.first_token, s.part.end_token) for share in shares.values() for s in share
            )
            self.sources.tell(source, wire.Grant(source.session, ask.id, lease, number, tuple(spans), layers))
        for rank, share in shares.items():
            self._context.io.order(
                rank, orders.LoadShare(source.session, ask.id, lease, number, share, layers)
            )

    def _close_if_over(self, ask: Ask, load: Load, number: int, now: float) -> None:
        load.note_progress(now)
        if not load.grants[number].is_over:
            return
        grant = load.close_grant(number)
        if load.spoiled_grants > MAX_SPOILED_GRANTS:
            self.miss(ask, now, Reason.TIMEOUT, "its writes kept stalling")
        elif grant.is_spoiled:
            self._grant(ask, load, grant.shares, grant.layers, now)
        elif grant.intact:
            self._advance(ask, now)
        else:
            self.miss(ask, now, Reason.CHECKSUM)

    def _miss_all(self, source: RemoteSource, now: float, reason: Reason, detail: str = "") -> None:
        self.look_ups.give_up(source)
        for ask in self.asks.open_with(source):
            self.miss(ask, now, reason, detail)

    def miss(self, ask: Ask, now: float, reason: Reason, detail: str = "") -> None:
        if ask.phase is not AskPhase.ENDED:
            self.end(ask, now, AskOutcome.MISSED, reason, detail)

    def end(
        self,
        ask: Ask,
        now: float,
        outcome: AskOutcome,
        reason: Reason | None = None,
        detail: str = "",
        *,
        lacks_media: bool = False,
    ) -> None:
        if ask.is_for_prefix and outcome is AskOutcome.ASK_AGAIN and reason is not Reason.MISMATCH:
            outcome = AskOutcome.MISSED  # Computing it is quicker than waiting for things to mend.
        keep_hold = outcome is AskOutcome.ASK_AGAIN or ask.is_placeholder
        self.asks.end(ask, keep_hold=keep_hold, evictable=reason is Reason.STALLED)
        quarantined: tuple[int, ...] = ()
        if ask.load is not None and (ranks := ask.loading_ranks):
            ask.load.review_quarantine()
            quarantined = ask.load.quarantined
            for rank in sorted(ranks):
                self._context.io.order(rank, orders.StopLoad(ask.source.session, ask.id))
        if ask.is_placeholder:
            self._placeholders.pop(ask.request_id, None)
        else:
            self._pass_on_status(ask)
            again = ask.request_id if outcome is AskOutcome.ASK_AGAIN else None
            was_stalled, report = self._was_stalled(ask), self._metrics.report(ask, now)
            self._context.io.emit(
                commands.AskEnded(
                    ask.id, outcome, reason, detail, quarantined, again, lacks_media, was_stalled, report
                )
            )
        if outcome is AskOutcome.ASK_AGAIN and reason not in (None, Reason.STALLED) and not ask.is_for_prefix:
            # It too may be behind a long step, like a request that has just come.
            self._context.arrivals.note_arrival(ask.as_arrival(), now)
        # An ask that is cancelled during pairing is closed in `_welcome`, when the source can be told.
        if ask.source.phase is not SourcePhase.PAIRING or outcome is not AskOutcome.CANCELLED:
            self.close(ask, now)

    def close(self, ask: Ask, now: float) -> None:
        source = ask.source
        assert ask.close is not None
        self.timers.start(ask.id, now + RETRY_S)
        if source.welcome is not None:
            self.sources.tell(source, ask.close)
        elif source.phase is SourcePhase.REFUSED:
            self.sources.tell(source, wire.Decline(source.session, ask.announce.hold))
        if not ask.loading_ranks:
            self.drop(ask)

    def reclaim_if_dead(self, ask: Ask, now: float) -> None:
        """Take back the memory of a source that has died, or else look into whether it has."""
        ranks = ask.loading_ranks
        if all(ask.source.is_dead_to(rank, now) for rank in ranks):
            self._void_claims(ask)
        elif ask.source.hung_up:
            for rank in sorted(ranks):
                self._context.io.order(rank, orders.CheckSource(ask.source.session))

    def _void_claims(self, ask: Ask) -> None:
        for rank in sorted(ask.loading_ranks):
            self._context.io.order(rank, orders.VoidClaims(ask.source.session, ask.id))

    def _shrink_quarantine(self, ask: Ask, load: Load) -> None:
        if load.review_quarantine():
            self._context.io.emit(commands.QuarantineShrunk(ask.id, load.quarantined))
        if not load.loading_ranks:
            self.drop(ask)

    def drop(self, ask: Ask) -> None:
        self.asks.drop(ask)
        self.timers.cancel(ask.id)

    def _unended(self, ask_id: int) -> Ask | None:
        ask = self.asks.get(ask_id)
        return ask if ask is not None and ask.phase is not AskPhase.ENDED else None


def _announcement(session: str, command: commands.OpenAsk, *, is_placeholder: bool) -> wire.Announce:
    ticket, prompt, also_at = command.ticket, command.prompt, [command.ticket.prompt_tokens]
    if command.links is not None:
        links = command.links.between(0, command.tokens)
        return wire.Announce(
            session, command.ask, Name(0, b"", {}), command.tokens, "", command.weights, links=links
        )
    # An alias leaves it to the weights' version to tell two adapters of one name apart.
    alias = alias_of(prompt, also_at) if command.weights is not None or is_placeholder else None
    announce = wire.Announce(
        session, command.ask, name_of(prompt, also_at), command.tokens, ticket.hold, command.weights, alias
    )
    if not ticket.is_early:
        return announce
    return replace(
        announce,
        shared_id=ticket.shared_id,
        is_only_ticket=ticket.is_only,
        text=text_digest(prompt),
        media=len(prompt.media),
    )
