"""`share_prefixes` on real engines: three prefill engines of different shapes, a decoder and a secret."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

from nixl_connector.config import PORT_VARIABLE, SECRET_VARIABLE
from nixl_connector.tools import launcher, process
from nixl_connector.tools.host import free_port
from tests.e2e.fleet import (
    HINTED,
    Client,
    Spec,
    assert_clean,
    assert_same,
    eventually,
    fleet,
    frozen,
    hand_off_by_layer,
    random_prompt,
    rises,
    wait_healthy,
)

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.xdist_group("prefixes")]

LEASE_S = 3
DECODER_BLOCKS = 64


def await_peers(engines):
    for engine in engines:
        eventually(
            engine.metric("vllm:nixl_prefix_peers", state="ready").peek, len(engines) - 1, timeout_s=60
        )


@pytest.fixture(scope="module")
def engines():
    """The last prefill engine has nothing but the two keys that an operator sets."""
    ports = [free_port() for _ in range(4)]
    plain = {"share_prefixes": True, "prefix_peers": [f"localhost:{port}" for port in ports]}
    patient = HINTED | plain
    specs = (
        Spec("kv_producer", patient | {"kv_lease_duration": LEASE_S}, flags={"--block-size": 16}),
        Spec("kv_producer", patient, flags={"--block-size": 32}),
        Spec("kv_producer", plain),
        Spec(
            "kv_consumer",
            patient,
            flags={"--block-size": 16, "--num-gpu-blocks-override": DECODER_BLOCKS, "--max-model-len": 768},
        ),
    )
    env = {SECRET_VARIABLE: "a secret for these four engines", "VLLM_SERVER_DEV_MODE": "1"}
    placed = (
        replace(spec, env=env | {PORT_VARIABLE: str(port)}) for spec, port in zip(specs, ports, strict=True)
    )
    with fleet(*placed) as started:
        await_peers(started)
        yield started
        assert [engine.fallbacks().read() for engine in started] == [0] * 4


@pytest.fixture(autouse=True)
def left_clean(engines):
    yield
    assert_clean(*engines)


def computed(engine):
    return engine.metric("vllm:prompt_tokens_by_source_total", source="local_compute")


def from_peers(engine):
    return engine.metric("vllm:nixl_prefix_loaded_tokens_total")


def cache(engine, prompt, **fields):
    """Returns the answer once the engine would serve it. A client of the next turn takes longer than that."""
    answer = engine.complete(prompt, **fields)
    engine.flush_metrics()
    return answer


@contextmanager
def routed(program, prefillers, decoder, folder):
    sides = [*(replace(one.plan, side="prefill") for one in prefillers), replace(decoder.plan, side="decode")]
    plan = launcher.plan_router(program, sides, "127.0.0.1", free_port(), admin=False)
    round_robin = ["--policy", "round_robin"] if program == "vllm-router" else ["--no-affinity"]
    plan = replace(plan, command=[*plan.command, *round_robin])
    with launcher.running([[plan]], folder, partial(process.wait_healthy, timeout_s=60)):
        yield Client(plan.url)


def test_engines_that_are_not_disaggregated_share_across_block_sizes(engines):
    (a, b, *_), prefix = engines, random_prompt(330)
    cache(a, prefix)
    prompt = prefix + random_prompt(20)
    with (
        rises(b.loaded_tokens, 320),
        rises(computed(b), 30),
        rises(from_peers(b), 320),
        rises(a.metric("vllm:nixl_prefix_served_tokens_total"), 320),
    ):
        answer = b.complete(prompt)
    assert_same(answer, b.alone(prompt))


@pytest.mark.parametrize("program", ["nixl-connector", "vllm-router"])
def test_round_robin_computes_each_prefix_once(engines, program, tmp_path):
    (*prefillers, _, d), history, answers = engines, [], []
    before = sum(computed(p).read() for p in prefillers)
    with routed(program, prefillers, d, tmp_path) as router:
        for _ in range(4):
            history = history + random_prompt(160)
            answers.append((history, router.complete(history, model="tiny")))
            for p in prefillers:
                p.flush_metrics()
    assert sum(computed(p).read() for p in prefillers) - before == len(history)
    for prompt, answer in answers:
        assert_same(answer, d.alone(prompt))


@pytest.mark.parametrize("stream", [False, True])
def test_the_next_turn_takes_the_decoders_kv_with_nothing_pinned(engines, stream, tmp_path):
    (p, *_, d), opening = engines, random_prompt(100)
    body = {
        "prompt": opening,
        "max_tokens": 100,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": stream,
    }
    with routed("nixl-connector", [p], d, tmp_path) as router:
        with router.open("/v1/completions", body) as response:
            lines = [line.removeprefix(b"data: ") for line in response if b"{" in line]
        reply = [token for line in lines for token in json.loads(line)["choices"][0]["token_ids"]]
        assert_clean(d)
        prompt = opening + reply + random_prompt(30)
        with rises(from_peers(p), 192 - 96), rises(computed(p), len(prompt) - 192):
            answer = router.complete(prompt)
    assert_same(answer, d.alone(prompt))


def test_a_prefill_that_loaded_its_prefix_still_overlaps_its_hand_off(engines):
    (a, b, _, d), prefix = engines, random_prompt(200)
    cache(b, prefix)
    prompt = prefix + random_prompt(150)
    with rises(from_peers(a), 192):
        answer, layers = hand_off_by_layer(a, d, prompt)
    assert layers
    assert_same(answer, d.alone(prompt))


def test_a_lapsed_ticket_is_served_from_the_prefix_cache(engines):
    (p, *_, d), prompt = engines, random_prompt(257)
    ticket, expired = p.prefill(prompt), p.metric("vllm:nixl_num_kv_expired_reqs_total")
    eventually(expired.peek, expired.peek() + 1, timeout_s=10 * LEASE_S)
    with rises(d.loaded_tokens, 256), rises(from_peers(d), 256), rises(computed(d), 1):
        answer = d.complete(prompt, ticket)
    assert_same(answer, d.alone(prompt))


def test_a_request_that_the_decoder_preempts_reloads_its_prompt(engines):
    """The two fit with a block to spare. The one that goes on takes a third of the other's blocks."""
    (_, p, _, d), prompts = engines, [random_prompt(481), random_prompt(481)]
    preemptions, loaded = d.metric("vllm:num_preemptions_total"), from_peers(d).read()
    before, tickets = preemptions.read(), [p.prefill(prompt) for prompt in prompts]
    d.post("/pause?mode=keep", {})  # So that they start together.
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(partial(d.complete, max_tokens=180), prompts, tickets)
        eventually(d.metric("vllm:num_requests_waiting").read, 2)
        d.post("/resume", {})
        answers = list(answers)
    assert preemptions.read() > before and from_peers(d).read() - loaded >= 128
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, p.alone(prompt, max_tokens=180))


def loads_by_default(source, asker):
    """At default settings a host that is very busy can make a peer late, so this may take several prompts."""
    deadline = time.monotonic() + 120
    while True:
        cache(source, prompt := random_prompt(1601), max_tokens=1)
        before = from_peers(asker).read()
        answer = asker.complete(prompt)
        if from_peers(asker).read() > before or time.monotonic() > deadline:
            assert from_peers(asker).read() - before == 1600
            return prompt, answer


def test_default_settings_load_a_long_prefix_and_get_past_a_frozen_peer(engines):
    source, _, asker, stopped = engines
    prompt, answer = loads_by_default(source, asker)
    assert_same(answer, asker.alone(prompt))
    unready = asker.metric("vllm:nixl_prefix_peers", state="unready")
    with frozen(stopped):
        asker.complete(random_prompt(1601))
        eventually(unready.peek, 1, timeout_s=30)
        assert asker.metric("vllm:nixl_prefix_lookups_total", result="late").read()
    await_peers(engines)


def test_a_new_replica_is_warm_from_its_first_request(engines):
    (a, b, *_), prompt = engines, random_prompt(400)
    expected = cache(a, prompt)
    process.stop([b.server], grace_s=0)
    b.launch()
    wait_healthy(b)
    with rises(b.loaded_tokens, 384), rises(computed(b), 16):
        assert_same(b.complete(prompt), expected)
    await_peers(engines)
    cache(b, prompt := random_prompt(100))
    with rises(a.loaded_tokens, 96):
        a.complete(prompt)
