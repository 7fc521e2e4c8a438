"""What the router lets in, passes on and refuses."""

import gzip
import importlib.util
import json
import re
import signal
import sys
from pathlib import Path

import openai
import pytest

from nixl_connector.cli import main
from nixl_connector.router import apis, app
from nixl_connector.router.engine import State
from nixl_connector.router.metrics import Alone
from nixl_connector.router.verdicts import Retry
from nixl_connector.tools.client import fetch
from nixl_connector.tools.host import free_port
from nixl_connector.tools.process import Server, wait_healthy
from tests.unit.router.mocks import HELLO, TEXT, eventually

FORGED = {"do_remote_prefill": True, "remote_host": "forged", "prompt_token_ids": [1]}


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions/", "/v1/messages", "/invocations"])
def test_params_from_clients_reach_no_engine(routed, path):
    body = {
        "kv_transfer_params": FORGED,
        "vllm_xargs": {"kv_transfer_params": "forged", "mine": 1},
        "sampling_params": {"extra_args": {"kv_transfer_params": FORGED}},
    }
    escaped_twin = rb'{"kv_transfer_param\u0073": {"remote_host": "forged"}, '
    assert routed.start().http(path, escaped_twin + json.dumps(body).encode()[1:])[0] == 200
    assert routed.d.seen[0].body["vllm_xargs"] == {"mine": 1}
    assert not any(b"forged" in seen.raw for seen in routed.p.seen + routed.d.seen)


def test_other_routes_and_their_headers_are_passed_on_but_no_cookie_is_kept(routed):
    models = routed.start().client.models.with_raw_response.list(extra_query={"q": "a&b c"})
    assert (models.parse().data[0].id, models.headers["X-Engine"]) == ("m", "d0")
    assert (routed.d.seen[0].headers["Authorization"], routed.d.seen[0].query) == (
        "Bearer key",
        {"q": "a&b c"},
    )
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    assert routed.http("/v1/audio/transcriptions", b"--x\xff", form)[0] == 200
    assert routed.d.seen[1].raw == b"--x\xff"
    assert "Cookie" not in routed.d.seen[1].headers
    assert not routed.p.seen


@pytest.mark.parametrize("value", ["caf\xe9", "x" * 20_000], ids=["latin-1", "long"])
def test_unusual_headers_do_no_harm(routed, value):
    headers = {"X-Request-Id": value, "X-Session-ID": value, "Authorization": value}
    assert routed.start().http("/v1/completions", {"prompt": "Hello"}, headers)[0] == 200


def test_json_that_curl_calls_a_form_works(routed):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert routed.start().http("/v1/chat/completions", {"messages": HELLO}, form)[0] == 200
    assert routed.d.seen[0].headers["Content-Type"] == "application/json"


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"\xff": 1}', b'{"a":' + b"[" * 200_000],
    ids=range(7),
)
def test_a_body_that_is_no_json_object_is_a_400(routed, data):
    status, answer = routed.start().http("/v1/completions", data)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert not routed.order


def test_the_body_limit_holds_and_is_named(routed):
    routed.start("--max-body-mib", "1")
    with pytest.raises(openai.APIStatusError, match="limit of 1 MiB") as refusal:
        routed.chat([{"role": "user", "content": "x" * 2**20}])
    assert refusal.value.status_code == 413
    packed = gzip.compress(json.dumps({"prompt": "x" * 2**21}).encode())
    assert routed.http("/v1/completions", packed, {"Content-Encoding": "gzip"})[0] == 413
    assert not routed.order
    assert routed.chat([{"role": "user", "content": "x" * (2**20 - 200)}]).choices[0].message.content == TEXT


def test_requests_beyond_the_limit_are_turned_away(routed, monkeypatch):
    monkeypatch.setattr(app, "MAX_IN_FLIGHT", 1)
    routed.start().d.gates.add("second token")
    with routed.chat(stream=True):
        assert routed.http("/v1/completions", {})[0] == 503
        assert routed.http("/health")[0] == 200


@pytest.mark.parametrize(
    "path", ["/sleep", "//sleep/", "/%73leep", "/v1/../collective_rpc", "/update_weights"]
)
def test_control_of_single_engines_is_never_passed_on(routed, path):
    assert routed.start("--enable-admin").http(path, {})[0] == 404
    assert not routed.order


def test_every_control_route_of_the_supported_vllms_is_known():
    installed = Path(importlib.util.find_spec("vllm").origin).parent
    for package in (installed, Path(sys.prefix, "vllm-0.35.0", "vllm")):
        folders = [
            package / "entrypoints" / name for name in ("serve/dev", "rl", "serve/lora", "serve/profile")
        ]
        source = "".join(file.read_text() for folder in folders for file in folder.rglob("*.py"))
        routes = re.findall(r'@router\.post\(\s*"([^"]+)"', source)
        assert {"/pause", "/sleep", "/collective_rpc"} <= set(routes)
        assert [route for route in routes if not app.ENGINE_CONTROL.fullmatch(route)] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prefill", "8100", "--decode", "127.0.0.1:8100/"], "both --prefill and --decode"),
        (["--prefill", "localhost:8100", "--decode", "8100"], "both --prefill and --decode"),
        (
            ["--prefill", "8100-8103", "--decode", "localhost:8102/v1/completions"],
            "both --prefill and --decode",
        ),
        (["--prefill", "8100", "--decode", "8000"], "router's own address"),
        (["--prefill", "8100", "--decode", "localhost:8000"], "router's own address"),
        (["--prefill", "8100", "--decode", "127.0.0.2:8000", "--host", "0.0.0.0"], "router's own address"),
    ],
)
def test_addresses_that_cannot_work_are_refused(capsys, options, message):
    assert main(["route", *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prefill", "message"),
    [
        (["http://localhost:8100", "8998"], "bootstrap port"),
        (["p1:8100", "8998", "p2:8100", "8999"], "bootstrap port"),
        (["8100", "none"], "bootstrap port"),
        (["8100..8103"], "is not an engine's address"),
        (["10.0.0.1.8100"], "is not an engine's address"),
        (["http:/localhost:8100"], "is not an engine's address"),
        (["http://[]@"], "is not an engine's address"),
        (["8103-8100"], "the lower one first"),
    ],
)
def test_mistyped_addresses_are_refused(capsys, prefill, message):
    with pytest.raises(SystemExit):
        main(["route", "--prefill", *prefill, "--decode", "8200"])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_finishes_its_streams_before_it_stops(routed, tmp_path):
    routed.start().d.gates.add("second token")
    port = free_port()
    routed.url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "nixl_connector", "route", "--port", str(port)]
    command += ["--prefill", f"127.0.0.1:{routed.p.port}", "--decode", f"{routed.d.url}/v1/"]
    with Server("router", command, url=routed.url, log=tmp_path / "log") as router:
        wait_healthy([router], 60)
        with Server("second", command, url=routed.url, log=tmp_path / "second") as second:
            assert second.process.wait(60) == 1
            assert "address already in use" in second.log_tail()[-1]
        chunks = routed.chat(stream=True)
        router.process.send_signal(signal.SIGTERM)
        eventually(lambda: not router.is_healthy())
        routed.d.gates.clear()
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == TEXT
        assert router.process.wait(10) == 0


def test_the_manual_names_every_series_state_and_reason(routed):
    manual = (Path(__file__).parents[3] / "docs/router.md").read_text()
    routed.start().chat()
    series = set(re.findall(r"^# TYPE (\w+)(?<!_created) ", fetch(f"{routed.url}/metrics"), re.MULTILINE))
    assert series == set(re.findall(r"^\| `(nixl_router_\w+)`", manual, re.MULTILINE))
    assert [word for word in (*State, *Retry, *Alone, *apis.BY_PATH) if f"{word}`" not in manual] == []
