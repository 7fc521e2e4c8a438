"""Gives a modelled engine a wave of requests, and checks what came of them."""

from collections.abc import Sequence
from typing import Any

from nixl_connector.testing.harness.engine import Job
from nixl_connector.tools.bench.fabric.cells import FabricCell
from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.engine import Engine
from nixl_connector.tools.bench.fabric.model.ledger import Ledger

TIMEOUT_S = 30  # Modelled, and beyond what the bytes would take at a tenth of the slower rate.


def timeout_s_for(cell: FabricCell, constants: Constants) -> float:
    slowest_gb_per_s = min(constants.gpu_link_gb_per_s, constants.host_link_gb_per_s)
    return TIMEOUT_S + 10 * cell.link_bytes / (slowest_gb_per_s * 1e9)


def prepare(
    engine: Engine, cell: FabricCell, order_seed: int, prompts: Any, params: Sequence[Any], wave: int
) -> list[Job]:
    harness = engine.harness
    harness.scheduler.reset_prefix_cache()
    harness.order_free_blocks(order_seed if cell.blocks == "scattered" else None)
    harness.connector_stats.clear()
    for rank in harness.workers:
        rank.unchecked.clear()
    return [
        harness.prepare(prompt, leg, name=f"wave{wave}.{index}")
        for index, (prompt, leg) in enumerate(zip(prompts.tolist(), params, strict=True))
    ]


def finish(engine: Engine, jobs: Sequence[Job], timeout_s: float) -> list[float]:
    return engine.run(
        lambda: [engine.harness.submit(job) for job in jobs],
        lambda: all(job.finished for job in jobs),
        timeout_s,
    )


def settle(engine: Engine, timeout_s: float) -> None:
    harness = engine.harness
    engine.run(lambda: None, lambda: not harness.has_work and not harness.used_blocks, timeout_s)


def check(
    cell: FabricCell,
    jobs: Sequence[Job],
    ledger: Ledger,
    prefiller: Engine,
    decoder: Engine,
    answered_s: float,
) -> None:
    for job in jobs:
        if job.finish_reason != "length" or job.external_tokens < cell.tokens - 1:
            raise ValueError(
                f"a request loaded {job.external_tokens} of {cell.tokens - 1} tokens, "
                f"then: {job.finish_reason}"
            )
    ledger.check(cell, prefiller.ranks, decoder.ranks, answered_s)
