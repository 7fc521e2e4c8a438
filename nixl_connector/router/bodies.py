"""Builds the JSON body of each leg of a request. No I/O.

Only the top level of a body is parsed. Prompts and media pass through as the client's own bytes.
"""

import codecs
from collections.abc import Callable
from typing import Any

import msgspec

from nixl_connector.router.apis import RESPONSES, Api
from nixl_connector.router.errors import ApiError

Body = dict[str, msgspec.Raw]
Ticket = dict[str, Any]

PARAMS = "kv_transfer_params"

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


def items(body: Body, key: str) -> list[msgspec.Raw]:
    """The unparsed items of a field, or none if it is no list."""
    try:
        return msgspec.json.decode(body[key], type=list[msgspec.Raw])
    except (KeyError, ValueError, RecursionError):
        return []


def needs_whole_prompt(api: Api, body: Body) -> bool:
    """Whether the decode engine must run the prompt itself, so that a prefill leg cannot help."""
    options = _options(api, body) or {}
    wants_logprobs = field(options, "logprobs") is not None and field(options, "logprobs") is not False
    return bool(
        field(options, "prompt_logprobs") is not None
        or (field(options, "echo") and wants_logprobs)
        or field(options, "use_beam_search")
    )


def forces_tool(body: Body) -> bool:
    """Of Anthropic's API. vLLM would read a prefill leg's one token as the tool's JSON, and refuse it."""
    return bool(field(parse_object(body.get("tool_choice", b"")) or {}, "type") == "tool")


def _options(api: Api, body: Body) -> Body | None:
    return parse_object(body.get(api.options_field, b"")) if api.options_field else body


def for_prefill(api: Api, body: Body, earlier_turn: Ticket | None) -> bytes:
    """The prefill leg's body: one token, not streamed. `earlier_turn` is the ticket for the history's KV."""
    leg: dict[str, Any] = {
        **body,
        "stream": False,
        PARAMS: {**(earlier_turn or {}), "do_remote_decode": True},
    }
    options = leg
    if api.options_field and (given := _options(api, body)) is not None:
        options = leg[api.options_field] = dict(given)
    leg.pop("stream_options", None)
    for key in ("min_tokens", "max_completion_tokens"):
        options.pop(key, None)
    options[api.max_tokens_field] = 1
    if api is RESPONSES:
        leg.update(store=False, background=False)
    return encode(leg)


def first_chat(batch: Body) -> Body:
    """A chat request for the first conversation of a batch."""
    first = items(batch, "messages")[:1]
    return {**batch, "messages": first[0]} if first else batch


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


def ticket_in(answer: bytes) -> Ticket | None:
    ticket = field(parse_object(answer) or {}, PARAMS)
    return ticket if ticket and isinstance(ticket, dict) else None


def hide_ticket(answer: bytes, on_ticket: Callable[[Ticket], None]) -> bytes:
    """Returns an engine's JSON without its ticket, which goes to `on_ticket`."""
    body = parse_object(answer) if f'"{PARAMS}"'.encode() in answer else None
    if body is None or not isinstance(ticket := field(body, PARAMS), dict):
        return answer
    if ticket:
        on_ticket(ticket)
    return encode({**body, PARAMS: None})
