"""Has a prefill that stops early sample the token that really follows.

A drafter's KV at a position depends on the next token, and at a request's last position vLLM takes that to be
the one just sampled. The prefill leg's output is thrown away, so it can be any token.
"""

import copy
from typing import Any

from nixl_connector.engine.vllm_types import Request

# Each of these could rule the token out, put another in its place, or end the request for another reason.
_NEUTRAL: dict[str, Any] = {
    "_bad_words_token_ids": None,
    "bad_words": [],
    "logit_bias": None,
    "min_tokens": 0,
    "structured_outputs": None,
    "thinking_token_budget": None,
    "trace_decode_token_ids": None,
    "_eos_token_id": None,
    "stop_token_ids": [],
    "_stop_token_ids_set": frozenset(),  # From 0.35 on.
}


def token_at(request: Request, position: int, vocab_size: int) -> int | None:
    """The prompt's token there. None for an embedding, or for a token that the model can only read."""
    is_token = request.prompt_is_token_ids
    if request.prompt_token_ids is None or (is_token is not None and not is_token[position]):
        return None
    token = int(request.prompt_token_ids[position])
    return token if 0 <= token < vocab_size else None


def sample_only(request: Request, token: int) -> None:
    """Makes `token` the only one that the request can sample.

    Call it when the request has just got blocks: it then waits for no grammar, and no worker has it yet.
    """
    assert request.sampling_params is not None
    # A copy keeps what the front end expects back, such as logprobs. Requests can share the original.
    params = request.sampling_params = copy.copy(request.sampling_params)
    params.allowed_token_ids = [token]
    for name, value in _NEUTRAL.items():
        if hasattr(params, name):
            setattr(params, name, copy.copy(value))
    request.structured_output_request = None
