"""Look-ups: the target asks all its peers at once how much of a prompt they have cached, and takes the best.

Each ends in one `PrefixFound`. An answer promises nothing: the ask that follows proves what it gets.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from nixl_connector.fallbacks import Declined, Reason, Warnings
from nixl_connector.handoff import commands, wire
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.prefix_index import PrefixIndex
from nixl_connector.handoff.control.prefix_peers import PrefixPeers
from nixl_connector.handoff.control.remote_sources import RemoteSource, RemoteSources
from nixl_connector.handoff.control.timers import Timers
from nixl_connector.handoff.links import LINK_TOKENS
from nixl_connector.handoff.offers import Offer, may_pay
from nixl_connector.metrics import Metric
from nixl_connector.trust import Address

# A peer is asked about the rest only if it has these. So a miss costs the same for a prompt of any length.
FIRST_TOKENS = 4096
TOKEN_ALLOWANCE_S = 5e-7  # Added to a deadline, for hashing the prompt here and walking its blocks there.


@dataclass(slots=True, eq=False)
class _Search:
    command: commands.LookUp
    start: int  # How many tokens this engine has itself.
    token_s: float  # Our own prefill rate, or else the first that a peer reports.
    questions: set[int] = field(default_factory=set)
    offers: list[Offer] = field(default_factory=list)
    refused: tuple[int, Reason] | None = None  # The longest prefix that a peer has and will not serve.
    is_late: bool = False
    _joined: dict[int, bytes] = field(default_factory=dict)

    def links(self, tokens: int) -> bytes:
        """Those from `start` up to `tokens`. Every peer is asked about the same."""
        if tokens not in self._joined:
            self._joined[tokens] = self.command.links.between(self.start, tokens)
        return self._joined[tokens]

    @property
    def best(self) -> Offer | None:
        """All are weighed by one rate, or a peer that has none would always lose."""
        offers = (offer._replace(token_s=self.token_s) for offer in self.offers)
        return max(offers, key=lambda offer: offer.rank(self.start), default=None)

    def note_rate(self, token_s: float) -> None:
        self.token_s = self.token_s or token_s

    def add_question(self, number: int) -> None:
        self.questions.add(number)

    def end_question(self, number: int, *, is_late: bool = False) -> None:
        self.questions.discard(number)
        self.is_late |= is_late

    def consider(self, offer: Offer, refusal: Reason | None) -> None:
        if refusal is not None:
            self.refused = max(self.refused or (0, refusal), (offer.tokens, refusal))
        else:
            self.offers.append(offer)


class _Question(NamedTuple):
    source: RemoteSource
    search: _Search | None = None  # None for a probe.
    tokens: int = 0  # How far it asks.


class LookUps:
    def __init__(
        self, context: Context, sources: RemoteSources, peers: PrefixPeers, own: PrefixIndex
    ) -> None:
        self._context, self._sources, self._peers, self._own = context, sources, peers, own
        self._least_tokens = context.settings.least_optional_tokens
        self._searches: dict[str, _Search] = {}  # By request.
        self._questions: dict[int, _Question] = {}
        # The peers whose link has lost an offer since the last tick.
        self._too_slow: dict[Address, None] = {}
        self._timers: Timers[int] = Timers()
        self._numbers = itertools.count()
        self._warnings = Warnings()

    def __len__(self) -> int:
        return len(self._searches)

    @property
    def due_at(self) -> float:
        """When `expire` has work. A look-up's deadline is shorter than a tick."""
        return self._timers.next_at

    def open(self, command: commands.LookUp, now: float) -> None:
        if command.request_id in self._searches:  # The request ran without its answer, and was preempted.
            return
        start = self._own.estimate(command.links, command.tokens) if command.skips_own else 0
        search = self._searches[command.request_id] = _Search(
            command, start, self._context.prefill_rate.token_s
        )
        lacking, settings = command.tokens - start, self._context.settings
        is_worth_it = settings.always_load_prefixes or may_pay(lacking, search.token_s)
        for address in self._addresses(command, now) if lacking >= self._least_tokens and is_worth_it else ():
            if (source := self._peers.reach(address, now)) is not None:
                self._ask(source, now, search, min(start + FIRST_TOKENS, command.tokens))
        if not search.questions:
            self.abandon(command.request_id, start)

    def abandon(self, request_id: str, start: int = 0) -> None:
        """End a look-up that nobody has been asked about, or whose command has raised."""
        self._searches.pop(request_id, None)
        self._context.io.emit(commands.PrefixFound(request_id, start))

    def welcomed(self, source: RemoteSource) -> None:
        self._peers.note_welcome(source.address)
        if not source.shares_prefixes:
            self.give_up(source)
        for number, question in self._questions.items():
            if question.source is source:
                self._send(number, question)

    def found(self, source: RemoteSource, found: wire.Found, now: float) -> None:
        question = self._questions.get(found.number)
        if question is None or question.source is not source:
            return
        del self._questions[found.number]
        self._timers.cancel(found.number)
        if (search := question.search) is None:
            self._peers.note_prompt_answer(source.address)
            return
        tokens = min(found.tokens, question.tokens) // LINK_TOKENS * LINK_TOKENS
        search.note_rate(found.token_s)
        if tokens - search.start >= self._least_tokens:
            search.consider(Offer(source.address, tokens, found.token_wire_s), found.refusal)
        if found.may_go_on and question.tokens < search.command.tokens and self._is_open(search):
            self._ask(source, now, search, search.command.tokens)
        search.end_question(found.number)
        self._end_if_answered(search)

    def give_up(self, source: RemoteSource) -> None:
        """No answer will come on this session."""
        for number, question in list(self._questions.items()):
            if question.source is source:
                self._drop(number, is_late=False)

    def expire(self, now: float) -> None:
        while (number := self._timers.take_first(now)) is not None:
            self._peers.note_lapse(self._questions[number].source.address, now)
            self._drop(number, is_late=True)

    def tick(self, now: float) -> None:
        self.expire(now)
        self._peers.tick(now)
        for source in self._peers.due_for_probe(now):
            if not self._is_asked(source):
                self._ask(source, now)
        for source in filter(None, map(self._sources.current, self._too_slow)):
            if not self._is_asked(source):
                self._peers.measure_again(source, now)
        self._too_slow.clear()

    def _is_asked(self, source: RemoteSource) -> bool:
        return any(question.source is source for question in self._questions.values())

    def _addresses(self, command: commands.LookUp, now: float) -> list[Address]:
        named, ticketed = command.leads
        hints = [address for address in named if self._peers.is_allowed(address)]
        if stranger := next((address for address in named if address not in hints), None):
            self._context.stats.add(Metric.PREFIX_LOOKUPS, label="untrusted")
            what = f"A router named {stranger} as the source of a prefix, and it was not asked"
            self._warnings.warn(Reason.UNTRUSTED, now, what, "such a hint is unsigned")
        return list(dict.fromkeys([*filter(None, [ticketed]), *hints, *self._peers.asked]))

    def _ask(self, source: RemoteSource, now: float, search: _Search | None = None, tokens: int = 0) -> None:
        number, timeout_s = next(self._numbers), self._context.settings.prefix_lookup_timeout
        question = self._questions[number] = _Question(source, search, tokens)
        self._timers.start(number, now + timeout_s + tokens * TOKEN_ALLOWANCE_S)
        if search is not None:
            search.add_question(number)
        if source.welcome is not None:
            self._send(number, question)

    def _send(self, number: int, question: _Question) -> None:
        session, search = question.source.session, question.search
        if search is None:
            message = wire.LookUp(session, number, 0, b"", 0)
        else:
            links = search.links(question.tokens)
            first_link, weights = search.start // LINK_TOKENS, search.command.weights
            message = wire.LookUp(session, number, first_link, links, question.tokens, weights)
        self._sources.tell(question.source, message)

    def _drop(self, number: int, *, is_late: bool) -> None:
        self._timers.cancel(number)
        if (search := self._questions.pop(number).search) is not None:
            search.end_question(number, is_late=is_late)
            self._end_if_answered(search)

    def _is_open(self, search: _Search) -> bool:
        return self._searches.get(search.command.request_id) is search

    def _end_if_answered(self, search: _Search) -> None:
        command, best, stats = search.command, search.best, self._context.stats
        is_whole = best is not None and command.tokens - best.tokens < max(self._least_tokens, LINK_TOKENS)
        if not self._is_open(search) or (search.questions and not is_whole):
            return
        del self._searches[command.request_id]
        stats.add(Metric.PREFIX_LOOKUPS, label="found" if best else "late" if search.is_late else "none")
        served = search.start if best is None else best.tokens
        if search.refused is not None and search.refused[0] > served:
            stats.add(
                Metric.PREFIX_DECLINED, search.refused[0] - served, Declined.of(search.refused[1]).value
            )
        if (
            best
            and best.is_lost_on_the_link(search.start)
            and not self._context.settings.always_load_prefixes
        ):
            self._too_slow[best.source] = None
        links = b"" if best is None else command.links.between(0, best.tokens)
        self._context.io.emit(commands.PrefixFound(command.request_id, search.start, best, links))
