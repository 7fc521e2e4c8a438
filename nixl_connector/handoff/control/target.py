"""The target's side of a hand-off: it asks, claims parts, and accepts a load once each is vouched for."""

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.commands import AskOutcome
from nixl_connector.handoff.control.asks import Ask, AskPhase
from nixl_connector.handoff.control.context import RETRY_S, SILENCE_S, Context
from nixl_connector.handoff.control.grants import GrantTable, TransferPhase, share_progress
from nixl_connector.handoff.control.load_metrics import LoadMetrics
from nixl_connector.handoff.control.remote_sources import RemoteSource, RemoteSources, SourcePhase
from nixl_connector.handoff.names import name_of
from nixl_connector.layout.geometry import Incompatible
from nixl_connector.trust import Address

# vLLM allocates a request's blocks before the source has answered. If it stays silent this long, the blocks
# go back to vLLM while the request goes on asking.
ANSWER_S = 1.0


class Target:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.sources = RemoteSources(context)
        self.grants = GrantTable(context)
        self.asks: dict[int, Ask] = {}
        self._metrics = LoadMetrics(context)
        self._by_source: dict[RemoteSource, dict[int, Ask]] = {}
        self._waiting: dict[int, Ask] = {}  # Those with parts that wait for room, oldest first.

    # The scheduler's commands.

    def open_ask(self, command: commands.OpenAsk, now: float) -> None:
        name = name_of(command.prompt, also_at=[command.ticket.prompt_tokens])
        source = self.sources.reach(command.ticket.address, now)
        if source is None or len(self._asks_of(source)) >= wire.MAX_ASKS:
            self._context.io.emit(commands.AskEnded(command.ask, AskOutcome.MISSED, Reason.OVERLOADED))
            return
        announce = wire.Announce(
            source.session, command.ask, name, command.tokens, command.ticket.hold, command.weights
        )
        ask = Ask(command.request_id, source, announce, asked_at=now, heard_at=now, sent_at=now)
        self.asks[ask.id] = self._by_source.setdefault(source, {})[ask.id] = ask
        if source.phase is SourcePhase.REFUSED:
            self._miss(ask, now, *source.refusal)
        elif source.stalled_at is not None:
            self._miss(ask, now, Reason.PEER_STALLED)
        elif source.phase is SourcePhase.OPEN:
            self.sources.tell(source, announce)

    def load_blocks(self, command: commands.LoadBlocks, now: float) -> None:
        if (ask := self._unended(command.ask)) is not None:
            ask.start_load(command, now)
            self._advance(ask, now)

    def load_fence_passed(self, command: commands.LoadBlocks, now: float) -> None:
        """No worker uses the blocks for an earlier request any more, so they may be written."""
        if (ask := self._unended(command.ask)) is not None and ask.load is not None:
            ask.load.pass_fence()
            self._advance(ask, now)

    def cancel_ask(self, command: commands.CancelAsk, now: float) -> None:
        if (ask := self._unended(command.ask)) is not None:
            self._end(ask, now, AskOutcome.CANCELLED)

    def decline_ticket(self, command: commands.DeclineTicket, now: float) -> None:
        if (source := self.sources.reach(command.ticket.address, now)) is not None:
            self.sources.tell(source, wire.Decline(source.session, command.ticket.hold))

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
            case wire.Status() | wire.Miss() | wire.Written() | wire.Closed() if source.welcome is not None:
                if (ask := self._by_source.get(source, {}).get(message.ask)) is not None:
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
        for ask in self._asks_of(source):
            self._announce(ask, now)
        for ask in self._asks_of(source):
            if ask.phase is AskPhase.ENDED:  # Cancelled meanwhile. Closing it frees the source's hold.
                self._close(ask, now)

    def _refused(self, source: RemoteSource, reason: Reason, detail: str, now: float) -> None:
        source.refuse(reason, detail)
        self._miss_all(source, now, reason, detail)

    def _unknown_session(self, source: RemoteSource, unknown: wire.UnknownSession, now: float) -> None:
        """The source has forgotten us, or another engine has taken its address."""
        same_engine = source.welcome is not None and unknown.engine == source.welcome.info.engine
        source.retire(hung_up=not same_engine)
        for ask in self._asks_of(source):
            if ask.phase is AskPhase.ASKING:  # A new session with that address may find the KV.
                self._end(ask, now, AskOutcome.ASK_AGAIN)
        self._miss_all(source, now, Reason.PEER_LOST)
        for ask in self._asks_of(source):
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
                self._end(ask, now, AskOutcome.ASK_AGAIN)
            else:
                self._miss(ask, now, answer.reason, answer.detail)
            if answer.reason is Reason.TRANSPORT:
                ask.source.retire()
                self._miss_all(ask.source, now, answer.reason, answer.detail)

    def _status(self, ask: Ask, status: wire.Status, now: float) -> None:
        known = ask.admitted
        if ask.status is not None and status.lease != ask.status.lease:
            self._end(ask, now, AskOutcome.ASK_AGAIN)
            return
        if known is not None and status.ready_tokens <= known.ready_tokens:
            return  # Nothing new, or overtaken.
        ask.take_status(status, now)
        if ask.admitted is not None and (known is None or known.weights != status.weights):
            self._context.io.emit(commands.KVAvailable(ask.id, status.tokens, status.weights))
        self._advance(ask, now)

    def _written(self, ask: Ask, written: wire.Written, now: float) -> None:
        """The source has vouched for a part. One that has a slot must still be scattered or checked."""
        transfer, checksum = ask.transfers.get(written.number), written.receipt.checksum
        if ask.load is None or transfer is None or transfer.phase is not TransferPhase.CLAIMED:
            return
        ask.load.note_progress(now)
        ask.add_receipt(transfer, written.receipt)
        if checksum is None and self.grants.verifies(ask.source):
            self._miss(ask, now, Reason.CHECKSUM, "a part came without one")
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

    # The workers' reports, and time.

    def commit_finished(self, report: orders.CommitFinished, now: float) -> None:
        ask = self.asks[report.ask]
        if report.error or not report.intact:
            self._miss(ask, now, Reason.INTERNAL if report.error else Reason.CHECKSUM, report.error)
        self._finish_transfer(ask, report.number, now)

    def source_gone(self, rank: int, report: orders.SourceGone, now: float) -> None:
        if (source := self.sources.get(report.session)) is not None:
            source.note_gone(rank, now)

    def tick(self, now: float) -> None:
        for source in self.sources:
            self._time_out(source, now)
            self._repeat(source, now)
            self._review(source, now)

    def _time_out(self, source: RemoteSource, now: float) -> None:
        given_up_before = now - self._context.settings.kv_load_timeout
        share_progress(ask.load for ask in self._asks_of(source) if ask.load is not None)
        for ask in self._asks_of(source):
            if ask.phase is AskPhase.ENDED:
                continue
            stuck = ask.load is not None and ask.load.progress_at <= given_up_before
            if stuck or ask.heard_at <= given_up_before:
                if ask.transfers or source.heard_at <= given_up_before:
                    source.stall(now)
                self._miss(ask, now, Reason.TIMEOUT if source.welcome else Reason.UNREACHABLE)
            elif (
                ask.phase is AskPhase.ASKING
                and ask.load is not None
                and now >= ask.load.started_at + ANSWER_S
            ):
                self._end(ask, now, AskOutcome.ASK_AGAIN)

    def _repeat(self, source: RemoteSource, now: float) -> None:
        """Send again what has not been answered, and renew the leases."""
        for ask in self._asks_of(source):
            if source.welcome is None or now < ask.sent_at + RETRY_S:
                continue
            if ask.phase is AskPhase.ASKING:
                self._announce(ask, now)
            elif ask.phase is AskPhase.ENDED:
                self._close(ask, now)
                self._reclaim_if_dead(ask, now)
        if now >= source.call_at and source.phase is SourcePhase.PAIRING:
            self.sources.greet(source, now)
        elif now >= source.call_at and source.phase is SourcePhase.OPEN:
            leased = tuple(ask.id for ask in self._asks_of(source) if ask.phase is AskPhase.LEASED)
            self.sources.renew(source, leased, now)

    def _review(self, source: RemoteSource, now: float) -> None:
        """Trust a stalled source again once it has recovered, and forget one that is of no more use."""
        settings, asks = self._context.settings, self._asks_of(source)
        unsettled = any(ask.phase is AskPhase.ENDED and ask.transfers for ask in asks)
        if not unsettled:
            source.recover_if_heard()
        if unsettled or any(ask.phase is not AskPhase.ENDED for ask in asks):
            return
        silent = now >= source.heard_at + SILENCE_S
        unused = 0 < settings.engine_ttl <= now - source.used_at
        if source.phase is SourcePhase.RETIRED or silent or unused:
            for ask in asks:
                self._drop(ask)
            self.sources.forget(source)

    # Moving a load on, and ending it.

    def _announce(self, ask: Ask, now: float) -> None:
        ask.note_sent(now)
        self.sources.tell(ask.source, ask.announce)

    def _advance(self, ask: Ask, now: float) -> None:
        """Claim whatever the source has ready, and end the ask if everything has landed."""
        load, status = ask.load, ask.admitted
        if load is None or ask.status is None:
            return
        if status is None or status.tokens < load.command.end:  # The ticket promised more than there is.
            self._end(ask, now, AskOutcome.ASK_AGAIN)
            return
        if load.fence_passed and load.cut_tokens < min(status.ready_tokens, load.command.end):
            try:
                self.grants.cut(ask.source, load, status.ready_tokens, now)
            except ValueError as error:
                self._miss(ask, now, Reason.INTERNAL, str(error))
                return
            self._claim(ask, now)
        if load.is_complete:
            self._metrics.record(ask, load, now)
            self._end(ask, now, AskOutcome.LOADED)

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
            self._waiting[ask.id] = ask
        else:
            self._waiting.pop(ask.id, None)

    def _finish_transfer(self, ask: Ask, number: int, now: float) -> None:
        assert ask.load is not None
        self.grants.take_back(ask.source, ask.load.finish(number))
        if ask.phase is not AskPhase.ENDED:
            self._advance(ask, now)
        elif not ask.transfers:
            self._drop(ask)
        # Peers that have been granted least go first, so that a busy one cannot starve the others.
        full: set[RemoteSource] = set()
        for waiting in sorted(self._waiting.values(), key=lambda waiting: waiting.source.claims):
            if waiting.source not in full:
                self._claim(waiting, now)
                if waiting.id in self._waiting:
                    full.add(waiting.source)

    def _miss_all(self, source: RemoteSource, now: float, reason: Reason, detail: str = "") -> None:
        for ask in self._asks_of(source):
            self._miss(ask, now, reason, detail)

    def _miss(self, ask: Ask, now: float, reason: Reason, detail: str = "") -> None:
        if ask.phase is not AskPhase.ENDED:
            self._end(ask, now, AskOutcome.MISSED, reason, detail)

    def _end(
        self, ask: Ask, now: float, outcome: AskOutcome, reason: Reason | None = None, detail: str = ""
    ) -> None:
        ask.end(keep_hold=outcome is AskOutcome.ASK_AGAIN)
        quarantined = self.grants.quarantine(ask.id, ask.transfers.values())
        self._waiting.pop(ask.id, None)
        self._context.io.emit(commands.AskEnded(ask.id, outcome, reason, detail, quarantined))
        # An ask that is cancelled during pairing is closed in `_welcome`, when the source can be told.
        if ask.source.phase is not SourcePhase.PAIRING or outcome is not AskOutcome.CANCELLED:
            self._close(ask, now)

    def _close(self, ask: Ask, now: float) -> None:
        source = ask.source
        ask.note_sent(now)
        if source.welcome is not None:
            self.sources.tell(source, wire.Close(source.session, ask.id, ask.keep_hold))
        elif source.phase is SourcePhase.REFUSED:
            self.sources.tell(source, wire.Decline(source.session, ask.announce.hold))
        if not ask.transfers:
            self._drop(ask)

    def _reclaim_if_dead(self, ask: Ask, now: float) -> None:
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

    def _drop(self, ask: Ask) -> None:
        del self.asks[ask.id], self._by_source[ask.source][ask.id]
        if not self._by_source[ask.source]:
            del self._by_source[ask.source]
        if self.grants.end_quarantine(ask.id):
            self._context.io.emit(commands.QuarantineEnded(ask.id))

    def _unended(self, ask_id: int) -> Ask | None:
        ask = self.asks.get(ask_id)
        return ask if ask is not None and ask.phase is not AskPhase.ENDED else None

    def _asks_of(self, source: RemoteSource) -> list[Ask]:
        return list(self._by_source.get(source, {}).values())
