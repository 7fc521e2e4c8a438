"""Hand-offs between real engines on each path, against an engine that has no connector."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import msgspec
import psutil
import pytest
import zmq

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.handoff.control.controller import TICK_S
from nixl_connector.tools import client
from nixl_connector.tools.doctor import peers
from nixl_connector.trust import Address, Trust
from tests.e2e.fleet import (
    PREFILL_LEG,
    HttpError,
    Spec,
    assert_clean,
    assert_same,
    eventually,
    fleet,
    hand_off,
    model,
    random_prompt,
    rises,
)
from tests.support.doctor import doctor

pytestmark = [pytest.mark.engines, pytest.mark.slow]

BLOCK = 32
CHUNK = 96
SHORT = {"max_tokens": 2}


# Prefill engine, decode engine and the path that must result. Between them, each side is seen
# copying and not copying, through slots on the cache's device and through host slots.
ROUTES = {
    "direct": ("prefill", "decode", "direct"),
    "gathered": ("staged", "decode", "staged"),
    "scattered": ("prefill", "staged", "staged"),
    "from-host": ("host", "staged", "host"),
    "to-host": ("staged", "host", "host"),
}


def spec(role, path):
    flags = {"--block-size": BLOCK, "--max-num-batched-tokens": CHUNK, "--max-num-seqs": 16}
    return Spec(role, {"transfer_path": path, "staging_bytes": "16MiB"}, flags=flags)


@pytest.fixture(scope="module")
def engines():
    specs = {
        "lone": Spec(None, flags={"--block-size": BLOCK}),
        "prefill": spec("kv_producer", "direct"),
        "decode": spec("kv_consumer", "direct"),
        "staged": spec("kv_both", "staged"),
        "host": spec("kv_both", "host"),
        "built-in": Spec("kv_both", transfer={"kv_connector_module_path": None}),
    }
    with fleet(*specs.values()) as started:
        yield dict(zip(specs, started, strict=True))


@pytest.fixture(scope="module")
def lone(engines):
    return engines["lone"]


@pytest.fixture(scope="module")
def expected(lone):
    """The lone engine's answer. Prompts are seeded, so that one answer serves every route."""
    answer = cache(lambda *prompt: lone.complete(prompt, **SHORT))
    return lambda prompt: answer(*prompt)


@pytest.fixture(params=ROUTES)
def pair(request, engines):
    """A route's two engines, with empty prefix caches.

    After the test it asserts that bytes moved by the route's path alone, with no fallback and no block left.
    """
    *names, path = ROUTES[request.param]
    prefill, decode = (engines[name] for name in names)
    for engine in (prefill, decode):
        assert engine.post("/reset_prefix_cache", {})["success"]

    def received():
        return client.totals_by(decode.metrics_page(), "vllm:nixl_received_bytes_total", "path")

    before = received()
    with rises(decode.fallbacks(), 0):
        yield prefill, decode
        assert_clean(prefill, decode)
    assert [p for p, nbytes in received().items() if nbytes > before[p]] == [path]


def test_prompt_lengths_around_block_edges(pair, expected):
    for length in (1, 2, BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK, 2 * BLOCK + 1):
        prompt = random_prompt(length, seed=length)
        assert_same(hand_off(*pair, prompt, **SHORT), expected(prompt))


def test_chunked_prefill(pair, expected):
    for length in (CHUNK + 1, 2 * CHUNK, 7 * CHUNK + 5):
        prompt = random_prompt(length, seed=length)
        assert_same(hand_off(*pair, prompt, **SHORT), expected(prompt))


def test_prefix_hit_on_the_prefill_engine(pair, expected):
    prefill, decode = pair
    for new_tokens in (0, 1, 150):
        cached = random_prompt(4 * BLOCK + 1, seed=f"before {new_tokens}")
        prefill.complete(cached, max_tokens=1)
        prompt = cached + random_prompt(new_tokens, seed=0)
        with rises(prefill.metric("vllm:prefix_cache_hits_total"), 4 * BLOCK):
            assert_same(hand_off(prefill, decode, prompt, **SHORT), expected(prompt))


def test_decoder_loads_only_what_its_prefix_cache_lacks(pair, expected):
    prefill, decode = pair
    for new_tokens in (0, 1, 150):
        cached = random_prompt(4 * BLOCK + 1, seed=f"before {new_tokens}")
        decode.complete(cached, max_tokens=1)
        prompt = cached + random_prompt(new_tokens, seed=0)
        assert_same(hand_off(prefill, decode, prompt, moved=new_tokens, **SHORT), expected(prompt))
        assert_clean(prefill)


def test_loaded_blocks_serve_later_requests(pair, expected):
    prefill, decode = pair
    prompt = random_prompt(3 * BLOCK + 7, seed=0)
    hand_off(prefill, decode, prompt, **SHORT)
    longer = prompt + random_prompt(20, seed=1)
    with rises(decode.metric("vllm:prefix_cache_hits_total"), 3 * BLOCK):
        assert_same(decode.complete(longer, **SHORT), expected(longer))


def test_many_at_once(pair, expected):
    prefill, decode = pair
    prompts = [random_prompt(length, seed=length) for length in range(20, 320, 25)]
    with rises(decode.loaded_tokens, sum(len(p) - 1 for p in prompts)), ThreadPoolExecutor(12) as pool:
        answers = list(
            pool.map(lambda prompt: decode.complete(prompt, prefill.prefill(prompt), **SHORT), prompts)
        )
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, expected(prompt))


def test_both_legs_at_once(pair, expected):
    prefill, decode = pair
    first = random_prompt(5)
    ticket = prefill.prefill(first)
    decode.complete(first, ticket, max_tokens=1)
    early = {"do_remote_prefill": True, **{key: ticket[key] for key in ("remote_host", "remote_port")}}
    prompt = random_prompt(6 * CHUNK + 3, seed=0)
    with rises(decode.loaded_tokens, len(prompt) - 1), ThreadPoolExecutor() as pool:
        answer = pool.submit(decode.complete, prompt, early, **SHORT)
        prefill.prefill(prompt)
        assert_same(answer.result(), expected(prompt))


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("stream", [False, True])
def test_text_requests(pair, lone, route, stream):
    prefill, decode = pair
    text = f"{random_prompt(12)} were the numbers drawn. Which is the largest?"
    chat = {"messages": [{"role": "user", "content": text}], "logprobs": True}
    body = {
        **(chat if "chat" in route else {"prompt": text, "logprobs": 0}),
        "max_tokens": 3,
        "temperature": 0,
    }
    body["cache_salt"] = text[:30]  # The chat template's own tokens would be a prefix hit.

    first = prefill.post(route, body | {"max_tokens": 1, "kv_transfer_params": PREFILL_LEG})
    with rises(decode.loaded_tokens, first["usage"]["prompt_tokens"] - 1):
        leg = body | {"stream": stream, "kv_transfer_params": first["kv_transfer_params"]}
        found = logprobs_of(decode, route, leg)
    assert len(found) == 3
    assert found == pytest.approx(logprobs_of(lone, route, body), abs=2e-3)


def logprobs_of(engine, route, body):
    with engine.open(route, body) as response:
        text = response.read().decode()
    events = [line.removeprefix("data: ") for line in text.splitlines() if line and "[DONE]" not in line]
    found = []
    for logprobs in filter(None, (json.loads(event)["choices"][0].get("logprobs") for event in events)):
        found += logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs["content"]]
    return found


def test_a_bad_ticket_fails_its_own_request_alone(engines, lone):
    prefill, decode = engines["prefill"], engines["decode"]
    prompt = random_prompt(100)
    ticket = prefill.prefill(prompt)
    with rises(decode.fallbacks(reason="bad_ticket"), 1), pytest.raises(HttpError, match="HTTP 500"):
        decode.complete(prompt, {"do_remote_prefill": True})
    with rises(decode.loaded_tokens, 99):
        assert_same(decode.complete(prompt, ticket), lone.complete(prompt))
    assert_clean(prefill, decode)


def test_an_idle_engine_sleeps_even_with_a_ticket_out(engines):
    """It counts wake-ups and looks at threads' states. CPU time would depend on the host's speed."""
    prefill, decode = engines["prefill"], engines["decode"]
    prompt = random_prompt(100)
    ticket = prefill.prefill(prompt)
    cores = [int(re.search(r"EngineCore pid=(\d+)", one.log.read_text())[1]) for one in (prefill, decode)]
    threads = [psutil.Process(thread.id) for pid in cores for thread in psutil.Process(pid).threads()]
    threads = [thread for thread in threads if thread.name() != "gloo_tcp_loop"]  # torch's, which do poll.

    def look():
        return {thread.pid: (thread.status(), thread.num_ctx_switches().voluntary) for thread in threads}

    def restless():
        """The threads that spin or poll. The main one may not wake at all, and others may tick."""
        started_at, before = time.monotonic(), look()
        time.sleep(1)
        after = look()
        most_ticks = 3 * (time.monotonic() - started_at) / TICK_S
        return [
            (thread, before[thread], after[thread])
            for thread in before
            if psutil.STATUS_RUNNING in (before[thread][0], after[thread][0])
            or after[thread][1] - before[thread][1] > (0 if thread in cores else most_ticks)
        ]

    eventually(restless, [], timeout_s=15)
    with rises(decode.loaded_tokens, 99):
        decode.complete(prompt, ticket)


def test_every_series_in_the_dashboard_the_alerts_and_the_manual_exists(engines):
    root, decode = Path(__file__).parents[2], engines["decode"]
    hand_off(engines["prefill"], decode, random_prompt(10))
    served = decode.metrics_page()
    names = set(re.findall(r"^(?:# TYPE )?(vllm:\w+)", served, re.MULTILINE))
    files = ("launch/monitoring/dashboard.json", "launch/monitoring/alerts.yaml", "docs/metrics.md")
    named = {file: set(re.findall(r"vllm:\w+", (root / file).read_text())) for file in files}
    for file in files:
        assert named[file] and named[file] <= names, file
    ours = set(re.findall(r"^# TYPE (vllm:nixl_\w+)(?<!_created) ", served, re.MULTILINE))
    assert ours <= named["docs/metrics.md"]


def test_the_first_load_from_a_peer_is_logged_once_with_its_path_and_rate(engines):
    prefill, decode = engines["prefill"], engines["decode"]
    for _ in range(2):
        hand_off(prefill, decode, random_prompt(10))
    line = rf"Paired with 127.0.0.1:{prefill.side_port}: direct path, [\d.]+ Gbit/s"
    assert len(re.findall(line, decode.log.read_text())) == 1


def test_an_engine_tells_its_peers_its_models_path(engines):
    peer, _ = peers.meet(Address("127.0.0.1", engines["decode"].side_port), Trust())
    assert peer.info.model_path == str(model())


def test_doctor_names_engines_that_lack_this_connector(engines):
    theirs, lone = engines["built-in"], engines["lone"]
    found = doctor("--prefill", engines["prefill"].url, "--decode", theirs.url, lone.url)["engine", "fail"]
    assert f"{theirs.url} runs vLLM's built-in connector" in found and f"{lone.url} shows no sign" in found


@pytest.mark.parametrize("secret", ["", "the secret of the new fleet"])
def test_the_built_in_connectors_listener_survives_doctor(engines, monkeypatch, secret):
    theirs = engines["built-in"]
    monkeypatch.setenv(SECRET_VARIABLE, secret)
    found = doctor("--peer", theirs.side_port, "--peer", theirs.url)
    first, second = found["reach", "fail"].splitlines()
    assert "like the built-in connector's" in first and "an HTTP port" in second
    assert_still_listens(theirs)


def test_the_built_in_connectors_listener_survives_a_call_from_our_engine(engines):
    theirs, decode = engines["built-in"], engines["decode"]
    early = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": theirs.side_port}
    with rises(decode.fallbacks(reason="unreachable"), 1), pytest.raises(HttpError):
        decode.complete(random_prompt(40), early)
    assert "like the built-in connector's" in decode.log.read_text()
    assert_still_listens(theirs)


def assert_still_listens(engine):
    """Asks for its metadata, as the built-in connector's own peers do."""
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(f"tcp://127.0.0.1:{engine.side_port}")
        socket.send(msgspec.msgpack.encode((b"get_meta_msg", 0, 0)))
        assert "agent_metadata_bytes" in msgspec.msgpack.decode(socket.recv_multipart()[0])
