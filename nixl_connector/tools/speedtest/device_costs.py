"""What kernels, events and copies cost on one device."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from nixl_connector.tools.speedtest.pages import WORD_BYTES, synchronize

ROW_BYTES = 8192
BATCHES = 5
COPIES = 4  # In a batch.
CALLS = 200  # In a batch. They fit CUDA's launch queue, so the host never waits for the device.


def measure(memory: torch.Tensor) -> dict[str, float]:
    """Overwrites `memory`. The copies move a quarter of it, to and from scattered rows of one half."""
    device = memory.device
    rows = memory.view(torch.int64).view(-1, ROW_BYTES // WORD_BYTES)
    half, count = len(rows) // 2, len(rows) // 4
    cache, slot = rows[:half], rows[half : half + count]
    index = torch.from_numpy(np.random.default_rng(0).permutation(half)[:count]).to(device)

    def bytes_per_s(copy: Callable[[], object]) -> float:
        return count * ROW_BYTES / _time_s(copy, device, COPIES, waits=True)

    def host_s(call: Callable[[], object]) -> float:
        return _time_s(call, device, CALLS, waits=False)

    costs = {
        "gather_bytes_per_s": bytes_per_s(lambda: torch.index_select(cache, 0, index, out=slot)),
        "scatter_bytes_per_s": bytes_per_s(lambda: cache.index_copy_(0, index, slot)),
    }
    if device.type != "cuda":
        return costs
    pinned = torch.zeros(tuple(slot.shape), dtype=torch.int64, device="cpu", pin_memory=True)
    one_index, one_row = index[:1], slot[:1]
    stream, event = torch.cuda.current_stream(device), torch.cuda.Event()  # type: ignore[no-untyped-call]
    return costs | {
        "device_to_host_bytes_per_s": bytes_per_s(lambda: pinned.copy_(slot, non_blocking=True)),
        "host_to_device_bytes_per_s": bytes_per_s(lambda: slot.copy_(pinned, non_blocking=True)),
        "kernel_launch_s": host_s(lambda: torch.index_select(cache, 0, one_index, out=one_row)),
        "event_record_s": host_s(lambda: event.record(stream)),
        "event_query_s": host_s(event.query),
    }


def _time_s(call: Callable[[], object], device: torch.device, calls: int, *, waits: bool) -> float:
    """The time of one call, with the device's work if it `waits`. The first batch only warms up."""
    batches_s = []
    for _ in range(1 + BATCHES):
        synchronize(device)
        started_at = time.perf_counter()
        for _ in range(calls):
            call()
        if waits:
            synchronize(device)
        batches_s.append(time.perf_counter() - started_at)
    synchronize(device)
    return statistics.median(batches_s[1:]) / calls
