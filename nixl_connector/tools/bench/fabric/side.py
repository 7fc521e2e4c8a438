"""The process that holds both engines and the model, and hands off waves between them."""

import gc
import itertools
import os
import time
from collections import Counter
from typing import Any
from unittest import mock

import numpy as np
import torch
from msgspec.structs import replace
from vllm import forward_context
from vllm.distributed import nixl_utils, parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state

from nixl_connector.testing.harness import worker
from nixl_connector.testing.harness.engine import Job
from nixl_connector.testing.harness.options import PREFILL_LEG, VOCAB_SIZE, HarnessOptions
from nixl_connector.tools.bench.cells import BLOCK_SIZE
from nixl_connector.tools.bench.engine_side import PLAIN_PROMPT, ROUTER_HOP_S
from nixl_connector.tools.bench.fabric.cells import SHAPES, FabricCell
from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.engine import Engine
from nixl_connector.tools.bench.fabric.model import waiting
from nixl_connector.tools.bench.fabric.model.clock import Process
from nixl_connector.tools.bench.fabric.model.ledger import Kind
from nixl_connector.tools.bench.fabric.model.machines import Machines
from nixl_connector.tools.bench.fabric.prefills import Prefills
from nixl_connector.tools.bench.fabric.records import Dispatch, ThreadTime, Wave
from nixl_connector.tools.bench.fabric.waves import TIMEOUT_S, check, finish, prepare, settle, timeout_s_for
from nixl_connector.tools.rpc import Service

# What tells vLLM's code which rank it runs in, and which step.
PROCESS_GLOBALS = (
    *((parallel_state, name) for name in ("_TP", "_PP", "_DCP", "_PCP", "_WORLD")),
    (kv_transfer_state, "_KV_CONNECTOR_AGENT"),
    (forward_context, "_forward_context"),
)
PORTS = {"P": 5600, "D": 5700}  # Of modelled sockets, so nothing is bound.
FILLER_TOKENS = 512
WARM_UP_WAVES, WARM_UP_TOKENS = 2, 512
GIB = 2**30


class FabricSide(Service):
    def start(self, constants: Constants, connector: str, shape_name: str, num_blocks: int) -> None:
        # Only one thread runs at a time, and passing the turn is quickest within a core.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        nixl_utils.NixlWrapper  # noqa: B018  vLLM wants to be the first to import NIXL.
        gc.disable()  # A collection would go through the heaps of all the modelled processes at once.
        self._machines = Machines(constants, PROCESS_GLOBALS)
        self._machines.install()
        self._keep_caches_unbacked()
        self._seeds = itertools.count()
        shape = SHAPES[shape_name]
        common = HarnessOptions(
            "kv_both",
            connector,
            model=shape.model,
            block_size=BLOCK_SIZE,
            num_blocks=num_blocks,
            wakeable=True,
        )
        prefill = replace(common, role="kv_producer", tp=shape.prefill_tp, port=PORTS["P"])
        decode = replace(common, role="kv_consumer", tp=shape.decode_tp, port=PORTS["D"])
        self._prefiller = Engine(self._machines, "P", prefill)
        self._decoder = Engine(self._machines, "D", decode)
        self._prefills = Prefills(self._machines, self._prefiller, self._decoder)
        # Pays for first contact, whose probe also crosses the link, and for the first use of all code.
        for _ in range(WARM_UP_WAVES):
            self._run(FabricCell(shape_name, min(WARM_UP_TOKENS, (num_blocks - 2) * BLOCK_SIZE)), 0, 0)
        gc.freeze()

    def hand_off(self, cell: FabricCell, prefill_phase: float, decode_phase: float) -> Wave:
        """Hand off a wave as a sequential router would. The phases are the shares of a step then gone."""
        jobs, arrived_s, answered_s = self._run(cell, prefill_phase, decode_phase)
        check(cell, jobs, self._machines.ledger, self._prefiller, self._decoder, answered_s)
        return self._wave(cell, arrived_s, answered_s)

    def dispatch(self, cell: FabricCell, at_once: bool) -> Dispatch:
        return self._prefills.measure(cell, at_once=at_once)

    def _run(
        self, cell: FabricCell, prefill_phase: float, decode_phase: float
    ) -> tuple[list[Job], float, float]:
        prefiller, decoder, ledger = self._prefiller, self._decoder, self._machines.ledger
        constants, seed = self._machines.constants, next(self._seeds)
        timeout_s = timeout_s_for(cell, constants)
        gc.collect()
        prompts = np.random.default_rng(seed).integers(VOCAB_SIZE, size=(cell.concurrency, cell.tokens))
        jobs = prepare(prefiller, cell, 2 * seed, prompts, [PREFILL_LEG] * cell.concurrency, seed)
        self._take_times()
        finish(prefiller, jobs, timeout_s)
        jobs = prepare(decoder, cell, 2 * seed + 1, prompts, [job.ticket for job in jobs], seed)
        time.sleep(ROUTER_HOP_S)
        filler = self._start_decoding() if cell.decoding else None

        ledger.reopen()
        prefiller.set_phase(prefill_phase)
        decoder.set_phase(decode_phase)
        arrived_s, answered_s = finish(decoder, jobs, timeout_s)
        if filler is not None:
            decoder.harness.controls.during_forward = None
            decoder.run(lambda: decoder.harness.abort(filler), lambda: True, timeout_s)
            time.sleep(constants.step_ms / 1e3)
        for engine in decoder, prefiller:
            settle(engine, timeout_s)
        return jobs, arrived_s, answered_s

    def _keep_caches_unbacked(self) -> None:
        machines, allocate = self._machines, vars(worker)["allocate_kv_cache"]

        def unbacked(nbytes: int, dtype: torch.dtype, device: object) -> torch.Tensor:
            return machines.memory.allocate(nbytes, Kind.CACHE, machines.clock.current.process).view(dtype)

        def allocate_unbacked(*arguments: Any) -> Any:
            with mock.patch.object(torch, "zeros", unbacked):
                return allocate(*arguments)

        waiting.replace(worker, allocate_kv_cache=allocate_unbacked)

    def _start_decoding(self) -> Job:
        harness = self._decoder.harness
        harness.controls.during_forward = lambda _: self._machines.gpus.run_step()
        filler = harness.prepare(PLAIN_PROMPT, max_tokens=FILLER_TOKENS)
        self._decoder.run(lambda: harness.submit(filler), lambda: len(filler.tokens) > 1, TIMEOUT_S)
        return filler

    def _take_times(self) -> list[tuple[Process, ThreadTime]]:
        return [*self._prefiller.take_times(), *self._decoder.take_times()]

    def _wave(self, cell: FabricCell, arrived_s: float, answered_s: float) -> Wave:
        ledger, times = self._machines.ledger, self._take_times()
        python_s: dict[bool, dict[Process, float]] = {True: {}, False: {}}
        for process, spent in times:
            totals_s = python_s[spent.in_worker]
            totals_s[process] = totals_s.get(process, 0) + spent.python_s
        moved_bytes: Counter[Process] = ledger.sent_bytes + ledger.received_bytes
        shown = self._prefiller.ranks[0], self._decoder.ranks[0]
        return Wave(
            hand_off_s=answered_s - arrived_s,
            first_move_s=ledger.first_move_s - arrived_s,
            landed_s=ledger.landed_s - arrived_s,
            worker_python_s_per_gib=max(s * GIB / moved_bytes[rank] for rank, s in python_s[True].items()),
            scheduler_python_s=max(python_s[False].values()),
            messages=ledger.messages,
            transfers=ledger.transfers,
            descriptors=ledger.descriptors,
            kernels=ledger.kernels,
            threads=[spent for process, spent in times if process in shown or not spent.in_worker],
        )
