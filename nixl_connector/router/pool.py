"""The engines of one side, their health and load, and the choice among them. No I/O."""

import asyncio
import enum
import itertools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nixl_connector.router.bodies import Ticket

logger = logging.getLogger(__name__)


class Health(enum.Enum):
    UP = enum.auto()
    # Refuses connections or reports an error. Trying it costs nothing, so it is the last resort.
    DOWN = enum.auto()
    # Does not answer at all. A request sent there would hang.
    SILENT = enum.auto()


@dataclass(eq=False)
class Rank:
    """One data-parallel rank of an engine: what a leg is sent to."""

    engine: "Engine"
    index: int
    legs: set[object] = field(default_factory=set)  # Those in flight, which are its load.
    picked_turn: int = 0
    early_ticket: Ticket | None = None


class Engine:
    """One vLLM API server."""

    def __init__(self, side: str, url: str, dp_size: int | None) -> None:
        self.side = side
        self.url = url
        self.given_dp_size = dp_size
        self.dp_size = dp_size  # None until given or seen.
        self.ranks = [Rank(self, index) for index in range(dp_size or 1)]
        self.health = Health.DOWN
        self.reason = "not asked yet"
        # A timeout for each pending read from this engine. `health.watch` fires them if it stays silent.
        self.waits: set[asyncio.Timeout] = set()

    def __str__(self) -> str:
        return f"{self.side} engine {self.url}"

    def mark_up(self, seen_dp_size: int | None) -> None:
        self.dp_size = self.given_dp_size or seen_dp_size
        if len(self.ranks) != (self.dp_size or 1):
            self.ranks = [Rank(self, index) for index in range(self.dp_size or 1)]
        self.health, self.reason = Health.UP, ""
        logger.info("%s is up%s", self, f" with {len(self.ranks)} DP ranks" if len(self.ranks) > 1 else "")

    def mark_unhealthy(self, health: Health, reason: str) -> None:
        if (health, reason) != (self.health, self.reason):
            logger.warning("%s is %s: %s", self, health.name.lower(), reason)
        self.health, self.reason = health, reason
        self.forget_addresses()

    def forget_addresses(self) -> None:
        """Drops the early tickets, so that the next request to each rank waits for a real one."""
        for rank in self.ranks:
            rank.early_ticket = None


class Pool:
    def __init__(self, side: str, urls: Sequence[str], dp_size: int | None) -> None:
        self.side = side
        self.engines = [Engine(side, url, dp_size) for url in urls]
        self._turns = itertools.count(1)

    def pick(self, avoid: Collection[Engine] = (), prefer: Rank | None = None) -> Rank | None:
        """Picks a rank, healthy if possible: `prefer`, or the least loaded, taking turns among equals."""
        for health in (Health.UP, Health.DOWN):
            usable = [engine for engine in self.engines if engine.health is health and engine not in avoid]
            ranks = [rank for engine in usable for rank in engine.ranks]
            if ranks:
                chosen = prefer if prefer is not None and prefer in ranks else min(ranks, key=_load)
                chosen.picked_turn = next(self._turns)
                return chosen
        return None

    def count_healthy(self) -> int:
        return sum(engine.health is Health.UP for engine in self.engines)


def _load(rank: Rank) -> tuple[int, int]:
    return len(rank.legs), rank.picked_turn
