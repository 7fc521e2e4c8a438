import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from nixl_connector.engine.kv_cache import checkpoint


@pytest.fixture
def weights():
    random = np.random.default_rng(0)
    shapes = {"embedding": (2048, 256), "projection": (256, 256), "norm": (256,)}
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def weights_digest(folder, *shards, consolidated=False):
    folder.mkdir(exist_ok=True)
    for index, shard in enumerate(shards):
        save_file(shard, folder / f"model-{index}.safetensors", metadata={"saved_in": str(folder)})
    return checkpoint.weights_digest(checkpoint.weight_files(folder, prefer_consolidated=consolidated))


def test_path_and_division_into_files_do_not_matter(tmp_path, weights):
    shards = [{name: weights[name]} for name in reversed(weights)]
    assert weights_digest(tmp_path / "a", weights) == weights_digest(tmp_path / "b", *shards)


@pytest.mark.parametrize(
    ("name", "changed"), [("norm", np.s_[100]), ("projection", np.s_[:]), ("embedding", np.s_[-1])]
)
def test_one_retrained_tensor_matters(tmp_path, weights, name, changed):
    before = weights_digest(tmp_path / "a", weights)
    weights[name][changed] += 1e-3
    assert weights_digest(tmp_path / "b", weights) != before


def test_swapped_tensors_matter(tmp_path):
    ones, zeros = np.ones(4), np.zeros(4)
    assert weights_digest(tmp_path / "a", {"k": ones, "v": zeros}) != weights_digest(
        tmp_path / "b", {"k": zeros, "v": ones}
    )


def test_a_huge_checkpoint_is_only_sampled(tmp_path, monkeypatch):
    size = 6_000_000_000
    header = {
        f"t{index}": {"dtype": "U8", "shape": [size], "data_offsets": [index * size, (index + 1) * size]}
        for index in range(100)
    }
    encoded = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:  # Sparse.
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + 100 * size)
    reads, pread = [], checkpoint.os.pread
    monkeypatch.setattr(checkpoint.os, "pread", lambda *args: reads.append(args[1:]) or pread(*args))
    weights_digest(tmp_path)
    assert {(offset - 8 - len(encoded)) // size for _, offset in reads} == set(range(100))
    assert sum(length for length, _ in reads) < 30_000_000


def test_only_the_files_that_vllm_loads_count(tmp_path, weights):
    alone = weights_digest(tmp_path, weights)
    save_file({"other": np.ones(4)}, tmp_path / "consolidated.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "model-0.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert weights_digest(tmp_path) == alone != weights_digest(tmp_path, consolidated=True)


@pytest.mark.slow
def test_one_value_in_a_pytorch_archive_matters(tmp_path):
    import torch

    tensors = {"first": torch.zeros(1 << 23), "second": torch.zeros(1 << 23)}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    before = weights_digest(tmp_path)
    (tmp_path / "training_args.bin").write_bytes(b"ignored")
    assert weights_digest(tmp_path) == before
    tensors["first"][1_234_567] = 1
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert weights_digest(tmp_path) != before


def test_a_file_that_is_not_what_it_claims_is_an_error(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="not a safetensors file"):
        weights_digest(tmp_path)
