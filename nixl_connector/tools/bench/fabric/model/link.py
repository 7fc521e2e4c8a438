"""The link: each GPU has a port that sends and receives at once, and serves transfers in turn."""

from collections import defaultdict, deque

from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.model.clock import US
from nixl_connector.tools.bench.fabric.model.ledger import Area, Kind, Ledger


class Wire:
    def __init__(self, constants: Constants, ledger: Ledger) -> None:
        self._constants, self._ledger = constants, ledger
        self._sends_until_s: defaultdict[object, float] = defaultdict(float)
        self._receives_until_s: defaultdict[object, float] = defaultdict(float)
        self._ends_s: defaultdict[object, deque[float]] = defaultdict(deque)  # By receiving port, in order.

    def carry(
        self, source: Area, target: Area, nbytes: int, descriptors: int, posting_s: tuple[float, float]
    ) -> float:
        """Book a transfer, and return when its last byte arrives. Bytes flow while the rest is posted."""
        constants, ledger = self._constants, self._ledger
        in_host = source.kind is target.kind is Kind.PINNED
        bytes_per_s = 1e9 * (constants.host_link_gb_per_s if in_host else constants.gpu_link_gb_per_s)
        first_posted_s, all_posted_s = posting_s
        starts_s = max(
            first_posted_s, self._sends_until_s[source.owner], self._receives_until_s[target.owner]
        )
        sent_s = max(starts_s + nbytes / bytes_per_s, all_posted_s + nbytes / descriptors / bytes_per_s)
        self._sends_until_s[source.owner] = self._receives_until_s[target.owner] = sent_s
        ends_s = sent_s + constants.link_latency_us * US
        self._ends_s[target.owner].append(ends_s)
        ledger.sent_bytes[source.owner] += nbytes
        ledger.received_bytes[target.owner] += nbytes
        ledger.transfers += 1
        ledger.descriptors += descriptors
        ledger.move(source, target, nbytes, first_posted_s - constants.write_us * US, ends_s)
        return ends_s

    def next_end_s(self, after_s: float) -> float | None:
        """The first end of a transfer after `after_s`, which must not go back from call to call."""
        for ends_s in self._ends_s.values():
            while ends_s and ends_s[0] <= after_s:
                ends_s.popleft()
        return min((ends_s[0] for ends_s in self._ends_s.values() if ends_s), default=None)
