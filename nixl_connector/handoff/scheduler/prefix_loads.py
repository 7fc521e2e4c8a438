"""Decides whether a waiting request loads a prefix from a peer's cache, and if so puts it in the recv set."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nixl_connector.config import Settings
from nixl_connector.fallbacks import Declined
from nixl_connector.handoff import commands
from nixl_connector.handoff.links import LINK_TOKENS, Links
from nixl_connector.handoff.names import DIGEST_BYTES
from nixl_connector.handoff.offers import Leads, Offer
from nixl_connector.handoff.scheduler.recv_set import RecvSet, RecvSpec
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.metrics import Metric, Stats

MAX_PREFIX_LOADS = 8


@dataclass(slots=True)
class _Wish:
    """What a request could use of a peer's cache. It lasts as long as the request, which may be preempted."""

    spec: RecvSpec
    leads: Leads
    found: commands.PrefixFound | None = None
    is_looking: bool = False
    is_settled: bool = False  # It has had its one chance, until it is next preempted.

    def look_up(self, request_id: str, weights: str | None, *, skips_own: bool) -> commands.LookUp:
        assert self.spec.links is not None
        self.found, self.is_looking = None, True
        return commands.LookUp(request_id, self.spec.links, self.spec.tokens, weights, self.leads, skips_own)

    def take_answer(self, found: commands.PrefixFound) -> None:
        if self.is_looking:
            self.found, self.is_looking = found, False

    def settle(self) -> None:
        self.is_looking, self.is_settled = False, True

    def renew(self) -> None:
        self.found, self.is_looking, self.is_settled = None, False, False


class PrefixLoads:
    def __init__(
        self,
        recvs: RecvSet,
        post: Callable[[commands.Command], None],
        stats: Stats,
        weights: Weights,
        settings: Settings,
    ) -> None:
        self._recvs, self._post, self._stats, self._weights = recvs, post, stats, weights
        self._always_loads = settings.always_load_prefixes
        self.wishes: dict[str, _Wish] = {}
        # The input thread enters each request that it looks up, and the scheduler takes it out on seeing it.
        self._ahead: dict[str, _Wish] = {}
        self._ahead_at_last_step: list[str] = []
        self._loads: dict[str, bytes] = {}  # By request: a link of the first tokens that it loads.
        # The requests that `match` has put off, for a look-up and for another's load.
        self._looking: set[str] = set()
        self._in_line: set[str] = set()

    @property
    def awaiting_peers(self) -> int:
        """How many requests can go no further until the control thread has news."""
        self._forget_ended_loads()
        return len(self._looking) + len(self._in_line)

    def is_looking(self, request_id: str) -> bool:
        return request_id in self.wishes and self.wishes[request_id].is_looking

    def look_ahead(self, request_id: str, spec: RecvSpec, leads: Leads) -> None:
        """Unlike the other methods, this one is for the input thread."""
        wish = _Wish(spec, leads)
        command = wish.look_up(request_id, spec.weights_of_prefix(self._weights), skips_own=True)
        self._ahead[request_id] = wish
        self._post(command)

    def add(self, request_id: str, spec: RecvSpec, leads: Leads, *, expects_hand_off: bool) -> Links | None:
        """Returns the links in use. With a hand-off, it looks only once it is left without KV."""
        ahead = self._ahead.pop(request_id, None)
        if ahead is not None and ahead.spec.links is not None and ahead.spec.links.is_of(spec.prompt):
            self.wishes[request_id] = ahead
        else:
            self.wishes[request_id] = _Wish(spec, leads)
            if not expects_hand_off:
                self._look_up(request_id, self.wishes[request_id], skips_own=True)
        return self.wishes[request_id].spec.links

    def take_answer(self, found: commands.PrefixFound) -> None:
        self._looking.discard(found.request_id)
        if (wish := self.wishes.get(found.request_id) or self._ahead.get(found.request_id)) is not None:
            wish.take_answer(found)

    def note_preempted(self, request_id: str) -> None:
        """Ask now. If it had to wait for the answer once it lacks blocks, newer requests would take them."""
        if (wish := self.wishes.get(request_id)) is not None and not (wish.is_looking or wish.found):
            self._look_up(request_id, wish, skips_own=False)

    def match(self, request_id: str, local_tokens: int) -> int | None:
        """How many tokens to load after the local hit. None if that is not known yet."""
        if (wish := self.wishes.get(request_id)) is None:
            return 0
        self._stop_waiting(request_id)
        spec, found = wish.spec, wish.found
        if wish.is_settled or spec.tokens - local_tokens < spec.least_tokens:
            return 0
        # A look-up leaves out what this engine had cached at the time, which may have been evicted since.
        if not wish.is_looking and (found is None or local_tokens + spec.least_tokens <= found.start):
            self._look_up(request_id, wish, skips_own=False)
        if (found := wish.found) is None:
            self._looking.add(request_id)
            return None
        if (offer := found.offer) is None or offer.tokens - local_tokens < spec.least_tokens:
            return 0
        if offer.saved_s(local_tokens) < 0 and not self._always_loads:
            self._stats.add(Metric.PREFIX_DECLINED, offer.tokens - local_tokens, Declined.COST.value)
            wish.settle()
            return 0
        link = local_tokens // LINK_TOKENS * DIGEST_BYTES
        return self._load(request_id, wish, offer, found.links[link : link + DIGEST_BYTES], local_tokens)

    def note_running(self, request_id: str) -> None:
        self._stop_waiting(request_id)
        if (wish := self.wishes.get(request_id)) is not None:
            wish.renew()

    def remove(self, request_id: str) -> None:
        self._stop_waiting(request_id)
        self.wishes.pop(request_id, None)
        self._ahead.pop(request_id, None)

    def end_step(self) -> None:
        """vLLM reads its input before each step. What it has not passed on since the last, it has refused."""
        for request_id in self._ahead_at_last_step:
            self._ahead.pop(request_id, None)
        self._ahead_at_last_step = list(self._ahead)

    def forget_look_ups(self) -> None:
        """The control thread that would have answered them has been replaced."""
        self._ahead.clear()
        self._looking.clear()
        for wish in self.wishes.values():
            wish.renew()

    def _look_up(self, request_id: str, wish: _Wish, *, skips_own: bool) -> None:
        self._post(wish.look_up(request_id, wish.spec.weights_of_prefix(self._weights), skips_own=skips_own))

    def _load(self, request_id: str, wish: _Wish, offer: Offer, link: bytes, local_tokens: int) -> int | None:
        self._forget_ended_loads()
        # A load enters the prefix cache only at its end, so a burst would load one prefix once for each.
        if link in self._loads.values() or len(self._loads) >= MAX_PREFIX_LOADS:
            self._in_line.add(request_id)
            return None
        wish.settle()
        self._loads[request_id] = link
        compute_s = (offer.tokens - local_tokens) * offer.token_s
        worth_s = compute_s if compute_s and not self._always_loads else float("inf")
        self._recvs.add_prefix(request_id, replace(wish.spec, tokens=offer.tokens), offer.source, worth_s)
        return self._recvs.match(request_id, local_tokens)

    def _forget_ended_loads(self) -> None:
        for request_id in [request_id for request_id in self._loads if not self._recvs.may_load(request_id)]:
            del self._loads[request_id]
            self._in_line.clear()

    def _stop_waiting(self, request_id: str) -> None:
        self._looking.discard(request_id)
        self._in_line.discard(request_id)
