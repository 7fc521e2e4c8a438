"""Which bytes of one engine's cache belong where in another's.

`pair` finds, for every byte of the target, the one source rank that sends it. What one rank sends another
for one pair of cache groups is a `Lane`. A load is cut into `Part`s, each a byte range of one lane. Both
engines compute the same lanes, so each can work out a part's addresses from its own block ids alone.
"""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm
from operator import sub

import numpy as np

from nixl_connector.layout.bundles import SOURCE, TARGET, Bundle, Match, bundle
from nixl_connector.layout.extents import Extents
from nixl_connector.layout.geometry import MAX_TOKENS, Incompatible, Kind, RankGeometry
from nixl_connector.layout.routes import Route, match_fields


@dataclass(frozen=True, slots=True)
class Part:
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

    def __repr__(self) -> str:
        return (
            f"Lane(rank {self.source_rank} group {self.source_group} "
            f"to rank {self.target_rank} group {self.target_group})"
        )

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

    def split(self, first: int, end: int, limit_bytes: int) -> list[Part]:
        """Cut a span, or a stretch of it between boundaries, into parts of at most `limit_bytes`.

        The list is empty if decode context parallelism gives this lane none of those tokens.
        """
        if first == end:
            return []
        self._check_tokens(first, end)
        if limit_bytes < 1:
            raise ValueError(f"a part cannot be limited to {limit_bytes} bytes")
        parts: list[Part] = []
        while first < end:
            done = self._bytes_before(first)
            cuts = range(first + self._step_tokens, end + 1, self._step_tokens)
            cut = cuts[max(bisect_right(cuts, done + limit_bytes, key=self._bytes_before) - 1, 0)]
            total = self._bytes_before(cut) - done
            parts += (
                Part(first, cut, min(limit_bytes, total - at), at) for at in range(0, total, limit_bytes)
            )
            first = cut
        return parts

    def source_positions(self, part: Part) -> range:
        """The entries of the source's block table that a part reads."""
        return self._positions(SOURCE, part)

    def target_positions(self, part: Part) -> range:
        """The entries of the target's block table that a part writes."""
        return self._positions(TARGET, part)

    def source(self, part: Part, block_ids: Sequence[int]) -> Extents:
        """Where a part is read, given the ids at `source_positions`."""
        return self._extents(SOURCE, part, block_ids)

    def target(self, part: Part, block_ids: Sequence[int]) -> Extents:
        """Where a part is written, given the ids at `target_positions`."""
        return self._extents(TARGET, part, block_ids)

    def source_run_bytes(self, part: Part, block_ids: Sequence[int]) -> int:
        """A cheap estimate of the mean length of `source(part, block_ids).runs()`."""
        return self._run_bytes(SOURCE, part, block_ids)

    def target_run_bytes(self, part: Part, block_ids: Sequence[int]) -> int:
        """A cheap estimate of the mean length of `target(part, block_ids).runs()`."""
        return self._run_bytes(TARGET, part, block_ids)

    @cached_property
    def _bundles(self) -> list[Bundle]:
        return bundle(self._matches, self._groups, self._overlap)

    @cached_property
    def _step_tokens(self) -> int:
        """The distance between boundaries. It divides both block sizes, and no boundary splits a grain."""
        source, target = self._shards
        pages = (
            gcd(b.page_tokens[SOURCE] * source.ways, b.page_tokens[TARGET] * target.ways)
            for b in self._bundles
        )
        return lcm(*pages, source.period_tokens if source == target else 1)

    def _bytes_before(self, boundary: int) -> int:
        tokens = self._overlap.count(boundary)
        return sum(tokens // b.grain_tokens * b.grain_bytes for b in self._bundles)

    def _check_tokens(self, first: int, end: int) -> None:
        step = self._step_tokens
        if (
            not 0 <= first < end <= (first + 1 if self._is_state else MAX_TOKENS)
            or first % step
            or end % step
        ):
            raise ValueError(f"{self} cannot carry tokens {first} to {end}")

    def _positions(self, side: int, part: Part) -> range:
        self._check_tokens(part.first_token, part.end_token)
        total = self._bytes_before(part.end_token) - self._bytes_before(part.first_token)
        if not 0 <= part.start_byte < part.start_byte + part.nbytes <= total:
            raise ValueError(f"{part} is not within the {total} bytes that {self} has for those tokens")
        if self._is_state:
            return range(1)
        block_tokens = self._groups[side].block_tokens
        return range(part.first_token // block_tokens, -(-part.end_token // block_tokens))

    def _check_blocks(self, side: int, part: Part, block_ids: Sequence[int]) -> None:
        positions = self._positions(side, part)
        if not len(positions) == len(block_ids) == len(set(block_ids)):
            raise ValueError(f"{part} needs {len(positions)} distinct block ids")
        if min(block_ids) < 0 or max(block_ids) >= self._num_blocks[side]:
            raise ValueError(f"a block id of {part} is not among the cache's {self._num_blocks[side]}")

    def _extents(self, side: int, part: Part, block_ids: Sequence[int]) -> Extents:
        self._check_blocks(side, part, block_ids)
        first, end, shard = part.first_token, part.end_token, self._shards[side]
        block_tokens = 1 if self._is_state else self._groups[side].block_tokens
        skipped = (first - first % block_tokens) // shard.ways
        ids = np.asarray(block_ids, np.int64)
        whole = Extents(
            tuple(
                b.sides[side].tile(self._overlap.positions(shard, first, end, b.grain_tokens) - skipped, ids)
                for b in self._bundles
            )
        )
        return (
            whole
            if part.nbytes == whole.nbytes
            else whole.slice(part.start_byte, part.start_byte + part.nbytes)
        )

    def _run_bytes(self, side: int, part: Part, block_ids: Sequence[int]) -> int:
        self._check_blocks(side, part, block_ids)
        chains = len(block_ids) - list(map(sub, block_ids[1:], block_ids)).count(1)
        tokens = self._overlap.count(part.end_token) - self._overlap.count(part.first_token)
        nbytes = runs = 0.0
        for b in self._bundles:
            grains = tokens // b.grain_tokens
            nbytes += grains * b.grain_bytes
            runs += grains * b.grain_bytes / b.sides[side].run_bytes(grains, len(block_ids) / chains)
        return min(round(nbytes / runs), part.nbytes)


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
