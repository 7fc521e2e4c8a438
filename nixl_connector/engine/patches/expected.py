"""Checks at start-up that vLLM has all that vllm_types.py lists. A patch checks what it alone needs."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor import abstract
from vllm.v1.outputs import KVConnectorOutput

from nixl_connector.engine import vllm_types
from nixl_connector.engine.patches.multi_connector import connectors_in, is_ours
from nixl_connector.engine.patches.release import predates, unsupported
from nixl_connector.engine.patches.requests import check_requests
from nixl_connector.engine.patches.tools import checked, require


def check_vllm(
    core: vllm_types.EngineCore, scheduler: vllm_types.Scheduler, manager: vllm_types.KVCacheManager
) -> None:
    """To be called while the scheduler is being built."""
    checked(scheduler, vllm_types.Scheduler)
    checked(scheduler.connector, vllm_types.KVConnector)
    if not any(map(is_ours, connectors_in(scheduler.connector))):
        # Whatever else it holds could not be kept from serving KV of old weights.
        raise unsupported(f"{type(scheduler.connector).__name__} has no sub_connectors that list this one")

    checked(core, vllm_types.EngineCore)
    checked(core.model_executor, vllm_types.Executor)
    if "kv_cache" not in getattr(abstract, "SLEEP_TAGS", ()):
        raise unsupported("vLLM's executor has no kv_cache among its SLEEP_TAGS")
    require(core.vllm_config.kv_transfer_config, "engine_id")
    require(core.vllm_config.parallel_config, "tensor_parallel_size")

    checked(manager, vllm_types.KVCacheManager)
    checked(manager.kv_cache_config, vllm_types.KVCacheConfig)
    checked(manager.empty_kv_cache_blocks, vllm_types.KVCacheBlocks)
    checked(manager.block_pool, vllm_types.BlockPool)
    checked(manager.block_pool.null_block, vllm_types.KVCacheBlock)
    for of_group in checked(manager.coordinator, vllm_types.KVCacheCoordinator).single_type_managers:
        checked(of_group, vllm_types.SingleTypeKVCacheManager)

    _check_classes()
    check_requests()


def _check_classes() -> None:
    """Checks the objects that do not exist yet by their classes."""
    checked(SchedulerOutput, vllm_types.SchedulerOutput)
    checked(KVConnectorOutput, vllm_types.KVConnectorOutput)
    checked(LoRARequest, vllm_types.LoRARequest)
    checked(MultiModalFeatureSpec, vllm_types.MultiModalFeatureSpec)
    checked(PlaceholderRange, vllm_types.PlaceholderRange)
    checked(vllm_types.RequestStatus, vllm_types.RequestStatuses)
    require(base.KVConnectorTransferResults, "finished_recving", "failed_recving")
    require(PauseState, "UNPAUSED")
    # A hook that vLLM has renamed would never be called. These are the ones that are not abstract.
    hooks = base.KVConnectorBase_V1
    require(hooks, "on_new_request", "update_connector_output", "reset_cache", "get_kv_connector_stats")
    require(hooks, "has_pending_block_frees", "has_pending_push_work")
    if not predates(0, 32):
        require(hooks, "get_loaded_kv_cache_group_ids")
    require(hooks, "register_kv_caches", "get_handshake_metadata", "set_xfer_handshake_metadata_pp_aware")
    require(hooks, "bind_connector_metadata", "get_transfer_results", "build_connector_worker_meta")
