"""The target's side of a hand-off: it asks, claims parts, and accepts a load once each is vouched for."""

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.commands import AskOutcome
from nixl_connector.handoff.control.asks import Ask, AskPhase, count_load, count_part
from nixl_connector.handoff.control.context import RETRY_S, SILENCE_S, Context
from nixl_connector.handoff.control.grants import GrantTable, Load, TransferPhase, share_progress
from nixl_connector.handoff.control.remote_sources import RemoteSource, RemoteSources, SourcePhase
from nixl_connector.handoff.names import name_of
from nixl_connector.layout.geometry import Incompatible
from nixl_connector.trust import Address

# Blocks are reserved on a ticket's word, before the source has answered. A silent source gets this long.
ANSWER_S = 1.0


class Target:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.sources = RemoteSources(context)
        self.grants = GrantTable(context)
        self.asks: dict[int, Ask] = {}
        self._by_source: dict[RemoteSource, dict[int, Ask]] = {}
        self._waiting: dict[int, Ask] = {}  # Those with parts that wait for room, oldest first.

    # The scheduler's commands.

    def ask(self, order: commands.OpenAsk, now: float) -> None:
        name = name_of(order.prompt, also_at=[order.ticket.prompt_tokens])
        source = self.sources.reach(order.ticket.address, now)
        if source is None or len(self._asks_of(source)) >= wire.MAX_ASKS:
            self._context.io.emit(commands.AskEnded(order.ask, AskOutcome.MISSED, Reason.OVERLOADED))
            return
        announce = wire.Announce(
            source.session, order.ask, name, order.tokens, order.ticket.hold, order.weights
        )
        ask = Ask(order.request_id, source, announce, asked_at=now, heard_at=now, sent_at=now)
        self.asks[ask.id] = self._by_source.setdefault(source, {})[ask.id] = ask
        if source.phase is SourcePhase.REFUSED:
            self._miss(ask, now, *source.refusal)
        elif source.stalled_at is not None:
            self._miss(ask, now, Reason.PEER_STALLED)
        elif source.phase is SourcePhase.OPEN:
            self.sources.tell(source, announce)

    def load(self, order: commands.LoadBlocks, now: float) -> None:
        if (ask := self._open_ask(order.ask)) is not None:
            ask.load = Load(order, started_at=now, progress_at=now)
            self._advance(ask, now)

    def cleared(self, order: commands.LoadBlocks, now: float) -> None:
        if (ask := self._open_ask(order.ask)) is not None and ask.load is not None:
            ask.load.cleared = True
            self._advance(ask, now)

    def cancel(self, order: commands.CancelAsk, now: float) -> None:
        if (ask := self._open_ask(order.ask)) is not None:
            self._end(ask, now, AskOutcome.CANCELLED)

    def reject(self, order: commands.DeclineTicket, now: float) -> None:
        if (source := self.sources.reach(order.ticket.address, now)) is not None:
            self.sources.tell(source, wire.Decline(source.session, order.ticket.hold))

    # A source's messages.

    def receive(self, address: Address, message: wire.FromSource, now: float) -> None:
        source = self.sources.get(message.session)
        if source is None or source.address != address:
            return
        source.heard_at = now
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
            source.hung_up = True
            self._retire(source, now, Reason.PEER_LOST if source.welcome else Reason.UNREACHABLE, detail)

    def _welcome(self, source: RemoteSource, welcome: wire.Welcome, now: float) -> None:
        try:
            self.sources.open(source, welcome, now)
        except Incompatible as difference:
            self._refused(source, Reason.INCOMPATIBLE, str(difference), now)
            return
        for ask in self._asks_of(source):
            ask.sent_at = now
            self.sources.tell(source, ask.announce)
        for ask in self._asks_of(source):
            if ask.phase is AskPhase.ENDED:  # It was announced only so that the source can let go.
                self._close(ask, now)

    def _refused(self, source: RemoteSource, reason: Reason, detail: str, now: float) -> None:
        lasting = reason is Reason.INCOMPATIBLE
        source.phase, source.refusal = (
            SourcePhase.REFUSED if lasting else SourcePhase.RETIRED,
            (reason, detail),
        )
        self._miss_all(source, now, reason, detail)

    def _unknown_session(self, source: RemoteSource, unknown: wire.UnknownSession, now: float) -> None:
        same_engine = source.welcome is not None and unknown.engine == source.welcome.info.engine
        source.phase, source.hung_up = SourcePhase.RETIRED, source.hung_up or not same_engine
        for ask in self._asks_of(source):
            if ask.phase is AskPhase.ASKING:  # The engine there now may well have it.
                self._end(ask, now, AskOutcome.ASK_AGAIN)
        self._miss_all(source, now, Reason.PEER_LOST)
        for ask in self._asks_of(source):
            if same_engine and ask.status is not None and ask.status.lease < unknown.lease:
                self._void_claims(ask, now)

    def _answer(
        self, ask: Ask, answer: wire.Status | wire.Miss | wire.Written | wire.Closed, now: float
    ) -> None:
        ask.heard_at = now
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
            # A client that hangs up and resends: with no ticket, the ask may have met the earlier request.
            may_be_anothers = not ask.announce.hold and ask.admitted is None
            if answer.reason is Reason.PREEMPTED or (answer.reason is Reason.ABORTED and may_be_anothers):
                self._end(ask, now, AskOutcome.ASK_AGAIN)
            else:
                self._miss(ask, now, answer.reason, answer.detail)
            if answer.reason is Reason.TRANSPORT:
                self._retire(ask.source, now, answer.reason, answer.detail)

    def _status(self, ask: Ask, status: wire.Status, now: float) -> None:
        known = ask.admitted
        if ask.status is not None and status.lease != ask.status.lease:
            self._end(ask, now, AskOutcome.ASK_AGAIN)
            return
        if known is not None and status.ready_tokens <= known.ready_tokens:
            return  # Nothing new, or overtaken.
        is_first_answer = ask.status is None
        ask.phase, ask.status = AskPhase.LEASED, status
        if ask.admitted is not None:
            if known is None or known.weights != status.weights:
                self._context.io.emit(commands.KVAvailable(ask.id, status.tokens, status.weights))
            if ask.complete_at is None and status.ready_tokens >= status.tokens:
                ask.complete_at = ask.asked_at if is_first_answer else now
        self._advance(ask, now)

    def _written(self, ask: Ask, written: wire.Written, now: float) -> None:
        load, transfer, checksum = ask.load, ask.transfers.get(written.number), written.receipt.checksum
        if load is None or transfer is None or transfer.phase is not TransferPhase.CLAIMED:
            return
        load.progress_at = now
        count_part(self._context, ask, load, transfer, written.receipt)
        if checksum is None and self.grants.verifies(ask.source):
            self._miss(ask, now, Reason.CHECKSUM, "a part came without one")
        if ask.phase is AskPhase.ENDED or not transfer.slot:
            self._finish_transfer(ask, written.number, now)
            return
        transfer.phase = TransferPhase.COMMITTING
        where = (transfer.lane, transfer.part, transfer.blocks, transfer.slot)
        land = orders.CommitPart(
            ask.source.session, ask.id, written.number, *where, not transfer.direct, checksum
        )
        self._context.io.order(transfer.rank, land)

    # The workers' reports, and time.

    def landed(self, report: orders.CommitFinished, now: float) -> None:
        ask = self.asks[report.ask]
        if report.error or not report.intact:
            self._miss(ask, now, Reason.INTERNAL if report.error else Reason.CHECKSUM, report.error)
        self._finish_transfer(ask, report.number, now)

    def gone(self, rank: int, report: orders.SourceGone, now: float) -> None:
        if (source := self.sources.get(report.session)) is not None:
            source.gone_at.setdefault(rank, now)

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
                    source.stalled_at = now
                self._miss(ask, now, Reason.TIMEOUT if source.welcome else Reason.UNREACHABLE)
            elif (
                ask.phase is AskPhase.ASKING
                and ask.load is not None
                and now >= ask.load.started_at + ANSWER_S
            ):
                self._end(ask, now, AskOutcome.ASK_AGAIN)

    def _repeat(self, source: RemoteSource, now: float) -> None:
        for ask in self._asks_of(source):
            if source.welcome is None or now < ask.sent_at + RETRY_S:
                continue
            if ask.phase is AskPhase.ASKING:
                ask.sent_at = now
                self.sources.tell(source, ask.announce)
            elif ask.phase is AskPhase.ENDED:
                self._close(ask, now)
                self._reclaim_if_dead(ask, now)
        if now >= source.call_at and source.phase is SourcePhase.PAIRING:
            self.sources.greet(source, now)
        elif now >= source.call_at and source.phase is SourcePhase.OPEN:
            leased = tuple(ask.id for ask in self._asks_of(source) if ask.phase is AskPhase.LEASED)
            self.sources.renew(source, leased, now)

    def _review(self, source: RemoteSource, now: float) -> None:
        settings, asks = self._context.settings, self._asks_of(source)
        unsettled = any(ask.phase is AskPhase.ENDED and ask.transfers for ask in asks)
        if source.stalled_at is not None and source.heard_at > source.stalled_at and not unsettled:
            source.stalled_at = None
        if unsettled or any(ask.phase is not AskPhase.ENDED for ask in asks):
            return
        silent = now >= source.heard_at + SILENCE_S
        unused = 0 < settings.engine_ttl <= now - source.used_at
        if source.phase is SourcePhase.RETIRED or silent or unused:
            for ask in asks:
                self._drop(ask)
            self.sources.forget(source)

    # Moving a load on, and ending it.

    def _advance(self, ask: Ask, now: float) -> None:
        load, status = ask.load, ask.admitted
        if load is None or ask.status is None:
            return
        if status is None or status.tokens < load.order.end:  # The ticket promised more than there is.
            self._end(ask, now, AskOutcome.ASK_AGAIN)
            return
        if load.cleared and load.cut_tokens < min(status.ready_tokens, load.order.end):
            if not load.is_moving:
                load.progress_at = load.queued_at = now
            try:
                self.grants.cut(ask.source, load, status.ready_tokens)
            except ValueError as error:  # Or the parts cut so far would pass for the whole load.
                self._miss(ask, now, Reason.INTERNAL, str(error))
                return
            self._claim(ask, now)
        if load.is_complete:
            count_load(self._context, ask, load, now)
            self._end(ask, now, AskOutcome.LOADED)

    def _claim(self, ask: Ask, now: float) -> None:
        load, status, source = ask.load, ask.status, ask.source
        assert load is not None and status is not None
        for transfer in self.grants.grant(source, load):
            load.transfers[load.claims] = transfer
            where = (transfer.lane, transfer.part, transfer.blocks if transfer.direct else (), transfer.slot)
            self.sources.tell(source, wire.Claim(source.session, ask.id, status.lease, load.claims, *where))
            load.claims += 1
            load.progress_at = now
            if load.first_claim_at is None:
                load.first_claim_at = now
        if load.waiting:
            self._waiting[ask.id] = ask
        else:
            self._waiting.pop(ask.id, None)

    def _finish_transfer(self, ask: Ask, number: int, now: float) -> None:
        self.grants.take_back(ask.source, ask.transfers.pop(number))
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

    def _retire(self, source: RemoteSource, now: float, reason: Reason, detail: str) -> None:
        source.phase = SourcePhase.RETIRED
        self._miss_all(source, now, reason, detail)

    def _miss_all(self, source: RemoteSource, now: float, reason: Reason, detail: str = "") -> None:
        for ask in self._asks_of(source):
            self._miss(ask, now, reason, detail)

    def _miss(self, ask: Ask, now: float, reason: Reason, detail: str = "") -> None:
        if ask.phase is not AskPhase.ENDED:
            self._end(ask, now, AskOutcome.MISSED, reason, detail)

    def _end(
        self, ask: Ask, now: float, outcome: AskOutcome, reason: Reason | None = None, detail: str = ""
    ) -> None:
        quarantined = {
            block
            for transfer in ask.transfers.values()
            if transfer.may_write_blocks
            for block in transfer.blocks
        }
        ask.phase, ask.keep_hold, ask.quarantined_blocks = (
            AskPhase.ENDED,
            outcome is AskOutcome.ASK_AGAIN,
            len(quarantined),
        )
        self.grants.quarantined_blocks += len(quarantined)
        self._waiting.pop(ask.id, None)
        self._context.io.emit(commands.AskEnded(ask.id, outcome, reason, detail, tuple(sorted(quarantined))))
        if ask.source.phase is not SourcePhase.PAIRING or outcome is not AskOutcome.CANCELLED:
            self._close(ask, now)

    def _close(self, ask: Ask, now: float) -> None:
        source, ask.sent_at = ask.source, now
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
        if ask.quarantined_blocks:
            self.grants.quarantined_blocks -= ask.quarantined_blocks
            self._context.io.emit(commands.QuarantineEnded(ask.id))

    def _open_ask(self, ask_id: int) -> Ask | None:
        ask = self.asks.get(ask_id)
        return ask if ask is not None and ask.phase is not AskPhase.ENDED else None

    def _asks_of(self, source: RemoteSource) -> list[Ask]:
        return list(self._by_source.get(source, {}).values())
