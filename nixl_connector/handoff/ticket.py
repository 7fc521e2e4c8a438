"""The ticket: the `kv_transfer_params` that one engine returns and a router hands to the next.

It only says where to ask. Clients can write anything here, so nothing in it proves what the KV is.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nixl_connector.errors import BadInput
from nixl_connector.handoff import routers
from nixl_connector.handoff.names import Prompt
from nixl_connector.trust import MAX_PORT, Address, parse_host_to_dial

# Some routers keep only the usual fields, so the format's version and the signature also ride in the ids.
_ID_PREFIX = "nc1."
NO_HOLD = "none"  # In place of a hold's id, where a prefill leg has left nothing to hand over.
_MAX_TEXT_CHARS = 256
_MAX_TOKENS = 2**31
_MAX_MEDIA_IDS = 1024


@dataclass(frozen=True, slots=True)
class Ticket:
    address: Address
    signature: str = ""
    hold: str = ""  # Empty where the router wrote the ticket itself, ahead of the prefill.
    prompt_tokens: int = 0  # Of the prompt that was held. A hint: the name decides.
    media: int = 0  # How many items that prompt had.
    media_ids: tuple[str, ...] = ()  # Their identifiers, in order. Empty if they are too many or too long.
    # Of an early ticket from a stock router.
    is_only: bool = False  # The router will not try again with the real one, so a miss must not be an error.
    shared_id: str = ""  # The router's id for both legs.
    needs_prefill: bool = False  # If the prefill leg fails, the router waits for our answer only to drop it.

    @property
    def is_early(self) -> bool:
        """Whether the router wrote it, so that the source may not have seen its leg of the request yet."""
        return not self.hold

    def finds_media_missing(self, prompt: Prompt) -> bool:
        """Whether `prompt` looks like the one prefilled, with bare placeholders where that had media."""
        return len(prompt.media) < self.media and self.prompt_tokens in (0, len(prompt.token_ids))


def write_ticket(
    ticket: Ticket, *, for_decode: bool, engine_id: str, tp_size: int, push: bool | None = None
) -> dict[str, Any]:
    """With `push`, vllm-router sends later requests' legs at once. If that is False, it may be so later."""
    return {
        "do_remote_prefill": for_decode,
        "do_remote_decode": not for_decode,
        "remote_block_ids": [[]],  # Routers test for a list that is not empty. Block ids never leave P.
        "remote_engine_id": engine_id if push is None else f"{_ID_PREFIX}{ticket.signature}.{engine_id}",
        "remote_request_id": f"{_ID_PREFIX}{ticket.hold}.{ticket.signature}",
        "remote_host": ticket.address.host,
        "remote_port": ticket.address.port,
        "remote_signature": ticket.signature,
        "remote_num_tokens": ticket.prompt_tokens,
        "tp_size": tp_size,
        **({"remote_num_media": ticket.media} if ticket.media else {}),
        **({"remote_media_ids": list(ids)} if (ids := _media_ids(ticket.media_ids)) else {}),
        **({"transfer_mode": "push"} if push else {}),
    }


def is_set(params: object, flag: str) -> bool:
    """Whether a flag such as `do_remote_decode` is set. Any true value counts, as in vLLM."""
    return isinstance(params, Mapping) and bool(params.get(flag))


def read_ticket(params: Mapping[str, Any]) -> Ticket:
    """Parse `kv_transfer_params`. Raises BadInput, with a message that repeats nothing the client wrote."""
    try:
        host = parse_host_to_dial(_text(params, "remote_host"))
    except ValueError:
        raise BadInput("remote_host is not an IP address or a host name") from None
    port = _count(params, "remote_port", MAX_PORT)
    if not port:
        raise BadInput("remote_port is missing")
    address, signature = Address(host, port), _text(params, "remote_signature")

    request_id = params.get("remote_request_id")
    if not (isinstance(request_id, str) and request_id.startswith(_ID_PREFIX)):
        if params.get("remote_block_ids") not in (None, [], [[]]):
            # Dialling would do harm: a message that it cannot read ends that connector's listener.
            raise BadInput("the ticket comes from vLLM's built-in NixlConnector")
        return _read_early_ticket(params, address, signature)
    hold, _, signature_in_id = _text(params, "remote_request_id").removeprefix(_ID_PREFIX).partition(".")
    tokens, media = (_count(params, key, _MAX_TOKENS) for key in ("remote_num_tokens", "remote_num_media"))
    media_ids = _media_ids(params.get("remote_media_ids"))
    return Ticket(address, signature or signature_in_id, hold, tokens, media, media_ids)


def read_media_ids(params: Mapping[str, Any], prompt_tokens: int, media: int) -> tuple[str, ...]:
    """The identifiers of the prefilled prompt's media, if it had this many tokens and items.

    They are not signed. A client that writes them gains nothing over giving its media a `uuid`.
    """
    with suppress(BadInput):
        ticket = read_ticket(params)
        if (ticket.prompt_tokens, len(ticket.media_ids)) == (prompt_tokens, media):
            return ticket.media_ids
    return ()


def _read_early_ticket(params: Mapping[str, Any], address: Address, signature: str) -> Ticket:
    engine_id, request_id = params.get("remote_engine_id"), params.get("remote_request_id")
    if routers.LLM_D_DECODE in params:
        return Ticket(address, signature, is_only=True, shared_id=routers.shared_id(None, params))
    # Our own router keeps `remote_signature`, and has the real ticket to fall back on.
    if "remote_signature" in params or not (isinstance(engine_id, str) and engine_id.startswith(_ID_PREFIX)):
        return Ticket(address, signature)
    signature = engine_id[:_MAX_TEXT_CHARS].removeprefix(_ID_PREFIX).partition(".")[0]
    shared_id = routers.vllm_router_id(request_id)
    return Ticket(address, signature, is_only=True, shared_id=shared_id, needs_prefill=bool(shared_id))


def _media_ids(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or len(value) > _MAX_MEDIA_IDS:
        return ()
    fit = (isinstance(one, str) and 0 < len(one) <= _MAX_TEXT_CHARS and one.isprintable() for one in value)
    return tuple(value) if all(fit) else ()


def _text(params: Mapping[str, Any], key: str) -> str:
    value = params.get(key)
    if value is None:
        return ""
    if not isinstance(value, str) or len(value) > _MAX_TEXT_CHARS or not value.isascii():
        raise BadInput(f"{key} is not an ASCII string of at most {_MAX_TEXT_CHARS} characters")
    return value


def _count(params: Mapping[str, Any], key: str, limit: int) -> int:
    value = params.get(key)
    if value is None:
        return 0
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) <= len(str(limit)):
        value = int(value)
    # Routers written in Go turn 5 into 5.0.
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= limit or value % 1:
        raise BadInput(f"{key} is not a whole number from 0 to {limit}")
    return int(value)
