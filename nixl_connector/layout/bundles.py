"""The order of a lane's bytes, and their addresses on each side.

Fields of one shape form a *bundle*, handled as one array with the axes (field, grain, head, cell, row).
A *grain* is the longest stretch of tokens with one stride on both sides: usually a kernel block. A lane's
bytes follow these axes in the target's memory order. Peers rely on that order, so it must not change.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from math import gcd, inf
from typing import NamedTuple

import numpy as np

from nixl_connector.layout.extents import Ints, Tile, simplified
from nixl_connector.layout.geometry import Field, Group, Kind
from nixl_connector.layout.sharding import Overlap

SOURCE, TARGET = 0, 1


class Match(NamedTuple):
    """Heads [first_head, first_head + heads) of one field, on the source and on the target."""

    fields: tuple[Field, Field]
    first_head: int
    heads: int

    def offset(self, side: int) -> int:
        field = self.fields[side]
        return field.offset + (self.first_head - field.first_head) * field.head_stride


class _Axis(Enum):
    FIELD = auto()
    GRAIN = auto()
    HEAD = auto()
    CELL = auto()
    ROW = auto()


def page_tokens(field: Field, group: Group) -> int:
    """How many tokens one rank keeps in a kernel block. A recurrent state counts as one token."""
    return 1 if group.kind is Kind.STATE else group.block_tokens // group.shards // field.pages


def cell_tokens(field: Field, group: Group) -> int:
    return page_tokens(field, group) // field.cells


class Bundle:
    """Matches of the same shape and strides, which one array operation can address together."""

    def __init__(self, matches: list[Match], groups: tuple[Group, Group], overlap: Overlap) -> None:
        self.matches = sorted(matches, key=lambda match: (match.fields[TARGET].region, match.offset(TARGET)))
        (source, target), _, heads = matches[0]
        self.page_tokens = page_tokens(source, groups[SOURCE]), page_tokens(target, groups[TARGET])
        self.grain_tokens = gcd(*self.page_tokens, overlap.unbroken_tokens)
        self.grain_cells = self.grain_tokens // cell_tokens(target, groups[TARGET])
        self.grain_bytes = len(matches) * heads * self.grain_cells * target.rows * target.row_bytes
        self.sides = (
            Placement(self, SOURCE, overlap.fills(overlap.source)),
            Placement(self, TARGET, overlap.fills(overlap.target)),
        )

    def strided_axes(self, side: int) -> dict[_Axis, tuple[int, int]]:
        field = self.matches[0].fields[side]
        return {
            _Axis.HEAD: (field.head_stride, self.matches[0].heads),
            _Axis.CELL: (field.cell_stride, self.grain_cells),
            _Axis.ROW: (field.row_stride, field.rows),
        }

    def order(self) -> list[_Axis]:
        """The axes by falling stride on the target. A head, cell or row axis of length 1 is left out."""
        first, last = self.matches[0], self.matches[-1]
        strides: dict[_Axis, float] = {_Axis.FIELD: inf, _Axis.GRAIN: first.fields[TARGET].block_stride}
        # Fields in several regions stay outermost, so that a copy visits each region once.
        if first is not last and len({(m.fields[0].region, m.fields[1].region) for m in self.matches}) == 1:
            strides[_Axis.FIELD] = self.matches[1].offset(TARGET) - first.offset(TARGET)
        strides |= {axis: stride for axis, (stride, n) in self.strided_axes(TARGET).items() if n > 1}
        return sorted(strides, key=strides.__getitem__, reverse=True)


class Placement:
    """Where one bundle lies in the source's or in the target's memory."""

    def __init__(self, bundle: Bundle, side: int, gapless: bool) -> None:
        """`gapless` says that the lane carries all of this side's tokens."""
        self._field = bundle.matches[0].fields[side]
        self._page_tokens = bundle.page_tokens[side]
        self.is_block_a_grain = bundle.grain_tokens == self._page_tokens and self._field.pages == 1
        self.block_stride = self._field.block_stride
        self.start_alignment = gcd(  # It divides all that `starts` can return.
            self.block_stride,
            self._field.page_stride * (self._field.pages > 1),
            self._field.cell_stride * (bundle.grain_tokens < self._page_tokens),
        )
        order, strided = bundle.order(), bundle.strided_axes(side)
        listed = max(order.index(_Axis.FIELD), order.index(_Axis.GRAIN)) + 1
        self.box = simplified((strided[axis] for axis in order[listed:]), self._field.row_bytes)

        # The field and grain axes have no fixed stride, so they and all axes outside them become a table of
        # offsets. Its shape is (axes before the grains, 1, axes after), and the grains fill in the middle.
        region = offset = np.zeros((), np.int64)
        for axis in order[:listed]:
            if axis is _Axis.FIELD:
                regions = np.array([match.fields[side].region for match in bundle.matches])
                offsets = np.array([match.offset(side) for match in bundle.matches])
            else:
                stride, length = strided.get(axis, (0, 1))
                regions, offsets = np.zeros(length, np.int64), np.arange(length) * stride
            region, offset = np.add.outer(region, regions), np.add.outer(offset, offsets)
        shape = (-1, 1, int(np.prod(offset.shape[order.index(_Axis.GRAIN) :])))
        self.region, self.offset = region.reshape(shape), offset.reshape(shape)
        self._run_bytes, self._run_grains, self._chains = self._contiguity(bundle, gapless)

    def _contiguity(self, bundle: Bundle, gapless: bool) -> tuple[int, int, bool]:
        """(A grain's mean run in bytes, the grains that a run spans, whether it joins the next block's)."""
        axes, run_bytes = self.box
        if axes:
            return run_bytes, 1, False
        breaks = int((np.diff(self.offset[0, 0]) != run_bytes).sum())
        run_bytes = run_bytes * self.offset.shape[2] // (breaks + 1)
        if breaks or not gapless:
            return run_bytes, 1, False
        field, grains = self._field, 1
        for stride, length in (
            (field.cell_stride * bundle.grain_cells, self._page_tokens // bundle.grain_tokens),
            (field.page_stride, field.pages),
        ):
            if length > 1 and stride != run_bytes * grains:
                return run_bytes, grains, False
            grains *= length
        return run_bytes, grains, field.block_stride == run_bytes * grains

    @property
    def grain_run_bytes(self) -> int:
        """The length of the one run that a grain has for each row of the table, or 0 if it has several."""
        axes, run_bytes = self.box
        return 0 if axes or self.offset.shape[2] > 1 else run_bytes

    def run_bytes(self, grains: int, chain_blocks: float) -> float:
        """The mean run length over `grains` grains, if `chain_blocks` block ids in a row are consecutive."""
        return self._run_bytes * min(grains, self._run_grains * (chain_blocks if self._chains else 1))

    def starts(self, positions: Ints, block_ids: Ints) -> Ints:
        """Locate the grains that start at `positions`, which count this rank's tokens in `block_ids`."""
        field = self._field
        pages, tokens = np.divmod(positions, self._page_tokens)
        blocks, pages = np.divmod(pages, field.pages)
        cells = tokens // (self._page_tokens // field.cells)
        block_starts: Ints = block_ids[blocks] * field.block_stride
        within: Ints = pages * field.page_stride + cells * field.cell_stride
        return block_starts + within

    def tile(self, starts: Ints) -> Tile:
        return Tile(
            self.region.repeat(len(starts), axis=1).ravel(),
            (self.offset + starts[:, None]).ravel(),
            *self.box,
        )


def bundle(matches: Sequence[Match], groups: tuple[Group, Group], overlap: Overlap) -> list[Bundle]:
    alike: dict[object, list[Match]] = defaultdict(list)
    for match in matches:
        shapes = tuple((field.block_stride, field.block_axes, field.row_bytes) for field in match.fields)
        alike[shapes, match.heads].append(match)
    return [Bundle(members, groups, overlap) for members in alike.values()]
