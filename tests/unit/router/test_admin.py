"""A trainer's commands, fanned out."""

import contextlib
import http.client
import time

import pytest

from nixl_connector.router.admin import COMMANDS
from tests.unit.router.mocks import eventually

RESET = "/reset_prefix_cache"


def test_they_are_off_unless_enabled(routed):
    routed.start()
    for path in COMMANDS:
        status, answer = routed.http(path, b"")
        assert status == 404
        assert "--enable-admin" in answer["error"]["message"]
    assert not routed.order


@pytest.mark.parametrize("path", COMMANDS)
def test_one_side_has_finished_before_the_other_is_asked(routed, background, path):
    routed.start("--enable-admin", prefill=2, decode=2)
    first, second = (routed.ds, routed.ps) if path == "/resume" else (routed.ps, routed.ds)
    first[0].gates.add("answer")
    result = background(routed.http, path, {"new_version": "v2"} if "version" in path else b"")
    eventually(lambda: all(engine.seen for engine in first))
    time.sleep(0.05)
    assert not any(engine.seen for engine in second)
    first[0].gates.clear()
    status, answer = result.result()
    assert (status, answer["success"]) == (200, True)
    assert [entry["url"] for entry in answer["engines"]] == [engine.url for engine in first + second]


def test_options_come_from_the_query_or_a_json_object(routed):
    routed.start("--enable-admin")
    for path, data, expected in [
        (RESET, b"", {"reset_running_requests": "false"}),
        (RESET, {}, {"reset_running_requests": "false"}),
        (f"{RESET}?reset_running_requests=True", b"", {"reset_running_requests": "true"}),
        (RESET, {"reset_running_requests": True}, {"reset_running_requests": "true"}),
        (RESET, {"reset_running_requests": "false"}, {"reset_running_requests": "false"}),
        ("/pause?mode=KEEP", {"clear_cache": False}, {"mode": "keep", "clear_cache": "false"}),
    ]:
        assert routed.http(path, data)[0] == 200
        assert routed.p.seen[-1].query == routed.d.seen[-1].query == expected
    routed.http("/update_weight_version", {"new_version": 7})
    assert routed.p.seen[-1].body == routed.d.seen[-1].body == {"new_version": "7"}


def test_anything_else_is_a_400_and_reaches_no_engine(routed):
    routed.start("--enable-admin")
    for path, data in [
        *((RESET, data) for data in (b"true", b"[]", b"null", b'"x"', b"reset_running_requests=true")),
        (RESET, {"reset_running_requests": "maybe"}),
        (f"{RESET}?reset_running_requests=false", {"reset_running_requests": True}),
        ("/pause?mode=later", b""),
        ("/update_weight_version", {}),
        ("/update_weight_version", {"new_version": ["v2"]}),
    ]:
        assert routed.http(path, data)[0] == 400, (path, data)
    assert routed.http(RESET)[0] == 405
    assert not routed.order


def test_each_engines_result_is_reported_and_a_failure_stops_nothing(routed):
    routed.start("--enable-admin", prefill=2, decode=2)
    routed.d.command_answer = {"success": False}
    status, answer = routed.http(RESET, b"")
    assert (status, answer["success"]) == (200, False)
    routed.stop(routed.p)
    routed.ps[1].faults = [404]
    status, answer = routed.http(RESET, b"")
    assert (status, answer["success"]) == (502, False)
    results = [(entry["status"], entry["success"]) for entry in answer["engines"]]
    assert results == [(None, False), (404, False), (200, False), (200, True)]
    assert "VLLM_SERVER_DEV_MODE=1" in answer["engines"][1]["error"]


def test_a_command_outlives_its_caller_and_new_requests_wait_for_it(routed, background):
    routed.start("--enable-admin").warm().p.gates.add("answer")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", routed.port)) as trainer:
        trainer.request("POST", RESET)
        eventually(lambda: routed.p.seen)
    answer = background(routed.chat)
    time.sleep(0.1)
    assert routed.order == ["p0"]
    routed.p.gates.clear()
    answer.result()
    assert [seen.path for seen in routed.d.seen] == [RESET, "/v1/chat/completions"]
    assert not routed.d.seen[1].sent_early
