from dataclasses import replace

import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.commands import (
    AskEnded,
    AskOutcome,
    CancelAsk,
    KVAvailable,
    LoadBlocks,
    OpenAsk,
    QuarantineShrunk,
)
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.recv_set import LoadResult, RecvSet, RecvSpec
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.handoff.ticket import NO_HOLD, Ticket
from nixl_connector.trust import Address
from tests.unit.handoff.scheduling import Recorder

TICKET = Ticket(Address("127.0.0.1", 5600), "", "hold", prompt_tokens=70)
TABLES = [[11, 12, 13, 14, 15]]


def asking(ticket=TICKET, required=False, **spec):
    recorder = Recorder()
    recvs = RecvSet(recorder, recorder.post, recorder.stats, Weights("", "engine"))
    recvs.add("r", RecvSpec(Prompt(range(70)), 69, required, **spec), ticket)
    return recvs, recorder


def loading(**options):
    recvs, recorder = asking(**options)
    recvs.load("r", recvs.match("r", 16), TABLES, {}, 1)
    return recvs, recorder


def test_a_load_starts_on_the_tickets_word_and_is_reported_once():
    recvs, recorder = loading()
    assert recorder.posted(LoadBlocks) == [LoadBlocks(ask=0, fence=1, start=16, end=69, tables=TABLES)]
    recvs.take_event(AskEnded(0, AskOutcome.LOADED), 0)
    assert [recvs.take_results(*LoadResult) for _ in range(2)] == [{"r": LoadResult.LOADED}, {}]
    assert (recvs.requests, recvs.is_active, recvs.match("r", 0)) == ({}, False, 0)


@pytest.mark.parametrize("ticket", [replace(TICKET, hold=""), replace(TICKET, prompt_tokens=90)])
@pytest.mark.parametrize(("offered", "matched"), [(64, 48), (16, 0), (10**9, 53)])
def test_other_tickets_wait_for_the_sources_word(ticket, offered, matched):
    recvs, _ = asking(ticket)
    assert recvs.match("r", 16) is None
    recvs.take_event(KVAvailable(0, offered, ""), 0)
    assert recvs.match("r", 16) == matched


def test_a_request_awaits_the_control_thread_only_when_no_step_could_move_it_on():
    recvs, _ = asking(replace(TICKET, hold=""))
    steps = [
        lambda: None,  # Its own prefix cache may yet have it all.
        lambda: recvs.match("r", 16),
        lambda: recvs.take_event(KVAvailable(0, 69, ""), 0),
        lambda: recvs.load("r", recvs.match("r", 16), TABLES, {}, 1),
        lambda: recvs.take_event(AskEnded(0, AskOutcome.ASK_AGAIN), 0),
        lambda: recvs.take_results(*LoadResult),
    ]
    assert [(step(), recvs.awaiting_peers)[1] for step in steps] == [0, 1, 0, 1, 0, 0]


def test_too_few_tokens_are_not_worth_a_load():
    recvs, _ = asking(least_tokens=22)
    assert [recvs.match("r", local) for local in (47, 48)] == [22, 0]


@pytest.mark.parametrize(
    ("required", "reason", "report"),
    [
        (False, Reason.TIMEOUT, LoadResult.RECOMPUTE),
        (True, Reason.TIMEOUT, LoadResult.FAILED),
        (True, Reason.RESET, LoadResult.RECOMPUTE),
        (True, Reason.WEIGHTS, LoadResult.RECOMPUTE),
        (True, Reason.EXPIRED, LoadResult.FAILED),
        (True, Reason.EVICTED, LoadResult.RECOMPUTE),
        (True, Reason.STALLED, LoadResult.RECOMPUTE),
        (True, Reason.PREEMPTED, LoadResult.RECOMPUTE),
        (True, Reason.OVERLOADED, LoadResult.RECOMPUTE),
    ],
)
def test_the_failure_policy(required, reason, report):
    recvs, recorder = loading(required=required)
    recvs.take_event(AskEnded(0, AskOutcome.MISSED, reason), 0)
    assert recvs.take_results(*LoadResult) == {"r": report}
    assert recorder.stats.samples["FALLBACKS"] == {reason.value: [1]}


def test_an_early_miss_is_failed_through_a_load_that_never_starts():
    recvs, recorder = asking(required=True)
    recvs.take_event(AskEnded(0, AskOutcome.MISSED, Reason.UNKNOWN), 0)
    assert recvs.load("r", recvs.match("r", 0), TABLES, {}, 1) is False
    assert (recvs.take_results(*LoadResult), recorder.posted(LoadBlocks)) == ({"r": LoadResult.FAILED}, [])


@pytest.mark.parametrize(("start", "reports"), [(asking, {}), (loading, {"r": LoadResult.RECOMPUTE})])
def test_an_abort_is_reported_only_if_vllm_has_allocated(start, reports):
    recvs, recorder = start()
    recvs.remove("r")
    assert (recorder.posted(CancelAsk), recvs.take_results(*LoadResult)) == ([CancelAsk(0)], {})
    recvs.take_event(AskEnded(0, AskOutcome.CANCELLED), 0)
    assert (recvs.take_results(*LoadResult), recvs.is_active) == (reports, False)


def test_a_reset_pins_every_block_until_the_control_thread_says_which_may_be_written():
    recvs, recorder = loading(required=True)
    recvs.discard_all(Reason.RESET, 0)
    assert (recvs.take_results(*LoadResult), recorder.pinned) == ({"r": LoadResult.RECOMPUTE}, TABLES[0])
    recvs.take_event(AskEnded(0, AskOutcome.CANCELLED, quarantined=(13,)), 0)
    assert (recvs.take_results(*LoadResult), recorder.pinned) == ({}, [13])
    recvs.take_event(QuarantineShrunk(0), 0)
    assert recorder.pinned == []


def test_a_reset_discards_a_load_that_vllm_has_not_heard_of():
    recvs, _ = loading()
    recvs.take_event(AskEnded(0, AskOutcome.LOADED), 0)
    recvs.discard_all(Reason.RESET, 0)
    assert recvs.take_results(*LoadResult) == {"r": LoadResult.RECOMPUTE}


def test_a_prefill_that_held_nothing_fails_no_request():
    recvs, recorder = asking(replace(TICKET, hold=NO_HOLD), required=True)
    recvs.take_event(AskEnded(0, AskOutcome.MISSED, Reason.UNKNOWN), 0)
    assert (recvs.match("r", 0), recorder.stats.samples["FALLBACKS"]) == (0, {"not_held": [1]})


def test_a_paused_engine_asks_again_when_it_resumes_and_for_the_weights_that_it_has_then():
    recvs, recorder = asking(any_weights=False)
    recvs.pause()
    recvs.take_event(AskEnded(0, AskOutcome.ASK_AGAIN, Reason.STALLED), 0)
    recvs._weights.relabel("new")
    assert (len(recorder.posted(OpenAsk)), recvs.match("r", 0)) == (1, None)
    recvs.resume()
    assert [ask.weights for ask in recorder.posted(OpenAsk)] == ["''", "'new'"]


def test_the_next_ask_knows_of_a_stall_whatever_ended_the_last():
    recvs, recorder = asking()
    recvs.take_event(AskEnded(0, AskOutcome.ASK_AGAIN, Reason.TIMEOUT, was_stalled=True), 0)
    assert [ask.was_stalled for ask in recorder.posted(OpenAsk)] == [False, True]


@pytest.mark.parametrize("reason", [Reason.PREEMPTED, Reason.TIMEOUT])
def test_a_request_asks_sixteen_times_at_most_and_misses_for_the_last_reason(reason):
    recvs, recorder = asking()
    for _ in range(20):
        recvs.take_event(AskEnded(recorder.posted(OpenAsk)[-1].ask, AskOutcome.ASK_AGAIN, reason), 0)
    assert (len(recorder.posted(OpenAsk)), recvs.match("r", 0), recvs.is_active) == (16, 0, False)
    assert recorder.stats.samples["FALLBACKS"] == {reason.value: [1]}
