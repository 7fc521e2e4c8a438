"""Pages written by vLLM's real CPU kernel, which packs them in ways that their shape does not show."""

import numpy as np
import pytest
import torch

from nixl_connector.layout.bundles import SOURCE
from nixl_connector.layout.geometry import Incompatible
from nixl_connector.layout.planner import pair
from tests.support import models
from tests.support.lanes import cut, split
from tests.with_vllm.kv_cache.caches import Engine, assert_hands_off, global_heads, tags

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    def make(isa, head_dim=64, **options):
        def choose_isa(layers):
            for layer in layers.values():
                layer.isa = isa

        folder = models.build("llama", tmp_path_factory.getbasetemp() / "models")
        return Engine(folder, adapt=choose_isa, hf_overrides={"head_dim": head_dim}, **options)

    return make


def keys_and_values(worker, name, token):
    """Each shaped [token, head, size]."""
    coordinates = (
        token[:, None, None],
        global_heads(worker, name)[:, None],
        np.arange(worker.layers[name].head_size),
    )
    return (tags(name + part, *coordinates).to(worker.views[name].dtype) for part in "kv")


def write_with_the_kernel(worker, name, token, slot, block_tokens):
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    layer, view = worker.layers[name], worker.views[name]
    layer.impl.do_kv_cache_update(layer, *keys_and_values(worker, name, token), view, torch.from_numpy(slot))


def write_with_a_model_of_amx(worker, name, token, slot, block_tokens):
    """AMX multiplies tiles of 16 columns by pairs of values. Keys pair up channels, and values tokens."""
    keys, values = keys_and_values(worker, name, token)
    (blocks, heads), size = worker.views[name].shape[:2], keys.shape[2]
    key_pages, value_pages = worker.views[name].view(blocks, heads, 2, -1).unbind(2)
    block, offset = np.divmod(slot, block_tokens)
    key_tiles = key_pages.unflatten(2, (block_tokens // 16, size // 2, 16, 2))
    key_tiles[block, :, offset // 16, :, offset % 16] = keys.unflatten(2, (-1, 2))
    value_tiles = value_pages.unflatten(2, (size // 16, block_tokens // 2, 16, 2))
    value_tiles[block, :, :, offset // 2, :, offset % 2] = values.unflatten(2, (-1, 16))


PACKINGS = [
    ("vec", "float32", 64, write_with_the_kernel),
    ("vec", "bfloat16", 128, write_with_the_kernel),
    ("vec16", "bfloat16", 80, write_with_the_kernel),
    ("amx", "bfloat16", 128, write_with_a_model_of_amx),
]
if torch.cpu._is_amx_tile_supported():  # Only there does vLLM load a kernel with this packing.
    PACKINGS.append(("amx", "bfloat16", 128, write_with_the_kernel))


@pytest.mark.parametrize(("source_block", "target_block"), [(32, 64), (128, 32), (64, 64)])
@pytest.mark.parametrize(("isa", "dtype", "head_dim", "write"), PACKINGS)
def test_pages_convert_across_block_size_and_tp(
    engine, isa, dtype, head_dim, write, source_block, target_block
):
    source = engine(isa, head_dim, dtype=dtype, block_size=source_block)
    target = engine(isa, head_dim, dtype=dtype, block_size=target_block, tp=2)
    assert_hands_off(source, target, write_attention=write)


def test_equal_pages_move_in_one_run_each(engine):
    (geometry,), _ = engine("vec", block_size=128).describe()
    (lane,) = pair([geometry], [geometry])
    (part,) = split(lane, 0, 128)
    assert len(cut(lane, SOURCE, part, [1]).extents().runs()) == 4  # layers


def test_other_packings_are_refused(engine):
    def geometry(isa, **options):
        return engine(isa, **options).describe()[0]

    with pytest.raises(Incompatible, match=r"packed for vec.*packed for amx"):
        pair(geometry("vec"), geometry("amx"))
    with pytest.raises(Incompatible, match=r"32 tokens.* on the sender .*64 tokens.* --block-size"):
        pair(geometry("neon", block_size=32), geometry("neon", block_size=64))
    with pytest.raises(Incompatible, match=r"packed for vec.* follows from --attention-backend"):
        pair(geometry("vec"), geometry("vec", backend="FLASH_ATTN"))
