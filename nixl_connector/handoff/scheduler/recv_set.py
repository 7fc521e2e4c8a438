"""The requests whose KV is to come from a peer, and what vLLM must be told about each.

Every load that vLLM has allocated for ends in exactly one report, whatever else happens to its request.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from nixl_connector.fallbacks import Reason, Warnings
from nixl_connector.handoff import commands
from nixl_connector.handoff.commands import AskOutcome
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.scheduling import Scheduling, Tables
from nixl_connector.handoff.ticket import Ticket
from nixl_connector.metrics import Metric

MAX_ATTEMPTS = 16
_USUAL_BETWEEN_TURNS = (Reason.MISMATCH, Reason.EVICTED, Reason.EXPIRED, Reason.UNKNOWN)


class LoadResult(Enum):
    LOADED = auto()
    RECOMPUTE = auto()  # Free the blocks and look the request up again, under either failure policy.
    FAILED = auto()  # Answer the client with an error.


class RecvPhase(Enum):
    ASKING = auto()
    AVAILABLE = auto()
    LOADING = auto()
    MISSED = auto()  # To be computed here.
    DOOMED = auto()  # To fail. vLLM fails only loads, so it is given one that ends at once.


@dataclass(frozen=True, slots=True)
class RecvSpec:
    """What a request wants from a peer."""

    tokens: int
    required: bool  # A miss is an error, under `kv_load_failure_policy: fail`.
    least_tokens: int = 1  # Fewer are not worth a load.
    weights: str | None = None
    is_earlier_turn: bool = False  # A conversation's KV, which the peer may well have let go.


@dataclass(slots=True, eq=False)
class _Receiving:
    request_id: str
    spec: RecvSpec
    question: tuple[Ticket, Prompt] | None
    phase: RecvPhase = RecvPhase.ASKING
    ask: int = -1
    attempts: int = 0
    tokens: int = 0  # The source's word, or until then the ticket's.
    weights: str = ""  # Of the KV on offer.
    local_tokens: int = 0
    is_put_off: bool = False  # vLLM has looked it up, and been told to try again.
    blocks: list[int] = field(default_factory=list)  # Those being loaded.


@dataclass(slots=True)
class RecvSet:
    scheduling: Scheduling
    requests: dict[str, _Receiving] = field(default_factory=dict)
    reports: dict[str, LoadResult] = field(default_factory=dict)  # Not yet given to vLLM.
    quarantine: dict[int, tuple[int, ...]] = field(default_factory=dict)  # Pinned blocks, by ask.
    # Told of each load that lands, with its weight version. Returns whether that is not the engine's own.
    accept: Callable[[str, str], bool] = lambda request_id, weights: False
    _asks: dict[int, _Receiving] = field(default_factory=dict)  # Those whose `Ended` still matters.
    _warnings: Warnings = field(default_factory=Warnings)

    @property
    def is_active(self) -> bool:
        """Whether a report is due, or may fall due without another request."""
        return bool(self._asks or self.reports)

    def awaits_peer(self, request_id: str) -> bool:
        """Whether the request can go no further until the control thread has news of it."""
        receiving = self.requests.get(request_id)
        if receiving is None or request_id in self.reports:
            return False
        return receiving.phase is RecvPhase.LOADING or (
            receiving.phase is RecvPhase.ASKING and receiving.is_put_off
        )

    def add(self, request_id: str, spec: RecvSpec, ticket: Ticket, prompt: Prompt) -> None:
        receiving = self.requests[request_id] = _Receiving(request_id, spec, (ticket, prompt))
        self._ask(receiving)
        # Waiting for the source's answer would cost a whole engine step. A wrong guess costs little more.
        if not ticket.concurrent and ticket.prompt_tokens == len(prompt.token_ids):
            receiving.tokens = spec.tokens

    def add_missed(self, request_id: str, spec: RecvSpec, reason: Reason, detail: str, now: float) -> None:
        receiving = self.requests[request_id] = _Receiving(request_id, spec, None)
        self._miss(receiving, reason, detail, now)

    def match(self, request_id: str, local_tokens: int) -> int | None:
        """How many tokens to load after those in the local cache. None: not known yet."""
        receiving = self.requests.get(request_id)
        if receiving is None or receiving.spec.tokens - local_tokens < receiving.spec.least_tokens:
            return 0
        receiving.local_tokens = local_tokens
        if receiving.phase is RecvPhase.ASKING and not receiving.tokens:
            receiving.is_put_off = True
            return None
        lacking = receiving.tokens - local_tokens
        return lacking if lacking >= receiving.spec.least_tokens else 0

    def load(
        self, request_id: str, tokens: int, tables: Tables, starts: dict[int, int] | None = None
    ) -> int | None:
        """vLLM has allocated for `tokens` matched tokens. Returns the fence to pass before writing.

        `starts` has, by group, the first token of the blocks to fill. By default that is where the hit ends.
        """
        receiving = self.requests[request_id]
        if receiving.phase in (RecvPhase.MISSED, RecvPhase.DOOMED):
            self._report_miss(receiving)
            return None
        receiving.phase, start, fence = (
            RecvPhase.LOADING,
            receiving.local_tokens,
            next(self.scheduling.numbers),
        )
        receiving.blocks = [block for table in tables for block in table if block != commands.NULL_BLOCK]
        self.scheduling.post(
            commands.LoadBlocks(receiving.ask, fence, start, start + tokens, tables, starts or {})
        )
        return fence

    def remove(self, request_id: str) -> None:
        """The request has finished, or goes ahead without a load. The source is released at once."""
        receiving = self.requests.pop(request_id, None)
        if receiving is not None and receiving.ask in self._asks:
            self.scheduling.post(commands.CancelAsk(receiving.ask))
            if receiving.phase is not RecvPhase.LOADING:
                del self._asks[receiving.ask]

    def discard_all(self, reason: Reason, now: float) -> None:
        """Give up every hand-off now, without waiting for the control thread. The requests are computed here."""
        for receiving in list(self._asks.values()):
            self.scheduling.post(commands.CancelAsk(receiving.ask))
            # Until the control thread says which of them can still be written, all of them can.
            self._set_quarantine(receiving.ask, tuple(receiving.blocks))
            self._end(commands.AskEnded(receiving.ask, AskOutcome.MISSED, reason), now)
        for request_id, report in self.reports.items():
            if report is LoadResult.LOADED:
                self.reports[request_id] = LoadResult.RECOMPUTE
                self.scheduling.stats.add(Metric.FALLBACKS, label=reason.value)

    def end_quarantine(self) -> None:
        """No peer can reach the cache any more."""
        for ask in list(self.quarantine):
            self._set_quarantine(ask, ())

    def take(
        self, event: commands.KVAvailable | commands.AskEnded | commands.QuarantineEnded, now: float
    ) -> None:
        if isinstance(event, commands.QuarantineEnded):
            self._set_quarantine(event.ask, ())
        elif isinstance(event, commands.AskEnded):
            self._set_quarantine(event.ask, event.quarantined)
            self._end(event, now)
        elif (receiving := self._asks.get(event.ask)) is not None:
            receiving.tokens, receiving.weights = min(event.tokens, receiving.spec.tokens), event.weights
            if receiving.phase is RecvPhase.ASKING:
                receiving.phase = RecvPhase.AVAILABLE

    def take_reports(self, *kinds: LoadResult) -> dict[str, LoadResult]:
        taken = {request_id: report for request_id, report in self.reports.items() if report in kinds}
        for request_id in taken:
            del self.reports[request_id]
        return taken

    def _ask(self, receiving: _Receiving) -> None:
        assert receiving.question is not None
        receiving.phase, receiving.ask = RecvPhase.ASKING, next(self.scheduling.numbers)
        receiving.tokens, receiving.blocks, receiving.is_put_off = 0, [], False
        receiving.attempts += 1
        self._asks[receiving.ask] = receiving
        spec = receiving.spec
        ask = commands.OpenAsk(
            receiving.ask, receiving.request_id, *receiving.question, spec.tokens, spec.weights
        )
        self.scheduling.post(ask)

    def _end(self, ended: commands.AskEnded, now: float) -> None:
        if (receiving := self._asks.pop(ended.ask, None)) is None:
            return
        request_id, was_loading = receiving.request_id, receiving.phase is RecvPhase.LOADING
        if self.requests.get(request_id) is not receiving:
            self.reports[request_id] = (
                LoadResult.RECOMPUTE
            )  # It was aborted, and vLLM waits to free its blocks.
        elif ended.outcome is AskOutcome.LOADED:
            self.reports[request_id] = LoadResult.LOADED
            if self.accept(request_id, receiving.weights):
                self.scheduling.stats.add(Metric.STALE)
            del self.requests[request_id]
        elif ended.outcome is AskOutcome.ASK_AGAIN and receiving.attempts < MAX_ATTEMPTS:
            if was_loading:
                self.reports[request_id] = LoadResult.RECOMPUTE
            self._ask(receiving)
        else:
            self._miss(receiving, ended.reason or Reason.PREEMPTED, ended.detail, now)
            if was_loading:
                self._report_miss(receiving)

    def _miss(self, receiving: _Receiving, reason: Reason, detail: str, now: float) -> None:
        doomed = receiving.spec.required and reason.is_failure
        receiving.phase = RecvPhase.DOOMED if doomed else RecvPhase.MISSED
        receiving.tokens = receiving.spec.tokens if doomed else 0
        self.scheduling.stats.add(Metric.FALLBACKS, label=reason.value)
        if receiving.spec.is_earlier_turn and reason in _USUAL_BETWEEN_TURNS:
            return
        if reason.is_failure:
            self.scheduling.stats.add(Metric.FAILED)
        if reason is Reason.EXPIRED:
            self.scheduling.stats.add(Metric.DECLINED)
        source = f" from {receiving.question[0].address}" if receiving.question else ""
        fate = "fails" if doomed else "is computed here"
        self._warnings.warn(
            reason, now, f"Request {receiving.request_id!r} got no KV{source} and {fate}", detail
        )

    def _report_miss(self, receiving: _Receiving) -> None:
        self.reports[receiving.request_id] = (
            LoadResult.FAILED if receiving.phase is RecvPhase.DOOMED else LoadResult.RECOMPUTE
        )
        del self.requests[receiving.request_id]

    def _set_quarantine(self, ask: int, blocks: tuple[int, ...]) -> None:
        before = self.quarantine.pop(ask, ())
        if blocks:
            self.quarantine[ask] = blocks
        if blocks or before:
            self.scheduling.pins.pin(blocks)
            self.scheduling.pins.unpin(before)
            self.scheduling.stats.add(Metric.QUARANTINED, sum(map(len, self.quarantine.values())))
