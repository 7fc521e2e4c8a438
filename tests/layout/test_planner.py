import random
from itertools import pairwise

import numpy as np
import pytest

from nixl_connector.layout.extents import align
from nixl_connector.layout.geometry import Kind
from nixl_connector.layout.planner import pair
from nixl_connector.layout.shapes import build
from tests.layout.reference import UNUSED, addresses, label_bytes, random_deployments, random_model

MOST_TOKENS = 40


def random_tables(rng, geometry):
    def table(group):
        length = 1 if group.kind is Kind.STATE else -(-MOST_TOKENS // group.block_tokens)
        return rng.choice([rng.sample(range(geometry.num_blocks), length), list(range(1, length + 1))])

    return [table(group) for group in geometry.groups]


def streamed_parts(rng, lane, start, end):
    first, last = lane.span(start, end)
    cuts = sorted([first, lane.floor(rng.randint(first, last)), last])
    limit_bytes = rng.choice([97, 512, 1 << 20])
    parts = [part for a, b in pairwise(cuts) for part in lane.split(a, b, limit_bytes)]
    assert all(0 < part.nbytes <= limit_bytes for part in parts)
    return parts


def flat(regions, runs):
    """Indices of a stream's bytes in the concatenation of `regions`."""
    region, offset = addresses(runs)
    sizes = np.array(regions)
    assert (offset >= 0).all() and (offset < sizes[region]).all()
    return (sizes.cumsum() - sizes)[region] + offset


@pytest.mark.parametrize("seed", range(150))
def test_every_wanted_byte_is_written_once_and_no_other(seed):
    rng = random.Random(seed)
    layers = random_model(rng)
    source, target = (build(layers, deployment) for deployment in random_deployments(rng, layers))
    source_tables, target_tables = random_tables(rng, source[0]), random_tables(rng, target[0])
    groups = target[0].groups
    end = rng.randint(1, MOST_TOKENS)
    start = rng.randrange(0, end, max(group.block_tokens for group in groups))

    # The source has whole blocks, so any token may follow `end`, but only the right one.
    labels, everything = {}, range(1 << 20)
    held = [np.concatenate(label_bytes(g, source_tables, [everything] * 9, labels)) for g in source]
    written = [np.full(sum(g.region_bytes), UNUSED) for g in target]
    for lane in pair(source, target):
        for part in streamed_parts(rng, lane, start, end):
            read = lane.source(
                part, [source_tables[lane.source_group][p] for p in lane.source_positions(part)]
            )
            write = lane.target(
                part, [target_tables[lane.target_group][p] for p in lane.target_positions(part)]
            )
            assert read.nbytes == write.nbytes == part.nbytes
            reads, writes = align(read.runs(), write.runs())
            assert reads.length.tolist() == writes.length.tolist()
            data = held[lane.source_rank][flat(source[lane.source_rank].region_bytes, reads)]
            places = flat(target[lane.target_rank].region_bytes, writes)
            assert len(set(places.tolist())) == part.nbytes and UNUSED not in data
            assert (written[lane.target_rank][places] == UNUSED).all()
            written[lane.target_rank][places] = data

    # A window reaches back to the start of the block that holds its oldest token.
    firsts = [
        max(start, (end - g.window_tokens + 1) // g.block_tokens * g.block_tokens if g.window_tokens else 0)
        for g in groups
    ]
    wanted = [range(first, end) for first in firsts]
    allowed = [range(first, end + -end % g.block_tokens) for first, g in zip(firsts, groups, strict=True)]
    for geometry, got in zip(target, written, strict=True):
        must = np.concatenate(label_bytes(geometry, target_tables, wanted, labels))
        may = np.concatenate(label_bytes(geometry, target_tables, allowed, labels))
        assert ((got == must) | ((must == UNUSED) & (got == may))).all()
