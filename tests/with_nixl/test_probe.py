"""The measuring of a link, on a link and a clock whose true costs are known."""

from types import SimpleNamespace

import pytest

from nixl_connector.handoff.wire import Area
from nixl_connector.transport.worker import probe
from nixl_connector.transport.worker.agent import MAX_POLL_S


class Link:
    def __init__(self, bytes_per_s, descriptor_s):
        self.now, self.bytes_per_s, self.descriptor_s = 0.0, bytes_per_s, descriptor_s

    def write(self, peer, local, runs, *_):
        self.done_at = self.now + 100e-6 + runs.nbytes / self.bytes_per_s + len(runs) * self.descriptor_s
        return 0, len(runs)

    def is_done(self, transfer):
        self.now += 2e-6
        return self.now >= self.done_at


@pytest.mark.parametrize(("bytes_per_s", "descriptor_s"), [(3e9, 10e-6), (12e9, 2e-6), (50e9, 1e-6)])
def test_the_worker_agents_pace_of_polling_does_not_blur_the_costs(monkeypatch, bytes_per_s, descriptor_s):
    link = Link(bytes_per_s, descriptor_s)
    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=lambda: link.now))
    side = SimpleNamespace(slot_memory=None, slot_bytes=2**23, staging=Area(0, 2**23, None))
    costs = []

    def task():
        costs.append((yield from probe.Probe(link, side, "peer", side).measure()))

    for _ in task():
        link.now += MAX_POLL_S
    assert costs[0].bytes_per_s == pytest.approx(bytes_per_s, rel=0.1)
    assert costs[0].descriptor_s == pytest.approx(descriptor_s, rel=0.1)
