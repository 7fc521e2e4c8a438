"""Pages written by vLLM's real CPU kernel, which packs them in ways that their shape does not show."""

import numpy as np
import pytest
import torch

from nixl_connector.layout.geometry import Incompatible
from nixl_connector.layout.planner import pair
from tests import models
from tests.engine.caches import Engine, assert_hands_off, global_heads, tags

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


def write_with_the_kernel(worker, name, token, slot, block_tokens):
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    layer, view = worker.layers[name], worker.views[name]
    coordinates = token[:, None, None], global_heads(worker, name)[:, None], np.arange(layer.head_size)
    keys, values = (tags(name + part, *coordinates).to(view.dtype) for part in "kv")
    layer.impl.do_kv_cache_update(layer, keys, values, view, torch.from_numpy(slot))


@pytest.mark.parametrize(("source_block", "target_block"), [(32, 64), (128, 32), (64, 64)])
@pytest.mark.parametrize(
    ("isa", "dtype", "head_dim"),
    [("vec", "float32", 64), ("vec", "bfloat16", 128), ("vec16", "bfloat16", 80), ("amx", "bfloat16", 128)],
)
def test_pages_convert_across_block_size_and_tp(engine, isa, dtype, head_dim, source_block, target_block):
    source = engine(isa, head_dim, dtype=dtype, block_size=source_block)
    target = engine(isa, head_dim, dtype=dtype, block_size=target_block, tp=2)
    assert_hands_off(source, target, write_attention=write_with_the_kernel)


def test_equal_pages_move_in_one_run_each(engine):
    (geometry,), _ = engine("vec", block_size=128).describe()
    (lane,) = pair([geometry], [geometry])
    (part,) = lane.split(0, 128, 1 << 30)
    assert len(lane.source(part, [1]).runs()) == 4  # layers


def test_other_packings_are_refused(engine):
    def geometry(isa, **options):
        return engine(isa, **options).describe()[0]

    with pytest.raises(Incompatible, match=r"packed for vec.*packed for amx"):
        pair(geometry("vec"), geometry("amx"))
    with pytest.raises(Incompatible, match="32 on the sender but 64 on the receiver"):
        pair(geometry("neon", block_size=32), geometry("neon", block_size=64))
    with pytest.raises(Incompatible, match="128 on the sender but 1 on the receiver"):
        pair(geometry("vec"), geometry("vec", backend="FLASH_ATTN"))
