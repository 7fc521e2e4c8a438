"""Copies between a cache and a flat buffer: the same torch code on CPU and CUDA.

Regions and buffers are flat uint8 tensors on one device. Work is queued on the current stream and nothing
waits for it. On CPU it runs on the calling thread alone, without the GIL.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import gcd

import numpy as np
import torch

from nixl_connector.layout.extents import Extents, Ints, Tile

# Indexing kernels move an element at a time, so bytes travel as the widest type that their alignment allows.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_CHECKSUM_CHUNK_BYTES = 1 << 19
_ODD_MULTIPLIER = 0x1E3779B97F4A7C15

# Unlike torch.set_num_threads, this affects only the calling thread. Builds without OpenMP lack it.
_set_openmp_threads = getattr(ctypes.PyDLL(None), "omp_set_num_threads", lambda count: None)


@contextmanager
def _on_this_thread() -> Iterator[None]:
    """Run torch's CPU kernels on the calling thread. A second OpenMP team would spin on the model's cores."""
    threads = torch.get_num_threads()
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(threads)


@_on_this_thread()
def gather(regions: Sequence[torch.Tensor], extents: Extents, out: torch.Tensor) -> None:
    """Copy a stream out of the cache, to the start of `out`."""
    for boxes, index, packed in _pieces(regions, extents, out):
        torch.index_select(boxes, 0, index, out=packed)


@_on_this_thread()
def scatter(regions: Sequence[torch.Tensor], extents: Extents, data: torch.Tensor) -> None:
    """Copy a stream from the start of `data` into the cache."""
    # Deterministic index_copy_ on CUDA makes a dense copy of its target, which is huge if the boxes overlap.
    in_rows = torch.are_deterministic_algorithms_enabled()
    for boxes, index, packed in _pieces(regions, extents, data, in_rows=in_rows):
        boxes.index_copy_(0, index, packed)


@_on_this_thread()
def zero(regions: Sequence[torch.Tensor], extents: Extents) -> None:
    for tile in extents.tiles:
        for boxes, index in _boxes(regions, tile, max(_WORDS)):
            boxes.index_fill_(0, index, 0)


@_on_this_thread()
def checksum(data: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Checksum bytes, as an int64 on their device. It catches damaged or misplaced bytes, but not forgery.

    Each 32-bit word is multiplied by a 64-bit weight for its position. Sums that wrap are exact in any order,
    so all devices agree.
    """
    total = torch.full((), len(data), dtype=torch.int64, device=data.device)
    for chunk in data.split(_CHECKSUM_CHUNK_BYTES) if len(data) else ():  # type: ignore[no-untyped-call]
        if _alignment(chunk, len(chunk)) < 4:
            chunk = torch.cat((chunk, chunk.new_zeros(-len(chunk) % 4)))
        words = chunk.view(torch.int32).long()
        total.mul_(_ODD_MULTIPLIER).add_(words.mul_(weights[: len(words)]).sum())
    return total


def checksum_weights(device: torch.device) -> torch.Tensor:
    """The odd weights for `checksum`. They are mixed here, as peers' random generators might differ."""
    weights = np.arange(1, _CHECKSUM_CHUNK_BYTES // 4 + 1, dtype=np.int64)
    for _ in range(3):
        weights *= _ODD_MULTIPLIER
        weights ^= weights >> 32 & 0xFFFFFFFF
    return _upload(weights | 1, device)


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
    cuts = [0, *(np.flatnonzero(tile.region[1:] != tile.region[:-1]) + 1).tolist(), len(tile.region)]
    visited = [regions[region] for region in tile.region[cuts[:-1]].tolist()]
    word = gcd(
        alignment,
        tile.run_bytes,
        int(np.bitwise_or.reduce(tile.offset)),
        *(stride for stride, _ in tile.axes),
        *(_alignment(region, len(region)) for region in visited),
    )
    reach_bytes = tile.run_bytes + sum(stride * (length - 1) for stride, length in tile.axes)
    shape = (*(length for _, length in tile.axes), tile.run_bytes // word)
    step_bytes = tile.run_bytes if in_rows else word
    strides = (step_bytes // word, *(stride // word for stride, _ in tile.axes), 1)
    index = _upload(tile.offset // step_bytes, visited[0].device)
    for region, (first, end) in zip(visited, pairwise(cuts), strict=True):
        starts = (len(region) - reach_bytes) // step_bytes + 1
        yield region.view(_WORDS[word]).as_strided((starts, *shape), strides), index[first:end]


def _upload(values: Ints, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _alignment(tensor: torch.Tensor, offset: int) -> int:
    """The widest word that can start both at a tensor's beginning and `offset` bytes into it."""
    return gcd(max(_WORDS), tensor.data_ptr(), int(tensor.storage_offset()), offset)
