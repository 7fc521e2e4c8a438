"""Long steps, pauses and freezes on either side, all at the default timeouts."""

import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.commands import AskEnded, AskOutcome
from nixl_connector.handoff.control.timers import Timers
from nixl_connector.handoff.names import Prompt, name_of
from nixl_connector.handoff.ticket import Ticket
from tests.unit.handoff.controllers import (
    ADDRESS,
    FREE_DESCRIPTORS,
    PROMPT,
    SourceDriver,
    TargetDriver,
    info,
    lines_run,
)

OTHER = Prompt(range(1, 130))


def run(probe, until, *, stepping=False, answer=None):
    """Ticks each half second. `answer` plays the peer."""
    while probe.now < until:
        if stepping:
            probe.command(commands.Stepped())
        probe.tick(probe.now + 0.5)
        if answer is not None:
            answer()


def answering(target, **fields):
    """A live source."""

    def answer():
        for message in target.take(wire.Renew | wire.Announce):
            target.hear(wire.Alive(target.session))
            for ask in message.asks if isinstance(message, wire.Renew) else [message.ask]:
                target.status(ask, **{"step_s": 0} | fields)

    return answer


def endings(target):
    return [(ended.outcome, ended.reason) for ended in target.take(AskEnded)]


def idle_target():
    target = TargetDriver()
    target.command(commands.CancelAsk(0))
    target.output.clear()
    return target


def arrive(target, request_id="late"):
    target.command(commands.Arrived(request_id, PROMPT, 128, Ticket(ADDRESS, "", "h", 129)))


# The target's engine.


def test_a_request_that_is_accepted_at_once_costs_no_message():
    target = idle_target()
    arrive(target)
    target.command(commands.Accepted("late"))
    run(target, 2)
    assert target.output == []


def test_a_request_behind_a_long_step_keeps_its_hold_unknown_to_the_scheduler():
    target = idle_target()
    arrive(target)
    target.tick(0.1)
    (announce,) = [message for message in target.output if isinstance(message, wire.Announce)]
    run(target, 29, answer=answering(target))
    assert (announce.name, target.take(wire.Close | commands.Event)) == (name_of(PROMPT), [])
    target.command(commands.Accepted("late"))
    assert target.take(wire.Close | commands.Event) == [
        wire.Close(target.session, announce.ask, keep=True, is_settled=True)
    ]


def test_a_request_that_vllm_drops_is_let_go():
    target = idle_target()
    arrive(target)
    run(target, 3, stepping=True, answer=answering(target))
    assert (len(target.take(wire.Close)), len(target.controller.context.arrivals)) == (1, 0)


@pytest.mark.parametrize(("is_paused", "limit_s"), [(True, 2), (False, 30)])
def test_a_paused_or_hung_engine_lets_its_holds_be_evicted(is_paused, limit_s):
    target = TargetDriver()
    target.command(commands.SetPaused(is_paused))
    target.tick(0)
    run(target, limit_s - 0.5, answer=answering(target))
    assert target.take(wire.Close) == []
    target.tick(limit_s)
    assert target.take(wire.Close) == [
        wire.Close(target.session, 0, keep=True, evictable=True, is_settled=True)
    ]
    assert endings(target) == [(AskOutcome.ASK_AGAIN, Reason.STALLED)]


def test_later_arrivals_do_not_start_a_hung_engines_time_again():
    target = TargetDriver()
    run(target, 40, answer=answering(target))
    target.take(wire.Close)
    arrive(target)
    target.tick(40.5)
    assert [close.evictable for close in target.take(wire.Close)] == [True]


def test_an_engine_that_steps_keeps_its_holds_for_as_long_as_it_is_full():
    target = TargetDriver()
    run(target, 200, stepping=True, answer=answering(target))
    assert target.take(wire.Close | AskEnded) == []


@pytest.mark.parametrize(("asked_at", "reason"), [(11, Reason.STALLED), (16, Reason.EXPIRED)])
@pytest.mark.parametrize("was_frozen", [False, True])
def test_a_ticket_that_ran_out_during_our_stall_is_our_fault(was_frozen, asked_at, reason):
    target = idle_target()
    target.command(commands.SetPaused(not was_frozen))
    run(target, 10, answer=answering(target))
    if was_frozen:
        target.controller.was_frozen(40, target.now)
    target.command(commands.SetPaused(False))
    run(target, asked_at, answer=answering(target))
    target.ask(1)
    target.hear(wire.Miss(target.session, 1, Reason.EXPIRED))
    assert endings(target) == [(AskOutcome.MISSED, reason)]


@pytest.mark.parametrize(("asked_at", "was_stalled"), [(4, True), (6, False)])
def test_an_ask_that_ends_for_another_reason_still_tells_of_the_stall(asked_at, was_stalled):
    target = idle_target()
    target.controller.was_frozen(40, target.now)
    run(target, asked_at, answer=answering(target))
    target.ask(1)
    target.hear(wire.Miss(target.session, 1, Reason.PREEMPTED))
    (ended,) = target.take(AskEnded)
    assert (ended.outcome, ended.was_stalled) == (AskOutcome.ASK_AGAIN, was_stalled)


def test_a_stall_stays_our_fault_for_a_request_that_asks_again_much_later():
    target = idle_target()
    target.command(commands.OpenAsk(1, "r", Ticket(ADDRESS), PROMPT, 128, None, was_stalled=True))
    target.hear(wire.Miss(target.session, 1, Reason.EXPIRED))
    assert endings(target) == [(AskOutcome.MISSED, Reason.STALLED)]


def test_a_fence_that_vllm_has_lost_is_not_waited_for_once_a_later_one_has_passed():
    source = SourceDriver()
    source.command(commands.SaveBlocks("aborted", 5, 16, (), ""))
    source.command(commands.Stepped())
    source.command(commands.SaveBlocks("aborted", 6, 16, (), ""))
    source.command(commands.Stepped())
    source.report(orders.FencesPassed((6,)))
    run(source, 20)
    assert source.lease().step_s == 0


def test_a_long_scheduling_pass_is_not_blamed_on_the_source():
    target = TargetDriver()
    target.status()
    target.command(commands.LoadBlocks(0, 0, 0, 128, [list(range(1, 9))]))
    for number in range(1, 10):  # It allocates for other requests meanwhile.
        run(target, 10 * number, answer=answering(target))
        target.command(commands.LoadBlocks(number, number, 0, 128, [[]]))
    target.command(commands.Stepped())
    target.report(orders.FencesPassed(tuple(range(10))))
    run(target, 100, stepping=True, answer=answering(target))
    target.complete(*target.take(wire.Grant))
    assert endings(target) == [(AskOutcome.LOADED, None)]


def test_nor_is_a_write_that_our_own_stuck_worker_holds_up():
    target = TargetDriver(kv_load_timeout=4)
    target.status()
    target.load()
    run(target, 5, answer=answering(target))
    assert endings(target) == [(AskOutcome.ASK_AGAIN, Reason.STALLED)]


# The source's engine, as the target sees it.


@pytest.mark.parametrize("stage", [wire.Stage.QUEUED, wire.Stage.ADMITTED])
def test_a_prefill_may_take_any_number_of_steps_but_no_step_beyond_the_timeout(stage):
    target = TargetDriver()
    if stage is wire.Stage.ADMITTED:
        target.load()
    run(target, 100, stepping=True, answer=answering(target, ready_tokens=0, stage=stage, step_s=29))
    assert endings(target) == []
    run(target, 106, stepping=True, answer=answering(target, ready_tokens=0, stage=stage, step_s=30))
    assert endings(target) == [(AskOutcome.MISSED, Reason.TIMEOUT)]


def test_a_stuck_source_still_serves_what_it_has_finished():
    target = TargetDriver()
    target.status(step_s=100)
    assert endings(target) == []


@pytest.mark.parametrize(("version", "reason"), [(1, Reason.TIMEOUT), (None, Reason.UNREACHABLE)])
def test_only_the_first_requests_wait_for_a_frozen_source(version, reason):
    target = TargetDriver(version)
    run(target, 20, stepping=True)
    target.ask(1)
    run(target, 30, stepping=True)
    assert endings(target) == [(AskOutcome.MISSED, reason)] * 2
    for ask, at in enumerate((30, 31, 100, 500), start=2):
        run(target, at, stepping=True)
        target.ask(ask)
        assert endings(target) == [(AskOutcome.MISSED, Reason.PEER_STALLED)]

    target.tick(501)
    target.now, session = 501.01, target.take(wire.Hello)[-1].session
    target.hear(wire.Alive(session))
    target.ask(9)
    target.hear(wire.Welcome(session, 1, info("a" * 12), FREE_DESCRIPTORS, 30))
    assert (endings(target), target.take(wire.Announce)[-1].ask) == ([], 9)


def test_nor_do_later_ones_wait_for_a_source_that_greets_back_and_never_finishes_pairing():
    target, greeted = TargetDriver(None), set()

    def answer():
        for session in {hello.session for hello in target.take(wire.Hello)} - greeted:
            greeted.add(session)
            target.hear(wire.Alive(session))

    run(target, 31, stepping=True, answer=answer)
    assert endings(target) == [(AskOutcome.MISSED, Reason.TIMEOUT)]
    for ask, at in enumerate((32, 70, 200), start=1):
        run(target, at, stepping=True, answer=answer)
        target.ask(ask)
        assert endings(target) == [(AskOutcome.MISSED, Reason.PEER_STALLED)]


def test_a_frozen_source_gives_its_place_to_a_new_one(monkeypatch):
    monkeypatch.setattr(wire, "MAX_PEERS", 1)
    target = TargetDriver()
    run(target, 40, stepping=True)
    target.output.clear()
    target.command(commands.OpenAsk(1, "r", Ticket(ADDRESS._replace(port=1)), PROMPT, 128, None))
    assert (endings(target), len(target.take(wire.Hello))) == ([], 1)


def test_a_frozen_source_that_nobody_wants_is_forgotten():
    target = TargetDriver()
    run(target, 640, stepping=True)
    assert len(target.controller.as_target.sources) == 0


# The source's engine.


def renewing(source):
    return lambda: source.hear(wire.Renew("s", tuple(source.controller.as_source.targets.get("s").leases)))


def test_an_early_ask_waits_out_the_step_that_its_prefill_leg_is_behind():
    source = SourceDriver()
    source.lease(prompt=OTHER, hold="")
    source.command(commands.Arrived("r", OTHER, 128, None))
    run(source, 29, answer=renewing(source))
    assert source.take(wire.Status)[-1].step_s == 28.5
    source.hold("own", OTHER)
    source.command(commands.Accepted("r"))
    run(source, 31, answer=renewing(source))
    status = source.take(wire.Status)[-1]
    assert (status.is_complete, status.step_s, source.take(wire.Miss)) == (True, 0, [])


@pytest.mark.parametrize(("evictable", "released"), [(False, 0), (True, 1)])
def test_a_stalled_targets_hold_needs_no_grace_period(evictable, released):
    source = SourceDriver()
    source.lease()
    source.hear(wire.Close("s", 0, keep=True, evictable=evictable))
    source.command(commands.EvictHolds(down_to_blocks=0))
    assert len(source.take(commands.HoldReleased)) == released


def test_nothing_is_evicted_while_a_target_with_requests_is_still_pairing():
    source = SourceDriver()
    for now, has_asks, released in ((5, True, 0), (6.9, False, 0), (7, False, 1)):
        source.tick(now)
        source.hear(wire.Hello("new", wire.VERSIONS, info("c"), has_asks))
        source.command(commands.EvictHolds(down_to_blocks=0))
        assert len(source.take(commands.HoldReleased)) == released


# Our own bugs.


def test_a_command_that_raises_leaves_no_request_waiting():
    broken = Prompt([object()])
    source, target = SourceDriver(), idle_target()
    with pytest.raises(TypeError):
        source.command(commands.AddHold("broken", broken, 1))
    with pytest.raises(TypeError):
        target.command(commands.OpenAsk(1, "r", Ticket(ADDRESS), broken, 1, None))
    assert source.take(commands.HoldReleased) == [commands.HoldReleased("broken", Reason.INTERNAL)]
    assert endings(target) == [(AskOutcome.MISSED, Reason.INTERNAL)]


def test_an_unknown_fence_loses_none_after_it():
    target = TargetDriver()
    target.status()
    target.command(commands.LoadBlocks(0, 5, 0, 128, [list(range(1, 9))]))
    target.report(orders.FencesPassed((4, 5)))
    assert target.take(wire.Grant)


def test_a_timer_whose_handler_raises_comes_again():
    timers = Timers()
    for at in range(1000):  # Moving one leaves no trail.
        timers.start("moved", 1000 - at)
    assert len(timers._heap) < 100
    assert next(timers.due(5, again_s=1)) == "moved"
    assert (list(timers.due(5.9, again_s=1)), list(timers.due(6, again_s=1))) == ([], ["moved"])


# What it costs.


def test_the_sources_work_does_not_grow_with_its_holds_and_leases():
    def cost(size):
        source = SourceDriver()
        for number in range(size):
            source.hold(f"kept {number}", Prompt([number] * 129))
            source.hold(f"leased {number}", Prompt([-number - 1] * 129))
            source.lease(2 * number, Prompt([-number - 1] * 129), hold="")
            source.lease(2 * number + 1, Prompt([number, 0, 1]), hold="")
        source.tick(3)

        def work():
            source.controller.tick(3.1)
            source.command(commands.EvictHolds(source.controller.as_source.holds.block_count - 1))
            source.hold("one more", OTHER)

        return lines_run(work)

    assert cost(500) == cost(5)


def test_the_targets_work_does_not_grow_with_its_asks():
    def cost(size):
        target = TargetDriver()
        for ask in range(1, size):
            target.ask(ask)
            target.status(ask, ready_tokens=0, stage=wire.Stage.QUEUED)
        target.tick(1)
        target.status()
        target.load()
        (grant,) = target.take(wire.Grant)
        return lines_run(lambda: (target.tick(1.1), target.complete(grant)))

    assert cost(500) == cost(5)
