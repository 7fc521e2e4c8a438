"""Imaginary models and their caches. A token's KV is one number for each *strand*.

A cache group has two heads in each of two layers, which makes four strands. A recurrent one has one layer.
"""

from functools import cache
from itertools import accumulate

from nixl_connector.handoff.commands import NULL_BLOCK
from nixl_connector.handoff.control.context import Context
from nixl_connector.layout.geometry import Kind
from nixl_connector.testing import shapes
from nixl_connector.testing.pool import Pool

HEADS = (0, 1)
STRANDS = range(4)
HEAD_BYTES = 512
SLOT_BYTES = 64 * 1024  # 32 tokens of a group, so that every load has several parts.
_FULL = shapes.Attention(heads=2, head_bytes=HEAD_BYTES)
_WINDOW = shapes.Attention(heads=2, head_bytes=HEAD_BYTES, window_tokens=24)
_STATE = shapes.Recurrent(heads=2, groups=2)
_REPLAYED = shapes.Attention(heads=2, head_bytes=HEAD_BYTES, window_tokens=40, replayed=True)
MODELS = {
    "full": (_FULL, _FULL),
    "window": (_FULL, _FULL, _WINDOW, _WINDOW),
    "replayed": (_FULL, _FULL, _REPLAYED, _REPLAYED),
    "state": (_STATE, _FULL, _FULL),
}


@cache
def geometries(model, tp, block_tokens, num_blocks):
    return shapes.build(
        MODELS[model], shapes.Deployment(tp=tp, block_tokens=block_tokens, num_blocks=num_blocks)
    )


@cache
def right_kv(token_ids, group, checkpoint, weights):
    """By position. Each value depends on every token up to its own."""
    before = hash((group, checkpoint, weights))
    return list(accumulate(token_ids, lambda kv, token: hash((kv, token)), initial=before))[1:]


class RememberingContext(Context):
    """Plans each pair of shapes once for all schedules."""

    def lanes(self, source, target, is_checked=True):
        assert is_checked
        key = (
            id(source.ranks[0].geometry),
            id(target.ranks[0].geometry),
            source.fingerprint == target.fingerprint,
        )
        if key not in _LANES:
            _LANES[key] = Context.lanes(self, source, target)
            for lane in _LANES[key]:
                split = len(source.ranks) > 1
                _HEADS_OF_ROUTE[_route(lane)] = (
                    (lane.source_rank,) if split else heads_of(len(target.ranks), lane.target_rank)
                )
        return _LANES[key]


_LANES, _HEADS_OF_ROUTE = {}, {}


def _route(lane):
    """The same for a lane and for those that are narrowed from it."""
    return id(lane._made_of[0])


@cache
def strands_of_lane(lane):
    return strands_of(lane.layers, _HEADS_OF_ROUTE[_route(lane)])


def strands_of(layers, heads):
    return sorted({2 * (int(layer.split(".")[1]) % 2) + head for layer in layers for head in heads})


def heads_of(tp, rank):
    return HEADS if tp == 1 else (rank,)


class Cache(Pool):
    """vLLM's block pool, and what the blocks hold."""

    def __init__(self, geometry, reuse_at_once=True):
        # Reusing a block at once is the worst case for a late write.
        super().__init__(
            range(NULL_BLOCK + 1, geometry.num_blocks), self._count_lives, reuse_at_once=reuse_at_once
        )
        self.groups, self.block_tokens = geometry.groups, geometry.groups[0].block_tokens
        self.lives = [0] * geometry.num_blocks  # How often each block has been freed.
        self.stamps = {}  # Of the blocks in the prefix cache, which keep them while they are free.
        self._cells = [[None] * (geometry.num_blocks * self.block_tokens) for _ in STRANDS]

    def allocate(self):
        block = super().allocate()
        self.stamps.pop(block, None)
        return block

    def touch(self, block):
        """Take a block for a hit in the prefix cache, whether it is free or in use."""
        if not self.users[block]:
            self.free.remove(block)
        self.users[block] += 1
        return block

    def _count_lives(self, freed):
        for block in freed:
            self.lives[block] += 1

    def read(self, head, group, blocks, first, end):
        """`blocks` begins with the one that holds token `first`."""
        cells, values = self._cells[head], []
        for start, stop in self._runs(group, blocks, first, end):
            values += cells[start:stop]
        return values

    def write(self, head, group, blocks, first, values):
        cells, at = self._cells[head], 0
        for start, stop in self._runs(group, blocks, first, first + len(values)):
            cells[start:stop] = values[at : at + stop - start]
            at += stop - start

    def wipe(self, head, block):
        size = self.block_tokens
        self._cells[head][block * size : (block + 1) * size] = [None] * size

    def _runs(self, group, blocks, first, end):
        size = self.block_tokens
        if self.groups[group].kind is Kind.STATE:
            yield blocks[0] * size, blocks[0] * size + 1
            return
        for block in blocks:
            if first >= end:
                return
            tokens = min(size - first % size, end - first)
            yield block * size + first % size, block * size + first % size + tokens
            first += tokens
