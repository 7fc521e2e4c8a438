"""The stand-in for KV: values that follow from the token prefix, layer, head and position."""

from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
import torch

from nixl_connector.testing.harness.options import VOCAB_SIZE

# Work in pieces that stay in the processor's cache, which halves the memory traffic.
PIECE_BYTES = 1 << 20

Words = npt.NDArray[np.uint64]


def prefix_marks(tokens: Sequence[int], weights: int) -> torch.Tensor:
    """One word a position, which depends on every token up to it and on the weights."""
    positions = np.arange(len(tokens), dtype=np.uint64)
    terms = _mix((positions << np.uint64(32)) + np.asarray(tokens, dtype=np.uint64))
    return torch.from_numpy(_mix(np.cumsum(terms) + np.uint64(weights)).view(np.int64))


def next_token(marks: torch.Tensor) -> int:
    return int(marks[-1]) % VOCAB_SIZE


class LayerValues:
    """Writes and checks one rank's `[block, head, slot, content]` view of one layer."""

    def __init__(self, cache: torch.Tensor, num_blocks: int, layer: int, first_head: int) -> None:
        self._words = cache.view(torch.int64)
        kernel_blocks, heads, self._slots, width = self._words.shape
        self._split = kernel_blocks // num_blocks
        self._pages_per_piece = max(1, PIECE_BYTES // (heads * self._slots * width * 8))
        places = np.arange(first_head * width, (first_head + heads) * width, dtype=np.uint64)
        pattern = _mix(places + np.uint64(layer << 32)).view(np.int64)
        self._pattern = torch.from_numpy(pattern).view(1, heads, 1, width).to(cache.device)

    def write(self, blocks: torch.Tensor, marks: torch.Tensor, start: int, stop: int) -> None:
        for view, pages, page_marks in self._pieces(blocks, marks, start, stop):
            # Indexed assignment goes element by element, so the widest element is the fastest.
            view.view(torch.complex128)[pages] = (page_marks ^ self._pattern).view(torch.complex128)

    def count_wrong_words(self, blocks: torch.Tensor, marks: torch.Tensor, start: int, stop: int) -> int:
        wrong = 0
        for view, pages, page_marks in self._pieces(blocks, marks, start, stop):
            found = view.index_select(0, pages).bitwise_xor_(self._pattern).bitwise_xor_(page_marks)
            wrong += int(torch.count_nonzero(found))
        return wrong

    def _pieces(
        self, blocks: torch.Tensor, marks: torch.Tensor, start: int, stop: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Cuts positions [start, stop) into runs of whole pages and single partial ones."""
        pages = (blocks[:, None] * self._split + torch.arange(self._split, device=blocks.device)).flatten()
        while start < stop:
            page, slot = divmod(start, self._slots)
            slots = min(self._slots - slot, stop - start)
            count = min((stop - start) // slots, self._pages_per_piece) if slots == self._slots else 1
            page_marks = marks[start : start + count * slots].view(count, 1, slots, 1)
            yield self._words[:, :, slot : slot + slots], pages[page : page + count], page_marks
            start += count * slots


def _mix(words: Words) -> Words:
    """The SplitMix64 finaliser, offset so that zero does not map to zero."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
