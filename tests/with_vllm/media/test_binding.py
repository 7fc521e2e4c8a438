"""A hand-off is bound to its media, and a hold that requests share lasts exactly as long as they need it."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest

from nixl_connector.errors import SetupError
from nixl_connector.testing.harness.options import CONNECTORS
from tests.support.models import build_seeing
from tests.support.routers import as_vllm_router_passes_on, vllm_router_id
from tests.with_vllm.harnesses import (
    SOON_S,
    assert_clean,
    fallbacks,
    finish,
    held_writes,
    outcome,
    prefill,
    run_until,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def p(start):
    return start("kv_producer")


@pytest.fixture
def d(start):
    return start("kv_consumer", load_failure_policy="recompute", prefix_caching=False)


@pytest.fixture
def cat(seeing):
    return seeing.compose(range(70), "cat", range(18))


def test_the_decoder_does_not_encode_what_it_received(seeing, p, d, cat):
    job = finish(d.add(params=prefill(p, **cat), max_tokens=3, **cat), p, d)
    assert (outcome(job), job.tokens) == (("length", 99), seeing.right_answer(job))
    assert (p.model.encoded, d.model.encoded) == (["cat"], [])


def test_it_encodes_only_an_image_that_holds_the_last_token(seeing, p, d):
    request = seeing.compose("cat", range(5), "dog")
    job = finish(d.add(params=prefill(p, **request), **request), p, d)
    assert (outcome(job), job.tokens, d.model.encoded) == (("length", 28), seeing.right_answer(job), ["dog"])


def test_with_another_image_only_the_text_before_it_is_shared(seeing, p, d, cat):
    job = finish(d.add(params=prefill(p, **cat), **seeing.compose(range(70), "dog", range(18))), p, d)
    assert (outcome(job), job.tokens, d.model.encoded) == (("length", 64), seeing.right_answer(job), ["dog"])


def test_swapped_tickets_each_get_their_own_image(seeing, p, d):
    requests = [seeing.compose(name, range(18)) for name in ("cat", "dog")]
    tickets = [prefill(p, **request) for request in requests]
    jobs = [d.add(params=ticket, **request) for ticket, request in zip(tickets[::-1], requests, strict=True)]
    run_until(lambda: all(job.finished for job in jobs), p, d)
    assert [(outcome(job), job.tokens) for job in jobs] == [
        (("length", 29), seeing.right_answer(j)) for j in jobs
    ]
    assert d.model.encoded == []


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("prompt_logprobs", [False, True], ids=["plain", "prompt-logprobs"])
def test_a_leg_without_its_media_fails_and_frees_the_hold(
    start, p, cat, policy, asynchronous, prompt_logprobs
):
    from vllm import SamplingParams

    d = start("kv_consumer", load_failure_policy=policy, async_scheduling=asynchronous)
    ticket = prefill(p, **cat)
    sampling = partial(SamplingParams, prompt_logprobs=1 if prompt_logprobs else None)
    with mock.patch("nixl_connector.testing.harness.engine.SamplingParams", sampling):
        job = d.add(cat["prompt"], ticket)
    bystander = d.add(range(5))
    run_until(lambda: job.finished and bystander.finished, p, d)
    assert (job.finish_reason, job.tokens, bystander.finish_reason) == ("error", [], "length")
    assert_clean(p, d)
    assert fallbacks(d) == {"mismatch": 1}


def test_a_leg_without_its_media_fails_even_if_the_hold_is_gone(p, d, cat):
    ticket = prefill(p, **cat)
    finish(d.add(params=ticket, **cat), p, d)
    assert finish(d.add(cat["prompt"], ticket), p, d).finish_reason == "error"


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("kept", [(), ("cat",)], ids=["none", "one of two"])
def test_the_source_notices_missing_media_where_the_router_wrote_the_ticket(start, seeing, p, policy, kept):
    d, both = (
        start("kv_consumer", load_failure_policy=policy),
        seeing.compose("cat", range(5), "dog", range(5)),
    )
    name = vllm_router_id()
    ticket = as_vllm_router_passes_on(prefill(p, name=name, **both), name)
    job = finish(d.add(params=ticket, **both | {"mm_features": both["mm_features"][: len(kept)]}), p, d)
    assert (job.finish_reason, job.tokens, fallbacks(d)) == ("error", [], {"mismatch": 1})
    job = finish(d.add(params=ticket, **both), p, d)
    assert (job.external_tokens, job.tokens) == (len(both["prompt"]) - 1, seeing.right_answer(job))


def test_a_text_prompt_with_the_ticket_of_an_image_is_an_ordinary_miss(seeing, p, d, cat):
    job = finish(d.add(range(500, 530), prefill(p, **cat)), p, d)
    assert (outcome(job), job.tokens) == (("length", 0), seeing.right_answer(job))


@pytest.mark.parametrize("ticket_of", [range(30), range(1, 31), None], ids=["match", "miss", "no-hand-off"])
def test_a_position_delta_never_reaches_a_worker(p, d, ticket_of):
    ticket = {} if ticket_of is None else prefill(p, ticket_of)
    sent = []
    d.controls.during_forward = lambda step: sent.extend(step.scheduled_new_reqs)
    finish(d.add(range(30), ticket | {"mrope_position_delta": -7}), p, d)
    assert [new.sampling_params.extra_args["kv_transfer_params"] for new in sent] == [ticket]


def test_identical_prompts_share_blocks_until_the_last_hold_goes(p, d, cat):
    tickets = [prefill(p, **cat) for _ in range(3)]
    shared = 96 // 16  # Each has a last block of its own.
    assert (p.used_blocks, p.model.encoded) == (shared + 3, ["cat"])
    for ticket, left in zip(tickets, (shared + 2, shared + 1, 0), strict=True):
        assert outcome(finish(d.add(params=ticket, **cat), p, d)) == ("length", 99)
        run_until(lambda left=left: p.used_blocks == left, p, d, timeout_s=SOON_S)


@pytest.mark.parametrize("first_ends_by", ["length", "abort"])
@pytest.mark.parametrize("last_ends_by", ["length", "abort"])
def test_one_hold_stays_for_its_last_user(start, p, d, cat, first_ends_by, last_ends_by):
    queueing = start("kv_consumer")
    ticket = prefill(p, **cat)
    holds = p.connector.scheduler.control_thread.controller.as_source.holds
    run_until(lambda: list(holds), p)
    (hold,) = holds
    last = queueing.add(params=ticket, **cat)  # Announced, but not stepped.
    with held_writes(p) as claims:
        first = d.add(params=ticket, **cat)
        run_until(lambda: len(hold.leases) == 2 and claims(), p, d)
        if first_ends_by == "abort":
            d.abort(first)
    run_until(lambda: first.finished and len(hold.leases) == 1, p, d)
    assert_clean(d)
    p.step()
    assert (first.finish_reason, p.used_blocks) == (first_ends_by, 7)

    if last_ends_by == "abort":
        queueing.abort(last)
    finish(last, p, queueing)
    assert outcome(last) == (("abort", 0) if last_ends_by == "abort" else ("length", 99))
    assert_clean(p)


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    return str(build_seeing(tmp_path_factory.mktemp("models")))


@pytest.mark.parametrize(
    ("arguments", "refused"),
    [
        ({"enable_prefix_caching": False, "mm_processor_cache_gb": 0}, True),
        ({"enable_prefix_caching": False, "mm_processor_cache_gb": 0.001}, False),
        ({"enable_prefix_caching": True, "mm_processor_cache_gb": 0}, False),
        ({"enable_prefix_caching": False, "mm_processor_cache_gb": 0, "language_model_only": True}, False),
    ],
)
def test_an_engine_that_would_not_hash_its_images_is_refused(arguments, refused, image_model):
    from vllm.config import KVTransferConfig

    from nixl_connector.engine.setup import read_setup
    from tests.with_vllm.kv_cache.caches import engine_config

    config = engine_config(image_model, skip_tokenizer_init=False, **arguments)
    config.kv_transfer_config = KVTransferConfig(
        kv_role="kv_both", kv_buffer_device="cpu", **CONNECTORS["ours"]
    )
    with pytest.raises(SetupError, match="--mm-processor-cache-gb") if refused else nullcontext():
        assert read_setup(config).receives


@pytest.mark.parametrize(
    ("role", "cache", "is_dynamo", "refused"),
    [
        ("kv_consumer", "shm", True, True),
        ("kv_consumer", "lru", True, False),
        ("kv_consumer", "shm", False, False),
        ("kv_producer", "shm", True, False),
    ],
)
def test_a_dynamo_worker_that_could_not_see_made_up_images_is_refused(
    role, cache, is_dynamo, refused, image_model
):
    from vllm.config import KVTransferConfig

    from nixl_connector.engine.setup import read_setup
    from tests.with_vllm.kv_cache.caches import engine_config

    config = engine_config(image_model, skip_tokenizer_init=False, mm_processor_cache_type=cache)
    config.kv_transfer_config = KVTransferConfig(kv_role=role, kv_buffer_device="cpu", **CONNECTORS["ours"])
    config.additional_config = {"consolidator_endpoints": None} if is_dynamo else {}
    with pytest.raises(SetupError, match="--mm-processor-cache-type") if refused else nullcontext():
        read_setup(config)
