"""The engines of one side, and the choice among them. No I/O, and time is an argument."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from nixl_connector.router.engine import Engine, Rank, State
from nixl_connector.router.prefixes import Prompt

logger = logging.getLogger(__name__)

# A rank that has a prompt's prefix gets it unless its load exceeds the least by more than this. Prefills wait
# for each other, but decodes share their steps.
EXTRA_LOAD_SHARE = 0.25
EXTRA_LEGS = {"prefill": 1, "decode": 4}
# A prefix that saves less, such as a short system prompt, would only make requests crowd together.
MIN_PREFIX_SHARE = 0.1
SHAKY_FOR_S = 5.0


@dataclass(frozen=True)
class Affinity:
    """What draws a request to a rank, load permitting."""

    prompt: Prompt | None = None
    home: Rank | None = None

    def of(self, rank: Rank) -> float:
        if rank is self.home:
            return 1.0
        share = self.prompt.share_of(rank.prefixes.pieces_of(self.prompt)) if self.prompt else 0.0
        return share if share >= MIN_PREFIX_SHARE else 0.0


class Pool:
    def __init__(self, side: str, dp_size: int | None) -> None:
        self.side = side
        self._dp_size = dp_size
        self._engines: dict[str, Engine] = {}

    @property
    def engines(self) -> list[Engine]:
        return list(self._engines.values())

    def update(self, urls: Collection[str]) -> None:
        """Adds the engines that are new, drains those that are not listed, and forgets the drained."""
        for url in urls:
            if url not in self._engines:
                self._engines[url] = Engine(self.side, url, self._dp_size)
        for engine in self.engines:
            if engine.is_draining != (is_unlisted := engine.url not in urls):
                engine.is_draining = is_unlisted
                logger.info("%s is %s", engine, "draining" if is_unlisted else "listed again")
            if engine.is_draining and not engine.in_flight:
                logger.info("%s has drained, and is removed", engine)
                del self._engines[engine.url]

    def pick(self, affinity: Affinity, avoid: Collection[Engine] = ()) -> Rank | None:
        """Picks a rank. One that fails at once is a last resort, but one that would hang is never picked."""
        states = [State.UP, State.FAILING, State.DOWN]
        if self.side == "decode":  # No other engine can stand in, and the step may only be very long.
            states.append(State.STUCK)
        ranks = next(filter(None, (self._ranks(state, avoid) for state in states)), None)
        return self._choose(ranks, affinity) if ranks else None

    def pick_for_retry(self, affinity: Affinity, failed: Collection[Engine], now: float) -> Rank | None:
        """A request has few tries, so it also keeps away from where others have just failed."""
        shaky = [engine for engine in self._engines.values() if now - engine.faulted_at < SHAKY_FOR_S]
        avoid = [*failed, *shaky]
        return self.pick(affinity, avoid if self.has_one_up(avoid) else failed)

    def pick_for_trial(self, now: float) -> Rank | None:
        """Picks a rank of a failing engine, if one is due to be tried again."""
        for engine in self._engines.values():
            if engine.state is State.FAILING and engine.failures.take_trial(now):
                return self._choose(engine.ranks, Affinity())
        return None

    def has_one_up(self, avoid: Collection[Engine] = ()) -> bool:
        return bool(self._ranks(State.UP, avoid))

    def has_one_healthy(self) -> bool:
        """Whether any has a good /health and makes progress, though it may be failing requests."""
        return self.has_one_up() or bool(self._ranks(State.FAILING, ()))

    def _ranks(self, state: State, avoid: Collection[Engine]) -> list[Rank]:
        engines = (engine for engine in self._engines.values() if engine not in avoid)
        return [rank for engine in engines for rank in engine.ranks if rank.state is state]

    def _choose(self, ranks: list[Rank], affinity: Affinity) -> Rank:
        """The most attractive of those with room, or else the least loaded, taking turns among equals."""
        limit = min(len(rank.legs) for rank in ranks) * (1 + EXTRA_LOAD_SHARE) + EXTRA_LEGS[self.side]
        return min(
            (rank for rank in ranks if len(rank.legs) <= limit),
            key=lambda rank: (-affinity.of(rank), len(rank.legs), rank.sent_at),
        )
