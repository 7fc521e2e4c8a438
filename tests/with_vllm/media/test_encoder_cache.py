"""Shared images on vLLM's real scheduler. Each guard is also run switched off, to show where it is needed."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest

from nixl_connector.errors import SetupError
from tests.with_vllm.harnesses import fallbacks, finish, outcome, prefill, run_until

pytestmark = pytest.mark.slow

CRAMPED = {"num_blocks": 6, "prefix_caching": False, "policy": "priority"}  # Priority picks the victim.

guarded_or_not = pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "unguarded"])


def dies_if(affected, error=RuntimeError, match="Encoder cache miss"):
    return pytest.raises(error, match=match) if affected else nullcontext()


@guarded_or_not
@pytest.mark.parametrize("older_runner", [True, False], ids=["older-runner", "newer-runner"])
def test_a_loaded_request_can_encode_its_image_after_a_preemption(seeing, start, older_runner, guarded):
    p, d = start("kv_producer"), start("kv_consumer", older_runner=older_runner, guarded=guarded, **CRAMPED)
    request = seeing.compose("cat", range(10))
    job = d.add(params=prefill(p, **request), priority=1, max_tokens=50, **request)
    run_until(lambda: job.tokens, p, d)
    d.add(range(20), max_tokens=50)
    with dies_if(older_runner and seeing.HAS_OLDER_RUNNER and not guarded):
        finish(job, p, d)
        assert (outcome(job), job.tokens) == (("length", 21), seeing.right_answer(job))
        assert (job.request.num_preemptions, d.model.encoded) == (1, ["cat"])


@guarded_or_not
@pytest.mark.parametrize("other_image", ["cat", "dog"])
def test_priority_preempts_a_request_in_the_step_that_encodes_its_image(seeing, start, other_image, guarded):
    engine = start("kv_both", policy="priority", num_blocks=6, max_batched_tokens=32, guarded=guarded)
    engine.config.scheduler_config.long_prefill_token_threshold = 16
    low = engine.add(priority=1, max_tokens=8, **seeing.compose(range(48), "cat", range(4)))
    engine.step()
    # Both reach their image in the third step, which has a block only for the first.
    high = engine.add(priority=0, **seeing.compose(range(100, 116), other_image, range(3)))
    rolls_back = hasattr(engine.scheduler.encoder_cache_manager, "try_rollback_allocations")
    with dies_if(not (guarded or rolls_back)):
        run_until(lambda: low.finished and high.finished, engine)
        assert [low.tokens, high.tokens] == [seeing.right_answer(low), seeing.right_answer(high)]
        assert low.request.num_preemptions == 1


def without_content(seeing, kind):
    item = seeing.image("cat", 0, **{"grid" if kind == "declared" else "patches": ([1], kind != "declared")})
    item.is_metadata_only = kind != "declared"  # The front end's word, from vLLM 0.35 on.
    if kind == "empty":
        item.data = None
    return item


@guarded_or_not
@pytest.mark.parametrize("kind", ["declared", "kept-on-cpu", "empty"])
@pytest.mark.parametrize("loses_kv_by", ["miss", "preemption"])
def test_an_image_that_is_only_metadata_fails_alone_once_it_has_no_kv(
    seeing, start, kind, loses_kv_by, guarded
):
    from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver

    p = start("kv_producer")
    d = start("kv_consumer", load_failure_policy="recompute", guarded=guarded, **CRAMPED)
    request = seeing.compose("cat", range(10))
    bare = request | {"mm_features": [without_content(seeing, kind)]}
    ticket = prefill(p, **request)
    served = finish(d.add(params=ticket, **bare), p, d)
    assert (outcome(served), served.tokens) == (("length", 21), seeing.right_answer(served))

    if loses_kv_by == "preemption":
        ticket = prefill(p, **request)
    job = d.add(params=ticket, priority=1, max_tokens=50, **bare)
    run_until(lambda: job.tokens or loses_kv_by == "miss", p, d)
    bystander = d.add(max_tokens=50, **seeing.compose("dog", range(10)))
    affected = not (guarded or hasattr(d.scheduler, "_reject_on_missing_encoder_input"))
    declared = mock.patch.object(PlaceholderMetadataResolver, "fields_for", lambda *_: {"grid"})
    with declared, dies_if(affected, (KeyError, RuntimeError), "pixels|Encoder cache miss"):
        run_until(lambda: job.finished and bystander.finished, p, d)
        assert (job.finish_reason, job.request.num_preemptions) == ("error", loses_kv_by == "preemption")
        assert bystander.tokens == seeing.right_answer(bystander)


def test_a_vllm_that_should_name_its_model_runner_and_does_not_is_refused(seeing, start, monkeypatch):
    guard = seeing.patches.guard_encoder

    def guard_without_the_name(vllm_config):
        with monkeypatch.context() as patch:
            patch.delattr(type(vllm_config), "use_v2_model_runner", raising=False)
            guard(vllm_config)

    monkeypatch.setattr(seeing.patches, "guard_encoder", guard_without_the_name)
    monkeypatch.setattr("vllm.__version__", "0.33.0")
    with pytest.raises(SetupError, match="has no use_v2_model_runner"):
        start("kv_consumer")


def assert_bounded(engine):
    """The worker keeps what the scheduler counts, that fits, and only requests in flight pin any of it."""
    manager, outputs = engine.scheduler.encoder_cache_manager, engine.model.cache.encoder_outputs
    assert outputs.keys() == manager.cached.keys()
    assert sum(map(len, outputs.values())) <= manager.cache_size
    in_flight = {name for name, request in engine.scheduler.requests.items() if not request.is_finished()}
    assert set().union(*manager.cached.values()) <= in_flight


SCHEDULERS = {
    "async-drafts": {"async_scheduling": True, "drafts": 3},
    "async-drafts-priority": {
        "async_scheduling": True,
        "drafts": 3,
        "policy": "priority",
        "aggregated": True,
    },
    "older-runner": {"older_runner": True},
    "older-runner-async-drafts": {"older_runner": True, "async_scheduling": True, "drafts": 2},
}


@pytest.mark.parametrize("prefix_caching", [True, False], ids=["cached", "uncached"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_requests_of_every_fate_share_images_without_a_miss(seeing, start, scheduler, prefix_caching):
    options = {"room": 2, "max_batched_tokens": 24, "prefix_caching": prefix_caching, **SCHEDULERS[scheduler]}
    p = start("kv_producer", **options)
    d = start("kv_consumer", load_failure_policy="recompute", num_blocks=12, **options)
    chance, jobs = random.Random(scheduler), []

    def step(done):
        run_until(lambda: assert_bounded(p) or assert_bounded(d) or done(), p, d)

    for _ in range(60):
        parts = []
        for name in chance.choices(["cat", "dog", "owl"], [4, 1, 1], k=chance.randint(1, 2)):
            # Some end on an image, which is where a rejected draft can reach back to. Two tokens
            # lie between images, as with fewer vLLM 0.32 can stall: see docs/images.md.
            parts += [
                chance.choices(range(100), k=chance.choice([2, 20])),
                name,
                [1] * chance.choice([0, 1, 3]),
            ]
        request = seeing.compose(*parts) | {"priority": chance.randrange(3)}
        leg = p.add(params={"do_remote_decode": True}, **request)
        step(lambda leg=leg: leg.finished)
        jobs.append(d.add(params=leg.ticket, max_tokens=chance.randint(1, 50), **request))
        if chance.random() < 0.3:  # Another image under the same ticket: the load starts, and fails.
            other = seeing.compose(*["fox" if isinstance(part, str) else part for part in parts])
            jobs.append(d.add(params=leg.ticket, max_tokens=chance.randint(1, 50), **other))
        if chance.random() < 0.2 and not (victim := chance.choice(jobs[-4:])).finished:
            d.abort(victim)
        step(lambda: sum(not job.finished for job in jobs) < 6)
    step(lambda: all(job.finished for job in jobs))

    completed = [job for job in jobs if job.finish_reason != "abort"]
    assert [job.tokens for job in completed] == [seeing.right_answer(job) for job in completed]
    happened = {
        "abort": len(completed) < len(jobs),
        "load": d.metrics()["vllm:nixl_received_bytes_total"],
        "failed load": fallbacks(d),
        "preemption of a loaded request": any(j.external_tokens and j.request.num_preemptions for j in jobs),
        "eviction": p.model.evicted and d.model.evicted,
        "rejected draft": d.model.rejected_drafts or "drafts" not in options,
    }
    assert all(happened.values()), happened
