"""A span of a lane in one side's cache. Its addresses are worked out once, and each part takes its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import sub

import numpy as np

from nixl_connector.layout.bundles import Placement
from nixl_connector.layout.extents import Extents, Ints, Runs, align
from nixl_connector.layout.planner import Lane, Part


class Located:
    """The span and the block ids may come from a peer: ValueError is raised for any that are not valid."""

    def __init__(self, lane: Lane, side: int, span: Part, block_ids: Sequence[int]) -> None:
        lane.check_blocks(side, span, block_ids)
        self.lane, self.side, self.span, self.block_ids = lane, side, span, block_ids
        self._first_position = lane.positions(side, span).start
        self._tokens_before = lane.tokens_before(span.first_token)

    def cut(self, part: Part) -> "Cut":
        if not self.span.first_token <= part.first_token < part.end_token <= self.span.end_token:
            raise ValueError(f"{part} is not within {self.span}")
        positions, lane = self.lane.positions(self.side, part), self.lane
        return Cut(
            self,
            part,
            slice(positions.start - self._first_position, positions.stop - self._first_position),
            lane.tokens_before(part.first_token) - self._tokens_before,
            lane.tokens_before(part.end_token) - self._tokens_before,
        )

    @cached_property
    def starts(self) -> list[Ints]:
        """For each of the lane's bundles, the offset of each grain."""
        return self.lane.grain_starts(self.side, self.span, np.array(self.block_ids, np.int64))

    @cached_property
    def chain_blocks(self) -> float:
        """How many block ids in a row are consecutive, on average."""
        ids = self.block_ids
        return len(ids) / (len(ids) - list(map(sub, ids[1:], ids)).count(1))


@dataclass(frozen=True, slots=True, eq=False)
class Cut:
    """One part of a located span."""

    located: Located
    part: Part
    _blocks: slice
    # Counted among the span's tokens that the lane carries.
    _first: int
    _end: int

    @property
    def nbytes(self) -> int:
        return self.part.nbytes

    @property
    def block_ids(self) -> Sequence[int]:
        return self.located.block_ids[self._blocks]

    @property
    def has_whole_grains(self) -> bool:
        return self.nbytes == self.located.lane.whole(self.part.first_token, self.part.end_token).nbytes

    def grains(self) -> Iterator[tuple[Placement, slice]]:
        """For each bundle, where it lies and which of the span's grains hold the part's tokens."""
        for b in self.located.lane.bundles:
            yield (
                b.sides[self.located.side],
                slice(self._first // b.grain_tokens, self._end // b.grain_tokens),
            )

    def extents(self) -> Extents:
        pairs = zip(self.grains(), self.located.starts, strict=True)
        whole = Extents(tuple(placement.tile(starts[grains]) for (placement, grains), starts in pairs))
        start = self.part.start_byte
        return whole if self.nbytes == whole.nbytes else whole.slice(start, start + self.nbytes)

    def run_bytes(self) -> int:
        """A cheap estimate of the mean length of `extents().runs()`."""
        located, nbytes, runs = self.located, 0, 0.0
        for b in located.lane.bundles:
            grains = (self._end - self._first) // b.grain_tokens
            nbytes += grains * b.grain_bytes
            runs += grains * b.grain_bytes / b.sides[located.side].run_bytes(grains, located.chain_blocks)
        return min(round(nbytes / runs), self.nbytes)


def paired_runs(source: Cut, target: Cut) -> tuple[Runs, Runs]:
    """One part's runs on its two sides, cut to equal lengths."""
    (ours, our_grains), *others = source.grains()
    theirs, their_grains = next(target.grains())
    run_bytes = ours.grain_run_bytes
    if others or not run_bytes or run_bytes != theirs.grain_run_bytes or not source.has_whole_grains:
        return align(source.extents().runs(), target.extents().runs())
    # In the usual layouts every layer has the same runs, so they are found once, from the blocks alone.
    starts = source.located.starts[0][our_grains], target.located.starts[0][their_grains]
    is_cut = np.ones(len(starts[0]) + 1, bool)
    is_cut[1:-1] = (starts[0][1:] - starts[0][:-1] != run_bytes) | (
        starts[1][1:] - starts[1][:-1] != run_bytes
    )
    (cuts,) = is_cut.nonzero()
    firsts = cuts[:-1]
    length = ((cuts[1:] - firsts) * run_bytes)[None].repeat(len(ours.offset), axis=0).ravel()
    source_runs, target_runs = (
        Runs(side.region.repeat(len(firsts)), (side.offset + at[firsts]).ravel(), length)
        for side, at in zip((ours, theirs), starts, strict=True)
    )
    return source_runs, target_runs
