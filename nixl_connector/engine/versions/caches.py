"""How each version of vLLM describes its cache."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

# Up to 0.34 the class of a layer's spec names its allocation policy; from 0.35 the group's manager does.
_POLICY_OF_CLASS = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SinkFullAttentionSpec": "full",
    "RSWASpec": "full",
    "SlidingWindowSpec": "sliding",
    "SlidingWindowMLASpec": "sliding",
    "ChunkedLocalAttentionSpec": "chunked",
    "MambaSpec": "recurrent",
    "CircularBufferSpec": "ring",
    "EncoderOnlyAttentionSpec": "none",
    "FullAttentionManager": "full",
    "SinkFullAttentionManager": "full",
    "RSWAManager": "full",
    "SlidingWindowManager": "sliding",
    "DFlashSlidingWindowManager": "sliding",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "recurrent",
    "CircularBufferManager": "ring",
}
_PAGE_CLASSES = {"AttentionSpec", *(name for name in _POLICY_OF_CLASS if name.endswith("Spec"))}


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
    return CacheGroup(_POLICY_OF_CLASS.get(name), name, settings, sized.block_size, *sharing, specs)


def free_unread_blocks(kv_cache_manager: Any, request_id: str, prompt_tokens: int) -> bool:
    """Free what lies behind the window of a DFlash drafter, which attends only from beyond the prompt.

    Returns whether there is such a drafter.
    """
    managers = kv_cache_manager.coordinator.single_type_managers
    drafters = [manager for manager in managers if type(manager).__name__ == "DFlashSlidingWindowManager"]
    for manager in drafters:
        manager.remove_skipped_blocks(request_id, prompt_tokens)
    return bool(drafters)


def is_known_spec(spec: Any) -> bool:
    """Subclasses do not count: each exists because it stores or addresses something differently."""
    return type(spec).__name__ in _PAGE_CLASSES


def state_alignment_bytes(spec: Any) -> int:
    """The alignment of each state within a recurrent layer's page, which 0.32 does not have."""
    return int(getattr(spec, "state_alignment", 1))


def dcp_interleave_tokens(vllm_config: Any, kv_cache_config: Any) -> int:
    """The interleave that the workers use. In 0.32 only they adjust it, and the scheduler is not told."""
    if "kv_cache_config" in inspect.signature(vllm_config.adjust_dcp_kv_cache_interleave_size).parameters:
        vllm_config = copy.copy(vllm_config)
        vllm_config.parallel_config = copy.copy(vllm_config.parallel_config)
        vllm_config.adjust_dcp_kv_cache_interleave_size(kv_cache_config)
    return int(vllm_config.parallel_config.cp_kv_cache_interleave_size)
