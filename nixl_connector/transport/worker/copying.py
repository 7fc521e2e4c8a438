"""Copies between a cache and a flat buffer: the same torch code on CPU and CUDA.

Regions and buffers are flat uint8 tensors on one device. Work is queued on the current stream and nothing
waits for it. On CPU it runs on the calling thread alone, without the GIL.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from nixl_connector.layout.bundles import Placement
from nixl_connector.layout.extents import Axes, Extents, Ints, Tile
from nixl_connector.layout.located import Cut, Located
from nixl_connector.layout.planner import Lane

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
    grain_boxes: int
    box_shape: tuple[int, ...]
    packed_strides: tuple[int, ...]  # Of boxes that lie end to end.


class _Bundle(NamedTuple):
    word: int
    stretches: list[_Stretch]


class Copier:
    """Copies parts, to or from `memory` at `start_byte`, which is aligned to the widest word.
    The memory is a whole allocation and no view of one, and is kept for as long as the copier is.

    A call into torch costs more than all else that a part does in Python. So a lane's views and a span's
    offsets are kept on the device, and a part takes two kernels for each region: one adds up its index, and
    one copies.
    """

    def __init__(self, regions: Sequence[torch.Tensor]) -> None:
        self._regions, self._device = regions, regions[0].device
        self._bundles: tuple[WeakKeyDictionary[Lane, list[_Bundle]], ...] = (
            WeakKeyDictionary(),
            WeakKeyDictionary(),
        )
        self._starts: WeakKeyDictionary[Located, list[torch.Tensor]] = WeakKeyDictionary()
        self._words: dict[tuple[torch.Tensor, int], torch.Tensor] = {}  # Each memory, as words of each size.

    def gather(self, cut: Cut, memory: torch.Tensor, start_byte: int) -> None:
        if not cut.has_whole_grains:
            gather(self._regions, cut.extents(), memory[start_byte:])
            return
        with OneThread():
            for boxes, index, packed in self._pieces(cut, memory, start_byte):
                torch.index_select(boxes, 0, index, out=packed)

    def plan_scatter(self, cut: Cut, memory: torch.Tensor, start_byte: int) -> Callable[[], None]:
        if not cut.has_whole_grains or torch.are_deterministic_algorithms_enabled():
            return partial(scatter, self._regions, cut.extents(), memory[start_byte:])
        with OneThread():
            return partial(_put, list(self._pieces(cut, memory, start_byte)))

    def _pieces(
        self, cut: Cut, memory: torch.Tensor, start_byte: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        located = cut.located
        if (bundles := self._bundles[located.side].get(located.lane)) is None:
            bundles = self._bundles[located.side][located.lane] = list(self._plan(located.lane, located.side))
        if (span_starts := self._starts.get(located)) is None:
            span_starts = self._starts[located] = [
                upload(starts[:, None] // bundle.word, self._device)
                for bundle, starts in zip(bundles, located.starts, strict=True)
            ]
        for (_, grains), (word, stretches), starts in zip(cut.grains(), bundles, span_starts, strict=True):
            if (words := self._words.get((memory, word))) is None:
                words = self._words[memory, word] = memory.view(_WORDS[word])
            count = grains.stop - grains.start
            chosen = starts if cut.nbytes == located.span.nbytes else starts[grains]
            for boxes, table, grain_boxes, box_shape, strides in stretches if count else ():
                packed = words.as_strided((count * grain_boxes, *box_shape), strides, start_byte // word)
                yield boxes, torch.add(table, chosen).view(-1), packed
                start_byte += count * grain_boxes * strides[0] * word

    def _plan(self, lane: Lane, side: int) -> Iterator[_Bundle]:
        alignment = max(_WORDS)  # Of where a bundle can start in the memory.
        for bundle in lane.bundles:
            yield self._views(bundle.sides[side], gcd(alignment, bundle.sides[side].start_alignment))
            alignment = gcd(alignment, bundle.grain_bytes)

    def _views(self, placement: Placement, alignment: int) -> _Bundle:
        # A bundle's regions change only along the first axis of its table.
        cuts, visited = _by_region(self._regions, placement.region[:, 0, 0])
        word = _word(
            Tile(placement.region.ravel(), placement.offset.ravel(), *placement.box), visited, alignment
        )
        table, stretches = upload(placement.offset // word, self._device), []
        for region, (first, end) in zip(visited, pairwise(cuts), strict=True):
            boxes = _view(region, *placement.box, word, word)
            shape = tuple(boxes.shape[1:])
            strides = tuple(prod(shape[axis:]) for axis in range(len(shape) + 1))
            stretches.append(
                _Stretch(boxes, table[first:end], (end - first) * table.shape[2], shape, strides)
            )
        return _Bundle(word, stretches)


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
    # Deterministic index_copy_ on CUDA makes a dense copy of its target: huge, if the boxes overlap.
    _put(_pieces(regions, extents, data, in_rows=torch.are_deterministic_algorithms_enabled()))


def _put(pieces: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> None:
    with OneThread():
        for boxes, index, packed in pieces:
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
