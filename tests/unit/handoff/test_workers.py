"""The loader's and the writer's choices, one at a time. Their interplay is the simulator's business."""

import dataclasses
import weakref
from collections import deque
from unittest.mock import Mock, patch

import pytest
from msgspec.structs import replace

from nixl_connector.config import Settings, TransferPath
from nixl_connector.handoff import notifications, orders, wire
from nixl_connector.handoff.data import polling
from nixl_connector.handoff.data.io import InSlots, Peer, Posted
from nixl_connector.handoff.data.loader import Loader
from nixl_connector.handoff.data.outgoing import Link
from nixl_connector.handoff.data.slots import Pools, SlotPool, Slots, divide
from nixl_connector.handoff.data.writer import RECEIPT_S, SLOW_S, STALLED_S, Writer
from nixl_connector.layout.planner import Part, pair
from nixl_connector.testing import shapes
from nixl_connector.values import MIB
from tests.unit.handoff.controllers import TOKEN_BYTES, info

SCATTERED = (8, 6, 4, 2, 7, 5, 3, 1)


class Recorder:
    """A device whose kernels are done at once, and a NIXL whose writes are."""

    def __init__(self):
        self.claims, self.writes, self.reports = [], [], []

    def gather(self, cut, slots, *, checks):
        return 5 if checks else None

    def plan_scatter(self, cut, slots):
        return lambda: None

    def fence(self):
        return lambda: True

    def write(self, peer, source, target, landed):
        self.writes.append((source, target, landed))
        return Posted(0, 1, 0.0)

    def is_done(self, handle):
        return True

    def notify(self, peer, notification):
        self.claims += getattr(notification, "claims", ())

    def report(self, report):
        self.reports += [] if isinstance(report, orders.SlotsInUse) else [report]


def loading(cost, blocks=SCATTERED, source=None, own=None, verify=False, is_on_gpu=False, **settings):
    io, source, own = Recorder(), source or info("a"), own or info("b").ranks[0]
    pinned = SlotPool(range(1, 1 + own.pinned_slots), is_pinned=True) if own.pinned else None
    pools = Pools(SlotPool(range(1, 1 + own.slots)), pinned)
    loader = Loader(io, own, pools, Settings(**settings), is_on_gpu=is_on_gpu)
    lanes, writers = pair([rank.geometry for rank in source.ranks], [own.geometry]), range(len(source.ranks))
    feed = loader.connect(orders.ConnectSource("s", source, cost, verify), lanes, list(writers), 1)
    for rank in writers:
        feed.connect(rank, Peer("", source.ranks[rank]))
    spans = (orders.Span(n, lane.whole(0, 16 * len(blocks)), tuple(blocks)) for n, lane in enumerate(lanes))
    loader.add(orders.LoadShare("s", 0, 7, 0, tuple(spans)), 0)
    loader.step(0)
    return loader, io


@pytest.mark.parametrize(
    ("bytes_per_s", "descriptor_s", "blocks", "direct"),
    [
        (1e10, 10e-6, SCATTERED, False),
        (1e10, 10e-6, range(1, 9), True),
        (1e10, 5e-6, SCATTERED, True),  # It would pay for one copy, but not for two.
        (2e8, 10e-6, SCATTERED, True),  # The wire hides the posting.
    ],
)
def test_auto_stages_pages_only_where_the_link_repays_the_copies(bytes_per_s, descriptor_s, blocks, direct):
    """A page has 32 KiB, and takes 3.3 us to copy."""
    _, io = loading(wire.LinkCost(bytes_per_s, descriptor_s), blocks)
    assert {bool(claim.blocks) for claim in io.claims} == {direct}


def add_load(loader, ask, blocks, grant=0):
    (lane,) = loader.feeds["s"].lanes
    span = orders.Span(0, lane.whole(0, 16 * len(blocks)), tuple(blocks))
    loader.add(orders.LoadShare("s", ask, 7 + ask, grant, (span,)), 0)
    loader.step(0)


def land(loader, claim, now=0):
    loader.land(notifications.Landed("s", claim.number, claim.part.nbytes, False), now)
    loader.step(now)


def test_a_landing_is_progress_for_the_loads_behind_it_and_not_for_one_that_it_has_passed():
    loader, io = loading(wire.LinkCost(1e9, 0), (1, 2))
    for ask in range(1, 6):  # Asks 0 to 3 fill the window.
        add_load(loader, ask, (2 * ask + 1, 2 * ask + 2))
    loader.step(1)
    land(loader, io.claims[1], now=1.5)
    for now in (2, 3):
        loader.step(now)
    reports = [report for report in io.reports if isinstance(report, orders.LoadsUnderWay)]
    assert [report.progressed for report in reports] == [(0, 1, 2, 3), (2, 3, 4, 5), ()]


def test_a_later_chunk_goes_ahead_of_younger_loads():
    loader, io = loading(wire.LinkCost(1e9, 0), range(1, 9))
    add_load(loader, 1, range(11, 19))
    add_load(loader, 0, range(21, 29), grant=1)
    land(loader, io.claims[0])
    assert [(claim.ask, claim.grant) for claim in io.claims] == [(0, 0), (0, 0), (0, 1)]


def large_rank(num_blocks=1024):
    """Its pages have 32 KiB, in 16 layers. It has a GPU's slots and copies."""
    (geometry,) = shapes.build(
        [shapes.Attention(head_bytes=512)] * 16, shapes.Deployment(num_blocks=num_blocks)
    )
    own = info("b").ranks[0]
    return replace(own, geometry=geometry, slot_bytes=8 * MIB, slots=55, part_slots=7, copy_bytes_per_s=1e12)


def test_on_a_gpu_a_short_load_is_not_staged_unless_others_are_under_way():
    source, cost = replace(info("a"), ranks=(large_rank(),)), wire.LinkCost(48e9, 3e-6)
    loader, io = loading(cost, SCATTERED, source, large_rank(), is_on_gpu=True)
    add_load(loader, 1, [block + 10 for block in SCATTERED])
    assert {(claim.ask, bool(claim.blocks)) for claim in io.claims} == {(0, True), (1, False)}


@pytest.mark.parametrize(
    ("bytes_per_s", "num_blocks", "window_mib", "parts"),
    [(370e9, 32_768, 2048, 8), (370e9, 4096, 512, 8), (1e9, 32_768, 128, 2)],
)
def test_a_fast_link_is_given_more_of_a_large_cache_to_write(bytes_per_s, num_blocks, window_mib, parts):
    own = large_rank(num_blocks)
    _, io = loading(wire.LinkCost(bytes_per_s, 0), range(1, 4096), replace(info("a"), ranks=(own,)), own)
    assert [claim.part.nbytes for claim in io.claims] == [window_mib * MIB // parts] * parts


@pytest.mark.parametrize(("source_layout", "direct"), [("LBNHC", True), ("LBHNC", False)])
def test_contiguous_blocks_are_staged_if_the_sources_slots_would_cut_their_runs_short(source_layout, direct):
    def rank(layout):
        deployment = shapes.Deployment(num_blocks=4096, layout=layout)
        (geometry,) = shapes.build([shapes.Attention(head_bytes=512)] * 80, deployment)
        return replace(large_rank(), geometry=geometry)

    source = replace(info("a"), ranks=(rank(source_layout),))
    _, io = loading(wire.LinkCost(370e9, 4e-6), range(1, 513), source, rank("LBNHC"))
    assert {bool(claim.blocks) for claim in io.claims} == {direct}


def test_peers_that_freeze_together_tie_up_little_more_of_the_cache_than_one():
    own = large_rank(32_768)
    loader, _ = loading(wire.LinkCost(370e9, 0), range(1, 4096), replace(info("a"), ranks=(own,)), own)
    first = loader.feeds["s"]
    for ask in 1, 2:
        feed = loader.connect(replace(first.order, session=f"s{ask}"), first.lanes, [0], 1)
        feed.connect(0, first.peers[0])
        span = orders.Span(0, first.lanes[0].whole(0, 65_536), tuple(range(4096 * ask, 4096 * (ask + 1))))
        loader.add(orders.LoadShare(f"s{ask}", ask, 7, 0, (span,)), 0)
    loader.step(0)
    assert [feed.direct_bytes // MIB for feed in loader.feeds.values()] == [2048, 128, 128]


def test_every_rank_of_the_source_has_parts_to_write_from_the_start():
    _, io = loading(wire.LinkCost(1e9, 0), source=info("a", tp=2))
    assert [claim.lane for claim in sorted(io.claims, key=lambda claim: claim.number)] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("bytes_per_s", "source_part_slots", "part_mib", "parts"),
    [(48e9, 7, 48, 6), (3e9, 7, 8, 8), (48e9, 1, 8, 8)],
)
def test_parts_grow_with_the_link_as_far_as_the_source_can_gather(
    bytes_per_s, source_part_slots, part_mib, parts
):
    own = large_rank()
    source = replace(info("a"), ranks=(replace(own, part_slots=source_part_slots),))
    cost = wire.LinkCost(bytes_per_s, 1e-6)
    _, io = loading(cost, range(1, 513), source, own, transfer_path=TransferPath.STAGED)
    assert [claim.part.nbytes for claim in io.claims] == [part_mib * MIB] * parts
    assert [claim.slot for claim in io.claims] == list(range(1, 1 + parts * part_mib // 8, part_mib // 8))


def test_a_link_that_is_quicker_through_the_host_gets_pinned_slots_even_for_long_runs():
    own = replace(info("b").ranks[0], pinned=wire.Area(0, MIB, None), pinned_slots=11)
    loader, io = loading(wire.LinkCost(1e9, 0, through_host=True), range(1, 9), own=own)
    assert [(claim.slot, claim.through_host) for claim in io.claims] == [
        (slot, True) for slot in (1, 2, 3, 4)
    ]
    for claim in io.claims:
        loader.land(notifications.Landed("s", claim.number, claim.part.nbytes, True), 0)
    loader.step(0)
    assert io.reports == [orders.ShareLoaded("s", 0, 0, {TransferPath.HOST: 128 * TOKEN_BYTES})]


@pytest.mark.parametrize(("checksum", "intact"), [(5, True), (6, False), (None, False)])
def test_under_verify_a_part_needs_the_right_checksum(checksum, intact):
    loader, io = loading(wire.LinkCost(1e9, 0), (1, 2), verify=True)
    loader.land(notifications.Landed("s", io.claims[0].number, 32 * TOKEN_BYTES, False, checksum), 0)
    loader.step(0)
    assert [report.intact for report in io.reports] == [intact]


def test_a_part_whose_scatter_could_not_be_planned_never_counts_as_loaded():
    with patch.object(Recorder, "plan_scatter", side_effect=MemoryError):
        loader, io = loading(wire.LinkCost(1e9, 0), (1, 2), transfer_path=TransferPath.STAGED)
    io.reports.clear()
    land(loader, io.claims[0])
    assert isinstance(io.reports[0], orders.LoadFailed)


def test_closing_lets_go_of_planned_scatters_without_the_collector():
    loader, _ = loading(wire.LinkCost(1e9, 0), (1, 2), transfer_path=TransferPath.STAGED)
    (scatter,) = [weakref.ref(part.scatter) for part in loader.feeds["s"].claims.values()]
    loader.close()
    assert scatter() is None


def test_a_stopped_load_exposes_only_the_blocks_of_its_unanswered_claims():
    loader, io = loading(wire.LinkCost(1e9, 0), range(1, 33))
    first, second = io.claims
    loader.land(notifications.Landed("s", first.number, first.part.nbytes, False), 0)
    loader.stop(orders.StopLoad("s", 0))
    loader.step(0)
    assert (io.reports, len(io.claims)) == ([orders.LoadStopped("s", 0, second.blocks)], 2)


CLAIM = notifications.Claim(0, 7, 0, 3, 0, Part(0, 32, 32 * TOKEN_BYTES), slot=1)
SHARE = orders.WriteShare("s", 0, 7, 0, (orders.Span(0, CLAIM.part, (4, 2)),))


def writer_of(path=TransferPath.STAGED, slot_bytes=2**16, done_is_delivery=True, slots=4):
    io, rank = Recorder(), info("a").ranks[0]
    own, pools = replace(rank, slot_bytes=slot_bytes), Pools(SlotPool(range(5, 5 + slots)))
    writer = Writer(io, own, pools, path, done_is_delivery=done_is_delivery)
    writer.links["s"] = Link("s", pair([rank.geometry], [rank.geometry]), False, {0: Peer("", rank)})
    return writer, io


def run(writer, now=0):
    for _ in range(8):
        writer.step(now)


def test_a_claim_is_written_only_once_its_grant_has_come():
    writer, io = writer_of()
    writer.take_claims(notifications.Claims("s", (CLAIM,)))
    run(writer)
    assert (io.writes, writer.poll_s(0)) == ([], None)
    writer.add(SHARE, 0)
    run(writer)
    assert [landed for *_, landed in io.writes] == [notifications.Landed("s", 3, 2**16, True)]
    assert io.reports == [orders.ShareWritten("s", 0, 0, wire.Receipt(True, 1, 0.0))]


def test_a_part_that_is_larger_than_the_sources_slots_goes_in_pieces():
    writer, io = writer_of(slot_bytes=24_576)
    writer.add(replace(SHARE, relayed=CLAIM), 0)
    run(writer)
    expected = [
        (InSlots(Slots(1, 1), at), nbytes) for at, nbytes in ((0, 24_576), (24_576, 24_576), (49_152, 16_384))
    ]
    assert [(target, landed.nbytes) for _, target, landed in io.writes] == expected


def test_pieces_for_the_targets_blocks_are_of_whole_tokens():
    writer, io = writer_of(slot_bytes=40_960)
    writer.add(replace(SHARE, relayed=replace(CLAIM, blocks=(9, 3))), 0)
    run(writer)
    assert [(target.part, target.block_ids) for _, target, _ in io.writes] == [
        (Part(0, 16, 16 * TOKEN_BYTES), (9,)),
        (Part(16, 32, 16 * TOKEN_BYTES), (3,)),
    ]


def test_slots_stay_taken_after_a_failed_gather_until_the_device_has_caught_up():
    writer, io = writer_of()
    io.gather, passed = Mock(side_effect=RuntimeError("out of memory")), []
    io.fence = lambda: lambda: bool(passed)
    writer.add(replace(SHARE, relayed=CLAIM), 0)
    run(writer)
    assert (io.reports, writer._pools.in_use) == ([], 1)
    passed.append(True)
    run(writer)
    assert ([report.error for report in io.reports], writer._pools.in_use) == (["out of memory"], 0)


@pytest.mark.parametrize(
    "change",
    [
        {"lane": 1},
        {"part": Part(16, 48, 32 * TOKEN_BYTES)},
        {"part": Part(0, 32, 33 * TOKEN_BYTES)},
        {"slot": 0},
        {"slot": 5},
        {"blocks": (1,)},
        {"blocks": (1, 64)},
    ],
    ids=str,
)
def test_a_claim_beyond_its_grant_or_the_targets_memory_is_not_written(change):
    writer, io = writer_of()
    writer.add(SHARE, 0)
    writer.take_claims(notifications.Claims("s", (replace(CLAIM, **change),)))
    run(writer)
    ((receipt, error),) = [(report.receipt, report.error) for report in io.reports]
    assert error and (receipt, io.writes) == (None, [])


@pytest.mark.parametrize(("path", "wait_s"), [(TransferPath.AUTO, SLOW_S), (TransferPath.STAGED, STALLED_S)])
def test_a_frozen_peer_that_has_every_slot_holds_up_another_only_briefly(path, wait_s):
    writer, io = writer_of(path, slots=1)
    io.is_done = lambda handle: False
    writer.links["s"].set_cost(wire.LinkCost(1e10, 1e-3))
    writer.links["t"] = dataclasses.replace(
        writer.links["s"], session="t", shares={}, queue=deque(), pieces=[]
    )
    for session in "st":
        writer.add(replace(SHARE, session=session, relayed=CLAIM), 0)
    run(writer)
    run(writer, 0.99 * wait_s)
    assert len(io.writes) == 1
    run(writer, wait_s)
    io.is_done = lambda handle: True
    run(writer, wait_s)
    took_the_slot = path is TransferPath.STAGED
    found = {report.session: (report.receipt.gathered, report.receipt.spoiled) for report in io.reports}
    assert found == {"s": (True, took_the_slot), "t": (took_the_slot, False)}


@pytest.mark.parametrize("is_received", [True, False])
def test_where_done_is_not_delivery_a_write_waits_for_the_target(is_received):
    writer, io = writer_of(done_is_delivery=False)
    writer.add(SHARE, 0)
    writer.take_claims(notifications.Claims("s", (CLAIM,)))
    run(writer)
    run(writer, RECEIPT_S - 1)
    assert io.reports == []
    if is_received:
        writer.take_receipt(notifications.Received("s", io.writes[0][2].piece))
    run(writer, RECEIPT_S)
    assert [(bool(report.receipt), report.broken) for report in io.reports] == [
        (is_received, not is_received)
    ]


def test_the_most_free_neighbours_are_found():
    pool = SlotPool(range(1, 9))
    pool.take(Slots(3, 1))
    pool.take(Slots(7, 2))
    assert [pool.find(most) for most in (1, 2, 3, 8)] == [Slots(1, 1), Slots(1, 2), Slots(4, 3), Slots(4, 3)]
    assert (pool.free, SlotPool(range(1, 1)).find(1)) == (5, None)


@pytest.mark.parametrize("count", [15, 16, 63, 8192])
@pytest.mark.parametrize("first", [0, 1])
def test_neither_direction_can_take_all_of_the_others_slots(count, first):
    pools, taken = divide(count, 28, receives=True), [[], []]
    for side in first, 1 - first:
        while slots := pools[side].find(1):
            pools[side].take(slots)
            taken[side].append(slots.first)
    assert min(map(len, taken)) >= 2 and sorted(taken[0] + taken[1]) == list(range(1, count))


def test_a_busy_link_is_polled_seldom_but_never_left_to_run_dry():
    due_in_s, polls = 0.0025, 0
    while due_in_s > 0:
        due_in_s, polls = due_in_s - polling.poll_s(due_in_s), polls + 1
    assert polls < 10 and -due_in_s <= polling.MIN_POLL_S
