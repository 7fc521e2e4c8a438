"""The target's rules, one at a time. Their interplay is the simulator's business."""

import pytest

from nixl_connector.config import TransferPath
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.commands import AskEnded, AskOutcome
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.ticket import Ticket
from tests.unit.handoff.controllers import ADDRESS, TargetDriver


def loading(**settings):
    target = TargetDriver(**settings)
    target.status()
    target.load()
    return target, target.take(wire.Claim)


def endings(target):
    return [(ended.ask, ended.reason) for ended in target.take(AskEnded)]


def test_a_load_ends_when_every_part_is_vouched_for():
    target, claims = loading()
    assert [claim.blocks for claim in claims] == [(1, 2, 3, 4), (5, 6, 7, 8)]
    target.written(claims[1])
    target.written(claims[1])
    assert target.take(AskEnded) == []
    target.written(claims[0])
    assert target.take(AskEnded) == [AskEnded(0, AskOutcome.LOADED)]


@pytest.mark.parametrize(
    ("start", "table"), [(0, [1, 2, 3, 4, 5]), (0, [1, 2, 3, 4, 5, 0, 7, 8]), (5, range(1, 9))]
)
def test_a_block_table_that_does_not_fit_is_a_miss(start, table):
    target = TargetDriver(transfer_path=TransferPath.DIRECT)
    target.status()
    target.load(start=start, table=table)
    assert (endings(target), target.take(wire.Claim)) == ([(0, Reason.INTERNAL)], [])


@pytest.mark.parametrize(
    ("bytes_per_s", "descriptor_s", "table", "direct"),
    [
        (1e10, 10e-6, [8, 6, 4, 2, 7, 5, 3, 1], False),
        (1e10, 10e-6, range(1, 9), True),
        (1e10, 5e-6, [8, 6, 4, 2, 7, 5, 3, 1], True),  # It would pay for one copy, but not for two.
        (1e9, 10e-6, [8, 6, 4, 2, 7, 5, 3, 1], True),  # The wire hides the posting.
    ],
)
def test_auto_stages_pages_only_where_the_link_repays_the_copies(bytes_per_s, descriptor_s, table, direct):
    """A page has 32 KiB, and takes 3.3 us to copy."""
    target = TargetDriver(cost=wire.LinkCost(bytes_per_s, descriptor_s))
    target.status()
    target.load(table=table)
    assert {bool(claim.blocks) for claim in target.take(wire.Claim)} == {direct}


def test_every_rank_of_the_source_has_parts_to_write_from_the_start():
    _, claims = loading(source_tp=2)
    assert [claim.lane for claim in claims] == [0, 1, 0, 1]


def test_blocks_stay_exposed_until_the_source_is_proven_dead():
    target, claims = loading()
    target.written(claims[0])
    target.tick(30)
    assert target.take(AskEnded) == [
        AskEnded(0, AskOutcome.MISSED, Reason.TIMEOUT, "it is silent", (5, 6, 7, 8))
    ]
    target.controller.as_target.lost(ADDRESS, "", 30)
    target.tick(1000)
    assert target.take(commands.QuarantineEnded | orders.CheckSource) == [orders.CheckSource(target.session)]
    target.report(orders.SourceGone(target.session))
    target.tick(1001)
    assert target.take(commands.QuarantineEnded) == [commands.QuarantineEnded(0)]


@pytest.mark.parametrize(("engine", "lease", "settled"), [("a" * 12, 8, 1), ("a" * 12, 6, 0), ("new", 8, 0)])
def test_a_stranger_settles_only_its_own_earlier_leases(engine, lease, settled):
    target, _ = loading()
    target.hear(wire.UnknownSession(target.session, engine, lease))
    assert (endings(target), len(target.take(commands.QuarantineEnded))) == ([(0, Reason.PEER_LOST)], settled)


def test_a_load_that_queues_behind_a_moving_one_does_not_time_out():
    target = TargetDriver()
    target.ask(1)
    for ask, table in ((1, range(11, 19)), (0, range(1, 9))):  # The later ask is the first to load.
        target.tick(target.now + 0.5)
        target.status(ask)
        target.load(ask, table=table)
    target.tick(20)
    target.written(target.take(wire.Claim)[0])
    target.status(0)
    target.tick(40)
    assert endings(target) == []


def test_a_load_ends_if_a_source_of_an_earlier_release_answers_but_computes_nothing():
    target = TargetDriver()
    target.status(ready_tokens=0)
    target.load()
    target.tick(29)
    target.status(ready_tokens=0)
    assert endings(target) == []
    target.tick(30)
    assert endings(target) == [(0, Reason.TIMEOUT)]


@pytest.mark.parametrize(
    ("hold", "stage", "outcome"),
    [
        ("", wire.Stage.QUEUED, AskOutcome.ASK_AGAIN),
        ("", wire.Stage.ADMITTED, AskOutcome.MISSED),
        ("h", wire.Stage.QUEUED, AskOutcome.MISSED),
    ],
)
def test_a_concurrent_ask_outlives_an_identical_request_that_is_aborted_in_the_queue(hold, stage, outcome):
    target = TargetDriver()
    target.ask(1, hold)
    target.hear(wire.Status(target.session, 1, 8, stage))
    target.hear(wire.Miss(target.session, 1, Reason.ABORTED))
    assert [ended.outcome for ended in target.take(AskEnded)] == [outcome]


def test_under_verify_a_part_without_a_checksum_is_refused():
    target, claims = loading(verify=True)
    target.written(claims[0])
    assert endings(target) == [(0, Reason.CHECKSUM)]


@pytest.mark.parametrize(("weights", "has_alias"), [("'v1' with LoRA abc", True), (None, False)])
def test_an_alias_is_sent_only_where_the_weights_are_compared(weights, has_alias):
    target, prompt = TargetDriver(), Prompt(range(129), (None, "lora", "/path"), alias_scope=(None, "lora"))
    target.command(commands.OpenAsk(1, "r", Ticket(ADDRESS), prompt, 128, weights))
    assert (target.take(wire.Announce)[-1].alias is not None) == has_alias
