"""Fingerprints of real vLLM configurations. test_official_vllm.py repeats this on the newest wheel."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from nixl_connector.config import Settings
from nixl_connector.engine.kv_cache.fingerprint import (
    MAX_VALUE_CHARS,
    check_early,
    config_fingerprint,
    fingerprints,
    lookahead_tokens,
)
from nixl_connector.errors import SetupError
from tests.support import models
from tests.with_vllm.kv_cache.caches import engine_config

pytestmark = pytest.mark.slow

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 512,
    "short_factor": [1.0] * 32,
    "long_factor": [2.0] * 32,
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return lambda seed=0: models.build("llama", tmp_path_factory.getbasetemp() / "models", seed)


def model_fingerprint(config, model_id):
    return fingerprints(config, Settings(model_id=model_id))[0]


def fingerprint(model, model_id=None, **arguments):
    return model_fingerprint(engine_config(model, **arguments), model_id)


def differing(ours, theirs):
    return {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}


def test_what_leaves_the_kv_alone_does_not_matter(llama, tmp_path):
    copy = shutil.copytree(llama(), tmp_path / "elsewhere")
    config = json.loads((copy / "config.json").read_text()) | {"transformers_version": "4.0.0"}
    (copy / "config.json").write_text(json.dumps(config))
    other = engine_config(
        copy,
        tensor_parallel_size=2,
        max_model_len=1024,
        block_size=32,
        dtype="bfloat16",
        served_model_name="other",
        speculative_config={"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3},
    )
    assert model_fingerprint(other, None) == fingerprint(llama())
    assert lookahead_tokens(other) == 0


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        ({"dtype": "float32"}, {"dtype", "kv_cache_dtype"}),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, {"config.overrides.rms_norm_eps"}),
        ({"disable_sliding_window": True}, {"disable_sliding_window"}),
        ({"load_format": "dummy"}, {"model"}),
    ],
)
def test_what_changes_the_kv_is_named(llama, arguments, keys):
    assert differing(fingerprint(llama()), fingerprint(llama(), **arguments)) == keys


def test_an_edited_configuration_is_named(llama, tmp_path):
    copy = shutil.copytree(llama(), tmp_path / "edited")
    config = json.loads((copy / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (copy / "config.json").write_text(json.dumps(config))
    assert differing(fingerprint(llama()), fingerprint(copy)) == {"config.rope_parameters"}


def test_fine_tunes_differ_unless_the_operator_names_them_alike(llama):
    assert differing(fingerprint(llama(0)), fingerprint(llama(1))) == {"model"}
    assert fingerprint(llama(0), "same") == fingerprint(llama(1), "same") != fingerprint(llama(0), "other")


def test_max_model_len_matters_only_where_it_selects_the_rope(llama):
    short, shorter, long = (
        fingerprint(llama(), hf_overrides={"rope_parameters": LONG_ROPE}, max_model_len=length)
        for length in (512, 256, 513)
    )
    assert short == shorter
    assert differing(short, long) == {"max_model_len"}


def test_long_values_are_shortened_but_still_differ(llama):
    first, second = (fingerprint(llama(), hf_overrides={"notes": "x" * 1000 + end}) for end in "ab")
    assert differing(first, second) == {"config.overrides.notes"}
    assert max(map(len, first.values())) == MAX_VALUE_CHARS


def test_a_drafter_is_part_of_the_model(llama):
    first, second = (
        engine_config(
            llama(),
            speculative_config={"method": "eagle", "model": str(llama(seed)), "num_speculative_tokens": 2},
        )
        for seed in (0, 1)
    )
    assert differing(model_fingerprint(first, None), model_fingerprint(second, None)) == {"draft_model"}
    assert differing(model_fingerprint(first, None), fingerprint(llama())) == {
        "draft_method",
        "draft_lookahead_tokens",
    }
    assert lookahead_tokens(first) == 1


def test_a_worker_that_lacks_the_configurations_file_changes_only_the_settings(llama):
    scheduler, worker = engine_config(llama()), engine_config(llama())
    worker.model_config.model, worker.cache_config.cache_dtype = "on/another-host", "fp8"
    ours = model_fingerprint(scheduler, None)
    assert fingerprints(scheduler, Settings(), [config_fingerprint(worker)])[1] == ours | {
        "kv_cache_dtype": "fp8_e4m3"
    }


def test_media_settings_are_named(llama):
    from vllm.config import MultiModalConfig

    def with_media(**settings):
        config = engine_config(llama())
        config.model_config.multimodal_config = MultiModalConfig(**settings)
        return model_fingerprint(config, None)

    assert differing(with_media(), with_media(mm_processor_kwargs={"size": 64})) == {"mm_processor_kwargs"}
    assert differing(with_media(), with_media(video_pruning_rate=0.5)) == {"video_pruning"}
    assert with_media() == with_media(mm_processor_cache_gb=1)


def test_a_hugging_face_id_matches_a_copy_of_its_files():
    config = engine_config(str(models.download(models.TOKENIZER, "config.json", "model.safetensors")))
    by_path = model_fingerprint(config, None)
    config.model_config.model = models.TOKENIZER
    assert model_fingerprint(config, None) == by_path


@pytest.fixture
def publish(llama, tmp_path, monkeypatch):
    """Lays a model out as Hugging Face's cache does. The default cache starts empty; nothing is fetched."""
    from huggingface_hub import constants

    llama(0), llama(1)  # Their tokenizer is in the real cache.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(cache, name, commit, files, *, is_main=False):
        repository = tmp_path / cache / f"models--acme--{name}"
        (repository / "snapshots" / commit).mkdir(parents=True)
        for file in files:
            (repository / "snapshots" / commit / file.name).symlink_to(file)
        if is_main:
            (repository / "refs").mkdir()
            (repository / "refs" / "main").write_text(commit)

    return publish


def online():
    """Offline, vLLM would swap a repository's name for a path before it builds its configuration."""
    return mock.patch.multiple("vllm.engine.arg_utils", get_model_path=lambda model, *_, **__: model)


@pytest.mark.parametrize("has_older_download", [False, True])
def test_the_snapshots_that_vllm_loads_from_a_download_dir_are_read(
    llama, publish, tmp_path, has_older_download
):
    from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

    for name, seed, commit in (("target", 0, "a" * 40), ("draft", 1, "b" * 40)):
        publish("default", name, commit, [llama(seed) / "config.json"], is_main=True)
        publish("downloads", name, commit, llama(seed).glob("*.safetensors"))
        if has_older_download:
            publish("downloads", name, "c" * 40, llama(1 - seed).glob("*.safetensors"), is_main=True)
    eagle = {"method": "eagle", "num_speculative_tokens": 2}
    downloads = str(tmp_path / "downloads")
    with online():
        config = engine_config(
            "acme/target", download_dir=downloads, speculative_config=eagle | {"model": "acme/draft"}
        )
    models = config.model_config, config.speculative_config.draft_model_config
    loaded = [download_weights_from_hf(m.model, downloads, ["*.safetensors"], m.revision) for m in models]
    assert [folder[-40:] for folder in loaded] == ["a" * 40, "b" * 40]
    assert model_fingerprint(config, None) == fingerprint(
        llama(0), speculative_config=eagle | {"model": str(llama(1))}
    )


def test_a_hubs_snapshot_does_not_stand_for_one_from_modelscope(llama, publish, monkeypatch):
    publish("default", "target", "a" * 40, llama().iterdir(), is_main=True)
    config = engine_config(llama())
    config.model_config.model = "acme/target"
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    with pytest.raises(SetupError, match=r"ModelScope.*model_id"):
        model_fingerprint(config, None)
    assert model_fingerprint(config, "llama-v2")["model"] == "llama-v2"


def test_weights_out_of_reach_need_a_model_id(llama):
    config = engine_config(llama())
    config.model_config.model_weights = "s3://bucket/llama"
    with pytest.raises(SetupError, match=r"s3://bucket/llama.*model_id"):
        model_fingerprint(config, None)
    assert model_fingerprint(config, "llama-v2")["model"] == "llama-v2"


def test_they_are_refused_before_they_load_unless_the_check_is_off(llama):
    config, unchecked = engine_config(llama()), Settings(enforce_handshake_compat=False)
    readable = fingerprints(config, unchecked)
    assert readable == fingerprints(config, Settings())  # A peer that does check still pairs.
    config.model_config.model_weights = "s3://bucket/llama"
    with pytest.raises(SetupError, match="model_id"):
        check_early(config, Settings())
    check_early(config, unchecked)
    assert differing(fingerprints(config, unchecked)[1], readable[1]) == {"model"}


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_same_weights_in_pytorchs_format(llama, tmp_path, is_tied):
    def as_bin(seed):
        folder = shutil.copytree(llama(seed), tmp_path / str(seed))
        weights = load_file(folder / "model.safetensors")
        if is_tied:  # As `save_pretrained` writes a second name only to this format.
            weights["tied.weight"] = weights["model.embed_tokens.weight"]
        torch.save(weights, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
        return fingerprints(engine_config(folder), Settings())

    (released, resolved), (released_bin, resolved_bin) = (
        fingerprints(engine_config(llama()), Settings()),
        as_bin(0),
    )
    assert resolved_bin == resolved == released
    assert differing(released_bin, released) == differing(as_bin(1)[1], resolved) == {"model"}
