"""Dynamo's own front end and workers, started by launch/dynamo.sh. A lone vLLM gives the right answers.

The tests share one deployment and change its weights, so they run in order.
"""

import base64
import io
import json
import os
import random
import secrets
from contextlib import suppress
from functools import partial
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import pytest

from nixl_connector.tools import client, process
from tests.e2e.fleet import (
    FLAGS,
    SMALL_STAGING,
    START_TIMEOUT_S,
    Client,
    HttpError,
    arguments,
    eventually,
    random_prompt,
    telling_lines,
)
from tests.platforms import harness
from tests.platforms.dynamo import qwen
from tests.support import vllms

RECIPE = str(vllms.ROOT / "launch/dynamo.sh")
VLLM = "0.31.0"
MODEL = FLAGS["--served-model-name"]
ENGINE = {flag: value for flag, value in FLAGS.items() if "uvicorn" not in flag} | {
    "--limit-mm-per-prompt": {"image": 2, "video": 0},
    "--skip-mm-profiling": True,
    "--max-num-seqs": 4,
    "--max-num-batched-tokens": 256,
    "--enable-lora": True,
    "--max-lora-rank": 8,
}
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
INTRODUCTION = "Here is a picture that a friend of mine has sent me. " * 4  # Over a name's stride of tokens.


class Worker(Client):
    def metric(self, name, **labels):
        return client.total(client.fetch(f"{self.url}/metrics"), name, **labels)

    def loaded_tokens(self):
        return harness.loaded_tokens(f"{self.url}/metrics")

    def call(self, route, **body):
        answer = self.post(f"/engine/{route}", body)
        assert answer["status"] in ("ok", "success"), answer

    def update(self, route, **body):
        self.call("pause_generation")
        self.call(route, **body)
        self.call("resume_generation")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamo")
    checkpoints = [str(qwen.build(folder, seed)) for seed in range(3)]
    env = harness.environment("dynamo", VLLM)
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).with_name("site"))
    env |= {
        "NIXL_CONNECTOR_SECRET": secrets.token_hex(32),
        "ADDRESS": harness.ADDRESS,
        "EXTRA_CONFIG": json.dumps(SMALL_STAGING),
        "DYN_FILE_KV": str(folder / "discovery"),
        "DYN_LORA_ENABLED": "true",
        "DYN_LORA_HOTSWAP_ENABLED": "true",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    }
    engine = [checkpoints[0], *arguments(ENGINE)]
    worker = [*engine, "--enable-multimodal", "--worker-extension-cls", "trainer_extension.Trainer"]
    commands = {
        "frontend": (8000, [RECIPE, "frontend"]),
        "prefill": (8100, [RECIPE, "prefill", *worker]),
        "decode": (8200, [RECIPE, "decode", *worker]),
        "lone": (8300, ["python3", "-m", "vllm.entrypoints.cli.main", "serve", *engine, "--port", "8300"]),
    }
    servers = {}
    try:
        for name, (port, command) in commands.items():
            url, log = f"http://127.0.0.1:{port}", folder / f"{name}.log"
            servers[name] = process.Server(name, command, url=url, log=log, env=env)
        process.wait_healthy(list(servers.values()), START_TIMEOUT_S)
        found = SimpleNamespace(
            front=Client(servers["frontend"].url),
            p=Worker(servers["prefill"].url),
            d=Worker(servers["decode"].url),
            lone=Client(servers["lone"].url),
            checkpoints=checkpoints,
            d_log=servers["decode"].log,
        )
        await_hand_offs(found)
        yield found
    finally:
        for name, server in servers.items():
            print(f"--- {name}", *telling_lines("\n".join(server.log_tail())), sep="\n")
        process.stop(servers.values(), grace_s=0)


def await_hand_offs(site, model=MODEL):
    """Until the front end has found both workers. Before that it refuses, or sends only to one."""

    def reaches_prefill():
        before = site.p.metric("vllm:prompt_tokens_total")
        with suppress(HttpError):
            site.front.post("/v1/completions", {"model": model, "prompt": random_prompt(4), "max_tokens": 1})
        return site.p.metric("vllm:prompt_tokens_total") > before

    eventually(reaches_prefill, True, timeout_s=120)


def logprobs(answer):
    found = answer["choices"][0]["logprobs"]
    return found.get("token_logprobs") or [token["logprob"] for token in found["content"]]


def assert_same(site, path, body, *, lone_model=MODEL, kept=0):
    """Of the prompt but its last token, all must move except `kept` tokens, or nothing if that is None.

    Logprobs are compared and not texts, since Dynamo has a detokeniser of its own.
    """
    body = GREEDY | {"model": MODEL} | body
    expected = site.lone.post(path, body | {"model": lone_model, "cache_salt": secrets.token_hex(8)})
    before = site.d.loaded_tokens()
    answer = site.front.post(path, body)
    assert len(logprobs(answer)) == GREEDY["max_tokens"]
    assert logprobs(answer) == pytest.approx(logprobs(expected), abs=2e-3)
    moved = 0 if kept is None else expected["usage"]["prompt_tokens"] - 1 - kept
    eventually(lambda: site.d.loaded_tokens() - before, moved)
    return expected


def assert_answers(site, prompt=None, model=MODEL, **options):
    body = {"model": model, "prompt": prompt or random_prompt(100), "logprobs": 1}
    assert_same(site, "/v1/completions", body, **options)


def assert_computes(site, **options):
    """The answer is right, and the decode worker has refused the KV for its weights."""
    refusals = partial(site.d.metric, "vllm:nixl_fallbacks_total", reason="weights")
    before = refusals()
    assert_answers(site, kept=None, **options)
    eventually(lambda: refusals() - before, 1)


def test_a_prompt_is_handed_off(site):
    assert_answers(site, random_prompt(40))
    assert_answers(site, random_prompt(300))  # In two chunks.
    assert_answers(site, "The quick brown fox jumps over the lazy dog, and then it does so again.")
    assert site.d.metric("vllm:nixl_received_bytes_total") > 0
    assert site.d.metric("vllm:nixl_fallbacks_total") == 0


# Images.


def chat_about(*seeds, uuid=None, introduction=INTRODUCTION):
    from PIL import Image

    content = [{"type": "text", "text": introduction}]
    for seed in seeds:
        file = io.BytesIO()
        Image.frombytes("RGB", (168, 112), random.Random(seed).randbytes(168 * 112 * 3)).save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content.append({"type": "image_url", "image_url": {"url": url}} | ({"uuid": uuid} if uuid else {}))
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What is in it?"}]}]
    return {"model": MODEL, "messages": messages, "logprobs": True, "top_logprobs": 1}


def assert_sees(site, body, hit=0):
    """`hit` is what the decode worker has cached."""
    return assert_same(site, "/v1/chat/completions", body, kept=hit)


def test_images_are_handed_off_and_told_apart(site):
    first = assert_sees(site, chat_about(1))
    tokens = first["usage"]["prompt_tokens"]
    text = site.lone.post("/tokenize", {"messages": chat_about(1)["messages"]})["tokens"]
    before_image = text.index(qwen.TOKENS["<|image_pad|>"])
    assert before_image > 64
    second = assert_sees(site, chat_about(2), hit=before_image // 16 * 16)
    assert logprobs(second) != pytest.approx(logprobs(first), abs=0.02)
    assert_sees(site, chat_about(1), hit=(tokens - 1) // 16 * 16)
    assert_sees(site, chat_about(3, 4, introduction="Two:"))
    assert_sees(site, chat_about(5, uuid="named-by-the-client", introduction="One:"))


# Weights.


def test_a_lora_is_handed_off_only_between_equal_copies(site, tmp_path):
    def load(worker, folder, seed):
        source = {"uri": qwen.write_adapter(tmp_path / folder, seed).as_uri()}
        worker.call("load_lora", lora_name="policy", source=source)

    for seed, name in enumerate(("old", "new")):
        adapter = {"lora_name": name, "lora_path": str(qwen.write_adapter(tmp_path / name, seed))}
        site.lone.open("/v1/load_lora_adapter", adapter).close()
    load(site.p, "p-old", 0), load(site.d, "d-old", 0)
    await_hand_offs(site, "policy")
    assert_answers(site, model="policy", lone_model="old")
    load(site.d, "d-new", 1)
    assert_computes(site, model="policy", lone_model="new")
    load(site.p, "p-new", 1)
    assert_answers(site, model="policy", lone_model="new")

    prompt = random_prompt(20)
    by_model = [logprobs(site.lone.complete(prompt, model=name)) for name in (MODEL, "old", "new")]
    assert all(one != pytest.approx(other, abs=0.02) for one, other in combinations(by_model, 2))


def reload_lone(site, checkpoint):
    site.lone.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": checkpoint}})


def test_an_update_from_disk_mixes_nothing(site):
    site.d.update("update_weights_from_disk", model_path=site.checkpoints[1])
    reload_lone(site, site.checkpoints[1])
    assert_computes(site)
    site.p.update("update_weights_from_disk", model_path=site.checkpoints[1])
    assert_answers(site)


@pytest.mark.parametrize("uuid", [None, "named-again"])
def test_an_image_whose_hand_off_misses_fails_with_the_cause(site, uuid):
    site.p.update("update_weights_from_disk", model_path=site.checkpoints[1])
    before = site.d_log.read_text().count("came as made-up embeddings")
    with pytest.raises(HttpError) as refusal:
        site.front.post("/v1/chat/completions", GREEDY | chat_about(6, uuid=uuid))
    assert refusal.value.status == 500
    assert site.d_log.read_text().count("came as made-up embeddings") == before + 1
    site.d.update("update_weights_from_disk", model_path=site.checkpoints[1])
    assert_answers(site)


def test_an_update_by_an_extension_mixes_nothing_and_can_be_labelled(site):
    update = partial(Worker.update, route="update_weights_from_distributed", source=site.checkpoints[0])
    update(site.d)
    reload_lone(site, site.checkpoints[0])
    assert_computes(site)
    update(site.p)
    assert_answers(site)
    update(site.p)  # As if the decode worker had restarted, and so counted one less.
    assert_computes(site)
    for worker in (site.p, site.d):
        worker.update("update_weights_from_distributed", engine_rpc="update_weight_version", new_version="7")
    assert_answers(site)


def test_a_flush_leaves_nothing_cached_or_held(site):
    prompt = random_prompt(100)
    for _ in range(2):
        assert_answers(site, prompt)
        for worker in (site.p, site.d):
            worker.call("flush_cache")
    for worker in (site.p, site.d):
        eventually(partial(worker.metric, "vllm:kv_cache_usage_perc"), 0)
