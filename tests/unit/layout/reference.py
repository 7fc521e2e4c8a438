"""Caches of labelled bytes, by the reference reading of a geometry, and random engines to try."""

import random
from itertools import product

import numpy as np

from nixl_connector.layout.extents import Extents, Tile
from nixl_connector.testing.reference import places
from nixl_connector.testing.shapes import LAYOUTS, Attention, Deployment, Recurrent

UNUSED = -1


def label_bytes(geometry, tables, tokens, labels):
    """Per region, a number for each byte that says what it holds, or UNUSED.

    `tokens[g]` are the tokens present in group g. `labels` gives equal contents equal numbers across engines.
    """
    regions = [np.full(size, UNUSED) for size in geometry.region_bytes]
    for field in geometry.fields:
        found = places(geometry, field, tables[field.group], tokens[field.group])
        for token, head, row, start in zip(*(column.tolist() for column in found), strict=True):
            label = labels.setdefault((field.name, token, head, row), len(labels))
            run = regions[field.region][start : start + field.row_bytes]
            assert run.max() == UNUSED
            run[:] = range(label << 16, (label << 16) + field.row_bytes)
    return regions


def addresses(runs):
    """(region, offset) of every byte of a stream, in order."""
    offsets = [
        np.arange(offset, offset + length) for offset, length in zip(runs.offset, runs.length, strict=True)
    ]
    return np.repeat(runs.region, runs.length), np.concatenate([np.empty(0, int), *offsets])


def random_model(rng: random.Random):
    heads = rng.choice([1, 2, 4, 8])
    kinds = [
        Attention(heads=heads, head_bytes=rng.choice([3, 8])),
        Attention(heads=heads, head_bytes=4, window_tokens=rng.choice([1, 5, 16])),
        Attention(heads=heads, head_bytes=2, scale_bytes=4, format="fp8"),
        Attention(heads=1, head_bytes=6),
        Attention(heads=1, head_bytes=5, cell_tokens=2),
        Recurrent(heads=16, groups=rng.choice([1, 4]), head_channels=2, conv_rows=2, state_bytes=4),
    ]
    return rng.choices(rng.sample(kinds, rng.randint(1, 3)), k=rng.randint(1, 4))


def random_deployments(rng: random.Random, layers):
    """Two ways to run the model that can be converted into each other."""
    packed_tokens = rng.choice([None, None, None, 4])
    least_interleave = packed_tokens or max(getattr(layer, "cell_tokens", 1) for layer in layers)
    kv_heads = max((layer.heads for layer in layers if isinstance(layer, Attention)), default=1)

    def deployment():
        tp = rng.choice([1, 1, 2, 2, 4, 8, 16])
        block = rng.choice([4, 8, 12])
        return Deployment(
            tp=tp,
            pp_cuts=tuple(cut for cut in range(1, len(layers)) if rng.random() < 0.25),
            dcp=rng.choice([dcp for dcp in (1, 2, 4, 16) if dcp == 1 or dcp * kv_heads <= tp]),
            interleave_tokens=rng.choice([least_interleave, 4, block]),
            block_tokens=block,
            kernel_block_tokens=packed_tokens or rng.choice([None, None, 2, 4]),
            layout=rng.choice(LAYOUTS),
            packed=bool(packed_tokens),
            hybrid=rng.random() < 0.7,
            conv_layout=rng.choice(["SD", "DS"]),
            region_per_layer=rng.random() < 0.2,
            num_blocks=rng.choice([12, 13]),
        )

    source = deployment()
    return source, source if rng.random() < 0.15 else deployment()


def random_extents(rng: random.Random, region_bytes: int):
    """Tiles over two regions that do not overlap, and the (region, offset) of each of their bytes."""
    word = rng.choice([1, 2, 4, 8, 16])
    spare = list(product(range(2), range(0, region_bytes - 4095, 4096)))
    rng.shuffle(spare)
    tiles, where = [], []
    for _ in range(rng.randint(1, 3)):
        run_bytes = word * rng.randint(1, 3)
        axes = rng.sample([(3 * word, 2), (7 * word, 3), (32 * word, 4)], rng.randint(0, 3))
        boxes = [
            (region, at + word * rng.randrange(4))
            for region, at in (spare.pop() for _ in range(rng.randint(1, 4)))
        ]
        tiles.append(Tile(*np.array(boxes).T, tuple(axes), run_bytes))
        steps = [range(0, stride * length, stride) for stride, length in (*axes, (1, run_bytes))]
        where += [(region, offset + sum(step)) for region, offset in boxes for step in product(*steps)]
    return Extents(tuple(tiles)), where
