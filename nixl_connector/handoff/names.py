"""A hand-off is named by its content, so that P and D can each work the name out alone.

The name is one running hash over everything that determines the KV. Its value is noted at a fixed
stride, so that two names prove how long a prefix their prompts share, and at the prompt's end.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import msgspec

STRIDE_TOKENS = 64
DIGEST_BYTES = 16
MAX_CHAIN_BYTES = 65_536 * DIGEST_BYTES  # Prefixes are proven up to 4 Mi tokens; whole prompts at any length.
# A cached prefix ends with a block, and a window or a recurrent state is of use only at that very token.
LINK_TOKENS = 16
MAX_LINKS = 131_072
_BATCH_TOKENS = 512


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
    total, content = len(prompt.token_ids), _content_of(prompt, lambda token: token - token % STRIDE_TOKENS)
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


class Links:
    """Names each prefix of a prompt that ends at a multiple of `LINK_TOKENS`, for the prefix cache.

    A link also covers the tokens that a drafter reads after it. They are worked out only as far as they are
    wanted, so any thread may make this, but only the control thread may read them.
    """

    def __init__(self, prompt: Prompt, lookahead_tokens: int, start: "Links | None" = None) -> None:
        self._prompt, self._lookahead_tokens, self._start = prompt, lookahead_tokens, start
        links = max(0, len(prompt.token_ids) - lookahead_tokens) // LINK_TOKENS
        self.tokens = min(links, MAX_LINKS) * LINK_TOKENS  # Where the last ends.
        self._links: list[bytes] = []
        scope = prompt.alias_scope or prompt.scope
        self._state = hashlib.sha256(
            msgspec.msgpack.encode(("nixl-connector link 1", scope, lookahead_tokens))
        )

    def __repr__(self) -> str:
        return f"Links({self.tokens} tokens)"

    def is_of(self, prompt: Prompt) -> bool:
        """Whether they were made for this very request, as it still is. Any thread may call this."""
        ours = self._prompt
        return ours.token_ids is prompt.token_ids and (ours.scope, ours.alias_scope) == (
            prompt.scope,
            prompt.alias_scope,
        )

    def continued(self, output_token_ids: Sequence[int]) -> "Links":
        """Those of the prompt and its output, which hash only what that adds. Any thread may call this."""
        prompt = self._prompt
        adds_none = (
            len(prompt.token_ids) + len(output_token_ids) < self.tokens + LINK_TOKENS + self._lookahead_tokens
        )
        if adds_none or prompt.embeddings is not None:
            return self
        longer = replace(prompt, token_ids=[*prompt.token_ids, *output_token_ids])
        return Links(longer, self._lookahead_tokens, start=self)

    def at(self, tokens: int) -> bytes:
        """The link of the first `tokens` tokens. It is empty beyond the last."""
        if tokens > len(self._links) * LINK_TOKENS:
            if tokens > self.tokens:
                return b""
            self._extend(min(tokens + _BATCH_TOKENS, self.tokens))
        return self._links[tokens // LINK_TOKENS - 1]

    def between(self, start: int, end: int) -> bytes:
        """The links after the first `start` tokens, up to `end`."""
        self._extend(min(end, self.tokens))
        return b"".join(self._links[start // LINK_TOKENS : end // LINK_TOKENS])

    @cached_property
    def _content(self) -> Callable[[int, int], bytes]:
        ahead = self._lookahead_tokens
        return _content_of(
            self._prompt,
            lambda token: 0 if token < LINK_TOKENS + ahead else token - (token - ahead) % LINK_TOKENS,
        )

    def _extend(self, tokens: int) -> None:
        if (start := self._start) is not None:
            self._start, self._links, self._state = None, start._links[:], start._state.copy()
        state, links, content, ahead = self._state, self._links, self._content, self._lookahead_tokens
        for first in range(len(links) * LINK_TOKENS, tokens - LINK_TOKENS + 1, LINK_TOKENS):
            state.update(content(first and first + ahead, first + LINK_TOKENS + ahead))
            links.append(state.digest()[:DIGEST_BYTES])


def text_digest(prompt: Prompt) -> bytes:
    """The same for a prompt with its media and with bare placeholders. It never selects any KV."""
    text = msgspec.msgpack.encode((prompt.scope[:2], list(prompt.token_ids)))
    return hashlib.sha256(text).digest()[:DIGEST_BYTES]


def _content_of(prompt: Prompt, stride_start: Callable[[int], int]) -> Callable[[int, int], bytes]:
    """What tokens [first, end) of one stride add. MessagePack keeps the pieces from running together."""
    token_ids = prompt.token_ids if isinstance(prompt.token_ids, list) else list(prompt.token_ids)
    embeddings = prompt.embeddings or b""
    row_bytes = len(embeddings) // max(1, len(prompt.token_ids))
    by_stride: dict[int, list[Media]] = {}
    for item in prompt.media:
        by_stride.setdefault(stride_start(item.first_token), []).append(item)
    encode = msgspec.msgpack.Encoder().encode

    def content(first: int, end: int) -> bytes:
        # An item counts from its first token on, because attention inside it can look ahead.
        media = [item for item in by_stride[first] if item.first_token < end] if first in by_stride else ()
        return encode((token_ids[first:end], media, embeddings[first * row_bytes : end * row_bytes]))

    return content
