"""The harness itself: vLLM's engine core, stepped by its caller."""

import copy
import os
import queue
import random
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self
from unittest import mock

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import core
from vllm.v1.request import Request

from nixl_connector.testing.harness.config import build_config
from nixl_connector.testing.harness.executor import HarnessExecutor
from nixl_connector.testing.harness.options import HarnessOptions
from nixl_connector.testing.harness.worker import Controls, Worker


@dataclass
class Job:
    """A request, and what its client has seen of it."""

    request: Any  # vLLM's own, with its status and kv_transfer_params.
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # "length", "abort" or "error"
    ticket: dict[str, Any] | None = None
    local_tokens: int = 0  # Of the prompt: found in the prefix cache,
    external_tokens: int = 0  # and loaded by the connector.

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None


class WakeableCore(core.EngineCore):  # type: ignore[misc]
    """Has the queue on which a served engine sleeps."""

    engines_running = False

    def __init__(self, *arguments: Any) -> None:
        self.input_queue: queue.Queue[object] = queue.Queue()
        super().__init__(*arguments)

    def is_running(self) -> bool:
        return True

    def _process_input_queue(self) -> None:
        """Requests come by another way, so all that is here are wake-ups."""
        while not self.input_queue.empty():
            self.input_queue.get_nowait()


class Harness:
    """One engine. Any number of them can be stepped from one thread."""

    def __init__(
        self, options: HarnessOptions, make_executor: Callable[..., HarnessExecutor] = HarnessExecutor
    ) -> None:
        self.options = options
        self.controls = Controls()
        self.connector_stats: list[dict[str, Any]] = []  # As the API server would get them.
        self._jobs: dict[str, Job] = {}
        self._stepping = False
        side_channel = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": options.host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(options.port),
        }
        # An engine that has its process to itself ends its start by freezing environment and heap.
        shared_process = mock.patch.multiple(
            core, enable_envs_cache=mock.DEFAULT, freeze_gc_heap=mock.DEFAULT
        )
        with (
            mock.patch.dict(os.environ, side_channel),
            shared_process,
            tempfile.TemporaryDirectory() as folder,
            ExitStack() as on_failure,
        ):

            def start_executor(config: Any) -> HarnessExecutor:
                executor = make_executor(config, options, self.controls)
                # A served engine that fails to start exits. Here its workers' threads would run on.
                on_failure.callback(executor.shutdown)
                return executor

            self.config = build_config(options, HarnessExecutor, Path(folder))
            self.core = (WakeableCore if options.wakeable else core.EngineCore)(
                self.config, start_executor, True
            )
            on_failure.pop_all()
        self.scheduler = self.core.scheduler
        self.connector = self.scheduler.get_kv_connector()
        self.workers: list[Worker] = self.core.model_executor.workers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.core.model_executor.shutdown()
        self.scheduler.shutdown()

    def prepare(
        self,
        prompt: Sequence[int],
        params: dict[str, Any] | None = None,
        *,
        max_tokens: int = 1,
        name: str | None = None,
        **request_fields: Any,
    ) -> Job:
        """Builds a request as vLLM's input thread does. `name` is the router's request id."""
        extra_args = None if params is None else {"kv_transfer_params": copy.deepcopy(params)}
        request = Request(
            request_id=f"{name or uuid.uuid4().hex}-{uuid.uuid4().hex[:8]}",
            prompt_token_ids=list(prompt),
            sampling_params=SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra_args),
            pooling_params=None,
            block_hasher=self.core.request_block_hasher,
            **request_fields,
        )
        return Job(request)

    def submit(self, job: Job) -> Job:
        self._jobs[job.request.request_id] = job
        self.core.add_request(job.request)
        return job

    def add(self, prompt: Sequence[int], params: dict[str, Any] | None = None, **fields: Any) -> Job:
        return self.submit(self.prepare(prompt, params, **fields))

    def abort(self, job: Job) -> None:
        """Aborts now or, when called during a forward pass, before that step's output is read."""
        request_ids = [job.request.request_id]
        if self._stepping:
            self.core.aborts_queue.put(request_ids)
        else:
            self.core.abort_requests(request_ids)
        if self._jobs.pop(job.request.request_id, None) is not None:
            job.finish_reason = "abort"

    @property
    def has_work(self) -> bool:
        """Whether vLLM's loop would step. If not, it sleeps until a request arrives."""
        return bool(self.scheduler.has_requests() or self.core.batch_queue)

    @property
    def used_blocks(self) -> int:
        pool = self.scheduler.kv_cache_manager.block_pool
        return int(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())

    def step(self) -> bool:
        """One turn of vLLM's loop, without its sleep. Returns whether a forward pass ran.

        Under async scheduling a turn may schedule and run a step and leave its output to the next.
        """
        if not self.has_work:
            return False
        self._stepping = True
        try:
            outputs, ran_forward = self.core.step_fn()
        finally:
            self._stepping = False
        for batch in (outputs or {}).values():
            self._record(batch)
        return bool(ran_forward)

    def take_input(self) -> None:
        """What a served engine does between two steps. The harness must be wakeable."""
        self.core._process_input_queue()

    def check(self) -> int:
        """With `controls.check` off: checks now, and returns the tokens that every rank checked."""
        return min([worker.check() for worker in self.workers])

    def metrics(self) -> dict[str, float]:
        """The connector's Prometheus samples by name, each summed over its labels."""
        registry = CollectorRegistry()
        kinds = {kind: partial(kind, registry=registry) for kind in (Counter, Gauge, Histogram)}
        series = type(self.connector).build_prom_metrics(self.config, kinds, ["engine"], {0: ["0"]})
        for stats in self.connector_stats:
            series.observe(stats, 0)
        totals: dict[str, float] = defaultdict(float)
        for family in registry.collect():
            for sample in family.samples:
                totals[sample.name] += sample.value
        return dict(totals)

    def order_free_blocks(self, seed: int | None) -> None:
        """Has the next requests get ascending blocks or, given a seed, shuffled ones."""
        queue = self.scheduler.kv_cache_manager.block_pool.free_block_queue
        blocks = sorted(queue.popleft_n(queue.num_free_blocks), key=lambda block: block.block_id)
        if seed is not None:
            random.Random(seed).shuffle(blocks)
        queue.append_n(blocks)

    def _record(self, batch: Any) -> None:
        if batch.scheduler_stats is not None and batch.scheduler_stats.kv_connector_stats:
            self.connector_stats.append(batch.scheduler_stats.kv_connector_stats)
        for output in batch.outputs:
            job = self._jobs.get(output.request_id)
            if job is None:
                continue
            job.tokens += output.new_token_ids
            if output.prefill_stats is not None:
                job.local_tokens = output.prefill_stats.num_local_cached_tokens
                job.external_tokens = output.prefill_stats.num_external_cached_tokens
            if output.finished:
                job.finish_reason, job.ticket = str(output.finish_reason), output.kv_transfer_params
                del self._jobs[output.request_id]
