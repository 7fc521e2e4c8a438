"""Tiny random models, one for each kind of cache that vLLM serves without a GPU."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
PROCESSOR_FILES = ("chat_template.json", "preprocessor_config.json", "processor_config.json")
VOCABULARY = 2048  # Its commonest tokens. With all, sampling and loading the tokenizer outweigh the model.

# Large weights and untied embeddings make the output depend strongly on the KV.
COMMON = {
    "vocab_size": VOCABULARY,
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
            "num_experts_per_tok": 4,  # All, or rounding would now and then choose another expert.
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
        },
    ),
}


def build(kind: str, directory: Path, seed: int = 0) -> Path:
    """Return the folder of a model of one of `KINDS`, made under `directory` unless already there.

    Serve `granite` and `qwen3-next` in bfloat16.
    """
    target = Path(directory) / f"{kind}-{seed}"
    if not target.exists():
        with new_folder(target) as folder:
            random_model(kind, seed).save_pretrained(folder)
            save_tokenizer(folder)
    return target


def build_seeing(directory: Path) -> Path:
    """Return the folder of a tiny SmolVLM, which reads images as the real one does."""
    import torch
    import transformers

    target = Path(directory) / "smolvlm"
    if not target.exists():
        with new_folder(target) as folder, torch.random.fork_rng():
            source = download(PROCESSOR, "config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)
            shutil.copytree(source, folder, dirs_exist_ok=True)
            config = transformers.AutoConfig.from_pretrained(folder)
            tiny = {
                "hidden_size": 64,
                "intermediate_size": 64,
                "num_hidden_layers": 2,
                "initializer_range": 0.2,
            }
            config.text_config.update(tiny | {"num_attention_heads": 2, "num_key_value_heads": 2})
            config.vision_config.update(tiny | {"num_attention_heads": 1})
            torch.manual_seed(0)
            transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return target


def random_model(kind, seed, **changes):
    import torch
    import transformers

    class_name, settings = KINDS[kind]
    config = getattr(transformers, class_name)(**COMMON | settings | changes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)


def download(model: str, *names: str) -> Path:
    """Return the folder of these files. A hub's mirror may list a newer commit than the one that it has."""
    from huggingface_hub import hf_hub_download

    (folder,) = {Path(hf_hub_download(model, name)).parent for name in names}
    return folder


def save_tokenizer(folder):
    source = download(TOKENIZER, *TOKENIZER_FILES)
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    pairs = tokenizer["model"]
    pairs["vocab"] = {token: index for token, index in pairs["vocab"].items() if index < VOCABULARY}
    pairs["merges"] = [
        merge
        for merge in pairs["merges"]
        if {*merge.split(), merge.replace(" ", "")} <= pairs["vocab"].keys()
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@contextmanager
def new_folder(target):
    """Renamed into place at the end, so that an interrupted build leaves no half of a model."""
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=target.parent))
    yield folder
    folder.rename(target)
