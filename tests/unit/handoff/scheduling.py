"""Stands in for the block pool and the control thread, and keeps what they are told in one log."""

from collections import Counter, deque

from nixl_connector.metrics import Stats
from nixl_connector.trust import Address


class Recorder:
    def __init__(self):
        self.log, self._pins = [], Counter()
        self.post, self.stats = self.log.append, Stats()
        self.address, self.events, self.take_samples = Address("127.0.0.1", 5600), deque(), dict

    @property
    def pinned(self):
        return sorted(self._pins.elements())

    def take_event(self):
        return self.events.popleft() if self.events else None

    def posted(self, kind):
        return [entry for entry in self.log if isinstance(entry, kind)]

    def pin(self, blocks):
        self._pins.update(blocks)

    def unpin(self, blocks):
        assert Counter(blocks) <= self._pins
        self._pins.subtract(blocks)
        self.log.append(("unpin", list(blocks)))
