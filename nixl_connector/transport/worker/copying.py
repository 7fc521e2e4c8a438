"""Copies between a cache and a flat buffer: the same torch code on CPU and CUDA.

Regions and buffers are flat uint8 tensors on one device. Work is queued on the current stream and nothing
waits for it. On CPU it runs on the calling thread alone, without the GIL.
"""

import ctypes
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import gcd
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from nixl_connector.layout.bundles import Placement
from nixl_connector.layout.extents import Axes, Extents, Ints, Tile
from nixl_connector.layout.located import Cut, Located

# Indexing kernels move an element at a time, so bytes travel as the widest type that their alignment allows.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

# Unlike torch.set_num_threads, this affects only the calling thread. Builds without OpenMP lack it.
_set_openmp_threads = getattr(ctypes.PyDLL(None), "omp_set_num_threads", lambda count: None)


class OneThread:
    """Keeps torch's CPU kernels on this thread. A second OpenMP team would spin on the model's cores."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        if self._threads > 1:
            _set_openmp_threads(1)

    def __exit__(self, *_: object) -> None:
        if self._threads > 1:
            _set_openmp_threads(self._threads)


class _Stretch(NamedTuple):
    """What one kernel reaches of a bundle: its fields in one region."""

    boxes: torch.Tensor
    table: torch.Tensor  # The index of each box of a grain that starts at 0.
    grain_bytes: int
    dtype: torch.dtype
    packed_shape: tuple[int, ...]


class Copier:
    """Copies parts. A lane's views and a span's offsets are kept on the device, so a part takes two kernels
    for each region: one adds up its index, and one copies."""

    def __init__(self, regions: Sequence[torch.Tensor]) -> None:
        self._regions = regions
        self._stretches: WeakKeyDictionary[Placement, dict[int, list[_Stretch]]] = WeakKeyDictionary()
        self._plans: WeakKeyDictionary[Located, list[tuple[torch.Tensor, list[_Stretch]]]] = (
            WeakKeyDictionary()
        )

    def gather(self, cut: Cut, out: torch.Tensor) -> None:
        if not cut.has_whole_grains:
            gather(self._regions, cut.extents(), out)
            return
        with OneThread():
            for boxes, index, packed in self._pieces(cut, out):
                torch.index_select(boxes, 0, index, out=packed)

    def scatter(self, cut: Cut, data: torch.Tensor) -> None:
        if not cut.has_whole_grains or torch.are_deterministic_algorithms_enabled():
            scatter(self._regions, cut.extents(), data)
            return
        with OneThread():
            for boxes, index, packed in self._pieces(cut, data):
                boxes.index_copy_(0, index, packed)

    def _pieces(
        self, cut: Cut, buffer: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """As `_pieces`, for a buffer of the part's size that is aligned to the widest word."""
        if (plan := self._plans.get(cut.located)) is None:
            plan = self._plans[cut.located] = list(self._plan(cut.located))
        start = 0
        for (_, grains), (starts, stretches) in zip(cut.grains(), plan, strict=True):
            count, chosen = grains.stop - grains.start, starts[grains]
            for boxes, table, grain_bytes, dtype, shape in stretches if count else ():
                end = start + count * grain_bytes
                packed = buffer if end - start == cut.nbytes else buffer[start:end]
                yield boxes, torch.add(table, chosen).view(-1), packed.view(dtype).view(shape)
                start = end

    def _plan(self, located: Located) -> Iterator[tuple[torch.Tensor, list[_Stretch]]]:
        alignment = max(_WORDS)  # Of where a bundle can start in the buffer.
        for bundle, starts in zip(located.lane.bundles, located.starts, strict=True):
            placement, widest = bundle.sides[located.side], gcd(alignment, int(np.bitwise_or.reduce(starts)))
            known = self._stretches.setdefault(placement, {})
            if widest not in known:
                known[widest] = self._views(placement, widest)
            word = known[widest][0].dtype.itemsize
            yield upload(starts[:, None] // word, self._regions[0].device), known[widest]
            alignment = gcd(alignment, bundle.grain_bytes)

    def _views(self, placement: Placement, alignment: int) -> list[_Stretch]:
        # A bundle's regions change only along the first axis of its table.
        cuts, visited = _by_region(self._regions, placement.region[:, 0, 0])
        tile = Tile(placement.region.ravel(), placement.offset.ravel(), *placement.box)
        word = _word(tile, visited, alignment)
        table = upload(placement.offset // word, visited[0].device)
        row_bytes = placement.offset.shape[2] * tile.box_bytes
        views = [_view(region, *placement.box, word, word) for region in visited]
        return [
            _Stretch(boxes, table[first:end], (end - first) * row_bytes, boxes.dtype, (-1, *boxes.shape[1:]))
            for boxes, (first, end) in zip(views, pairwise(cuts), strict=True)
        ]


def warm_up(device: torch.device) -> None:
    """Load the kernel that only a `Copier` uses."""
    table = upload(np.zeros((2, 1, 2), np.int64), device)
    torch.add(table, table[:, 0, :1])


def gather(regions: Sequence[torch.Tensor], extents: Extents, out: torch.Tensor, *, times: int = 1) -> None:
    """Copy a stream out of the cache, to the start of `out`. Doing it several `times` is for measuring."""
    with OneThread():
        for boxes, index, packed in list(_pieces(regions, extents, out)) * times:
            torch.index_select(boxes, 0, index, out=packed)


def scatter(regions: Sequence[torch.Tensor], extents: Extents, data: torch.Tensor) -> None:
    """Copy a stream from the start of `data` into the cache."""
    with OneThread():
        # Deterministic index_copy_ on CUDA makes a dense copy of its target: huge, if the boxes overlap.
        in_rows = torch.are_deterministic_algorithms_enabled()
        for boxes, index, packed in _pieces(regions, extents, data, in_rows=in_rows):
            boxes.index_copy_(0, index, packed)


def zero(regions: Sequence[torch.Tensor], extents: Extents) -> None:
    with OneThread():
        for tile in extents.tiles:
            for boxes, index in _boxes(regions, tile, max(_WORDS)):
                boxes.index_fill_(0, index, 0)


def _pieces(
    regions: Sequence[torch.Tensor], extents: Extents, buffer: torch.Tensor, *, in_rows: bool = False
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yield (boxes, index, packed) for each kernel call. `packed` is the buffer's view for `boxes[index]`."""
    if len(buffer) < extents.nbytes:
        raise ValueError(f"a buffer of {len(buffer)} bytes cannot hold a stream of {extents.nbytes}")
    start = 0
    # Deterministic CUDA multiplies each word by one, which would alter a complex128 whose bits read as NaN.
    widest = 8 if in_rows else max(_WORDS)
    for tile in map(_as_rows, extents.tiles) if in_rows else extents.tiles:
        for boxes, index in _boxes(regions, tile, gcd(widest, _alignment(buffer, start)), in_rows=in_rows):
            end = start + len(index) * tile.box_bytes
            yield boxes, index, buffer[start:end].view(boxes.dtype).view(-1, *boxes.shape[1:])
            start = end


def _as_rows(tile: Tile) -> Tile:
    """Rewrite a tile as equal rows that start at multiples of their length, so that none overlap."""
    while tile.axes:
        tile = tile.unrolled()
    row_bytes = gcd(tile.run_bytes, int(np.gcd.reduce(tile.offset)))
    return Tile(tile.region, tile.offset, ((row_bytes, tile.run_bytes // row_bytes),), row_bytes).unrolled()


def _boxes(
    regions: Sequence[torch.Tensor], tile: Tile, alignment: int, *, in_rows: bool = False
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield (boxes, index) for each stretch of a tile within one region. `boxes[index]` is that stretch.

    `boxes` is a view with a box starting at every word of the region, so one kernel reaches any set of them.
    With `in_rows`, which needs a tile from `_as_rows`, the boxes lie end to end instead of overlapping.
    """
    cuts, visited = _by_region(regions, tile.region)
    word = _word(tile, visited, alignment)
    step_bytes = tile.run_bytes if in_rows else word
    index = upload(tile.offset // step_bytes, visited[0].device)
    for region, (first, end) in zip(visited, pairwise(cuts), strict=True):
        yield _view(region, tile.axes, tile.run_bytes, word, step_bytes), index[first:end]


def _by_region(regions: Sequence[torch.Tensor], numbers: Ints) -> tuple[list[int], list[torch.Tensor]]:
    """Where the stretches of equal region numbers begin and end, and their regions."""
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return cuts, [regions[region] for region in numbers[cuts[:-1]].tolist()]


def _word(tile: Tile, regions: Sequence[torch.Tensor], alignment: int) -> int:
    return gcd(
        alignment,
        tile.run_bytes,
        int(np.bitwise_or.reduce(tile.offset)),
        *(stride for stride, _ in tile.axes),
        *(_alignment(region, len(region)) for region in regions),
    )


def _view(region: torch.Tensor, axes: Axes, run_bytes: int, word: int, step_bytes: int) -> torch.Tensor:
    """The region as boxes, one starting every `step_bytes`."""
    reach_bytes = run_bytes + sum(stride * (length - 1) for stride, length in axes)
    shape = (
        (len(region) - reach_bytes) // step_bytes + 1,
        *(length for _, length in axes),
        run_bytes // word,
    )
    strides = (step_bytes // word, *(stride // word for stride, _ in axes), 1)
    return region.view(_WORDS[word]).as_strided(shape, strides)


def upload(values: Ints, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _alignment(tensor: torch.Tensor, offset: int) -> int:
    """The widest word that can start both at a tensor's beginning and `offset` bytes into it."""
    return gcd(max(_WORDS), tensor.data_ptr(), int(tensor.storage_offset()), offset)
