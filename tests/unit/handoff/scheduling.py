"""The scheduler's thread, as the save set and the recv set see it."""

from collections import Counter

from nixl_connector.handoff.scheduler.scheduling import Scheduling


class Recorder:
    def __init__(self):
        self.log, self._pins = [], Counter()
        self.scheduling = Scheduling(pins=self, post=self.log.append)

    @property
    def pinned(self):
        return sorted(self._pins.elements())

    def posted(self, kind):
        return [entry for entry in self.log if isinstance(entry, kind)]

    def pin(self, blocks):
        self._pins.update(blocks)

    def unpin(self, blocks):
        assert Counter(blocks) <= self._pins
        self._pins.subtract(blocks)
        self.log.append(("unpin", list(blocks)))
