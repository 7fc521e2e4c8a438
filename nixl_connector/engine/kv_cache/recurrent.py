"""Describes the page of a recurrent layer: a convolution's last inputs, and then the state proper."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from nixl_connector.engine.kv_cache.layer import Layer, dtype_name
from nixl_connector.engine.kv_cache.specs import state_alignment_bytes
from nixl_connector.layout.geometry import Field


class _Projection(NamedTuple):
    """One of the inputs that lie side by side in the convolution, each divided among the ranks by itself."""

    name: str
    heads: int
    head_channels: int
    shards: int


def state_fields(layer: Layer, *, fine: bool) -> list[Field]:
    """Describes one layer's page. `fine` cuts a convolution into single values, to suit either layout."""
    spec = layer.spec
    alignment = state_alignment_bytes(spec)
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    starts = [sum(-(-size // alignment) * alignment for size in sizes[:index]) for index in range(len(sizes))]

    projections = _projections(layer)
    if projections is None:
        return [_whole_state(layer, index, starts[index], sizes[index]) for index in range(len(sizes))]
    heads, *head_shape = spec.shapes[1]
    recurrent = layer.field(
        "state",
        f"{spec.mamba_type.name} {dtype_name(spec.dtypes[1])} {head_shape} on {layer.view.device.type}",
        shards=layer.ranks.tp_size,
        heads=heads,
        head_stride=sizes[1] // heads,
        row_bytes=sizes[1] // heads,
        skip_bytes=starts[1],
    )
    return [*_convolution_fields(layer, projections, fine), recurrent]


def _whole_state(layer: Layer, index: int, start: int, size: int) -> Field:
    """Describes a state of unknown layout. Only the same rank of an engine with equal TP can use it."""
    spec = layer.spec
    content = f"{spec.mamba_type.name} {dtype_name(spec.dtypes[index])} {list(spec.shapes[index])}"
    order = "DS" if _channels_first() else "SD"
    return layer.field(
        f"state{index}",
        f"{content} on {layer.view.device.type}, whole, convolutions {order}",
        shards=1 if spec.tp_replicated else layer.ranks.tp_size,
        row_bytes=size,
        skip_bytes=start,
    )


def _projections(layer: Layer) -> list[_Projection] | None:
    """Lists the inputs in the convolution of Mamba2 or a gated delta net. None for any other layer."""
    spec, tp_size = layer.spec, layer.ranks.tp_size
    if spec.tp_replicated or [len(shape) for shape in spec.shapes] != [2, 3] or not _kernel_size(layer):
        return None
    heads, value_channels, key_channels = spec.shapes[1]
    values = _Projection("v", heads, value_channels, tp_size)
    if spec.mamba_type.name == "MAMBA2":
        # The mixer's own count is padded to the TP size when it copies a single group to every rank.
        groups = getattr(getattr(layer.module, "norm", None), "n_groups", 0)
        shards = 1 if groups == 1 else tp_size
        found = [values, *(_Projection(name, groups // shards, key_channels, shards) for name in "BC")]
    elif spec.mamba_type.name == "GDN_ATTN":
        key_heads = getattr(layer.module, "num_k_heads", heads * tp_size) // tp_size
        found = [*(_Projection(name, key_heads, key_channels, tp_size) for name in "qk"), values]
    else:
        return None
    channels = spec.shapes[0][0 if _channels_first() else 1]
    explained = sum(part.heads * part.head_channels for part in found) == channels
    return found if explained and all(part.heads for part in found) else None


def _convolution_fields(layer: Layer, projections: list[_Projection], fine: bool) -> Iterator[Field]:
    """Describes the convolution's last inputs, without the scratch that speculative decoding appends."""
    dtype, steps = layer.spec.dtypes[0], _kernel_size(layer) - 1
    item_bytes, line_bytes = dtype.itemsize, layer.spec.shapes[0][1] * dtype.itemsize
    channel_stride, step_stride = (line_bytes, item_bytes) if _channels_first() else (item_bytes, line_bytes)
    first_channel = 0
    for name, heads, head_channels, shards in projections:
        content = f"{dtype_name(dtype)} {'DS' if _channels_first() else 'SD'}"
        if fine:
            content, heads, head_channels = dtype_name(dtype), heads * head_channels, 1
        if _channels_first() and not fine:
            runs = {"rows": head_channels, "row_stride": channel_stride, "row_bytes": steps * item_bytes}
        else:
            runs = {"rows": steps, "row_stride": step_stride, "row_bytes": head_channels * item_bytes}
        yield layer.field(
            f"conv_{name}",
            content,
            shards=shards,
            heads=heads,
            head_stride=head_channels * channel_stride,
            skip_bytes=first_channel * channel_stride,
            **runs,
        )
        first_channel += heads * head_channels


def _kernel_size(layer: Layer) -> int:
    return int(getattr(layer.module, "conv_kernel_size", 0) or getattr(layer.module, "conv_size", 0))


def _channels_first() -> bool:
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    return bool(is_conv_state_dim_first())
