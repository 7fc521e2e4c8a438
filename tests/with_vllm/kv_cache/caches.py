"""Real vLLM models and caches for every rank of an engine, built in this process without starting one.

vLLM makes the layers, specs, groups and tensors. Only the process groups are stand-ins, and the name of the
attention backend where a test asks for one that needs a GPU.
"""

import copy
import inspect
import os
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

import numpy as np
import torch

from nixl_connector.engine.kv_cache import describe
from nixl_connector.engine.kv_cache.layer import Ranks
from nixl_connector.engine.kv_cache.specs import cache_group
from nixl_connector.layout.bundles import SOURCE, TARGET
from nixl_connector.layout.planner import pair
from tests.support.lanes import in_table, split

NUM_BLOCKS = 40


@cache
def _prepare_vllm():
    import vllm.triton_utils
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    registry._run_in_subprocess = lambda inspect_model: inspect_model()  # Saves seconds for each model.
    check = type(current_platform).check_and_update_config

    def check_as_if_with_triton(vllm_config):  # Later versions insist on it, though we run no model.
        with mock.patch.object(vllm.triton_utils, "HAS_TRITON", True):
            check(vllm_config)

    if "requires Triton" in inspect.getsource(check):
        type(current_platform).check_and_update_config = staticmethod(check_as_if_with_triton)


def engine_config(model, **arguments):
    from vllm.engine.arg_utils import EngineArgs

    _prepare_vllm()
    defaults = {"enforce_eager": True, "max_model_len": 256, "skip_tokenizer_init": True}
    with mock.patch.dict(os.environ):  # vLLM writes its choices there.
        return EngineArgs(model=str(model), **defaults | arguments).create_engine_config()


@dataclass
class Worker:
    ranks: Ranks
    pp_rank: int
    config: object
    model: torch.nn.Module
    cache_config: object = None
    views: dict = None

    @property
    def layers(self):
        return self.config.compilation_config.static_forward_context

    def describe(self):
        return describe.describe_cache(self.config, self.cache_config, self.views, self.ranks)


class Engine:
    """`adapt(layers)` may alter a rank's layers, and `respec(name, spec)` what they ask of the cache."""

    def __init__(
        self,
        model,
        *,
        tp=1,
        pp=1,
        dcp=1,
        layout="LBHNC",
        conv="DS",
        backend=None,
        kernel_block=None,
        adapt=None,
        respec=None,
        **arguments,
    ):
        from vllm.platforms import current_platform
        from vllm.v1.core.kv_cache_utils import generate_scheduler_kv_cache_config

        self.conv = conv
        self.config = engine_config(
            model,
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            num_gpu_blocks_override=NUM_BLOCKS,
            **arguments,
        )
        self.config.cache_config.kv_cache_layout = layout
        self.workers, wishes = [], []
        for pp_rank, tp_rank in np.ndindex(pp, tp):
            config = copy.copy(self.config)
            config.compilation_config = copy.deepcopy(config.compilation_config)
            ranks = Ranks(tp_rank, tp, tp_rank % dcp)
            with _as_worker(config, ranks, pp_rank, conv):
                worker = Worker(ranks, pp_rank, config, _model(config))
                current_platform.update_block_size_for_backend(config)
                if backend:
                    _rename_backends(worker.layers, backend)
                if adapt:
                    adapt(worker.layers)
                wishes.append(_wishes(config, respec))
            self.workers.append(worker)

        self.config.parallel_config.decode_context_parallel_size = dcp
        cache_configs = _plan(self.config, wishes)
        self.cache_config = generate_scheduler_kv_cache_config(cache_configs)
        self.groups = describe.describe_groups(self.config, self.cache_config)
        for worker, cache_config in zip(self.workers, cache_configs, strict=True):
            worker.cache_config = cache_config
            worker.views = _allocate(cache_config, layout, kernel_block)

    def describe(self):
        """Each rank's geometry, and each rank's regions."""
        with conv_layout(self.conv):
            return tuple(zip(*(worker.describe() for worker in self.workers), strict=True))

    def memory(self):
        return [region.clone() for regions in self.describe()[1] for region in regions]


def conv_layout(layout):
    return mock.patch("vllm.model_executor.layers.mamba.mamba_utils.get_conv_state_layout", lambda: layout)


@contextmanager
def _as_worker(config, ranks, pp_rank, conv):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.utils.torch_utils import set_default_torch_dtype

    def group(rank, size):
        first, last = rank == 0, rank == size - 1
        return mock.MagicMock(rank_in_group=rank, world_size=size, is_first_rank=first, is_last_rank=last)

    groups = {name: group(0, 1) for name in ("_DP", "_DCP", "_PCP", "_EP", "_WORLD")}
    groups["_TP"] = group(ranks.tp_rank, ranks.tp_size)
    groups["_PP"] = group(pp_rank, config.parallel_config.pipeline_parallel_size)
    with (
        mock.patch.multiple(parallel_state, **groups),
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        conv_layout(conv),
    ):
        yield


def _model(config):
    from vllm.model_executor.model_loader.utils import initialize_model

    return initialize_model(config)


def _rename_backends(layers, name):
    for layer in layers.values():
        if hasattr(layer, "attn_backend"):
            layer.attn_backend = type(name, (layer.attn_backend,), {"get_name": staticmethod(lambda: name)})


def _wishes(config, respec):
    from vllm.v1.worker.gpu import attn_utils

    respec = respec or (lambda name, spec: spec)
    if hasattr(attn_utils, "get_kv_cache_spec"):
        return {name: respec(name, spec) for name, spec in attn_utils.get_kv_cache_spec(config).items()}
    wishes = attn_utils.get_kv_cache_layer_configs(config)
    return {name: replace(spec, spec=respec(name, spec.spec)) for name, spec in wishes.items()}


def _plan(config, wishes):
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.engine import core

    if hasattr(managers, "register_all_kvcache_specs"):
        managers.register_all_kvcache_specs(config)
    memory = [1 << 30] * len(wishes)
    if hasattr(core, "get_global_kv_cache_groups"):
        return core.get_kv_cache_configs(
            config, wishes, memory, core.get_global_kv_cache_groups(config, wishes)
        )
    return core.get_kv_cache_configs(config, wishes, memory)


def _allocate(cache_config, layout, kernel_block):
    from vllm.v1.kv_cache_layout import KVCacheLayout
    from vllm.v1.worker.utils import allocate_kv_cache

    groups = map(cache_group, cache_config.kv_cache_groups)
    sizes = [
        group.block_size if group.policy == "recurrent" else kernel_block or group.block_size
        for group in groups
    ]
    return allocate_kv_cache(cache_config, torch.device("cpu"), KVCacheLayout[layout], sizes)


def block_ids(engine, num_tokens, seed):
    """Scattered blocks for one request, as vLLM lists them. Block 0 is its null block."""
    free = iter(np.random.default_rng(seed).permutation(np.arange(1, NUM_BLOCKS)).tolist())
    return [[next(free) for _ in range(-(-num_tokens // group.block_tokens))] for group in engine.groups]


def tags(name, *coordinates):
    """Bytes, never 0, that depend on a name and on every coordinate. The arrays are broadcast."""
    mixed = np.uint64(zlib.crc32(name.encode()))
    for coordinate in coordinates:
        mixed = (mixed + np.asarray(coordinate, np.uint64)) * np.uint64(0x9E3779B1) % np.uint64(1 << 32)
        mixed = mixed ^ (mixed >> np.uint64(15))
    return torch.from_numpy((mixed % np.uint64(255) + np.uint64(1)).astype(np.uint8))


def fill(engine, ids, tokens, write_attention=None):
    """Write what `tokens(group)` leave in the cache, through vLLM's views and without our fields."""
    for worker in engine.workers:
        for index, vllm_group in enumerate(worker.cache_config.kv_cache_groups):
            group = engine.groups[index]
            for name in vllm_group.layer_names:
                if hasattr(worker.layers[name], "conv1d"):
                    with _as_worker(worker.config, worker.ranks, worker.pp_rank, engine.conv):
                        _write_state(worker, name, ids[index][-1], engine.conv)
                    continue
                token = np.array(tokens(group))
                run, within = np.divmod(token % group.block_tokens, group.interleave_tokens)
                local = run // group.shards * group.interleave_tokens + within
                slot = np.array(ids[index])[token // group.block_tokens] * (
                    group.block_tokens // group.shards
                )
                mine = run % group.shards == worker.ranks.dcp_rank % group.shards
                size = group.block_tokens // group.shards
                (write_attention or _write_attention)(worker, name, token[mine], (slot + local)[mine], size)


def global_heads(worker, name):
    """Which of the model's KV heads a rank computes, according to the projection that computes them."""
    projection = getattr(worker.model.get_submodule(name.rpartition(".")[0]), "qkv_proj", None)
    if projection is None:
        return np.arange(1)
    first = projection.tp_rank // projection.num_kv_head_replicas * projection.num_kv_heads
    return first + np.arange(projection.num_kv_heads)


def _write_attention(worker, name, token, slot, block_tokens):
    view = worker.views[name].view(torch.uint8)
    pages, slots, states, content = view.shape
    page, state = np.divmod(slot * (pages // NUM_BLOCKS * states) // block_tokens, states)
    first_token = token - token % (block_tokens * NUM_BLOCKS // (pages * states))
    heads = global_heads(worker, name)
    if len(heads) != slots:
        heads = heads[0] * slots + np.arange(slots)
    view[page, :, state] = tags(name, first_token[:, None, None], heads[:, None], np.arange(content))


def _write_state(worker, name, block, conv):
    layer = worker.layers[name]
    layer.bind_kv_cache(worker.views[name])
    inputs, state = (part[block] for part in layer.kv_cache)
    # A channel's inputs lie where its weights do, so the weight loader tells which channels a rank has.
    weight = layer.conv1d.weight
    weight.data = weight.data.float()
    everything = torch.arange(len(weight) * worker.ranks.tp_size).float()
    weight.weight_loader(weight, everything[:, None, None].expand(-1, *weight.shape[1:]))
    channels, kept = weight.data[:, 0, 0].long().numpy(), weight.shape[2] - 1
    written = tags(name, channels[:, None], np.arange(kept)).to(inputs.dtype)
    (inputs if conv == "DS" else inputs.T)[:, :kept] = written
    heads = worker.ranks.tp_rank * len(state) + np.arange(len(state))
    state.flatten(1)[:] = tags(name, heads[:, None], np.arange(state[0].numel())).to(state.dtype)


def move(source, source_ids, target, target_ids, num_tokens):
    """Copy a request's first tokens as the planner says, and return the number of bytes."""
    (source_ranks, source_regions), (target_ranks, target_regions) = source.describe(), target.describe()
    source_tables = describe.block_tables(source.groups, source.cache_config, source_ids, num_tokens)
    target_tables = describe.block_tables(target.groups, target.cache_config, target_ids, num_tokens)
    moved = 0
    for lane in pair(source_ranks, target_ranks):
        for part in split(lane, *lane.span(0, num_tokens)):
            read = in_table(lane, SOURCE, part, source_tables[lane.source_group]).cut(part).extents()
            write = in_table(lane, TARGET, part, target_tables[lane.target_group]).cut(part).extents()
            stream = np.concatenate(list(_pieces(source_regions[lane.source_rank], read)))
            for piece in _pieces(target_regions[lane.target_rank], write):
                piece[:], stream = stream[: len(piece)], stream[len(piece) :]
            moved += part.nbytes
    return moved


def _pieces(regions, extents):
    runs, arrays = extents.runs(), [region.numpy() for region in regions]
    for region, offset, length in zip(runs.region, runs.offset, runs.length, strict=True):
        yield arrays[region][offset : offset + length]


def assert_hands_off(source, target, num_tokens=128, write_attention=None):
    """After a hand-off the target holds what it would have written itself, and nothing else."""
    source_ids, target_ids = block_ids(source, num_tokens, 1), block_ids(target, num_tokens, 2)

    def needed(group):
        first = group.needed(0, num_tokens)[0]
        return range(first - first % group.block_tokens, num_tokens)

    fill(source, source_ids, lambda group: range(num_tokens), write_attention)
    moved = move(source, source_ids, target, target_ids, num_tokens)
    received = target.memory()
    for regions in target.describe()[1]:
        for region in regions:
            region.zero_()
    fill(target, target_ids, needed, write_attention)
    assert any(region.any() for region in received)
    assert all(map(torch.equal, received, target.memory()))
    return moved
