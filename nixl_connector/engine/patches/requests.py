"""Changing a request that vLLM has already built."""

from typing import Any

from nixl_connector.engine.patches.release import unsupported
from nixl_connector.engine.patches.tools import require


def wants_all_computed(request: Any) -> bool:
    """Whether vLLM takes no KV from a connector for the request, as when it asks for prompt logprobs."""
    if hasattr(request, "skip_reading_external_kv"):  # From 0.34 on.
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def allow_external_kv(request: Any) -> None:
    request.skip_reading_prefix_cache, request.prefix_cache_hit_limit = False, None


def shorten_prompt(request: Any, tokens: int) -> None:
    """Have the request stop after its first `tokens` tokens. A recurrent state cannot be wound back."""
    # New objects, because the control thread is still to read the whole prompt.
    for per_token in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (whole := getattr(request, per_token)) is not None:
            setattr(request, per_token, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request._prompt_embeds_per_block_hashes.clear()
    rehash(request)


def set_salt(request: Any, salt: str | None) -> None:
    request.cache_salt = salt
    rehash(request)


def rehash(request: Any) -> None:
    del request.block_hashes[:]
    request.update_block_hashes()


def check_requests() -> None:
    """There is no request at start-up, so one is made, looked over, and put through each change."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

    def hasher(request: Any) -> list[Any]:
        return [(request.num_tokens, request.cache_salt)]

    try:
        request = Request("probe", [0, 0], SamplingParams(prompt_logprobs=1), None, block_hasher=hasher)
        _look_over(request)
        wanted_all = wants_all_computed(request)
        allow_external_kv(request)
        shorten_prompt(request, 1)
        set_salt(request, "salt")
        request.num_computed_tokens = 0
        outcome = wanted_all, wants_all_computed(request), list(request.block_hashes)
    except (AttributeError, TypeError) as error:
        raise unsupported(f"vLLM's request cannot be made or changed as it used to be: {error}") from error
    if outcome != (True, False, [(1, "salt")]):
        raise unsupported("vLLM's request does not heed a change of its prompt, salt or use of cached KV")


def _look_over(request: Any) -> None:
    require(request, "request", "request_id", "status", "is_finished()", "resumable", "abort_immediately")
    require(request, "request", "kv_transfer_params", "cache_salt", "lora_request", "mm_features")
    require(request, "request", "prompt_token_ids", "prompt_embeds", "prompt_is_token_ids", "max_tokens")
    require(request, "request", "output_token_ids", "all_token_ids", "_all_token_ids", "num_tokens")
    require(request, "request", "num_prompt_tokens", "num_computed_tokens", "num_in_flight_tokens")
    require(request, "request", "block_hashes", "update_block_hashes()", "_prompt_embeds_per_block_hashes")
    require(request, "request", "sampling_params", "structured_output_request", "ec_transfer_params")
    require(request.sampling_params, "sampling parameters", "allowed_token_ids")
