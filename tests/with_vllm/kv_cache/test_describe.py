"""vLLM's caches, described and moved by the planner. test_official_vllm.py repeats this on each wheel."""

import dataclasses
import json
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from nixl_connector.engine.kv_cache import describe
from nixl_connector.engine.kv_cache.specs import cache_group
from nixl_connector.errors import SetupError
from nixl_connector.layout.geometry import Group, Incompatible, Kind
from nixl_connector.layout.planner import pair
from nixl_connector.testing.shapes import LAYOUTS
from tests.support import models
from tests.support.lanes import split
from tests.with_vllm.kv_cache.caches import NUM_BLOCKS, Engine, assert_hands_off, block_ids, move

pytestmark = pytest.mark.slow

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
EIGHT_HEADS = {"num_attention_heads": 8, "head_dim": 64}
cached = partial(Group, prefix_cached=True)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Makes engines whose attention pages are plain, as on a GPU."""

    def make(kind, **options):
        folder = models.build(kind, tmp_path_factory.getbasetemp() / "models")
        return Engine(folder, **{"backend": "FLASH_ATTN", "block_size": 32} | options)

    return make


def lanes(source, target):
    return pair(source.describe()[0], target.describe()[0])


def changed(**changes):
    return lambda name, spec: dataclasses.replace(spec, **changes)


@pytest.mark.parametrize(("source", "target"), list(pairwise((*LAYOUTS, LAYOUTS[0]))))
def test_layouts_convert_across_tp_and_block_size(engine, source, target):
    assert_hands_off(engine("llama", layout=source, tp=2), engine("llama", layout=target, block_size=64))


def test_kernel_blocks(engine):
    source = engine("llama", block_size=128, kernel_block=16)
    assert_hands_off(source, engine("llama", block_size=64, kernel_block=32, layout="LBNHC", tp=2))


def test_pipeline_stages_with_different_splits(engine):
    assert_hands_off(engine("gemma3", pp=2), engine("gemma3", pp=3))


@pytest.mark.parametrize(("source_tp", "target_tp"), [(8, 1), (2, 8), (4, 8)])
def test_more_ranks_than_heads(engine, source_tp, target_tp):
    make = partial(engine, "llama", hf_overrides=EIGHT_HEADS | {"num_key_value_heads": 2})
    moved = assert_hands_off(make(tp=source_tp), make(tp=target_tp))
    assert moved == max(target_tp, 2) * 4 * 128 * 2 * 64 * 2  # heads held, layers, tokens, K and V, bytes


def test_heads_are_not_taken_for_copies_when_their_count_is_in_doubt(engine):
    counts = {"num_key_value_heads": 4, "num_global_key_value_heads": 2}
    make = partial(engine, "llama", hf_overrides=EIGHT_HEADS | counts)
    assert_hands_off(make(tp=8), make(tp=8))
    with pytest.raises(Incompatible, match="total_heads"):
        lanes(make(tp=8), make(tp=2))


def test_only_the_window_moves(engine):
    source, target = engine("gemma3"), engine("gemma3", tp=2)
    assert set(source.groups) == {cached(Kind.WINDOW, 32, window_tokens=96), cached(Kind.FULL, 32)}
    assert assert_hands_off(source, target, 192) == 2 * (192 + 96) * 4 * 2 * 64 * 2


def test_a_window_kept_in_full_feeds_a_window(engine):
    assert_hands_off(engine("gemma3", disable_hybrid_kv_cache_manager=True), engine("gemma3"), 192)


def test_chunked_local_attention(engine):
    from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention

    def chunk_a_layer(layers):
        layer = layers["model.layers.0.self_attn.attn"]
        layer.__class__, layer.attention_chunk_size = ChunkedLocalAttention, 64

    source, target = (engine("llama", adapt=chunk_a_layer, tp=tp) for tp in (1, 2))
    assert cached(Kind.WINDOW, 32, window_tokens=64, chunked=True) in source.groups
    assert_hands_off(source, target, 96)


def test_the_mla_latent_crosses_once_for_each_rank(engine):
    make = partial(engine, "deepseek", backend="FLASHMLA")
    assert assert_hands_off(make(tp=4), make(tp=2, layout="BLHNC")) == 2 * 4 * 128 * 576 * 2


@pytest.mark.parametrize("interleave", [1, 16])
def test_decode_context_parallel(engine, interleave):
    make = partial(engine, "deepseek", backend="FLASHMLA")
    sharded = make(tp=2, dcp=2, cp_kv_cache_interleave_size=interleave)
    assert (sharded.groups[0].shards, sharded.groups[0].interleave_tokens) == (2, interleave)
    assert_hands_off(make(), sharded)


def test_the_scheduler_knows_the_interleave_that_vllm_chooses_for_the_workers(engine):
    from vllm.config import KVTransferConfig

    sharded = engine("deepseek", tp=2, dcp=2)
    config, cache_config = sharded.config, sharded.cache_config
    config.kv_transfer_config = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_consumer")
    adjust = config.adjust_dcp_kv_cache_interleave_size
    if "kv_cache_groups" in adjust.__code__.co_varnames:  # Done by the engine core, from 0.33 on.
        adjust(cache_config.kv_cache_groups)
    (group,) = describe.describe_groups(config, cache_config)
    assert group.interleave_tokens == group.block_tokens // 2


@pytest.mark.parametrize("conv", ["DS", "SD"])
@pytest.mark.parametrize(("source_tp", "target_tp"), [(1, 2), (2, 1)])
@pytest.mark.parametrize(
    ("kind", "overrides"), [("granite", {}), ("granite", {"mamba_n_groups": 2}), ("qwen3-next", {})]
)
def test_recurrent_states_across_tp(engine, kind, overrides, source_tp, target_tp, conv):
    make = partial(engine, kind, conv=conv, hf_overrides=overrides)
    assert_hands_off(make(tp=source_tp), make(tp=target_tp))


@pytest.mark.parametrize("conv", ["DS", "SD"])
def test_speculation_on_one_side_only_widens_the_convolution(engine, conv):
    make = partial(engine, "qwen3-next", conv=conv, enable_prefix_caching=False)
    assert_hands_off(make(), make(speculative_config=NGRAM))


@pytest.mark.parametrize(("source", "target"), [("DS", "SD"), ("SD", "DS")])
def test_convolution_layouts_convert(engine, source, target):
    assert_hands_off(engine("granite", conv=source), engine("granite", conv=target, tp=2))


def test_other_states_need_equal_tp(engine):
    from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

    def disguise(name, spec):
        is_state = hasattr(spec, "mamba_type")
        return dataclasses.replace(spec, mamba_type=MambaAttentionBackendEnum.LINEAR) if is_state else spec

    make = partial(engine, "granite", respec=disguise)
    assert_hands_off(make(tp=2), make(tp=2))
    with pytest.raises(Incompatible, match="state0"):
        lanes(make(tp=1), make(tp=2))


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("speculation", [None, NGRAM])
@pytest.mark.parametrize("role", ["prefill", "load"])
def test_a_state_table_names_the_block_that_the_kernels_use(engine, role, speculation, prefix_caching):
    import torch
    from vllm import SamplingParams
    from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

    hybrid = engine(
        "granite", max_model_len=1024, enable_prefix_caching=prefix_caching, speculative_config=speculation
    )
    manager = KVCacheManager(hybrid.cache_config, 1024, **_block_sizes(hybrid), enable_caching=False)
    request = Request("a", [1] * 600, SamplingParams(), None)
    if role == "prefill":
        manager.allocate_slots(request, 599)
    else:
        manager.allocate_slots(request, 0, num_external_computed_tokens=599, delay_cache_blocks=True)
    ids = manager.get_block_ids("a")
    tables = describe.block_tables(hybrid.groups, hybrid.cache_config, ids, 599)

    index = [group.kind for group in hybrid.groups].index(Kind.STATE)
    spec = next(iter(cache_group(hybrid.cache_config.kv_cache_groups[index]).specs.values()))
    mode = [spec.mamba_cache_mode] if hasattr(spec, "mamba_cache_mode") else [prefix_caching, 0]
    used = mamba_get_block_table_tensor(torch.tensor([ids[index]]), torch.tensor([599]), spec, *mode)
    assert tables[index] == [used[0, 0]] != [0]
    assert (len(ids[index]) > 1) == bool(prefix_caching or speculation)


def _block_sizes(hybrid):
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

    sizes = resolve_kv_cache_block_sizes(hybrid.cache_config, hybrid.config)
    return dict(zip(("scheduler_block_size", "hash_block_size"), sizes, strict=True))


@pytest.mark.parametrize("is_a_tail", [False, True])
def test_a_compressors_ring_is_a_state(engine, is_a_tail):
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager

    def add_ring(layers):
        layer = layers["model.layers.0.self_attn.attn"]
        page = {"block_size": 32, "num_kv_heads": 4, "head_size": 64, "dtype": layer.kv_cache_torch_dtype}
        layer.get_kv_cache_spec = lambda _: specs.CircularBufferSpec(**page)
        if is_a_tail and hasattr(specs, "KpoolTailSpec"):  # Only 0.31 has a class for that.
            layer.get_kv_cache_spec = lambda _: specs.KpoolTailSpec(**page, sliding_window=32)
        layer.get_kv_cache_config = lambda _: CircularBufferManager.layer_config(specs.AttentionSpec(**page))

    source, target = (engine("llama", adapt=add_ring) for _ in range(2))
    assert [group.kind for group in source.groups].count(Kind.STATE) == 1
    ids = [block_ids(side, 100, seed) for seed, side in enumerate((source, target))]
    ring = [group.kind for group in source.groups].index(Kind.STATE)
    sent, received = (side.workers[0].views["model.layers.0.self_attn.attn"] for side in (source, target))
    sent[ids[0][ring]] = 1
    move(source, ids[0], target, ids[1], 100)
    assert received[ids[1][ring]].eq(1).all()


def test_a_shared_layer_moves_once(engine):
    def share(layers):
        layers["model.layers.3.self_attn.attn"].kv_sharing_target_layer_name = "model.layers.1.self_attn.attn"

    from vllm.v1.worker.utils import add_kv_sharing_layers_to_kv_cache_groups

    (worker,) = engine("llama", adapt=share).workers
    sharer, owner = "model.layers.3.self_attn.attn", "model.layers.1.self_attn.attn"
    add_kv_sharing_layers_to_kv_cache_groups({sharer: owner}, worker.cache_config.kv_cache_groups)
    worker.views[sharer] = worker.views[owner]
    assert [field.name.split(".")[2] for field in worker.describe()[0].fields] == ["0", "1", "2"]


def test_a_drafters_layers_travel_like_any_others(engine):
    def add_drafter(layers):
        layers["model.layers.4.self_attn.attn"] = layers["model.layers.0.self_attn.attn"]

    drafting, plain = engine("llama", adapt=add_drafter), engine("llama")
    sizes = [split(lane, 0, 32)[0].nbytes for side in (drafting, plain) for lane in lanes(drafting, side)]
    assert sizes == [layers * 32 * 4 * 2 * 64 * 2 for layers in (5, 4)]
    with pytest.raises(Incompatible, match=r"layers\.4.*absent"):
        lanes(plain, drafting)


def test_padded_pages(engine):
    assert_hands_off(engine("llama", respec=changed(page_size_padded=40960)), engine("llama", tp=2))


def fp8(layers, k_scale=1.0, cache_dtype="fp8"):
    import torch

    for layer in layers.values():
        layer.kv_cache_dtype, layer.kv_cache_torch_dtype = cache_dtype, torch.uint8
        layer._k_scale.fill_(k_scale)
        layer._k_scale_float = k_scale


def fp8_by_head(layers, k_scales=(0.5, 0.25, 2.0, 4.0)):
    """As vLLM loads a checkpoint of llm-compressor's that has a scale for each of the model's KV heads."""
    import torch
    from vllm.distributed import get_tp_group
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

    fp8(layers)
    scheme = {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": True}
    for layer in layers.values():
        layer.quant_config = SimpleNamespace(kv_cache_scheme=scheme)
        method = compressed_tensors.CompressedTensorsKVCacheMethod(layer.quant_config)
        method.create_weights(layer)
        first = get_tp_group().rank_in_group * len(k_scales) // get_tp_group().world_size
        layer.k_scale.data = torch.tensor(k_scales[first : first + layer.num_kv_heads], dtype=torch.float32)
        method.process_weights_after_loading(layer)


def test_fp8_needs_equal_scales_and_type(engine):
    source = engine("llama", adapt=fp8)
    assert_hands_off(source, engine("llama", tp=2, adapt=partial(fp8, cache_dtype="fp8_e4m3")))
    with pytest.raises(Incompatible, match=r"k_scale 1\.0.*k_scale 0\.5.*checkpoint"):
        lanes(source, engine("llama", adapt=partial(fp8, k_scale=0.5)))
    with pytest.raises(Incompatible, match=r"e4m3.*e5m2.*--kv-cache-dtype"):
        lanes(source, engine("llama", adapt=partial(fp8, cache_dtype="fp8_e5m2")))


def test_scales_by_head_are_compared_head_by_head(engine):
    make = partial(engine, "llama", adapt=fp8_by_head)
    one_head, two_heads = make(tp=4), make(tp=2)
    assert_hands_off(one_head, make(tp=4))
    assert_hands_off(one_head, two_heads)
    for tp in (1, 4):
        other = make(tp=tp, adapt=partial(fp8_by_head, k_scales=(0.5, 0.25, 1.0, 4.0)))
        with pytest.raises(Incompatible, match=r"head 2 .* \(2\.0, 1\.0\) .* \(1\.0, 1\.0\) .*checkpoint"):
            lanes(one_head, other)
    with pytest.raises(Incompatible, match="checkpoint"):
        lanes(one_head, engine("llama", adapt=fp8))


def test_a_single_scale_is_read_on_the_host(engine):
    (worker,) = engine("llama", adapt=partial(fp8, k_scale=0.5)).workers
    for layer in worker.layers.values():  # Reading these raises.
        layer._k_scale, layer._v_scale = layer._k_scale.to("meta"), layer._v_scale.to("meta")
    assert worker.describe()[0].fields[0].format.endswith("k_scale 0.5, v_scale 1.0")


@pytest.mark.parametrize(
    "backend", ["FLASH_ATTN_MLA_SPARSE_FA4", "FLASHINFER_MLA_SPARSE_SM90", "FLASHINFER_MLA_SPARSE_SM120"]
)
def test_the_default_sparse_backends_feed_each_other(engine, backend):
    target = engine("deepseek", backend="FLASHMLA_SPARSE", block_size=64)
    assert assert_hands_off(engine("deepseek", backend=backend, tp=2), target) == 4 * 128 * 576 * 2


UNDECLARED_COPIES = changed(block_size=64, tokens_per_state=2, max_tp_shards=None)


def test_copies_that_vllm_does_not_declare_are_known_by_their_backend(engine):
    make = partial(engine, "deepseek", backend="FLASHMLA_SPARSE_DSV41", respec=UNDECLARED_COPIES)
    source = make(tp=2)
    assert assert_hands_off(source, make()) == 4 * 64 * 576 * 2
    declared = changed(block_size=64, tokens_per_state=2)  # As vLLM 0.35 has it.
    assert_hands_off(source, make(tp=2, respec=declared))
    with pytest.raises(Incompatible, match="--tensor-parallel-size"):
        lanes(make(tp=2, backend="NOVEL"), make(backend="NOVEL"))


# What the release before `revised_fields` described, which its engines compare ours with. Never change one.
RELEASED = Path(__file__).with_name("released_caches.json")
RELEASED_CASES = {
    "windows": ("gemma3", {}),
    "one scale": ("llama", {"adapt": partial(fp8, k_scale=0.5)}),
    "scales by head": ("llama", {"adapt": fp8_by_head}),
    "a scale for one head": ("llama", {"adapt": partial(fp8_by_head, k_scales=(0.5,) * 4), "tp": 4}),
    "sparse": ("deepseek", {"backend": "FLASH_ATTN_MLA_SPARSE_FA4", "respec": changed(block_size=64)}),
    "copies": ("deepseek", {"backend": "FLASHMLA_SPARSE_DSV41", "respec": UNDECLARED_COPIES}),
    "copies beside states": (
        "qwen3-next",
        {"backend": "QWEN4_EXP_QSA_INDEXER", "block_size": 1024, "mamba_ssm_cache_dtype": "float32"},
    ),
}


def compared(geometry):
    """What a peer compares, for each kind of field."""

    def line(f):
        g = geometry.groups[f.group]
        heads = f"heads {f.first_head}+{f.heads} of {f.total_heads}"
        return f"{g.kind} {g.window_tokens}; {f.format}; {heads}; {f.cells} x {f.rows} x {f.row_bytes}"

    return [sorted(set(map(line, fields))) for fields in (geometry.fields, geometry.fine_fields)]


def as_released(ranks):
    """Without what that release neither sends nor reads."""
    return [
        dataclasses.replace(
            rank,
            groups=tuple(dataclasses.replace(group, prefix_cached=False) for group in rank.groups),
            fields=tuple(dataclasses.replace(field, head_scales=()) for field in rank.fields),
            revised_fields=(),
        )
        for rank in ranks
    ]


@pytest.mark.parametrize("case", RELEASED_CASES)
def test_a_like_engine_of_the_release_before_pairs_by_the_same_lanes(engine, case):
    def plan(source, target):
        return [(repr(lane), split(lane, *lane.span(0, 64))) for lane in pair(source, target)]

    kind, options = RELEASED_CASES[case]
    ours = engine(kind, **{"tp": 2} | options).describe()[0]
    assert compared(ours[-1]) == json.loads(RELEASED.read_text())[case]
    theirs = as_released(ours)
    assert plan(ours, theirs) == plan(theirs, ours) == plan(theirs, theirs)


def test_scales_per_token_travel_with_their_values(engine):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    make = partial(
        engine,
        "llama",
        backend="TRITON_ATTN",
        adapt=partial(fp8, cache_dtype="fp8_per_token_head"),
        respec=lambda name, spec: TritonAttentionBackend.customize_spec(spec),
    )
    assert assert_hands_off(make(tp=2), make(block_size=64)) == 4 * 4 * 128 * 2 * (64 + 4)


@pytest.mark.parametrize("compression", [1, 4])
def test_indexer_and_compressed_pages_move_whole_across_tp(engine, compression):
    def make(block_size=64, **options):
        page = changed(block_size=block_size, tokens_per_state=compression, state_content_bytes=132)
        return engine("deepseek", backend="DEEPSEEK_V32_INDEXER", respec=page, **options)

    assert_hands_off(make(tp=2), make(block_size=128, kernel_block=64))
    with pytest.raises(Incompatible, match=r"on the sender .* follows from --block-size"):
        lanes(make(), make(block_size=32))


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC"])
def test_pages_of_an_unknown_backend_move_only_between_equals(engine, layout):
    make = partial(engine, "llama", backend="NOVEL", layout=layout, tp=2)
    source = make()
    assert_hands_off(source, make())
    other_order = "LBHNC" if layout == "LBNHC" else "LBNHC"
    for setting, difference in {
        "--tensor-parallel-size": {"tp": 1},
        "--block-size": {"block_size": 64},
        "--attention-backend": {"backend": "FLASH_ATTN"},
        "VLLM_KV_CACHE_LAYOUT": {"layout": other_order},
    }.items():
        with pytest.raises(Incompatible, match=f"follows from {setting}"):
            lanes(source, make(**difference))


def test_keys_and_values_in_separate_slots_move_whole(engine):
    def split(name, spec):  # As ROCm's backends ask for.
        return dataclasses.replace(spec, num_head_slots=2, state_content_bytes=spec.num_kv_heads * 128)

    make = partial(engine, "llama", backend="ROCM_AITER_FA", respec=split)
    assert_hands_off(make(tp=2), make(tp=2))
    with pytest.raises(Incompatible, match="whole head-major pages"):
        lanes(make(tp=2), make(tp=1))


def test_whole_pages_on_rocm_depend_on_the_shuffle_switch(engine, monkeypatch):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    rocm = engine("llama", backend="ROCM_AITER_UNIFIED_ATTN")
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda _: True)
    monkeypatch.setattr(type(current_platform), "get_device_capability", lambda _: DeviceCapability(9, 4))
    plain = rocm.describe()[0]
    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1")
    with pytest.raises(Incompatible, match=r"rocm 9\.4.*LAYOUT=0.*LAYOUT=1"):
        pair(plain, rocm.describe()[0])


def test_each_allocation_is_a_region(engine):
    source, target = engine("llama"), engine("llama", tp=2)
    (worker,) = source.workers
    assert len(worker.describe()[1]) == 1
    worker.views = {name: view.clone() for name, view in worker.views.items()}  # As in an extensible cache.
    geometry, regions = worker.describe()
    assert [region.data_ptr() for region in regions] == [view.data_ptr() for view in worker.views.values()]
    assert geometry.region_bytes == (NUM_BLOCKS * 32 * 4 * 2 * 64 * 2,) * 4
    assert_hands_off(source, target)


def test_a_group_that_does_not_travel_has_no_fields_and_no_blocks(engine):
    gemma = engine("gemma3")
    (worker,) = gemma.workers
    worker.cache_config.kv_cache_groups[0].enable_kv_transfer = False
    geometry, _ = worker.describe()
    assert describe.travelling_group_ids(worker.cache_config) == (1,)
    assert {field.group for field in geometry.fields} == {1}
    assert describe.block_tables(geometry.groups, worker.cache_config, [[1, 2], [0, 3, 4]], 33) == [
        [],
        [0, 3],
    ]


def subclassed(class_name):
    def subclass(name, spec):
        object.__setattr__(spec, "__class__", type(class_name, (type(spec),), {}))
        return spec

    return subclass


@pytest.mark.parametrize(
    ("name", "advice"), [("NovelSpec", "Upgrade"), ("HiddenStateCacheSpec", "--speculative-config")]
)
def test_a_spec_that_we_do_not_read_stops_start_up(engine, name, advice):
    with pytest.raises(SetupError, match=f"{name}.*{advice}"):
        engine("llama", respec=subclassed(name)).describe()


def test_a_self_addressed_cache_is_read_as_any_latent(engine):
    """It is Kimi-K3's, whose module imports only with a GPU."""
    make = partial(engine, "deepseek", backend="FLASHMLA", respec=subclassed("SelfAddressedMLASpec"))
    assert assert_hands_off(make(), make(layout="BLHNC")) == 4 * 128 * 576 * 2


@pytest.mark.parametrize("owner", ["spec", "settings", "group"])
def test_an_unknown_field_stops_start_up_unless_it_has_its_default(engine, owner):
    (worker,) = engine("gemma3").workers
    groups = worker.cache_config.kv_cache_groups
    group = cache_group(groups[0])
    old = {"spec": [*group.specs.values()][-1], "settings": group.settings, "group": groups[0]}[owner]
    known = type(old).__dataclass_fields__
    (novel,) = dataclasses.fields(dataclasses.make_dataclass("Novel", [("novel", int, 0)]))
    with mock.patch.dict(known, novel=novel), mock.patch.object(type(old), "novel", 0, create=True):
        assert worker.describe()[0].fields
        with (
            mock.patch.object(type(old), "novel", 7),
            pytest.raises(SetupError, match=r"has novel=7.*Upgrade"),
        ):
            worker.describe()


def test_a_prefix_lm_is_not_causal(engine):
    from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

    def attend_both_ways(layers):
        for layer in layers.values():
            layer.__class__ = PrefillPrefixLMAttention

    assert [engine("llama", adapt=a).describe()[0][0].causal for a in (None, attend_both_ways)] == [
        True,
        False,
    ]


def test_a_view_of_another_shape_stops_start_up(engine):
    (worker,) = engine("llama").workers
    worker.views = {name: view.flatten(2) for name, view in worker.views.items()}
    with pytest.raises(SetupError, match=r"layers\.0\.self_attn\.attn has shape"):
        worker.describe()
