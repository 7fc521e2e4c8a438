"""Times prefills that last as long as a GPU's would, with the decode leg sent after them and beside them."""

import gc
import itertools
import statistics
from collections.abc import Callable

import numpy as np

from nixl_connector.router.bodies import Ticket, early_ticket
from nixl_connector.testing.harness.options import PREFILL_LEG, VOCAB_SIZE
from nixl_connector.tools.bench.fabric.cells import SHAPES, FabricCell
from nixl_connector.tools.bench.fabric.engine import Engine
from nixl_connector.tools.bench.fabric.model.clock import US
from nixl_connector.tools.bench.fabric.model.machines import Machines
from nixl_connector.tools.bench.fabric.records import Dispatch
from nixl_connector.tools.bench.fabric.waves import check, finish, prepare, settle, timeout_s_for

RUNS = 4
KERNELS_A_LAYER = 10


class Prefills:
    def __init__(self, machines: Machines, prefiller: Engine, decoder: Engine) -> None:
        self._machines, self._prefiller, self._decoder = machines, prefiller, decoder
        self._seeds = itertools.count(2**16)
        self._early_ticket: Ticket | None = None  # From the last request that went in turn.

    def measure(self, cell: FabricCell, *, at_once: bool) -> Dispatch:
        """Two runs come first, from which P learns how it is being routed to."""
        runs = [self._run(cell, at_once, phase=run / RUNS) for run in range(-2, RUNS)][2:]
        return Dispatch(*map(statistics.fmean, zip(*runs, strict=True)))

    def _run(self, cell: FabricCell, at_once: bool, phase: float) -> tuple[float, float, float, float]:
        prefiller, decoder, ledger = self._prefiller, self._decoder, self._machines.ledger
        seed, timeout_s = (
            next(self._seeds),
            timeout_s_for(cell, self._machines.constants) + self._prefill_s(cell),
        )
        gc.collect()
        prompts = np.random.default_rng(seed).integers(VOCAB_SIZE, size=(1, cell.tokens))
        prefills = prepare(prefiller, cell, 2 * seed, prompts, [PREFILL_LEG], seed)
        decodes = prepare(decoder, cell, 2 * seed + 1, prompts, [self._early_ticket], seed)
        prefiller.harness.controls.after_layer = self._layer_of(cell)
        prefiller.harness.controls.before_output = self._machines.gpus.wait_for_stream
        ledger.reopen()
        for engine in prefiller, decoder:
            engine.set_phase(phase % 1)
        if at_once:
            decoder.begin(lambda: decoder.harness.submit(decodes[0]), lambda: decodes[0].finished)
        began_s, prefilled_s = finish(prefiller, prefills, timeout_s)
        copies_s = max(ledger.kernel_s[rank] for rank in prefiller.ranks)
        if at_once:
            answered_s = decoder.wait(timeout_s)[1]
        else:
            decodes = prepare(decoder, cell, 2 * seed + 1, prompts, [prefills[0].ticket], seed)
            self._early_ticket = early_ticket(prefills[0].ticket or {})
            arrived_s, answered_s = finish(decoder, decodes, timeout_s)
            prefilled_s, began_s = arrived_s, began_s + arrived_s - prefilled_s  # The router takes no time.
        prefiller.harness.controls.after_layer = prefiller.harness.controls.before_output = None
        check(cell, decodes, ledger, prefiller, decoder, answered_s)
        for engine in decoder, prefiller:
            settle(engine, timeout_s)
        return prefilled_s - began_s, copies_s, answered_s - prefilled_s, ledger.transfers

    def _prefill_s(self, cell: FabricCell) -> float:
        return cell.tokens * self._machines.constants.prefill_token_us * US

    def _layer_of(self, cell: FabricCell) -> Callable[[int, int], None]:
        """The model's thread only launches a layer, and so runs ahead of the device."""
        constants, shape, gpus = self._machines.constants, SHAPES[cell.shape], self._machines.gpus
        token_s = constants.prefill_token_us * US / shape.prefill_tp / shape.model.layers

        def run_layer(_layer: int, tokens: int) -> None:
            gpus.launch_layer(constants.layer_python_us * US, KERNELS_A_LAYER, tokens * token_s)

        return run_layer
