"""Media that are not the real ones: Dynamo gives a decode engine a constant in place of a Qwen-VL image.

Such an item tells vLLM the image's positions and nothing else. Its identifier is a hash of the constant,
which other images have too, or else the real image's. So only the content shows what it is.
"""

from copy import copy
from typing import Any

import torch

from nixl_connector.engine.patches.requests import set_media
from nixl_connector.engine.vllm_types import Request
from nixl_connector.handoff.ticket import is_set, read_media_ids

_SAMPLED_VALUES = 1024
_SET_BY_DYNAMO = "consolidator_endpoints"  # In the additional_config of each of its workers.


def is_under_dynamo(vllm_config: Any) -> bool:
    return isinstance(additional := vllm_config.additional_config, dict) and _SET_BY_DYNAMO in additional


def is_made_up(request: Request, index: int, *, under_dynamo: bool) -> bool:
    """Whether this item is embeddings of one value throughout, which the client did not send.

    Under Dynamo it needs no ticket: vLLM's processor cache can give it to a later request with its `uuid`.
    Elsewhere a client may well send zeros, so the ticket must say that the prefill had something else.
    """
    item = request.mm_features[index]
    if is_set(request.kv_transfer_params, "do_remote_decode") or not any(
        key.endswith("_embeds") and _is_constant(field.data) for key, field in (item.data or {}).items()
    ):
        return False
    if under_dynamo:
        return True
    identifiers = _identifiers_on_prefill(request)
    return bool(identifiers) and identifiers[index] != item.identifier


def identify_made_up_media(request: Request) -> None:
    """Gives each such item the identifier that the real one had on the prefill engine, as the ticket says.

    The hand-off, the prefix cache and peers then all know the KV by the real image. That holds only because
    the guard in encoder_cache.py lets no KV be computed from the item. It is for engines under Dynamo alone,
    which carries each ticket itself: a swapped one would give a request another image.
    """
    items = request.mm_features
    renamed = {
        index: identifier
        for index, identifier in enumerate(_identifiers_on_prefill(request))
        if identifier != items[index].identifier and is_made_up(request, index, under_dynamo=True)
    }
    if renamed:
        items = [copy(item) for item in items]  # The requests of one prompt may share them.
        for index, identifier in renamed.items():
            items[index].identifier = identifier
        set_media(request, items)


def _identifiers_on_prefill(request: Request) -> tuple[str, ...]:
    params = request.kv_transfer_params
    if not (request.mm_features and is_set(params, "do_remote_prefill")):
        return ()
    return read_media_ids(params, request.num_prompt_tokens, len(request.mm_features))


def _is_constant(values: object) -> bool:
    if not isinstance(values, torch.Tensor) or values.numel() < 2:
        return False
    flat = values.flatten()
    # An odd stride, so that the sample does not keep to one channel.
    sample = flat[:: len(flat) // _SAMPLED_VALUES | 1]
    return bool((sample == sample[0]).all())
