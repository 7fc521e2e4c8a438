"""A tiny random Llama with a wide cache: 4,096 tokens of it are 128 MiB, and quick to prefill."""

import importlib
from pathlib import Path

PROMPT_TOKENS = 4096
CHUNKS = (8, 1)  # In how many it is prefilled.
KV_BYTES = 128 * 2**20
MAX_TOKENS = 16_384
VOCAB_SIZE = 1024
HEADS = 8
# Most CPUs only emulate 16-bit floats. With those, twice the layers give the same KV_BYTES.
DTYPE_AND_LAYERS = {"cpu": ("float32", 4), "cuda": ("bfloat16", 8)}


def build(folder: Path, device: str, kv_heads: int = HEADS, max_tokens: int = MAX_TOKENS) -> None:
    transformers, tokenizers = map(importlib.import_module, ("transformers", "tokenizers"))
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=DTYPE_AND_LAYERS[device][1],
        num_attention_heads=HEADS,
        num_key_value_heads=kv_heads,
        head_dim=128,
        max_position_embeddings=max_tokens,
        # Large weights and untied embeddings make the output depend strongly on the KV.
        initializer_range=0.1,
        tie_word_embeddings=False,
    )
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(VOCAB_SIZE)}, unk_token="w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
