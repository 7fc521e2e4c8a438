"""`bidirectional_kv_xfer`: the prefill engine takes a conversation's KV back from the decoder."""

import time

import pytest

from nixl_connector.testing.harness.options import Model
from tests.with_vllm.harnesses import SOON_S, assert_clean, fallbacks, finish, outcome, run_until
from tests.with_vllm.trainer import reset, update_and_label

pytestmark = pytest.mark.slow

BOTH_WAYS = {"bidirectional_kv_xfer": True, "decoder_kv_blocks_ttl": 60}
OPENING, REPLY_TOKENS, QUESTION = list(range(100)), 120, list(range(500, 530))


@pytest.fixture
def engines(start):
    def engines(extra=(), p_role="kv_producer", **options):
        started.extend(start(role, BOTH_WAYS | dict(extra), **options) for role in (p_role, "kv_consumer"))
        return started

    started = []
    yield engines
    reset(started[1])  # The last turn's hold.


def turn(p, d, prompt, earlier=None, **fields):
    """As the router does it. Returns both legs."""
    leg = finish(p.add(prompt, {**(earlier or {}), "do_remote_decode": True}, **fields), p, d)
    return leg, finish(d.add(prompt, leg.ticket, max_tokens=REPLY_TOKENS, **fields), p, d)


@pytest.mark.parametrize("model", [Model(), Model(sliding_window=32)], ids=["full", "hybrid"])
@pytest.mark.parametrize("p_role", ["kv_producer", "kv_both"])
def test_each_turn_takes_back_what_the_decoder_computed(engines, executor, model, p_role):
    p, d = engines(p_role=p_role, model=model, **executor)
    history, ticket = OPENING, None
    for number in range(3):
        leg, job = turn(p, d, history, ticket)
        if number:
            assert leg.external_tokens >= REPLY_TOKENS - 1
            assert leg.local_tokens + leg.external_tokens == len(history) - len(QUESTION) - 1
        assert job.external_tokens and job.local_tokens + job.external_tokens == len(history) - 1
        history, ticket = [*history, *job.tokens, *QUESTION], job.ticket
    assert not fallbacks(p) and not fallbacks(d)


@pytest.mark.parametrize(("edited_at", "taken"), [(219, 192), (150, 128), (70, 64), (10, 0)])
def test_only_the_prefix_that_is_proven_is_taken(engines, edited_at, taken):
    p, d = engines(prefix_caching=False)
    _, job = turn(p, d, OPENING)
    history = [*OPENING, *job.tokens, *QUESTION]
    history[edited_at] += 1
    leg = finish(p.add(history, {**job.ticket, "do_remote_decode": True}), p, d)
    assert outcome(leg) == ("length", taken)
    assert p.metrics()["vllm:nixl_num_failed_transfers_total"] == 0
    assert_clean(d)
    assert reset(p)


def test_a_window_that_has_moved_past_the_edit_is_not_taken(engines):
    p, d = engines(prefix_caching=False, model=Model(sliding_window=32))
    _, job = turn(p, d, OPENING)
    leg, _ = turn(p, d, [*OPENING, *job.tokens[:40], *QUESTION], job.ticket)
    assert outcome(leg) == ("length", 0)


def test_another_salt_takes_nothing(engines):
    p, d = engines()
    _, job = turn(p, d, OPENING, cache_salt="one")
    leg, _ = turn(p, d, [*OPENING, *job.tokens, *QUESTION], job.ticket, cache_salt="two")
    assert outcome(leg) == ("length", 0)


@pytest.mark.parametrize(("threshold", "taken"), [(123, 123), (124, 0)])
def test_fewer_tokens_than_the_threshold_are_computed(engines, threshold, taken):
    p, d = engines({"kv_recompute_threshold": threshold})
    _, job = turn(p, d, OPENING)
    leg = finish(p.add([*OPENING, *job.tokens, *QUESTION], {**job.ticket, "do_remote_decode": True}), p, d)
    assert (leg.local_tokens, leg.external_tokens) == (96, taken)
    assert_clean(d)
    assert reset(p)


def test_a_conversation_is_kept_for_its_time_to_live(engines):
    p, d = engines({"decoder_kv_blocks_ttl": 0.5})
    started_at = time.monotonic()
    _, job = turn(p, d, OPENING)
    run_until(lambda: not d.used_blocks, d, timeout_s=SOON_S)
    assert time.monotonic() - started_at > 0.5
    leg, _ = turn(p, d, [*OPENING, *job.tokens, *QUESTION], job.ticket)
    assert (outcome(leg), fallbacks(p)) == (("length", 0), {"expired": 1})


def test_kept_conversations_give_way_before_a_request_is_preempted(engines, executor):
    p, d = engines({"kv_grace_period": 0}, num_blocks=40, **executor)
    jobs = [turn(p, d, range(first, first + 100))[1] for first in range(0, 500, 100)]
    assert [job.request.num_preemptions for job in jobs] == [0] * 5
    assert d.metrics()["vllm:nixl_evicted_holds_total"] == 3


def test_a_conversation_does_not_cross_an_update(engines):
    p, d = engines()
    _, job = turn(p, d, OPENING)
    for engine in (p, d):
        update_and_label(engine, 1)
    history = [*OPENING, *job.tokens, *QUESTION]
    leg, job = turn(p, d, history, job.ticket)
    assert (outcome(leg), job.external_tokens) == (("length", 0), len(history) - 1)


def test_a_reply_that_ran_through_an_update_is_not_kept(engines):
    p, d = engines()
    leg = finish(p.add(OPENING, {"do_remote_decode": True}), p)
    job = d.add(OPENING, leg.ticket, max_tokens=20)
    run_until(lambda: job.tokens, p, d)
    update_and_label(d, 1)
    assert finish(job, d).ticket is None
