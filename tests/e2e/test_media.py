"""A tiny SmolVLM on real engines. The decoder has room for two requests and no prefix cache."""

import base64
import io
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.fleet import (
    HINTED,
    PREFILL_LEG,
    HttpError,
    Metric,
    Spec,
    assert_clean,
    fleet,
    hint,
    rises,
    scratch,
)
from tests.support import models, vllms

pytestmark = [pytest.mark.engines, pytest.mark.slow]

FLAGS = {
    "--max-model-len": 192,
    "--block-size": 32,
    "--mm-processor-kwargs": {"do_image_splitting": False, "size": {"longest_edge": 512}},
    "--limit-mm-per-prompt": {"image": 1},
    "--mm-processor-cache-gb": 0.001,  # Too small for an image, so none is filled in from an earlier request.
    "--skip-mm-profiling": True,
    "--enable-scale-out": True,
    "--enable-logging-iteration-details": True,
}
LONG = 56  # Tokens of an answer that outgrows the room which another request leaves.
CRAMPED = {"--num-gpu-blocks-override": 8, "--no-enable-prefix-caching": True}


@pytest.fixture(scope="module", params=[vllms.NEWEST, vllms.CPU_BUILD])
def engines(request):
    """The newest schedules asynchronously. The CPU build has the older runner, which needs our guards."""
    recompute = {"kv_load_failure_policy": "recompute"}
    both = {"model": models.build_seeing(scratch()), "vllm": request.param}
    with fleet(
        Spec("kv_producer", HINTED, flags=FLAGS, **both),
        Spec("kv_consumer", HINTED, recompute, FLAGS | CRAMPED, **both),
    ) as started:
        yield started


@pytest.fixture
def pair(engines):
    yield engines
    assert_clean(*engines)
    assert "Encoder cache miss" not in engines[1].log.read_text()


def messages(colour):
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this?"},
    ]
    return [{"role": "user", "content": parts}]


def body(colour, params=None, max_tokens=3, **fields):
    greedy = {"temperature": 0, "logprobs": True, "ignore_eos": True, "return_token_ids": True}
    return {
        "messages": messages(colour),
        "kv_transfer_params": params,
        "max_tokens": max_tokens,
        **greedy,
    } | fields


def chat(engine, *arguments, **fields):
    return engine.post("/v1/chat/completions", body(*arguments, **fields))


def prefill(p, colour):
    """The ticket, and the prompt's tokens."""
    answer = chat(p, colour, PREFILL_LEG, max_tokens=1)
    return answer["kv_transfer_params"], answer["prompt_token_ids"]


def said(answer):
    choice = answer["choices"][0]
    return choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]]


def alone(engine, colour, **fields):
    tokens, logprobs = said(chat(engine, colour, cache_salt=str(random.random()), **fields))
    return tokens, pytest.approx(logprobs, abs=5e-3)


def encoded(engine):
    """How many images the engine has encoded, by its log."""
    return Metric(engine, lambda: sum(map(int, re.findall(r"encoder inputs: (\d+)", engine.log.read_text()))))


def preemptions(engine):
    return engine.metric("vllm:num_preemptions_total").read()


@pytest.fixture(scope="module")
def references(engines):
    return {colour: alone(engines[0], colour) for colour in ("red", "blue")}


@pytest.fixture(scope="module")
def expected(engines):
    return {length: alone(engines[0], "red", max_tokens=length) for length in (2, LONG)}


def test_each_image_gets_its_own_kv_and_the_decoder_encodes_neither(pair, references):
    p, d = pair
    prompts = []
    for engine in pair:
        engine.post("/reset_encoder_cache", {})
    assert p.post("/reset_prefix_cache", {})["success"]
    with rises(encoded(p), 2), rises(encoded(d), 0):
        for colour in references:
            ticket, prompt = prefill(p, colour)
            with rises(d.loaded_tokens, len(prompt) - 1):
                answer = chat(d, colour, ticket)
            assert said(answer) == references[colour]
            prompts.append(prompt)
    assert prompts[0] == prompts[1]
    assert said(answer) != references["red"]


def test_swapped_tickets_still_find_their_own_image(pair, references):
    p, d = pair
    (red, prompt), (blue, _) = prefill(p, "red"), prefill(p, "blue")
    with rises(d.loaded_tokens, 2 * (len(prompt) - 1)):
        assert said(chat(d, "red", blue)) == references["red"]
        assert said(chat(d, "blue", red)) == references["blue"]


def test_the_kv_of_another_image_is_not_taken(pair, references):
    p, d = pair
    assert p.post("/reset_prefix_cache", {})["success"]  # Or D would rightly load the blue one from there.
    ticket, _ = prefill(p, "red")
    with rises(d.loaded_tokens, 0), rises(d.fallbacks(reason="mismatch"), 1):
        assert said(chat(d, "blue", ticket)) == references["blue"]


def test_placeholders_without_their_image_fail_instead_of_being_read_as_text(pair):
    p, d = pair
    ticket, prompt = prefill(p, "red")
    with pytest.raises(HttpError, match="HTTP 500"):
        d.complete(prompt, ticket)
    assert d.complete(prompt[:4])["choices"]


def test_an_image_that_is_only_metadata_is_served_from_kv_or_fails_alone(pair, references):
    p, d = pair
    rendered = p.post("/v1/chat/completions/render", body("red"))
    rendered["features"]["kwargs_data"] = None
    ticket, prompt = prefill(p, "red")
    # Up to 0.34 vLLM takes such items only beside some `ec_transfer_params`. With those, 0.35 would die.
    leg = rendered | {"kv_transfer_params": ticket, "ec_transfer_params": {"unused": True}}
    d.post("/reset_encoder_cache", {})
    with rises(d.loaded_tokens, len(prompt) - 1):
        assert d.post("/inference/v1/generate", leg)["choices"][0]["token_ids"] == references["red"][0]

    with pytest.raises(HttpError, match="HTTP 500"):
        d.post("/inference/v1/generate", leg)  # The ticket is spent.
    assert d.complete(prompt[:4])["choices"]


def test_a_loaded_request_that_is_preempted_encodes_its_image_after_all(pair, expected):
    p, d = pair
    d.post("/reset_encoder_cache", {})
    before = preemptions(d)
    tickets = [prefill(p, "red")[0] for _ in range(2)]
    with rises(encoded(d), 1), rises(d.fallbacks(), 0), ThreadPoolExecutor() as clients:
        answers = list(clients.map(lambda ticket: chat(d, "red", ticket, max_tokens=LONG), tickets))
    assert [said(answer) for answer in answers] == [expected[LONG]] * 2
    assert preemptions(d) > before


def test_one_image_is_shared_by_requests_of_every_fate(pair, expected):
    p, d = pair
    spent = prefill(p, "red")[0]
    chat(d, "red", spent)
    d.post("/reset_encoder_cache", {})
    before = preemptions(d)
    tickets = [prefill(p, "red")[0] for _ in range(5)]

    def finish(length):
        assert said(chat(d, "red", tickets.pop(), max_tokens=length)) == expected[length]

    def fail_to_load(length):  # The salt keeps it from the others' holds, but not from their image.
        assert said(chat(d, "red", spent, max_tokens=length, cache_salt="other")) == expected[length]

    def abort(length):
        with d.open("/v1/chat/completions", body("red", tickets.pop(), length, stream=True)) as stream:
            assert stream.readline().startswith(b"data:")

    calls = [(finish, LONG), (fail_to_load, LONG), (abort, LONG), (finish, LONG)]
    calls += [(finish, 2), (abort, LONG), (fail_to_load, 2)]
    with rises(encoded(d), 1), rises(d.fallbacks(), 2), ThreadPoolExecutor(len(calls)) as clients:
        for client in [clients.submit(*call) for call in calls]:
            client.result()
    assert preemptions(d) > before


def test_a_cached_prefix_is_shared_only_with_the_same_image(pair, references):
    p, d = pair
    assert p.post("/reset_prefix_cache", {})["success"]
    chat(p, "red")
    p.flush_metrics()
    for colour, moved in (("blue", 0), ("red", 64)):
        with rises(d.loaded_tokens, moved):
            assert said(chat(d, colour, hint(p))) == references[colour]
