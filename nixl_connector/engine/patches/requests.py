"""Changes to a request that vLLM has already built."""

from collections.abc import Sequence

import vllm.v1.request
from vllm.sampling_params import SamplingParams

from nixl_connector.engine import vllm_types
from nixl_connector.engine.patches.release import unsupported
from nixl_connector.engine.patches.tools import checked
from nixl_connector.engine.vllm_types import Request


def wants_all_computed(request: Request) -> bool:
    """Whether vLLM takes no KV from a connector for the request, as when it asks for prompt logprobs."""
    is_newer = hasattr(request, "skip_reading_external_kv")  # From 0.34 on.
    return bool(getattr(request, "skip_reading_external_kv" if is_newer else "skip_reading_prefix_cache"))


def allow_external_kv(request: Request) -> None:
    """Makes `wants_all_computed` false."""
    if hasattr(request, "skip_reading_prefix_cache"):  # Up to 0.33.
        request.skip_reading_prefix_cache = False
    if hasattr(request, "prefix_cache_hit_limit"):  # From 0.34 on.
        request.prefix_cache_hit_limit = None


def shorten_prompt(request: Request, tokens: int) -> None:
    """Has the request stop after its first `tokens` tokens, since a recurrent state cannot be wound back."""
    # New objects, because the control thread is still to read the whole prompt.
    for per_token in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (whole := getattr(request, per_token)) is not None:
            setattr(request, per_token, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request._prompt_embeds_per_block_hashes.clear()
    _rehash(request)


def report_cached_tokens(request: Request, source_hit_tokens: int | None) -> None:
    """Keeps a load out of the client's `cached_tokens`, which is to be the hit of the engine that prefilled.

    vLLM's API server takes that from the ticket, but one that was written ahead of the prefill lacks it. If
    the source does not say either, our own hit is all that is known to have been cached.
    """
    stats, params = request.prefill_stats, request.kv_transfer_params
    is_in_ticket = isinstance(params, dict) and isinstance(params.get("remote_prefill_cached_tokens"), int)
    if stats is not None and not is_in_ticket:
        hit_tokens = stats.num_local_cached_tokens if source_hit_tokens is None else source_hit_tokens
        stats.num_cached_tokens = min(hit_tokens, request.num_prompt_tokens)


def set_salt(request: Request, salt: str | None) -> None:
    """Gives the request another cache salt. Only requests with the same salt can hit on its blocks."""
    request.cache_salt = salt
    _rehash(request)


def set_media(request: Request, items: Sequence[vllm_types.MultiModalFeatureSpec]) -> None:
    """Gives the request's media other identifiers, by which vLLM's caches then know them."""
    request.mm_features = items
    _rehash(request)


def _rehash(request: Request) -> None:
    del request.block_hashes[:]
    request.update_block_hashes()


def check_requests() -> None:
    """Tries each change on a request made for the purpose, since there is none at start-up."""

    def hasher(request: Request) -> list[object]:
        return [(request.num_tokens, request.cache_salt)]

    try:
        params = SamplingParams(prompt_logprobs=1)
        request = checked(
            vllm.v1.request.Request("probe", [0, 0], params, None, block_hasher=hasher), Request
        )
        checked(request.sampling_params, vllm_types.SamplingParams)
        checked(request.prefill_stats, vllm_types.PrefillStats)
        wanted_all = wants_all_computed(request)
        allow_external_kv(request)
        shorten_prompt(request, 1)
        set_salt(request, "salt")
        request.num_computed_tokens = 0
        outcome: object = wanted_all, wants_all_computed(request), list(request.block_hashes)
    except (AttributeError, TypeError) as error:
        raise unsupported(f"vLLM's request cannot be made or changed as it used to be: {error}") from error
    if outcome != (True, False, [(1, "salt")]):
        raise unsupported("vLLM's request does not heed a change of its prompt, salt or use of cached KV")
