"""The requests that have reached the engine's process, and that its scheduler has yet to see.

vLLM's scheduler reads its input only between steps. Nearly every request is accepted before the next tick,
and then costs no more than an entry here. One that must ask again is entered too, until it does.
"""

from collections import OrderedDict
from collections.abc import Iterator

from nixl_connector.handoff.commands import Arrived

LATE_S = 0.1  # A request that has waited this long is behind a long step.
LOST_S = 1.0  # The most that vLLM's input thread takes from telling us of a request to queueing it.


class Arrivals:
    def __init__(self) -> None:
        self._unread: OrderedDict[str, tuple[float, Arrived]] = OrderedDict()  # By request, oldest first.
        self._fresh: OrderedDict[str, None] = OrderedDict()  # Those that `take_late` has yet to return.
        self._stepped_at = float("-inf")

    def __len__(self) -> int:
        return len(self._unread)

    @property
    def oldest_at(self) -> float:
        return next((at for at, _ in self._unread.values()), float("inf"))

    def note_arrival(self, arrived: Arrived, now: float) -> None:
        self._unread.setdefault(arrived.request_id, (now, arrived))
        self._fresh[arrived.request_id] = None

    def forget(self, request_id: str) -> None:
        self._unread.pop(request_id, None)
        self._fresh.pop(request_id, None)

    def take_late(self, now: float) -> Iterator[Arrived]:
        while self._fresh and self._unread[next(iter(self._fresh))][0] <= now - LATE_S:
            yield self._unread[self._fresh.popitem(last=False)[0]][1]

    def note_step(self, now: float) -> list[str]:
        """Returns the requests that vLLM has read since they came, and dropped, as it does at shutdown."""
        lost = []
        while self.oldest_at < self._stepped_at - LOST_S:
            lost.append(next(iter(self._unread)))
            self.forget(lost[-1])
        self._stepped_at = now
        return lost
