"""The measuring of a link, on a link and a clock whose true costs are known."""

from types import SimpleNamespace

import pytest

from nixl_connector.handoff.data.polling import MAX_POLL_S
from nixl_connector.handoff.wire import Area, RankInfo
from nixl_connector.transport.worker import probe


def rank(staging, pinned=None):
    return RankInfo(None, b"", (), staging, 2**23, 0, 0, pinned=pinned)


class Link:
    def __init__(self, bytes_per_s, descriptor_s):
        self.now, self.bytes_per_s, self.descriptor_s = 0.0, bytes_per_s, descriptor_s

    def write(self, peer, local, runs, *_):
        self.done_at = self.now + 100e-6 + runs.nbytes / self.bytes_per_s + len(runs) * self.descriptor_s
        return 0, len(runs)

    def is_done(self, transfer):
        self.now += 2e-6
        return self.now >= self.done_at


def measure(monkeypatch, link):
    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=lambda: link.now))
    side = rank(Area(0, 2**23, None))
    costs = []

    def task():
        costs.append((yield from probe.Probe(link, side, "peer", side).measure()))

    for _ in task():
        link.now += MAX_POLL_S
    return costs[0]


@pytest.mark.parametrize(("bytes_per_s", "descriptor_s"), [(3e9, 10e-6), (12e9, 2e-6), (50e9, 1e-6)])
def test_the_worker_agents_pace_of_polling_does_not_blur_the_costs(monkeypatch, bytes_per_s, descriptor_s):
    cost = measure(monkeypatch, Link(bytes_per_s, descriptor_s))
    assert cost.bytes_per_s == pytest.approx(bytes_per_s, rel=0.1)
    assert cost.descriptor_s == pytest.approx(descriptor_s, rel=0.1)


class Delayed(Link):
    """The model's thread holds the GIL for 30 ms during one write."""

    def __init__(self, delayed, *costs):
        super().__init__(*costs)
        self.delayed, self.writes = delayed, []

    def write(self, peer, local, runs, *rest):
        started = super().write(peer, local, runs, *rest)
        if len(self.writes) == self.delayed:
            self.now += 0.03
        self.writes.append(len(runs))
        return started


@pytest.mark.parametrize("costs", [(1e9, 20e-6), (48e9, 1e-6)])
def test_one_delay_changes_neither_the_costs_nor_the_longest_write(monkeypatch, costs):
    calm = Delayed(None, *costs)
    expected = measure(monkeypatch, calm)
    for delayed in range(len(calm.writes)):
        found = measure(monkeypatch, link := Delayed(delayed, *costs))
        assert found.bytes_per_s == pytest.approx(expected.bytes_per_s, rel=0.05), delayed
        assert found.descriptor_s == pytest.approx(expected.descriptor_s, rel=0.05), delayed
        assert max(link.writes) == max(calm.writes)


def test_a_very_slow_link_gets_each_long_write_once(monkeypatch):
    link = Delayed(None, 1e6, 1e-6)
    assert measure(monkeypatch, link).bytes_per_s == pytest.approx(1e6, rel=0.05)
    assert link.now < 2.1 * probe.FIRST_BYTES / 1e6


class TwoWays(Link):
    """GPU memory has the next of `rates` in each measurement, and pinned memory has 10 GB/s."""

    def __init__(self, *rates):
        super().__init__(0, 1e-6)
        self._rates, self._was_pinned = list(rates), False

    def write(self, peer, local, runs, *rest):
        if self._was_pinned and local.gpu is not None:
            del self._rates[0]
        self._was_pinned = local.gpu is None
        self.bytes_per_s = 10e9 if self._was_pinned else self._rates[0]
        return super().write(peer, local, runs, *rest)


@pytest.mark.parametrize(
    ("rates", "has_pinned", "found"),
    [
        pytest.param([48e9], True, (48e9, False), id="GPUDirect"),
        pytest.param([7e9], True, (7e9, False), id="too small a gain"),
        pytest.param([1e9, 1e9], True, (10e9, True), id="emulated"),
        pytest.param([1e9, 48e9], True, (48e9, False), id="one delay"),
        pytest.param([1e9], False, (1e9, False), id="a peer with no pinned slots"),
    ],
)
def test_pinned_slots_are_taken_only_where_they_are_clearly_faster(monkeypatch, rates, has_pinned, found):
    link = TwoWays(*rates)
    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=lambda: link.now))
    own, theirs = (
        rank(Area(0, 2**23, 0), Area(0, 2**23, None) if has else None) for has in (True, has_pinned)
    )
    task = probe.measure_link(link, own, "peer", theirs)
    with pytest.raises(StopIteration) as end:
        while True:
            next(task)
    assert (end.value.value.bytes_per_s, end.value.value.through_host) == (
        pytest.approx(found[0], rel=0.1),
        found[1],
    )
