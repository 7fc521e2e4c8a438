"""Reads vLLM's cache into the description that the planner works from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from nixl_connector.engine.kv_cache import specs
from nixl_connector.engine.kv_cache.attention import attention_fields
from nixl_connector.engine.kv_cache.layer import Layer, Ranks
from nixl_connector.engine.kv_cache.recurrent import state_fields
from nixl_connector.engine.vllm_types import KVCacheConfig
from nixl_connector.errors import SetupError
from nixl_connector.layout.geometry import MAX_TOKENS, Field, Group, Kind, RankGeometry

_UPGRADE = "Upgrade nixl-connector, or serve this model without --kv-transfer-config."


def describe_groups(vllm_config: Any, kv_cache_config: KVCacheConfig) -> tuple[Group, ...]:
    """One group for each of vLLM's, the same in the scheduler and in every worker."""
    if not kv_cache_config.kv_cache_groups:
        raise SetupError("This model keeps no KV cache to hand off. Serve it without --kv-transfer-config.")

    travelling = travelling_group_ids(kv_cache_config)
    for index in travelling:
        _require_known(kv_cache_config.kv_cache_groups[index])
    shards = vllm_config.parallel_config.decode_context_parallel_size
    interleave = specs.dcp_interleave_tokens(vllm_config, kv_cache_config) if shards > 1 else 1
    caching = vllm_config.cache_config.enable_prefix_caching
    return tuple(
        _describe_group(group, shards, interleave, caching)
        if index in travelling
        else Group(Kind.FULL, MAX_TOKENS)
        for index, group in enumerate(map(specs.cache_group, kv_cache_config.kv_cache_groups))
    )


def travelling_group_ids(kv_cache_config: KVCacheConfig) -> tuple[int, ...]:
    """The groups whose bytes are handed off. The others have no fields and empty block tables."""
    return tuple(
        index
        for index, group in enumerate(kv_cache_config.kv_cache_groups)
        if group.enable_kv_transfer and specs.cache_group(group).policy != "none"
    )


def _require_known(vllm_group: Any) -> None:
    """Refuses a group with a class that we do not know, or with a new field that is in use."""
    group = specs.cache_group(vllm_group)
    classes = [type(spec).__name__ for spec in group.specs.values()]
    unknown = [name for name in classes if name not in specs.PAGE_CLASSES]
    for name in [group.class_name] if group.policy is None else unknown:
        if name in specs.REFUSED_CLASSES:
            raise SetupError(f"vLLM's {name} cannot be handed off: {specs.REFUSED_CLASSES[name]}")
        raise SetupError(f"vLLM's cache class {name} is not one that we can read. {_UPGRADE}")
    for owner in (vllm_group, group.settings, *group.specs.values()):
        for name in specs.unknown_fields_in_use(owner):
            raise SetupError(
                f"vLLM's {type(owner).__qualname__} has {name}={getattr(owner, name)!r}, and we do not know "
                f"what that field means for the cache. {_UPGRADE}"
            )


def _describe_group(group: specs.CacheGroup, shards: int, interleave: int, caching: bool) -> Group:
    if group.policy == "recurrent":
        return Group(Kind.STATE, group.block_size)
    if group.policy == "ring":  # One block, overwritten in a circle: like a state, it fits one length only.
        return Group(Kind.STATE, MAX_TOKENS)

    window = 0
    if group.policy == "sliding":  # A drafter with several modules re-reads tokens behind the window.
        window = group.settings.sliding_window + group.settings.extra_retained_tokens
    elif group.policy == "chunked":
        window = group.settings.attention_chunk_size
    if not group.dcp_sharded:
        shards = interleave = 1
    return Group(
        Kind.WINDOW if window else Kind.FULL,
        block_tokens=group.block_size * shards,
        window_tokens=window,
        chunked=group.policy == "chunked",
        shards=shards,
        interleave_tokens=interleave,
        replayed=not group.prefix_cacheable,
        prefix_cached=caching and group.prefix_cacheable,
    )


def block_tables(
    groups: Sequence[Group],
    kv_cache_config: KVCacheConfig,
    block_ids: Sequence[Sequence[int]],
    num_tokens: int,
) -> list[list[int]]:
    """The blocks that hold a request's first `num_tokens`, from vLLM's block ids for all groups.

    Tables are indexed by position and keep vLLM's null blocks. A state's has one entry: the running state,
    without the checkpoints before it and the speculative slots after it.
    """
    tables: list[list[int]] = [[] for _ in groups]
    for index in travelling_group_ids(kv_cache_config):
        end = -(-num_tokens // groups[index].block_tokens)
        start = max(end - 1, 0) if groups[index].kind is Kind.STATE else 0
        tables[index] = list(block_ids[index][start:end])
    return tables


def current_ranks() -> Ranks:
    """Reads this worker's TP and DCP ranks from vLLM."""
    from vllm.distributed import get_dcp_group, get_tp_group

    tp = get_tp_group()
    return Ranks(tp_rank=tp.rank_in_group, tp_size=tp.world_size, dcp_rank=get_dcp_group().rank_in_group)


def describe_cache(
    vllm_config: Any,
    kv_cache_config: KVCacheConfig,
    kv_caches: Mapping[str, torch.Tensor],
    ranks: Ranks | None = None,
) -> tuple[RankGeometry, list[torch.Tensor]]:
    """This worker's geometry, and its regions as flat views of bytes: one for each allocation."""
    groups = describe_groups(vllm_config, kv_cache_config)
    ranks = ranks or current_ranks()
    regions: dict[int, torch.Tensor] = {}
    layers = []
    try:
        for group, name, spec in _owning_layers(kv_cache_config):
            storage = kv_caches[name].untyped_storage()
            if storage.data_ptr() not in regions:
                empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
                regions[storage.data_ptr()] = empty.set_(storage)
            layer = Layer(
                name=name,
                spec=spec,
                module=vllm_config.compilation_config.static_forward_context[name],
                view=kv_caches[name],
                num_blocks=kv_cache_config.num_blocks,
                group=group,
                is_state=groups[group].kind is Kind.STATE,
                region=list(regions).index(storage.data_ptr()),
                ranks=ranks,
            )
            layers.append(layer)
        fields = tuple(_fields(layers, vllm_config))
        fine_fields = tuple(_fields(layers, vllm_config, fine=True))
        revised_fields = _fields(layers, vllm_config, revised=True)
        geometry = RankGeometry(
            groups=groups,
            num_blocks=kv_cache_config.num_blocks,
            region_bytes=tuple(region.numel() for region in regions.values()),
            fields=fields,
            fine_fields=() if fine_fields == fields else fine_fields,
            shard=ranks.dcp_rank,
            revised_fields=tuple(new for new, old in zip(revised_fields, fields, strict=True) if new != old),
            causal=all(specs.is_causal(layer.spec, layer.module) for layer in layers),
        )
    except ValueError as error:
        raise SetupError(f"vLLM's KV cache is not laid out as we expect: {error}. {_UPGRADE}") from error
    return geometry, list(regions.values())


def _fields(
    layers: list[Layer], vllm_config: Any, *, fine: bool = False, revised: bool = False
) -> Iterator[Field]:
    for layer in layers:
        if hasattr(layer.spec, "mamba_type"):
            yield from state_fields(layer, fine=fine)
        else:
            yield from attention_fields(layer, vllm_config, fine=fine, revised=revised)


def _owning_layers(kv_cache_config: KVCacheConfig) -> Iterator[tuple[int, str, Any]]:
    """Yields the group index, name and spec of this worker's layers, but for any that shares another's KV."""
    owners = {name for tensor in kv_cache_config.kv_cache_tensors for name in tensor.layers}
    for index in travelling_group_ids(kv_cache_config):
        for name, spec in specs.cache_group(kv_cache_config.kv_cache_groups[index]).specs.items():
            if name in owners:
                yield index, name, spec
