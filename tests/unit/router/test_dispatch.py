"""The two legs of a request: what they carry, when they leave, and what happens when one fails."""

import contextlib
import http.client
import json
import re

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
def test_the_first_request_carries_the_whole_ticket(routed, api, stream):
    assert routed.start().ask(api, stream) == TEXT
    (prefill,), (decode,) = routed.p.seen, routed.d.seen
    assert prefill.params == {"do_remote_decode": True}
    assert prefill.body["stream"] is False
    assert prefill.body["max_output_tokens" if api == "responses" else "max_tokens"] == 1
    assert decode.params == routed.p.ticket(prefill)
    assert decode.body["stream"] is stream
    assert prefill.headers["Authorization"] == decode.headers["Authorization"] == "Bearer key"
    assert prefill.headers["X-Request-Id"] == decode.headers["X-Request-Id"]


def test_only_the_prefill_leg_is_cut_to_one_token(routed):
    limits = {"max_completion_tokens": 50, "min_tokens": 20, "stream_options": {"include_usage": True}}
    list(routed.start().chat(stream=True, seed=2**63 - 1, extra_body=limits))
    assert not limits.keys() & routed.p.seen[0].body.keys()
    assert routed.d.seen[0].body.items() >= {**limits, "seed": 2**63 - 1}.items()
    assert "max_tokens" not in routed.d.seen[0].body


def test_later_requests_reach_decode_while_prefill_is_still_working(routed, background):
    routed.start().warm()
    routed.p.gates.add("answer"), routed.d.gates.add("answer")
    answer = background(routed.ask, "chat", False)
    eventually(lambda: routed.p.seen and routed.d.seen)
    assert routed.d.seen[0].params == EARLY
    routed.p.gates.clear(), routed.d.gates.clear()
    assert answer.result() == TEXT


def test_sequential_dispatch_never_sends_early(routed):
    routed.start("--dispatch", "Sequential").warm().chat()
    assert routed.d.seen[0].params == routed.p.ticket(routed.p.seen[0])


def test_engines_with_the_built_in_connector_are_served_sequentially(routed):
    routed.start().p.block_ids = [[4, 5]]
    routed.warm().chat()
    assert routed.d.seen[0].params == routed.p.ticket(routed.p.seen[0])


def test_the_address_is_refreshed_even_from_an_answer_that_comes_last(routed):
    routed.start().warm()
    routed.p.signature = None
    routed.p.gates.add("answer")
    routed.chat()
    routed.p.gates.clear()
    eventually(lambda: routed.legs_in_flight() == 0)
    routed.chat()
    assert routed.d.seen[1].params == {
        key: value for key, value in EARLY.items() if key != "remote_signature"
    }


def test_a_decode_leg_sent_to_a_stale_address_is_corrected_at_once(routed, background):
    routed.start().warm().p.name = "p0-restarted"
    routed.p.gates.add("answer"), routed.d.gates.add("answer")
    answer = background(routed.ask, "chat", False)
    eventually(lambda: routed.d.seen)
    routed.p.gates.clear()
    eventually(lambda: len(routed.d.seen) == 2 and routed.d.seen[0].hung_up)
    routed.d.gates.clear()
    assert answer.result() == TEXT
    assert [seen.params["remote_engine_id"] for seen in routed.d.seen] == ["p0", "p0-restarted"]


def test_a_prefill_leg_that_is_no_longer_needed_is_dropped(routed):
    routed.start().warm().p.gates.add("answer")
    assert routed.ask("chat", False) == TEXT
    eventually(lambda: routed.p.seen and routed.p.seen[0].hung_up)


def test_tokens_are_not_buffered(routed):
    routed.start().d.gates.add("second token")
    chunks = iter(routed.chat(stream=True))
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", WORDS[0]]
    routed.d.gates.clear()
    assert [chunk.choices[0].delta.content for chunk in chunks] == WORDS[1:]


@pytest.mark.parametrize("fault", [500, 429, "drop", "no ticket"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_prefill_leg_does_not_keep_the_client_waiting(routed, background, fault, stream):
    routed.start().warm()
    routed.p.faults = [fault]
    routed.p.gates.add("answer"), routed.d.gates.add("answer")
    answer = background(routed.ask, "chat", stream)
    eventually(lambda: routed.d.seen)
    routed.p.gates.clear()
    eventually(lambda: len(routed.d.seen) == 2 and routed.d.seen[0].hung_up)
    routed.d.gates.clear()
    assert answer.result() == TEXT
    assert [seen.params for seen in routed.d.seen] == [EARLY, None]


def test_a_failed_prefill_leg_moves_to_one_other_engine(routed):
    routed.start("--dispatch", "sequential", prefill=3)
    routed.p.faults = [500]
    routed.chat()
    assert routed.order == ["p0", "p1", "d0"]
    assert routed.d.seen[0].params["remote_engine_id"] == "p1"
    for engine in routed.ps:
        engine.faults = [500]
    routed.chat()
    assert routed.order[3:] == ["p2", "p0", "d0"]
    assert routed.d.seen[1].params is None


def test_a_4xx_from_prefill_is_the_clients(routed, background):
    routed.start(prefill=2).warm()
    routed.p.faults = [400]
    routed.p.gates.add("answer"), routed.d.gates.add("answer")
    answer = background(routed.chat)
    eventually(lambda: routed.d.seen)
    routed.p.gates.clear()
    with pytest.raises(openai.BadRequestError, match="from p0"):
        answer.result()
    eventually(lambda: routed.d.seen[0].hung_up)
    assert sorted(routed.order) == ["d0", "p0"]


@every_api
def test_a_failed_load_is_hidden_from_the_client(routed, api, stream):
    routed.start().warm().d.faults = ["load fails", "load fails"]
    assert routed.ask(api, stream) == TEXT
    (prefill,) = routed.p.seen
    assert [seen.params for seen in routed.d.seen] == [EARLY, routed.p.ticket(prefill), None]


def test_a_prefill_that_decode_gave_up_on_is_still_used(routed, background):
    routed.start().warm().d.faults = ["load fails"]
    routed.p.gates.add("answer")
    answer = background(routed.ask, "chat", True)
    eventually(lambda: routed.p.seen and routed.d.seen and routed.legs_in_flight() == 1)
    routed.p.gates.clear()
    assert answer.result() == TEXT
    assert [seen.params for seen in routed.d.seen] == [EARLY, routed.p.ticket(routed.p.seen[0])]


@pytest.mark.parametrize(("fault", "legs"), [(500, 4), (503, 4), (404, 4), (400, 1)])
def test_a_request_that_fails_everywhere_is_sent_only_so_often(routed, fault, legs):
    routed.start("--dispatch", "sequential", decode=5)
    for engine in routed.ds:
        engine.faults = [fault]
    assert routed.http("/v1/completions", {"prompt": "Hello"})[0] == fault
    assert sum(len(engine.seen) for engine in routed.ds) == legs


def test_a_request_that_loses_decode_engines_moves_only_once(routed):
    routed.start(decode=3)
    for engine in routed.ds:
        engine.faults = ["drop"]
    with pytest.raises(openai.InternalServerError, match="decode engine failed") as failure:
        routed.chat()
    assert sum(len(engine.seen) for engine in routed.ds) == 2
    assert failure.value.status_code == 502
    assert "127.0.0.1" not in str(failure.value)


def test_a_stream_that_breaks_ends_in_an_error(routed):
    routed.start().d.gates.add("second token")
    chunks = iter(routed.chat(stream=True))
    next(chunks)
    routed.stop(routed.d)
    with pytest.raises(openai.APIError, match="decode engine failed"):
        list(chunks)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("gate", ["answer", "second token"])
def test_a_hang_up_reaches_both_legs(routed, stream, gate):
    routed.start().warm()
    routed.p.gates.add("answer"), routed.d.gates.add(gate if stream else "answer")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", routed.port)) as client:
        client.request("POST", "/v1/chat/completions", json.dumps({"messages": HELLO, "stream": stream}))
        eventually(lambda: routed.p.seen and routed.d.seen)
        if stream and gate == "second token":
            client.getresponse().close()
    eventually(lambda: routed.p.seen[0].hung_up and routed.d.seen[0].hung_up)


def test_service_goes_on_while_prefill_is_down_and_uses_it_again_after(routed):
    routed.start().warm().stop(routed.p)
    assert routed.ask("chat", True) == TEXT
    eventually(lambda: routed.http("/health")[1]["prefill"] == {"healthy": 0, "total": 1})
    assert routed.http("/health")[0] == 200
    routed.chat()
    assert routed.d.seen[-1].params is None
    routed.p.signature = "after the restart"
    routed.call(routed.p.start())
    routed.chat()
    assert routed.d.seen[-1].params == routed.p.ticket(routed.p.seen[-1])


def test_requests_leave_an_engine_that_has_frozen(routed, monkeypatch):
    routed.start()
    monkeypatch.setattr(health, "PROBE_TIMEOUT_S", 0.5)
    monkeypatch.setattr(health, "GIVE_UP_AFTER_S", 0.1)
    routed.p.gates |= {"answer", "health"}
    assert [routed.ask("chat", False) for _ in range(2)] == [TEXT, TEXT]
    assert routed.order == ["p0", "d0", "d0"]


def test_without_a_decode_engine_the_router_is_unhealthy(routed):
    routed.start().stop(routed.d)
    eventually(lambda: routed.http("/health")[0] == 503)
    with pytest.raises(openai.InternalServerError, match="Connection refused"):
        routed.chat()


def test_the_least_loaded_engine_gets_the_request(routed):
    routed.start(decode=2).d.gates.add("second token")
    with routed.chat(stream=True):
        for _ in range(3):
            routed.chat()
    assert [len(engine.seen) for engine in routed.ds] == [1, 3]


def test_ranks_are_found_and_pinned_each_with_its_own_address(routed):
    routed.start(dp_size=2).warm()
    for _ in range(4):
        routed.chat(extra_headers={"X-data-parallel-rank": "7"})
        eventually(lambda: routed.legs_in_flight() == 0)
    for engine in (routed.p, routed.d):
        assert [seen.headers.getall("X-data-parallel-rank") for seen in engine.seen] == [["0"], ["1"]] * 2
    assert [seen.params["remote_port"] for seen in routed.d.seen] == [5600, 5601] * 2
    assert all(seen.sent_early for seen in routed.d.seen)
    routed.ask("responses", False)
    assert not routed.d.seen[-1].sent_early


@pytest.mark.parametrize(("options", "concurrent"), [((), False), (("--prefill-dp-size", "2"), True)])
def test_ranks_that_cannot_be_counted_go_sequentially(routed, options, concurrent):
    routed.start(*options, dp_size=2, prepare=lambda engine: setattr(engine, "publishes_ranks", False)).warm()
    routed.chat()
    assert routed.d.seen[0].sent_early is concurrent


@pytest.mark.parametrize(
    "option", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}, {"use_beam_search": True}]
)
def test_prefill_is_skipped_where_decode_would_compute_the_prompt_anyway(routed, option):
    assert routed.start().http("/v1/completions", {"prompt": "Hello", **option})[0] == 200
    assert routed.order == ["d0"]
    assert routed.metric("without_prefill_total", reason="needs_whole_prompt") == 1


@pytest.mark.parametrize(
    ("options", "given", "expected"),
    [
        ((), None, "00-[0-9a-f]{32}-[0-9a-f]{16}-01"),
        (("--trace-ratio", "1e-12"), None, "00-[0-9a-f]{32}-[0-9a-f]{16}-00"),
        (("--trace-ratio", "0"), None, ""),
        ((), "the client's", "the client's"),
    ],
)
def test_both_legs_are_in_one_trace(routed, options, given, expected):
    routed.start(*options).chat(extra_headers={"Traceparent": given} if given else {})
    (found,) = {"".join(engine.seen[0].headers.getall("traceparent", [])) for engine in routed.engines}
    assert re.fullmatch(expected, found)
