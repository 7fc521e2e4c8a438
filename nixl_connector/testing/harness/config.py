"""A real `VllmConfig` and real cache specs for a model that has no weights and no code."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from nixl_connector.testing.harness.options import CONNECTORS, VOCAB_SIZE, HarnessOptions, Model

MODEL_NAME = "harness"
QUERY_HEADS = 32
MLA_ROPE_SIZE = 8


class HarnessForCausalLM(torch.nn.Module):
    """Has the signatures by which vLLM recognises a text model. It is never instantiated."""

    supports_pp = True
    make_empty_intermediate_tensors = None

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


ModelRegistry.register_model(HarnessForCausalLM.__name__, HarnessForCausalLM)


def build_config(options: HarnessOptions, executor_class: type, folder: Path) -> Any:
    """The config that vLLM would build on a GPU. `folder` becomes the model's."""
    max_model_len = (options.num_blocks - 1) * options.block_size
    if options.model.sliding_window is not None:
        max_model_len = (options.num_blocks // 2 - 2) * options.block_size  # Both groups draw on one pool.
    (folder / "config.json").write_text(json.dumps(_hf_config(options.model)))
    args = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=max_model_len,
        tensor_parallel_size=options.tp,
        pipeline_parallel_size=options.pp,
        distributed_executor_backend=executor_class,
        block_size=options.block_size,
        num_gpu_blocks_override=options.num_blocks,
        enable_prefix_caching=options.prefix_caching,
        enable_chunked_prefill=True,
        max_num_batched_tokens=options.max_batched_tokens,
        max_num_seqs=min(options.max_seqs, options.max_batched_tokens),
        async_scheduling=options.async_scheduling,
        kv_transfer_config=_transfer_config(options),
    )
    # The CPU platform would bend block size, scheduling and executor to kernels that never run here.
    as_on_gpu = mock.patch.object(type(current_platform), "check_and_update_config")
    with as_on_gpu if current_platform.is_cpu() else nullcontext():
        config = args.create_engine_config()
    # The built-in connector pairs only engines whose model paths are equal.
    config.model_config.model = MODEL_NAME
    aggregated = options.aggregated or options.world_size > 1
    config.parallel_config.distributed_executor_backend = "mp" if aggregated else "uni"
    config.cache_config.kv_cache_layout = options.layout
    if hasattr(config.cache_config, "enable_extensible_kv_cache"):
        config.cache_config.enable_extensible_kv_cache = False
    return config


def layer_spec(options: HarnessOptions, layer: int) -> Any:
    """What one rank's attention layer tells vLLM: a spec, or from 0.35 on a layer config."""
    model, window = options.model, options.model.window_of(layer)
    has_layer_configs = hasattr(specs, "KVCacheLayerConfig")
    page = {"block_size": options.block_size, "head_size": model.head_size, "dtype": torch.bfloat16}
    heads = max(1, model.kv_heads // options.tp)
    latent = {"num_kv_heads": 1, "max_tp_shards": 1, "cache_dtype_str": "auto"}
    if model.mla and window is not None and not has_layer_configs:
        spec = specs.SlidingWindowMLASpec(
            **page, **latent, sliding_window=window, bounded_replay=model.window_is_replayed
        )
    elif model.mla:
        spec = specs.MLAAttentionSpec(**page, **latent)
    elif has_layer_configs:
        spec = specs.AttentionSpec(**page, num_kv_heads=heads)
    elif window is None:
        spec = specs.FullAttentionSpec(**page, num_kv_heads=heads)
    else:
        spec = specs.SlidingWindowSpec(**page, num_kv_heads=heads, sliding_window=window)
    if not has_layer_configs:
        return spec
    if window is None:
        return managers.FullAttentionManager.layer_config(spec)
    manager = (
        managers.DFlashSlidingWindowManager if model.window_is_drafters else managers.SlidingWindowManager
    )
    return manager.layer_config(spec, sliding_window=window, bounded_replay=model.window_is_replayed)


def _transfer_config(options: HarnessOptions) -> Any:
    identity = {"model_id": MODEL_NAME} if options.connector == "ours" else {}
    return KVTransferConfig(
        **CONNECTORS[options.connector],
        kv_role=options.role,
        kv_buffer_device=options.buffer_device or torch.device(options.device).type,
        kv_load_failure_policy=options.load_failure_policy,
        kv_connector_extra_config=identity | options.extra_config,
    )


def _hf_config(model: Model) -> dict[str, Any]:
    common = {
        "architectures": [HarnessForCausalLM.__name__],
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 2**24,  # A fact of the model, which caches of any size must share.
        "num_hidden_layers": model.layers,
        "num_attention_heads": QUERY_HEADS,
        "hidden_size": QUERY_HEADS * model.head_size,
    }
    if model.mla:
        latent = {"kv_lora_rank": model.head_size - MLA_ROPE_SIZE, "qk_rope_head_dim": MLA_ROPE_SIZE}
        return common | latent | {"model_type": "deepseek_v3", "num_key_value_heads": QUERY_HEADS}
    return common | {"model_type": "llama", "num_key_value_heads": model.kv_heads}
