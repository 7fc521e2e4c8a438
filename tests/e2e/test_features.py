"""Real engines behind the real router, with the features that people run beside the connector.

The reference is an engine that has no connector, and has never had other weights.
"""

import base64
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

from nixl_connector.tools import client, host, launcher, process
from tests.e2e.fleet import (
    SMALL_STAGING,
    Client,
    HttpError,
    Metric,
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
from tests.support import models
from tests.support.multi import children

pytestmark = [pytest.mark.engines, pytest.mark.slow]

BLOCK = 32
HIDDEN = models.COMMON["hidden_size"]
FLAGS = {"--block-size": BLOCK, "--max-num-batched-tokens": 128, "--max-num-seqs": 8}
FEATURES = {
    "--enable-lora": True,
    "--enable-prompt-embeds": True,
    "--enable-auto-tool-choice": True,
    "--tool-call-parser": "hermes",
}
ENV = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


class Router(Client):
    def command(self, path, body=None):
        assert self.post(path, body or {})["success"]


@pytest.fixture(scope="module")
def engines():
    both_ways, featured = (
        {"bidirectional_kv_xfer": True, **SMALL_STAGING},
        {"flags": FLAGS | FEATURES, "env": ENV},
    )
    specs = {
        "lone": Spec(None, **featured),
        "prefill": Spec("kv_producer", both_ways, **featured),
        "decode": Spec("kv_consumer", both_ways, **featured),
    }
    for order in ("ours-first", "offload-first"):
        multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        config = {**multi, "kv_connector_extra_config": children(order)}
        specs[order] = Spec(None, flags={**FLAGS, "--kv-transfer-config": config})
    with fleet(*specs.values()) as started:
        yield dict(zip(specs, started, strict=True))


@pytest.fixture(scope="module")
def router(engines, tmp_path_factory):
    plans = [replace(engines[side].plan, side=side) for side in ("prefill", "decode")]
    plan = launcher.plan_router("nixl-connector", plans, "127.0.0.1", host.free_port(), admin=True)
    wait = partial(process.wait_healthy, timeout_s=60)
    with launcher.running([[plan]], tmp_path_factory.mktemp("router"), wait):
        yield Router(plan.url)


@pytest.fixture
def lone(engines):
    return engines["lone"]


@pytest.fixture
def pair(engines):
    p, d = engines["prefill"], engines["decode"]
    yield p, d
    eventually(lambda: reset(d), True)  # It keeps each conversation for minutes.
    assert_clean(p, d)


def reset(engine):
    return engine.post("/reset_prefix_cache", {})["success"]


def load_weights(engine, seed):
    engine.post(
        "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(model(seed=seed))}}
    )


@contextmanager
def under_load(router, stem):
    """Four clients whose prompts share a stem. None of their requests may fail."""

    def client():
        deadline = time.monotonic() + 300
        while not stop.is_set() and time.monotonic() < deadline:
            assert (
                len(router.complete(stem + random_prompt(90), max_tokens=8)["choices"][0]["token_ids"]) == 8
            )

    stop = threading.Event()
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            yield
        finally:
            stop.set()
        for finished in clients:
            finished.result()


class TestTraining:
    """Each test starts the fleet on other weights, and brings it to those of the lone engine."""

    @pytest.fixture(autouse=True)
    def old_weights(self, pair, router, request):
        for engine in pair:
            load_weights(engine, seed=1)
        router.command("/update_weight_version", {"new_version": f"before {request.node.name}"})
        router.command("/reset_prefix_cache")
        with rises(pair[1].metric("vllm:nixl_num_failed_transfers_total"), 0):
            yield

    @pytest.mark.parametrize("resets", [True, False], ids=["with-a-reset", "without"])
    def test_weights_change_under_load(self, pair, router, lone, resets):
        (p, d), stem = pair, random_prompt(100)
        before, between, after = (stem + random_prompt(60) for _ in range(3))
        old = d.alone(between)
        with pytest.raises(AssertionError):
            assert_same(old, lone.alone(between))
        with under_load(router, stem):
            router.complete(before)
            load_weights(p, seed=0)
            refused = d.fallbacks(reason="weights").read()
            assert_same(router.complete(between), old)
            load_weights(d, seed=0)
            router.command("/update_weight_version", {"new_version": "after"})
            for _ in range(3 * resets):
                router.command("/reset_prefix_cache?reset_running_requests=true")
                router.complete(random_prompt(40))
            for prompt in (before, between, after):
                assert_same(router.complete(prompt), lone.alone(prompt))
        assert d.fallbacks(reason="weights").read() > refused
        prompt = stem + random_prompt(60)
        with rises(d.loaded_tokens, len(prompt) - 1 - 3 * BLOCK):
            assert_same(router.complete(prompt), lone.alone(prompt))
        if resets:  # D may have given a request up before P had its leg, and such a hold lasts for a lease.
            assert_clean(p, timeout_s=45)

    def test_a_paused_rollout_goes_on_with_nothing_of_the_old_weights(self, pair, router, lone):
        (p, d), prompt, unclaimed = pair, random_prompt(150), random_prompt(150)
        ticket, generated = p.prefill(unclaimed), d.metric("vllm:generation_tokens_total")
        before = generated.read()
        with ThreadPoolExecutor(1) as pool:
            rollout = pool.submit(router.complete, prompt, max_tokens=100)
            eventually(lambda: generated.peek() > before, True, timeout_s=60)
            router.command("/pause?mode=keep")
            assert not rollout.done()
            for engine in pair:
                load_weights(engine, seed=0)
            router.command("/resume")
            tokens = rollout.result()["choices"][0]["token_ids"]
        assert lone.alone(prompt + tokens[:-4])["choices"][0]["token_ids"] == tokens[-4:]
        with rises(d.fallbacks(reason="reset"), 1):
            assert_same(d.complete(unclaimed, ticket), lone.alone(unclaimed))

    def test_an_update_in_sleep(self, pair, lone):
        (p, d), prompt = pair, random_prompt(150)
        hand_off(p, d, prompt)
        p.prefill(random_prompt(150))
        for engine in pair:
            engine.post("/sleep?level=1", {}, timeout_s=20)  # Less than that ticket's lease.
            engine.post("/wake_up?tags=weights", {})
            load_weights(engine, seed=0)
            engine.post("/wake_up?tags=kv_cache", {})
        assert_same(hand_off(p, d, prompt), lone.alone(prompt))


class TestConversations:
    def test_each_turn_takes_back_the_last(self, pair, router, lone):
        p, _ = pair
        history, options = random_prompt(100), {"max_tokens": 100, "conversation_id": "turns"}
        for taken in (0, 199 - 3 * BLOCK, 329 - 7 * BLOCK):
            with rises(p.loaded_tokens, taken), ThreadPoolExecutor() as pool:
                expected = pool.submit(lone.alone, history, max_tokens=100)
                answer = router.complete(history, **options)
            assert_same(answer, expected.result())
            history = history + answer["choices"][0]["token_ids"] + random_prompt(30)

    @pytest.mark.parametrize(("kept", "taken"), [(195, 192 - 3 * BLOCK), (140, 0), (10, 0)])
    def test_an_edited_history_takes_what_is_proven_and_worth_it(self, pair, router, lone, kept, taken):
        (p, d), history = pair, random_prompt(100)
        answer = router.complete(history, max_tokens=100, conversation_id=f"edit-{kept}")
        history = (history + answer["choices"][0]["token_ids"])[:kept] + random_prompt(50)
        with rises(p.loaded_tokens, taken):
            assert_same(router.complete(history, conversation_id=f"edit-{kept}"), lone.alone(history))
        eventually(d.metric("vllm:nixl_held_blocks").read, -(-(len(history) + 3) // BLOCK))

    def test_a_chat_is_known_by_its_messages(self, pair, router, lone):
        # A word that is tokenised as it was generated, as a real model's replies are.
        (word,) = lone.post("/tokenize", {"prompt": " the"})["tokens"]
        messages = [{"role": "user", "content": str(random_prompt(8))}]
        reply = chat(router, messages, max_tokens=200, allowed_token_ids=[word])["message"]["content"]
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "And then?"}]
        before = pair[0].loaded_tokens.read()
        assert_same_chat(chat(router, messages), chat(lone, messages))
        assert pair[0].loaded_tokens.read() - before >= 128


def chat(engine, messages, **fields):
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "logprobs": True, **fields}
    return engine.post("/v1/chat/completions", {**body, "return_token_ids": True})["choices"][0]


def assert_same_chat(found, expected):
    assert found["token_ids"] == expected["token_ids"]
    logprobs = [[token["logprob"] for token in side["logprobs"]["content"]] for side in (found, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-3)


def write_adapter(folder, seed):
    import torch
    from safetensors.torch import save_file

    generator, tensors = torch.Generator().manual_seed(seed), {}
    for layer in range(models.COMMON["num_hidden_layers"]):
        stem = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        for half, shape in (("A", (8, HIDDEN)), ("B", (HIDDEN, 8))):
            tensors[f"{stem}.lora_{half}.weight"] = torch.randn(shape, generator=generator) / 10
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def load_adapter(engine, folder, **fields):
    engine.open(
        "/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder), **fields}
    ).close()


def embeddings(seed, nudged_row=None):
    import torch

    rows, file = torch.randn(100, HIDDEN, generator=torch.Generator().manual_seed(seed)) / 10, io.BytesIO()
    if nudged_row is not None:
        rows[nudged_row, 0] += 1e-3
    torch.save(rows, file)
    return base64.b64encode(file.getvalue()).decode()


class TestWhatARequestBrings:
    @staticmethod
    def assert_refused(pair, prompt, prefill_fields, decode_fields):
        p, d = pair
        ticket = p.prefill(prompt, **prefill_fields)
        with rises(d.fallbacks(reason="mismatch"), 1), pytest.raises(HttpError, match="HTTP 500"):
            d.complete(prompt, ticket, **decode_fields)

    def test_cache_salt(self, pair, lone):
        prompt = random_prompt(100)
        assert_same(hand_off(*pair, prompt, cache_salt="one"), lone.alone(prompt))
        self.assert_refused(pair, prompt, {"cache_salt": "one"}, {"cache_salt": "two"})
        self.assert_refused(pair, prompt, {"cache_salt": "one"}, {})

    def test_prompt_embeddings(self, pair, lone):
        (p, d), fields = pair, {"prompt_embeds": embeddings(0)}
        with rises(d.loaded_tokens, 99):
            assert_same(d.complete(None, p.prefill(None, **fields), **fields), lone.alone(None, **fields))
        self.assert_refused(pair, None, {"prompt_embeds": embeddings(1)}, {"prompt_embeds": embeddings(1, 5)})

    def test_lora(self, pair, lone, tmp_path):
        prompt = random_prompt(100)
        for seed, name in enumerate(("one", "two")):
            for engine in (*pair, lone):
                load_adapter(engine, write_adapter(tmp_path / name, seed))
        assert_same(hand_off(*pair, prompt, model="one"), lone.alone(prompt, model="one"))
        self.assert_refused(pair, prompt, {"model": "one"}, {"model": "two"})
        self.assert_refused(pair, prompt, {"model": "one"}, {})

        # The first adapter now takes the second's weights, on one engine and then on the other.
        (p, d), expected = pair, lone.alone(prompt, model="two")
        with pytest.raises(AssertionError):
            assert_same(lone.alone(prompt, model="one"), expected)
        load_adapter(d, write_adapter(tmp_path / "one", seed=1), load_inplace=True)
        with rises(d.fallbacks(reason="weights"), 1):
            assert_same(hand_off(p, d, prompt, moved=0, model="one"), expected)
        load_adapter(p, tmp_path / "one", load_inplace=True)
        eventually(lambda: reset(d), True)
        assert_same(hand_off(p, d, prompt, model="one"), expected)

    CITY = {  # noqa: RUF012
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima", "Pune"]}, "warm": {"type": "boolean"}},
        "required": ["city", "warm"],
        "additionalProperties": False,
    }

    @pytest.mark.parametrize(
        "fields",
        [
            {"temperature": 1.0, "seed": 7, "presence_penalty": 0.5, "repetition_penalty": 1.2},
            {"structured_outputs": {"regex": "[a-z]{8}-[0-9]{4}"}, "temperature": 1.0, "seed": 7},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
            {
                "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
                "tool_choice": {"type": "function", "function": {"name": "weather"}},
            },
        ],
        ids=["seeded", "regex", "json-schema", "tool-call"],
    )
    def test_sampling_matches_a_lone_engine(self, pair, router, lone, fields):
        # One chunk: on a CPU, vLLM dies of a seeded request's partial prefill.
        messages = [{"role": "user", "content": str(random_prompt(8, seed=0))}]
        prompt_tokens = lone.post("/tokenize", {"messages": messages})["count"]
        with rises(pair[1].loaded_tokens, prompt_tokens - 1):
            found = chat(router, messages, max_tokens=64, **fields)
        expected = chat(lone, messages, max_tokens=64, **fields)
        assert_same_chat(found, expected)
        calls = [
            [call["function"] for call in side["message"].get("tool_calls") or ()]
            for side in (found, expected)
        ]
        assert calls[0] == calls[1]
        assert len(calls[0]) == ("tools" in fields)


@pytest.mark.parametrize(
    ("source", "order"), [("offload-first", "ours-first"), ("ours-first", "offload-first")]
)
def test_beside_an_offloading_connector(engines, lone, source, order):
    p, d, prompt = engines[source], engines[order], random_prompt(150)
    loads = d.metric("vllm:nixl_bytes_transferred_count")
    # vLLM creates this series at the first store, so its absence is a zero.
    stored = Metric(d, lambda: client.total(d.metrics_page(), "vllm:kv_offload_store_bytes_total"))
    stored_before = stored.read()
    with rises(loads, 1):
        assert_same(hand_off(p, d, prompt), lone.alone(prompt))
    eventually(lambda: stored.peek() > stored_before, True)
    eventually(lambda: reset(d), True)  # Both connectors can now supply the prompt, and the first wins.
    we_win = order == "ours-first"
    with rises(loads, int(we_win)):
        assert_same(hand_off(p, d, prompt, moved=149 if we_win else 4 * BLOCK), lone.alone(prompt))
    assert_clean(p, d)
    assert d.fallbacks().read() == 0
