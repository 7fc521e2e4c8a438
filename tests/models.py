"""Tiny random models, one for each kind of cache that vLLM serves on a CPU."""

import shutil
import tempfile
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Large weights and untied embeddings make the output depend strongly on the KV.
COMMON = {
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}

KINDS = {
    "llama": ("LlamaConfig", {}),
    "gemma3": (
        "Gemma3TextConfig",
        {
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 96,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "deepseek": (
        "DeepseekV3Config",
        {
            "kv_lora_rank": 512,
            "q_lora_rank": 128,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "first_k_dense_replace": 4,
            "n_routed_experts": 8,
            "moe_intermediate_size": 64,
        },
    ),
    "granite": (
        "GraniteMoeHybridConfig",
        {
            "layer_types": ["mamba", "attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 256,
            "mamba_n_heads": 8,
            "mamba_d_head": 64,
            "mamba_d_state": 64,
            "mamba_n_groups": 1,
            "attention_multiplier": 0.125,
        },
    ),
    "qwen3-next": (
        "Qwen3NextConfig",
        {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "head_dim": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
        },
    ),
}


def build(kind: str, directory: Path, seed: int = 0) -> Path:
    """Return the folder of a model of one of `KINDS`, made under `directory` unless already there.

    Serve `granite` and `qwen3-next` in bfloat16, and `granite` without prefix caching.
    """
    target = Path(directory) / f"{kind}-{seed}"
    if target.exists():
        return target

    import torch
    import transformers

    class_name, settings = KINDS[kind]
    config = getattr(transformers, class_name)(**COMMON | settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)

    # Renamed into place, so that an interrupted or concurrent build leaves no half of a model.
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=target.parent))
    model.to(torch.bfloat16).save_pretrained(draft)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(draft)
    try:
        draft.rename(target)
    except OSError:
        shutil.rmtree(draft)
        if not target.exists():
            raise
    return target
