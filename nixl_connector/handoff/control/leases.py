"""Leases: the source's record of one ask each. A lease keeps its hold alive for as long as it is renewed."""

from dataclasses import dataclass
from enum import Enum, auto

from nixl_connector.handoff import wire
from nixl_connector.handoff.control.holds import Hold
from nixl_connector.handoff.control.remote_targets import RemoteTarget
from nixl_connector.handoff.phases import move


class LeasePhase(Enum):
    AWAITING = auto()  # No hold has the name yet: the request may still be on its way to this engine.
    BOUND = auto()
    ENDED = auto()  # Stays until its last write is over.


LEASE_MOVES = {
    LeasePhase.AWAITING: {LeasePhase.BOUND, LeasePhase.ENDED},
    LeasePhase.BOUND: {LeasePhase.ENDED},
    LeasePhase.ENDED: {LeasePhase.ENDED},  # A target repeats `Close` while writes are left.
}


@dataclass(slots=True, eq=False)
class Lease:
    number: int
    target: RemoteTarget
    announce: wire.Announce
    opened_at: float
    renewed_at: float
    phase: LeasePhase = LeasePhase.AWAITING
    hold: Hold | None = None
    tokens: int = 0  # How many the hold can supply for the name that was asked for.
    last_claim: int = -1
    writes: int = 0  # Those that a worker has yet to report.

    def bind(self, hold: Hold, tokens: int) -> None:
        self.phase = move(LEASE_MOVES, self.phase, LeasePhase.BOUND)
        self.hold, self.tokens = hold, tokens
        hold.add_lease(self.number)

    def renew(self, now: float) -> None:
        self.renewed_at = now

    def begin_write(self, claim: wire.Claim, now: float) -> None:
        self.last_claim, self.renewed_at = claim.number, now
        self.writes += 1
        self.target.count_writes(+1)

    def end_write(self) -> None:
        self.writes -= 1
        self.target.count_writes(-1)

    def end(self) -> None:
        self.phase = move(LEASE_MOVES, self.phase, LeasePhase.ENDED)
        if self.hold is not None:
            self.hold.remove_lease(self.number)
        self.hold = None
