"""Layers that go out ahead of their step's seal: how workers group them, and what is granted."""

import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.layer_groups import MAX_GROUPS, LayerGroups, count_groups
from nixl_connector.handoff.names import Prompt, name_of
from nixl_connector.layout import planner
from nixl_connector.testing import shapes
from tests.unit.handoff import controllers
from tests.unit.handoff.controllers import PROMPT, SourceDriver, TargetDriver, info

A, B, C = (f"layers.{number}.kv" for number in range(3))
OTHER = Prompt(range(1, 130))


@pytest.fixture(autouse=True)
def three_layers(monkeypatch):
    monkeypatch.setattr(controllers, "_MODEL", controllers._MODEL * 3)


@pytest.mark.parametrize(
    ("nbytes", "gb_per_s", "groups"),
    [(2**25, 48, 1), (2**30, 370, 2), (2**30, 48, 4), (2**30, 3, MAX_GROUPS), (0, 1, 1)],
)
def test_the_number_of_groups_follows_the_link(nbytes, gb_per_s, groups):
    assert count_groups(nbytes / gb_per_s / 1e9) == groups


def run(groups, layers, *fences):
    groups.begin_step(fences)
    reports = [report for layer in layers for report in groups.note_written(layer)]
    groups.seal()
    return reports


def as_text(reports):
    return [(report.fences, "".join(report.layers)) for report in reports]


def test_each_request_of_a_step_gets_its_own_number_of_groups():
    reports = run(LayerGroups("abcd"), "abcd", (7, 4), (8, 2), (9, 1), (10, 2))
    assert [layers for fences, layers in as_text(reports) if fences == (7,)] == [*"abcd"]
    assert [layers for fences, layers in as_text(reports) if fences != (7,)] == ["ab", "cd"]
    assert {report.fences for report in reports} == {(7,), (8, 10)}


def test_groups_are_made_of_the_layers_that_do_call_the_hook():
    groups = LayerGroups("abcdefgh")
    assert as_text(run(groups, "axbcd", (0, 2))) == [((0,), "abcd")]
    assert run(groups, "", (1, 2)) == []  # A replayed graph.
    assert as_text(run(groups, "abcd", (2, 2))) == [((2,), "ab"), ((2,), "cd")]


def test_what_follows_the_forward_pass_is_left_to_the_seal():
    groups = LayerGroups("ad")
    groups.begin_step([(0, 2)])
    assert groups.note_written("a")
    groups.end_forward()
    assert groups.note_written("d") == groups.note_written("d") == []


def test_layers_that_call_the_hook_twice_are_believed_only_in_one_step():
    groups = LayerGroups("abc")
    reports = run(groups, "aabbc", (0, 4))
    assert reports == [orders.LayersPassed((0,), ("a",)), *[orders.LayersRewritten((0,))] * 2]
    run(groups, "aabbc", (1, 4))
    assert as_text(run(groups, "aabbc", (2, 4))) == [((2,), "c")]


def test_a_lane_remembers_a_limited_number_of_layer_sets(monkeypatch):
    monkeypatch.setattr(planner, "MAX_NARROWED", 2)
    (lane,) = planner.pair(*[shapes.build(controllers._MODEL, shapes.Deployment())] * 2)
    first, second, third = (lane.narrowed(frozenset([name, "unknown"])) for name in (A, B, C))
    assert 3 * first.count_bytes(0, 16) == lane.count_bytes(0, 16) == 16 * lane.token_bytes
    assert lane.narrowed(frozenset([B])) is second and lane.narrowed(frozenset([C])) is third
    assert lane.narrowed(frozenset([A])) is not first
    assert lane.narrowed(frozenset([A, B, C])) is lane.narrowed(None) is lane


# The source.


def computing(tp=1):
    """A step that ends the hold "new" is under way, behind fence 1."""
    source = SourceDriver(tp=tp)
    source.command(commands.AddHold("new", OTHER, 128))
    source.command(commands.SaveBlocks("new", 1, 128, (commands.TableSlice(0, 0, list(range(9, 17))),), ""))
    return source, source.lease(prompt=OTHER, hold="")


def grant(source, status, layers):
    named = None if layers is None else frozenset(layers)
    source.hear(wire.Grant("s", 0, status.lease, 0, ((0, 0, 128),), named))


def test_a_layer_is_offered_once_every_worker_has_written_it():
    source, _ = computing(tp=2)
    source.report(orders.LayersPassed((1,), (A, B)), rank=0)
    assert source.take(wire.Status) == []
    source.report(orders.LayersPassed((1,), (A,)), rank=1)
    (status,) = source.take(wire.Status)
    assert (status.ready_tokens, status.next_tokens, status.ready_layers) == (0, 128, {A})
    grant(source, status, [A])
    assert [share.layers for share in source.take(orders.WriteShare)] == [{A}]


@pytest.mark.parametrize("layers", [[B], [A, B], None, ["unknown"], []])
def test_any_other_is_refused(layers):
    source, status = computing()
    source.report(orders.LayersPassed((1,), (A,)))
    grant(source, status, layers)
    assert [miss.reason for miss in source.take(wire.Miss)] == [Reason.INCOMPATIBLE]
    assert source.take(orders.WriteShare) == []


def test_layers_that_were_written_before_a_preemption_are_not_vouched_for():
    source, status = computing()
    source.report(orders.LayersPassed((1,), (A,)))
    grant(source, status, [A])
    source.command(commands.RevokeHold("new", Reason.PREEMPTED))
    source.report(orders.ShareWritten("s", 0, 0, controllers.RECEIPT))
    assert source.take(wire.Written) == []


def test_the_scheduler_cuts_steps_into_layers_only_while_targets_ask_early():
    source = SourceDriver()
    token_wire_s = 3 * controllers.TOKEN_BYTES / controllers.FREE_DESCRIPTORS.bytes_per_s
    told = []
    for ask, hold in enumerate(["h", "h", "h", "", "h"]):
        source.lease(ask, hold=hold)
        told += source.take(commands.TargetsChanged)
        assert told[-1].token_wire_s == (0 if ask in (1, 2) else token_wire_s)
    assert len(told) == 4


def test_routers_are_left_sequential_while_a_target_of_the_last_release_is_paired():
    source = SourceDriver()

    def may_push():
        return source.take(commands.TargetsChanged)[-1].take_router_tickets

    assert not may_push()  # Whoever has paired has not asked, like `doctor`.
    source.lease()
    assert may_push()
    source.hear(wire.Hello("old", (1,), info("c" * 12)))
    source.report_all(orders.TargetConnected("old", controllers.FREE_DESCRIPTORS))
    assert not may_push()
    source.hear(wire.Announce("old", 0, name_of(PROMPT), 128, "h"))
    source.hear(wire.Bye("old"))
    source.tick(1)
    assert may_push()


# The target.


def offer(target, *layers, ready_tokens=0, next_tokens=128, **fields):
    target.status(
        ready_tokens=ready_tokens, next_tokens=next_tokens, ready_layers=frozenset(layers), **fields
    )
    return target.take(wire.Grant)


def loading():
    target = TargetDriver()
    offer(target)
    target.load()
    return target


def test_each_layer_is_granted_once_and_the_seal_brings_the_rest():
    target = loading()
    grants = [*offer(target, A, next_tokens=64), *offer(target, A, next_tokens=64)]
    grants += offer(target, B, ready_tokens=64)  # The seal of the first step, and a layer of the second.
    grants += offer(target, ready_tokens=128)
    assert [(grant.spans, grant.layers) for grant in grants] == [
        (((0, 0, 64),), {A}),
        (((0, 0, 64),), {B, C}),
        (((0, 64, 128),), {B}),
        (((0, 64, 128),), {A, C}),
    ]


def test_no_load_ends_before_the_seal():
    target = loading()
    (everything,) = offer(target, A, B, C)
    target.complete(everything)
    assert target.take(commands.AskEnded) == []
    assert offer(target, ready_tokens=128) == []
    assert [ended.outcome for ended in target.take(commands.AskEnded)] == [commands.AskOutcome.LOADED]


@pytest.mark.parametrize("has_taken_layers", [True, False])
def test_a_layer_that_was_written_again_voids_only_a_load_that_took_layers(has_taken_layers):
    target = loading()
    offer(target, *[A] * has_taken_layers)
    grants = offer(target, ready_tokens=128, is_rewritten=True)
    outcomes = [ended.outcome for ended in target.take(commands.AskEnded)]
    assert (len(grants), outcomes) == ((0, [commands.AskOutcome.ASK_AGAIN]) if has_taken_layers else (1, []))
