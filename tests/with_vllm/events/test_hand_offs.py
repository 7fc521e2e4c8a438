"""What a decoder announces of a hand-off."""

from unittest import mock

import pytest

from tests.with_vllm.harnesses import assert_clean, finish, hand_off, held_writes, outcome, prefill, run_until

pytestmark = pytest.mark.slow

PROMPT = tuple(range(100))


@pytest.fixture
def p(start):
    return start("kv_producer")


@pytest.fixture(params=["sync", "async"])
def decoder(start, request):
    return lambda **options: start("kv_consumer", async_scheduling=request.param == "async", **options)


def held_news(engine):
    """Fault injection: the scheduler learns nothing from its control thread until the block ends."""
    return mock.patch.object(engine.connector.scheduler.core, "take_events")


def assert_announced_once(subscriber, prompt):
    prefixes = subscriber.prefixes(0)
    assert sorted(prefixes.values()) == [prompt[:end] for end in range(16, len(prompt) + 1, 16)]
    assert subscriber.counts("stored", 0) == dict.fromkeys(prefixes, 1)
    assert subscriber.orphans == []


@pytest.mark.parametrize("length", [96, 97, 100])
def test_each_block_is_announced_once_under_the_hash_that_the_prefiller_gave_it(p, decoder, heard, length):
    d = decoder()
    assert outcome(hand_off(p, d, PROMPT[:length], max_tokens=3)) == ("length", length - 1)
    assert_announced_once(heard(d), PROMPT[:length])
    assert heard(d).entries == heard(p).entries


def test_a_local_hit_is_not_announced_again(p, decoder, heard):
    d = decoder()
    finish(d.add(PROMPT[:40]), d)
    assert outcome(hand_off(p, d, PROMPT)) == ("length", 99 - 32)
    assert_announced_once(heard(d), PROMPT)


def test_nothing_is_announced_before_a_load_has_landed_or_for_one_that_is_aborted(p, decoder, heard):
    d = decoder()
    with held_writes(p) as claims:
        job = d.add(PROMPT, prefill(p, PROMPT))
        run_until(claims, p, d)
        assert d.used_blocks and heard(d).history == []
        d.abort(job)
    assert_clean(p, d)
    assert heard(d).history == []


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_failed_load_announces_only_what_is_then_computed(p, decoder, heard, policy):
    d = decoder(load_failure_policy=policy)
    ticket = prefill(p, PROMPT[::-1])  # Of the same length, so blocks are allocated before the miss is known.
    with held_news(d):
        job = d.add(PROMPT, ticket)
        run_until(lambda: d.used_blocks, d)
    assert outcome(finish(job, p, d)) == ("error" if policy == "fail" else "length", 0)
    assert_announced_once(heard(d), () if policy == "fail" else PROMPT)


def test_a_reset_is_announced_by_an_engine_that_has_nothing_else_to_do(p, decoder, heard):
    d = decoder()
    hand_off(p, d, PROMPT)
    assert_clean(p, d)
    for engine in (p, d):
        assert heard(engine).entries
        assert engine.core.reset_prefix_cache()
        assert_clean(engine)
        assert (heard(engine).entries, heard(engine).history[-1]) == ({}, ("cleared",))


def test_a_reset_in_mid_load_clears_and_then_announces_only_what_is_computed_again(p, decoder, heard):
    d = decoder()
    finish(d.add(range(500, 540)), d)
    with held_writes(p) as claims:
        job = d.add(PROMPT, prefill(p, PROMPT))
        run_until(claims, p, d)
        assert d.core.reset_prefix_cache(reset_running_requests=True)
    assert outcome(finish(job, p, d)) == ("length", 0)
    history = heard(d).history
    del history[: history.index(("cleared",))]
    assert_announced_once(heard(d), PROMPT)
