"""Reads just enough of an engine's server-sent events. No I/O."""

import contextlib
import enum
import re
from collections.abc import Callable
from typing import Any

import msgspec

from nixl_connector.router import bodies

END = b"\n\n"
_DATA = re.compile(rb"^(data: ?)(\{.*)$", re.MULTILINE)
_HAS_TICKET = re.compile(rb'"kv_transfer_params":\s*\{')


class Opening(enum.Enum):
    """What a stream's first events show. Its status cannot tell, as vLLM sends 200 before the KV loads."""

    PREAMBLE = enum.auto()
    OUTPUT = enum.auto()
    FAILURE = enum.auto()


def classify(events: bytes) -> Opening:
    """Judges the first events of a stream. A 4xx error counts as output, as sending again would not help."""
    for match in _DATA.finditer(events):
        try:
            event = msgspec.json.decode(match[2])
        except (ValueError, RecursionError):
            return Opening.OUTPUT
        if isinstance(error := event.get("error"), dict):
            is_clients = error.get("code") in range(400, 500) or error.get("type") == "invalid_request_error"
            return Opening.OUTPUT if is_clients else Opening.FAILURE
        if _is_failure(event):
            return Opening.FAILURE
        if not _is_preamble(event):
            return Opening.OUTPUT
    return Opening.OUTPUT if b"data: [DONE]" in events else Opening.PREAMBLE


def _is_failure(event: dict[str, Any]) -> bool:
    match event:
        case {"type": "error" | "response.failed"} | {"delta": {"finish_reason": "ERROR"}}:
            return True
    return False


def _is_preamble(event: dict[str, Any]) -> bool:
    match event:
        case {
            "type": "response.created" | "response.in_progress" | "message_start" | "message-start" | "ping"
        }:
            return True
        case {"choices": [{"delta": {"role": str(), **rest}} as choice]}:
            return not any(rest.values()) and not choice.get("finish_reason")
    return False


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Ending(msgspec.Struct):
    """The fields by which an answer, or an event, says why it ended. Cohere's cannot tell of an abort."""

    choices: list[_Choice] = []
    status: str | None = None
    response: "_Ending | None" = None
    type: str | None = None
    stop_reason: str | None = None

    @property
    def is_abort(self) -> bool:
        return (
            any(choice.finish_reason == "abort" for choice in self.choices)
            or (self.response or self).status == "cancelled"
            or (self.type == "message" and self.stop_reason is None)
        )


def is_aborted(opening: bytes, is_stream: bool) -> bool:
    """Whether the engine ended the request itself. It reports that as a success."""
    for document in [match[2] for match in _DATA.finditer(opening)] if is_stream else [opening]:
        with contextlib.suppress(ValueError, RecursionError):
            if msgspec.json.decode(document, type=_Ending).is_abort:
                return True
    return False


def hide_tickets(events: bytes, on_ticket: Callable[[bodies.Ticket], None]) -> bytes:
    """Returns whole events without their tickets, which go to `on_ticket`."""
    if not _HAS_TICKET.search(events):
        return events
    return _DATA.sub(lambda event: event[1] + bodies.hide_ticket(event[2], on_ticket), events)


def response_id(opening: bytes) -> str | None:
    """The id in an answer of the Responses API, streamed or not."""
    event = _DATA.search(opening)
    body = bodies.parse_object(event[2] if event else opening) or {}
    if "response" in body:
        body = bodies.parse_object(body["response"]) or {}
    found = bodies.field(body, "id")
    return found if isinstance(found, str) else None
