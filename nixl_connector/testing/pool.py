"""A block allocator with counted references, as vLLM has, for the model-less engine and the simulator."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from nixl_connector.handoff.commands import NULL_BLOCK


class Pool:
    """Hands out `blocks` in their order. With `reuse_at_once`, a freed block is the next to go out."""

    def __init__(
        self, blocks: Sequence[int], on_free: Callable[[list[int]], object], *, reuse_at_once: bool = False
    ) -> None:
        self.free = deque(blocks)
        self.users = dict.fromkeys(blocks, 0)  # Requests and pins together.
        self.pins = dict.fromkeys(blocks, 0)
        self._on_free = on_free
        self._put_back = self.free.extendleft if reuse_at_once else self.free.extend

    @property
    def used_blocks(self) -> int:
        return len(self.users) - len(self.free)

    def allocate(self) -> int:
        block = self.free.popleft()
        self.users[block] = 1
        return block

    def release(self, blocks: Iterable[int]) -> None:
        freed = []
        for block in blocks:
            if block != NULL_BLOCK:
                assert self.users[block], "a block was released twice"
                self.users[block] -= 1
                if not self.users[block]:
                    freed.append(block)
        if freed:
            self._on_free(freed)
            self._put_back(freed)

    def pin(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            assert self.users[block], "a free block was pinned"
            self.users[block] += 1
            self.pins[block] += 1

    def unpin(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            assert self.pins[block], "a block was unpinned twice"
            self.pins[block] -= 1
        self.release(blocks)
