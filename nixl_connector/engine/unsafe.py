"""Refuses features that are unsafe together. vLLM refuses some more itself: see docs/features.md."""

from collections.abc import Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from nixl_connector.engine import patches
from nixl_connector.engine.kv_cache.specs import cache_group
from nixl_connector.errors import SetupError
from nixl_connector.log import log

# These answer the same kv_transfer_params. Two tickets for one request end the engine.
_HAND_OFF_CONNECTORS = {
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "MooncakeConnector",
    "MoRIIOConnector",
}


def check(vllm_config: Any, cache_groups: Sequence[Any], siblings: list[str]) -> None:
    """Raises SetupError for an unsafe combination. `siblings` names a MultiConnector's children, ours too."""
    if vllm_config.parallel_config.prefill_context_parallel_size > 1:
        raise SetupError(
            "KV cannot be handed off under prefill context parallelism. "
            "Drop --prefill-context-parallel-size and use tensor or pipeline parallelism."
        )
    if any(group.host_resident and group.enable_kv_transfer for group in cache_groups):
        raise SetupError(
            "KV cannot be handed off from or to HiSparse's host pool. Remove hisparse_config from "
            "--attention-config, and HiSparseConnector from --kv-transfer-config."
        )
    if getattr(vllm_config.cache_config, "mamba_cache_mode", None) == "all":  # Only 0.31 has it.
        raise SetupError(
            "With --mamba-cache-mode all, vLLM would cache the states before a loaded one, which are not "
            "handed off. Drop that option."
        )
    if _replays_loaded_windows(cache_groups):
        raise SetupError(
            "This vLLM cuts a load short and recomputes its last window, so this model's KV cannot be handed "
            "off. Add --no-swa-bounded-replay on both sides, or use vLLM 0.32 or newer."
        )
    if _lacks_media_hashes(vllm_config):
        raise SetupError(
            "With prefix caching off and --mm-processor-cache-gb 0, vLLM does not hash images, so one could "
            "be given another's KV. Set --mm-processor-cache-gb above 0, or turn prefix caching on."
        )
    if _hides_made_up_media(vllm_config):
        raise SetupError(
            "Dynamo gives a decode worker made-up embeddings in place of images, and with "
            "--mm-processor-cache-type shm they cannot be told from real ones. Drop that flag on this worker."
        )
    if sum(name in _HAND_OFF_CONNECTORS for name in siblings) > 1:
        raise SetupError(
            "MultiConnector has a second prefill/decode connector, which would act on the same "
            'kv_transfer_params. Keep one of them in "connectors" of --kv-transfer-config.'
        )


def can_keep_conversations(vllm_config: Any, cache_groups: Sequence[Any]) -> bool:
    """Whether a finished request's KV is fit for the conversation's next turn. If not, it logs why."""
    has_state = any(cache_group(group).policy in ("recurrent", "ring") for group in cache_groups)
    if has_state and vllm_config.speculative_config is not None:
        log.warning(
            "This engine keeps no conversations for bidirectional_kv_xfer: "
            "speculative decoding leaves a recurrent state past the last accepted token."
        )
        return False
    return True


def _replays_loaded_windows(cache_groups: Sequence[Any]) -> bool:
    """From 0.32 on, a connector can say that its load brings the window that a prefix hit would lack."""
    if hasattr(KVConnectorBase_V1, "get_loaded_kv_cache_group_ids"):
        return False
    groups = map(cache_group, cache_groups)
    return any(group.policy == "sliding" and not group.prefix_cacheable for group in groups)


def _lacks_media_hashes(vllm_config: Any) -> bool:
    """Whether vLLM identifies media by a counter that starts alike on every engine, and not by a hash."""
    model = vllm_config.model_config
    if model is None or model.multimodal_config is None or vllm_config.cache_config.enable_prefix_caching:
        return False
    return bool(model.multimodal_config.mm_processor_cache_gb == 0 and model.supports_multimodal_inputs)


def _hides_made_up_media(vllm_config: Any) -> bool:
    """Whether the scheduler, which sees only an address of each item in shared memory, may be sent any."""
    model = vllm_config.model_config
    if model is None or model.multimodal_config is None or not vllm_config.kv_transfer_config.is_kv_consumer:
        return False
    return patches.is_under_dynamo(vllm_config) and model.multimodal_config.mm_processor_cache_type == "shm"
