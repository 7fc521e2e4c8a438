"""Builds the JSON body of each leg of a request. No I/O.

Only the top level of a body is parsed. Prompts and media pass through as the client's own bytes.
"""

import codecs
from collections.abc import Callable
from typing import Any

import msgspec

from nixl_connector.router.errors import ApiError

Body = dict[str, msgspec.Raw]
Ticket = dict[str, Any]

PARAMS = "kv_transfer_params"
COMPLETIONS, CHAT, RESPONSES = GENERATE_PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/responses")

# The fields of a ticket that are the same for every request to one engine and DP rank.
ADDRESS_FIELDS = ("remote_engine_id", "remote_host", "remote_port", "remote_signature")

# Objects whose keys vLLM copies to where the connector reads its params.
_NESTED_PARAMS: dict[str, Any] = {"vllm_xargs": {}, "sampling_params": {"extra_args": {}}}

_decode_object = msgspec.json.Decoder(Body).decode
encode = msgspec.json.encode


def parse_object(data: bytes | msgspec.Raw) -> Body | None:
    try:
        return _decode_object(data)
    except (ValueError, RecursionError):
        return None


def parse_request(data: bytes) -> Body:
    """The client's JSON object, without any transfer params that it carried."""
    try:
        return _without_params(data.removeprefix(codecs.BOM_UTF8), _NESTED_PARAMS)
    except RecursionError:
        raise ApiError(400, "The request body is nested too deeply.") from None
    except ValueError as error:
        raise ApiError(400, f"The request body must be a JSON object: {error}.") from None


def _without_params(data: bytes | msgspec.Raw, nested: dict[str, Any]) -> Body:
    body = _decode_object(data)
    body.pop(PARAMS, None)
    for key, deeper in nested.items():
        if key in body and bytes(body[key]).startswith(b"{"):
            body[key] = msgspec.Raw(encode(_without_params(body[key], deeper)))
    return body


def field(body: Body, key: str) -> Any:
    """The value of a field, or None if it is absent or unreadable. The engine will judge it."""
    try:
        return msgspec.json.decode(body[key])
    except (KeyError, ValueError, RecursionError):
        return None


def gains_from_prefill(body: Body) -> bool:
    """Whether a prefill leg helps. It cannot if the decode engine must run the prompt or has its history."""
    wants_logprobs = field(body, "logprobs") is not None and field(body, "logprobs") is not False
    return not (
        field(body, "prompt_logprobs") is not None
        or (field(body, "echo") and wants_logprobs)
        or field(body, "use_beam_search")
        or field(body, "previous_response_id")
    )


def for_prefill(path: str, body: Body, earlier_turn: Ticket | None) -> bytes:
    """The prefill leg's body: one token, not streamed. `earlier_turn` is the ticket for the history's KV."""
    leg: dict[str, Any] = {
        **body,
        "stream": False,
        PARAMS: {**(earlier_turn or {}), "do_remote_decode": True},
    }
    for key in ("stream_options", "min_tokens", "max_completion_tokens"):
        leg.pop(key, None)
    if path == RESPONSES:
        leg.update(max_output_tokens=1, store=False, background=False)
    else:
        leg["max_tokens"] = 1
    return encode(leg)


def for_decode(body: Body, ticket: Ticket | None) -> bytes:
    """The decode leg's body. Without a ticket the decode engine computes the prompt itself."""
    return encode(body if ticket is None else {**body, PARAMS: ticket})


def early_ticket(ticket: Ticket) -> Ticket | None:
    """Makes a ticket for any later request to the same rank, usable before that rank has answered.

    KV is found by its content, so the address is enough. `mrope_position_delta` is left out: vLLM
    reads it only when the decode leg lacks the media, and ours always has them.
    """
    if ticket.get("remote_block_ids") not in (None, [], [[]]):
        return None  # From vLLM's built-in connector, which needs each request's block numbers.
    address = {key: ticket[key] for key in ADDRESS_FIELDS if ticket.get(key) is not None}
    if not all(key in address for key in ADDRESS_FIELDS[:3]):
        return None
    return {**address, "do_remote_prefill": True}


def hide_ticket(answer: bytes, on_ticket: Callable[[Ticket], None]) -> bytes:
    """Returns an engine's JSON without its ticket, which goes to `on_ticket`."""
    body = parse_object(answer) if f'"{PARAMS}"'.encode() in answer else None
    if body is None or not isinstance(ticket := field(body, PARAMS), dict):
        return answer
    if ticket:
        on_ticket(ticket)
    return encode({**body, PARAMS: None})
