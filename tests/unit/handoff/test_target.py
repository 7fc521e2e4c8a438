"""The target's rules, one at a time. Their interplay is the simulator's business."""

from functools import partial
from unittest.mock import ANY

import pytest
from msgspec.structs import replace

from nixl_connector.config import TransferPath
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.commands import AskEnded, AskOutcome, AskReport, QuarantineShrunk
from nixl_connector.handoff.control.grants import MAX_OPEN_GRANTS, MAX_SPOILED_GRANTS
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.ticket import Ticket
from tests.unit.handoff.controllers import ADDRESS, RECEIPT, TargetDriver


def loading(**settings):
    target = TargetDriver(**settings)
    target.status()
    target.load()
    return target, *target.take(wire.Grant)


def endings(target):
    return [(ended.ask, ended.reason) for ended in target.take(AskEnded)]


@pytest.mark.parametrize("last", range(3))
def test_a_load_ends_when_every_rank_has_its_share_and_the_source_has_vouched(last):
    target, grant = loading(tp=2)
    assert grant.spans == ((0, 0, 128), (1, 0, 128))
    steps = [
        partial(target.written, grant),
        partial(target.loaded, grant, 0),
        partial(target.loaded, grant, 1),
    ]
    for step in steps[:last] + steps[last + 1 :]:
        step()
    assert target.take(AskEnded) == []
    steps[last]()
    assert [(ended.ask, ended.outcome) for ended in target.take(AskEnded)] == [(0, AskOutcome.LOADED)]


@pytest.mark.parametrize("frozen_s", [0, 5])
def test_its_report_has_its_phases_on_the_schedulers_clock(frozen_s):
    target = TargetDriver()
    target.controller.was_frozen(frozen_s, 0)
    target.load()
    target.now = 1
    target.status(ready_tokens=64)
    target.now = 2
    target.status()
    target.now = 4
    for grant in target.take(wire.Grant):
        target.complete(grant)
    phases = {"queue": (0, 1), "wire": (1, 4), "exposed": (2, 4)}
    shifted = {name: (start + frozen_s, end + frozen_s) for name, (start, end) in phases.items()}
    assert target.take(AskEnded)[0].report == AskReport(True, shifted, 128, {"direct": 2})
    samples = target.controller.context.stats.samples
    by_peer = [samples[name] for name in ("PEER_LOADED", "PEER_RECEIVED", "PEER_EXPOSED")]
    assert by_peer == [{"127.0.0.1:5600": [value]} for value in (1, 2, 2)]


def test_a_spoiled_grant_is_made_again_whatever_its_checksums():
    target, grant = loading()
    target.loaded(grant, intact=False)
    target.written(grant, replace(RECEIPT, spoiled=True))
    (again,) = target.take(wire.Grant)
    assert (again, endings(target)) == (replace(grant, number=1), [])
    target.complete(again)
    assert endings(target) == [(0, None)]


def test_a_load_whose_grants_keep_being_spoiled_ends():
    target, grant = loading()
    for number in range(MAX_SPOILED_GRANTS + 1):
        assert endings(target) == []
        target.loaded(replace(grant, number=number))
        target.written(replace(grant, number=number), replace(RECEIPT, spoiled=True))
    assert endings(target) == [(0, Reason.TIMEOUT)]


def test_tokens_that_come_while_the_most_grants_are_open_go_together():
    target = TargetDriver()
    target.load()
    for ready_tokens in range(16, 129, 16):
        target.status(ready_tokens=ready_tokens)
    grants = target.take(wire.Grant)
    assert len(grants) == MAX_OPEN_GRANTS
    target.complete(grants[0])
    assert [grant.spans for grant in target.take(wire.Grant)] == [((0, 16 * MAX_OPEN_GRANTS, 128),)]


def test_a_load_into_idle_blocks_waits_for_no_fence():
    target = TargetDriver()
    target.status()
    target.command(commands.LoadBlocks(0, None, 0, 128, [list(range(1, 9))]))
    assert target.take(wire.Grant)


@pytest.mark.parametrize(
    ("start", "table"), [(0, [1, 2, 3, 4, 5]), (0, [1, 2, 3, 4, 5, 0, 7, 8]), (5, range(1, 9))]
)
def test_a_block_table_that_does_not_fit_is_a_miss(start, table):
    target = TargetDriver(transfer_path=TransferPath.DIRECT)
    target.status()
    target.load(start=start, table=table)
    assert (endings(target), target.take(wire.Grant)) == ([(0, Reason.INTERNAL)], [])


def test_blocks_stay_exposed_until_the_source_is_proven_dead():
    target, grant = loading()
    target.tick(29)
    target.await_source()
    target.tick(30)
    everything = tuple(range(1, 9))
    assert target.take(AskEnded) == [
        AskEnded(0, AskOutcome.MISSED, Reason.TIMEOUT, "it is silent", everything, report=ANY)
    ]
    target.report(orders.LoadStopped(target.session, 0, (5, 6, 7, 8)))
    assert target.take(QuarantineShrunk) == [QuarantineShrunk(0, (5, 6, 7, 8))]
    target.controller.as_target.lost(ADDRESS, "", 30)
    target.tick(1000)
    assert target.take(orders.VoidClaims | orders.CheckSource) == [orders.CheckSource(target.session)]
    target.report(orders.SourceGone(target.session))
    target.tick(1001)
    assert target.take(QuarantineShrunk | orders.VoidClaims) == [orders.VoidClaims(target.session, 0)]
    target.loaded(grant)
    assert target.take(QuarantineShrunk) == [QuarantineShrunk(0, ())]


@pytest.mark.parametrize(("engine", "lease", "settled"), [("a" * 12, 8, 1), ("a" * 12, 6, 0), ("new", 8, 0)])
def test_a_stranger_settles_only_its_own_earlier_leases(engine, lease, settled):
    target, _ = loading()
    target.hear(wire.UnknownSession(target.session, engine, lease))
    assert (endings(target), len(target.take(orders.VoidClaims))) == ([(0, Reason.PEER_LOST)], settled)


@pytest.mark.parametrize(
    ("awaited", "reason", "is_source_stalled"),
    [
        (orders.Awaited.SOURCE, Reason.TIMEOUT, True),
        (orders.Awaited.ROOM, Reason.TIMEOUT, False),
        (orders.Awaited.DEVICE, Reason.STALLED, False),
        (None, Reason.STALLED, False),
    ],
)
def test_a_timeout_is_blamed_on_what_the_workers_wait_for(awaited, reason, is_source_stalled):
    target, _ = loading()
    target.tick(29)
    target.status()
    if awaited is not None:
        target.report(orders.LoadsUnderWay(target.session, (), awaited))
    target.tick(30)
    assert endings(target) == [(0, reason)]
    assert (
        target.controller.as_target.sources.get(target.session).stalled_at is not None
    ) == is_source_stalled


def test_only_the_loads_that_a_worker_names_have_their_timeout_put_off():
    target, _ = loading()
    target.ask(1)
    target.status(1)
    target.load(1, table=range(11, 19))
    target.tick(20)
    target.await_source(1)
    target.status(0)
    target.status(1)
    target.tick(30)
    assert endings(target) == [(0, Reason.TIMEOUT)]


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


def test_a_share_whose_checksums_differ_is_a_miss():
    target, grant = loading(verify=True)
    target.loaded(grant, intact=False)
    target.written(grant)
    assert endings(target) == [(0, Reason.CHECKSUM)]


@pytest.mark.parametrize(("weights", "has_alias"), [("'v1' with LoRA abc", True), (None, False)])
def test_an_alias_is_sent_only_where_the_weights_are_compared(weights, has_alias):
    target, prompt = TargetDriver(), Prompt(range(129), (None, "lora", "/path"), alias_scope=(None, "lora"))
    target.command(commands.OpenAsk(1, "r", Ticket(ADDRESS), prompt, 128, weights))
    assert (target.take(wire.Announce)[-1].alias is not None) == has_alias
