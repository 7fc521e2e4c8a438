"""Every route on which vLLM generates and takes a ticket."""

import json
import re

import pytest

from nixl_connector.router import apis, events
from nixl_connector.tools.client import fetch
from tests.support import vllms
from tests.unit.router.mocks import HELLO, WORDS

BODIES = {
    "/v1/messages": {"messages": HELLO, "max_tokens": 50},
    "/cohere/v2/chat": {"messages": HELLO, "max_tokens": 50},
    "/invocations": {"prompt": "Hello", "max_tokens": 50},
    "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": {"max_tokens": 50, "min_tokens": 9}},
}
BATCH = {"messages": [HELLO, HELLO * 2]}


@pytest.mark.parametrize("path", BODIES)
def test_the_prefill_leg_is_cut_to_one_token_and_its_ticket_passed_on(routed, path):
    status, answer = routed.start().http(path, BODIES[path])
    (prefill,), (decode,) = routed.p.seen, routed.d.seen
    assert (status, answer["kv_transfer_params"], prefill.path, decode.path) == (200, None, path, path)
    options = prefill.body.get("sampling_params", prefill.body)
    assert (options["max_tokens"], options.get("min_tokens")) == (1, None)
    assert decode.body == BODIES[path] | {"kv_transfer_params": routed.p.ticket(prefill)}
    assert routed.metric("requests_total", route=path, status="200") == 1


@pytest.mark.parametrize("path", BODIES)
def test_a_failed_load_is_hidden_in_each_kind_of_stream(routed, path):
    routed.start().d.faults = ["load fails"]
    stream = fetch(routed.url + path, BODIES[path] | {"stream": True})
    assert WORDS[-1] in stream
    assert "error" not in stream.lower()
    assert [bool(seen.params) for seen in routed.d.seen] == [True, False]


def test_anthropics_clients_get_errors_in_their_own_shape(routed, background):
    status, answer = routed.start().http("/v1/messages", b"[]")
    assert (status, answer["type"], answer["error"]["type"]) == (400, "error", "invalid_request_error")
    routed.d.gates.add("second token")
    stream = background(fetch, f"{routed.url}/v1/messages", BODIES["/v1/messages"] | {"stream": True})
    routed.wait_for("first_output_seconds_count", 1)
    routed.stop(routed.d)
    name, data = stream.result().strip().splitlines()[-2:]
    assert (name, json.loads(data.removeprefix("data:"))["error"]["type"]) == ("event: error", "api_error")
    assert routed.metric("cut_streams_total") == 1


def test_prompt_logprobs_are_found_among_the_sampling_params(routed):
    routed.start().http(
        "/inference/v1/generate", {"token_ids": [1], "sampling_params": {"prompt_logprobs": 0}}
    )
    assert routed.order == ["d0"]


def test_a_batch_has_no_ticket_and_so_uses_the_address_from_a_chat(routed):
    routed.start()
    for _ in range(2):
        assert routed.http(apis.CHAT_BATCH.path, BATCH)[0] == 200
    routed.wait_for("engine_requests_in_flight", 0)
    assert [seen.body["messages"] for seen in routed.p.seen] == [HELLO, BATCH["messages"], BATCH["messages"]]
    assert [seen.path for seen in routed.p.seen] == [apis.CHAT.path] + [apis.CHAT_BATCH.path] * 2
    assert [seen.params["remote_engine_id"] for seen in routed.d.seen] == ["p0", "p0"]


@pytest.mark.parametrize("options", [("--dispatch", "sequential"), ()], ids=["sequential", "built-in"])
def test_a_batch_goes_to_decode_alone_where_an_address_is_not_enough(routed, options):
    routed.start(*options).p.block_ids = [[]] if options else [[4]]
    assert routed.http(apis.CHAT_BATCH.path, BATCH)[0] == 200
    assert [seen.params for seen in routed.d.seen] == [None]
    assert routed.metric("without_prefill_total", reason="sequential_batch") == 1


@pytest.mark.parametrize("version", vllms.OFFICIAL)
def test_no_protocol_of_vllms_takes_a_ticket_unknown_to_the_router(version):
    entrypoints = vllms.folder(version) / "vllm/entrypoints"
    takes_one = re.compile(r"^    kv_transfer_params: ", re.MULTILINE)
    folders = {file.parent for file in entrypoints.rglob("protocol.py") if takes_one.search(file.read_text())}
    sources = "".join((folder / "api_router.py").read_text() for folder in folders)
    routes = set(re.findall(r'@router\.post\(\s*"([^"]+)"', sources))
    generating = {route for route in routes if not re.search("cancel|count_tokens|render|abort", route)}
    assert generating == apis.BY_PATH.keys() - {apis.SAGEMAKER.path}


def test_anthropics_forced_tool_call_goes_to_decode_alone(routed):
    body = BODIES["/v1/messages"] | {"tool_choice": {"type": "tool", "name": "look"}}
    routed.start().http("/v1/messages", body)
    assert (routed.order, routed.metric("without_prefill_total", reason="forced_tool")) == (["d0"], 1)


@pytest.mark.parametrize(
    ("answer", "is_abort"),
    [
        ({"choices": [{"finish_reason": "stop"}, {"finish_reason": "abort"}]}, True),
        ({"status": "cancelled"}, True),
        ({"type": "response.completed", "response": {"status": "cancelled"}}, True),
        ({"type": "message", "content": []}, True),
        (
            {"type": "message", "stop_reason": "tool_use", "content": [{"input": {"status": "cancelled"}}]},
            False,
        ),
        ({"status": "completed", "metadata": {"status": "cancelled", "finish_reason": "abort"}}, False),
        ({"type": "message_start", "message": {"type": "message", "stop_reason": None}}, False),
    ],
)
def test_an_abort_is_told_from_an_answer_that_speaks_of_one(answer, is_abort):
    data = json.dumps(answer).encode()
    assert events.is_aborted(data, False) is events.is_aborted(b"data: %s\n\n" % data, True) is is_abort
