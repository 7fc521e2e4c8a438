"""Which of vLLM's two hooks around a layer's attention shows that the layer's KV has been written."""

from collections.abc import Iterable
from typing import Any

from vllm.model_executor.layers.attention import Attention

from nixl_connector.layout.geometry import Kind, RankGeometry

# Their attention only reads the cache. Others have the same flag, and yet may keep working on a page.
READ_ONLY_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN")


def followed_layers(vllm_config: Any, geometry: RankGeometry) -> set[str]:
    """The layers whose hooks are believed. The others' KV goes out when the step is over."""
    # A micro-batch's hook stands for only some tokens. The V1 model runner never says that a drafter is next.
    is_v1 = not getattr(vllm_config, "use_v2_model_runner", True)
    if vllm_config.parallel_config.use_ubatching or (is_v1 and vllm_config.speculative_config is not None):
        return set()
    return {field.layer for field in geometry.fields if geometry.groups[field.group].kind is not Kind.STATE}


def written_before_attention(vllm_config: Any, layers: Iterable[str]) -> set[str]:
    """Those whose KV can go out during their own attention, as vLLM writes it in an operation before."""
    modules = vllm_config.compilation_config.static_forward_context
    return {name for name in layers if _writes_first(modules[name])}


def _writes_first(module: Any) -> bool:
    if type(module) is not Attention:
        return False
    backend = module.get_attn_backend()
    is_apart = not getattr(backend, "forward_includes_kv_cache_update", True)
    return is_apart and backend.get_name() in READ_ONLY_BACKENDS
