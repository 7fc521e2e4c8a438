"""A cached prefix is found by its *link*: a running hash of all that determines its KV, as for a name.

A name is noted too seldom for that: a window or a recurrent state is of use only at the end of its block.
"""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import msgspec

from nixl_connector.handoff.names import DIGEST_BYTES, Media, Prompt

LINK_TOKENS = 16
MAX_LINKS = 131_072
# They are worked out a segment at a time. Hashing past one without them is some ten times quicker.
_SEGMENT_LINKS = 128
_MEDIA_MARK = struct.pack("q", -(2**63))  # No token has this id.


class Links:
    """A prompt's links, one for each `LINK_TOKENS`. Each also covers what a drafter reads after it.

    They are worked out only as they are wanted, so only the control thread may read them.
    """

    def __init__(self, prompt: Prompt, lookahead_tokens: int, start: "Links | None" = None) -> None:
        self._prompt, self._lookahead_tokens, self._start = prompt, lookahead_tokens, start
        self._count = min(max(0, len(prompt.token_ids) - lookahead_tokens) // LINK_TOKENS, MAX_LINKS)
        self.tokens = self._count * LINK_TOKENS  # Where the last ends.
        self._row_bytes = len(prompt.embeddings or b"") // max(1, len(prompt.token_ids))
        self._segments: dict[int, list[bytes]] = {}

    def __repr__(self) -> str:
        return f"Links({self.tokens} tokens)"

    def is_of(self, prompt: Prompt) -> bool:
        """Whether they were made for this very request, as it still is."""
        ours = self._prompt
        is_alike = (ours.scope, ours.alias_scope) == (prompt.scope, prompt.alias_scope)
        return is_alike and ours.token_ids is prompt.token_ids

    def continued(self, output_token_ids: Sequence[int]) -> "Links":
        """Those of the prompt and its output, which need not hash the prompt again."""
        prompt = self._prompt
        tokens = len(prompt.token_ids) + len(output_token_ids) - self._lookahead_tokens
        if tokens < self.tokens + LINK_TOKENS or prompt.embeddings is not None:
            return self
        longer = replace(prompt, token_ids=[*prompt.token_ids, *output_token_ids])
        return Links(longer, self._lookahead_tokens, start=self)

    # For the control thread. `tokens` is a multiple of `LINK_TOKENS`, from that up to `self.tokens`.

    def at(self, tokens: int) -> bytes:
        """The link of the first `tokens` tokens, for a caller that will want its neighbours too."""
        segment, offset = divmod(tokens // LINK_TOKENS - 1, _SEGMENT_LINKS)
        return self._segment(segment)[offset]

    def alone_at(self, tokens: int) -> bytes:
        """The same, for one that will not."""
        segment = (tokens // LINK_TOKENS - 1) // _SEGMENT_LINKS
        state = self._state_before(segment).copy()
        state.update(self._content(segment * _SEGMENT_LINKS, tokens // LINK_TOKENS))
        return state.digest()[:DIGEST_BYTES]

    def between(self, start: int, end: int) -> bytes:
        """Those after the first `start` tokens, as far as there are any up to `end`."""
        first, stop = start // LINK_TOKENS, min(end // LINK_TOKENS, self._count)
        segments = range(first // _SEGMENT_LINKS, -(-stop // _SEGMENT_LINKS))
        links = [link for segment in segments for link in self._segment(segment)]
        return b"".join(links[first % _SEGMENT_LINKS :][: max(0, stop - first)])

    def _segment(self, segment: int) -> list[bytes]:
        if segment not in self._segments:
            state, links, first = self._state_before(segment).copy(), [], segment * _SEGMENT_LINKS
            for link in range(first, min(first + _SEGMENT_LINKS, self._count)):
                state.update(self._content(link, link + 1))
                links.append(state.digest()[:DIGEST_BYTES])
            self._segments[segment] = links
        return self._segments[segment]

    def _state_before(self, segment: int) -> "hashlib._Hash":
        while (known := len(self._states)) <= segment:
            state = self._states[-1].copy()
            state.update(self._content((known - 1) * _SEGMENT_LINKS, known * _SEGMENT_LINKS))
            self._states.append(state)
        return self._states[segment]

    @cached_property
    def _states(self) -> "list[hashlib._Hash]":
        """The hash as it stands before each segment, as far as that is known."""
        if self._start is not None:
            return self._start._states[:]
        scope = self._prompt.alias_scope or self._prompt.scope
        head = "nixl-connector link 1", scope, self._lookahead_tokens, self._row_bytes
        return [hashlib.sha256(msgspec.msgpack.encode(head))]

    @cached_property
    def _media(self) -> dict[int, list[Media]]:
        """By link. An item counts from its first token on, because attention inside it can look ahead."""
        by_link: dict[int, list[Media]] = {}
        for item in self._prompt.media:
            by_link.setdefault(max(0, item.first_token - self._lookahead_tokens) // LINK_TOKENS, []).append(
                item
            )
        return by_link

    def _content(self, first_link: int, end_link: int) -> bytes:
        """What these links add to the hash."""
        prompt, ahead = self._prompt, self._lookahead_tokens
        first, end = first_link and first_link * LINK_TOKENS + ahead, end_link * LINK_TOKENS + ahead
        links = range(first_link, end_link)
        if prompt.embeddings is None and (not prompt.media or self._media.keys().isdisjoint(links)):
            return _packed(prompt.token_ids[first:end])
        if len(links) > 1:
            return b"".join(self._content(link, link + 1) for link in links)
        media = (
            _MEDIA_MARK + msgspec.msgpack.encode(self._media[first_link])
            if first_link in self._media
            else b""
        )
        rows = (prompt.embeddings or b"")[first * self._row_bytes : end * self._row_bytes]
        return b"".join((media, _packed(prompt.token_ids[first:end]), rows))


def _packed(token_ids: Sequence[int]) -> bytes:
    return struct.pack(f"{len(token_ids)}q", *token_ids)  # Twice as quick as an `array`.
