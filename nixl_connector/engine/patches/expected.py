"""What the connector uses of vLLM once the engine serves, checked before it does.

What only one guard or patch needs is checked where that is installed. A test fails on a use without a check.
"""

from typing import Any

from nixl_connector.engine.patches.multi_connector import connectors_in, is_ours
from nixl_connector.engine.patches.release import unsupported
from nixl_connector.engine.patches.requests import check_requests
from nixl_connector.engine.patches.tools import require, require_later


def check_vllm(core: Any, scheduler: Any, manager: Any) -> None:
    """To be called while the scheduler is being built."""
    _check_scheduler(scheduler)
    _check_core(core)
    _check_blocks(manager)
    _check_messages()
    check_requests()


def _check_scheduler(scheduler: Any) -> None:
    require(scheduler, "scheduler", "connector", "requests", "recompute_kv_load_failures")
    require(scheduler, "scheduler", "finished_recving_kv_req_ids", "failed_recving_kv_req_ids")
    require(scheduler, "scheduler", "encoder_cache_mismatch_reqs")
    require_later(scheduler, "scheduler", "deferred_frees")
    require(type(scheduler), "scheduler", "pause_state")  # A property, which cannot be read yet.
    if not any(map(is_ours, connectors_in(scheduler.connector))):
        # Whatever else it holds could not be kept from serving KV of old weights.
        raise unsupported(f"{type(scheduler.connector).__name__} has no sub_connectors that list this one")


def _check_core(core: Any) -> None:
    from vllm.v1.executor import abstract

    require(core, "engine core", "vllm_config", "model_executor", "get_weight_version()", "list_loras()")
    executor = core.model_executor
    require(executor, "executor", "collective_rpc(method)", "get_kv_connector_handshake_metadata()")
    require(executor, "executor", "sleeping_tags")
    if "kv_cache" not in getattr(abstract, "SLEEP_TAGS", ()):
        raise unsupported("vLLM's executor has no kv_cache among its SLEEP_TAGS")
    require(core.vllm_config.kv_transfer_config, "configuration", "engine_id")
    require(core.vllm_config.parallel_config, "configuration", "tensor_parallel_size")


def _check_blocks(manager: Any) -> None:
    require(manager, "cache manager", "block_pool", "free(request)", "get_block_ids(request_id)")
    require(manager, "cache manager", "kv_cache_config", "empty_kv_cache_blocks")
    require(manager, "cache manager", "coordinator", "get_blocks(request_id)")
    require(manager.coordinator, "cache coordinator", "single_type_managers")
    for of_group in manager.coordinator.single_type_managers:
        require(of_group, "group's manager", "remove_skipped_blocks(request_id, tokens)")
    require(manager.kv_cache_config, "configuration", "needs_kv_cache_zeroing")
    require(manager.empty_kv_cache_blocks, "list of blocks", "get_block_ids()")
    pool = manager.block_pool
    require(pool, "block pool", "blocks", "null_block", "kv_event_queue", "get_num_free_blocks()")
    require(pool, "block pool", "touch(blocks)", "free_blocks(blocks)", "evict_blocks(block_ids)")
    require(pool.null_block, "block", "block_id", "block_hash", "ref_cnt", "is_null")


def _check_messages() -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1 import base
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.core.sched.interface import PauseState
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import RequestStatus

    require(SchedulerOutput, "output", "num_scheduled_tokens", "preempted_req_ids", "has_sync_kv_loads")
    require(KVConnectorOutput, "output", "finished_recving")
    require(base.KVConnectorTransferResults, "output", "finished_recving", "failed_recving")
    require(LoRARequest, "LoRA request", "lora_name", "lora_path", "lora_int_id", "load_inplace")
    require(MultiModalFeatureSpec, "media item", "identifier", "mm_position")
    require(PlaceholderRange, "media position", "offset", "length")
    require(RequestStatus, "request status", "WAITING", "PREEMPTED")
    require(RequestStatus, "request status", "FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
    require(PauseState, "pause state", "UNPAUSED")
    # A hook that vLLM has renamed would never be called. These are the ones that it does not insist on.
    hooks = base.KVConnectorBase_V1
    require(hooks, "connector interface", "on_new_request", "update_connector_output", "reset_cache")
    require(hooks, "connector interface", "has_pending_block_frees", "has_pending_push_work")
    require(hooks, "connector interface", "get_transfer_results", "build_connector_worker_meta")
    require(hooks, "connector interface", "set_xfer_handshake_metadata_pp_aware", "bind_connector_metadata")
    require(hooks, "connector interface", "get_loaded_kv_cache_group_ids", "get_kv_connector_stats")
    require(hooks, "connector interface", "register_kv_caches", "get_handshake_metadata")
