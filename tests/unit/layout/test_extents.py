import random

import numpy as np
import pytest

from nixl_connector.layout.extents import Extents, Runs, Tile, align, page_extents
from nixl_connector.testing.shapes import build
from tests.unit.layout.reference import (
    UNUSED,
    addresses,
    label_bytes,
    random_deployments,
    random_extents,
    random_model,
)


def listed(runs):
    return list(zip(*(column.tolist() for column in addresses(runs)), strict=True))


@pytest.mark.parametrize("seed", range(50))
def test_runs_and_slices_keep_the_stream(seed):
    rng = random.Random(seed)
    extents, places = random_extents(rng, 1 << 15)
    assert extents.nbytes == len(places)
    assert listed(extents.runs()) == places
    start, end = sorted(rng.choices(range(len(places) + 1), k=2))
    assert listed(extents.slice(start, end).runs()) == places[start:end]
    assert listed(extents.runs().slice(start, end)) == places[start:end]


@pytest.mark.parametrize("seed", range(20))
def test_aligned_runs_pair_up_and_keep_their_streams(seed):
    rng = random.Random(seed)
    a, b = (random_extents(rng, 1 << 15)[0].runs() for _ in range(2))
    a, b = (runs.slice(0, min(a.nbytes, b.nbytes)) for runs in (a, b))
    cut_a, cut_b = align(a, b)
    assert cut_a.length.tolist() == cut_b.length.tolist()
    assert len(cut_a) == len({*a.length.cumsum(), *b.length.cumsum()})
    assert (listed(cut_a), listed(cut_b)) == (listed(a), listed(b))


def test_siblings_merge_only_within_a_region():
    runs = Extents((Tile(np.array([0, 0, 1]), np.array([0, 8, 16]), ((4, 2),), 4),)).runs()
    assert (runs.region.tolist(), runs.offset.tolist(), runs.length.tolist()) == ([0, 1], [0, 16], [16, 8])


def test_streams_of_other_lengths_are_rejected():
    with pytest.raises(ValueError, match="8 bytes with 9"):
        align(Runs.single(0, 0, 8), Runs.single(0, 0, 9))
    with pytest.raises(ValueError, match="stream of 8"):
        Runs.single(0, 0, 8).slice(1, 9)


@pytest.mark.parametrize("seed", range(30))
def test_page_extents_cover_one_block_of_one_group(seed):
    rng = random.Random(seed)
    layers = random_model(rng)
    geometry = rng.choice(build(layers, random_deployments(rng, layers)[0]))
    group, block = rng.choice(geometry.fields).group, rng.randrange(geometry.num_blocks)
    tables = [[block] if index == group else [] for index in range(len(geometry.groups))]
    labelled = label_bytes(geometry, tables, [range(1 << 20)] * len(tables), {})
    expected = [
        (region, at) for region, labels in enumerate(labelled) for at in np.flatnonzero(labels != UNUSED)
    ]
    assert sorted(listed(page_extents(geometry, group, block).runs())) == expected
    with pytest.raises(ValueError, match="not among"):
        page_extents(geometry, group, geometry.num_blocks)
