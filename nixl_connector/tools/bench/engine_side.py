"""P or D in a process of its own: a harness, and what the benchmark asks of it."""

import gc
import queue
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from nixl_connector.testing.harness.config import build_config
from nixl_connector.testing.harness.engine import Harness, Job
from nixl_connector.testing.harness.executor import HarnessExecutor
from nixl_connector.testing.harness.options import IDLE_STEP_SLEEP_S, PREFILL_LEG, VOCAB_SIZE, HarnessOptions
from nixl_connector.tools.bench.cells import GEOMETRIES, Cell
from nixl_connector.tools.bench.hook_timer import HookTimer
from nixl_connector.tools.host import free_port
from nixl_connector.tools.rpc import Service

WAVE_TIMEOUT_S = 120
# A router's hop, during which P passes the finished request on to its workers.
ROUTER_HOP_S = 0.005
PLAIN_PROMPT = range(8)


def preload() -> None:
    """Gets vLLM's lazy imports over with, without starting a thread or UCX."""
    for connector, geometry in (("pull", "llama"), ("ours", "mla")):
        with tempfile.TemporaryDirectory() as folder:
            options = HarnessOptions("kv_producer", connector, model=GEOMETRIES[geometry].model)
            config = build_config(options, HarnessExecutor, Path(folder))
        KVConnectorFactory.get_connector_class(config.kv_transfer_config)
        config.scheduler_config.get_scheduler_cls()


class EngineSide(Service):
    def __init__(self) -> None:
        self._harness: Harness | None = None
        self._hooks: HookTimer | None = None
        self._step_hooks_s: list[float] = []
        self._filler: Job | None = None
        self._work_units = 0

    @property
    def harness(self) -> Harness:
        assert self._harness is not None
        return self._harness

    def work(self) -> bool:
        """One turn of the engine's loop, if it has anything to do."""
        if self._harness is None:
            return False
        if self._filler is not None and self._filler.finished:
            self._filler = self.harness.add(PLAIN_PROMPT)
        if not self.harness.has_work:
            if not self.harness.used_blocks:
                return False
            with suppress(queue.Empty):  # Asleep, as a served engine is, until its connector wakes it.
                self.harness.core.input_queue.get(timeout=ROUTER_HOP_S)
            return True
        if not self.harness.step() and self.harness.has_work:
            time.sleep(IDLE_STEP_SLEEP_S)
        self.harness.take_input()
        if self._hooks is not None:
            self._step_hooks_s.append(self._hooks.take_s())
        return True

    def start(self, options: HarnessOptions, event_driven: bool) -> None:
        if event_driven:
            # Here, since vLLM wants to be the first to import NIXL.
            from nixl_connector.tools.bench.raw_side import make_progress_event_driven

            make_progress_event_driven()
        self._resident_at_start = _resident_bytes()
        self._harness = Harness(replace(options, port=free_port()))
        self.harness.controls.check = False
        self.harness.controls.write = options.role == "kv_producer"
        # vLLM's own first steps are slow, and should not count against a first hand-off.
        self._finish([self.harness.add(PLAIN_PROMPT, max_tokens=2)])
        gc.freeze()  # As vLLM's processes do once they have started.

    def prefill(self, cell: Cell, seed: int) -> list[dict[str, Any] | None]:
        """Computes a wave of new prompts, and returns their tickets."""
        jobs = self._prepare(cell, seed, [PREFILL_LEG] * cell.concurrency)
        self._finish([self.harness.submit(job) for job in jobs])
        hop_ends_at = time.monotonic() + ROUTER_HOP_S
        self._run_until(lambda: time.monotonic() > hop_ends_at)
        return [job.ticket for job in jobs]

    def load(self, cell: Cell, seed: int, tickets: list[dict[str, Any] | None]) -> float:
        """Seconds from a wave's arrival until all of it has a first token. Then checks every byte."""
        jobs = self._prepare(cell, seed, tickets)
        started = time.perf_counter()
        self._finish([self.harness.submit(job) for job in jobs])
        elapsed_s = time.perf_counter() - started
        wanted = cell.tokens - 1  # D computes the last token itself.
        for job in jobs:
            if job.finish_reason != "length" or job.external_tokens < wanted:
                raise ValueError(
                    f"a request loaded {job.external_tokens} of {wanted} tokens, then: {job.finish_reason}"
                )
        if (checked := self.harness.check()) != wanted * cell.concurrency:
            raise ValueError(f"checked {checked} tokens of {wanted * cell.concurrency}")
        return elapsed_s

    def settle(self) -> float:
        """Waits until every block is free again. Returns the NIXL descriptors counted so far."""
        self._run_until(lambda: not self.harness.has_work and not self.harness.used_blocks)
        return self.harness.metrics().get("vllm:nixl_num_descriptors_sum", 0.0)

    def time_hooks(self) -> None:
        self._hooks = HookTimer(
            [self.harness.connector, *(worker.connector for worker in self.harness.workers)]
        )

    def hook_times_s(self) -> list[float]:
        """Time in hooks for each step of the latest wave; the first includes the wave's arrival."""
        return self._step_hooks_s

    def plain_step_hooks_s(self, steps: int) -> float:
        """Median time in hooks in a decode step that gives the connector nothing to do."""
        self._step_hooks_s = []
        self._finish([self.harness.add(PLAIN_PROMPT, max_tokens=steps)])
        return statistics.median(self._step_hooks_s)

    def cpu_clock(self) -> tuple[float, float]:
        return time.monotonic(), time.process_time()

    def extra_host_bytes(self) -> int:
        """What this process has grown by since before the engine, apart from a cache in host memory."""
        cache = next(iter(self.harness.workers[0].caches.values()))
        cache_bytes = cache.untyped_storage().nbytes() if cache.device.type == "cpu" else 0
        return int(_resident_bytes() - self._resident_at_start - cache_bytes)

    def saturate(self, step_s: float) -> None:
        """From now on, steps follow each other without a pause, and each computes for `step_s`."""
        on_cpu = self.harness.options.device == "cpu"
        matrix = torch.ones((512, 512) if on_cpu else (4096, 4096), device=self.harness.options.device)

        def compute(_step: Any) -> None:
            ends_at = time.monotonic() + step_s
            while time.monotonic() < ends_at:
                float((matrix @ matrix)[0, 0])  # Reading the result waits for the device.
                self._work_units += 1

        self.harness.controls.during_forward = compute
        self._filler = self.harness.add(PLAIN_PROMPT)

    def work_clock(self) -> tuple[float, int]:
        return time.monotonic(), self._work_units

    def _prepare(self, cell: Cell, seed: int, params: list[Any]) -> list[Job]:
        """Prompts never repeat, so what an earlier wave left in a block cannot pass the check."""
        self._step_hooks_s = []
        if not self.harness.used_blocks:
            self.harness.core.reset_prefix_cache()
        shuffle_seed = 2 * seed + (self.harness.options.role == "kv_producer")
        self.harness.order_free_blocks(shuffle_seed if cell.blocks == "scattered" else None)
        prompts = np.random.default_rng(seed).integers(VOCAB_SIZE, size=(cell.concurrency, cell.tokens))
        jobs = [
            self.harness.prepare(prompt, leg, name=f"wave{seed}.{index}")
            for index, (prompt, leg) in enumerate(zip(prompts.tolist(), params, strict=True))
        ]
        if self._hooks is not None:
            self._hooks.take_s()
        return jobs

    def _finish(self, jobs: list[Job]) -> None:
        self._run_until(lambda: all(job.finished for job in jobs))

    def _run_until(self, done: Callable[[], object]) -> None:
        deadline = time.monotonic() + WAVE_TIMEOUT_S
        while not done():
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"still waiting after {WAVE_TIMEOUT_S} s, with {self.harness.used_blocks} blocks in use"
                )
            if not self.work():
                time.sleep(IDLE_STEP_SLEEP_S)


def _resident_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))
