"""Engines that fail fast, hang or shut down, beside ones that work."""

import contextlib
import errno
import http.client
import itertools
import json
import socket
import threading

import openai
import pytest

from nixl_connector.router import engine as engines
from nixl_connector.router import health
from tests.unit.router import mocks
from tests.unit.router.mocks import HELLO, TEXT, eventually

pytestmark = pytest.mark.slow
ALWAYS = 1000
STUCK_SOON = ("--stuck-timeout", "0.45")


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(engines, "FIRST_TRIAL_S", 3600)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", [500, 503, 429, 404, 401, "drop", "load fails", "abort"])
def test_a_decode_engine_that_fails_fast_costs_no_request_and_is_left_out(routed, no_trials, fault, stream):
    routed.start(decode=2).d.faults = [fault] * ALWAYS
    for _ in range(10):
        eventually(lambda: routed.state_of(routed.d) != "down")  # A dropped connection costs it one probe.
        assert routed.ask("chat", stream) == TEXT
    assert len(routed.d.seen) == engines.MAX_FAILURES_IN_A_ROW
    assert all(seen.params for seen in routed.ds[1].seen)
    assert [routed.state_of(engine) for engine in routed.engines] == ["up", "failing", "up"]
    assert routed.metric("retries_total", side="decode") == len(routed.d.seen)
    assert routed.metric("engine_failures_total", url=routed.d.url) == len(routed.d.seen)
    assert routed.http("/health") == (
        200,
        {"prefill": {"healthy": 1, "total": 1}, "decode": {"healthy": 1, "total": 2}},
    )


@pytest.mark.parametrize("fault", [500, 404, "no ticket"])
def test_so_is_a_prefill_engine(routed, no_trials, fault):
    routed.start("--dispatch", "sequential", prefill=2).p.faults = [fault] * ALWAYS
    for _ in range(10):
        routed.chat()
    assert (len(routed.p.seen), routed.state_of(routed.p)) == (engines.MAX_FAILURES_IN_A_ROW, "failing")
    assert [seen.params["remote_engine_id"] for seen in routed.d.seen] == ["p1"] * 10


def test_a_prefill_engine_whose_kv_cannot_be_loaded_is_left_out_and_its_partner_cleared(routed, monkeypatch):
    monkeypatch.setattr(engines, "FIRST_TRIAL_S", 0.05)
    routed.start("--dispatch", "sequential", prefill=2, decode=2)
    for engine in routed.ds:
        engine.fault_for = lambda seen: "load fails" if seen.params["remote_engine_id"] == "p0" else None
    expected = ["failing", "up", "up", "up"]
    eventually(lambda: routed.chat() and [routed.state_of(engine) for engine in routed.engines] == expected)
    assert routed.metric("without_prefill_total") == 0


@pytest.mark.parametrize("side", ["p", "d"])
def test_a_failing_engine_is_tried_again_until_it_works(routed, monkeypatch, side):
    monkeypatch.setattr(engines, "FIRST_TRIAL_S", 0.02)
    routed.start("--dispatch", "sequential", prefill=2, decode=2)
    bad = getattr(routed, side)
    bad.faults = [503] * (engines.MAX_FAILURES_IN_A_ROW + 2)
    eventually(lambda: routed.chat() and not bad.faults)
    assert routed.state_of(bad) == "failing"
    eventually(lambda: routed.chat() and routed.state_of(bad) == "up")


def test_trials_grow_rarer():
    failures = engines.Failures()
    for _ in range(engines.MAX_FAILURES_IN_A_ROW):
        failures.add(at=0)
    assert [now for now in range(100) if failures.take_trial(now)] == [1, 3, 7, 15, 31, 61, 91]


def test_an_answer_to_an_older_request_does_not_clear_an_engine():
    engine = engines.Engine("decode", "http://d", None)
    engine.mark_up(None)
    for now in (10, 11, 12):
        engine.note_failure(now, "it answered 500")
    engine.note_success(sent_at=9)
    assert engine.state == "failing"
    engine.note_success(sent_at=13)
    assert engine.state == "up"


def test_failures_between_long_answers_are_not_in_a_row():
    failures = engines.Failures()
    for now in range(60, 100):
        failures.add(now)
        failures.note_success(sent_at=now - 60)
        assert not failures.are_too_many


def test_failures_that_come_to_light_after_a_recovery_are_ignored():
    failures = engines.Failures()
    failures.note_success(sent_at=20)
    for at in (10, 11, 12):
        failures.add(at)
    assert not failures.are_too_many


def test_retries_keep_away_from_engines_that_have_just_failed_others(routed):
    """Half of a large fleet shuts down at once, and no engine is left out yet."""
    routed.start(decode=12).warm()
    for engine in routed.ds[:8]:
        engine.faults = [500] * ALWAYS
    statuses = [routed.http("/v1/completions", {})[0] for _ in range(12)]
    assert statuses[1:] == [200] * 11


def test_a_decode_engine_comes_back_while_prefill_is_down(routed, monkeypatch):
    monkeypatch.setattr(engines, "FIRST_TRIAL_S", 0.02)
    routed.start(decode=2).stop(routed.p)
    routed.d.faults = [503] * engines.MAX_FAILURES_IN_A_ROW
    eventually(lambda: routed.chat() and not routed.d.faults)
    eventually(lambda: routed.chat() and routed.state_of(routed.d) == "up")
    assert routed.metric("without_prefill_total", reason="prefill_failed") == 0


def test_a_decode_engine_without_metrics_is_not_stuck_by_answers_that_it_does_not_stream(routed, background):
    routed.start(*STUCK_SOON, decode=2, prepare=lambda engine: setattr(engine, "publishes_ranks", False))
    routed.d.gates |= {"answer", "probe"}
    answer = background(routed.ask, "chat", False)
    with pytest.raises(TimeoutError):
        answer.result(timeout=1)
    routed.d.gates.clear()
    assert (answer.result(), routed.ds[1].seen) == (TEXT, [])


def test_a_refused_key_is_not_the_one_that_probes(routed):
    routed.start(*STUCK_SOON, decode=2).d.faults = routed.ds[1].faults = [401, 401]
    assert routed.http("/v1/completions", {}, {"Authorization": "Bearer wrong"})[0] == 401
    routed.d.gates |= {"answer", "probe"}
    routed.chat()
    assert routed.d.probes[0].headers["Authorization"] == "Bearer key"


def test_a_page_of_metrics_that_lacks_the_ranks_does_not_lose_them():
    engine = engines.Engine("decode", "http://d", None)
    engine.mark_up(2), engine.mark_up(None)
    assert len(engine.ranks) == 2


@pytest.mark.parametrize("status", [401, 404, 500])
def test_a_client_that_every_engine_refuses_harms_none(routed, caplog, status):
    routed.start(prefill=2, decode=2).warm()
    for engine in routed.engines:
        engine.fault_for = lambda seen: status if seen.body["model"] == "wrong" else None
    for _ in range(5):
        assert routed.http("/v1/completions", {"model": "wrong"})[0] == status
    assert routed.metric("engine_failures_total") == routed.metric("without_prefill_total") == 0
    if status == 500:  # As for an image that cannot be fetched.
        return
    assert "WARNING" not in caplog.text
    routed.chat()
    assert [seen.sent_early for engine in routed.ds for seen in engine.seen if seen.body["model"] == "m"] == [
        True
    ]


def test_the_last_engine_is_used_though_it_is_failing(routed, no_trials):
    routed.start().d.faults = [503] * engines.MAX_FAILURES_IN_A_ROW
    while routed.d.faults:
        assert routed.http("/v1/completions", {})[0] == 503
    assert (routed.state_of(routed.d), routed.http("/health")[0]) == ("failing", 200)
    routed.chat()
    assert routed.state_of(routed.d) == "up"


def test_an_unfinished_prefill_serves_the_next_decode_engine(routed):
    routed.start(decode=2).warm().p.gates.add("answer")
    routed.ds[1].faults = [500]
    routed.chat()
    eventually(lambda: routed.p.seen)
    assert [len(engine.seen) for engine in routed.engines] == [1, 1, 1]
    assert routed.d.seen[0].sent_early


@pytest.mark.parametrize(("path", "is_paused"), [("/v1/completions", True), ("/inference/v1/generate", None)])
def test_an_abort_that_a_trainer_may_have_asked_for_reaches_the_client(routed, path, is_paused):
    routed.start(decode=2).d.faults, routed.d.is_paused = ["abort"], is_paused
    assert routed.http(path, {})[1]["choices"][0]["finish_reason"] == "abort"
    assert not routed.ds[1].seen


def test_other_routes_move_too_but_prove_nothing_about_an_engine(routed):
    routed.start(decode=2).d.faults = [500]
    assert routed.client.models.with_raw_response.list().headers["X-Engine"] == "d1"
    assert routed.metric("engine_failures_total") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("side", ["p", "d"])
def test_requests_leave_a_stuck_core_behind_a_good_health(routed, side, stream):
    routed.start(*STUCK_SOON, "--dispatch", "sequential", prefill=2, decode=2)
    stuck = getattr(routed, side)
    stuck.gates |= {"answer", "probe"}
    assert [routed.ask("chat", stream) for _ in range(3)] == [TEXT] * 3
    assert (len(stuck.seen), routed.state_of(stuck)) == (1, "stuck")
    assert stuck.probes[0].headers["Authorization"] == "Bearer key"
    stuck.gates.clear()
    eventually(lambda: routed.state_of(stuck) == "up")


def test_a_stuck_prefill_that_decode_has_given_up_on_ends_the_wait(routed):
    routed.start(*STUCK_SOON).warm().d.faults = ["load fails"]
    routed.p.gates |= {"answer", "probe"}
    assert routed.ask("chat", True) == TEXT
    assert routed.metric("without_prefill_total", reason="no_prefill_engine") == 1


def test_clients_that_hang_up_do_not_hide_a_stuck_core(routed):
    routed.start(*STUCK_SOON).d.gates |= {"answer", "probe"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", routed.port)) as client:
        client.request("POST", "/v1/chat/completions", json.dumps({"messages": HELLO, "stream": True}))
        eventually(lambda: routed.d.seen)
    eventually(lambda: routed.state_of(routed.d) == "stuck")
    assert routed.http("/health")[0] == 503
    assert routed.metric("requests_total", status="499") == 1


def test_one_stuck_rank_leaves_the_other_in_use(routed):
    routed.start(*STUCK_SOON, "--dispatch", "sequential", dp_size=2).chat()
    routed.p.steps = itertools.count()  # Those of rank 0.
    routed.p.gates |= {"answer", "probe"}
    routed.chat()
    routed.p.gates.remove("answer")
    routed.chat(), routed.chat()
    assert [seen.headers["X-data-parallel-rank"] for seen in routed.p.seen] == ["0", "1", "0", "0"]


@pytest.mark.parametrize("sign", ["metrics", "a token", "paused"])
def test_an_engine_that_shows_life_keeps_a_long_request(routed, background, sign):
    routed.start("--stuck-timeout", "1.8", decode=2)
    routed.d.gates |= {"answer"} if sign == "a token" else {"answer", "probe"}
    routed.d.steps = itertools.count() if sign == "metrics" else None
    routed.d.is_paused = sign == "paused"
    answer = background(routed.ask, "chat", False)
    eventually(lambda: routed.d.seen)
    rank = routed.router.fleet.decode.engines[0].ranks[0]
    since = rank.quiet_since
    eventually(lambda: rank.quiet_since > since + 1.8)
    routed.d.gates.clear()
    assert (answer.result(), len(routed.d.seen), routed.ds[1].seen) == (TEXT, 1, [])
    assert bool(routed.d.probes) is (sign == "a token")


@pytest.mark.parametrize("gate", ["answer", "second token"])
def test_what_cannot_move_from_a_stuck_core_waits_longer_and_then_fails(
    routed, background, monkeypatch, gate
):
    routed.start(*STUCK_SOON, decode=1 if gate == "answer" else 2).d.gates |= {gate, "probe"}
    answer = background(routed.ask, "chat", True)
    eventually(lambda: routed.state_of(routed.d) == "stuck")
    with pytest.raises(TimeoutError):
        answer.result(timeout=0.2)
    monkeypatch.setattr(health, "GIVE_UP_ON_STUCK_AFTER_S", 0)
    with pytest.raises(openai.APIError, match="makes no progress"):
        answer.result()


def test_requests_leave_an_engine_that_has_stopped_listening_but_keeps_them_open(
    routed, background, monkeypatch
):
    """As vLLM can after SIGTERM."""
    monkeypatch.setattr(health, "MOVE_FROM_CLOSED_AFTER_S", 0.1)
    routed.start(prefill=2).p.gates.add("answer")
    answer = background(routed.ask, "chat", True)
    eventually(lambda: routed.p.seen)
    routed.stop_listening(routed.p)
    assert answer.result() == TEXT
    assert routed.d.seen[0].params["remote_engine_id"] == "p1"
    assert routed.metric("retries_total", side="prefill", reason="lost") == 1


def test_every_wait_ends_at_the_request_timeout(routed):
    routed.start("--request-timeout", "1s").d.gates |= {"answer", "second token"}
    assert routed.http("/v1/models")[0] == 504
    routed.d.gates.remove("answer")
    with pytest.raises(openai.APIError, match="no answer in 1 s"):
        list(routed.chat(stream=True))
    assert routed.state_of(routed.d) == "up"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped(routed, monkeypatch, stream):
    monkeypatch.setattr(mocks, "WORDS", ["x" * 2**22] * 8)  # More than the sockets' buffers hold.
    monkeypatch.setattr(mocks, "TEXT", "x" * 2**23)
    routed.start("--request-timeout", "2")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", routed.port)) as client:
        client.request("POST", "/v1/completions", json.dumps({"stream": stream, "prompt_logprobs": 0}))
        eventually(lambda: routed.d.seen)
        routed.wait_for("requests_in_flight", 0)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            client.getresponse().read()
    assert routed.metric("cut_streams_total") == 0


def test_the_routers_own_lack_of_descriptors_is_not_laid_to_engines(routed, monkeypatch):
    routed.start()
    tries = []

    class Exhausted(socket.socket):
        def __init__(self, *args, fileno=None, **options):
            if fileno is None and threading.current_thread() is routed.thread:
                tries.append(None)
                raise OSError(errno.EMFILE, "Too many open files")
            super().__init__(*args, fileno=fileno, **options)

    monkeypatch.setattr(socket, "socket", Exhausted)
    eventually(lambda: len(tries) > 6)  # Probes.
    states = [routed.state_of(engine) for engine in routed.engines]
    status, answer = routed.http("/v1/completions", {})
    assert (status, answer["error"]["message"]) == (
        503,
        "The router cannot open a connection: Too many open files.",
    )
    assert (states, routed.metric("engine_failures_total")) == (["up", "up"], 0)
