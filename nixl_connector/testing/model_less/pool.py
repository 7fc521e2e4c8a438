"""A block allocator with counted references, as vLLM has."""

import random
from collections import Counter, deque
from collections.abc import Callable, Sequence

from nixl_connector.handoff.commands import NULL_BLOCK, Tables
from nixl_connector.layout.geometry import Kind, RankGeometry


class Pool:
    def __init__(
        self, geometry: RankGeometry, *, scattered: bool, on_free: Callable[[list[int]], object]
    ) -> None:
        blocks = list(range(NULL_BLOCK + 1, geometry.num_blocks))
        if scattered:
            random.Random(len(blocks)).shuffle(blocks)
        self._groups, self._free, self._on_free = geometry.groups, deque(blocks), on_free
        self._references: Counter[int] = Counter()

    @property
    def used_blocks(self) -> int:
        return len(self._references)

    def blocks_for(self, tokens: int) -> int:
        return sum(self._lengths(tokens))

    def allocate(self, tokens: int) -> Tables | None:
        """Tables with one reference to each block. None if there is no room."""
        if self.blocks_for(tokens) > len(self._free):
            return None
        tables = [[self._free.popleft() for _ in range(length)] for length in self._lengths(tokens)]
        self._references.update(blocks_of(tables))
        return tables

    def pin(self, blocks: Sequence[int]) -> None:
        assert all(block in self._references for block in blocks), "a free block was pinned"
        self._references.update(blocks)

    def unpin(self, blocks: Sequence[int]) -> None:
        freed = []
        for block in blocks:
            assert block in self._references, "a block was released twice"
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                freed.append(block)
        if freed:
            self._on_free(freed)
            self._free += freed

    def _lengths(self, tokens: int) -> list[int]:
        return [1 if g.kind is Kind.STATE else -(-tokens // g.block_tokens) for g in self._groups]


def blocks_of(tables: Tables) -> list[int]:
    return [block for table in tables for block in table]
