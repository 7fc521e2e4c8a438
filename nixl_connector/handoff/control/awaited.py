"""The early asks whose prefill leg has yet to reach the source, and how long each is worth waiting for."""

from collections import OrderedDict
from collections.abc import Iterator

from nixl_connector.handoff.control.arrivals import Arrivals
from nixl_connector.handoff.control.leases import Lease

# A router that cannot ask again keeps its client waiting meanwhile, and its address may be another engine's.
ONLY_TICKET_S = 2.0
LATE_LEG_S = 0.5  # A leg that comes this long after its ask shows that our API server is behind.
MAX_REJECTIONS = 4096


class AwaitedLegs:
    def __init__(self, arrivals: Arrivals, timeout_s: float) -> None:
        self._arrivals, self._timeout_s = arrivals, timeout_s
        # By each digest asked for and by the router's id, then oldest first.
        self._leases: dict[bytes | str, dict[int, Lease]] = {}
        self._late_leg_at = float("-inf")
        self._rejected: OrderedDict[str, None] = OrderedDict()

    def add(self, lease: Lease) -> None:
        for key in _keys(lease):
            self._leases.setdefault(key, {})[lease.number] = lease

    def remove(self, lease: Lease) -> None:
        for key in _keys(lease):
            if self._leases.get(key, {}).pop(lease.number, None) and not self._leases[key]:
                del self._leases[key]

    def under(self, key: bytes | str) -> Iterator[Lease]:
        return iter(self._leases.get(key, {}).values())

    def note_leg(self, lease: Lease, now: float) -> None:
        if now >= lease.opened_at + LATE_LEG_S:
            self._late_leg_at = now

    def note_rejection(self, shared_id: str) -> None:
        self._rejected[shared_id] = None
        if len(self._rejected) > MAX_REJECTIONS:
            self._rejected.popitem(last=False)

    def is_rejected(self, lease: Lease) -> bool:
        return lease.announce.shared_id in self._rejected

    def may_still_come(self, lease: Lease, now: float, within_s: float = float("inf")) -> bool:
        """Whether the lease's prefill leg may yet reach this process in time, or has and is unread."""
        until = lease.opened_at + min(within_s, self._timeout_s)
        if lease.announce.is_only_ticket:
            until = min(until, max(lease.opened_at, self._late_leg_at) + ONLY_TICKET_S)
        return not lease.announce.hold and min(now, self._arrivals.oldest_at) < until


def _keys(lease: Lease) -> list[bytes | str]:
    announce = lease.announce
    return [*(name.digest for name in announce.names), *filter(None, [announce.shared_id])]
