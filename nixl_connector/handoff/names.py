"""A hand-off is named by its content, so that P and D can each work the name out alone.

The name is one running hash over everything that determines the KV. Its value is noted at a fixed
stride, so that two names prove how long a prefix their prompts share, and at the prompt's end.
"""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec

STRIDE_TOKENS = 64
DIGEST_BYTES = 16
MAX_CHAIN_BYTES = 65_536 * DIGEST_BYTES  # Prefixes are proven up to 4 Mi tokens; whole prompts at any length.


class Media(NamedTuple):
    identifier: str
    first_token: int
    tokens: int


@dataclass(frozen=True, slots=True)
class Prompt:
    """All that a request contributes to its KV."""

    token_ids: Sequence[int]
    scope: tuple[str | None, ...] = ()  # What applies to every token: cache salt, LoRA.
    media: tuple[Media, ...] = ()
    embeddings: memoryview | None = None  # Bytes, one row of equal length for each token.


class Name(msgspec.Struct, frozen=True):
    tokens: Annotated[int, msgspec.Meta(ge=0)]
    chain: Annotated[bytes, msgspec.Meta(max_length=MAX_CHAIN_BYTES)]
    tails: Annotated[dict[int, bytes], msgspec.Meta(max_length=4)]  # Digests by prefix length.

    @property
    def digest(self) -> bytes:
        return self.tails.get(self.tokens, b"")

    def shared_tokens(self, other: "Name") -> int:
        """The length of the longest prefix that both names prove."""
        at_tails = max((n for n, digest in self.tails.items() if other.tails.get(n) == digest), default=0)
        # Each link covers all before it, so the links agree up to some point and never after it.
        low, high = 0, min(len(self.chain), len(other.chain)) // DIGEST_BYTES
        while low < high:
            middle = (low + high + 1) // 2
            link = slice((middle - 1) * DIGEST_BYTES, middle * DIGEST_BYTES)
            low, high = (middle, high) if self.chain[link] == other.chain[link] else (low, middle - 1)
        return max(at_tails, low * STRIDE_TOKENS)


def name_of(prompt: Prompt, also_at: Iterable[int] = ()) -> Name:
    """Name `prompt`. `also_at` gives the lengths of shorter prompts that it may continue."""
    total = len(prompt.token_ids)
    tail_ends = {total, *(n for n in also_at if 0 < n < total)}
    strides = _Strides(prompt)
    state = hashlib.sha256(msgspec.msgpack.encode(("nixl-connector name 1", prompt.scope)))
    links: list[bytes] = []
    tails: dict[int, bytes] = {}
    for first in range(0, total + 1, STRIDE_TOKENS):
        end = first + STRIDE_TOKENS
        for tail_end in tail_ends:
            if first <= tail_end < end:
                tail = state.copy()
                tail.update(strides.content(first, tail_end))
                tails[tail_end] = tail.digest()[:DIGEST_BYTES]
        if end <= total:
            state.update(strides.content(first, end))
            links.append(state.digest()[:DIGEST_BYTES])
    return Name(total, b"".join(links)[:MAX_CHAIN_BYTES], tails)


class _Strides:
    def __init__(self, prompt: Prompt) -> None:
        self._token_ids = memoryview(array("q", prompt.token_ids))
        self._embeddings = prompt.embeddings or memoryview(b"")
        self._row_bytes = len(self._embeddings) // max(1, len(prompt.token_ids))
        self._media: dict[int, list[Media]] = {}
        for item in prompt.media:
            self._media.setdefault(item.first_token // STRIDE_TOKENS, []).append(item)

    def content(self, first: int, end: int) -> bytes:
        """What tokens [first, end) of one stride add. MessagePack keeps the pieces from running together."""
        # An item counts from its first token on, because attention inside it can look ahead.
        media = [item for item in self._media.get(first // STRIDE_TOKENS, ()) if item.first_token < end]
        rows = self._embeddings[first * self._row_bytes : end * self._row_bytes]
        return msgspec.msgpack.encode((self._token_ids[first:end].cast("B"), media, rows))
