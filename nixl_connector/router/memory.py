"""What the router remembers between requests: where conversations and stored responses are. No I/O."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from nixl_connector.router import bodies
from nixl_connector.router.engine import Rank

T = TypeVar("T")

MAX_ENTRIES = 50_000


class Table(OrderedDict[bytes, T]):
    """A map that forgets its oldest entry when full. Keys are digests, so clients cannot make them large."""

    def put(self, key: bytes, value: T) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > MAX_ENTRIES:
            self.popitem(last=False)


@dataclass(frozen=True)
class Turn:
    """A finished turn whose KV a decode engine still holds."""

    decode: Rank
    ticket: bodies.Ticket


def digest(*parts: str | msgspec.Raw) -> bytes:
    state = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else memoryview(part)
        state.update(len(data).to_bytes(8))
        state.update(data)
    return state.digest()


class Conversation:
    """Works out a request's conversation: the one that it names, or else the one that its messages continue.

    A wrong guess costs only time, since the prefill engine takes just the prefix proven to match.
    """

    def __init__(self, body: bodies.Body, headers: Mapping[str, str]) -> None:
        self._body = body
        self._owner = headers.get("Authorization", "")
        names = (bodies.field(body, "conversation_id"), bodies.field(body, "session_id"))
        self._name = next((str(name) for name in (*names, headers.get("X-Session-ID")) if name), None)

    def key_of_this_turn(self) -> bytes | None:
        return self._key(bodies.items(self._body, "messages"))

    def key_of_last_turn(self) -> bytes | None:
        """The key under which the last turn was stored: the messages before the assistant's latest."""
        messages = bodies.items(self._body, "messages")
        while messages and bodies.field(bodies.parse_object(messages.pop()) or {}, "role") != "assistant":
            pass
        return self._key(messages)

    def _key(self, messages: Sequence[msgspec.Raw]) -> bytes | None:
        if self._name is not None:
            return digest(self._owner, self._name)
        return digest(self._owner, "", *messages) if messages else None
