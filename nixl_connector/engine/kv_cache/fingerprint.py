"""Fingerprints the weights and settings that decide the KV's values. Peers compare it when they pair."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from vllm import envs

from nixl_connector.config import Settings
from nixl_connector.engine.kv_cache import checkpoint
from nixl_connector.engine.kv_cache.layer import dtype_name
from nixl_connector.errors import SetupError
from nixl_connector.log import log

MAX_VALUE_CHARS = 120

_DRAFTERS_WITHOUT_KV = {"ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator"}
# These say who saved a checkpoint, or how to sample from it. The dtype in use has a key of its own.
_IGNORED_CONFIG_KEYS = {
    "_name_or_path",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


def fingerprints(
    vllm_config: Any, settings: Settings, by_worker: Iterable[Mapping[str, str]] = ()
) -> tuple[dict[str, str], dict[str, str]]:
    """The settings and weights that two engines must share to use each other's KV. Unset ones have no key.

    The first is as earlier releases compare it. The second is as the workers resolved it, and does not
    depend on the format of the weights' files.
    """
    by_file = config_fingerprint(vllm_config)
    by_tensor = dict(by_file)
    for key, (model, load_config) in _models(vllm_config, settings).items():
        by_file[key], by_tensor[key] = map(_text, _checkpoint(model, load_config, settings))
    return by_file, _resolved(vllm_config, by_tensor, by_worker)


def check_early(vllm_config: Any, settings: Settings) -> None:
    """Refuses, before they are loaded, weights that will never be on this host's disk."""
    for model, load_config in _models(vllm_config, settings).values():
        if "://" in (model.model_weights or model.model) or envs.VLLM_USE_MODELSCOPE:
            _checkpoint(model, load_config, settings)


def _models(vllm_config: Any, settings: Settings) -> dict[str, tuple[Any, Any]]:
    """Each model whose weights go into the KV, with the configuration for loading it."""
    models = {"model": (vllm_config.model_config, vllm_config.load_config)}
    if settings.model_id is None and (speculation := drafting(vllm_config)) is not None:
        draft = speculation.draft_model_config
        if draft is not None and draft.model != vllm_config.model_config.model:
            models["draft_model"] = draft, speculation.draft_load_config or vllm_config.load_config
    return models


def _resolved(
    vllm_config: Any, fingerprint: Mapping[str, str], by_worker: Iterable[Mapping[str, str]]
) -> dict[str, str]:
    """Updates the scheduler's `fingerprint` with the settings that workers changed as they built the model.

    Some layers write to the configuration (DeepSeek's set the cache's dtype), which a scheduler in another
    process does not see. If pipeline stages disagree, the last one that changed a setting wins, as the last
    layer would in one process. Each layer's own format is compared separately, in the geometry.
    """
    ours = config_fingerprint(vllm_config)
    resolved: dict[str, str | None] = dict(fingerprint)
    # If we could read the model's configuration file it stands, as a worker's host may lack the file.
    is_written = bool(_written_config(vllm_config.model_config))
    for theirs in by_worker:
        for key in ours.keys() | theirs.keys():
            if ours.get(key) != theirs.get(key) and not (is_written and key.startswith("config.")):
                resolved[key] = theirs.get(key)
    return {key: value for key, value in resolved.items() if value is not None}


def config_fingerprint(vllm_config: Any) -> dict[str, str]:
    """The model's fingerprint without the digests of its weights."""
    model = vllm_config.model_config
    dtype = dtype_name(model.dtype)
    cache_dtype = vllm_config.cache_config.cache_dtype
    settings = {
        "dtype": dtype,
        "kv_cache_dtype": {"auto": dtype, "fp8": "fp8_e4m3"}.get(cache_dtype, cache_dtype),
        "quantization": model.quantization,
        "quantization_config": model.quantization_config,
        "code_revision": model.code_revision,
        "model_class_overrides": model.model_class_overrides,
        "disable_sliding_window": model.disable_sliding_window,
        "use_non_causal": vllm_config.attention_config.use_non_causal,
        "max_model_len": _long_rope(model),
        **_lora_settings(vllm_config.lora_config),
        **_media_settings(model.multimodal_config),
        **_draft_settings(vllm_config),
    }
    fingerprint = {key: value for key, value in settings.items() if value}
    fingerprint |= {f"config.{key}": value for key, value in _config(model).items()}
    return {key: _text(value) for key, value in fingerprint.items()}


def lookahead_tokens(vllm_config: Any) -> int:
    """How many later tokens a position's KV depends on. It is 0 without a speculative drafter."""
    return int(vllm_config.num_prefill_lookahead_tokens)


def _checkpoint(model: Any, load_config: Any, settings: Settings) -> tuple[str, str]:
    """What stands for the weights: by their files, and by their tensors."""
    if settings.model_id is not None:
        return settings.model_id, settings.model_id
    load_format = str(load_config.load_format)
    if load_format == "dummy":
        log.warning("The weights are dummies, so KV is exchanged only with other engines that run dummies.")
        return "dummy weights", "dummy weights"
    source = model.model_weights or model.model
    try:
        folder = on_disk(source, model.revision, load_config.download_dir)
        files = checkpoint.weight_files(folder, prefer_consolidated=load_format in ("auto", "mistral"))
        by_file = checkpoint.weights_digest(files)
        return f"checkpoint {by_file}", f"checkpoint {checkpoint.pickled_digest(files) or by_file}"
    except (OSError, ValueError, KeyError) as error:
        if not settings.enforce_handshake_compat:  # A peer that does check will load nothing from here.
            return "unread weights, without a model_id", "unread weights, without a model_id"
        raise SetupError(
            f"Cannot read the weights of {source!r} to tell this checkpoint from others ({error}). "
            'Name it yourself: set the same "model_id" in kv_connector_extra_config on all its engines, '
            "and change it whenever the weights change."
        ) from error


def on_disk(source: str, revision: str | None, cache_dir: str | None = None) -> Path:
    """A path as it is, or the folder into which Hugging Face downloaded a model. Uses no network."""
    if Path(source).exists():
        return Path(source)
    if "://" in source:
        raise FileNotFoundError("they are in an object store")
    if envs.VLLM_USE_MODELSCOPE:
        raise FileNotFoundError("they are in ModelScope's cache")
    try:
        # Every file is ignored so that none counts as missing: vLLM downloads only some of a repository.
        folder = snapshot_download(
            source, revision=revision, cache_dir=cache_dir or None, local_files_only=True, ignore_patterns="*"
        )
    except (FileNotFoundError, HFValidationError):
        raise FileNotFoundError("they are neither at that path nor in Hugging Face's cache") from None
    return Path(folder)


def _config(model: Any) -> dict[str, Any]:
    """The model's configuration as written, since defaults filled in on loading vary between versions."""
    if not (written := _written_config(model)):
        return _flatten(model.hf_config.to_dict())
    # An override may replace a nested setting or amend it, so each is kept apart from what it overrides.
    return written | {f"overrides.{key}": value for key, value in _flatten(model.hf_overrides or {}).items()}


def _written_config(model: Any) -> dict[str, Any]:
    """What the model's configuration files say. Empty if they are not here, or a function alters them."""
    written: dict[str, Any] = {}
    if not callable(model.hf_overrides) and "://" not in model.model:
        with suppress(FileNotFoundError):
            # A configuration from another repository has a commit of its own.
            folder = on_disk(model.hf_config_path or model.model, model._hf_config_revision or model.revision)
            for path in (folder / "config.json", folder / "params.json"):
                if path.is_file():
                    written |= _flatten(json.loads(path.read_bytes()))
    return written


def _flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key == "text_config" and isinstance(value, dict):
            flat |= {f"{key}.{inner}": setting for inner, setting in _flatten(value).items()}
        elif key not in _IGNORED_CONFIG_KEYS:
            flat[key] = value
    return flat


def _long_rope(model: Any) -> str | None:
    """Which of LongRoPE's factors apply. `max_model_len` selects them, for short prompts too."""
    config = model.hf_text_config
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    limit = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return f"{'over' if model.max_model_len > limit else 'up to'} {limit}, which selects LongRoPE's factors"


def _lora_settings(lora: Any) -> dict[str, Any]:
    if lora is None:
        return {}
    return {
        "lora_target_modules": sorted(lora.target_modules or ()),
        "enable_tower_connector_lora": lora.enable_tower_connector_lora,
    }


def _media_settings(media: Any) -> dict[str, Any]:
    if media is None:
        return {}
    processor = {key: value for key, value in (media.mm_processor_kwargs or {}).items() if key != "device"}
    return {
        "mm_processor_kwargs": processor,
        "media_io_kwargs": media.media_io_kwargs,
        "video_pruning": media.video_pruning_rate and [media.video_pruning_method, media.video_pruning_rate],
    }


def _draft_settings(vllm_config: Any) -> dict[str, Any]:
    if (speculation := drafting(vllm_config)) is None:
        return {}
    return {"draft_method": speculation.method, "draft_lookahead_tokens": lookahead_tokens(vllm_config)}


def drafting(vllm_config: Any) -> Any:
    """The speculative configuration, if its drafter keeps KV."""
    speculation = vllm_config.speculative_config
    return None if speculation is None or speculation.method in _DRAFTERS_WITHOUT_KV else speculation


def _text(value: object) -> str:
    """A value as text that is short enough for a log line, and different for different values."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=repr)
    if len(text) <= MAX_VALUE_CHARS:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:32]
    return f"{text[: MAX_VALUE_CHARS - len(digest) - 4]}... {digest}"
