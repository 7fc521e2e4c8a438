"""A span of a lane in one side's cache. Its addresses are worked out once, and each part takes its own."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import or_, sub

import numpy as np
from msgspec import Struct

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
            part.nbytes == lane.count_bytes(part.first_token, part.end_token),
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


class Cut(Struct, frozen=True, eq=False):
    """One part of a located span."""

    located: Located
    part: Part
    has_whole_grains: bool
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

    def runs(self) -> Runs:
        return _alike_runs(self)[0] if _grain_run_bytes(self) else self.extents().runs()

    def run_bytes(self) -> int:
        """A cheap estimate of the mean length of `runs()`."""
        located, nbytes, runs = self.located, 0, 0.0
        for b in located.lane.bundles:
            grains = (self._end - self._first) // b.grain_tokens
            nbytes += grains * b.grain_bytes
            runs += grains * b.grain_bytes / b.sides[located.side].run_bytes(grains, located.chain_blocks)
        return min(round(nbytes / runs), self.nbytes)


def paired_runs(source: Cut, target: Cut) -> Sequence[Runs]:
    """One part's runs on its two sides, cut to equal lengths."""
    if 0 < _grain_run_bytes(source) == _grain_run_bytes(target):
        return _alike_runs(source, target)
    return align(source.runs(), target.runs())


def _grain_run_bytes(cut: Cut) -> int:
    """In the usual layouts, the length of the one run that a grain has in each layer. In others, 0."""
    bundle, *others = cut.located.lane.bundles
    return bundle.sides[cut.located.side].grain_run_bytes if cut.has_whole_grains and not others else 0


def _alike_runs(*sides: Cut) -> list[Runs]:
    """Every layer has the same runs, so they are found once, from the blocks alone."""
    placements, grains = zip(*(next(cut.grains()) for cut in sides), strict=True)
    starts = [cut.located.starts[0][chosen] for cut, chosen in zip(sides, grains, strict=True)]
    run_bytes = placements[0].grain_run_bytes
    is_cut = np.ones(len(starts[0]) + 1, bool)
    is_cut[1:-1] = reduce(or_, (at[1:] - at[:-1] != run_bytes for at in starts))
    (cuts,) = is_cut.nonzero()
    firsts = cuts[:-1]
    length = ((cuts[1:] - firsts) * run_bytes)[None].repeat(len(placements[0].offset), axis=0).ravel()
    return [
        Runs(side.region.repeat(len(firsts)), (side.offset + at[firsts]).ravel(), length)
        for side, at in zip(placements, starts, strict=True)
    ]
