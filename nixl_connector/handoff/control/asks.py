"""Asks: the target's record of one attempt each to get a request's KV."""

from dataclasses import dataclass, field
from enum import Enum, auto

from nixl_connector.handoff import commands, wire
from nixl_connector.handoff.control.grants import Load, PartTransfer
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
    request_id: str
    source: RemoteSource
    announce: wire.Announce
    asked_at: float
    heard_at: float
    sent_at: float  # Of the last message that must be repeated until it is answered.
    phase: AskPhase = AskPhase.ASKING
    status: wire.Status | None = None
    complete_at: float | None = None  # When the source had it all, or the ask began if that was later.
    load: Load | None = None  # From when vLLM has allocated blocks.
    receipts: list[tuple[PartTransfer, wire.Receipt]] = field(default_factory=list)  # For the metrics.
    keep_hold: bool = False  # The request will ask again.

    @property
    def id(self) -> int:
        return self.announce.ask

    @property
    def transfers(self) -> dict[int, PartTransfer]:
        return self.load.transfers if self.load is not None else {}

    @property
    def admitted(self) -> wire.Status | None:
        """The source's status, once its request has been scheduled."""
        return self.status if self.status is not None and self.status.stage is wire.Stage.ADMITTED else None

    def hear(self, now: float) -> None:
        self.heard_at = now

    def note_sent(self, now: float) -> None:
        self.sent_at = now

    def take_status(self, status: wire.Status, now: float) -> None:
        self.phase = move(ASK_MOVES, self.phase, AskPhase.LEASED)
        is_complete = status.stage is wire.Stage.ADMITTED and status.ready_tokens >= status.tokens
        if is_complete and self.complete_at is None:
            self.complete_at = self.asked_at if self.status is None else now
        self.status = status

    def start_load(self, command: commands.LoadBlocks, now: float) -> None:
        self.load = Load(command, started_at=now, progress_at=now)

    def add_receipt(self, transfer: PartTransfer, receipt: wire.Receipt) -> None:
        self.receipts.append((transfer, receipt))

    def end(self, *, keep_hold: bool) -> None:
        self.phase = move(ASK_MOVES, self.phase, AskPhase.ENDED)
        self.keep_hold = keep_hold
