"""Deadlines by key, so that a tick costs only as much as falls due in it."""

import heapq
from collections.abc import Iterator
from typing import Generic, TypeVar

_Key = TypeVar("_Key", int, str)
_MIN_HEAP = 64


class Timers(Generic[_Key]):
    def __init__(self) -> None:
        self._at: dict[_Key, float] = {}
        # Also has entries that were moved or cancelled since. Those no longer agree with `_at`.
        self._heap: list[tuple[float, _Key]] = []

    def start(self, key: _Key, at: float) -> None:
        """Start the key's timer, or move it."""
        if self._at.get(key) == at:
            return
        self._at[key] = at
        heapq.heappush(self._heap, (at, key))
        if len(self._heap) > 2 * len(self._at) + _MIN_HEAP:
            self._heap = sorted((at, key) for key, at in self._at.items())

    def cancel(self, key: _Key) -> None:
        self._at.pop(key, None)

    @property
    def next_at(self) -> float:
        """When the earliest is due, if there is any."""
        while self._heap and self._at.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else float("inf")

    def take_first(self, by: float) -> _Key | None:
        """End the earliest timer that is due by then, and return its key."""
        while self._heap and self._heap[0][0] <= by:
            at, key = heapq.heappop(self._heap)
            if self._at.get(key) == at:
                del self._at[key]
                return key
        return None

    def due(self, now: float, again_s: float) -> Iterator[_Key]:
        """The keys that are due. Each comes again unless its timer is moved, so an exception loses none."""
        while (key := self.take_first(now)) is not None:
            self.start(key, now + again_s)
            yield key
