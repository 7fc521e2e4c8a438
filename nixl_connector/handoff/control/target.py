"""The target's side of a hand-off: it asks, claims parts, and accepts a load once each is vouched for.

What it does when nothing happens is in `watchdog.py`.
"""

import itertools

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.commands import AskOutcome
from nixl_connector.handoff.control.asks import Ask, AskPhase, Asks, take_out
from nixl_connector.handoff.control.context import RETRY_S, Context
from nixl_connector.handoff.control.grants import GrantTable, TransferPhase
from nixl_connector.handoff.control.load_metrics import LoadMetrics
from nixl_connector.handoff.control.remote_sources import RemoteSource, RemoteSources, SourcePhase
from nixl_connector.handoff.control.timers import Timers
from nixl_connector.handoff.names import alias_of, name_of
from nixl_connector.layout.geometry import Incompatible
from nixl_connector.trust import Address

# vLLM allocates a request's blocks before the source has answered. If it stays silent this long, the blocks
# go back to vLLM while the request goes on asking.
ANSWER_S = 1.0
_FIRST_PLACEHOLDER = 2**62  # Far from the numbers that the scheduler gives its asks.
# What a source says of a hold that it has let go, or of a target that it has.
_GIVEN_UP = (Reason.EVICTED, Reason.EXPIRED, Reason.UNKNOWN, Reason.NOT_ARRIVED, Reason.PEER_LOST)


class Target:
    def __init__(self, context: Context) -> None:
        self._context, self._pulse = context, context.pulse
        self.sources = RemoteSources(context)
        self.grants = GrantTable(context)
        self.asks = Asks()
        self._metrics = LoadMetrics(context)
        self.timers: Timers[int] = Timers()  # When the watchdog is to look at each ask next.
        self._waiting: dict[RemoteSource, dict[int, Ask]] = {}  # With parts that wait for room, oldest first.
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
        ticket, prompt, also_at = command.ticket, command.prompt, [command.ticket.prompt_tokens]
        name = name_of(prompt, also_at)
        # An alias leaves it to the weights' version to tell two adapters of one name apart.
        alias = alias_of(prompt, also_at) if command.weights is not None or is_placeholder else None
        source = self.sources.reach(ticket.address, now, to_ask=True)
        if source is None or self.asks.count_open(source) + self.asks.count_ended(source) >= wire.MAX_ASKS:
            return False
        announce = wire.Announce(
            source.session, command.ask, name, command.tokens, ticket.hold, command.weights, alias
        )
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
        elif source.phase is SourcePhase.OPEN and (is_placeholder or not is_stuck):
            self.sources.tell(source, announce)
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
                self._refused(source, message.reason, message.detail, now)
            case wire.UnknownSession() if source.welcome is not None:
                self._unknown_session(source, message, now)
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
            self._miss_all(source, now, Reason.PEER_LOST if source.welcome else Reason.UNREACHABLE, detail)

    def _welcome(self, source: RemoteSource, welcome: wire.Welcome, now: float) -> None:
        try:
            self.sources.open(source, welcome, now)
        except Incompatible as difference:
            self._refused(source, Reason.INCOMPATIBLE, str(difference), now)
            return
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
        for ask in self.asks.open_with(source):
            # A new session with that address may find the KV of an ask that had no answer.
            outcome = AskOutcome.ASK_AGAIN if ask.phase is AskPhase.ASKING else AskOutcome.MISSED
            self.end(
                ask, now, outcome, self._cause(ask, Reason.PEER_LOST) if same_engine else Reason.PEER_LOST
            )
        for ask in self.asks.ended_with(source):
            if same_engine and ask.status is not None and ask.status.lease < unknown.lease:
                self._void_claims(ask, now)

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
                self._void_claims(ask, now)
        elif isinstance(answer, wire.Status):
            self._status(ask, answer, now)
        elif isinstance(answer, wire.Miss):
            # With an early ticket, the aborted request may be an earlier copy that the client has resent.
            may_be_anothers = not ask.announce.hold and ask.admitted is None
            if answer.reason is Reason.PREEMPTED or (answer.reason is Reason.ABORTED and may_be_anothers):
                self.end(ask, now, AskOutcome.ASK_AGAIN, answer.reason)
            else:
                self.miss(ask, now, self._cause(ask, answer.reason), answer.detail)
            if answer.reason is Reason.TRANSPORT:
                ask.source.retire()
                self._miss_all(ask.source, now, answer.reason, answer.detail)

    def _cause(self, ask: Ask, given: Reason) -> Reason:
        """The reason that the source gave for a miss, unless our own stall is what lies behind it."""
        was_stalled = ask.command.was_stalled or self._pulse.has_delayed(ask.asked_at)
        return Reason.STALLED if was_stalled and given in _GIVEN_UP else given

    def _status(self, ask: Ask, status: wire.Status, now: float) -> None:
        known = ask.admitted
        if ask.status is not None and status.lease != ask.status.lease:
            self.end(ask, now, AskOutcome.ASK_AGAIN, Reason.UNKNOWN)
            return
        if not status.is_complete and (status.step_s or 0) >= self._context.settings.kv_load_timeout:
            self.miss(ask, now, Reason.TIMEOUT, f"its step has lasted {status.step_s:.0f} s")
            return
        if known is not None and status.ready_tokens <= known.ready_tokens:
            return  # Nothing new, or overtaken.
        ask.take_status(status, now)
        is_news = ask.admitted is not None and (known is None or known.weights != status.weights)
        if is_news and not ask.is_placeholder:
            self._context.io.emit(
                commands.KVAvailable(ask.id, status.tokens, status.weights, status.hit_tokens)
            )
        self._advance(ask, now)

    def _written(self, ask: Ask, written: wire.Written, now: float) -> None:
        """The source has vouched for a part. One that has a slot must still be scattered or checked."""
        transfer, checksum = ask.transfers.get(written.number), written.receipt.checksum
        if ask.load is None or transfer is None or transfer.phase is not TransferPhase.CLAIMED:
            return
        ask.load.note_progress(now)
        ask.add_receipt(transfer, written.receipt)
        if checksum is None and self.grants.verifies(ask.source):
            self.miss(ask, now, Reason.CHECKSUM, "a part came without one")
        if ask.phase is AskPhase.ENDED or not transfer.slot:
            self._finish_transfer(ask, written.number, now)
            return
        transfer.commit()
        commit = orders.CommitPart(
            session=ask.source.session,
            ask=ask.id,
            number=written.number,
            lane=transfer.lane,
            part=transfer.part,
            blocks=transfer.blocks,
            slot=transfer.slot,
            scatter=not transfer.direct,
            checksum=checksum,
        )
        self._context.io.order(transfer.rank, commit)

    # The workers' reports.

    def commit_finished(self, report: orders.CommitFinished, now: float) -> None:
        ask = self.asks[report.ask]
        if report.error or not report.intact:
            self.miss(ask, now, Reason.INTERNAL if report.error else Reason.CHECKSUM, report.error)
        self._finish_transfer(ask, report.number, now)

    def source_gone(self, rank: int, report: orders.SourceGone, now: float) -> None:
        if (source := self.sources.get(report.session)) is not None:
            source.note_gone(rank, now)

    # Moving a load on, and ending it.

    def announce(self, ask: Ask, now: float) -> None:
        ask.note_sent(now)
        self.sources.tell(ask.source, ask.announce)

    def renew(self, source: RemoteSource, asks: list[Ask], now: float) -> None:
        leased = tuple(ask.id for ask in asks if ask.phase is AskPhase.LEASED)
        self.sources.renew(source, leased, now, of=self.asks.count_open(source))

    def _advance(self, ask: Ask, now: float) -> None:
        """Claim whatever the source has ready, and end the ask if everything has landed."""
        load, status = ask.load, ask.admitted
        if load is None or ask.status is None:
            return
        if status is None or status.tokens < load.command.end:  # The ticket promised more than there is.
            self.end(ask, now, AskOutcome.ASK_AGAIN, Reason.MISMATCH)
            return
        if load.fence_passed and load.cut_tokens < min(status.ready_tokens, load.command.end):
            try:
                self.grants.cut(ask.source, load, status.ready_tokens, now)
            except ValueError as error:
                self.miss(ask, now, Reason.INTERNAL, str(error))
                return
            self._claim(ask, now)
        if load.is_complete:
            self._metrics.record(ask, load, now)
            self.end(ask, now, AskOutcome.LOADED)

    def _claim(self, ask: Ask, now: float) -> None:
        load, status, source = ask.load, ask.status, ask.source
        assert load is not None and status is not None
        for number in self.grants.grant(source, load, now):
            transfer = load.transfers[number]
            blocks = transfer.blocks if transfer.direct else ()
            claim = wire.Claim(
                source.session,
                ask.id,
                status.lease,
                number,
                transfer.lane,
                transfer.part,
                blocks,
                transfer.slot,
            )
            self.sources.tell(source, claim)
        if load.waiting:
            self._waiting.setdefault(source, {})[ask.id] = ask
        else:
            take_out(self._waiting, ask)

    def _finish_transfer(self, ask: Ask, number: int, now: float) -> None:
        assert ask.load is not None
        self.grants.take_back(ask.source, ask.load.finish(number))
        if ask.phase is not AskPhase.ENDED:
            self._advance(ask, now)
        elif not ask.transfers:
            self.drop(ask)
        # Peers that have been granted least go first, so that a busy one cannot starve the others.
        for source in sorted(self._waiting, key=lambda source: source.claims):
            while asks := self._waiting.get(source):
                first = next(iter(asks.values()))
                self._claim(first, now)
                if first.id in asks:
                    break

    def _miss_all(self, source: RemoteSource, now: float, reason: Reason, detail: str = "") -> None:
        for ask in self.asks.open_with(source):
            self.miss(ask, now, reason, detail)

    def miss(self, ask: Ask, now: float, reason: Reason, detail: str = "") -> None:
        if ask.phase is not AskPhase.ENDED:
            self.end(ask, now, AskOutcome.MISSED, reason, detail)

    def end(
        self, ask: Ask, now: float, outcome: AskOutcome, reason: Reason | None = None, detail: str = ""
    ) -> None:
        keep_hold = outcome is AskOutcome.ASK_AGAIN or ask.is_placeholder
        self.asks.end(ask, keep_hold=keep_hold, evictable=reason is Reason.STALLED)
        take_out(self._waiting, ask)
        quarantined = self.grants.quarantine(ask.id, ask.transfers.values())
        if ask.is_placeholder:
            self._placeholders.pop(ask.request_id, None)
        else:
            again = ask.request_id if outcome is AskOutcome.ASK_AGAIN else None
            self._context.io.emit(commands.AskEnded(ask.id, outcome, reason, detail, quarantined, again))
        if outcome is AskOutcome.ASK_AGAIN and reason not in (None, Reason.STALLED):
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
        if not ask.transfers:
            self.drop(ask)

    def reclaim_if_dead(self, ask: Ask, now: float) -> None:
        """Take back the grants of a source that has died, or else look into whether it has."""
        ranks = {transfer.rank for transfer in ask.transfers.values()}
        if all(ask.source.is_dead_to(rank, now) for rank in ranks):
            self._void_claims(ask, now)
        elif ask.source.hung_up:
            for rank in sorted(ranks):
                self._context.io.order(rank, orders.CheckSource(ask.source.session))

    def _void_claims(self, ask: Ask, now: float) -> None:
        for number, transfer in list(ask.transfers.items()):
            if transfer.phase is TransferPhase.CLAIMED:
                self._finish_transfer(ask, number, now)

    def drop(self, ask: Ask) -> None:
        self.asks.drop(ask)
        self.timers.cancel(ask.id)
        if self.grants.end_quarantine(ask.id):
            self._context.io.emit(commands.QuarantineEnded(ask.id))

    def _unended(self, ask_id: int) -> Ask | None:
        ask = self.asks.get(ask_id)
        return ask if ask is not None and ask.phase is not AskPhase.ENDED else None
