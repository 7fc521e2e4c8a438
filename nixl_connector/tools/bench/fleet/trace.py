"""A trace in Mooncake's format: which of its requests to replay, and their prompts. No I/O."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

TRACE_ID_TOKENS = 512  # What an id stands for in the trace itself.
MAX_IDS = 2048
DRAWS = 100


class Request(msgspec.Struct, frozen=True):
    """One line. Its timestamp and output_length are not used."""

    input_length: Annotated[int, msgspec.Meta(ge=1)]
    hash_ids: Annotated[tuple[int, ...], msgspec.Meta(min_length=1, max_length=MAX_IDS)]

    def __post_init__(self) -> None:
        if self.input_length > len(self.hash_ids) * TRACE_ID_TOKENS:
            raise ValueError(f"input_length is more than {TRACE_ID_TOKENS} tokens for each of hash_ids")

    def tokens(self, id_tokens: int) -> int:
        """The length of its prompt when an id stands for `id_tokens`."""
        return -(-self.input_length * id_tokens // TRACE_ID_TOKENS)


def parse(text: bytes) -> list[Request]:
    """Raises a ValueError that names the first bad line."""
    decoder, requests = msgspec.json.Decoder(Request), []
    for number, line in enumerate(text.splitlines(), start=1):
        try:
            if line.strip():
                requests.append(decoder.decode(line))
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"line {number}: {error}") from None
    if not requests:
        raise ValueError("it has no requests")
    return requests


def reuse(requests: Sequence[Request]) -> float:
    """The share of the ids that an earlier request had too."""
    ids = [one for request in requests for one in request.hash_ids]
    return 1 - len(set(ids)) / len(ids)


def select(requests: Sequence[Request], count: int) -> list[Request]:
    """Whole conversations with at most `count` requests, in the trace's order. Empty if none is that short.

    A few long conversations have much of the reuse, so one small random draw can be far from the trace.
    Of several, we take the one that is most like it in reuse and in the length of its prompts.
    """
    if count >= len(requests):
        return list(requests)
    conversations, generator = _conversations(requests), random.Random(0)
    if min(map(len, conversations)) > count:
        return []
    whole_reuse, whole_length = reuse(requests), _mean_length(requests)

    def draw() -> list[Request]:
        places: list[int] = []
        for conversation in generator.sample(conversations, len(conversations)):
            if len(places) + len(conversation) <= count:
                places += conversation
        return [requests[place] for place in sorted(places)]

    def distance(drawn: Sequence[Request]) -> float:
        return abs(reuse(drawn) - whole_reuse) + abs(_mean_length(drawn) / whole_length - 1)

    return min((draw() for _ in range(DRAWS)), key=distance)


def _mean_length(requests: Sequence[Request]) -> float:
    return sum(request.input_length for request in requests) / len(requests)


def _conversations(requests: Sequence[Request]) -> list[list[int]]:
    """The places of the requests that agree in the first id after those that all have (a system prompt)."""
    columns = zip(*(request.hash_ids for request in requests), strict=False)
    common = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns))
    places = defaultdict(list)
    for place, request in enumerate(requests):
        places[request.hash_ids[: common + 1]].append(place)
    return list(places.values())


def prompt(request: Request, id_tokens: int, vocab_size: int, salt: str) -> list[int]:
    """Equal ids give equal tokens under one salt, and unrelated ones under another."""
    pieces = (
        random.Random(f"{salt} {one}").choices(range(vocab_size), k=id_tokens) for one in request.hash_ids
    )
    return list(itertools.islice(itertools.chain.from_iterable(pieces), request.tokens(id_tokens)))


def fewest_tokens(prompts: Iterable[Sequence[int]], block_tokens: int) -> int:
    """What one engine with an unbounded cache computes. It reuses whole blocks, never a last token."""
    blocks: dict[tuple[int, int], int] = {}  # A block's number, by its parent's and the hash of its tokens.
    computed = 0
    for tokens in prompts:
        computed += len(tokens)
        parent = -1
        for stop in range(block_tokens, len(tokens) + 1, block_tokens):
            key = parent, hash(tuple(tokens[stop - block_tokens : stop]))
            if key in blocks and stop < len(tokens):
                computed -= block_tokens
            parent = blocks.setdefault(key, len(blocks))
    return computed
