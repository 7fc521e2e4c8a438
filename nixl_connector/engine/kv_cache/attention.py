"""Describes the pages of an attention layer.

vLLM advertises every page as [heads, tokens, content], but many kernels arrange its bytes in their own way.
So pages are cut by token or head only for backends known to allow it. All others move whole, and only
between peers with the same backend, page shape and share of the heads.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from nixl_connector.engine.kv_cache.layer import Layer, dtype_name
from nixl_connector.layout.geometry import Field

# These store what they advertise, and so can exchange KV with each other. Any other's pages move whole.
PLAIN_BACKENDS = frozenset(
    {
        "FLASH_ATTN",
        "FLASH_ATTN_DIFFKV",
        "FLASHINFER",
        "FLEX_ATTENTION",
        "ROCM_AITER_FA",
        "TRITON_ATTN",
        "TRITON_ATTN_DIFFKV",
        "TRITON_FLASH_ATTN",
        "TRITON_FLASHINFER",
        "AITER_TRITON_MLA",
        "CPU_MLA",
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASH_ATTN_MLA_SPARSE",
        "FLASHINFER_MLA",
        "FLASHINFER_MLA_SPARSE",
        "FLASHMLA",
        "FLASHMLA_SPARSE",
        "ROCM_AITER_MLA",
        "TOKENSPEED_MLA",
        "TRITON_MLA",
    }
)
# These are plain too, but this package's first release described them as whole pages. Add new ones here.
REVISED_PLAIN_BACKENDS = frozenset(
    {"FLASH_ATTN_MLA_SPARSE_FA4", "FLASHINFER_MLA_SPARSE_SM90", "FLASHINFER_MLA_SPARSE_SM120"}
)
# Every TP rank computes the same pages for these, although vLLM does not say so in every version.
REPLICATED_BACKENDS = frozenset(
    {
        "CompressorBackend",
        "DEEPSEEK_V41_INDEXER",
        "DEEPSEEK_V41_ROCM_MXFP4_INDEXER",
        "DEEPSEEK_V41_SPARSE_INDEXER",
        "FLASHINFER_MLA_SPARSE_DSV41",
        "FLASHMLA_MEGA_ATTN_DSV41",
        "FLASHMLA_SPARSE_DSV41",
        "HYV4_FLASH_INDEXPOOL_TAIL",
        "KPOOL_TAIL",
        "MINIMAX_M3_SPARSE_INDEXER",
        "QWEN4_EXP_EXP_QSA_STATE",
        "QWEN4_EXP_QSA_INDEXER",
        "ROCM_FLASHMLA_SPARSE_DSV4",
        "ROCM_FLASHMLA_SPARSE_DSV41",
    }
)
# Other quantisations may gather a page's scales behind its data.
_PLAIN_QUANTISATION = re.compile(r"NONE|FP8_PER_TENSOR|\w+_PER_TOKEN_HEAD")
_CPU_TILE_TOKENS = 32
_KV_HEAD_COUNT_KEY = re.compile(r"key_value_heads|kv_heads|head_kv|query_groups?|attention_groups")


def attention_fields(layer: Layer, vllm_config: Any, *, fine: bool, revised: bool) -> list[Field]:
    """Describes one layer's pages.

    `fine` cuts them as small as we know how, which is slower but suits more peers.
    `revised` gives the best description that we have. Without it the fields must stay as this package's first
    release described them, because its engines compare theirs with ours.
    """
    scales = _scales(layer)
    if not _has_scales_by_head(layer):
        return _pages(layer, vllm_config, _content_format(layer, scales), fine, revised)
    content = _content_format(layer, {} if revised else scales)
    by_head = tuple(zip(*scales.values(), strict=True))
    return [
        # A whole page counts as one head, which has all the scales.
        replace(field, head_scales=(sum(by_head, ()),) if field.heads == 1 else by_head)
        for field in _pages(layer, vllm_config, content, fine, revised)
    ]


def _pages(layer: Layer, vllm_config: Any, content: str, fine: bool, revised: bool) -> list[Field]:
    spec = layer.spec
    backend = layer.module.get_attn_backend().get_name()
    is_by_token = not layer.is_state and spec.num_head_slots is None and spec.tokens_per_state == 1
    if is_by_token and backend == "CPU_ATTN":
        return _cpu_pages(layer, content, _head_shards(layer, vllm_config), fine)
    is_plain = backend in PLAIN_BACKENDS or (revised and backend in REVISED_PLAIN_BACKENDS)
    if not (is_by_token and is_plain and _PLAIN_QUANTISATION.fullmatch(spec.kv_quant_mode.name)):
        shards = 1 if revised and backend in REPLICATED_BACKENDS else spec.max_tp_shards
        return [_whole_pages(layer, f"{content}, {backend}", shards or layer.ranks.tp_size)]
    return [
        layer.field(
            "",
            content,
            shards=_head_shards(layer, vllm_config),
            heads=spec.num_kv_heads,
            head_stride=layer.stride_bytes(1),
            cells=layer.view.shape[2],
            cell_stride=layer.stride_bytes(2),
            row_bytes=spec.state_content_size_bytes,
        )
    ]


def _scales(layer: Layer) -> dict[str, list[float]]:
    """Reads this rank's K and V scales: one each, or one per head. Per-token scales move with the page."""
    if layer.spec.kv_quant_mode.name == "NONE":
        return {}
    # `_k_scale_float` is current only in layers with this hook, and has only the largest of several scales.
    is_copied = hasattr(layer.module, "process_weights_after_loading")
    scales = {}
    for name in ("k_scale", "v_scale"):
        if (on_device := getattr(layer.module, f"_{name}", None)) is None:
            continue
        on_host = (
            getattr(layer.module, f"_{name}_float", None) if is_copied and on_device.numel() == 1 else None
        )
        scales[name] = on_device.flatten().tolist() if on_host is None else [float(on_host)]
    return scales


def _has_scales_by_head(layer: Layer) -> bool:
    """Whether the checkpoint has a scale for each head. A rank with one head cannot tell by counting."""
    scheme = getattr(getattr(layer.module, "quant_config", None), "kv_cache_scheme", None) or {}
    return layer.spec.kv_quant_mode.name == "FP8_PER_TENSOR" and scheme.get("strategy") == "attn_head"


def _content_format(layer: Layer, scales: dict[str, list[float]]) -> str:
    """What the bytes of one token and head mean."""
    spec = layer.spec
    words = [f"{dtype_name(spec.dtype)} {spec.head_size}+{spec.head_size_v}"]
    if spec.tokens_per_state != 1:
        words.append(f"one state per {spec.tokens_per_state} tokens")
    if spec.kv_quant_mode.name == "NONE":
        return ", ".join(words)

    from vllm.platforms import current_platform

    cache_dtype = getattr(layer.module, "kv_cache_dtype", None) or spec.kv_quant_mode.name
    if cache_dtype in ("fp8", "fp8_e4m3"):  # Which e4m3 this means depends on the GPU.
        cache_dtype = dtype_name(current_platform.fp8_dtype())
    words.append(cache_dtype)
    words += (f"{name} {values[0]!r}" for name, values in scales.items() if len(values) == 1)
    return ", ".join(words)


def _cpu_pages(layer: Layer, content: str, shards: int, fine: bool) -> list[Field]:
    """Describes CPU_ATTN's pages: a head's keys and then its values, packed for the instruction set."""
    spec, isa = layer.spec, layer.module.isa
    _, heads, tokens, _ = layer.view.shape
    head_bytes = tokens * spec.state_content_size_bytes
    field = partial(layer.field, shards=shards, heads=heads, head_stride=layer.stride_bytes(1))
    # Keys and values are each so many rows, and a row runs through the page's tokens a tile at a time.
    rows = {"vec": (spec.head_size, 1), "vec16": (spec.head_size, 1), "amx": (1, spec.head_size // 16)}.get(
        isa
    )
    if not fine or rows is None or tokens % _CPU_TILE_TOKENS or spec.kv_quant_mode.name != "NONE":
        return [field("", f"{content}, packed for {isa} in pages of {tokens} tokens", row_bytes=head_bytes)]
    tiles = tokens // _CPU_TILE_TOKENS
    return [
        field(
            part,
            f"{content}, packed for {isa}",
            skip_bytes=skip_bytes,
            rows=count,
            row_stride=head_bytes // 2 // count,
            cells=tiles,
            cell_stride=head_bytes // 2 // count // tiles,
            row_bytes=head_bytes // 2 // count // tiles,
        )
        for part, skip_bytes, count in zip(("keys", "values"), (0, head_bytes // 2), rows, strict=True)
    ]


def _whole_pages(layer: Layer, content: str, most_shards: int) -> Field:
    """Describes pages of unknown layout. A rank's page counts as one head, so it is never cut."""
    _, slots, states, _ = layer.view.shape
    slot_bytes = states * layer.spec.state_content_size_bytes
    if slots > 1 and states > 1 and layer.stride_bytes(1) < layer.stride_bytes(2):
        order, runs = "token", {"row_bytes": slots * slot_bytes}
    else:
        order, runs = "head", {"row_bytes": slot_bytes, "rows": slots, "row_stride": layer.stride_bytes(1)}
    page = f"whole {order}-major pages of {slots} x {states} x {layer.spec.state_content_size_bytes} bytes"
    shards = min(most_shards, layer.ranks.tp_size)
    return layer.field("", f"{content} on {_platform()}, {page}", shards=shards, **runs)


def _platform() -> str:
    """Names the platform. On ROCm the GPU's generation and a switch also decide how pages are packed."""
    from vllm import envs
    from vllm.platforms import current_platform

    if not current_platform.is_rocm():
        return str(current_platform.device_name)
    generation = current_platform.get_device_capability().as_version_str()
    return (
        f"rocm {generation}, VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT={int(envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT)}"
    )


def _head_shards(layer: Layer, vllm_config: Any) -> int:
    """Counts the different sets of the layer's heads among the TP ranks. Other ranks hold copies.

    vLLM gives this number for MLA only. Elsewhere a rank with a single head may hold a copy of another's, and
    we assume so only if the model's configuration allows just one head count. Too high a result is safe: at
    worst, a pair with unequal TP is refused.
    """
    tp_size = layer.ranks.tp_size
    if layer.spec.max_tp_shards is not None:
        return min(int(layer.spec.max_tp_shards), tp_size)
    if layer.spec.num_kv_heads > 1:
        return tp_size
    models = [vllm_config.model_config, getattr(vllm_config.speculative_config, "draft_model_config", None)]
    counts = set()
    for model in filter(None, models):
        counts |= {model.get_total_num_kv_heads(), *_kv_head_counts(model.hf_text_config.to_dict())}
    possible = {count for count in counts if count > 0 and tp_size % count == 0}
    return possible.pop() if len(possible) == 1 else tp_size


def _kv_head_counts(value: object, key: str = "") -> Iterator[int]:
    """Every count of KV heads in a configuration, as some models vary it from layer to layer."""
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _kv_head_counts(inner, str(inner_key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _kv_head_counts(inner, key)
    elif isinstance(value, int) and _KV_HEAD_COUNT_KEY.search(key):
        yield value
