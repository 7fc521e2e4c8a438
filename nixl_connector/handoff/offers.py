"""Where to look for a cached prefix, a peer's offer of one, and whether loading it beats computing it."""

from typing import NamedTuple

from nixl_connector.trust import Address

LOAD_S = 0.02  # What any load costs its request: the messages, and the step that it sits out.
WIRE_MARGIN = 2  # A link is measured while it is idle, and with long writes.


class Leads(NamedTuple):
    """Where a request itself says that its prefix may be, besides at the `prefix_peers`."""

    hints: tuple[Address, ...] = ()  # From a router's index. They are unsigned, and have yet to be checked.
    ticketed: Address | None = None  # From a ticket that has been checked.


class Offer(NamedTuple):
    source: Address
    tokens: int  # Where the prefix ends.
    token_wire_s: float
    token_s: float = 0  # To compute one. Our own measure, or else a peer's, or 0 if none has prefilled yet.

    def saved_s(self, start: int) -> float:
        """What a load from `start` on saves. With no measure of a prefill, it is taken to pay."""
        if not self.token_s:
            return 0
        return (self.tokens - start) * (self.token_s - WIRE_MARGIN * self.token_wire_s) - LOAD_S

    def is_lost_on_the_link(self, start: int) -> bool:
        """Whether it does not pay, and the link takes at least half of what each token would save."""
        return self.saved_s(start) < 0 and 2 * WIRE_MARGIN * self.token_wire_s >= self.token_s

    def rank(self, start: int) -> tuple[float, int]:
        """Higher is better. Of two that do not pay the longer wins, for an engine that loads regardless."""
        return max(self.saved_s(start), 0), self.tokens


def may_pay(tokens: int, token_s: float) -> bool:
    """Whether any link could be quicker than computing that many tokens."""
    return not token_s or tokens * token_s > LOAD_S
