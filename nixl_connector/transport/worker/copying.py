"""Copies between a cache and a flat buffer: the same torch code on CPU and CUDA.

Regions and buffers are flat uint8 tensors on one device. Work is queued on the current stream and nothing
waits for it. On CPU it runs on the calling thread alone, without the GIL.
"""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import gcd

import numpy as np
import torch

from nixl_connector.layout.extents import Axes, Extents, Ints, Tile

# Indexing kernels move an element at a time, so bytes travel as the widest type that their alignment allows.
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
Piece = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # One kernel's: see `_pieces`.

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


def gather(regions: Sequence[torch.Tensor], extents: Extents, out: torch.Tensor, *, times: int = 1) -> None:
    """Copy a stream out of the cache, to the start of `out`. Doing it several `times` is for measuring."""
    with OneThread():
        for boxes, index, packed in list(_pieces(regions, extents, out)) * times:
            torch.index_select(boxes, 0, index, out=packed)


def scatter(regions: Sequence[torch.Tensor], extents: Extents, data: torch.Tensor) -> None:
    """Copy a stream from the start of `data` into the cache."""
    # Deterministic index_copy_ on CUDA makes a dense copy of its target: huge, if the boxes overlap.
    put(_pieces(regions, extents, data, in_rows=torch.are_deterministic_algorithms_enabled()))


def put(pieces: Iterable[Piece]) -> None:
    with OneThread():
        for boxes, index, packed in pieces:
            boxes.index_copy_(0, index, packed)


def zero(regions: Sequence[torch.Tensor], extents: Extents) -> None:
    with OneThread():
        for tile in extents.tiles:
            for boxes, index in _boxes(regions, tile, max(WORDS)):
                boxes.index_fill_(0, index, 0)


def _pieces(
    regions: Sequence[torch.Tensor], extents: Extents, buffer: torch.Tensor, *, in_rows: bool = False
) -> Iterator[Piece]:
    """Yield (boxes, index, packed) for each kernel call. `packed` is the buffer's view for `boxes[index]`."""
    if len(buffer) < extents.nbytes:
        raise ValueError(f"a buffer of {len(buffer)} bytes cannot hold a stream of {extents.nbytes}")
    start = 0
    # Deterministic CUDA multiplies each word by one, which would alter a complex128 whose bits read as NaN.
    widest = 8 if in_rows else max(WORDS)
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
    cuts, visited = by_region(regions, tile.region)
    word = widest_word(tile, visited, alignment)
    step_bytes = tile.run_bytes if in_rows else word
    index = upload(tile.offset // step_bytes, visited[0].device)
    for region, (first, end) in zip(visited, pairwise(cuts), strict=True):
        yield as_boxes(region, tile.axes, tile.run_bytes, word, step_bytes), index[first:end]


def by_region(regions: Sequence[torch.Tensor], numbers: Ints) -> tuple[list[int], list[torch.Tensor]]:
    """Where the stretches of equal region numbers begin and end, and their regions."""
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return cuts, [regions[region] for region in numbers[cuts[:-1]].tolist()]


def widest_word(tile: Tile, regions: Sequence[torch.Tensor], alignment: int) -> int:
    return gcd(
        alignment,
        tile.run_bytes,
        int(np.bitwise_or.reduce(tile.offset)),
        *(stride for stride, _ in tile.axes),
        *(_alignment(region, len(region)) for region in regions),
    )


def as_boxes(region: torch.Tensor, axes: Axes, run_bytes: int, word: int, step_bytes: int) -> torch.Tensor:
    """The region as boxes, one starting every `step_bytes`."""
    reach_bytes = run_bytes + sum(stride * (length - 1) for stride, length in axes)
    shape = (
        (len(region) - reach_bytes) // step_bytes + 1,
        *(length for _, length in axes),
        run_bytes // word,
    )
    strides = (step_bytes // word, *(stride // word for stride, _ in axes), 1)
    return region.view(WORDS[word]).as_strided(shape, strides)


def upload(values: Ints, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _alignment(tensor: torch.Tensor, offset: int) -> int:
    """The widest word that can start both at a tensor's beginning and `offset` bytes into it."""
    return gcd(max(WORDS), tensor.data_ptr(), int(tensor.storage_offset()), offset)
