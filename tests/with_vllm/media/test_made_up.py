"""Dynamo gives the decode engine constant embeddings in place of an image. No KV may come from them."""

from dataclasses import replace

import pytest

from tests.support.sharing import SHARING
from tests.with_vllm.harnesses import (
    assert_clean,
    fallbacks,
    finish,
    held_writes,
    outcome,
    prefill,
    run_until,
)
from tests.with_vllm.trainer import reset, update_and_label

pytestmark = pytest.mark.slow

# Beyond 2,048 requests, Dynamo's counter gives neighbours the same float16, and so the same hash.
CONSTANT = "hash of 2048.0"
CRAMPED = {"num_blocks": 10, "policy": "priority"}  # Priority picks the victim.

either_identifier = pytest.mark.parametrize("identifier", [CONSTANT, None], ids=["constant's", "uuid"])
either_policy = pytest.mark.parametrize("policy", ["fail", "recompute"])


@pytest.fixture
def p(start):
    return start("kv_producer")


@pytest.fixture
def d(start):
    return start("kv_consumer", dynamo=True, load_failure_policy="recompute")


@pytest.fixture
def about(seeing):
    """More than a name's stride of text comes first, so that any two of these match in part."""
    return lambda name: seeing.compose(range(70), name, range(18))


def assert_failed(job, d):
    assert (job.finish_reason, d.model.encoded) == ("error", [])


@either_identifier
def test_each_image_is_handed_off_and_cached_as_itself(seeing, p, d, about, identifier):
    for name, hit in [("cat", 0), ("dog", 64), ("cat", 96)]:
        job = finish(d.add(params=prefill(p, **about(name)), **seeing.made_up(about(name), identifier)), p, d)
        assert (job.local_tokens, job.external_tokens) == (hit, 99 - hit)
        assert job.tokens == seeing.right_answer(job, about(name))
    assert (d.model.encoded, fallbacks(d)) == ([], {})


def test_only_the_made_up_item_takes_the_tickets_word(seeing, p, d):
    prefilled, real = (seeing.compose("cat", range(60), name, range(5)) for name in ("dog", "owl"))
    items = [seeing.made_up(real, CONSTANT)["mm_features"][0], real["mm_features"][1]]
    job = finish(d.add(params=prefill(p, **prefilled), **real | {"mm_features": items}), p, d)
    assert (outcome(job), d.model.encoded) == (("length", 64), ["owl"])
    assert job.tokens == seeing.right_answer(job, real)


@pytest.mark.parametrize(("dynamo", "ends_by"), [(False, "length"), (True, "error")])
def test_without_a_ticket_a_constant_is_refused_only_under_dynamo(seeing, start, about, dynamo, ends_by):
    engine = start("kv_both", dynamo=dynamo)
    assert finish(engine.add(**seeing.made_up(about("cat"))), engine).finish_reason == ends_by


def test_elsewhere_the_tickets_word_is_not_taken_but_the_constant_is_not_computed_over(
    seeing, start, p, about
):
    d = start("kv_consumer", load_failure_policy="recompute")
    job = d.add(params=prefill(p, **about("cat")), **seeing.made_up(about("dog")))
    assert_failed(finish(job, p, d), d)
    assert reset(p)


def test_elsewhere_a_clients_own_constant_is_recomputed_after_a_miss(seeing, start, about):
    p, d = start("kv_both"), start("kv_consumer", load_failure_policy="recompute")
    ticket = prefill(p, **(request := seeing.made_up(about("cat"), CONSTANT)))
    assert reset(p)
    assert outcome(finish(d.add(params=ticket, **request), p, d)) == ("length", 0)


def test_a_decode_worker_with_the_wrong_role_computes_over_none(seeing, start, p, about):
    d = start("kv_producer", dynamo=True, load_failure_policy="recompute")
    job = d.add(params=prefill(p, **about("cat")), **seeing.made_up(about("cat"), CONSTANT))
    assert_failed(finish(job, p, d), d)
    assert reset(p)


def test_real_embeddings_are_computed_over(seeing, start):
    d = start("kv_consumer", dynamo=True)
    embeddings = [[0.0, 0.0]] * (seeing.IMAGE_TOKENS - 1) + [[0.0, 1.0]]
    request = seeing.compose("cat", range(5))
    request["mm_features"] = [seeing.image("cat", 0, image_embeds=(embeddings, False))]
    assert (outcome(finish(d.add(**request), d)), d.model.encoded) == (("length", 0), ["cat"])


def test_constant_embeddings_on_both_legs_are_handed_off(seeing, start, d, about):
    p, request = start("kv_both"), seeing.made_up(about("cat"), CONSTANT)
    assert outcome(finish(d.add(params=prefill(p, **request), **request), p, d)) == ("length", 99)


@either_policy
@either_identifier
def test_it_fails_alone_whenever_the_images_kv_does_not_come(
    seeing, start, p, about, policy, identifier, caplog_vllm
):
    d = start("kv_consumer", dynamo=True, load_failure_policy=policy)
    cat = seeing.made_up(about("cat"), identifier)

    def fails(ticket):
        job, bystander = d.add(params=ticket, **cat), d.add(range(5))
        run_until(lambda: job.finished and bystander.finished, p, d)
        assert_failed(job, d)
        assert (job.tokens, bystander.finish_reason) == ([], "length")

    # Only the text before the image matches.
    fails(prefill(p, **seeing.compose(range(70), "dog", range(30))))
    assert "came as made-up embeddings" in caplog_vllm.text
    ticket = prefill(p, **about("cat"))
    assert reset(p)
    fails(ticket)
    update_and_label(p, 1)
    fails(prefill(p, **about("cat")))
    assert fallbacks(d).keys() >= {"reset", "weights"}
    assert reset(p)


@either_policy
def test_it_fails_if_the_load_times_out(seeing, start, p, about, policy):
    d = start("kv_consumer", dynamo=True, load_failure_policy=policy)
    context = d.connector.scheduler.control_thread.controller.context
    with held_writes(p) as claims:
        job = d.add(params=prefill(p, **about("cat")), **seeing.made_up(about("cat"), CONSTANT))
        run_until(claims, d)
        # Only now, so that a slow host times nothing else out.
        object.__setattr__(context, "settings", replace(context.settings, kv_load_timeout=0.5))
        assert_failed(finish(job, p, d), d)
    assert fallbacks(d) == {"timeout": 1}


@either_policy
def test_with_a_ticket_of_the_last_release_it_takes_a_uuid(seeing, start, p, about, policy):
    d = start("kv_consumer", dynamo=True, load_failure_policy=policy)
    jobs = []
    for identifier in (CONSTANT, None):
        ticket = prefill(p, **about("cat"))
        del ticket["remote_media_ids"]
        jobs.append(finish(d.add(params=ticket, **seeing.made_up(about("cat"), identifier)), p, d))
    assert_failed(jobs[0], d)
    assert (outcome(jobs[1]), jobs[1].tokens) == (("length", 35), seeing.right_answer(jobs[1], about("cat")))


def test_it_fails_if_the_last_token_is_part_of_the_image(seeing, p, d):
    real = seeing.compose(range(20), "cat")
    assert_failed(finish(d.add(params=prefill(p, **real), **seeing.made_up(real, CONSTANT)), p, d), d)


@pytest.mark.parametrize("shares", [False, True], ids=["alone", "sharing"])
@pytest.mark.parametrize("older_runner", [False, True], ids=["newer-runner", "older-runner"])
def test_a_preempted_request_loads_its_image_again_or_fails(seeing, start, about, shares, older_runner):
    extra = SHARING | {"kv_recompute_threshold": 1} if shares else {}
    p = start("kv_producer", extra=extra)
    d = start("kv_consumer", dynamo=True, extra=extra, older_runner=older_runner, **CRAMPED)
    cat = seeing.made_up(about("cat"), CONSTANT)
    job = d.add(params=prefill(p, **about("cat")), priority=1, max_tokens=40, **cat)
    run_until(lambda: job.tokens, p, d)
    other = d.add(range(500, 510), max_tokens=130)
    run_until(lambda: job.finished and other.finished, p, d)
    assert (job.request.num_preemptions, d.model.encoded) == (1, [])
    assert job.finish_reason == ("length" if shares else "error")
    assert job.tokens == seeing.right_answer(job, about("cat"))[: len(job.tokens)]


def test_the_next_turn_gets_the_reply_only_for_the_same_image(seeing, start, about):
    p, d = (
        start(role, dynamo=True, extra={"bidirectional_kv_xfer": True})
        for role in ("kv_producer", "kv_consumer")
    )
    for name, taken_back in [("cat", 83), ("dog", 0)]:
        cat = seeing.made_up(about("cat"), CONSTANT)
        job = finish(d.add(params=prefill(p, **about("cat")), max_tokens=80, **cat), p, d)
        turn = seeing.compose(range(70), name, range(18), job.tokens, range(5))
        leg = finish(p.add(params=job.ticket | {"do_remote_decode": True}, **turn), p, d)
        assert (leg.external_tokens, leg.tokens) == (taken_back, seeing.right_answer(leg))
        assert reset(p) and reset(d)
        assert_clean(p, d)
