"""Queues, pauses and usage on vLLM's real scheduler, at the default timeouts."""

import time

import pytest

from nixl_connector.handoff.scheduler.load_window import MAX_LOADS
from nixl_connector.testing.harness.options import Model
from tests.with_vllm.harnesses import (
    PREFILL_LEG,
    early_ticket,
    fallbacks,
    finish,
    hand_off,
    held_writes,
    outcome,
    prefill,
    run_until,
)

pytestmark = pytest.mark.slow

PREFIX = list(range(100, 420))


def pause(engine):
    from vllm.v1.core.sched.interface import PauseState

    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    return lambda: engine.scheduler.set_pause_state(PauseState.UNPAUSED)


def both_legs(p, d, prompt, **fields):
    p.add(prompt, PREFILL_LEG, **fields)
    return d.add(prompt, early_ticket(p), **fields)


@pytest.mark.parametrize("wakeable", [False, True])
def test_requests_that_queue_on_the_prefiller_are_not_looked_up_in_each_step(start, executor, wakeable):
    p, d = start("kv_producer"), start("kv_consumer", num_blocks=1024, wakeable=wakeable, **executor)
    hand_off(p, d, [*PREFIX, 1])
    jobs = [both_legs(p, d, [*PREFIX, *[number] * 20]) for number in range(100)]
    d.step()

    manager, lookups = d.scheduler.kv_cache_manager, []
    look_up = manager.coordinator.find_longest_cache_hit
    manager.coordinator.find_longest_cache_hit = lambda *a, **k: lookups.append(a) or look_up(*a, **k)
    finish(d.add(range(5), max_tokens=30), d)
    assert (len(lookups), d.scheduler.get_request_counts()) == (1, (0, 100))

    d.abort(jobs.pop())
    assert d.scheduler.get_request_counts() == (0, 99)
    run_until(lambda: all(job.finished for job in jobs), p, d)
    assert {(*outcome(job), job.local_tokens) for job in jobs} == {("length", 19, 320)}
    assert d.core.reset_prefix_cache() and p.core.reset_prefix_cache()  # For the aborted one's hold.


def test_a_mass_arrival_is_loaded_a_window_at_a_time(start):
    p, d = (start(role, num_blocks=4096, wakeable=True) for role in ("kv_producer", "kv_consumer"))
    prompts = [[1 + number, *range(31)] for number in range(1000)]
    prefills = [p.add(prompt, PREFILL_LEG) for prompt in prompts]
    finish(prefills[-1], p)
    jobs = [d.add(prompt, leg.ticket) for prompt, leg in zip(prompts, prefills, strict=True)]
    with held_writes(p):  # Or a load could end within the step, and make room for another.
        d.step()
        assert d.used_blocks == 2 * MAX_LOADS
        d.abort(jobs.pop(MAX_LOADS))  # The first in line.
    run_until(lambda: not d.scheduler.requests, p, d)
    assert {outcome(job) for job in jobs} == {("length", 31)}


def test_a_pause_of_the_decoder_completes_although_requests_are_parked(start):
    p, d = start("kv_producer"), start("kv_consumer")
    job = both_legs(p, d, PREFIX)
    for _ in range(3):
        d.step()
    resume = pause(d)
    run_until(lambda: not d.has_work, d)  # What vLLM waits for before it answers /pause.
    resume()
    assert outcome(finish(job, p, d)) == ("length", 319)


def test_a_paused_decoder_gets_what_the_prefiller_could_keep_and_computes_the_rest(start, policy):
    p = start("kv_producer", num_blocks=45)
    d, other = start("kv_consumer", load_failure_policy=policy), start("kv_consumer")
    resume = pause(d)
    jobs = [d.add(prompt, prefill(p, prompt)) for prompt in (range(300), range(1, 301))]
    bystander = finish(p.add(range(2, 302), PREFILL_LEG), p, d)
    assert outcome(finish(other.add(range(2, 302), bystander.ticket), p, other, d)) == ("length", 299)
    resume()
    assert sorted(outcome(finish(job, p, d)) for job in jobs) == [("length", 0), ("length", 299)]
    assert fallbacks(d) == {"stalled": 1}


@pytest.mark.parametrize("model", [Model(), Model(sliding_window=32)], ids=["full", "window"])
def test_a_prefiller_that_is_paused_in_mid_prompt_keeps_no_block_of_the_decoders(start, model):
    p, d = start("kv_producer", max_batched_tokens=64, model=model), start("kv_consumer", model=model)
    job = both_legs(p, d, PREFIX)
    p.step()
    run_until(lambda: d.used_blocks, d)
    resume = pause(p)
    run_until(lambda: not d.used_blocks, p, d)
    resume()
    assert (outcome(finish(job, p, d)), fallbacks(d)) == (("length", 319), {})


def test_a_request_is_asked_for_from_the_input_thread(start):
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

    from nixl_connector.testing.harness.engine import Job

    p, d = start("kv_producer"), start("kv_consumer")
    params = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": prefill(p, PREFIX)})
    unset = dict.fromkeys(
        ["mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"]
    )
    sent = EngineCoreRequest("r", PREFIX, sampling_params=params, arrival_time=time.time(), **unset)
    request, _ = d.core.preprocess_add_request(sent)
    run_until(lambda: p.connector.scheduler.control_thread.controller.as_source.leases, p)
    assert outcome(finish(d.submit(Job(request)), p, d)) == ("length", 319)


@pytest.mark.parametrize(("says", "cached_tokens"), [(True, 320), (False, 160)])
def test_usage_is_the_prefillers_hit_or_our_own_if_it_does_not_say(start, monkeypatch, says, cached_tokens):
    p, d = start("kv_producer"), start("kv_consumer")
    finish(p.add([*PREFIX, 1]), p), finish(d.add([*PREFIX[:160], 1]), d)
    if not says:  # As an earlier release.
        monkeypatch.setattr(p.connector.scheduler.core, "save", without_hit(p.connector.scheduler.core.save))
    job = both_legs(p, d, [*PREFIX, *range(100)])
    stats = job.request.prefill_stats
    assert outcome(finish(job, p, d)) == ("length", 259)
    assert stats.num_cached_tokens == cached_tokens


def without_hit(save):
    return lambda *arguments, **options: save(*arguments, **options | {"hit_tokens": None})


def test_so_it_is_where_the_decoder_has_nothing_to_load(start):
    p, d, prompt = start("kv_producer"), start("kv_consumer"), [*PREFIX, 1]
    finish(d.add(prompt), d)
    job = both_legs(p, d, prompt)
    stats = job.request.prefill_stats
    assert (outcome(finish(job, p, d)), job.local_tokens, stats.num_cached_tokens) == (("length", 0), 320, 0)
