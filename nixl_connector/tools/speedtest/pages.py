"""Whole pages of memory, filled and checked on their device, which is quick enough for GiBs."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, Struct

from nixl_connector.layout.geometry import MAX_FIELDS, RankGeometry
from nixl_connector.testing.model_less.cache import Stretch
from nixl_connector.testing.tags import Words, mix

WORD_BYTES = 8
PIECE_BYTES = 8 * 2**20  # It bounds the temporaries. On a host, larger ones are paged in afresh each time.
Positive = Annotated[int, Meta(ge=1)]


class Pages(Struct, frozen=True):
    """The same blocks of each layer, in memory that is an array of layers by blocks by bytes."""

    layers: Annotated[int, Meta(ge=1, le=MAX_FIELDS)]
    num_blocks: Positive
    page_bytes: Annotated[int, Meta(ge=WORD_BYTES, multiple_of=WORD_BYTES)]
    blocks: Annotated[list[int], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if not 0 <= min(self.blocks) <= max(self.blocks) < self.num_blocks:
            raise ValueError(f"a block is not among the {self.num_blocks} of a layer")

    @property
    def nbytes(self) -> int:
        return self.layers * len(self.blocks) * self.page_bytes

    def packed(self) -> "Pages":
        """As many pages, in one run from the start of the memory."""
        return Pages(self.layers, len(self.blocks), self.page_bytes, list(range(len(self.blocks))))


def fill(memory: torch.Tensor, pages: Pages, seed: int) -> None:
    """Returns once the device has done it, so that none of it falls into a timing."""
    for layer, index, values in _pieces(memory, pages, seed):
        layer.index_copy_(0, index, values)
    synchronize(memory.device)


def wrong_pages(memory: torch.Tensor, pages: Pages, seed: int) -> int:
    """Count the pages in which any byte is not what `fill` gives that layer and position."""
    return sum(
        int((layer.index_select(0, index) != values).any(dim=1).sum())
        for layer, index, values in _pieces(memory, pages, seed)
    )


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class PageCache:
    """The cache of a model-less engine that is being timed.

    The engine calls `take` and `wipe` within a load, so they touch no memory, and its owner checks
    `latest` afterwards. Nothing needs wiping, since every run has values of its own.
    """

    def __init__(self, geometry: RankGeometry, memory: torch.Tensor) -> None:
        (nbytes,) = geometry.region_bytes
        self.regions = [memory[:nbytes]]
        self._geometry = geometry
        self.latest: Stretch | None = None  # Written or loaded.

    def pages(self, stretch: Stretch) -> Pages:
        geometry = self._geometry
        page_bytes = geometry.fields[0].block_stride
        return Pages(len(geometry.fields), geometry.num_blocks, page_bytes, list(stretch.tables[0]))

    def write(self, stretch: Stretch) -> None:
        fill(self.regions[0], self.pages(stretch), stretch.seed)
        self.latest = stretch

    def count_wrong(self, stretch: Stretch) -> int:
        pages = self.pages(stretch)
        return wrong_pages(self.regions[0], pages, stretch.seed) * pages.page_bytes

    def take(self, stretch: Stretch) -> tuple[int, int]:
        self.latest = stretch
        return 0, 0

    def wipe(self, blocks: Sequence[int]) -> int:
        return 0

    def wipe_all(self) -> int:
        return 0


def _pieces(
    memory: torch.Tensor, pages: Pages, seed: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """(layer, index, values) for each piece, where `layer[index]` should equal `values`.

    A word is the hash of its page's seed, layer and position, XOR that of its place in the page.
    """
    words = pages.page_bytes // WORD_BYTES
    nbytes = pages.layers * pages.num_blocks * pages.page_bytes
    layers = memory[:nbytes].view(torch.int64).view(pages.layers, pages.num_blocks, words)
    of_layers = mix(mix(np.array([seed], np.uint64)) + _count(pages.layers))
    of_pages = _upload(mix(of_layers[:, None] + _count(len(pages.blocks))), memory.device)
    of_places = _upload(mix(_count(words)), memory.device)
    index = _upload(np.array(pages.blocks, np.int64), memory.device)
    step = max(1, PIECE_BYTES // pages.page_bytes)
    for layer in range(pages.layers):
        for first in range(0, len(pages.blocks), step):
            piece = slice(first, first + step)
            yield layers[layer], index[piece], of_pages[layer, piece].view(-1, 1) ^ of_places


def _count(length: int) -> Words:
    return np.arange(length, dtype=np.uint64)


def _upload(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array.view(np.int64)).to(device)
