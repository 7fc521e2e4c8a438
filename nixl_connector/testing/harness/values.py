"""The harness's tagged KV: values that follow from the token prefix, layer, head and position.

They are placed through vLLM's own view of the cache, so the check holds for any connector.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from nixl_connector.testing.harness.options import VOCAB_SIZE
from nixl_connector.testing.tags import mix

# Work in pieces that stay in the processor's cache, which halves the memory traffic.
PIECE_BYTES = 1 << 20


def prefix_tags(tokens: Sequence[int], weights: int) -> torch.Tensor:
    """Return one word for each position, which depends on every token up to it and on the weights."""
    positions = np.arange(len(tokens), dtype=np.uint64)
    terms = mix((positions << np.uint64(32)) + np.asarray(tokens, dtype=np.uint64))
    return torch.from_numpy(mix(np.cumsum(terms) + np.uint64(weights)).view(np.int64))


def next_token(tags: torch.Tensor) -> int:
    return int(tags[-1]) % VOCAB_SIZE


class LayerValues:
    """Writes and checks one rank's `[block, head, slot, content]` view of one layer."""

    def __init__(self, cache: torch.Tensor, num_blocks: int, layer: int, first_head: int) -> None:
        self._words = cache.view(torch.int64)
        kernel_blocks, heads, self._slots, width = self._words.shape
        self._split = kernel_blocks // num_blocks
        self._pages_per_piece = max(1, PIECE_BYTES // (heads * self._slots * width * 8))
        places = np.arange(first_head * width, (first_head + heads) * width, dtype=np.uint64)
        pattern = mix(places + np.uint64(layer << 32)).view(np.int64)
        self._pattern = torch.from_numpy(pattern).view(1, heads, 1, width).to(cache.device)

    def write(self, blocks: torch.Tensor, tags: torch.Tensor, start: int, stop: int) -> None:
        for view, pages, page_tags in self._pieces(blocks, tags, start, stop):
            # Indexed assignment goes element by element, so the widest element is the fastest.
            view.view(torch.complex128)[pages] = (page_tags ^ self._pattern).view(torch.complex128)

    def count_wrong_words(self, blocks: torch.Tensor, tags: torch.Tensor, start: int, stop: int) -> int:
        wrong = 0
        for view, pages, page_tags in self._pieces(blocks, tags, start, stop):
            found = view.index_select(0, pages).bitwise_xor_(self._pattern).bitwise_xor_(page_tags)
            wrong += int(torch.count_nonzero(found))
        return wrong

    def _pieces(
        self, blocks: torch.Tensor, tags: torch.Tensor, start: int, stop: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Cuts positions [start, stop) into runs of whole pages and single partial ones."""
        pages = (blocks[:, None] * self._split + torch.arange(self._split, device=blocks.device)).flatten()
        while start < stop:
            page, slot = divmod(start, self._slots)
            slots = min(self._slots - slot, stop - start)
            count = min((stop - start) // slots, self._pages_per_piece) if slots == self._slots else 1
            page_tags = tags[start : start + count * slots].view(count, 1, slots, 1)
            yield self._words[:, :, slot : slot + slots], pages[page : page + count], page_tags
            start += count * slots
