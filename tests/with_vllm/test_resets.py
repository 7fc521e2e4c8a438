"""Resets, pauses and sleep with hand-offs under way. The failure policy is `fail` unless given.

The weights change unseen before each reset, so the forward pass raises if any KV outlives it.
"""

import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from nixl_connector.testing.harness.options import Model
from tests.with_vllm.harnesses import (
    PREFILL_LEG,
    SOON_S,
    assert_clean,
    early_ticket,
    fallbacks,
    finish,
    hand_off,
    held_writes,
    leftovers,
    outcome,
    prefill,
    run_until,
)
from tests.with_vllm.trainer import allow_sleep, change_weights, reset

pytestmark = pytest.mark.slow

PROMPT = range(100)
COMPUTED, LOADED = ("length", 0), ("length", len(PROMPT) - 1)


@contextmanager
def frozen_in_mid_load(p, d):
    """The source has taken the claims, and hears nothing more until it has at last written them."""
    ticket, controller = prefill(p, PROMPT), p.connector.scheduler.control_thread.controller
    frozen, thawed = threading.Event(), threading.Event()
    try:
        with held_writes(p) as claims:
            job = d.add(PROMPT, ticket, max_tokens=3)
            run_until(claims, d)
            controller.tick = lambda _: frozen.set() or thawed.wait(30)
            assert frozen.wait(SOON_S)
            yield job
        run_until(lambda: not claims())
    finally:
        vars(controller).pop("tick", None)
        thawed.set()


def renew(*engines):
    for engine in engines:
        change_weights(engine, 1)
        assert reset(engine)


@pytest.mark.parametrize("running", [False, True])
def test_a_ticket_revoked_by_a_reset_is_computed(start, p, policy, running):
    d = start("kv_consumer", load_failure_policy=policy)
    ticket = prefill(p, PROMPT)
    assert reset(p, running)
    assert outcome(finish(d.add(PROMPT, ticket), p, d)) == COMPUTED
    assert fallbacks(d) == {"reset": 1}
    assert d.metrics()["vllm:nixl_num_failed_transfers_total"] == 0


def test_so_is_a_prompt_list_and_a_late_concurrent_leg(start):
    p, d = start("kv_producer", {"kv_grace_period": 0.1}), start("kv_consumer")
    first, second, third = (range(n, n + 100) for n in (0, 200, 400))
    ticket, *_ = (prefill(p, prompt) for prompt in (first, second, third))
    assert outcome(finish(d.add(first, ticket), p, d)) == LOADED
    assert reset(p)
    assert outcome(finish(d.add(second, ticket), p, d)) == COMPUTED
    assert outcome(finish(d.add(third, early_ticket(p)), p, d)) == COMPUTED
    assert fallbacks(d) == {"reset": 2}


def test_a_plain_reset_leaves_running_requests_and_their_holds_alone(p, d):
    ticket = prefill(p, PROMPT)
    busy = p.add(range(200, 400), PREFILL_LEG)
    p.step()
    assert not reset(p, running=False)
    with held_writes(p) as claims:
        job = d.add(PROMPT, ticket)
        run_until(claims, d)
        assert not reset(d, running=False)
    assert outcome(finish(job, p, d)) == LOADED
    assert finish(d.add(range(200, 400), finish(busy, p).ticket), p, d).external_tokens == 199
    assert busy.request.num_preemptions == 0


def test_an_external_reset_revokes_holds_even_if_the_local_one_is_declined(p, d):
    ticket, busy = prefill(p, PROMPT), p.add(range(200, 400))
    p.step()
    assert not reset(p, running=False, external=True)
    assert outcome(finish(d.add(PROMPT, ticket), p, d)) == COMPUTED
    finish(busy, p)


def test_a_prefill_that_is_reset_hands_off_what_it_computes_afterwards(p, d):
    leg, job = p.add(PROMPT, PREFILL_LEG), d.add(PROMPT, early_ticket(p))
    p.step()
    run_until(lambda: d.used_blocks, d)
    change_weights(d, 1)
    renew(p)
    assert outcome(finish(job, p, d)) == LOADED
    finish(leg, p)


@pytest.mark.parametrize("path", ["direct", "staged"])
@pytest.mark.parametrize("aborted", [False, True])
def test_blocks_that_a_peer_may_write_stay_pinned_through_a_reset(start, executor, path, aborted):
    p, d = (start(role, {"transfer_path": path}, **executor) for role in ("kv_producer", "kv_consumer"))
    with frozen_in_mid_load(p, d) as job:
        if aborted:
            d.abort(job)
        renew(d)
        assert d.used_blocks == 7
        assert reset(d)
        finish(job, d)
        run_until(lambda: d.used_blocks == {"direct": 7, "staged": 0}[path], d, timeout_s=SOON_S)
    assert outcome(job) == (("abort", 0) if aborted else COMPUTED)
    assert_clean(p, d)
    assert finish(d.add(PROMPT), d).local_tokens == (0 if aborted else 96)  # The late writes spoilt nothing.


def test_a_reset_of_the_source_in_mid_load(p, d):
    ticket = prefill(p, PROMPT)
    with held_writes(p) as claims:
        job = d.add(PROMPT, ticket)
        run_until(claims, d)
        renew(p)
        finish(p.add(range(200, 400)), p)
    assert outcome(finish(job, p, d)) == COMPUTED
    assert fallbacks(d) == {"reset": 1}


@pytest.mark.parametrize("model", [Model(), Model(sliding_window=32)], ids=["full", "hybrid"])
def test_a_reset_after_each_step_of_a_hand_off(start, executor, model):
    """Among them: landed but unreported, reported but not running, and decoding with a step in flight."""
    p, d = (start(role, model=model, **executor) for role in ("kv_producer", "kv_consumer"))
    assert outcome(hand_off(p, d, PROMPT)) == LOADED
    for steps in range(7):
        prompt = range(100 * steps + 100, 100 * steps + 200)
        job = d.add(prompt, prefill(p, prompt), max_tokens=8)
        for _ in range(steps):
            d.step()
            time.sleep(0.02)
        for engine in (p, d):
            change_weights(engine, steps + 1)
            assert reset(engine)
        assert (finish(job, p, d).finish_reason, len(job.tokens)) == ("length", 8)
    assert set(fallbacks(d)) == {"reset"}


def test_a_load_that_lacks_room_to_run_is_reset(start):
    p, d = start("kv_producer"), start("kv_consumer")
    job = d.add(PROMPT, prefill(p, PROMPT))
    run_until(lambda: d.scheduler.finished_recving_kv_req_ids, p, d)
    manager = d.scheduler.kv_cache_manager
    manager.allocate_slots = lambda *_, **__: None
    d.step()
    del manager.allocate_slots
    assert (job.request.status.name, job.request.num_computed_tokens) == ("WAITING", 99)
    renew(d)
    assert outcome(finish(job, d)) == COMPUTED
    assert fallbacks(d) == {"reset": 1}


@pytest.mark.parametrize("mode", ["abort", "keep"])
def test_a_pause_waits_for_no_lease_and_no_load(start, mode):
    p, d = start("kv_producer"), start("kv_consumer")
    ticket, _ = prefill(p, PROMPT), prefill(p, range(200, 300))
    with held_writes(p) as claims:
        job = d.add(PROMPT, ticket)
        run_until(claims, d)
        for engine in (p, d):
            allow_sleep(engine)
            change_weights(engine, 1)
            engine.core.pause_scheduler(mode)
        run_until(lambda: not (p.has_work or d.has_work), p, d, timeout_s=SOON_S)
    for engine in (p, d):
        engine.core.resume_scheduler()
    if mode == "keep":
        assert outcome(finish(job, p, d)) == COMPUTED
    assert outcome(hand_off(p, d, range(200, 300))) == LOADED


def test_a_pause_that_keeps_the_cache_keeps_the_holds(start):
    p, d = start("kv_producer"), start("kv_consumer")
    allow_sleep(p)
    ticket = prefill(p, PROMPT)
    p.core.pause_scheduler("keep", clear_cache=False)
    run_until(lambda: not p.has_work, p, timeout_s=SOON_S)
    assert outcome(finish(d.add(PROMPT, ticket), d)) == LOADED
    ticket = p.core.wake_up() and prefill(p, range(200, 300))
    p.core.wake_up()  # Which from 0.33 repeats the handshake, though nothing has changed.
    assert outcome(finish(d.add(range(200, 300), ticket), p, d)) == LOADED


def agent_of(engine):
    return engine.connector.scheduler.control_thread.info.ranks[0].agent


@pytest.mark.parametrize("how", ["whole", "in-parts", "cache-only"])
def test_hand_offs_work_after_waking(start, how):
    p, d = start("kv_producer", tp=2), start("kv_consumer")
    assert outcome(hand_off(p, d, PROMPT)) == LOADED
    ticket, agents = prefill(p, range(200, 300)), [agent_of(p), agent_of(d)]
    for engine in (p, d):
        allow_sleep(engine)
        if how == "cache-only":
            engine.core.pause_scheduler("keep")
            run_until(lambda engine=engine: not engine.has_work, engine)
            engine.core.release_kv_cache_memory()
        else:
            engine.core.sleep(1, "keep")
    leg, job = p.add(range(400, 500), PREFILL_LEG), d.add(range(200, 300), ticket)
    for engine in (p, d):
        for tags in (["weights"], ["kv_cache"]) if how == "in-parts" else (None,):
            engine.core.wake_up(tags)
    assert not {agent_of(p), agent_of(d)} & set(agents)
    assert outcome(finish(job, p, d)) == COMPUTED
    assert outcome(finish(d.add(range(400, 500), finish(leg, p).ticket), p, d)) == LOADED
    assert outcome(hand_off(p, d, PROMPT)) == LOADED


@pytest.mark.parametrize("sleeper", [0, 1], ids=["prefill", "decode"])
def test_a_peer_that_stayed_awake_pairs_again(start, sleeper):
    engines = start("kv_producer"), start("kv_consumer")
    assert outcome(hand_off(*engines, PROMPT)) == LOADED
    allow_sleep(engines[sleeper])
    engines[sleeper].core.sleep(1)
    engines[sleeper].core.wake_up()
    assert outcome(hand_off(*engines, range(200, 300))) == LOADED


def test_the_cache_can_wake_before_the_weights(start):
    """A layer's fp8 scales lie with the weights, so until then nothing of the model may be read."""
    p, d = start("kv_producer"), start("kv_consumer")
    allow_sleep(d)
    d.core.sleep(1)
    with mock.patch.dict(d.config.compilation_config.static_forward_context, clear=True):
        d.core.wake_up(["kv_cache"])
    d.core.wake_up()
    assert outcome(hand_off(p, d, PROMPT)) == LOADED


def test_memory_that_a_frozen_peer_may_write_is_not_released(start, monkeypatch):
    monkeypatch.setattr("nixl_connector.engine.lifecycle.DRAIN_BEFORE_SLEEP_S", 0.1)
    p, d = start("kv_producer"), start("kv_consumer")
    allow_sleep(d)
    with (
        frozen_in_mid_load(p, d) as job,
        pytest.raises(RuntimeError, match=f":{p.options.port} may still write"),
    ):
        d.core.sleep(1, "keep")
    run_until(lambda: "asks" not in leftovers(d), p)
    d.core.sleep(1, "keep")
    d.core.wake_up()
    assert outcome(finish(job, p, d)) == COMPUTED
