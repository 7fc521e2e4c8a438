"""Times hand-offs and plain writes, from a source in another process to a target in this one."""

import itertools
import threading
import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import msgspec

from nixl_connector.errors import CommandError
from nixl_connector.metrics import Metric
from nixl_connector.testing.model_less.engine import ModelLessEngine
from nixl_connector.testing.model_less.records import Params, Request, Result
from nixl_connector.tools.rpc import Remote
from nixl_connector.tools.speedtest.cells import Cell
from nixl_connector.tools.speedtest.device_costs import ROW_BYTES
from nixl_connector.tools.speedtest.pages import WORD_BYTES, Pages, wrong_pages
from nixl_connector.tools.speedtest.results import CpuTime, Row
from nixl_connector.tools.speedtest.side import Side
from nixl_connector.tools.speedtest.writes import BUDGET_S, WriteTime
from nixl_connector.trust import Trust
from nixl_connector.values import MIB

LOAD_TIMEOUT_S = 300
RELEASE_TIMEOUT_S = 10
POLL_S = 0.002
PROBE_BYTES = {"cpu": 32 * MIB, "cuda": 512 * MIB}
PROBE_DESCRIPTORS = 512  # They fit CUDA's launch queue, so posting does not wait for the link.


class _HandOff(NamedTuple):
    seconds: float
    source: Pages
    target: Pages
    cpu_s: list[float]  # The source's agent and control thread, then the target's.


class Runner:
    """Its methods raise CommandError if a run brings the wrong bytes, or none."""

    def __init__(self, remote: Remote, trust: Trust, device: str) -> None:
        self._remote, self._probe_bytes = remote, PROBE_BYTES[device]
        self._news = threading.Event()
        self._target = Side(device, trust, self._news.set, "127.0.0.1", receives=True)
        self._seeds = itertools.count(1)
        self.close = self._target.close

    def open(self, cells: Sequence[Cell]) -> dict[str, dict[str, str]]:
        """Make room for the largest of the cells on both sides, and return what each side is."""
        caches_bytes = (cell.spec(receives=False).ranks[0].region_bytes[0] for cell in cells)
        nbytes = max(self._probe_bytes, *caches_bytes)
        door = self._target.open(nbytes)
        self._remote.call("open", nbytes)
        self._remote.call("connect", door)
        return {"source": self._remote.call("describe"), "target": self._target.describe()}

    def constants(self) -> dict[str, float]:
        """A descriptor's costs are what a write of many takes beyond a write of the same bytes in one."""
        tiny = self._probe(Pages(1, 1, WORD_BYTES, [0]), repeats=101)
        apart = Pages(1, 2 * PROBE_DESCRIPTORS, ROW_BYTES, list(range(0, 2 * PROBE_DESCRIPTORS, 2)))
        many, one = self._probe(apart, repeats=21), self._probe(apart.packed(), repeats=21)
        large = Pages(self._probe_bytes // (8 * MIB), 8, MIB, list(range(8)))
        return {
            "link_bytes_per_s": large.nbytes / self._probe(large, repeats=5).total_s,
            "write_latency_s": tiny.total_s,
            "write_post_s": tiny.post_s,
            "descriptor_post_s": (many.post_s - one.post_s) / (many.descriptors - one.descriptors),
            "descriptor_link_s": (many.total_s - one.total_s) / (many.descriptors - one.descriptors),
            **self._remote.call("device_costs", self._probe_bytes),
        }

    def measure(self, cell: Cell, runs: int) -> Row:
        """The three contenders take turns, so that a change in the machine's load falls on all."""
        self._remote.send("start_engine", cell.spec(receives=False, host=self._remote.address.host))
        self._target.start_engine(cell.spec(receives=True))
        self._remote.receive()
        engine = self._target.engine
        assert engine is not None
        self._hand_off(engine, cell)  # It pairs the engines, and measures their link.
        before = engine.state().metric(Metric.RECEIVED)
        ours, raw, per_block = [], [], []
        deadline = time.monotonic() + BUDGET_S
        for _ in range(runs):
            ours.append(hand_off := self._hand_off(engine, cell))
            raw.append(self._write(hand_off.target.packed(), hand_off.target.packed()))
            per_block.append(self._write(hand_off.source, hand_off.target))
            if time.monotonic() > deadline:
                break
        after = engine.state().metric(Metric.RECEIVED)
        batches = self._remote.call("batches")
        self._remote.call("stop_engine")  # First, since no write may outlive its target's slots.
        self._target.stop_engine()
        cpu_s = [fmean(thread) for thread in zip(*(run.cpu_s for run in ours), strict=True)]
        return Row(
            cell=cell,
            nbytes=cell.nbytes,
            paths_taken=[path for path, nbytes in after.items() if nbytes > before.get(path, 0)],
            ours_s=[run.seconds for run in ours],
            raw_s=[run.total_s for run in raw],
            per_block_s=[run.total_s for run in per_block],
            per_block_descriptors=per_block[-1].descriptors,
            source_cpu=CpuTime(*cpu_s[:2]),
            target_cpu=CpuTime(*cpu_s[2:]),
            batched_copies=batches,
        )

    def _hand_off(self, engine: ModelLessEngine, cell: Cell) -> _HandOff:
        seed = next(self._seeds)
        request = Request(str(seed), seed, cell.tokens + 1)
        ticket, source = msgspec.convert(self._remote.call("prefill", request), tuple[Params, Pages])
        cpu_before_s = self._cpu_s()
        started_at = time.perf_counter()
        engine.load(request, ticket)
        result = self._wait_for_result(engine)
        seconds = time.perf_counter() - started_at
        if result.reason is not None:
            raise CommandError(f"no KV arrived ({result.reason}: {result.detail}). {result.reason.advice}")
        if result.tokens != cell.tokens or self._target.cache.latest is None:
            raise CommandError(f"a hand-off brought {result.tokens} tokens, not {cell.tokens}")
        target = self._target.cache.pages(self._target.cache.latest)
        self._check("a hand-off", target, seed)
        self._wait_for_release()
        cpu_s = [now_s - then_s for now_s, then_s in zip(self._cpu_s(), cpu_before_s, strict=True)]
        handed_over = msgspec.structs.replace(source, blocks=source.blocks[: len(target.blocks)])
        return _HandOff(seconds, handed_over, target, cpu_s)

    def _wait_for_result(self, engine: ModelLessEngine) -> Result:
        deadline = time.monotonic() + LOAD_TIMEOUT_S
        while not (results := engine.state().results):
            if not self._news.wait(deadline - time.monotonic()):
                raise CommandError(f"a hand-off did not end in {LOAD_TIMEOUT_S} s. Lower --tokens.")
            self._news.clear()
        return results[0]

    def _wait_for_release(self) -> None:
        deadline = time.monotonic() + RELEASE_TIMEOUT_S
        while self._remote.call("used_blocks"):
            if time.monotonic() > deadline:
                raise CommandError(f"the source did not release its blocks in {RELEASE_TIMEOUT_S} s")
            time.sleep(POLL_S)

    def _cpu_s(self) -> list[float]:
        return [*self._remote.call("cpu_s"), *self._target.cpu_s()]

    def _probe(self, pages: Pages, repeats: int) -> WriteTime:
        self._write(pages, pages)  # The first of its kind connects, and chooses UCX's protocol.
        return self._write(pages, pages, repeats)

    def _write(self, source: Pages, target: Pages, repeats: int = 1) -> WriteTime:
        seed = next(self._seeds)
        timed = msgspec.convert(self._remote.call("write", source, target, seed, repeats), WriteTime)
        self._check("a plain write", target, seed)
        return timed

    def _check(self, what: str, pages: Pages, seed: int) -> None:
        if wrong := wrong_pages(self._target.memory, pages, seed):
            raise CommandError(
                f"{what} left wrong bytes in {wrong} of {pages.layers * len(pages.blocks)} pages. "
                "Run `nixl-connector conformance` on the same devices, and report both results."
            )
