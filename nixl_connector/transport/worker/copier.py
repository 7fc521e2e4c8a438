"""Copies parts between a cache and slots, with as few calls into torch as can be.

One such call costs more than all else that a part does in Python, and each launch hands the GIL to the model.
So views are kept, indices are made on the device for several parts at once, and most parts take just one
kernel for each region.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from nixl_connector.layout.bundles import Placement
from nixl_connector.layout.extents import Ints, Tile
from nixl_connector.layout.located import Cut, Located
from nixl_connector.layout.planner import Lane
from nixl_connector.transport.worker import copying
from nixl_connector.transport.worker.copying import WORDS, OneThread, Piece, upload

INDEXED_PARTS = 8  # How many a span has indices for at once.
MAX_VIEWS = 1024  # Of slots.


class _Stretch(NamedTuple):
    """What one kernel reaches of a bundle: its fields in one region."""

    boxes: torch.Tensor
    table: torch.Tensor  # The index of each box of a grain that starts at 0.
    grain_boxes: int
    box_shape: tuple[int, ...]
    box_bytes: int


class _Bundle(NamedTuple):
    word: int
    stretches: list[_Stretch]


class _Indices:
    """Those of one bundle of one span. Its parts come in order, and most are of one length."""

    def __init__(self, bundle: _Bundle, starts: Ints, device: torch.device) -> None:
        self.bundle, self._grains = bundle, len(starts)
        self._starts = upload(starts // bundle.word, device)
        self._ready: dict[tuple[int, int], Sequence[torch.Tensor]] = {}  # By first grain and count.

    def take(self, first: int, count: int) -> Sequence[torch.Tensor]:
        """For each stretch, the index of these grains' boxes."""
        if (first, count) not in self._ready:
            parts = min((self._grains - first) // count, INDEXED_PARTS)
            starts = self._starts.as_strided((parts, 1, count, 1), (count, 0, 1, 0), first)
            by_stretch = (torch.add(s.table, starts).view(parts, -1).unbind() for s in self.bundle.stretches)
            by_part = enumerate(zip(*by_stretch, strict=True))
            self._ready = {(first + number * count, count): indices for number, indices in by_part}
        return self._ready[first, count]


class Copier:
    """A part's place in `memory` starts at `start_byte`, which is aligned to the widest word."""

    def __init__(self, regions: Sequence[torch.Tensor]) -> None:
        self._regions, self._device = regions, regions[0].device
        self._bundles: WeakKeyDictionary[Lane, dict[int, list[_Bundle]]] = WeakKeyDictionary()  # By side.
        self._indices: WeakKeyDictionary[Located, list[_Indices]] = WeakKeyDictionary()
        self._packed = lru_cache(MAX_VIEWS)(_packed)

    def gather(self, cut: Cut, memory: torch.Tensor, start_byte: int) -> None:
        if not cut.has_whole_grains:
            copying.gather(self._regions, cut.extents(), memory[start_byte:])
            return
        with OneThread():
            for boxes, index, packed in self._pieces(cut, memory, start_byte):
                torch.index_select(boxes, 0, index, out=packed)

    def plan_scatter(self, cut: Cut, memory: torch.Tensor, start_byte: int) -> Callable[[], None]:
        if not cut.has_whole_grains or torch.are_deterministic_algorithms_enabled():
            return partial(copying.scatter, self._regions, cut.extents(), memory[start_byte:])
        with OneThread():
            return partial(copying.put, list(self._pieces(cut, memory, start_byte)))

    def _pieces(self, cut: Cut, memory: torch.Tensor, start_byte: int) -> Iterator[Piece]:
        if (by_bundle := self._indices.get(cut.located)) is None:
            by_bundle = self._indices[cut.located] = self._locate(cut.located)
        for (_, grains), indices in zip(cut.grains(), by_bundle, strict=True):
            if not (count := grains.stop - grains.start):
                continue
            word, stretches = indices.bundle
            for stretch, index in zip(stretches, indices.take(grains.start, count), strict=True):
                boxes = count * stretch.grain_boxes
                yield stretch.boxes, index, self._packed(memory, start_byte, word, boxes, stretch.box_shape)
                start_byte += boxes * stretch.box_bytes

    def _locate(self, located: Located) -> list[_Indices]:
        by_side = self._bundles.setdefault(located.lane, {})
        if located.side not in by_side:
            by_side[located.side] = list(self._plan(located.lane, located.side))
        pairs = zip(by_side[located.side], located.starts, strict=True)
        return [_Indices(bundle, starts, self._device) for bundle, starts in pairs]

    def _plan(self, lane: Lane, side: int) -> Iterator[_Bundle]:
        alignment = max(WORDS)  # Of where a bundle can start in the memory.
        for bundle in lane.bundles:
            yield self._views(bundle.sides[side], gcd(alignment, bundle.sides[side].start_alignment))
            alignment = gcd(alignment, bundle.grain_bytes)

    def _views(self, placement: Placement, alignment: int) -> _Bundle:
        # A bundle's regions change only along the first axis of its table.
        cuts, visited = copying.by_region(self._regions, placement.region[:, 0, 0])
        tile = Tile(placement.region.ravel(), placement.offset.ravel(), *placement.box)
        word = copying.widest_word(tile, visited, alignment)
        table, stretches = upload(placement.offset // word, self._device), []
        for region, (first, end) in zip(visited, pairwise(cuts), strict=True):
            boxes, grain_boxes = (
                copying.as_boxes(region, *placement.box, word, word),
                (end - first) * table.shape[2],
            )
            stretches.append(_Stretch(boxes, table[first:end], grain_boxes, boxes.shape[1:], tile.box_bytes))
        return _Bundle(word, stretches)


def _packed(
    memory: torch.Tensor, start_byte: int, word: int, boxes: int, box_shape: tuple[int, ...]
) -> torch.Tensor:
    """Boxes that lie end to end."""
    end_byte = start_byte + boxes * prod(box_shape) * word
    return memory[start_byte:end_byte].view(WORDS[word]).view(boxes, *box_shape)


def warm_up(device: torch.device) -> None:
    """Load the kernel that only a `Copier` uses."""
    table = upload(np.zeros((2, 1, 2), np.int64), device)
    torch.add(table, table.as_strided((2, 1, 2, 1), (2, 0, 1, 0)))
