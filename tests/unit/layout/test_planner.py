import ast
import inspect
import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest

from nixl_connector.layout.bundles import SOURCE, TARGET
from nixl_connector.layout.geometry import Incompatible, Kind
from nixl_connector.layout.located import paired_runs
from nixl_connector.layout.planner import Part, pair
from nixl_connector.testing.shapes import LAYOUTS, Attention, Deployment, Recurrent, build
from tests.support.lanes import cut, in_table, split
from tests.unit.layout.reference import UNUSED, addresses, label_bytes, random_deployments, random_model

MOST_TOKENS = 40
TP_SIZES = (1, 2, 4, 8, 16)


def random_tables(rng, geometry):
    def table(group):
        length = 1 if group.kind is Kind.STATE else -(-MOST_TOKENS // group.block_tokens)
        return rng.choice([rng.sample(range(geometry.num_blocks), length), list(range(1, length + 1))])

    return [table(group) for group in geometry.groups]


def streamed_parts(rng, lane, start, end):
    first, last = lane.span(start, end)
    cuts = sorted([first, lane.floor(rng.randint(first, last)), last])
    limit_bytes = rng.choice([97, 512, 1 << 20])
    parts = [part for a, b in pairwise(cuts) for part in split(lane, a, b, limit_bytes)]
    assert all(0 < part.nbytes <= limit_bytes for part in parts)
    return parts


def flat(regions, runs):
    """Indices of a stream's bytes in the concatenation of `regions`."""
    region, offset = addresses(runs)
    sizes = np.array(regions)
    assert (offset >= 0).all() and (offset < sizes[region]).all()
    return (sizes.cumsum() - sizes)[region] + offset


def check_a_load(rng, source, target):
    """Run a random load on labelled bytes: each wanted byte must be written once, and no other at all."""
    source_tables, target_tables = random_tables(rng, source[0]), random_tables(rng, target[0])
    groups = target[0].groups
    end = rng.randint(1, MOST_TOKENS)
    start = rng.randrange(0, end, max(group.block_tokens for group in groups))

    # The source has whole blocks, so any token may follow `end`, but only the right one.
    labels, everything = {}, range(1 << 20)
    held = [
        np.concatenate(label_bytes(g, source_tables, [everything] * len(g.groups), labels)) for g in source
    ]
    written = [np.full(sum(g.region_bytes), UNUSED) for g in target]
    for lane in pair(source, target):
        for part in streamed_parts(rng, lane, start, end):
            span = lane.whole(*lane.span(start, end))
            read = in_table(lane, SOURCE, span, source_tables[lane.source_group]).cut(part)
            write = in_table(lane, TARGET, span, target_tables[lane.target_group]).cut(part)
            reads, writes = paired_runs(read, write)
            assert reads.nbytes == part.nbytes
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


def lanes(layers, source, target):
    return pair(build(layers, source), build(layers, target))


def lane_bytes(lane, tokens):
    return sum(part.nbytes for part in split(lane, *lane.span(0, tokens)))


@pytest.mark.parametrize("seed", range(300))
def test_random_engines(seed):
    rng = random.Random(seed)
    layers = random_model(rng)
    check_a_load(rng, *(build(layers, deployment) for deployment in random_deployments(rng, layers)))


@pytest.mark.parametrize(("source", "target"), list(product(LAYOUTS, LAYOUTS)))
def test_every_pair_of_layouts(source, target):
    layers = [Attention(heads=4, head_bytes=4)] * 3
    check_a_load(
        random.Random(source + target),
        build(layers, Deployment(layout=source, block_tokens=8, kernel_block_tokens=4)),
        build(layers, Deployment(layout=target, tp=2)),
    )


@pytest.mark.parametrize(("source_tp", "target_tp"), list(product(TP_SIZES, TP_SIZES)))
@pytest.mark.parametrize("heads", [1, 4, 16])
def test_replicas_cross_once_and_senders_share_the_work(heads, source_tp, target_tp):
    layers = [Attention(heads=heads, head_bytes=2)] * 16
    sent, received = Counter(), Counter()
    for lane in lanes(layers, Deployment(tp=source_tp), Deployment(tp=target_tp)):
        sent[lane.source_rank] += lane_bytes(lane, 32)
        received[lane.target_rank] += lane_bytes(lane, 32)
    rank_bytes = 16 * 32 * max(heads // target_tp, 1) * 2
    assert received == dict.fromkeys(range(target_tp), rank_bytes)
    assert sent == dict.fromkeys(range(source_tp), rank_bytes * target_tp // source_tp)


def test_equal_engines_pair_rank_with_rank():
    deployment = Deployment(tp=4, dcp=2, pp_cuts=(3,))
    found = lanes([Attention(heads=1), Recurrent()] * 3, deployment, deployment)
    assert {(lane.source_rank, lane.target_rank) for lane in found} == {(rank, rank) for rank in range(8)}


def test_a_drafter_that_only_the_source_has_stays_behind():
    model = [Attention(heads=2, head_bytes=4)] * 2
    source = build([*model, Attention(heads=1, head_bytes=6)], Deployment(tp=2))
    check_a_load(random.Random(0), source, build(model, Deployment()))


def test_finer_fields_are_used_only_where_the_plain_ones_do_not_suit():
    def engine(block_tokens):
        layers, deployment = [Attention(heads=2)], Deployment(layout="LBHNC", block_tokens=block_tokens)
        [packed], [plain] = build(layers, replace(deployment, packed=True)), build(layers, deployment)
        return [replace(packed, fine_fields=plain.fields)]

    def unconvertible(ranks):
        return [replace(rank, fine_fields=(replace(rank.fine_fields[0], format="other"),)) for rank in ranks]

    [lane] = pair(engine(32), engine(64))
    assert lane_bytes(lane, 64) == 64 * 2 * 64
    assert pair(engine(32), unconvertible(engine(32)))
    with pytest.raises(Incompatible, match="32 on the sender but 64"):
        pair(engine(32), unconvertible(engine(64)))


@pytest.mark.parametrize(
    ("layer", "source", "target", "load", "span"),
    [
        (Attention(), Deployment(), Deployment(), (16, 33), (16, 48)),
        (Attention(), Deployment(), Deployment(), (32, 32), (32, 32)),
        (Attention(), Deployment(block_tokens=64), Deployment(), (16, 33), (16, 48)),
        (Attention(), Deployment(), Deployment(block_tokens=64), (0, 33), (0, 48)),
        (Attention(), Deployment(block_tokens=528, kernel_block_tokens=16), Deployment(), (0, 1), (0, 16)),
        (Attention(window_tokens=33), Deployment(), Deployment(), (0, 96), (64, 96)),
        (Attention(window_tokens=34), Deployment(), Deployment(), (0, 96), (48, 96)),
        (Attention(window_tokens=34), Deployment(), Deployment(), (80, 96), (80, 96)),
        (Attention(window_tokens=34), Deployment(), Deployment(block_tokens=32), (0, 96), (32, 96)),
        (Attention(window_tokens=33), Deployment(hybrid=False), Deployment(), (0, 96), (64, 96)),
        (Attention(window_tokens=33), Deployment(), Deployment(hybrid=False), (0, 96), (0, 96)),
        (Recurrent(), Deployment(), Deployment(), (0, 37), (36, 37)),
    ],
)
def test_spans(layer, source, target, load, span):
    [lane] = lanes([layer], source, target)
    assert lane.span(*load) == span


def test_parts_are_cut_by_tokens_unless_a_page_is_over_the_limit():
    [lane] = lanes([Attention(heads=1, head_bytes=10)], Deployment(), Deployment())
    assert split(lane, 0, 80, 479) == [Part(0, 32, 320), Part(32, 64, 320), Part(64, 80, 160)]
    assert split(lane, 16, 32, 100) == [Part(16, 32, 100), Part(16, 32, 60, start_byte=100)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("block_ids", [[3, 4, 5, 6], [3, 4, 9, 10], [9, 2, 7, 4]])
@pytest.mark.parametrize("change", [{}, {"tp": 2}, {"layout": "BLHNC"}, {"kernel_block_tokens": 4}])
def test_run_estimates_are_close(layout, block_ids, change):
    source = Deployment(layout=layout)
    lane = lanes([Attention()] * 3, source, replace(source, **change))[0]
    [part] = split(lane, 0, 64)
    for found in (cut(lane, side, part, block_ids) for side in (SOURCE, TARGET)):
        assert found.run_bytes() == pytest.approx(part.nbytes / len(found.extents().runs()), rel=0.2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_equal_caches_keep_runs_as_long_as_the_layout_allows(layout):
    [lane] = lanes([Attention(head_bytes=64)] * 3, Deployment(layout=layout), Deployment(layout=layout))
    [part] = split(lane, 0, 16)
    longest = {"B": 3 * 8, "LB": 8, "LH": 1}["B" if layout[0] == "B" else layout[:2]] * 16 * 64
    assert set(cut(lane, SOURCE, part, [5]).extents().runs().length) == {longest}


def test_blocks_share_a_descriptor_only_where_they_are_neighbours_on_both_sides():
    [lane] = lanes([Attention(heads=1, head_bytes=1)] * 2, Deployment(), Deployment(num_blocks=32))
    [part] = split(lane, 0, 80)
    reads, writes = paired_runs(
        cut(lane, SOURCE, part, [1, 2, 3, 4, 9]), cut(lane, TARGET, part, [5, 6, 1, 2, 3])
    )
    assert reads.length.tolist() == writes.length.tolist() == [32, 32, 16] * 2
    assert (reads.offset // 16).tolist() == [1, 3, 9, 65, 67, 73]
    assert (writes.offset // 16).tolist() == [5, 1, 3, 37, 33, 35]


def test_the_stream_order_is_fixed_because_peers_must_agree_on_it():
    layers = [Attention(heads=2, head_bytes=1)] * 2
    source = Deployment(layout="LBNHC", block_tokens=2, num_blocks=2)
    [lane] = lanes(layers, source, replace(source, layout="BHLNC"))
    [part] = split(lane, 0, 4, 16)
    assert cut(lane, TARGET, part, [0, 1]).extents().runs().length.tolist() == [16]
    _, offsets = addresses(cut(lane, SOURCE, part, [0, 1]).extents().runs())
    assert offsets.tolist() == [0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15]


PLAIN = [Attention()], Deployment()
COMPRESSED = [Attention(heads=1, cell_tokens=4)]


@pytest.mark.parametrize(
    ("source", "target", "field", "values"),
    [
        (([Attention(format="fp8")], Deployment()), PLAIN, "format", ("fp8", "bfloat16")),
        (([Attention(heads=4)], Deployment()), PLAIN, "total_heads", (4, 8)),
        (([Attention(head_bytes=32)], Deployment()), PLAIN, "row_bytes", (32, 64)),
        (([Attention(cell_tokens=4)], Deployment()), PLAIN, "tokens_packed_together", (4, 1)),
        (PLAIN, ([Attention()] * 2, Deployment()), "layers.1.kv", ("absent", "present")),
        (PLAIN, ([Attention(scale_bytes=4)], Deployment()), "layers.0.scales", ("absent", "present")),
        (([Recurrent(conv_rows=5)], Deployment()), ([Recurrent()], Deployment()), "rows", (5, 3)),
        (
            ([Attention()], Deployment(packed=True, block_tokens=32)),
            ([Attention()], Deployment(packed=True, block_tokens=64)),
            "tokens_packed_together",
            (32, 64),
        ),
        (
            ([Attention(window_tokens=8)], Deployment()),
            ([Attention(window_tokens=9)], Deployment()),
            "window_tokens",
            (8, 9),
        ),
        ((COMPRESSED, Deployment(tp=2, dcp=2)), (COMPRESSED, Deployment()), "interleave", ((2, 1), (1, 1))),
    ],
)
def test_refusals_name_the_field_and_both_values(source, target, field, values):
    with pytest.raises(Incompatible) as refusal:
        pair(build(*source), build(*target))
    assert field in refusal.value.field
    assert (refusal.value.source, refusal.value.target) == values
    assert all(text in str(refusal.value) for text in (field, *map(repr, values), "follows from --"))


def test_every_refusal_of_the_planner_is_given_a_setting():
    calls = [
        node
        for path in Path(inspect.getfile(pair)).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Incompatible"
    ]
    assert {len(call.args) for call in calls} == {4}


WHOLE = "uint8 64+64, fp8_e5m2, k_scale 1.0, NOVEL on cuda, whole head-major pages of 2 x 32 x 128 bytes"
PACKED = "bfloat16 64+64, packed for vec in pages of 128 tokens"
STATE = "LINEAR float32 [4, 64] on cuda, whole, convolutions DS"


@pytest.mark.parametrize(
    ("format", "old", "new", "setting"),
    [
        (WHOLE, "fp8_e5m2", "float8_e4m3fn", "--kv-cache-dtype"),
        (WHOLE, "64+64", "64+32", "--model"),
        (WHOLE, "1.0", "0.5", "the KV scales"),
        (WHOLE, "NOVEL", "OTHER", "--attention-backend"),
        (WHOLE, "cuda", "xpu", "the kind of device"),
        (WHOLE.replace("cuda", "rocm 9.4, LAYOUT=0"), "=0", "=1", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"),
        (WHOLE, "of 2", "of 4", "--tensor-parallel-size"),
        (WHOLE, "x 32", "x 64", "--block-size"),
        (WHOLE, "head-", "token-", "VLLM_KV_CACHE_LAYOUT"),
        (PACKED, ", packed for vec in pages of 128 tokens", "", "--attention-backend"),
        (PACKED, "vec", "amx", "the processor"),
        (PACKED, "128", "32", "--block-size"),
        (STATE, "DS", "SD", "VLLM_SSM_CONV_STATE_LAYOUT"),
        (STATE, "float32", "bfloat16", "--mamba-cache-dtype"),
        (STATE, "[4,", "[2,", "--tensor-parallel-size"),
    ],
)
def test_unlike_formats_are_put_down_to_the_setting_that_differs(format, old, new, setting):
    source, target = (build([Attention(format=f)], Deployment()) for f in (format, format.replace(old, new)))
    with pytest.raises(Incompatible, match=f"which follows from {setting}"):
        pair(source, target)


@pytest.mark.parametrize(
    "deployment",
    [Deployment(tp=2), Deployment(tp=4, dcp=2), Deployment(pp_cuts=(1,))],
    ids=["tp", "dcp", "pp"],
)
def test_a_source_that_lacks_a_rank_is_refused(deployment):
    layers = [Attention(heads=2)] * 2
    with pytest.raises(Incompatible, match="absent"):
        pair(build(layers, deployment)[:-1], build(layers, Deployment()))


@pytest.mark.parametrize(
    ("part", "block_ids"),
    [
        (Part(0, 32, 320), [1]),
        (Part(0, 32, 320), [1, 2, 3]),
        (Part(0, 32, 320), [1, 1]),
        (Part(0, 32, 320), [1, -1]),
        (Part(0, 32, 320), [1, 64]),
        (Part(0, 32, 320), [1, 1 << 64]),
        (Part(0, 32, 321), [1, 2]),
        (Part(0, 32, 0), [1, 2]),
        (Part(0, 32, 320, start_byte=1), [1, 2]),
        (Part(0, 32, 10, start_byte=-1), [1, 2]),
        (Part(1, 32, 310), [1, 2]),
        (Part(0, 31, 310), [1, 2]),
        (Part(-16, 16, 320), [1, 2]),
        (Part(32, 0, 320), [1, 2]),
        (Part(0, 1 << 64, 320), [1, 2]),
    ],
)
def test_invalid_parts_and_block_ids_are_rejected(part, block_ids):
    [lane] = lanes([Attention(heads=1, head_bytes=10)], Deployment(), Deployment())
    for side in SOURCE, TARGET:
        cut(lane, side, Part(0, 32, 320), [1, 63])
        with pytest.raises(ValueError):
            cut(lane, side, part, block_ids)
