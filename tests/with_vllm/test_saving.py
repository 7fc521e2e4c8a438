"""The save set, under vLLM's scheduler."""

import time

import pytest

from nixl_connector.testing.harness.options import Model
from tests.with_vllm.harnesses import (
    BLOCK,
    PREFILL_LEG,
    SOON_S,
    assert_clean,
    early_ticket,
    fallbacks,
    finish,
    hand_off,
    held_writes,
    outcome,
    prefill,
    recorded_saves,
    run_until,
)

pytestmark = pytest.mark.slow


def positions(saves):
    return [[first + at for _, first, ids in save.blocks for at in range(len(ids))] for save in saves]


def test_each_block_is_saved_once_in_the_step_that_completes_it(p, d):
    prompt = range(100)
    with recorded_saves(p) as saves:
        job = finish(p.add(prompt, PREFILL_LEG, max_tokens=3 * BLOCK), p)
    # Chunks end at 40, 80 and 100 tokens. The 48 decode steps complete three more blocks, and save none.
    assert positions(saves) == [[0, 1], [2, 3, 4], [5, 6]]
    assert outcome(finish(d.add(prompt, job.ticket), p, d)) == ("length", 99)


def test_a_prefix_hit_is_saved_ahead_of_the_forward_pass(p, d):
    finish(p.add(range(70)), p)
    fences = []
    p.controls.during_forward = lambda output: fences.append(
        [s.cached for s in output.kv_connector_metadata.saves]
    )
    with recorded_saves(p) as saves:
        assert outcome(hand_off(p, d, range(100))) == ("length", 99)
    assert positions(saves) == [[0, 1, 2, 3], [4, 5, 6]]
    assert fences[0] == [True, False]


def test_a_hit_on_blocks_of_the_same_step_waits_for_that_step(start):
    p, d = start("kv_producer"), start("kv_consumer", prefix_caching=False)
    fences = []
    p.controls.during_forward = lambda output: fences.extend(
        s.cached for s in output.kv_connector_metadata.saves
    )
    jobs = [p.add(range(100), PREFILL_LEG) for _ in range(2)]
    run_until(lambda: all(job.finished for job in jobs), p)
    assert (jobs[1].local_tokens, fences) == (96, [False, False])
    for job in jobs:
        assert outcome(finish(d.add(range(100), job.ticket), p, d)) == ("length", 99)


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_preempted_prefill_is_saved_again_in_full(start, executor, concurrent):
    p = start(
        "kv_producer", num_blocks=16, max_batched_tokens=8, max_seqs=4, prefix_caching=False, **executor
    )
    d = start("kv_consumer", **executor)
    prompt = range(1000, 1190)
    hog = p.add(range(40), max_tokens=150)
    run_until(lambda: hog.tokens, p)
    leg = p.add(prompt, PREFILL_LEG)
    decode = d.add(prompt, early_ticket(p)) if concurrent else None
    while not leg.finished:
        p.step(), d.step(), time.sleep(0.002)
    assert leg.request.num_preemptions > 0
    assert outcome(finish(decode or d.add(prompt, leg.ticket), p, d)) == ("length", 189)
    assert fallbacks(d) == {}


@pytest.mark.parametrize("params", [None, {}, {"do_remote_decode": False}])
def test_params_that_change_in_mid_life_strand_nothing(p, d, params):
    kept, aborted = p.add(range(100), PREFILL_LEG), p.add(range(200, 400), PREFILL_LEG)
    p.step()
    kept.request.kv_transfer_params = aborted.request.kv_transfer_params = params
    finish(kept, p)
    p.abort(aborted)
    decode = d.add(range(100), kept.ticket)
    decode.request.kv_transfer_params = params
    assert outcome(finish(decode, p, d)) == ("length", 99)


@pytest.mark.parametrize("steps", range(6))
@pytest.mark.parametrize("in_forward", [False, True])
def test_an_abort_on_the_prefill_engine_in_each_phase(p, steps, in_forward):
    job = p.add(range(100), PREFILL_LEG, max_tokens=10)
    for _ in range(steps):
        p.step()
    if in_forward:
        p.controls.during_forward = lambda _: p.abort(job)
    else:
        p.abort(job)
    assert finish(job, p).finish_reason == "abort"
    assert_clean(p)


def test_a_decoder_in_mid_stream_is_told_of_an_abort_at_once(start, executor, policy):
    p = start("kv_producer", max_batched_tokens=40, max_seqs=8, **executor)
    d = start("kv_consumer", load_failure_policy=policy, **executor)
    leg, decode = p.add(range(400), PREFILL_LEG), d.add(range(400), early_ticket(p))
    p.step(), p.step()
    run_until(lambda: d.used_blocks, d)
    p.abort(leg)
    run_until(lambda: decode.finished, p, d, timeout_s=SOON_S)
    assert outcome(decode) == ({"fail": "error", "recompute": "length"}[policy], 0)
    assert fallbacks(d) == {"aborted": 1}


def test_chunks_land_while_the_prefill_runs(start):
    p, d = start("kv_producer", max_batched_tokens=64, max_seqs=8), start("kv_consumer")
    leg, decode = p.add(range(640), PREFILL_LEG), d.add(range(640), early_ticket(p))
    asks = d.connector.scheduler.control_thread.controller.as_target.asks

    def landed_tokens():
        loads = [ask.load for ask in list(asks.values()) if ask.load is not None]
        return sum(load.granted_tokens for load in loads if not load.is_moving)

    for chunk in range(1, 10):
        p.step()
        run_until(lambda: landed_tokens() == 64 * chunk, d)  # noqa: B023
    assert not leg.finished
    assert outcome(finish(decode, p, d)) == ("length", 639)


def test_a_held_prompt_is_served_without_a_step_of_its_engine(p, d):
    ticket = prefill(p, range(100))
    assert outcome(finish(d.add(range(100), ticket), d)) == ("length", 99)


def test_unclaimed_holds_give_way_oldest_first(start, executor):
    p = start("kv_producer", {"kv_grace_period": 0.3}, num_blocks=22, prefix_caching=False, **executor)
    d = start("kv_consumer", load_failure_policy="recompute")
    prompts = [range(first, first + 100) for first in (0, 100, 200, 300)]
    started_at = time.monotonic()
    tickets = [prefill(p, prompt) for prompt in prompts]  # Three fill the cache.
    assert time.monotonic() - started_at >= 0.3
    loaded = [finish(d.add(*leg), p, d).external_tokens for leg in zip(prompts, tickets, strict=True)]
    assert (loaded, fallbacks(d)) == ([0, 99, 99, 99], {"evicted": 1})


def test_a_request_that_queues_for_many_leases_keeps_its_hold_on_a_full_engine(start):
    p = start("kv_producer", {"kv_lease_duration": 2.5, "kv_grace_period": 0.3}, num_blocks=10)
    d = start("kv_consumer", max_seqs=1)
    ahead = d.add(range(5), max_tokens=4000)
    d.step()
    decode = d.add(range(100), prefill(p, range(100)))
    run_until(lambda: p.connector.scheduler.control_thread.controller.as_source.leases, p)
    blocked = p.add(range(200, 300))
    until = time.monotonic() + 6
    while time.monotonic() < until:  # The decoder steps, and has no room for it in two leases.
        p.step(), d.step(), time.sleep(0.01)
    assert not blocked.finished
    d.abort(ahead)
    assert outcome(finish(decode, p, d)) == ("length", 99)
    finish(blocked, p)


def test_requests_that_reach_two_full_engines_in_opposite_orders(start, executor):
    small = {"num_blocks": 10, "prefix_caching": False, **executor}
    p, d = start("kv_producer", max_batched_tokens=32, max_seqs=8, **small), start("kv_consumer", **small)
    prompts = [range(first, first + 100) for first in (0, 100, 200)]
    decodes = [d.add(prompt, early_ticket(p)) for prompt in reversed(prompts)]
    for prompt in prompts:
        p.add(prompt, PREFILL_LEG)
    run_until(lambda: all(job.finished for job in decodes), p, d, timeout_s=10)
    assert [outcome(job) for job in decodes] == [("length", 99)] * 3


def test_a_hold_whose_write_is_pending_is_not_vouched_for_once_revoked(start):
    p = start("kv_producer", num_blocks=10, prefix_caching=False)
    d = start("kv_consumer", load_failure_policy="recompute")
    leg, decode = p.add(range(100), PREFILL_LEG, max_tokens=20), d.add(range(100), early_ticket(p))
    with held_writes(p) as claims:
        p.step()
        run_until(claims, d)
        p.abort(leg)
        finish(p.add(range(500, 640)), p)  # Overwrites every block.
    assert outcome(finish(decode, p, d)) == ("length", 0)


def test_an_early_stage_saves_without_being_told_to(start):
    """With speculation the V1 model runner leaves `wait_for_save` to a call that early stages return from."""
    p, d = start("kv_producer", pp=2), start("kv_consumer")
    p.workers[0].connector.wait_for_save = lambda: None
    assert outcome(hand_off(p, d, range(100))) == ("length", 99)


def test_the_last_stage_saves_only_after_its_drafter(start):
    p, d = start("kv_producer", pp=2), start("kv_consumer")
    last, fences = p.workers[1].connector, []
    agent = last.worker._agent
    last.wait_for_save = lambda: None
    agent.fence = fences.append
    ticket = prefill(p, range(100))
    assert not fences
    del last.wait_for_save, agent.fence
    last.wait_for_save()
    assert outcome(finish(d.add(range(100), ticket), p, d)) == ("length", 99)


def test_a_window_that_a_prefix_hit_leaves_too_short_for_larger_blocks_fails_no_request(start):
    model, prompt = Model(sliding_window=32), range(200)
    p, d = start("kv_producer", model=model), start("kv_consumer", model=model, block_size=64)
    finish(p.add(prompt), p)
    assert (outcome(hand_off(p, d, prompt)), fallbacks(d)) == (("length", 0), {"not_held": 1})
