"""What the router knows of one engine and of its ranks. No I/O, and time is an argument."""

import enum
import logging
from dataclasses import dataclass, field
from typing import Protocol

from nixl_connector.router.bodies import Ticket
from nixl_connector.router.prefixes import Prefixes

logger = logging.getLogger(__name__)

RANK_HEADER = "x-data-parallel-rank"
MAX_FAILURES_IN_A_ROW = 3
FIRST_TRIAL_S = 1.0
MAX_BETWEEN_TRIALS_S = 30.0


class State(enum.StrEnum):
    UP = enum.auto()
    DRAINING = enum.auto()  # It has left the list of engines, and finishes what it has.
    FAILING = enum.auto()  # Its /health is good, but it fails requests.
    DOWN = enum.auto()  # It refuses connections, or its /health reports an error.
    SILENT = enum.auto()  # It does not answer at all.
    STUCK = enum.auto()  # Its API server answers, but its engine core makes no progress.


class Wait(Protocol):
    """A leg, as its rank sees it."""

    @property
    def has_begun(self) -> bool: ...

    @property
    def is_streaming(self) -> bool: ...

    def give_up(self, cause: str) -> None: ...


@dataclass(eq=False)
class Rank:
    """One data-parallel rank of an engine: what a leg is sent to."""

    engine: "Engine"
    index: int
    legs: set[Wait] = field(default_factory=set)  # Those in flight, which are its load.
    sent_at: float = float("-inf")  # When it got its last leg.
    early_ticket: Ticket | None = None
    prefixes: Prefixes = field(default_factory=Prefixes)
    quiet_since: float | None = None  # Since when it has owed output, and given no sign of life.
    is_stuck: bool = False
    authorization: str | None = None  # Of a request that it was sent, for `stalls` to probe it with.

    @property
    def state(self) -> State:
        engine = self.engine
        if engine.is_draining:
            return State.DRAINING
        if engine.health is not State.UP:
            return engine.health
        if self.is_stuck:
            return State.STUCK
        return State.FAILING if engine.failures.are_too_many else State.UP

    @property
    def headers(self) -> dict[str, str]:
        return {RANK_HEADER: str(self.index)} if len(self.engine.ranks) > 1 else {}

    def note_request(self, now: float, authorization: str | None) -> None:
        if self.quiet_since is None:
            self.quiet_since = now
        if self.authorization is None:
            self.authorization = authorization

    def note_output(self, now: float, authorization: str | None) -> None:
        self.authorization = authorization  # It is known to be good.
        self.engine.output_at, self.engine.is_paused = now, False
        self.note_life(now)

    def note_answer(self, status: int, authorization: str | None) -> None:
        """A client that hangs up settles nothing, or impatient clients would hide that the rank is stuck."""
        if status in (401, 403) and authorization == self.authorization:
            self.authorization = None
        if not self.legs and not self.is_stuck:
            self.quiet_since = None

    def note_life(self, now: float) -> None:
        if self.is_stuck:
            logger.info("%s makes progress again", self.engine)
        self.is_stuck = False
        self.quiet_since = now if self.legs else None


class Failures:
    """An engine's failures in a row, and when it may next be tried if they are too many."""

    def __init__(self) -> None:
        self._count = 0
        self._first_at = 0.0
        self._served_from = float("-inf")  # When the newest leg that it has served was sent.
        self._pause_s = FIRST_TRIAL_S
        self._trial_at = 0.0

    @property
    def are_too_many(self) -> bool:
        return self._count >= MAX_FAILURES_IN_A_ROW

    def add(self, at: float) -> None:
        """One can be reported long after it, and is ignored if the engine has served a newer leg by then."""
        if at < self._served_from:
            return
        if not self._count:
            self._first_at = at
        if not self.are_too_many:
            self._pause_s, self._trial_at = FIRST_TRIAL_S, at + FIRST_TRIAL_S
        self._count += 1

    def note_success(self, sent_at: float) -> None:
        self._served_from = max(self._served_from, sent_at)
        # An engine that shuts down fails each new request while it finishes the old ones.
        if not self.are_too_many or sent_at >= self._first_at:
            self._count = 0

    def take_trial(self, now: float) -> bool:
        """Whether a request may go to the engine now, to find out if it has recovered."""
        if now < self._trial_at:
            return False
        self._pause_s = min(2 * self._pause_s, MAX_BETWEEN_TRIALS_S)
        self._trial_at = now + self._pause_s
        return True


class Engine:
    """One vLLM API server."""

    def __init__(self, side: str, url: str, dp_size: int | None) -> None:
        self.side = side
        self.url = url
        self.given_dp_size = dp_size
        self.dp_size = dp_size  # None until given or seen.
        self.ranks = [Rank(self, index) for index in range(dp_size or 1)]
        self.health = State.DOWN  # UP, DOWN or SILENT.
        self.reason = "not asked yet"
        self.is_draining = False
        self.is_paused = False  # As far as we know.
        self.failures = Failures()
        self.total_failures = 0
        self.faulted_at = float("-inf")  # When a leg last failed here, whoever was to blame.
        self.output_at = float("-inf")

    def __str__(self) -> str:
        return f"{self.side} engine {self.url}"

    @property
    def state(self) -> State:
        states = [rank.state for rank in self.ranks]
        return State.STUCK if State.STUCK in states else states[0]

    @property
    def in_flight(self) -> int:
        return sum(len(rank.legs) for rank in self.ranks)

    def mark_up(self, seen_dp_size: int | None) -> None:
        self.dp_size = self.given_dp_size or seen_dp_size or self.dp_size
        count = self.dp_size or 1
        for rank in self.ranks[count:]:  # Nothing will watch their legs any more.
            for leg in rank.legs:
                leg.give_up("its rank is gone")
        self.ranks = self.ranks[:count] + [Rank(self, index) for index in range(len(self.ranks), count)]
        self.health, self.reason = State.UP, ""
        logger.info("%s is up%s", self, f" with {count} DP ranks" if count > 1 else "")

    def mark_unhealthy(self, health: State, reason: str) -> None:
        if (health, reason) != (self.health, self.reason):
            logger.warning("%s is %s: %s", self, health, reason)
        self.health, self.reason = health, reason
        self.forget_addresses()

    def mark_exited(self) -> None:
        """Whatever next answers at this address is a new engine, with an empty cache and a clean record."""
        self.failures, self.is_paused, self.dp_size = Failures(), False, self.given_dp_size
        self.forget_prefixes()
        for rank in self.ranks:
            rank.is_stuck, rank.quiet_since = False, None

    def note_failure(self, at: float, cause: str) -> None:
        was_failing = self.failures.are_too_many
        self.failures.add(at)
        self.total_failures += 1
        if self.failures.are_too_many and not was_failing:
            logger.warning("%s is failing, and is left out until a request succeeds there: %s", self, cause)

    def note_success(self, sent_at: float) -> None:
        was_failing = self.failures.are_too_many
        self.failures.note_success(sent_at)
        if was_failing and not self.failures.are_too_many:
            logger.info("%s serves requests again", self)

    def forget_addresses(self) -> None:
        """Drops the early tickets, so that the next request to each rank waits for a real one."""
        for rank in self.ranks:
            rank.early_ticket = None

    def forget_prefixes(self) -> None:
        for rank in self.ranks:
            rank.prefixes = Prefixes()
