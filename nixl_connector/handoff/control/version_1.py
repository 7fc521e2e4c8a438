"""Wire version 1, in which the control threads pass on each claim and its answer. Workers exchange nothing.

To drop the version, delete this file, `wire.Claim`, `orders.Claimed` and `orders.LandPart`, and what then
fails to type-check.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.control.asks import Ask, AskPhase, Asks
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.grants import Load

# A part is passed to its worker only with the source's vouch, so its grant needs none.
VOUCHED = wire.Receipt(gathered=False, descriptors=0, post_s=0.0)


def as_notification(claim: wire.Claim, through_host: bool) -> notifications.Claim:
    """A source takes each claim for a grant of that one part, which is claimed as a whole."""
    return notifications.Claim(
        claim.ask,
        claim.lease,
        claim.number,
        claim.number,
        claim.lane,
        claim.part,
        claim.blocks,
        claim.slot,
        through_host,
    )


@dataclass(slots=True)
class _Relayed:
    next_number: int = 0  # They must rise over all ranks.
    claims: dict[int, tuple[int, notifications.Claim]] = field(default_factory=dict)  # With their ranks.

    def number(self, rank: int, claim: notifications.Claim) -> int:
        self.claims[self.next_number] = rank, claim
        self.next_number += 1
        return self.next_number - 1

    def take(self, number: int) -> tuple[int, notifications.Claim] | None:
        return self.claims.pop(number, None)


class Relay:
    """A target's part: its workers' claims go out as `Claim`, and each `Written` comes back as a landing."""

    def __init__(self, context: Context, asks: Asks) -> None:
        self._io, self._asks = context.io, asks
        self._relayed: WeakKeyDictionary[Load, _Relayed] = WeakKeyDictionary()

    def claimed(self, rank: int, report: orders.Claimed) -> None:
        for claim in report.claims:
            ask = self._asks[claim.ask]
            assert ask.load is not None
            if ask.phase is AskPhase.ENDED:  # Its share has been stopped, so this only frees its memory.
                unsent = notifications.Landed(report.session, claim.number, claim.part.nbytes, False)
                self._io.order(rank, orders.LandPart(unsent))
                continue
            number = self._relayed.setdefault(ask.load, _Relayed()).number(rank, claim)
            message = wire.Claim(
                report.session, ask.id, claim.lease, number, claim.lane, claim.part, claim.blocks, claim.slot
            )
            self._io.to_source(ask.source.address, message)

    def written(self, ask: Ask, load: Load, written: wire.Written, now: float) -> None:
        relayed, receipt = self._relayed.get(load), written.receipt
        if relayed is None or (found := relayed.take(written.number)) is None:
            return
        rank, claim = found
        load.note_progress(now)
        load.add_receipt(receipt)
        landed = notifications.Landed(
            ask.source.session, claim.number, claim.part.nbytes, receipt.gathered, receipt.checksum
        )
        self._io.order(rank, orders.LandPart(landed))
