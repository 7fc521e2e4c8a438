"""Guesses how much of a prompt an engine has cached, from the prompts that it was sent. No I/O.

The router has no tokenizer, so it compares the client's own bytes. A wrong guess costs only time.
"""

import bisect
import hashlib
import re
from collections import OrderedDict

from nixl_connector.router import bodies
from nixl_connector.router.apis import Api

PIECE_BYTES = 512
# Past the first MiB a prompt is mostly media, whose many bytes make few tokens.
SMALL_PIECES_BYTES = 2**20
LARGE_PIECE_BYTES = 2**20
MAX_PIECES = 16_384  # For each rank. That is about two million tokens, which few caches exceed.
TEXT_BYTES_PER_TOKEN = 4

_TOKEN_IDS = re.compile(rb"[\[\s]*\[\s*\d")
_MEDIA_FIELDS = {"prompt_embeds", "features", "content_parts"}
_MEDIA_KEY = re.compile(rb'"(?:(?:image|video|audio)_\w+|input_audio|source|file)"\s*:')


class Prompt:
    """A request's prompt, as the digests of ever longer prefixes."""

    def __init__(self, api: Api, body: bodies.Body) -> None:
        fields = {key: body[key] for key in api.prompt_fields if key in body and bytes(body[key]) != b"null"}
        self._has_media_field = not _MEDIA_FIELDS.isdisjoint(fields)
        self._data = b"".join(fields.values())
        size = len(self._data)
        self._ends = [
            *range(PIECE_BYTES, min(size, SMALL_PIECES_BYTES) + 1, PIECE_BYTES),
            *range(SMALL_PIECES_BYTES + LARGE_PIECE_BYTES, size + 1, LARGE_PIECE_BYTES),
        ]
        # Engines share no KV between models, adapters or salts.
        state = hashlib.sha256(bodies.encode([body.get("model"), body.get("cache_salt")]))
        self.digests: list[bytes] = []
        for start, end in zip([0, *self._ends], self._ends, strict=False):
            state.update(self._data[start:end])
            self.digests.append(state.digest()[:12])

    def share_of(self, pieces: int) -> float:
        return self._ends[pieces - 1] / len(self._data) if pieces else 0.0

    def tokens_after(self, pieces: int) -> float:
        """An estimate. It is infinite if there are media, of which a short URL can make thousands."""
        start = self._ends[pieces - 1] if pieces else 0
        if self._has_media_field or _MEDIA_KEY.search(self._data, max(0, start - PIECE_BYTES)):
            return float("inf")
        if _TOKEN_IDS.match(self._data):
            return self._data.count(b",", start) + 1
        return (len(self._data) - start) / TEXT_BYTES_PER_TOKEN


class Prefixes:
    """The prefixes that one rank was sent most recently, and when."""

    def __init__(self) -> None:
        self._sent_at: OrderedDict[bytes, float] = OrderedDict()

    def add(self, prompt: Prompt, now: float) -> None:
        # Longest first, so that no prefix is forgotten before one that extends it. `pieces_of` needs that.
        for digest in reversed(prompt.digests):
            self._sent_at[digest] = now
            self._sent_at.move_to_end(digest)
        while len(self._sent_at) > MAX_PIECES:
            self._sent_at.popitem(last=False)

    def pieces_of(self, prompt: Prompt, since: float = float("-inf")) -> int:
        """How many of the prompt's first pieces the rank was sent after that time."""
        return bisect.bisect(prompt.digests, False, key=lambda one: self._sent_at.get(one, since) <= since)
