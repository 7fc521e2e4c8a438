"""Caches of imaginary engines, laid out as vLLM lays out real ones, for checks that need no model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from nixl_connector.layout.geometry import Field, Group, Kind, RankGeometry

LAYOUTS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
"""Orders of the axes layer, block, head, token (N) and content, outermost first."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    """A layer that keeps something per token. An MLA latent or an indexer's key is a single head."""

    heads: int = 8
    head_bytes: int = 64
    """Of key and value together."""
    format: str = "bfloat16"
    window_tokens: int = 0
    replayed: bool = False
    """The window is left out of the prefix cache."""
    cell_tokens: int = 1
    """Tokens that a compressed cache keeps as one entry."""
    scale_bytes: int = 0
    """Of quantisation scales per token and head, which are kept apart."""


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """A Mamba2 or gated-delta-net layer: a convolution over three projections, then a state per head."""

    heads: int = 16
    groups: int = 2
    """Two of the projections have this many heads, and are replicated where there are more ranks."""
    head_channels: int = 4
    conv_rows: int = 3
    state_bytes: int = 128


Layer = Attention | Recurrent


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """How an engine is run."""

    tp: int = 1
    pp_cuts: tuple[int, ...] = ()
    """The first layer of each pipeline stage but the first."""
    dcp: int = 1
    interleave_tokens: int = 1
    block_tokens: int = 16
    kernel_block_tokens: int | None = None
    layout: str = "LBNHC"
    packed: bool = False
    """A head's page is opaque, as in CPU attention."""
    hybrid: bool = True
    """Windowed layers have groups of their own."""
    conv_layout: str = "SD"
    """SD keeps the channels of a convolution's row together, DS the rows of a channel."""
    region_per_layer: bool = False
    num_blocks: int = 64


def build(layers: Sequence[Layer], deployment: Deployment) -> tuple[RankGeometry, ...]:
    """The geometry of each rank, stage by stage. Layer i has the fields "layers.i.*"."""
    if deployment.layout not in LAYOUTS or deployment.conv_layout not in ("SD", "DS"):
        raise ValueError(f"unknown layout {deployment.layout!r} or {deployment.conv_layout!r}")
    groups = tuple(dict.fromkeys(_group(layer, deployment) for layer in layers))
    return tuple(
        _rank({index: layers[index] for index in range(first, end)}, groups, deployment, tp_rank)
        for first, end in pairwise((0, *deployment.pp_cuts, len(layers)))
        for tp_rank in range(deployment.tp)
    )


def _group(layer: Layer, deployment: Deployment) -> Group:
    if isinstance(layer, Recurrent):
        return Group(Kind.STATE, deployment.block_tokens)
    if layer.window_tokens and deployment.hybrid:
        return Group(Kind.WINDOW, deployment.block_tokens, layer.window_tokens, replayed=layer.replayed)
    shards = deployment.dcp
    interleave_tokens = deployment.interleave_tokens if shards > 1 else 1
    return Group(
        Kind.FULL, deployment.block_tokens * shards, shards=shards, interleave_tokens=interleave_tokens
    )


def _rank(
    layers: dict[int, Layer], groups: tuple[Group, ...], deployment: Deployment, tp_rank: int
) -> RankGeometry:
    stacks: dict[tuple[Layer, int], list[int]] = defaultdict(list)
    for index, layer in layers.items():
        stacks[layer, index if deployment.region_per_layer else 0].append(index)
    fields: list[Field] = []
    region_bytes: list[int] = []
    for (layer, _), indices in stacks.items():
        if deployment.region_per_layer or not region_bytes:
            region_bytes.append(0)
        group = groups.index(_group(layer, deployment))
        arrays = (
            _attention(layer, len(indices), deployment, tp_rank)
            if isinstance(layer, Attention)
            else _recurrent(layer, len(indices), deployment, tp_rank)
        )
        for first_layer, layer_stride, nbytes in arrays:
            fields += (
                replace(
                    field,
                    name=f"layers.{index}.{field.name}",
                    group=group,
                    region=len(region_bytes) - 1,
                    offset=region_bytes[-1] + nth * layer_stride + field.offset,
                )
                for nth, index in enumerate(indices)
                for field in first_layer
            )
            region_bytes[-1] += nbytes
    return RankGeometry(
        groups=groups,
        num_blocks=deployment.num_blocks,
        region_bytes=tuple(region_bytes),
        fields=tuple(fields),
        shard=tp_rank % deployment.dcp,
    )


_Array = tuple[list[Field], int, int]
"""A stack of like layers: the fields of the first, the stride from one to the next, and the size of all."""


def _attention(layer: Attention, count: int, deployment: Deployment, tp_rank: int) -> Iterator[_Array]:
    page_tokens = deployment.kernel_block_tokens or deployment.block_tokens
    if deployment.block_tokens % page_tokens or page_tokens % layer.cell_tokens:
        raise ValueError(f"kernel blocks of {page_tokens} tokens do not fit the blocks or the cells")
    pages, cells = deployment.block_tokens // page_tokens, page_tokens // layer.cell_tokens
    together = cells if deployment.packed else 1
    for name, nbytes in (("kv", layer.head_bytes), ("scales", layer.scale_bytes)):
        if not nbytes:
            continue
        field = _field(name, layer.heads, nbytes * together, deployment.tp, tp_rank)
        sizes = {
            "L": count,
            "B": deployment.num_blocks * pages,
            "H": field.heads,
            "N": cells // together,
            "C": field.row_bytes,
        }
        strides, total = _strides(deployment.layout, sizes)
        field = replace(
            field,
            format=layer.format + (" packed" if deployment.packed else ""),
            block_stride=strides["B"] * pages,
            pages=pages,
            page_stride=strides["B"],
            cells=sizes["N"],
            cell_stride=strides["N"],
            head_stride=strides["H"],
        )
        yield [field], strides["L"], total


def _recurrent(layer: Recurrent, count: int, deployment: Deployment, tp_rank: int) -> Iterator[_Array]:
    item_bytes, padding_bytes, rows = 2, 64, layer.conv_rows
    conv = [
        _field(f"conv.{name}", heads, item_bytes, deployment.tp, tp_rank, layer.head_channels)
        for name, heads in (("x", layer.heads), ("b", layer.groups), ("c", layer.groups))
    ]
    *firsts, channels = accumulate((field.heads for field in conv), initial=0)
    within, conv_bytes = _strides(deployment.conv_layout + "C", {"S": rows, "D": channels, "C": item_bytes})
    fields = [
        replace(field, offset=first * within["D"], head_stride=within["D"], rows=rows, row_stride=within["S"])
        for field, first in zip(conv, firsts, strict=True)
    ]
    state = _field("state", layer.heads, layer.state_bytes, deployment.tp, tp_rank)
    fields.append(replace(state, offset=conv_bytes, head_stride=layer.state_bytes))
    page_bytes = conv_bytes + state.heads * layer.state_bytes + padding_bytes
    strides, total = _strides(
        deployment.layout, {"L": count, "B": deployment.num_blocks, "H": 1, "N": 1, "C": page_bytes}
    )
    yield [replace(field, block_stride=strides["B"]) for field in fields], strides["L"], total


def _field(name: str, heads: int, row_bytes: int, tp: int, tp_rank: int, channels: int = 1) -> Field:
    """A rank's heads of a field that is yet to be placed, each divided into `channels`."""
    if heads % tp and tp % heads:
        raise ValueError(f"{heads} heads cannot be shared among {tp} ranks")
    return Field(
        name=name,
        format="bfloat16",
        group=0,
        region=0,
        offset=0,
        block_stride=0,
        row_bytes=row_bytes,
        total_heads=heads * channels,
        first_head=heads * tp_rank // tp * channels,
        heads=max(heads // tp, 1) * channels,
    )


def _strides(order: str, sizes: dict[str, int]) -> tuple[dict[str, int], int]:
    """The strides and the size of a dense array."""
    strides, total = {}, 1
    for axis in reversed(order):
        strides[axis], total = total, total * sizes[axis]
    return strides, total
