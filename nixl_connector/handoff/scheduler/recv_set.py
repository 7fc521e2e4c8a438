"""The recv set: the requests whose KV is to come from a source, and what vLLM must be told about each.

Every load that vLLM has allocated blocks for ends in exactly one result, whatever happens to its request.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from nixl_connector.fallbacks import Declined, Reason, Warnings
from nixl_connector.handoff import commands
from nixl_connector.handoff.commands import AskOutcome, Tables
from nixl_connector.handoff.links import LINK_TOKENS, Links
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.phases import move
from nixl_connector.handoff.scheduler.load_window import LoadWindow
from nixl_connector.handoff.scheduler.pins import Pins
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.handoff.ticket import NO_HOLD, Ticket
from nixl_connector.metrics import Metric, Stats
from nixl_connector.trust import Address

MAX_ATTEMPTS = 16
_USUAL_BETWEEN_TURNS = (Reason.MISMATCH, Reason.EVICTED, Reason.EXPIRED, Reason.UNKNOWN)
# The source has let the hold go, and may still have its blocks in the prefix cache.
_LAPSED = (Reason.EVICTED, Reason.EXPIRED, Reason.UNKNOWN, Reason.STALLED)
_OUR_OWN_DOING = (Reason.RESET, Reason.WEIGHTS, Reason.STALLED)


class LoadResult(Enum):
    LOADED = auto()
    # Free the blocks and look the request up again, under either failure policy. A request that will ask
    # again gets this too, as does one that was aborted.
    RECOMPUTE = auto()
    FAILED = auto()  # Answer the client with an error.


class RecvPhase(Enum):
    ASKING = auto()
    AVAILABLE = auto()  # The source has said how much it can supply.
    LOADING = auto()  # vLLM has allocated the blocks, and waits for a result.
    MISSED = auto()  # To be computed here.
    DOOMED = auto()  # To fail. vLLM can fail only a load, so the request gets one that ends at once.


_ASK_AGAIN_OR_MISS = {RecvPhase.ASKING, RecvPhase.MISSED, RecvPhase.DOOMED}
RECV_MOVES = {
    RecvPhase.ASKING: {RecvPhase.AVAILABLE, RecvPhase.LOADING, *_ASK_AGAIN_OR_MISS},
    RecvPhase.AVAILABLE: {RecvPhase.LOADING, *_ASK_AGAIN_OR_MISS},
    RecvPhase.LOADING: _ASK_AGAIN_OR_MISS,
    RecvPhase.MISSED: set(),
    RecvPhase.DOOMED: set(),
}


@dataclass(frozen=True, slots=True)
class RecvSpec:
    """What a request wants from a source."""

    prompt: Prompt
    tokens: int
    required: bool  # A miss is an error, under `kv_load_failure_policy: fail`.
    least_tokens: int = 1  # Fewer are not worth a load.
    adapter: int | None = None
    any_weights: bool = True  # KV of any version will do.
    is_earlier_turn: bool = False  # A conversation's KV, which the source may well have let go.
    links: Links | None = None  # With `share_prefixes`.

    def weights_of_prefix(self, ours: Weights) -> str | None:
        """Links leave it to the version to tell two adapters of one name apart."""
        return None if self.any_weights and self.prompt.alias_scope is None else ours.version(self.adapter)


@dataclass(slots=True, eq=False)
class Recv:
    request_id: str
    spec: RecvSpec
    ticket: Ticket | None  # May be None if the request missed before it could ask.
    phase: RecvPhase = RecvPhase.ASKING
    ask: int = -1
    attempts: int = 0
    was_stalled: bool = False  # This engine held up an earlier attempt.
    was_cut_off: bool = False  # One ended with the connection, in mid-prefill.
    must_fail: bool = False  # Whatever the policy. The engine ends it, without a load.
    tokens: int = 0  # How many the source can supply. Before it answers this is a guess, or 0 for unknown.
    weights: str = ""  # Of the KV on offer.
    local_tokens: int = 0  # The request's hit in the prefix cache.
    source_hit_tokens: int | None = None  # Its hit in the source's, if the source has said.
    blocks: list[int] = field(default_factory=list)  # Those being loaded.
    reason: Reason | None = None  # Why it missed.
    detail: str = ""
    is_for_prefix: bool = False  # It asks the source's prefix cache, and not for a hold.
    lapse: commands.AskEnded | None = None  # If it does so because its ticket's hold was gone: that miss.
    worth_s: float = float("inf")
    report: commands.AskReport | None = None  # On its last ask, once that has ended.

    @property
    def is_optional(self) -> bool:
        """Nothing was promised, so a miss is no fallback."""
        return self.is_for_prefix and self.lapse is None

    @property
    def is_cache_hit(self) -> bool:
        """Whether the client is to count what it loads as cached, which a hand-off is not."""
        return self.is_optional or self.spec.is_earlier_turn

    @property
    def is_usual_miss(self) -> bool:
        """Whether it has missed what the source was free to let go, so that nothing is at fault."""
        if self.is_optional and self.reason is not None:
            return Declined.of(self.reason) not in (Declined.FAILED, Declined.TIMEOUT)
        return self.spec.is_earlier_turn and self.reason in _USUAL_BETWEEN_TURNS

    def take_report(self, ended: commands.AskEnded) -> None:
        self.report = ended.report

    def may_turn_to_prefix(self, ended: commands.AskEnded) -> bool:
        links, ticket = self.spec.links, self.ticket
        if links is None or ticket is None or min(links.tokens, self.spec.tokens) < LINK_TOKENS:
            return False
        is_lapse = ended.outcome is AskOutcome.MISSED and ended.reason in _LAPSED and not self.is_for_prefix
        # Our own router follows an early ticket's miss with the real one, which can tell of missing media.
        return is_lapse and (ticket.is_only or not ticket.is_early)

    def turn_to_prefix(self, ended: commands.AskEnded) -> None:
        self.is_for_prefix, self.lapse = True, ended

    def start_over(self, ended: commands.AskEnded) -> None:
        self.was_stalled = ended.was_stalled
        self.was_cut_off |= ended.reason is Reason.PEER_LOST
        self.phase = move(RECV_MOVES, self.phase, RecvPhase.ASKING)
        self.tokens, self.blocks = 0, []

    def open_ask(self, ask: int, ours: Weights) -> commands.OpenAsk:
        assert self.ticket is not None
        # Waiting for the source's answer would cost a whole engine step. So the first attempt believes a
        # ticket whose length fits, and vLLM allocates at once. A wrong guess costs only another attempt.
        fits = not self.ticket.is_early and self.ticket.prompt_tokens == len(self.spec.prompt.token_ids)
        self.tokens = self.spec.tokens if (fits or self.is_for_prefix) and not self.attempts else 0
        self.ask = ask
        self.attempts += 1
        spec, links = self.spec, self.spec.links if self.is_for_prefix else None
        weights = None if spec.any_weights else ours.version(spec.adapter)
        return commands.OpenAsk(
            ask,
            self.request_id,
            self.ticket,
            spec.prompt,
            spec.tokens,
            spec.weights_of_prefix(ours) if self.is_for_prefix else weights,
            self.was_stalled,
            links,
            self.worth_s,
        )

    def take_answer(self, available: commands.KVAvailable) -> None:
        self.tokens, self.weights = min(available.tokens, self.spec.tokens), available.weights
        self.source_hit_tokens = None if self.is_for_prefix else available.hit_tokens
        self.was_cut_off = False
        if self.phase is RecvPhase.ASKING:
            self.phase = move(RECV_MOVES, self.phase, RecvPhase.AVAILABLE)

    def match(self, local_tokens: int) -> int | None:
        # With nothing to load, an early ticket still waits to hear what usage to report to the client.
        is_early = self.ticket is not None and self.ticket.is_early and not self.is_for_prefix
        lacks_usage = self.phase is RecvPhase.ASKING and is_early
        if self.spec.tokens - local_tokens < self.spec.least_tokens and not lacks_usage:
            return 0
        self.local_tokens = local_tokens
        if self.phase is RecvPhase.ASKING and not self.tokens:
            return None
        lacking = self.tokens - local_tokens
        return lacking if lacking >= self.spec.least_tokens else 0

    def load(self, tables: Tables) -> None:
        self.phase = move(RECV_MOVES, self.phase, RecvPhase.LOADING)
        self.blocks = [block for table in tables for block in table if block != commands.NULL_BLOCK]

    def miss(self, reason: Reason, detail: str, *, lacks_media: bool = False) -> None:
        ticket, fails = self.ticket, self.spec.required and reason.is_failure
        if ticket is not None and ticket.is_only:
            # The router may have been wrong, and the client is not to pay for that. But once the prefill leg
            # has failed, the client gets that error, and not before we have answered.
            has_died = fails and self.was_cut_off and reason is Reason.UNREACHABLE
            self.must_fail = ticket.needs_prefill and (has_died or reason is Reason.REJECTED)
            fails = False
        self.must_fail |= lacks_media
        doomed = self.must_fail or fails
        self.phase = move(RECV_MOVES, self.phase, RecvPhase.DOOMED if doomed else RecvPhase.MISSED)
        self.tokens = self.spec.tokens if doomed else 0
        self.reason, self.detail = reason, detail


class RecvWatcher(Protocol):
    """Hears once of each recv's beginning and once of its end, however often it asks. Neither may raise."""

    def recv_began(self, recv: Recv) -> None: ...

    def recv_ended(self, recv: Recv, *, is_loaded: bool) -> None:
        """One that is not loaded has missed, if it has a reason. Otherwise its request no longer wants it."""


class RecvSet:
    def __init__(
        self,
        pins: Pins,
        post: Callable[[commands.Command], None],
        stats: Stats,
        weights: Weights,
        on_news: Callable[[str], None] = lambda request_id: None,
    ) -> None:
        """`on_news` is told of each request for which `match` has returned None, and now would not."""
        self._pins, self._post, self._stats, self._weights = pins, post, stats, weights
        self._on_news = on_news
        self.requests: dict[str, Recv] = {}
        self.results: dict[str, LoadResult] = {}  # Not yet given to vLLM.
        self.quarantine: dict[int, tuple[int, ...]] = {}  # Pinned blocks that a source may write, by ask.
        self._asks: dict[int, Recv] = {}  # Those whose `AskEnded` still matters.
        self._put_off: set[str] = set()  # Looked up, and told to try again.
        self._landed_prefixes: set[str] = set()  # Requests that have loaded one unpromised, and not yet run.
        self.window = LoadWindow()
        self._after_pause: dict[str, Recv] | None = None  # While paused: those that are to ask again.
        self._ask_numbers = itertools.count()
        self._warnings = Warnings()
        self._watchers: list[RecvWatcher] = []

    def add_watcher(self, watcher: RecvWatcher) -> None:
        self._watchers.append(watcher)

    @property
    def is_active(self) -> bool:
        """Whether a result is due, or may fall due without another request."""
        return bool(self._asks or self.results)

    @property
    def awaiting_peers(self) -> int:
        """How many requests can go no further until the control thread has news of them."""
        return len(self._put_off) + len(self.window)

    @property
    def has_idle_prefix(self) -> bool:
        """Whether vLLM knows of a prefix that has landed, and has yet to run its request."""
        return not self._landed_prefixes <= self.results.keys()

    def add(self, request_id: str, spec: RecvSpec, ticket: Ticket) -> None:
        self._ask(self._enter(Recv(request_id, spec, ticket)))

    def add_prefix(self, request_id: str, spec: RecvSpec, source: Address, worth_s: float) -> None:
        """Load a prefix that a peer has offered. It takes the place of a hand-off that has missed."""
        self._ask(self._enter(Recv(request_id, spec, Ticket(source), is_for_prefix=True, worth_s=worth_s)))

    def add_missed(
        self,
        request_id: str,
        spec: RecvSpec,
        reason: Reason,
        detail: str,
        now: float,
        ticket: Ticket | None = None,
    ) -> None:
        self._miss(self._enter(Recv(request_id, spec, ticket)), reason, detail, now)

    def match(self, request_id: str, local_tokens: int) -> int | None:
        """How many tokens to load after those in the prefix cache. None if that is not known yet."""
        if (recv := self.requests.get(request_id)) is None:
            return 0
        tokens = recv.match(local_tokens)
        if (
            tokens
            and recv.ticket
            and not (recv.reason or self.window.admits(request_id, recv.ticket.address))
        ):
            tokens = None
        (self._put_off.add if tokens is None else self._put_off.discard)(request_id)
        return tokens

    def is_put_off(self, request_id: str) -> bool:
        return request_id in self._put_off

    def is_left_to_compute(self, request_id: str) -> bool:
        return request_id not in self.requests or self.requests[request_id].phase is RecvPhase.MISSED

    def may_load(self, request_id: str) -> bool:
        """Whether KV may yet come for the request, or has come and vLLM has yet to hear."""
        return not self.is_left_to_compute(request_id) or request_id in self.results

    def must_fail(self, request_id: str) -> bool:
        return request_id in self.requests and self.requests[request_id].must_fail

    def load(
        self, request_id: str, tokens: int, tables: Tables, starts: dict[int, int], fence: int | None
    ) -> bool:
        """vLLM has allocated for `tokens` matched tokens. Returns False if the request has missed since.

        `starts` has the first token to fill for each group. For one that it lacks, that is the hit's end.
        """
        recv = self.requests[request_id]
        if recv.reason is not None:
            self._give_up_load(recv)
            return False
        recv.load(tables)
        assert recv.ticket is not None
        self.window.begin(request_id, recv.ticket.address)
        start = recv.local_tokens
        self._post(commands.LoadBlocks(recv.ask, fence, start, start + tokens, tables, starts))
        return True

    def remove(self, request_id: str) -> None:
        """The request has finished, or goes ahead without a load. Its source is released at once."""
        recv = self.requests.pop(request_id, None)
        self._put_off.discard(request_id)
        self._landed_prefixes.discard(request_id)
        if recv is not None:
            self._leave_window(recv)
            if recv.phase in (RecvPhase.ASKING, RecvPhase.AVAILABLE):
                self._tell_end(recv)
        if self._after_pause:
            self._after_pause.pop(request_id, None)
        if recv is not None and recv.ask in self._asks:
            self._post(commands.CancelAsk(recv.ask))
            if recv.phase is not RecvPhase.LOADING:
                del self._asks[recv.ask]

    def end_step(self) -> None:
        for request_id in self.window.take_next():
            self._note_news(request_id)

    def pause(self) -> None:
        """The control thread lets go of a paused engine's asks, so none is opened again until `resume`."""
        self._after_pause = {}

    def resume(self) -> None:
        due, self._after_pause = self._after_pause or {}, None
        for recv in due.values():
            self._ask(recv)

    def discard_all(self, reason: Reason, now: float) -> None:
        """Give up every hand-off without waiting for the control thread. The requests are computed here."""
        for recv in list(self._asks.values()):
            self._post(commands.CancelAsk(recv.ask))
            # Until the control thread says which of the blocks can still be written, all of them can.
            self._set_quarantine(recv.ask, tuple(recv.blocks))
            self._end(commands.AskEnded(recv.ask, AskOutcome.MISSED, reason), now)
        for request_id, result in self.results.items():
            if result is LoadResult.LOADED:
                self.results[request_id] = LoadResult.RECOMPUTE
                if request_id not in self._landed_prefixes:
                    self._stats.add(Metric.FALLBACKS, label=reason.value)
                self._landed_prefixes.discard(request_id)

    def note_taken_back(self, landed: int, reason: Reason) -> None:
        """The engine has freed every load that it knew to have succeeded. Only a hand-off's is a fallback."""
        if (hand_offs := landed - len(self._landed_prefixes)) > 0:
            self._stats.add(Metric.FALLBACKS, hand_offs, reason.value)
        self._landed_prefixes.clear()

    def end_quarantine(self) -> None:
        """No source can reach the cache any more."""
        for ask in list(self.quarantine):
            self._set_quarantine(ask, ())

    def take_event(
        self, event: commands.KVAvailable | commands.AskEnded | commands.QuarantineShrunk, now: float
    ) -> None:
        if isinstance(event, commands.QuarantineShrunk):
            self._set_quarantine(event.ask, event.blocks)
        elif isinstance(event, commands.AskEnded):
            self._set_quarantine(event.ask, event.quarantined)
            if event.to_accept is not None:
                self._post(commands.Accepted(event.to_accept))
            self._end(event, now)
        elif event.ask in self._asks:
            self._asks[event.ask].take_answer(event)
            self._note_news(self._asks[event.ask].request_id)

    def take_results(self, *kinds: LoadResult) -> dict[str, LoadResult]:
        taken = {request_id: result for request_id, result in self.results.items() if result in kinds}
        for request_id in taken:
            del self.results[request_id]
        return taken

    def _enter(self, recv: Recv) -> Recv:
        self.requests[recv.request_id] = recv
        for watcher in self._watchers:
            watcher.recv_began(recv)
        return recv

    def _tell_end(self, recv: Recv, *, is_loaded: bool = False) -> None:
        for watcher in self._watchers:
            watcher.recv_ended(recv, is_loaded=is_loaded)

    def _ask(self, recv: Recv) -> None:
        command = recv.open_ask(next(self._ask_numbers), self._weights)
        self._asks[command.ask] = recv
        self._post(command)

    def _ask_again(self, recv: Recv) -> None:
        if self._after_pause is None:
            self._ask(recv)
        else:
            self._after_pause[recv.request_id] = recv

    def _leave_window(self, recv: Recv) -> None:
        if recv.ticket is not None:
            self.window.leave(recv.request_id, recv.ticket.address)

    def _note_news(self, request_id: str) -> None:
        if request_id in self._put_off:
            self._put_off.remove(request_id)
            self._on_news(request_id)

    def _end(self, ended: commands.AskEnded, now: float) -> None:
        if (recv := self._asks.pop(ended.ask, None)) is None:
            return
        request_id, was_loading = recv.request_id, recv.phase is RecvPhase.LOADING
        is_retried = ended.outcome is AskOutcome.ASK_AGAIN and recv.attempts < MAX_ATTEMPTS
        is_lapse = recv.may_turn_to_prefix(ended)
        recv.take_report(ended)
        self._leave_window(recv)
        if self.requests.get(request_id) is not recv:
            # It was aborted while it loaded, and vLLM waits for a result before it frees the blocks.
            self.results[request_id] = LoadResult.RECOMPUTE
            self._tell_end(recv)
        elif ended.outcome is AskOutcome.LOADED:
            self.results[request_id] = LoadResult.LOADED
            if self._weights.accept(recv.weights, recv.spec.adapter):
                self._stats.add(Metric.STALE)
            if recv.is_for_prefix:
                self._stats.add(Metric.PREFIX_LOADED, recv.tokens - recv.local_tokens)
            if recv.is_optional:
                self._landed_prefixes.add(request_id)
            del self.requests[request_id]
            self._tell_end(recv, is_loaded=True)
        elif is_retried or is_lapse:
            if is_lapse:
                recv.turn_to_prefix(ended)
            if was_loading:
                self.results[request_id] = LoadResult.RECOMPUTE
            recv.start_over(ended)
            self._ask_again(recv)
        else:
            if recv.lapse is not None and ended.reason not in _OUR_OWN_DOING:
                ended = recv.lapse
            self._miss(recv, ended.reason or Reason.INTERNAL, ended.detail, now, ended.lacks_media)
            if was_loading:
                self._give_up_load(recv)

    def _miss(self, recv: Recv, reason: Reason, detail: str, now: float, lacks_media: bool = False) -> None:
        if reason is Reason.UNKNOWN and recv.ticket is not None and recv.ticket.hold == NO_HOLD:
            reason = Reason.NOT_HELD
        recv.miss(reason, detail, lacks_media=lacks_media)
        self._tell_end(recv)
        self._note_news(recv.request_id)
        if recv.is_optional:
            self._decline(recv, reason, detail, now)
            return
        self._stats.add(Metric.FALLBACKS, label=reason.value)
        if recv.is_usual_miss:
            return
        if reason.is_failure:
            self._stats.add(Metric.FAILED)
        if reason is Reason.EXPIRED:
            self._stats.add(Metric.DECLINED)
        source = f" from {recv.ticket.address}" if recv.ticket else ""
        fate = "fails" if recv.phase is RecvPhase.DOOMED else "is computed here"
        self._warnings.warn(reason, now, f"Request {recv.request_id!r} got no KV{source} and {fate}", detail)

    def _decline(self, recv: Recv, reason: Reason, detail: str, now: float) -> None:
        assert recv.ticket is not None
        declined = Declined.of(reason)
        self._stats.add(Metric.PREFIX_DECLINED, max(0, recv.spec.tokens - recv.local_tokens), declined.value)
        if declined is Declined.FAILED:
            self._warnings.warn(reason, now, f"A prefix from {recv.ticket.address} is computed here", detail)

    def _give_up_load(self, recv: Recv) -> None:
        is_doomed = recv.phase is RecvPhase.DOOMED
        self.results[recv.request_id] = LoadResult.FAILED if is_doomed else LoadResult.RECOMPUTE
        del self.requests[recv.request_id]

    def _set_quarantine(self, ask: int, blocks: tuple[int, ...]) -> None:
        before = self.quarantine.pop(ask, ())
        if blocks:
            self.quarantine[ask] = blocks
        if blocks or before:
            self._pins.pin(blocks)
            self._pins.unpin(before)
            self._stats.add(Metric.QUARANTINED, sum(map(len, self.quarantine.values())))
