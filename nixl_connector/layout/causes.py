"""Which vLLM setting causes each difference between two caches, so that a refusal can name it."""

import re

BLOCK_SIZE = "--block-size or --attention-backend"
CHECKPOINT_SCALES = "the KV scales in the checkpoint of --model"
DCP = "--decode-context-parallel-size and --cp-kv-cache-interleave-size"
LAYERS = "--model, --speculative-config or --attention-backend"
MODEL = "--model or --hf-overrides"
PARALLELISM = "--tensor-parallel-size and --pipeline-parallel-size"
REPLAY = "--swa-bounded-replay"
SHARE = "--tensor-parallel-size or --hf-overrides"
SIZE = "--kv-cache-dtype, --tensor-parallel-size or --hf-overrides"
WINDOW = "--hf-overrides or --speculative-config"

# (pattern, setting). A `Field.format` is part of the wire protocol, so the wording matched here is fixed.
_OF_ATTENTION = (
    (r"^\w+|\b(?:float8|fp8|nvfp4|int\d|\w+quant|octave)_\w+|\bnvfp4\b", "--kv-cache-dtype or --dtype"),
    (r"\d+\+\d+|one state per \S+", MODEL),
    (r"[kv]_scale \S+", CHECKPOINT_SCALES),
    (r"\w+(?= on )|packed for", "--attention-backend"),
    (r" on ([^,]+)", "the kind of device"),
    (r"packed for (\w+)", "the processor, --dtype or --block-size"),
    (r"LAYOUT=\d", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"),
    (r"pages of (\d+) x", "--tensor-parallel-size"),
    (r"x (\d+) x|pages of (\d+) tokens", "--block-size, or for a ring --speculative-config"),
    (r"\w+-major", "VLLM_KV_CACHE_LAYOUT"),
)
_OF_STATE = (
    (r"\b(?:DS|SD)\b", "VLLM_SSM_CONV_STATE_LAYOUT"),
    (r"\bb?float\d+", "--mamba-cache-dtype or --mamba-ssm-cache-dtype"),
    (r" on (\w+)", "the kind of device"),
    (r"\[.*\]", "--tensor-parallel-size or --speculative-config"),
)


def of_format(source: str, target: str) -> str:
    """The setting that makes two formats differ: that of the first pattern whose matches differ."""
    is_attention = re.match(r"\w+ \d+\+\d+", target) is not None
    table = _OF_ATTENTION if is_attention else _OF_STATE
    differing = (cause for part, cause in table if re.findall(part, source) != re.findall(part, target))
    return next(differing, SIZE)
