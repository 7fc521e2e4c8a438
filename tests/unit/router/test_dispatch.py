"""The two legs of a request: what they carry, when they leave, and what happens when one fails."""

import contextlib
import http.client
import json

import openai
import pytest

from nixl_connector.router import health
from tests.unit.router.mocks import HELLO, TEXT, WORDS, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on the Completions API.
every_api = pytest.mark.parametrize(
    ("api", "stream"),
    [(api, stream) for api in ("completions", "chat", "responses") for stream in (False, True)],
)
EARLY = {
    "remote_engine_id": "p0",
    "remote_host": "127.0.0.1",
    "remote_port": 5600,
    "remote_signature": "signed",
    "do_remote_prefill": True,
}


@every_api
def test_the_first_request_carries_the_whole_ticket(rig, api, stream):
    assert rig.start().ask(api, stream) == TEXT
    (prefill,), (decode,) = rig.p.seen, rig.d.seen
    assert prefill.params == {"do_remote_decode": True}
    assert prefill.body["stream"] is False
    assert prefill.body["max_output_tokens" if api == "responses" else "max_tokens"] == 1
    assert decode.params == rig.p.ticket(prefill)
    assert decode.body["stream"] is stream
    assert prefill.headers["Authorization"] == decode.headers["Authorization"] == "Bearer key"
    assert prefill.headers["X-Request-Id"] == decode.headers["X-Request-Id"]


def test_only_the_prefill_leg_is_cut_to_one_token(rig):
    limits = {"max_completion_tokens": 50, "min_tokens": 20, "stream_options": {"include_usage": True}}
    list(rig.start().chat(stream=True, seed=2**63 - 1, extra_body=limits))
    assert not limits.keys() & rig.p.seen[0].body.keys()
    assert rig.d.seen[0].body.items() >= {**limits, "seed": 2**63 - 1}.items()
    assert "max_tokens" not in rig.d.seen[0].body


def test_later_requests_reach_decode_while_prefill_is_still_working(rig, background):
    rig.start().warm()
    rig.p.gates.add("answer"), rig.d.gates.add("answer")
    answer = background(rig.ask, "chat", False)
    eventually(lambda: rig.p.seen and rig.d.seen)
    assert rig.d.seen[0].params == EARLY
    rig.p.gates.clear(), rig.d.gates.clear()
    assert answer.result() == TEXT


def test_sequential_dispatch_never_sends_early(rig):
    rig.start("--dispatch", "Sequential").warm().chat()
    assert rig.d.seen[0].params == rig.p.ticket(rig.p.seen[0])


def test_engines_with_the_built_in_connector_are_served_sequentially(rig):
    rig.start().p.block_ids = [[4, 5]]
    rig.warm().chat()
    assert rig.d.seen[0].params == rig.p.ticket(rig.p.seen[0])


def test_the_address_is_refreshed_even_from_an_answer_that_comes_last(rig):
    rig.start().warm()
    rig.p.signature = None
    rig.p.gates.add("answer")
    rig.chat()
    rig.p.gates.clear()
    eventually(lambda: rig.legs_in_flight() == 0)
    rig.chat()
    assert rig.d.seen[1].params == {key: value for key, value in EARLY.items() if key != "remote_signature"}


def test_a_decode_leg_sent_to_a_stale_address_is_corrected_at_once(rig, background):
    rig.start().warm().p.name = "p0-restarted"
    rig.p.gates.add("answer"), rig.d.gates.add("answer")
    answer = background(rig.ask, "chat", False)
    eventually(lambda: rig.d.seen)
    rig.p.gates.clear()
    eventually(lambda: len(rig.d.seen) == 2 and rig.d.seen[0].hung_up)
    rig.d.gates.clear()
    assert answer.result() == TEXT
    assert [seen.params["remote_engine_id"] for seen in rig.d.seen] == ["p0", "p0-restarted"]


def test_a_prefill_leg_that_is_no_longer_needed_is_dropped(rig):
    rig.start().warm().p.gates.add("answer")
    assert rig.ask("chat", False) == TEXT
    eventually(lambda: rig.p.seen and rig.p.seen[0].hung_up)


def test_tokens_are_not_buffered(rig):
    rig.start().d.gates.add("second token")
    chunks = iter(rig.chat(stream=True))
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", WORDS[0]]
    rig.d.gates.clear()
    assert [chunk.choices[0].delta.content for chunk in chunks] == WORDS[1:]


@pytest.mark.parametrize("fault", [500, 429, "drop", "no ticket"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_prefill_leg_does_not_keep_the_client_waiting(rig, background, fault, stream):
    rig.start().warm()
    rig.p.faults = [fault]
    rig.p.gates.add("answer"), rig.d.gates.add("answer")
    answer = background(rig.ask, "chat", stream)
    eventually(lambda: rig.d.seen)
    rig.p.gates.clear()
    eventually(lambda: len(rig.d.seen) == 2 and rig.d.seen[0].hung_up)
    rig.d.gates.clear()
    assert answer.result() == TEXT
    assert [seen.params for seen in rig.d.seen] == [EARLY, None]


def test_a_failed_prefill_leg_moves_to_one_other_engine(rig):
    rig.start("--dispatch", "sequential", prefill=3)
    rig.p.faults = [500]
    rig.chat()
    assert rig.order == ["p0", "p1", "d0"]
    assert rig.d.seen[0].params["remote_engine_id"] == "p1"
    for engine in rig.ps:
        engine.faults = [500]
    rig.chat()
    assert rig.order[3:] == ["p2", "p0", "d0"]
    assert rig.d.seen[1].params is None


def test_a_4xx_from_prefill_is_the_clients(rig, background):
    rig.start(prefill=2).warm()
    rig.p.faults = [400]
    rig.p.gates.add("answer"), rig.d.gates.add("answer")
    answer = background(rig.chat)
    eventually(lambda: rig.d.seen)
    rig.p.gates.clear()
    with pytest.raises(openai.BadRequestError, match="from p0"):
        answer.result()
    eventually(lambda: rig.d.seen[0].hung_up)
    assert sorted(rig.order) == ["d0", "p0"]


@every_api
def test_a_failed_load_is_hidden_from_the_client(rig, api, stream):
    rig.start().warm().d.faults = ["load fails", "load fails"]
    assert rig.ask(api, stream) == TEXT
    (prefill,) = rig.p.seen
    assert [seen.params for seen in rig.d.seen] == [EARLY, rig.p.ticket(prefill), None]


def test_a_prefill_that_decode_gave_up_on_is_still_used(rig, background):
    rig.start().warm().d.faults = ["load fails"]
    rig.p.gates.add("answer")
    answer = background(rig.ask, "chat", True)
    eventually(lambda: rig.p.seen and rig.d.seen and rig.legs_in_flight() == 1)
    rig.p.gates.clear()
    assert answer.result() == TEXT
    assert [seen.params for seen in rig.d.seen] == [EARLY, rig.p.ticket(rig.p.seen[0])]


def test_a_request_that_keeps_failing_stays_on_one_decode_engine(rig):
    rig.start(decode=2).warm()
    for engine in rig.ds:
        engine.faults = [500] * 9
    with pytest.raises(openai.InternalServerError, match="from d1"):
        rig.chat()
    assert [len(engine.seen) for engine in rig.ds] == [0, 3]


def test_a_request_that_loses_decode_engines_moves_only_once(rig):
    rig.start(decode=3)
    for engine in rig.ds:
        engine.faults = ["drop"]
    with pytest.raises(openai.InternalServerError, match="decode engine failed") as failure:
        rig.chat()
    assert sum(len(engine.seen) for engine in rig.ds) == 2
    assert failure.value.status_code == 502
    assert "127.0.0.1" not in str(failure.value)


def test_a_stream_that_breaks_ends_in_an_error(rig):
    rig.start().d.gates.add("second token")
    chunks = iter(rig.chat(stream=True))
    next(chunks)
    rig.stop(rig.d)
    with pytest.raises(openai.APIError, match="decode engine failed"):
        list(chunks)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("gate", ["answer", "second token"])
def test_a_hang_up_reaches_both_legs(rig, stream, gate):
    rig.start().warm()
    rig.p.gates.add("answer"), rig.d.gates.add(gate if stream else "answer")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", rig.port)) as client:
        client.request("POST", "/v1/chat/completions", json.dumps({"messages": HELLO, "stream": stream}))
        eventually(lambda: rig.p.seen and rig.d.seen)
        if stream and gate == "second token":
            client.getresponse().close()
    eventually(lambda: rig.p.seen[0].hung_up and rig.d.seen[0].hung_up)


def test_service_goes_on_while_prefill_is_down_and_uses_it_again_after(rig):
    rig.start().warm().stop(rig.p)
    assert rig.ask("chat", True) == TEXT
    eventually(lambda: rig.http("/health")[1]["prefill"] == {"healthy": 0, "total": 1})
    assert rig.http("/health")[0] == 200
    rig.chat()
    assert rig.d.seen[-1].params is None
    rig.p.signature = "after the restart"
    rig.call(rig.p.start())
    rig.chat()
    assert rig.d.seen[-1].params == rig.p.ticket(rig.p.seen[-1])


def test_requests_leave_an_engine_that_has_frozen(rig, monkeypatch):
    rig.start()
    monkeypatch.setattr(health, "PROBE_TIMEOUT_S", 0.5)
    monkeypatch.setattr(health, "GIVE_UP_AFTER_S", 0.1)
    rig.p.gates |= {"answer", "health"}
    assert [rig.ask("chat", False) for _ in range(2)] == [TEXT, TEXT]
    assert rig.order == ["p0", "d0", "d0"]


def test_without_a_decode_engine_the_router_is_unhealthy(rig):
    rig.start().stop(rig.d)
    eventually(lambda: rig.http("/health")[0] == 503)
    with pytest.raises(openai.InternalServerError, match="Connection refused"):
        rig.chat()


def test_the_least_loaded_engine_gets_the_request(rig):
    rig.start(decode=2).d.gates.add("second token")
    with rig.chat(stream=True):
        for _ in range(3):
            rig.chat()
    assert [len(engine.seen) for engine in rig.ds] == [1, 3]


def test_ranks_are_found_and_pinned_each_with_its_own_address(rig):
    rig.start(dp_size=2).warm()
    for _ in range(4):
        rig.chat(extra_headers={"X-data-parallel-rank": "7"})
        eventually(lambda: rig.legs_in_flight() == 0)
    for engine in (rig.p, rig.d):
        assert [seen.headers.getall("X-data-parallel-rank") for seen in engine.seen] == [["0"], ["1"]] * 2
    assert [seen.params["remote_port"] for seen in rig.d.seen] == [5600, 5601] * 2
    assert all(seen.sent_early for seen in rig.d.seen)
    rig.ask("responses", False)
    assert not rig.d.seen[-1].sent_early


@pytest.mark.parametrize(("options", "concurrent"), [((), False), (("--prefill-dp-size", "2"), True)])
def test_ranks_that_cannot_be_counted_go_sequentially(rig, options, concurrent):
    rig.start(*options, dp_size=2, prepare=lambda engine: setattr(engine, "publishes_ranks", False)).warm()
    rig.chat()
    assert rig.d.seen[0].sent_early is concurrent


@pytest.mark.parametrize(
    "option", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}, {"use_beam_search": True}]
)
def test_prefill_is_skipped_where_decode_would_compute_the_prompt_anyway(rig, option):
    assert rig.start().http("/v1/completions", {"prompt": "Hello", **option})[0] == 200
    assert rig.order == ["d0"]
