"""First contact with a peer's worker: connect, and measure what a byte and a descriptor cost on this link.

The test writes go to slot 0, which nobody reads. Each is four times the last until one takes long enough to
time, so that a fast link is measured well and a slow one is not kept busy.
"""

import time
from collections.abc import Generator

import numpy as np

from nixl_connector.handoff.data.io import TransportError
from nixl_connector.handoff.wire import LinkCost, RankInfo
from nixl_connector.layout.extents import Runs
from nixl_connector.transport.worker.nixl_agent import Memory, NixlAgent
from nixl_connector.values import MIB

TIMEOUT_S = 10.0
LONG_ENOUGH_S = 0.001
# A write is awaited this long without yielding, as the worker agent's polls are too far apart to time it.
BUSY_WAIT_S = 0.003
MIN_BULK_BYTES = 4 * MIB  # With less, one delay would distort the rate. A slow link may stop sooner.
SLOW_S = 0.01
FIRST_BYTES = 256 * 1024
MAX_BYTES = 256 * MIB
FIRST_DESCRIPTORS, MAX_DESCRIPTORS = 128, 8192
TRIES = 3  # The quickest counts, since the model's thread can hold the GIL for longer than a write takes.
MAX_DELAY_S = 0.25  # A write that took longer is put down to the link, and is not tried again.
DESCRIPTOR_BYTES = 4096  # Short, so that the descriptors' cost is not lost in the noise of the bytes' time.
HOST_ADVANTAGE = 2  # Pinned slots cost a copy on each side, so they must be this many times as fast.


def measure_link(
    nixl: NixlAgent, own: RankInfo, peer: str, info: RankInfo
) -> Generator[None, None, LinkCost]:
    """The costs between the usual slots, or between pinned ones if that is clearly faster.

    Without GPUDirect or peer access UCX still accepts GPU memory, and then moves it 8 KB at a time.
    """
    usual = Probe(nixl, own, peer, info)
    cost = yield from usual.measure()
    if (own.pinned or info.pinned) and all(
        rank.slot_area(prefers_pinned=True).gpu is None for rank in (own, info)
    ):
        pinned = Probe(nixl, own, peer, info, through_host=True)
        yield from pinned.connect()
        pinned_cost = yield from pinned.measure()
        if pinned_cost.bytes_per_s > HOST_ADVANTAGE * cost.bytes_per_s:
            cost = yield from usual.measure()  # Again, since one delay must not cost a link its GPUDirect.
        if pinned_cost.bytes_per_s > HOST_ADVANTAGE * cost.bytes_per_s:
            return pinned_cost
    return cost


class Probe:
    def __init__(
        self, nixl: NixlAgent, own: RankInfo, peer: str, info: RankInfo, *, through_host: bool = False
    ) -> None:
        self._nixl, self._peer, self._through_host = nixl, peer, through_host
        self._memories = [Memory.of([rank.slot_area(through_host)]) for rank in (own, info)]
        self._slot_bytes = min(own.slot_bytes, info.slot_bytes)

    def connect(self) -> Generator[None, None, float]:
        return (yield from self._time(1, 8))

    def measure(self) -> Generator[None, None, LinkCost]:
        latency_s, nbytes = (yield from self._best(1, 8)), FIRST_BYTES
        while True:
            run_bytes = min(nbytes, self._slot_bytes)
            enough_s = LONG_ENOUGH_S if nbytes >= MIN_BULK_BYTES else SLOW_S
            least_s = latency_s + enough_s if nbytes < MAX_BYTES else 0
            if (bulk_s := (yield from self._best(nbytes // run_bytes, run_bytes, least_s))) >= least_s:
                break
            nbytes *= 4
        bytes_per_s = nbytes / max(bulk_s - latency_s, bulk_s / 2)

        run_bytes, count = min(DESCRIPTOR_BYTES, nbytes // FIRST_DESCRIPTORS), FIRST_DESCRIPTORS
        while True:
            least_s = latency_s + LONG_ENOUGH_S if count < MAX_DESCRIPTORS else 0
            if (pieces_s := (yield from self._best(count, run_bytes, least_s))) >= least_s:
                break
            count *= 4
        descriptor_s = max(0, (pieces_s - latency_s) / count - run_bytes / bytes_per_s)
        return LinkCost(bytes_per_s, descriptor_s, self._through_host)

    def _best(self, count: int, run_bytes: int, least_s: float = 0) -> Generator[None, None, float]:
        """The quickest of a few tries. One under `least_s` is too short to use, and is the last."""
        best_s = yield from self._time(count, run_bytes)
        for _ in range(TRIES - 1 if best_s <= MAX_DELAY_S else 0):
            if best_s >= least_s:
                best_s = min(best_s, (yield from self._time(count, run_bytes)))
        return best_s

    def _time(self, count: int, run_bytes: int) -> Generator[None, None, float]:
        offsets = np.arange(count) % (self._slot_bytes // run_bytes) * run_bytes
        runs = Runs(np.zeros(count, np.int64), offsets, np.full(count, run_bytes))
        yield  # Let other peers' tasks run before the clock starts.
        started_at = time.perf_counter()
        transfer, _ = self._nixl.write(self._peer, self._memories[0], runs, self._memories[1], runs)
        while not self._nixl.is_done(transfer):
            waited_s = time.perf_counter() - started_at
            if waited_s > TIMEOUT_S:
                self._nixl.release(transfer)
                raise TransportError(f"a test write did not arrive within {TIMEOUT_S:g} s")
            if waited_s > BUSY_WAIT_S:
                yield
        return time.perf_counter() - started_at
