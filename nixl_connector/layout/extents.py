"""Where a stream of bytes lies in memory: as strided tiles for copying, or as flat runs for NIXL."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from nixl_connector.layout.geometry import Field, RankGeometry

Ints = NDArray[np.int64]
Axes = tuple[tuple[int, int], ...]  # (stride in bytes, length) of each axis, outermost first.


@dataclass(frozen=True, slots=True, eq=False)
class Runs:
    """Contiguous byte ranges, in stream order."""

    region: Ints
    offset: Ints
    length: Ints

    @staticmethod
    def single(region: int, offset: int, length: int) -> "Runs":
        return Runs(*np.array([[region], [offset], [length]], np.int64))

    def __len__(self) -> int:
        return len(self.length)

    @property
    def nbytes(self) -> int:
        return int(self.length.sum())

    def packed(self) -> "Runs":
        """The same runs, end to end in a buffer."""
        return Runs(np.zeros(len(self), np.int64), self.length.cumsum() - self.length, self.length)

    def slice(self, start_byte: int, end_byte: int) -> "Runs":
        _check_slice(start_byte, end_byte, self.nbytes)
        ends = self.length.cumsum()
        starts = ends - self.length
        clipped = np.maximum(starts, start_byte)
        length = np.minimum(ends, end_byte) - clipped
        keep = length > 0
        return Runs(self.region[keep], (self.offset + clipped - starts)[keep], length[keep])


def align(a: Runs, b: Runs) -> tuple[Runs, Runs]:
    """Split the runs of one stream's source and target until they pair up with equal lengths."""
    if a.length is b.length:
        return a, b
    if a.nbytes != b.nbytes:
        raise ValueError(f"cannot align {a.nbytes} bytes with {b.nbytes}")
    if np.array_equal(a.length, b.length):
        return a, b
    # A stable sort merges two sorted halves in linear time.
    cuts = np.sort(np.concatenate(([0], a.length.cumsum(), b.length.cumsum())), kind="stable")
    length = np.diff(cuts)
    start, length = cuts[:-1][length > 0], length[length > 0]

    def cut(runs: Runs) -> Runs:
        starts = runs.length.cumsum() - runs.length
        index = starts.searchsorted(start, side="right") - 1
        return Runs(runs.region[index], runs.offset[index] + start - starts[index], length)

    return cut(a), cut(b)


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    """A *box*, which is a strided array of runs of one length, repeated at each (region, offset) in turn."""

    region: Ints
    offset: Ints
    axes: Axes
    run_bytes: int

    @property
    def box_bytes(self) -> int:
        return self.run_bytes * prod(length for _, length in self.axes)

    @property
    def nbytes(self) -> int:
        return len(self.offset) * self.box_bytes

    def unrolled(self) -> "Tile":
        """The same bytes, with the outermost axis spelled out as offsets."""
        stride, length = self.axes[0]
        offset = self.offset[:, None] + np.arange(length) * stride
        return Tile(self.region.repeat(length), offset.ravel(), self.axes[1:], self.run_bytes)

    def slice(self, start_byte: int, end_byte: int) -> Iterator["Tile"]:
        """Yield tiles for a byte range: the tail of a box, whole boxes, and the head of a box, as needed."""
        size = self.box_bytes
        while start_byte < end_byte:
            index, skip = divmod(start_byte, size)
            whole = 0 if skip else (end_byte - start_byte) // size
            taken = whole * size or min(size - skip, end_byte - start_byte)
            boxes = np.s_[index : index + (whole or 1)]
            tile = Tile(self.region[boxes], self.offset[boxes], self.axes, self.run_bytes)
            if whole:
                yield tile
            elif self.axes:
                yield from tile.unrolled().slice(skip, skip + taken)
            else:
                yield Tile(tile.region, tile.offset + skip, (), taken)
            start_byte += taken


@dataclass(frozen=True, slots=True, eq=False)
class Extents:
    """Where a stream lies on one side: its tiles, in stream order."""

    tiles: tuple[Tile, ...]

    @property
    def nbytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles)

    def slice(self, start_byte: int, end_byte: int) -> "Extents":
        _check_slice(start_byte, end_byte, self.nbytes)
        tiles: list[Tile] = []
        for tile in self.tiles:
            size = tile.nbytes
            tiles += tile.slice(max(start_byte, 0), min(end_byte, size))
            start_byte, end_byte = start_byte - size, end_byte - size
        return Extents(tuple(tiles))

    def runs(self) -> Runs:
        """List every run, merging adjacent ones. Each run costs memory, so use it only if they are long."""
        columns = []
        for tile in self.tiles:
            while tile.axes:
                tile = tile.unrolled()
            columns.append((tile.region, tile.offset, np.full(len(tile.offset), tile.run_bytes)))
        if not columns:
            return Runs(*np.empty((3, 0), np.int64))
        region, offset, length = map(np.concatenate, zip(*columns, strict=True))
        apart = np.ones(len(offset), bool)
        apart[1:] = (offset[1:] != offset[:-1] + length[:-1]) | (region[1:] != region[:-1])
        first = apart.nonzero()[0]
        return Runs(region[first], offset[first], np.add.reduceat(length, first))


def simplified(axes: Iterable[tuple[int, int]], run_bytes: int) -> tuple[Axes, int]:
    """Merge a box's contiguous axes, for the fewest axes and the longest run. The bytes keep their order."""
    merged = [(1, run_bytes)]
    for stride, length in reversed(list(axes)):
        inner_stride, inner_length = merged[-1]
        if stride == inner_stride * inner_length:
            merged[-1] = inner_stride, inner_length * length
        elif length > 1:
            merged.append((stride, length))
    return tuple(merged[:0:-1]), merged[0][1]


def page_extents(geometry: RankGeometry, group: int, block_id: int) -> Extents:
    """All bytes that this rank's layers of one group keep in one block."""
    if not 0 <= block_id < geometry.num_blocks:
        raise ValueError(f"block {block_id} is not among the cache's {geometry.num_blocks}")
    alike: dict[tuple[Axes, int], list[Field]] = defaultdict(list)
    for field in geometry.fields:
        if field.group == group:
            alike[field.block_axes, field.row_bytes].append(field)
    return Extents(
        tuple(
            Tile(
                np.array([field.region for field in fields]),
                np.array([field.offset + block_id * field.block_stride for field in fields]),
                *simplified(sorted(axes, reverse=True), row_bytes),
            )
            for (axes, row_bytes), fields in alike.items()
        )
    )


def _check_slice(start_byte: int, end_byte: int, nbytes: int) -> None:
    if not 0 <= start_byte <= end_byte <= nbytes:
        raise ValueError(f"bytes {start_byte} to {end_byte} are not within a stream of {nbytes}")
