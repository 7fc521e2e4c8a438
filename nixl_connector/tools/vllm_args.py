"""Reads and edits a `vllm serve` command line, in any of the spellings that vLLM takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from nixl_connector.errors import CommandError

KV_CONFIG = "--kv-transfer-config"
TP, PP, DP = "--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"
_SHORT = {"-tp": TP, "-pp": PP, "-dp": DP}


def flag_of(word: str) -> str:
    """The long spelling of the flag in a word such as `-tp` or `--max_model_len=8`."""
    flag = word.partition("=")[0].replace("_", "-")
    return _SHORT.get(flag, flag)


def take(words: Sequence[str], flag: str) -> tuple[list[str], list[str]]:
    """Every value given for `flag`, and the other words."""
    values, others = [], []
    remaining = iter(words)
    for word in remaining:
        if flag_of(word) != flag:
            others.append(word)
        else:
            values.append(word.partition("=")[2] if "=" in word else next(remaining, ""))
    return values, others


def size(words: Sequence[str], flag: str) -> int:
    text = ["1", *take(words, flag)[0]][-1]
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise CommandError(f"{flag} must be a whole number from 1 to 1024, not {text!r}")
    return int(text)


def with_defaults(defaults: Mapping[str, str | None], words: Sequence[str]) -> list[str]:
    """Puts in front each default whose flag is not in `words`. A flag with None takes no value."""
    given = {flag_of(word).replace("--no-", "--", 1) for word in words}
    kept = [(flag, value) for flag, value in defaults.items() if flag not in given]
    return [word for pair in kept for word in pair if word is not None] + list(words)


def take_kv_config(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The user's connector settings, later ones laid over earlier ones, and the other words."""
    example = f"""{KV_CONFIG} '{{"kv_load_failure_policy": "recompute"}}'"""
    if any(flag_of(word).startswith(f"{KV_CONFIG}.") for word in words):
        raise CommandError(f"give {KV_CONFIG} as one JSON object, as in {example}")
    texts, others = take(words, KV_CONFIG)
    config: dict[str, Any] = {}
    for text in texts:
        try:
            for key, value in json.loads(text).items():
                config[key] = {**config.get(key, {}), **value} if isinstance(value, dict) else value
        except (ValueError, AttributeError, TypeError, RecursionError):
            raise CommandError(f"{text!r:.200} is not a JSON object. Quote it, as in {example}") from None
    return config, others
