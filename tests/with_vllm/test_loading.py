"""The recv set, under vLLM's scheduler."""

import re
import threading
from dataclasses import replace

import pytest

from nixl_connector.engine.patches import engine_loop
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
    run_until,
)

pytestmark = pytest.mark.slow

MISSED = {"fail": ("error", 0), "recompute": ("length", 0)}


def test_prompt_lengths_around_block_edges(p, d):
    for length in (1, 2, BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK, 2 * BLOCK + 1, 200):
        prompt = range(100 * length, 101 * length)
        assert outcome(hand_off(p, d, prompt, max_tokens=3)) == ("length", length - 1)


def test_only_what_the_prefix_cache_lacks_is_claimed(p, d):
    finish(d.add(range(4 * BLOCK + 1)), d)
    job = hand_off(p, d, range(100))
    assert (job.local_tokens, job.external_tokens) == (64, 35)
    model = d.options.model
    assert (
        d.metrics()["vllm:nixl_received_bytes_total"]
        == 3 * BLOCK * model.layers * model.layer_bytes_per_token
    )


def test_the_source_is_released_at_once_when_nothing_is_lacking(p, d):
    prompt = range(4 * BLOCK + 1)
    finish(d.add(prompt), d)
    job = d.add(prompt, prefill(p, prompt), max_tokens=1000)
    run_until(lambda: not p.used_blocks, p, d, timeout_s=SOON_S)
    assert (job.finished, job.local_tokens, d.metrics()["vllm:nixl_received_bytes_total"]) == (False, 64, 0)
    d.abort(job)


@pytest.mark.parametrize("phase", ["queued", "allocated", "claimed", "landed", "reported", "decoding"])
def test_an_abort_on_the_decode_engine_in_each_phase(p, d, phase):
    hand_off(p, d, range(1000, 1005))  # Paired, so that each phase is reached step by step.
    side, ticket = d.connector.scheduler, prefill(p, range(100))
    with held_writes(p) as claims:
        job = d.add(range(100), ticket, max_tokens=1000)
        if phase != "queued":
            d.step()
        if phase not in ("queued", "allocated"):
            run_until(claims, d)
        if phase in ("queued", "allocated", "claimed"):
            d.abort(job)
    if phase == "landed":
        run_until(lambda: not side.control_thread.controller.as_target.asks)
    elif phase == "reported":
        run_until(lambda: d.scheduler.finished_recving_kv_req_ids, d)
    elif phase == "decoding":
        run_until(lambda: job.tokens, d)
    d.abort(job)
    assert_clean(p, d)
    assert outcome(hand_off(p, d, range(200, 300))) == ("length", 99)


def test_a_rejected_request_releases_its_hold(p, d):
    job = d.add([0], prefill(p, range(100)), abort_immediately=True)
    d.abort(job)
    d.abort(d.add([0], {"do_remote_prefill": True}, abort_immediately=True))
    assert_clean(p, d)
    assert fallbacks(d) == {}


def test_a_preempted_decode_computes_its_prompt_again(start, executor):
    p, d = start("kv_producer"), start("kv_consumer", num_blocks=16, prefix_caching=False, **executor)
    jobs = [d.add(prompt, prefill(p, prompt), max_tokens=80) for prompt in (range(90), range(100, 190))]
    run_until(lambda: all(job.finished for job in jobs), p, d)
    assert [outcome(job) for job in jobs] == [("length", 89)] * 2
    assert (sum(job.request.num_preemptions for job in jobs) > 0, fallbacks(d)) == (True, {})


def test_many_loads_into_a_cache_that_fits_few(start, executor):
    p, d = start("kv_producer", num_blocks=512), start("kv_consumer", num_blocks=20, **executor)
    prompts = [range(100 * index, 100 * index + 100) for index in range(40)]
    tickets = [prefill(p, prompt) for prompt in prompts]
    jobs = [d.add(prompt, ticket, max_tokens=5) for prompt, ticket in zip(prompts, tickets, strict=True)]
    run_until(lambda: all(job.finished for job in jobs), p, d)
    assert {outcome(job) for job in jobs} == {("length", 99)}


@pytest.mark.parametrize("ticket_kind", ["used", "expired", "other prompt", "never prefilled", "malformed"])
def test_a_miss_follows_the_policy(start, executor, policy, ticket_kind):
    is_claimed = ticket_kind in ("used", "other prompt")  # Then the hold must last until it is.
    p = start("kv_producer", {} if is_claimed else {"kv_lease_duration": 0.5, "kv_arrival_timeout": 0.2})
    d = start("kv_consumer", load_failure_policy=policy, prefix_caching=False, **executor)
    prompt, ticket = range(100), prefill(p, range(100))
    if ticket_kind == "used":
        finish(d.add(prompt, ticket), p, d)
        assert_clean(p)
    elif ticket_kind == "expired":
        assert_clean(p)
    else:
        prompt = range(500, 600)
        ticket = {"other prompt": ticket, "never prefilled": early_ticket(p)}.get(
            ticket_kind, {"do_remote_prefill": 1}
        )
    assert outcome(finish(d.add(prompt, ticket), p, d)) == MISSED[policy]
    reasons = {"expired": "expired", "other prompt": "mismatch", "malformed": "bad_ticket"}
    reasons["never prefilled"] = "not_arrived"
    assert fallbacks(d) == {reasons.get(ticket_kind, "unknown"): 1}


@pytest.mark.parametrize(
    ("prompt", "proven"),
    [
        ([*range(150), 7, *range(151, 200)], 128),
        (range(170), 128),
        (range(260), 199),
    ],
    ids=["edited", "shortened", "lengthened"],
)
def test_a_changed_prompt_takes_the_prefix_that_is_proven(p, d, prompt, proven):
    assert outcome(finish(d.add(prompt, prefill(p, range(200))), p, d)) == ("length", proven)
    finish(d.add(prompt), d)  # Checks what the prefix cache now has.
    assert fallbacks(d) == {}


def test_a_prompt_list_shows_one_ticket_for_all(p, d):
    prompts = [range(10), range(100, 400), range(500, 510), range(10)]
    ticket, *_ = (prefill(p, prompt, cache_salt="list") for prompt in prompts)
    jobs = [d.add(prompt, ticket, cache_salt="list") for prompt in reversed(prompts)]
    run_until(lambda: all(job.finished for job in jobs), p, d)
    assert [job.external_tokens for job in jobs] == [9, 9, 299, 9]


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_a_silent_writer_times_out_and_cannot_harm_the_blocks_next_user(start, executor, policy, path):
    p = start("kv_producer")
    d = start("kv_consumer", {"transfer_path": path}, load_failure_policy=policy, **executor)
    controller = d.connector.scheduler.control_thread.controller
    with held_writes(p) as claims:
        job = d.add(range(100), prefill(p, range(100)))
        run_until(claims, d)
        # Only now, so that a slow host times nothing else out.
        patient = controller.context.settings
        object.__setattr__(controller.context, "settings", replace(patient, kv_load_timeout=0.5))
        assert outcome(finish(job, p, d)) == MISSED[policy]
        object.__setattr__(controller.context, "settings", patient)
    assert fallbacks(d) == {"timeout": 1}
    assert_clean(p, d)
    run_until(lambda: all(source.stalled_at is None for source in controller.as_target.sources), p, d)
    assert outcome(hand_off(p, d, range(200, 300))) == ("length", 99)


SLIDING = Model(layers=4, kv_heads=4, sliding_window=40)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ({"tp": 2}, {}),
        ({}, {"tp": 4}),
        ({"pp": 2}, {"tp": 2}),
        ({"tp": 2}, {"pp": 2}),
        ({"block_size": 32}, {"block_size": 64}),
        ({"block_size": 64, "kernel_block_size": 16}, {}),
        ({"layout": "BLNHC"}, {"layout": "LBNHC", "tp": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("model", [SLIDING, Model(mla=True, kv_heads=4)], ids=["window", "mla"])
def test_unlike_caches(start, model, source, target):
    p = start("kv_producer", {"verify": True}, model=model, max_batched_tokens=96, max_seqs=8, **source)
    d = start("kv_consumer", model=model, async_scheduling="pp" not in target, **target)
    for length in (3, 64, 65, 104, 105, 700):
        prompt = range(10 * length, 11 * length)
        assert outcome(hand_off(p, d, prompt, max_tokens=2))[0] == "length"
    prompt = range(20_000, 20_333)
    p.add(prompt, PREFILL_LEG)
    assert outcome(finish(d.add(prompt, early_ticket(p)), p, d)) == ("length", 332)
    assert (d.metrics()["vllm:nixl_bytes_transferred_count"], fallbacks(d)) == (7, {})


def test_only_the_window_is_sent(start):
    p, d = start("kv_producer", model=SLIDING), start("kv_consumer", model=SLIDING)
    assert outcome(hand_off(p, d, range(641))) == ("length", 640)
    assert d.metrics()["vllm:nixl_received_bytes_total"] == 2 * (640 + 48) * SLIDING.layer_bytes_per_token


REPLAYED = {"model": Model(mla=True, sliding_window=128, window_is_replayed=True), "block_size": 32}


def received_tokens(d):
    """Summed over the layers."""
    return d.metrics()["vllm:nixl_received_bytes_total"] / d.options.model.layer_bytes_per_token


@pytest.mark.parametrize("hit_on_p", [False, True])
@pytest.mark.usefixtures("from_0_32")
def test_a_window_that_is_not_prefix_cached_is_loaded_whole_after_a_hit(start, hit_on_p):
    p = start("kv_producer", max_batched_tokens=80, max_seqs=8, prefix_caching=hit_on_p, **REPLAYED)
    d = start("kv_consumer", async_scheduling=True, **REPLAYED)
    hand_off(p, d, range(513))
    for new_tokens in (2, 33, 40, 127, 200):
        before, prompt = received_tokens(d), [*range(512), *[new_tokens] * new_tokens]
        source = p.add(prompt, PREFILL_LEG)
        job = finish(d.add(prompt, early_ticket(p)), p, d)
        assert (finish(source, p).local_tokens, job.local_tokens) == (512 * hit_on_p, 512)
        assert outcome(job) == ("length", new_tokens - 1)
        end = -(-(len(prompt) - 1) // 32) * 32
        assert received_tokens(d) - before == (end - 512) + (end - (len(prompt) - 128) // 32 * 32)


def test_a_prefix_cached_window_is_loaded_from_the_hit_on(start):
    p, d = start("kv_producer", model=SLIDING), start("kv_consumer", model=SLIDING)
    finish(d.add(range(129)), d)
    job = hand_off(p, d, range(140))
    assert (job.local_tokens, job.external_tokens, received_tokens(d)) == (128, 11, SLIDING.layers * BLOCK)


@pytest.mark.usefixtures("from_0_32")
def test_a_shared_prefix_is_not_served_from_before_a_replay(start):
    """P replays from token 344 on. The block that starts at 256 has the window of 320 tokens unwritten."""
    options = {"model": Model(mla=True, sliding_window=40, window_is_replayed=True), "block_size": 128}
    p, d = start("kv_producer", **options), start("kv_consumer", load_failure_policy="recompute", **options)
    finish(p.add(range(385)), p)
    p.order_free_blocks(seed=1)  # Or the window would get the very block that it had before.
    ticket = prefill(p, range(386))
    assert outcome(finish(d.add(range(330), ticket), p, d)) == ("length", 0)
    assert fallbacks(d) == {"mismatch": 1}


@pytest.mark.usefixtures("from_0_32")
def test_a_replayed_window_is_kept_out_of_a_prefix_cache(start, caplog_vllm):
    cached = {"model": Model(mla=True, sliding_window=128), "block_size": 32}
    p, d = start("kv_producer", **REPLAYED), start("kv_consumer", **cached)
    assert outcome(hand_off(p, d, range(300))) == ("error", 0)
    assert "--swa-bounded-replay" in caplog_vllm.text
    uncached = start("kv_consumer", prefix_caching=False, **cached)
    assert outcome(hand_off(p, uncached, range(300))) == ("length", 299)


def test_a_drafters_window_after_a_hit_on_the_source(start):
    """vLLM has the DFlash manager from 0.35 on. Before, such a drafter has a plain window."""
    model = Model(sliding_window=40, window_is_drafters=True)
    p, d = start("kv_producer", model=model), start("kv_consumer", model=model)
    for length in range(200, 200 + BLOCK):
        prompt = range(100 * length, 101 * length)
        finish(p.add(prompt), p)
        source = finish(p.add(prompt, PREFILL_LEG), p)
        assert source.local_tokens > length - 40
        assert outcome(finish(d.add(prompt, source.ticket), p, d)) == ("length", length - 1)
        # It reads one token further back, and must not hit on a block that the load has left out.
        finish(d.add(prompt[:-1]), d)


def test_another_model_is_refused_by_name(start, policy, caplog_vllm):
    p, d = start("kv_producer", {"model_id": "tuned"}), start("kv_consumer", load_failure_policy=policy)
    assert outcome(hand_off(p, d, range(100))) == MISSED[policy]
    assert "model is 'tuned' on the sender but 'harness' on the receiver" in caplog_vllm.text
    assert fallbacks(d) == {"incompatible": 1}


def test_a_slow_link_is_warned_of_and_each_load_has_a_debug_line(start, caplog_vllm):
    caplog_vllm.set_level("DEBUG", "vllm.nixl_connector")
    p, d = start("kv_producer"), start("kv_consumer", {"min_bandwidth_gbps": 100_000})
    hand_off(p, d, range(100), name="first\nforged line")
    assert re.search(
        rf"Slow link to 127.0.0.1:{p.options.port}: .* Gbit/s .* below min_bandwidth_gbps", caplog_vllm.text
    )
    times = r"queue [\d.]+ ms, wire [\d.]+ ms, exposed [\d.]+ ms"
    assert re.search(
        rf"Loaded 'first\\nforged line-\w+' from .*: 99 tokens, .* path, {times}", caplog_vllm.text
    )


@pytest.mark.parametrize("path", ["direct", "staged", "host"])
def test_verify_catches_a_byte_that_changes_on_the_way(start, policy, path, monkeypatch):
    p = start("kv_producer", {"transfer_path": path})
    d = start("kv_consumer", {"transfer_path": path, "verify": True}, load_failure_policy=policy)
    assert outcome(hand_off(p, d, range(100))) == ("length", 99)
    agent = p.workers[0].connector.worker._agent._nixl
    write, write_area = agent.write, agent.write_area

    def write_askew(peer, local, *rest):
        return write(peer, local._replace(addresses=local.addresses + 2), *rest)

    def write_area_askew(peer, source, *rest):
        return write_area(peer, type(source)(source.address + 2, source.nbytes, source.gpu), *rest)

    monkeypatch.setattr(agent, "write", write_askew)
    monkeypatch.setattr(agent, "write_area", write_area_askew)
    assert outcome(hand_off(p, d, range(200, 300))) == MISSED[policy]
    assert fallbacks(d) == {"checksum": 1}


@pytest.fixture
def landed(start, executor):
    """A served engine, and its request whose load has landed since the last step."""
    p, d = start("kv_producer"), start("kv_consumer", wakeable=True, **executor)
    hand_off(p, d, range(1000, 1005))
    ticket, asks = prefill(p, range(100)), d.connector.scheduler.control_thread.controller.as_target.asks
    with held_writes(p) as claims:
        job = d.add(range(100), ticket)
        run_until(claims, d)
    run_until(lambda: not asks)
    return d, job


def test_a_request_that_is_aborted_as_its_load_lands_gives_its_blocks_back(landed):
    d, job = landed
    assert d.used_blocks
    d.abort(job)
    run_until(lambda: not d.has_work, d)
    assert (d.used_blocks, job.request.num_output_tokens, d.scheduler.requests) == (0, 0, {})


def test_a_served_engine_runs_a_landed_load_in_its_very_next_step(landed):
    d, job = landed
    d.step()
    assert job.request.num_computed_tokens == 100
    assert outcome(finish(job, d)) == ("length", 99)


@pytest.fixture
def dozing(start, executor, monkeypatch):
    """P, D, and a call that has D take its input. The event that it returns is set once D is awake."""
    monkeypatch.setattr(engine_loop, "MAX_SLEEP_S", 60)
    p, d = start("kv_producer"), start("kv_consumer", wakeable=True, **executor)
    hand_off(p, d, range(1000, 1005))

    def take_input():
        awake = threading.Event()
        threading.Thread(target=lambda: (d.take_input(), awake.set()), daemon=True).start()
        return awake

    return p, d, take_input


def fall_asleep(d, take_input):
    """Metrics wake an engine too, so it may take a few turns."""
    for _ in range(20):
        d.step()
        if not (awake := take_input()).wait(0.5):
            return awake
    raise AssertionError("the engine keeps stepping")


def test_a_served_engine_sleeps_until_its_only_load_lands(dozing):
    p, d, take_input = dozing
    with held_writes(p):
        job = d.add(range(100), prefill(p, range(100)))
        awake = fall_asleep(d, take_input)
    assert awake.wait(10)
    assert outcome(finish(job, d)) == ("length", 99)


def test_a_request_ends_that_sleep_and_keeps_the_engine_awake(dozing):
    p, d, take_input = dozing
    with held_writes(p):
        loading = d.add(range(100), prefill(p, range(100)))
        awake = fall_asleep(d, take_input)
        d.core.input_queue.put("a request")
        assert awake.wait(10)
        plain = d.add(range(200, 210), max_tokens=5)
        while not plain.finished:
            assert take_input().wait(10)
            d.step()
    assert outcome(finish(loading, d)) == ("length", 99)
