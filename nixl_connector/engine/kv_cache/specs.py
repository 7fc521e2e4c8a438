"""Reads vLLM's cache groups and layer specs in the same terms for every version."""

import copy
import inspect
from dataclasses import MISSING, dataclass, fields
from typing import Any

from nixl_connector.engine.vllm_types import KVCacheConfig, KVCacheManager

# Up to 0.34 the class of a layer's spec names its allocation policy; from 0.35 the group's manager does.
POLICY_OF_CLASS = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SelfAddressedMLASpec": "full",  # Only its writer finds the slots in another way.
    "SinkFullAttentionSpec": "full",
    "RSWASpec": "full",
    "SlidingWindowSpec": "sliding",
    "SlidingWindowMLASpec": "sliding",
    "ChunkedLocalAttentionSpec": "chunked",
    "MambaSpec": "recurrent",
    "CircularBufferSpec": "ring",
    "KpoolTailSpec": "ring",  # 0.31's, although it derives from a window's.
    "EncoderOnlyAttentionSpec": "none",
    "FullAttentionManager": "full",
    "SinkFullAttentionManager": "full",
    "RSWAManager": "full",
    "SlidingWindowManager": "sliding",
    "DFlashSlidingWindowManager": "sliding",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "recurrent",
    "CircularBufferManager": "ring",
    "KpoolTailManager": "ring",
}
# The specs whose pages we can read. A subclass does not count, as it may store or address them differently.
PAGE_CLASSES = {"AttentionSpec", *(name for name in POLICY_OF_CLASS if name.endswith("Spec"))}

_ENCODERS = "it holds an encoder's KV. Serve this model without --kv-transfer-config."
_HISPARSE = "its pages move between the GPU and the host. Turn HiSparse off."
REFUSED_CLASSES = {
    "CrossAttentionManager": _ENCODERS,
    "CrossAttentionSpec": _ENCODERS,
    "HiddenStateCacheSpec": "it holds hidden states. Drop extract_hidden_states from --speculative-config.",
    "HiSparseHotManager": _HISPARSE,
    "HiSparseHotPageSpec": _HISPARSE,
    "HiSparseHotSpec": _HISPARSE,
    "HiSparsePageSpec": _HISPARSE,
    "HiSparseResidentManager": _HISPARSE,
    "HiSparseResidentSpec": _HISPARSE,
    "HiSparseSourceManager": _HISPARSE,
}

# Every field that we know in vLLM's specs, managers' parameters and groups, by what it means for a hand-off.
# A field that is not listed stops start-up unless it has its default value.
_FIELDS_BY_MEANING = {
    "what a group holds": "kv_cache_spec kv_cache_specs layer_names manager_config enable_kv_transfer",
    "which tokens a block has": "block_size dcp_sharded tokens_per_state",
    "which blocks a load needs": "sliding_window attention_chunk_size extra_retained_tokens",
    "a window that is not prefix-cached": "bounded_replay rebuilt_by_replay",
    "KV that depends on the whole prompt": "non_causal",
    "what a page's bytes are": "dtype dtypes head_size head_size_v kv_quant_mode mamba_type shapes",
    "where in a page they are": "num_head_slots num_heads num_kv_heads state_alignment state_content_bytes",
    "which ranks hold copies": "max_tp_shards tp_replicated",
    "padding, which shows in the strides": "alignment block_stride_alignment page_size_padded",
    "how a block is split into pages, which shows in the shape": "storage_block_size",
    "follows from the backend and the format": "cache_dtype_str kv_head_major_slots model_version",
    "HiSparse's, which is refused": "cache_role host_resident is_index_group_leader role topk_buffer_width",
    "blocks beside a running state, which stay behind": "enable_prefix_caching mamba_cache_mode "
    "num_prefill_checkpoint_blocks num_speculative_blocks prefill_checkpoint_alignment",
    "blocks that a drafter is given besides its window": "max_in_flight_steps num_lookahead_tokens "
    "num_speculative_tokens",
    "blocks that no prompt fills or frees": "rswa_window sink_len",
    "nothing for the KV": "is_draft is_eagle_group non_causal_multi_token_decode unprojected_specs",
}
KNOWN_FIELDS = frozenset(" ".join(_FIELDS_BY_MEANING.values()).split())


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """One of vLLM's cache groups, in the same terms for every version."""

    policy: str | None
    """full, sliding, chunked, recurrent, ring, or none for no cache at all. None if we do not know it."""
    class_name: str
    """The class that decided the policy."""
    settings: Any
    """Has the policy's attributes, such as `sliding_window`."""
    block_size: int
    dcp_sharded: bool
    prefix_cacheable: bool
    specs: dict[str, Any]
    """By layer. Up to 0.34 the scheduler's copy repeats the first layer's spec for all."""


def cache_group(group: Any) -> CacheGroup:
    if hasattr(group, "manager_config"):
        name = group.manager_cls.__name__
        settings, specs, sized = group.manager_config.params, dict(group.kv_cache_specs), group
    else:
        by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        settings = sized = next(iter(by_layer.values()), group.kv_cache_spec)
        specs = {layer: by_layer.get(layer, settings) for layer in group.layer_names}
        name = type(settings).__name__
    sharing = sized.dcp_sharded, sized.prefix_cacheable
    return CacheGroup(POLICY_OF_CLASS.get(name), name, settings, sized.block_size, *sharing, specs)


def free_unread_blocks(kv_cache_manager: KVCacheManager, request_id: str, prompt_tokens: int) -> bool:
    """Frees what lies behind the window of a DFlash drafter, which attends only from beyond the prompt.

    Returns whether there is such a drafter.
    """
    managers = kv_cache_manager.coordinator.single_type_managers
    drafters = [manager for manager in managers if type(manager).__name__ == "DFlashSlidingWindowManager"]
    for drafter in drafters:
        drafter.remove_skipped_blocks(request_id, prompt_tokens)
    return bool(drafters)


def unknown_fields_in_use(owner: Any) -> list[str]:
    """The fields of a spec, a group or a manager's parameters that are new to us and not at their default."""
    return [
        field.name
        for field in fields(owner)
        if field.name not in KNOWN_FIELDS
        and getattr(owner, field.name)
        != (field.default if field.default_factory is MISSING else field.default_factory())
    ]


def is_causal(spec: Any, module: Any) -> bool:
    """Whether a token's KV depends only on earlier ones. From 0.35, a prefix LM shows only in its module."""
    is_prefix_lm = any(base.__name__ == "PrefillPrefixLMAttention" for base in type(module).__mro__)
    return not (is_prefix_lm or getattr(spec, "non_causal", False))


def state_alignment_bytes(spec: Any) -> int:
    """The alignment of each state within a recurrent layer's page, which came with 0.33."""
    return int(getattr(spec, "state_alignment", 1))


def dcp_interleave_tokens(vllm_config: Any, kv_cache_config: KVCacheConfig) -> int:
    """The interleave that the workers use. Up to 0.32 they adjust it, and the scheduler is not told."""
    if "kv_cache_config" in inspect.signature(vllm_config.adjust_dcp_kv_cache_interleave_size).parameters:
        vllm_config = copy.copy(vllm_config)
        vllm_config.parallel_config = copy.copy(vllm_config.parallel_config)
        vllm_config.adjust_dcp_kv_cache_interleave_size(kv_cache_config)
    return int(vllm_config.parallel_config.cp_kv_cache_interleave_size)
