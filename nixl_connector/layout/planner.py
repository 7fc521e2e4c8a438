"""Which bytes of one engine's cache belong where in another's.

`pair` finds, for every byte of the target, the one source rank that sends it. What one rank sends another
for one pair of cache groups is a `Lane`. A load is cut into `Part`s, each a byte range of one lane. Both
engines compute the same lanes, so each can work out a part's addresses from its own block ids alone.
"""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from math import gcd, lcm

from msgspec import Struct

from nixl_connector.layout.bundles import SOURCE, TARGET, Bundle, Match, bundle
from nixl_connector.layout.extents import Ints
from nixl_connector.layout.geometry import MAX_TOKENS, Incompatible, Kind, RankGeometry
from nixl_connector.layout.routes import Route, match_fields

MAX_NARROWED = 64  # How many sets of layers a lane remembers. A peer chooses them.


class Part(Struct, frozen=True):
    """Bytes [start_byte, start_byte + nbytes) of a lane's stream for tokens [first_token, end_token)."""

    first_token: int
    end_token: int
    nbytes: int
    start_byte: int = 0


class Lane:
    """What one source rank sends one target rank, from one block table into another.

    Parts and block ids may come from a peer: methods raise ValueError for any that are not valid.
    """

    def __init__(
        self, route: Route, source: RankGeometry, target: RankGeometry, matches: list[Match]
    ) -> None:
        self.source_rank, self.target_rank, self.source_group, self.target_group, self._overlap = route
        self._groups = source.groups[self.source_group], target.groups[self.target_group]
        self._num_blocks = source.num_blocks, target.num_blocks
        self._shards = self._overlap.source, self._overlap.target
        self._is_state = self._groups[TARGET].kind is Kind.STATE
        self._matches = matches
        self._made_of = route, source, target
        self._narrowed: dict[frozenset[str], Lane] = {}

    def __repr__(self) -> str:
        return (
            f"Lane(rank {self.source_rank} group {self.source_group} "
            f"to rank {self.target_rank} group {self.target_group})"
        )

    @cached_property
    def layers(self) -> frozenset[str]:
        return frozenset(match.fields[SOURCE].layer for match in self._matches)

    def narrowed(self, layers: frozenset[str] | None) -> "Lane":
        """A lane of only these layers, or with None of all. It can be cut wherever this one can."""
        if layers is None or layers >= self.layers:
            return self
        if not (layers := layers & self.layers):
            raise ValueError(f"{self} carries none of those layers")
        if (lane := self._narrowed.pop(layers, None)) is None:
            lane = Lane(*self._made_of, [m for m in self._matches if m.fields[SOURCE].layer in layers])
        self._narrowed[layers] = lane
        if len(self._narrowed) > MAX_NARROWED:
            del self._narrowed[next(iter(self._narrowed))]
        return lane

    @property
    def token_bytes(self) -> float:
        """What a token adds, on average. A recurrent state does not grow."""
        tokens = self._step_tokens * self._overlap.period_tokens
        return 0 if self._is_state else self._count_bytes(tokens) / tokens

    def span(self, start: int, end: int) -> tuple[int, int]:
        """The tokens to send for a load of [start, end). `start` must be the first token of a target block.

        Only the target's cache group decides. A window's first block is filled from its first token, because
        the block enters the target's prefix cache, where a shorter prompt may later read any token of it.
        The caller must see that the source still has the blocks for these tokens.
        """
        target = self._groups[TARGET]
        first, end = target.needed(start, end)
        if self._is_state:
            return first, end
        if start % target.block_tokens:
            raise ValueError(f"token {start} does not start a block of {target.block_tokens}")
        block_start = first - first % target.block_tokens
        if start == end or block_start == end:
            return start, start
        return block_start, self.floor(end + self._step_tokens - 1)

    def floor(self, tokens: int) -> int:
        """The last boundary at or before `tokens` at which a span may be cut."""
        return tokens - tokens % self._step_tokens

    def whole(self, first: int, end: int) -> Part:
        """A span, or a stretch of it between boundaries, as one part.

        It has no bytes if decode context parallelism gives this lane none of those tokens.
        """
        return Part(first, end, self.count_bytes(first, end))

    def count_bytes(self, first: int, end: int) -> int:
        step, most = self._step_tokens, first + 1 if self._is_state else MAX_TOKENS
        if not 0 <= first < end <= most or first % step or end % step:
            raise ValueError(f"{self} cannot carry tokens {first} to {end}")
        return (end - first) // step * self._step_bytes or self._count_bytes(end) - self._count_bytes(first)

    def next_part(self, span: Part, last: Part | None, limit_bytes: int) -> Part:
        """The part of at most `limit_bytes` that follows `last`. The span must have bytes left."""
        if limit_bytes < 1:
            raise ValueError(f"a part cannot be limited to {limit_bytes} bytes")
        first, step = span.first_token, self._step_tokens
        if last is not None:
            first, done = last.end_token, last.start_byte + last.nbytes
            if left := self._bytes_before(first) - self._bytes_before(last.first_token) - done:
                return Part(last.first_token, first, min(limit_bytes, left), done)
        while first < span.end_token:
            done = self._bytes_before(first)
            cuts = range(first + step, span.end_token + 1, step)
            if self._step_bytes:
                fitting = min(limit_bytes // self._step_bytes, len(cuts))
            else:
                fitting = bisect_right(cuts, done + limit_bytes, key=self._bytes_before)
            cut = cuts[max(fitting - 1, 0)]
            if total := self._bytes_before(cut) - done:
                return Part(first, cut, min(limit_bytes, total))
            first = cut
        raise ValueError(f"nothing is left of {span}")

    def positions(self, side: int, part: Part) -> range:
        """The entries of that side's block table that a part reads or writes."""
        total = self.count_bytes(part.first_token, part.end_token)
        if not 0 <= part.start_byte < part.start_byte + part.nbytes <= total:
            raise ValueError(f"{part} is not within the {total} bytes that {self} has for those tokens")
        if self._is_state:
            return range(1)
        block_tokens = self._groups[side].block_tokens
        return range(part.first_token // block_tokens, -(-part.end_token // block_tokens))

    def check_blocks(self, side: int, part: Part, block_ids: Sequence[int]) -> None:
        positions = self.positions(side, part)
        if not len(positions) == len(block_ids) == len(set(block_ids)):
            raise ValueError(f"{part} needs {len(positions)} distinct block ids")
        if min(block_ids) < 0 or max(block_ids) >= self._num_blocks[side]:
            raise ValueError(f"a block id of {part} is not among the cache's {self._num_blocks[side]}")

    def tokens_before(self, boundary: int) -> int:
        """How many of the tokens before a boundary this lane carries."""
        return self._overlap.count(boundary)

    def grain_starts(self, side: int, part: Part, block_ids: Ints) -> list[Ints]:
        """For each bundle, where each grain of the part's tokens starts, given the ids at `positions`."""
        first, end, shard = part.first_token, part.end_token, self._shards[side]
        block_tokens = 1 if self._is_state else self._groups[side].block_tokens
        skipped = (first - first % block_tokens) // shard.ways
        tokens, found = self.tokens_before(end) - self.tokens_before(first), []
        for b in self.bundles:
            placement = b.sides[side]
            if placement.is_block_a_grain and tokens == len(block_ids) * b.grain_tokens:
                found.append(block_ids * placement.block_stride)
            else:
                positions = self._overlap.positions(shard, first, end, b.grain_tokens)
                found.append(placement.starts(positions - skipped, block_ids))
        return found

    @cached_property
    def bundles(self) -> list[Bundle]:
        return bundle(self._matches, self._groups, self._overlap)

    @cached_property
    def has_shorter_source_runs(self) -> bool:
        """Even with contiguous blocks on both sides, as when the target takes only some of a page's heads."""
        return any(b.sides[SOURCE].run_bytes(2, 2) < b.sides[TARGET].run_bytes(2, 2) for b in self.bundles)

    @cached_property
    def _step_tokens(self) -> int:
        """The distance between boundaries. It divides both block sizes, and no boundary splits a grain."""
        source, target = self._shards
        pages = (
            gcd(b.page_tokens[SOURCE] * source.ways, b.page_tokens[TARGET] * target.ways)
            for b in self.bundles
        )
        return lcm(*pages, source.period_tokens if source == target else 1)

    @cached_property
    def _step_bytes(self) -> int:
        """The bytes between two boundaries, or 0 if that varies."""
        is_even = not self._step_tokens % self._overlap.period_tokens
        return self._count_bytes(self._step_tokens) if is_even else 0

    def _bytes_before(self, boundary: int) -> int:
        return boundary // self._step_tokens * self._step_bytes or self._count_bytes(boundary)

    def _count_bytes(self, boundary: int) -> int:
        tokens = self._overlap.count(boundary)
        return sum(tokens // b.grain_tokens * b.grain_bytes for b in self.bundles)


def pair(source: Sequence[RankGeometry], target: Sequence[RankGeometry]) -> tuple[Lane, ...]:
    """The lanes that give every byte of the target exactly one source. Raises Incompatible if none can.

    Fields that only the source has, such as a drafter's, stay behind.
    """
    try:
        return _plain_or_fine_lanes(source, target)
    except Incompatible:
        if not any(rank.revised_fields for rank in (*source, *target)):
            raise
    # Revisions are tried last, so that an older peer, which ignores them, never plans different lanes.
    return _plain_or_fine_lanes([rank.revised() for rank in source], [rank.revised() for rank in target])


def _plain_or_fine_lanes(source: Sequence[RankGeometry], target: Sequence[RankGeometry]) -> tuple[Lane, ...]:
    try:
        return _lanes(source, target)
    except Incompatible:
        # If the fine fields fail too, report the first error, which is closer to the operator's settings.
        with suppress(Incompatible):
            return _lanes([rank.refined() for rank in source], [rank.refined() for rank in target])
        raise


def _lanes(source: Sequence[RankGeometry], target: Sequence[RankGeometry]) -> tuple[Lane, ...]:
    return tuple(
        Lane(route, source[route.source_rank], target[route.target_rank], matches)
        for route, matches in sorted(match_fields(source, target).items())
    )
