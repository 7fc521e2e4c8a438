"""Reads out of vLLM's request all that goes into its KV."""

import torch

from nixl_connector.engine.vllm_types import Request
from nixl_connector.handoff.names import Media, Prompt

_EMBEDDED = -1  # In place of a token id.


def prompt_of(request: Request, *, with_output: bool = False, has_alias: bool = False) -> Prompt:
    """The request's tokens, media, salt and adapter. The control thread hashes them later."""
    token_ids, embeddings = request.prompt_token_ids or [], None
    if request.prompt_embeds is not None:
        is_id = request.prompt_is_token_ids or [False] * request.num_prompt_tokens
        token_ids = [token_ids[at] if given else _EMBEDDED for at, given in enumerate(is_id)]
        embeddings = request.prompt_embeds.contiguous().view(torch.uint8).numpy().reshape(-1).data
    if with_output:
        token_ids = [*token_ids, *request.output_token_ids]
    lora = request.lora_request
    scope = (request.cache_salt, *((lora.lora_name, lora.lora_path) if lora else ()))
    media = tuple(
        Media(item.identifier, item.mm_position.offset, item.mm_position.length)
        for item in request.mm_features
    )
    return Prompt(token_ids, scope, media, embeddings, alias_scope=scope[:2] if lora and has_alias else None)
