"""Copies between a cache and a flat buffer: the same torch code on CPU and CUDA.

Work is queued on the current stream and nothing waits for it. Regions and buffers are flat uint8 tensors
on one device.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import gcd

import numpy as np
import torch

from nixl_connector.layout.extents import Extents, Tile

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def gather(regions: Sequence[torch.Tensor], extents: Extents, out: torch.Tensor) -> None:
    """Copy the stream out of the cache, to the start of `out`."""
    for boxes, index, packed in _views(regions, extents, out):
        torch.index_select(boxes, 0, index, out=packed)


def scatter(regions: Sequence[torch.Tensor], extents: Extents, data: torch.Tensor) -> None:
    """Copy the stream from the start of `data` into the cache."""
    for boxes, index, packed in _views(regions, extents, data):
        boxes.index_copy_(0, index, packed)


def zero(regions: Sequence[torch.Tensor], extents: Extents) -> None:
    for tile in extents.tiles:
        for region, offsets in _by_region(regions, tile):
            boxes, index = _boxes(region, tile, offsets, 8)
            boxes.index_fill_(0, index, 0)


def checksum(data: torch.Tensor) -> torch.Tensor:
    return (data.long() * torch.arange(1, len(data) + 1, device=data.device)).sum()


def _views(regions, extents, flat):
    at = 0
    for tile in extents.tiles:
        for region, offsets in _by_region(regions, tile):
            piece = flat[at : at + len(offsets) * tile.box_bytes]
            boxes, index = _boxes(region, tile, offsets, piece.storage_offset())
            yield boxes, index, piece.view(boxes.dtype).view(-1, *boxes.shape[1:])
            at += len(piece)


def _by_region(regions, tile):
    cuts = (np.flatnonzero(np.diff(tile.region)) + 1).tolist()
    for first, end in pairwise((0, *cuts, len(tile.region))):
        yield regions[tile.region[first]], tile.offset[first:end]


def _boxes(region, tile, offsets, alignment):
    strides = [stride for stride, _ in tile.axes]
    word = gcd(
        8,
        alignment,
        region.storage_offset(),
        len(region),
        tile.run_bytes,
        *strides,
        int(np.bitwise_or.reduce(offsets)),
    )
    index = offsets // word
    shape = (int(index.max()) + 1, *(length for _, length in tile.axes), tile.run_bytes // word)
    boxes = region.view(_WORDS[word]).as_strided(shape, (1, *(s // word for s in strides), 1))
    return boxes, torch.from_numpy(index).to(region.device)
