"""Asks: the target's record of one attempt each to get a request's KV."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from nixl_connector.handoff import commands, wire
from nixl_connector.handoff.control.grants import Load
from nixl_connector.handoff.control.remote_sources import RemoteSource
from nixl_connector.handoff.phases import move


class AskPhase(Enum):
    ASKING = auto()  # No answer yet.
    LEASED = auto()
    ENDED = auto()  # The scheduler has been told. Stays until nothing can be written for it.


ASK_MOVES = {
    AskPhase.ASKING: {AskPhase.LEASED, AskPhase.ENDED},
    AskPhase.LEASED: {AskPhase.LEASED, AskPhase.ENDED},
    AskPhase.ENDED: set(),  # So the scheduler hears of its end exactly once.
}


@dataclass(slots=True, eq=False)
class Ask:
    command: commands.OpenAsk
    source: RemoteSource
    announce: wire.Announce
    asked_at: float
    heard_at: float
    sent_at: float  # Of its last `Announce`.
    phase: AskPhase = AskPhase.ASKING
    status: wire.Status | None = None
    complete_at: float | None = None  # When the source had it all, or the ask began if that was later.
    load: Load | None = None  # From when vLLM has allocated blocks.
    # It only keeps the hold until the scheduler sees the request, and the scheduler hears nothing of it.
    is_placeholder: bool = False
    told_weights: str | None = None  # Of the KV that the scheduler knows to be on offer.
    close: wire.Close | None = None  # From when it has ended.

    @property
    def id(self) -> int:
        return self.announce.ask

    @property
    def request_id(self) -> str:
        return self.command.request_id

    @property
    def is_for_prefix(self) -> bool:
        return self.command.links is not None

    @property
    def loading_ranks(self) -> set[int]:
        """The workers whose memory may yet be written for it."""
        return self.load.loading_ranks if self.load is not None else set()

    @property
    def admitted(self) -> wire.Status | None:
        """The source's status, once its request has been scheduled."""
        return self.status if self.status is not None and self.status.stage is wire.Stage.ADMITTED else None

    @property
    def awaits_prefill(self) -> bool:
        """Whether the source has its leg of the request, and has yet to finish it."""
        status = self.status
        return status is not None and status.stage is not wire.Stage.AWAITED and not status.is_complete

    @property
    def only_waits(self) -> bool:
        """Whether it is renewed with its session, and has no deadline but the session's."""
        return self.phase is AskPhase.LEASED and self.load is None and self.source.takes_samples

    @property
    def silent_since(self) -> float:
        """From when `kv_load_timeout` runs: the source's last answer, or the last progress that it owed."""
        load, status = self.load, self.status
        if load is None or status is None or not load.fence_passed:
            return self.heard_at
        # A prefill can wait through several steps. Its source says whether it steps, unless it is too old to.
        if not load.is_moving and status.step_s is not None:
            return self.heard_at
        return min(self.heard_at, load.progress_at)

    def as_arrival(self) -> commands.Arrived:
        return commands.Arrived(
            self.request_id, self.command.prompt, self.command.tokens, self.command.ticket
        )

    def hear(self, now: float) -> None:
        self.heard_at = now

    def note_sent(self, now: float) -> None:
        self.sent_at = now

    def take_status(self, status: wire.Status, now: float) -> None:
        self.phase = move(ASK_MOVES, self.phase, AskPhase.LEASED)
        if status.is_complete and self.complete_at is None:
            self.complete_at = self.asked_at if self.status is None else now
        self.status = status

    def take_news(self) -> wire.Status | None:
        """The status, if the scheduler has yet to hear of it."""
        if self.is_placeholder or (status := self.admitted) is None or status.weights == self.told_weights:
            return None
        self.told_weights = status.weights
        return status

    def start_load(self, command: commands.LoadBlocks, now: float) -> None:
        if self.only_waits:  # Whatever the source has said since stood for this ask too.
            self.heard_at = self.source.heard_at
        self.load = Load(command, started_at=now, progress_at=now)

    def end(self, *, keep_hold: bool, evictable: bool) -> None:
        self.phase = move(ASK_MOVES, self.phase, AskPhase.ENDED)
        self.close = wire.Close(self.source.session, self.id, keep_hold, evictable, not self.loading_ranks)


class Asks(Mapping[int, Ask]):
    """The asks by id, and by source in the order in which they were opened."""

    def __init__(self) -> None:
        self._by_id: dict[int, Ask] = {}
        self._open: dict[RemoteSource, dict[int, Ask]] = {}
        self._ended: dict[RemoteSource, dict[int, Ask]] = {}
        # Each open one is also in one of these.
        self._loading: dict[RemoteSource, dict[int, Ask]] = {}
        self._turns: dict[RemoteSource, dict[int, Ask]] = {}  # Longest unsampled first.

    def __getitem__(self, ask_id: int) -> Ask:
        return self._by_id[ask_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return len(self._by_id)

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    def open_with(self, source: RemoteSource) -> list[Ask]:
        return list(self._open.get(source, {}).values())

    def ended_with(self, source: RemoteSource) -> list[Ask]:
        return list(self._ended.get(source, {}).values())

    def loading_from(self, source: RemoteSource) -> list[Ask]:
        return list(self._loading.get(source, {}).values())

    def take_sample(self, source: RemoteSource) -> list[Ask]:
        """The asks for a heartbeat to name: all that have blocks, and those others whose turn it is."""
        turns = self._turns.get(source, {})
        sample = list(islice(turns.values(), wire.MAX_SAMPLE))
        for ask in sample:
            turns[ask.id] = turns.pop(ask.id)
        return self.loading_from(source) + sample

    def count_open(self, source: RemoteSource) -> int:
        return len(self._open.get(source, ()))

    def count_ended(self, source: RemoteSource) -> int:
        return len(self._ended.get(source, ()))

    def is_unsettled(self, source: RemoteSource) -> bool:
        """Whether the source may still write for an ask that has ended."""
        return any(ask.loading_ranks for ask in self._ended.get(source, {}).values())

    def enter(self, ask: Ask) -> None:
        self._by_id[ask.id] = self._open.setdefault(ask.source, {})[ask.id] = ask
        self._turns.setdefault(ask.source, {})[ask.id] = ask

    def start_load(self, ask: Ask, command: commands.LoadBlocks, now: float) -> None:
        ask.start_load(command, now)
        _take_out(self._turns, ask)
        self._loading.setdefault(ask.source, {})[ask.id] = ask

    def end(self, ask: Ask, *, keep_hold: bool, evictable: bool) -> None:
        ask.end(keep_hold=keep_hold, evictable=evictable)
        for table in (self._open, self._loading, self._turns):
            _take_out(table, ask)
        self._ended.setdefault(ask.source, {})[ask.id] = ask

    def drop(self, ask: Ask) -> None:
        del self._by_id[ask.id]
        _take_out(self._ended, ask)


def _take_out(by_source: dict[RemoteSource, dict[int, Ask]], ask: Ask) -> None:
    """Take an ask out of a table, if it is in it. No source stays there without an ask."""
    asks = by_source.get(ask.source, {})
    if asks.pop(ask.id, None) and not asks:
        del by_source[ask.source]
