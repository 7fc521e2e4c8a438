"""The measurements made on harnesses. Each has its processes to itself, and ends them."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from nixl_connector.tools.bench.cells import BLOCK_SIZE, OURS, RAW, Cell, runs_of, whole_cell
from nixl_connector.tools.bench.hosts import Hosts
from nixl_connector.tools.bench.results import Timing
from nixl_connector.values import MIB

IDLE_WINDOW_S = 2.0
BUSY_STEP_S = 0.25
SAMPLES = 3
WARM_UP_BYTES = 128 * MIB
CACHE_BYTES = 1024 * MIB  # At least. No real cache is only as large as the prompts being handed off.

Figures = dict[str, float]


def time_cells(hosts: Hosts, contender: str, cells: Sequence[Cell], repeats: int) -> Iterator[Timing]:
    """Times cells that share geometry, layers and link."""
    largest = max(cells, key=lambda cell: cell.wave_blocks)
    cache_blocks = CACHE_BYTES * largest.wave_blocks // largest.wave_bytes
    with hosts.engines(contender, largest, cache_blocks) as pair:
        # Pays for the handshake, and for the first use of sockets and buffers.
        tokens = min(
            largest.tokens, max(2 * BLOCK_SIZE, largest.tokens * WARM_UP_BYTES // largest.wave_bytes)
        )
        pair.run(replace(largest, tokens=tokens, blocks="scattered"))
        for cell in cells:
            seconds = [pair.run(cell) for _ in range(runs_of(cell.wave_bytes, repeats))]
            yield Timing(cell, contender, seconds, pair.descriptors or None)


def time_raw_writes(hosts: Hosts, cells: Sequence[Cell], repeats: int) -> Iterator[Timing]:
    """Times one write of each cell's size, for cells that share a link."""
    sizes = sorted({cell.wave_bytes for cell in cells})
    tags = itertools.count(1)
    with hosts.processes("raw", cells[0].link) as pair:
        pair.prefiller.call("start", sizes[-1], hosts.device, True)
        pair.prefiller.call("connect", *pair.decoder.call("start", sizes[-1], hosts.device, False))

        def write(size_bytes: int) -> float:
            tag = next(tags)
            elapsed_s = float(pair.prefiller.call("write", size_bytes, tag))
            pair.decoder.call("check", size_bytes, tag)
            return elapsed_s

        write(sizes[-1])
        seconds = {size: [write(size) for _ in range(runs_of(size, max(SAMPLES, repeats)))] for size in sizes}
    return (Timing(cell, RAW, seconds[cell.wave_bytes], 1) for cell in cells)


def hooks(hosts: Hosts, contender: str, link: str) -> Figures:
    cell = whole_cell("shard", link, 32_768)
    with hosts.engines(contender, cell) as pair:
        pair.run(cell)
        pair.both("time_hooks")
        on_p, on_d = [], []
        for _ in range(SAMPLES):
            wave = pair.prefill(cell)
            on_p.append(pair.prefiller.call("hook_times_s"))
            pair.load(*wave)
            on_d.append(pair.decoder.call("hook_times_s"))
            pair.settle()
        plain_s = [side.call("plain_step_hooks_s", 500) for side in (pair.prefiller, pair.decoder)]
    return {
        "hooks_plain_step_us": 1e6 * max(plain_s),
        "hooks_start_on_d_ms": 1e3 * statistics.median(steps[0] for steps in on_d),
        "hooks_worst_step_on_d_ms": 1e3 * statistics.median(map(max, on_d)),
        "hooks_worst_step_on_p_ms": 1e3 * statistics.median(map(max, on_p)),
    }


def idle(hosts: Hosts, contender: str, link: str) -> Figures:
    cell = whole_cell("shard", link, 256)
    with hosts.engines(contender, cell) as pair:
        pair.run(cell)
        before = pair.both("cpu_clock")
        time.sleep(IDLE_WINDOW_S)
        after = pair.both("cpu_clock")
    return {"idle_cpu_percent": 100 * max(map(_rate, before, after))}


def first_contact(hosts: Hosts, contender: str, link: str) -> Figures:
    cell = whole_cell("shard", link, 256)

    def extra_ms(cache_blocks: int) -> float:
        with hosts.engines(contender, cell, cache_blocks) as pair:
            first_s, *later_s = (pair.run(cell) for _ in range(1 + SAMPLES))
        return 1e3 * (first_s - statistics.median(later_s))

    return {
        "first_contact_small_cache_ms": statistics.median(extra_ms(512) for _ in range(SAMPLES)),
        "first_contact_large_cache_ms": statistics.median(extra_ms(5120) for _ in range(SAMPLES)),
    }


def saturated(hosts: Hosts, contender: str, link: str) -> Figures:
    cell, count = whole_cell("llama", link, 1024), 8
    with hosts.engines(contender, replace(cell, concurrency=count)) as pair:
        pair.run(cell)
        idle_s = statistics.median(pair.run(cell) for _ in range(SAMPLES))
        waves = [pair.prefill(cell) for _ in range(count)]
        pair.prefiller.call("saturate", BUSY_STEP_S)
        start = pair.prefiller.call("work_clock")
        time.sleep(IDLE_WINDOW_S)
        middle = pair.prefiller.call("work_clock")
        busy_s = statistics.median(pair.load(*wave) for wave in waves)
        end = pair.prefiller.call("work_clock")
    lost_s = (end[0] - middle[0]) * (1 - _rate(middle, end) / _rate(start, middle))
    return {
        "unsaturated_hand_off_ms": 1e3 * idle_s,
        "saturated_hand_off_ms": 1e3 * busy_s,
        "saturated_work_per_s": _rate(start, middle),
        "saturated_work_lost_ms": 1e3 * lost_s / count,
    }


def host_memory(hosts: Hosts, contender: str, link: str) -> Figures:
    if hosts.device == "cpu" and contender != OURS:
        return {}  # The built-in connector has no host-buffer mode for a cache in host memory.
    cell = whole_cell("llama", link, 256, concurrency=16)
    forced = {"transfer_path": "host"} if hosts.device == "cpu" else {}

    def extra_mib(cache_blocks: int) -> float:
        with hosts.engines(contender, cell, cache_blocks, buffer_device="cpu", extra_config=forced) as pair:
            for _ in range(SAMPLES):
                pair.run(cell)
            return float(max(pair.both("extra_host_bytes"))) / MIB

    return {"host_memory_small_cache_mib": extra_mib(512), "host_memory_large_cache_mib": extra_mib(1536)}


def _rate(before: Sequence[float], after: Sequence[float]) -> float:
    """Of two (time, amount) readings."""
    return (after[1] - before[1]) / (after[0] - before[0])


FIGURE_SECTIONS: dict[str, Callable[[Hosts, str, str], Figures]] = {
    "hooks": hooks,
    "idle": idle,
    "first-contact": first_contact,
    "saturated": saturated,
    "host-memory": host_memory,
}
