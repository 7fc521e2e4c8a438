"""The engines that may be asked for a prefix, and which of them are worth waiting for."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from nixl_connector.fallbacks import Reason, Warnings
from nixl_connector.handoff import wire
from nixl_connector.handoff.control.asks import Asks
from nixl_connector.handoff.control.context import RETRY_S, SILENCE_S, Context
from nixl_connector.handoff.control.remote_sources import RemoteSource, RemoteSources, SourcePhase
from nixl_connector.log import log
from nixl_connector.trust import Address

MAX_ASKED = 32
# A peer that has missed a deadline is left alone for twice as long each time, up to this.
MAX_REST_S = 5.0
_FIRST_REST_S = 0.05
# The time between two more measurements of a link that seems too slow. It doubles from one to the other.
FIRST_MEASURE_GAP_S, MAX_MEASURE_GAP_S = 5.0, 600.0
WARN_AFTER_S = 60.0  # A fleet's engines do not all start at once.


@dataclass(slots=True)
class _Lapse:
    rest_s: float
    until: float
    is_over: bool = False  # It has answered a probe in time. Another lapse soon after still doubles the rest.

    def end(self) -> None:
        self.is_over = True


class PrefixPeers:
    def __init__(self, context: Context, sources: RemoteSources, asks: Asks) -> None:
        self._context, self._sources, self._asks = context, sources, asks
        self._listed: frozenset[Address] = frozenset()
        self._own: set[Address] = set()  # Other spellings of this engine's address.
        self.asked: list[Address] = []  # For every prompt.
        self._lapses: dict[Address, _Lapse] = {}
        # Each stands until then, since another attempt to pair would cost that peer's workers time.
        self._refusals: dict[Address, tuple[wire.Refusal, float]] = {}
        # When each link was last measured again, and the gap that is due before the next time.
        self._measured: dict[Address, tuple[float, float]] = {}
        self._warn_at: dict[Address, float] = {}
        self._call_at = float("-inf")
        self._warnings = Warnings()

    def set_listed(self, addresses: Iterable[Address], now: float) -> None:
        before, self._listed = self._listed, frozenset(addresses)
        self._own &= self._listed
        self._choose()
        if len(before) <= MAX_ASKED < len(self._listed - self._own):
            log.warning(
                "prefix_peers has %d engines, of which only %d are asked. In a larger fleet, have the router "
                "name the source.",
                len(self._listed),
                MAX_ASKED,
            )
        self._call(now)

    def is_allowed(self, address: Address) -> bool:
        """For an address that a router has named. Any client could have."""
        return address in self._listed or any(
            address in peers for peers in self._context.settings.allowed_peers
        )

    def reach(self, address: Address, now: float) -> RemoteSource | None:
        """The session with that peer, if it is worth waiting for. It may still be pairing."""
        if address in self._listed and self.has_lapsed(address):
            return None  # `tick` calls it, so that a dead peer costs a request nothing.
        if (source := self._call_one(address, now)) is None:
            return None
        is_usable = source.phase is SourcePhase.PAIRING or source.shares_prefixes
        return source if is_usable and source.stalled_at is None and not self.has_lapsed(address) else None

    def has_lapsed(self, address: Address) -> bool:
        return address in self._lapses and not self._lapses[address].is_over

    def note_lapse(self, address: Address, now: float) -> None:
        """It has missed a deadline. Nothing waits for it again until it has answered a probe in time."""
        if not self.has_lapsed(address) or now >= self._lapses[address].until:
            last = self._lapses.get(address)
            rest_s = _FIRST_REST_S if last is None else min(2 * last.rest_s, MAX_REST_S)
            self._lapses[address] = _Lapse(rest_s, now + rest_s)

    def note_prompt_answer(self, address: Address) -> None:
        if address in self._lapses:
            self._lapses[address].end()

    def note_welcome(self, address: Address) -> None:
        self._lapses.pop(address, None)
        self._refusals.pop(address, None)

    def note_refusal(self, address: Address, refusal: wire.Refusal, now: float) -> None:
        self._refusals[address] = refusal, now + SILENCE_S
        if refusal.is_own and address in self._listed:
            self._own.add(address)
            self._choose()

    def measure_again(self, source: RemoteSource, now: float) -> None:
        """Pair afresh. The link may only have been busy, as when all a new replica's peers measure it."""
        address = source.address
        measured_at, gap_s = self._measured.get(address, (now, 0))
        is_in_use = self._asks.count_open(source) or self._asks.is_unsettled(source)
        if source.shares_prefixes and not is_in_use and now >= measured_at + gap_s:
            self._measured[address] = now, min(2 * gap_s or FIRST_MEASURE_GAP_S, MAX_MEASURE_GAP_S)
            source.retire()
            self.note_lapse(address, now)  # So that no look-up waits for the pairing.
            self._call_one(address, now)

    def due_for_probe(self, now: float) -> list[RemoteSource]:
        """A peer that still owes us a write has a stuck worker, however promptly it answers."""
        due = (address for address, lapse in self._lapses.items() if not lapse.is_over and now >= lapse.until)
        sources = filter(None, map(self._sources.current, due))
        return [
            source for source in sources if source.shares_prefixes and not self._asks.is_unsettled(source)
        ]

    def count_ready(self) -> int:
        return sum(map(self._is_ready, self.asked))

    def tick(self, now: float) -> None:
        if now >= self._call_at:
            self._call(now)
        for address, lapse in list(self._lapses.items()):
            is_forgiven = lapse.is_over and now >= lapse.until + MAX_REST_S
            if is_forgiven or not (address in self._listed or self._sources.at(address)):
                del self._lapses[address]
        self._measured = {
            address: last for address, last in self._measured.items() if self._sources.at(address)
        }
        for address, (_, until) in list(self._refusals.items()):
            if now >= until and address not in self.asked:
                del self._refusals[address]

    def _choose(self) -> None:
        def order(address: Address) -> bytes:  # Each engine has its own, so that every peer is asked by some.
            return hashlib.sha256(f"{self._context.info.engine} {address}".encode()).digest()

        self.asked = sorted(self._listed - self._own, key=order)[:MAX_ASKED]
        self._warn_at = {address: at for address, at in self._warn_at.items() if address in self.asked}

    def _is_ready(self, address: Address) -> bool:
        source = self._sources.current(address)
        return source is not None and source.shares_prefixes and not self.has_lapsed(address)

    def _call(self, now: float) -> None:
        """Pair ahead of any request, and again after a peer's restart."""
        self._call_at = now + RETRY_S
        for address in self.asked:
            source = self._call_one(address, now)
            if self._is_ready(address):
                self._warn_at.pop(address, None)
            elif now >= self._warn_at.setdefault(address, now + WARN_AFTER_S):
                self._warn_at[address] = float("inf")
                self._warn(address, source, now)

    def _call_one(self, address: Address, now: float) -> RemoteSource | None:
        is_refused = address in self._refusals and now < self._refusals[address][1]
        return None if is_refused or address in self._own else self._sources.reach(address, now, to_ask=False)

    def _warn(self, address: Address, source: RemoteSource | None, now: float) -> None:
        what = f"No prefixes come from {address}, which prefix_peers lists"
        if address in self._refusals:
            refusal = self._refusals[address][0]
            self._warnings.warn(refusal.reason, now, what, refusal.detail)
        elif source is not None and source.phase is SourcePhase.REFUSED:
            self._warnings.warn(source.refusal[0], now, what, source.refusal[1])
        elif source is not None and source.phase is SourcePhase.OPEN and not source.shares_prefixes:
            log.warning("%s. Give it share_prefixes and prefix caching, or take it off the list.", what)
        elif source is not None and source.phase is SourcePhase.OPEN:
            log.warning("%s. It is stuck, or slower to answer than prefix_lookup_timeout.", what)
        else:
            self._warnings.warn(Reason.UNREACHABLE, now, what)
