"""Keeps blocks that were never computed out of the prefix cache.

vLLM caches a block when it schedules the step that fills it. Priority scheduling can then preempt that
request out of the same step, and the block stays cached. Shared, it would spread through the fleet.
"""

from collections.abc import Callable, Mapping
from typing import Any

from nixl_connector.engine.patches.engine_loop import Engine
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import wrap
from nixl_connector.engine.vllm_types import Request
from nixl_connector.layout.geometry import Group


def evict_unwritten_blocks(engine: Engine, groups: Mapping[int, Group]) -> None:
    def preempt(original: Callable[..., Any], request: Request, *args: Any, **kwargs: Any) -> Any:
        # Its count of computed tokens does not include the step that is being scheduled.
        tables, tokens = engine.manager.get_blocks(request.request_id).blocks, request.num_computed_tokens
        beyond = (
            block
            for index, group in groups.items()
            for block in tables[index][tokens // group.block_tokens :]
        )
        engine.manager.block_pool.evict_blocks({block.block_id for block in beyond if block.block_hash})
        return original(request, *args, **kwargs)

    if engine.core.vllm_config.scheduler_config.policy != "fcfs":
        wrap(Patch.EVICT_UNWRITTEN_BLOCKS, engine.scheduler, _preempt_request=preempt)
