"""The obvious reading of a geometry, to check the planner by. It shares no code with the planner."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nixl_connector.layout.geometry import Field, Kind, RankGeometry

Ints = np.ndarray[Any, np.dtype[np.int64]]


class Places(NamedTuple):
    """For each run of a field's `row_bytes` bytes: what it holds, and where in the region it starts."""

    token: Ints  # The first of those that share the run. 0 for a recurrent state.
    head: Ints  # Among all of the model's.
    row: Ints
    offset: Ints


def places(geometry: RankGeometry, field: Field, table: Sequence[int], tokens: range) -> Places:
    """The runs in a block table that start with one of `tokens`. A recurrent state stands for any."""
    group = geometry.groups[field.group]
    shape = (len(table), field.pages, field.cells, field.heads, field.rows)
    position, page, cell, head, row = np.indices(shape).reshape(len(shape), -1)
    offset = (
        field.offset
        + np.array(table, np.int64)[position] * field.block_stride
        + page * field.page_stride
        + cell * field.cell_stride
        + head * field.head_stride
        + row * field.row_stride
    )
    if group.kind is Kind.STATE:
        return Places(np.zeros_like(offset), field.first_head + head, row, offset)
    in_block = np.arange(group.block_tokens)
    kept = in_block[in_block // group.interleave_tokens % group.shards == geometry.shard % group.shards]
    token = position * group.block_tokens + kept.reshape(field.pages, field.cells, -1)[page, cell, 0]
    chosen = (tokens.start <= token) & (token < tokens.stop)
    return Places(token[chosen], field.first_head + head[chosen], row[chosen], offset[chosen])
