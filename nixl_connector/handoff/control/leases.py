"""Leases: the source's record of one ask each. A lease keeps its hold alive for as long as it is renewed."""

from dataclasses import dataclass, field
from enum import Enum, auto

from nixl_connector.handoff import orders, wire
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
class Write:
    """A grant that the workers are writing."""

    shares: dict[int, orders.WriteShare]  # By rank, those that have yet to be reported.
    spans: list[orders.Span]  # Of all ranks.
    receipts: list[wire.Receipt] = field(default_factory=list)

    def end_share(self, rank: int, receipt: wire.Receipt | None) -> None:
        del self.shares[rank]
        if receipt is not None:
            self.receipts.append(receipt)

    @property
    def tokens(self) -> int:
        """From the first that any lane carries to the last."""
        parts = [span.part for span in self.spans]
        return max(part.end_token for part in parts) - min(part.first_token for part in parts)

    @property
    def receipt(self) -> wire.Receipt:
        return wire.Receipt(
            any(receipt.gathered for receipt in self.receipts),
            sum(receipt.descriptors for receipt in self.receipts),
            sum(receipt.post_s for receipt in self.receipts),
            self.receipts[0].checksum,
            any(receipt.spoiled for receipt in self.receipts),
        )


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
    last_grant: int = -1
    awaits_closed: bool = False  # The target may have memory set aside for a grant.
    writes: dict[int, Write] = field(default_factory=dict)  # By the grant's number.

    def bind(self, hold: Hold, tokens: int) -> None:
        self.phase = move(LEASE_MOVES, self.phase, LeasePhase.BOUND)
        self.hold, self.tokens = hold, tokens
        hold.add_lease(self.number)

    def renew(self, now: float) -> None:
        self.renewed_at = now

    def begin_write(self, number: int, shares: dict[int, orders.WriteShare], now: float) -> None:
        self.last_grant, self.renewed_at, self.awaits_closed = number, now, True
        self.writes[number] = Write(shares, [span for share in shares.values() for span in share.spans])
        self.target.count_writes(+1)

    def end_share(self, rank: int, report: orders.ShareWritten) -> Write | None:
        """Returns the write if this was its last share."""
        write = self.writes[report.grant]
        write.end_share(rank, report.receipt)
        if write.shares:
            return None
        self.target.count_writes(-1)
        return self.writes.pop(report.grant)

    def settle(self) -> None:
        self.awaits_closed = False

    def end(self) -> None:
        self.phase = move(LEASE_MOVES, self.phase, LeasePhase.ENDED)
        if self.hold is not None:
            self.hold.remove_lease(self.number)
        self.hold = None
