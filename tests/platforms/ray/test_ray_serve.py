"""Real Ray Serve LLM, with vLLM's Ray executor as on GPUs. The tests share one deployment."""

import json
import random
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.e2e.fleet import HttpError, eventually, random_prompt, scratch
from tests.e2e.test_media import messages
from tests.platforms.harness import assert_handed_off
from tests.platforms.ray.conftest import MODEL, START_TIMEOUT_S
from tests.support import models
from tests.support.installs import ROOT, run

pytestmark = pytest.mark.timeout(2 * START_TIMEOUT_S)

SIDES = ("Prefill", "Decode")
CHAT = "/v1/chat/completions"
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


def check(ray, lone, prompt=None, moved=None):
    assert_handed_off(ray.ask, lone, ray.loaded_tokens, prompt or random_prompt(150), moved)


@contextmanager
def rises(read, by):
    before = read()
    yield
    eventually(lambda: read() - before, by, timeout_s=60)


def logprobs(answer):
    found = answer["choices"][0]["logprobs"]
    return found.get("token_logprobs") or [token["logprob"] for token in found["content"]]


def alone(lone, path, body):
    return lone.post(path, body | {"cache_salt": str(random.random())})


def near(answer):
    return pytest.approx(logprobs(answer), abs=2e-3)


@pytest.mark.parametrize(
    "prompt", [random_prompt(17), random_prompt(400), "Text is tokenised only once. " * 9]
)
def test_a_completion_is_handed_off(ray, lone, prompt):
    check(ray, lone, prompt)


def test_the_connectors_own_metrics_are_exported(ray, lone):
    check(ray, lone)
    eventually(lambda: "ray_vllm_nixl_received_bytes_total{" in ray.metrics_page(), True, timeout_s=60)


def test_streams_at_once(ray, lone):
    def stream(prompt):
        body = {"model": MODEL, "prompt": prompt, "logprobs": 1, "stream": True, **GREEDY}
        with ray.open("/v1/completions", body) as lines:
            chunks = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
        return [value for chunk in chunks for value in logprobs(chunk)]

    prompts = [random_prompt(100) for _ in range(8)]
    with rises(ray.loaded_tokens, 8 * 99), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(stream, prompts)) == [near(lone.alone(prompt)) for prompt in prompts]


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_the_decoder_names_the_real_image(ray, lone, colour):
    """KV is named by its image's hash, so none would move if D had been given anything else."""
    body = {"messages": messages(colour), "logprobs": True, "cache_salt": colour, **GREEDY}
    expected = alone(lone, CHAT, body)
    assert logprobs(alone(lone, CHAT, body | {"messages": messages("green")})) != near(expected)
    with rises(ray.loaded_tokens, expected["usage"]["prompt_tokens"] - 1):
        assert logprobs(ray.ask(body, CHAT)) == near(expected)


def write_adapter(folder, seed):
    generator, stem = torch.Generator().manual_seed(seed), "base_model.model.model.text_model.layers.0"
    tensors = {
        f"{stem}.mlp.down_proj.lora_{half}.weight": torch.randn(shape, generator=generator) / 3
        for half, shape in (("A", (8, 64)), ("B", (64, 8)))
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def test_each_multiplexed_adapter_gets_its_own_kv(ray, lone):
    body = {"prompt": random_prompt(100), "logprobs": 1, **GREEDY}
    others = [logprobs(alone(lone, "/v1/completions", body))]
    for seed, name in enumerate(("one", "two")):
        write_adapter(folder := ray.adapters / name, seed)
        lone.open("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}).close()
        expected = alone(lone, "/v1/completions", body | {"model": name})
        assert near(expected) not in others
        with rises(ray.loaded_tokens, 99):
            assert logprobs(ray.ask(body | {"model": f"{MODEL}:{name}"})) == near(expected)
        others.append(logprobs(expected))


def negated(projection):
    """The folder of the model with other weights."""
    folder = shutil.copytree(models.build_seeing(scratch()), scratch() / projection)
    tensors = load_file(folder / "model.safetensors")
    turned = {
        name: -tensor for name, tensor in tensors.items() if "text_model" in name and projection in name
    }
    save_file(tensors | turned, folder / "model.safetensors")
    return str(folder)


def test_an_update_of_one_side_mixes_no_kv(ray, lone):
    update = {"method": "reload_weights", "kwargs": {"weights_path": negated("k_proj")}}
    check(ray, lone, prompt := random_prompt(150))
    old = lone.alone(prompt)
    lone.post("/collective_rpc", update)
    assert logprobs(lone.alone(prompt)) != near(old)

    ray.broadcast("Decode", "collective_rpc", **update)
    with rises(lambda: ray.fallbacks("weights"), 1):
        check(ray, lone, prompt, moved=0)

    # P has the prompt in its prefix cache, from the old weights, and nobody resets that.
    ray.broadcast("Prefill", "collective_rpc", **update)
    ray.broadcast("Decode", "reset_prefix_cache")
    check(ray, lone, prompt)


def test_the_manuals_update_brings_both_sides_to_new_weights(ray, lone):
    with pytest.raises(HttpError, match="404"):
        ray.post("/collective_rpc", {"model": MODEL, "method": "reload_weights"})
    check(ray, lone, prompt := random_prompt(150))
    old, weights = lone.alone(prompt), negated("v_proj")
    lone.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": weights}})
    assert logprobs(lone.alone(prompt)) != near(old)
    ray.broadcast("Decode", "collective_rpc", method="reload_weights")  # Only the label can make up for this.
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray-serve.md").read_text(), re.DOTALL)
    run(sys.executable, "-c", script.replace("/models/step-100", weights), env=ray.env)
    check(ray, lone, prompt)


@pytest.mark.parametrize(
    "methods", [["reset_prefix_cache"], ["pause", "resume"], ["sleep", "wakeup"]], ids=str
)
def test_what_clears_the_caches_is_followed_by_a_whole_hand_off(ray, lone, methods):
    check(ray, lone, prompt := random_prompt(150))
    for method in methods:
        for side in SIDES:
            ray.broadcast(side, method)
    check(ray, lone, prompt)
