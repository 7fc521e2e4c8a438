"""A hand-off is named by its content, so that P and D can each work the name out alone.

The name is one running hash over everything that determines the KV. Its value is noted at a fixed
stride, so that two names prove how long a prefix their prompts share, and at the prompt's end.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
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
    # The scope without the LoRA's path, where the weights' version says what is in that path.
    alias_scope: tuple[str | None, ...] | None = None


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
        links = range(min(len(self.chain), len(other.chain)) // DIGEST_BYTES)
        equal_links = bisect_left(links, True, key=lambda link: self._link(link) != other._link(link))
        return max(at_tails, equal_links * STRIDE_TOKENS)

    def _link(self, index: int) -> bytes:
        return self.chain[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]


def name_of(prompt: Prompt, also_at: Iterable[int] = ()) -> Name:
    """Name `prompt`. `also_at` gives the lengths of shorter prompts that it may continue."""
    total, content = len(prompt.token_ids), _content_of(prompt)
    state = hashlib.sha256(msgspec.msgpack.encode(("nixl-connector name 1", prompt.scope)))
    links: list[bytes] = []
    tails: dict[int, bytes] = {}
    for tail_end in sorted({total, *(n for n in also_at if 0 < n < total)}):
        # This loop holds the GIL, which the engine's thread shares, so it does nothing that it need not.
        for first in range(len(links) * STRIDE_TOKENS, tail_end - STRIDE_TOKENS + 1, STRIDE_TOKENS):
            state.update(content(first, first + STRIDE_TOKENS))
            links.append(state.digest()[:DIGEST_BYTES])
        tail = state.copy()
        tail.update(content(len(links) * STRIDE_TOKENS, tail_end))
        tails[tail_end] = tail.digest()[:DIGEST_BYTES]
    return Name(total, b"".join(links)[:MAX_CHAIN_BYTES], tails)


def alias_of(prompt: Prompt, also_at: Iterable[int] = ()) -> Name | None:
    """A second name, under which engines that keep an adapter in different folders find the prompt."""
    return None if prompt.alias_scope is None else name_of(replace(prompt, scope=prompt.alias_scope), also_at)


def text_digest(prompt: Prompt) -> bytes:
    """The same for a prompt with its media and with bare placeholders. It never selects any KV."""
    text = msgspec.msgpack.encode((prompt.scope[:2], list(prompt.token_ids)))
    return hashlib.sha256(text).digest()[:DIGEST_BYTES]


def mixed_version(engine: str) -> str:
    """The version of KV that several sets of weights went into. No other engine's version equals it."""
    return f"mixed weights on {engine}"


def _content_of(prompt: Prompt) -> Callable[[int, int], bytes]:
    """What tokens [first, end) of one stride add. MessagePack keeps the pieces from running together."""
    token_ids = prompt.token_ids if isinstance(prompt.token_ids, list) else list(prompt.token_ids)
    embeddings = prompt.embeddings or b""
    row_bytes = len(embeddings) // max(1, len(prompt.token_ids))
    by_stride: dict[int, list[Media]] = {}
    for item in prompt.media:
        by_stride.setdefault(item.first_token - item.first_token % STRIDE_TOKENS, []).append(item)
    encode = msgspec.msgpack.Encoder().encode

    def content(first: int, end: int) -> bytes:
        # An item counts from its first token on, because attention inside it can look ahead.
        media = [item for item in by_stride[first] if item.first_token < end] if first in by_stride else ()
        return encode((token_ids[first:end], media, embeddings[first * row_bytes : end * row_bytes]))

    return content
