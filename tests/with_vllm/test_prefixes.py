"""`share_prefixes`: engines load prefixes from each other's prefix caches. The forward pass checks the KV."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

from nixl_connector.engine.patches import engine_loop
from nixl_connector.handoff.control import served_prefixes
from nixl_connector.handoff.wire import LinkCost
from nixl_connector.metrics import Metric
from nixl_connector.testing.harness.options import PREFILL_LEG, Model
from nixl_connector.tools.host import free_port
from nixl_connector.transport.worker.probe import Probe
from tests.support.sharing import SHARING
from tests.with_vllm.conftest import EXECUTORS
from tests.with_vllm.harnesses import (
    BLOCK,
    SOON_S,
    early_ticket,
    fallbacks,
    finish,
    held_writes,
    outcome,
    prefill,
    recorded_saves,
    run_until,
)
from tests.with_vllm.trainer import allow_sleep, reset, update_and_label

pytestmark = pytest.mark.slow

PROMPT, QUESTION = list(range(1000, 1200)), list(range(500, 530))
WHOLE_BLOCKS = 192


def controller(engine):
    return engine.connector.scheduler.control_thread.controller


def counted(engine, series):
    """By label. An idle engine takes a step to publish what its control thread has counted."""
    engine.connector.scheduler.control_thread.writes()
    run_until(lambda: not (controller(engine).context.stats.samples or engine.has_work), engine)
    totals = Counter()
    for stats in engine.connector_stats:
        totals.update({label: value for label, (value,) in stats.get(f"PREFIX_{series}", {}).items()})
    return dict(totals)


def await_peers(engine, count):
    peers = controller(engine).as_target.prefix_peers
    run_until(lambda: peers.count_ready() == len(peers.asked) == count, engine)


def settle(engine):
    """Until its control thread knows all that it has computed."""
    control_thread = engine.connector.scheduler.control_thread
    run_until(
        lambda: not (engine.has_work or any(control_thread.writes()) or controller(engine)._fences), engine
    )
    control_thread.writes()


def await_look_ups(engine, *jobs):
    """Without a step."""
    core = engine.connector.scheduler.core
    wishes = [core.prefix_loads.wishes[job.request.request_id] for job in jobs]
    run_until(lambda: core.take_events(0) or all(wish.found for wish in wishes))


def compute(engine, prompt, *others, **fields):
    job = finish(engine.add(prompt, **fields), engine, *others)
    settle(engine)
    return job


@pytest.fixture
def fleet(start):
    """Each engine is a dict of its options. All list all, as a headless Service does."""

    def fleet(*engines, extra=(), **common):
        ports = [free_port() for _ in engines]
        config = SHARING | {"prefix_peers": [f"127.0.0.1:{port}" for port in ports]} | dict(extra)
        started = [
            start(**{"role": "kv_both", "extra": config, "port": port} | common | own)
            for own, port in zip(engines, ports, strict=True)
        ]
        for engine in started:
            await_peers(engine, len(started) - 1)
        return started

    return fleet


P, D = {"role": "kv_producer"}, {"role": "kv_consumer"}


def test_a_prefix_is_loaded_from_an_engine_that_takes_no_step_and_pins_nothing(fleet, executor):
    a, b = fleet(P, P, max_batched_tokens=72, max_seqs=8, **executor)
    compute(a, PROMPT)
    with held_writes(a) as claims:
        job = b.add(PROMPT + QUESTION)
        run_until(claims, b)
        assert a.used_blocks == 0
    assert outcome(finish(job, b)) == ("length", WHOLE_BLOCKS)
    assert counted(a, "SERVED") == counted(b, "LOADED") == {"": WHOLE_BLOCKS}
    assert (counted(a, "LOOKUPS"), counted(b, "LOOKUPS")) == ({"none": 1}, {"found": 1})
    assert not fallbacks(a) and not fallbacks(b)


@pytest.mark.parametrize(
    ("source", "target"),
    [({"tp": 2}, {"block_size": 64}), ({"block_size": 48, "pp": 2}, {"tp": 2, "layout": "BLHNC"})],
)
def test_shapes_may_differ(fleet, source, target):
    a, b = fleet(source, target)
    compute(a, PROMPT)
    assert outcome(compute(b, PROMPT)) == ("length", WHOLE_BLOCKS)


def test_the_longest_prefix_wins_and_only_what_is_lacking_moves(fleet):
    short, long, asker = fleet({}, {}, {}, num_blocks=1024)
    prompt = list(range(5000))  # Beyond what a first question covers.
    compute(asker, prompt[:100])
    compute(short, prompt[:4200])
    compute(long, prompt[:4500])
    served = counted(long, "SERVED")
    job = compute(asker, prompt)
    assert (job.local_tokens, job.external_tokens) == (96, 4496 - 96)
    assert (served, counted(long, "SERVED")) == ({}, {"": 4400})


def test_a_loaded_prefix_is_served_onwards(fleet):
    a, b, c = fleet({}, {}, {})
    compute(a, PROMPT)
    compute(b, PROMPT)
    assert reset(a)
    assert outcome(compute(c, PROMPT)) == ("length", WHOLE_BLOCKS)


def test_a_burst_loads_its_common_prefix_once(fleet, executor):
    a, b = fleet({}, {}, **executor)
    compute(a, PROMPT)
    jobs = [b.add([*PROMPT, number]) for number in range(12)]
    run_until(lambda: all(job.finished for job in jobs), b)
    assert sorted((job.external_tokens, job.local_tokens) for job in jobs) == [
        *[(0, WHOLE_BLOCKS)] * 11,
        (WHOLE_BLOCKS, 0),
    ]


def test_a_burst_of_other_prefixes_loads_them_all(fleet):
    a, b = fleet({}, {})
    prompts = [[number, *PROMPT[:100]] for number in range(20)]
    for prompt in prompts:
        compute(a, prompt)
    jobs = [b.add(prompt) for prompt in prompts]
    run_until(lambda: all(job.finished for job in jobs), b)
    assert [job.external_tokens for job in jobs] == [96] * 20


def test_an_engine_that_is_in_a_step_serves_what_it_had_and_not_what_it_is_computing(fleet):
    a, b = fleet({}, {})
    compute(a, PROMPT[:100])
    jobs = []
    a.controls.during_forward = lambda _: jobs.append(finish(b.add(PROMPT), b))
    compute(a, PROMPT)
    a.controls.during_forward = None
    assert [outcome(job) for job in jobs] == [("length", 96)]


def test_blocks_that_are_reused_in_mid_write_are_not_vouched_for(fleet, policy):
    a, b = fleet({"num_blocks": 16}, {}, load_failure_policy=policy)
    compute(a, PROMPT)
    with held_writes(a) as claims:
        job = b.add(PROMPT)
        run_until(claims, b)
        assert finish(a.add(range(200), cache_salt="other"), a).request.num_preemptions == 0
    assert outcome(finish(job, b)) == ("length", 0)
    assert (counted(b, "DECLINED"), counted(a, "SERVED"), fallbacks(b)) == ({"evicted": WHOLE_BLOCKS}, {}, {})


def test_a_block_that_was_evicted_and_cached_again_has_another_stamp(fleet):
    a, _ = fleet({"num_blocks": 3}, {})
    stamp_of, seen = controller(a).context.stamp_of, []
    for first in (0, 100, 0, 100, 0):
        compute(a, range(first, first + BLOCK + 1))
        seen += filter(None, map(stamp_of, (1, 2)))
    assert len(set(seen)) == 2 and len(set(map(id, seen))) == 5


def test_a_prefix_that_has_shrunk_since_the_look_up_is_loaded_as_far_as_it_goes(fleet):
    a, b = fleet({"num_blocks": 16}, {})
    compute(a, PROMPT)
    await_look_ups(b, job := b.add(PROMPT))
    compute(a, range(5 * BLOCK), cache_salt="other")
    assert outcome(finish(job, b)) == ("length", 10 * BLOCK)


def test_a_reset_ends_a_load_and_nothing_from_before_it_is_served(fleet):
    a, b = fleet({}, {})
    compute(a, PROMPT)
    with held_writes(a) as claims:
        job = b.add(PROMPT)
        run_until(claims, b)
        assert reset(a)
    assert outcome(finish(job, b)) == ("length", 0)
    assert counted(b, "DECLINED") == {"reset": WHOLE_BLOCKS}
    assert reset(b)
    assert outcome(compute(b, PROMPT)) == ("length", 0)


def test_sharing_goes_on_after_a_sleep(fleet):
    a, b = fleet({}, {})
    compute(a, PROMPT)
    allow_sleep(a)
    a.core.sleep(1)
    assert outcome(compute(b, PROMPT)) == ("length", 0)
    known = controller(b).as_target.sources.current(a.connector.scheduler.control_thread.address)
    a.core.wake_up()
    run_until(lambda: not known.shares_prefixes, b)
    await_peers(a, 1)
    await_peers(b, 1)
    assert outcome(compute(a, PROMPT)) == ("length", WHOLE_BLOCKS)
    compute(a, PROMPT[::-1])
    assert outcome(compute(b, PROMPT[::-1])) == ("length", WHOLE_BLOCKS)


def test_other_weights_are_declined_until_the_update_has_reached_both(fleet):
    a, b = fleet({}, {})
    compute(a, PROMPT)
    update_and_label(b, 1)
    assert outcome(compute(b, PROMPT)) == ("length", 0)
    assert counted(b, "DECLINED") == {"weights": WHOLE_BLOCKS}
    update_and_label(a, 1)
    assert outcome(compute(a, PROMPT)) == ("length", WHOLE_BLOCKS)


@pytest.mark.parametrize("keeps_stale_kv", [False, True])
def test_a_prompt_that_ran_through_an_update_is_not_served(start, keeps_stale_kv):
    a = start("kv_both", SHARING | {"allow_stale_kv": keeps_stale_kv}, max_batched_tokens=128, max_seqs=8)
    b = start("kv_both", SHARING | {"prefix_peers": [a.options.port]})
    await_peers(b, 1)
    job = a.add(PROMPT)
    run_until(lambda: job.request.num_computed_tokens, a)
    a.controls.check = False  # Its own KV is now mixed.
    for engine in (a, b):
        update_and_label(engine, 1)
    finish(job, a)
    settle(a)
    assert outcome(compute(b, PROMPT)) == ("length", 0)


def test_salt_and_adapter_bind(fleet, tmp_path):
    from vllm.lora.request import LoRARequest

    def adapter(folder, content):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "adapter_model.bin").write_text(content)
        return {"lora_request": LoRARequest("policy", len(list(tmp_path.iterdir())), str(tmp_path / folder))}

    a, b, c = fleet({}, {}, {})
    compute(a, PROMPT, cache_salt="one")
    loaded = [compute(b, PROMPT, cache_salt=salt).external_tokens for salt in (None, "two", "one")]
    assert loaded == [0, 0, WHOLE_BLOCKS]
    assert compute(a, PROMPT, **adapter("here", "x")).external_tokens == 0
    assert compute(b, PROMPT, **adapter("there", "x")).external_tokens == WHOLE_BLOCKS
    assert compute(c, PROMPT, **adapter("other", "y")).external_tokens == 0


def test_another_model_is_not_asked(start):
    a = start("kv_both", SHARING | {"model_id": "one"})
    b = start("kv_both", SHARING | {"model_id": "two", "prefix_peers": [a.options.port]})
    compute(a, PROMPT)
    assert outcome(compute(b, PROMPT)) == ("length", 0)
    assert controller(b).as_target.prefix_peers.count_ready() == 0 and not fallbacks(b)


@pytest.mark.parametrize(
    "options", [{}, {"extra": SHARING, "prefix_caching": False}], ids=["off", "no cache"]
)
def test_a_peer_that_serves_nothing_is_not_asked(start, options):
    a = start("kv_both", **options)
    b = start("kv_both", SHARING | {"prefix_peers": [a.options.port]})
    compute(a, PROMPT)
    assert outcome(compute(b, PROMPT)) == ("length", 0)


@pytest.mark.parametrize(("shared", "loaded"), [(200, WHOLE_BLOCKS), (192, WHOLE_BLOCKS), (150, 0)])
def test_a_window_is_served_only_where_it_is_whole(fleet, shared, loaded):
    executor = EXECUTORS["multiprocess-async"]
    a, b = fleet({}, {}, model=Model(sliding_window=32), max_batched_tokens=72, max_seqs=8, **executor)
    compute(a, PROMPT, max_tokens=80)
    prompt = PROMPT[:shared] + QUESTION
    assert outcome(compute(b, prompt)) == ("length", loaded)


def test_the_next_turn_takes_the_decoders_kv_with_nothing_pinned_in_between(fleet, executor):
    p, d = fleet(P, D, **executor)
    job = finish(d.add(PROMPT, prefill(p, PROMPT), max_tokens=130), p, d)
    settle(d)
    assert (job.ticket, d.used_blocks) == (None, 0)
    leg = finish(p.add([*PROMPT, *job.tokens, *QUESTION], PREFILL_LEG), p)
    assert (leg.local_tokens, leg.external_tokens) == (WHOLE_BLOCKS, 320 - WHOLE_BLOCKS)
    assert reset(p)


def test_a_reply_that_a_stop_string_ended_is_served(fleet):
    a, b = fleet({}, {})
    job = a.add(PROMPT, max_tokens=500)
    run_until(lambda: len(job.tokens) == 130, a)
    a.abort(job)
    settle(a)
    assert outcome(compute(b, [*PROMPT, *job.tokens, *QUESTION])) == ("length", 320)


def test_with_bidirectional_kv_xfer_the_ticket_only_says_where_to_look(start):
    p, d = (start(role, SHARING | {"bidirectional_kv_xfer": True}) for role in ("kv_producer", "kv_consumer"))
    job = finish(d.add(PROMPT, prefill(p, PROMPT), max_tokens=130), p, d)
    settle(d)
    assert d.used_blocks == 0
    leg = finish(p.add([*PROMPT, *job.tokens, *QUESTION], job.ticket | {"do_remote_decode": True}), p)
    assert leg.external_tokens == 320 - WHOLE_BLOCKS and not fallbacks(p)
    assert reset(p)


def test_a_prefill_that_loaded_its_prefix_hands_it_on_ahead_of_the_rest(fleet):
    p, other, d = fleet(P | {"max_batched_tokens": 64, "max_seqs": 8}, P, D)
    compute(other, PROMPT)
    prompt = PROMPT + list(range(150))
    job = d.add(prompt, early_ticket(p))
    with recorded_saves(p) as saves:
        leg = p.add(prompt, PREFILL_LEG)
        run_until(lambda: leg.request.num_computed_tokens > WHOLE_BLOCKS, p)
        run_until(
            lambda: any(
                ask.load and ask.load.receipts for ask in list(controller(d).as_target.asks.values())
            ),
            d,
        )
    assert not leg.finished and saves[0].tokens == WHOLE_BLOCKS
    assert outcome(finish(job, p, d)) == ("length", len(prompt) - 1)
    assert finish(leg, p).external_tokens == WHOLE_BLOCKS


@contextmanager
def lapsed_ticket(start, p_config=SHARING, **options):
    p, d = (
        start("kv_producer", p_config | {"kv_lease_duration": 0.5}),
        start("kv_consumer", SHARING, **options),
    )
    ticket = prefill(p, PROMPT)
    run_until(lambda: not p.used_blocks, p, timeout_s=SOON_S)
    yield p, d, ticket


def test_a_lapsed_ticket_loads_from_the_prefix_cache(start, policy):
    with lapsed_ticket(start, load_failure_policy=policy) as (_, d, ticket):
        assert outcome(finish(d.add(PROMPT, ticket), d)) == ("length", WHOLE_BLOCKS)
        assert (fallbacks(d), counted(d, "LOADED")) == ({}, {"": WHOLE_BLOCKS})


@pytest.mark.parametrize("p_shares", [True, False])
def test_a_lapsed_ticket_with_nothing_cached_misses_as_it_would_have(start, policy, p_shares):
    with lapsed_ticket(start, SHARING if p_shares else {}, load_failure_policy=policy) as (p, d, ticket):
        assert not p_shares or reset(p)
        job = finish(d.add(PROMPT, ticket), d)
        assert (job.finish_reason, fallbacks(d)) == (
            "error" if policy == "fail" else "length",
            {"expired": 1},
        )


def test_a_request_that_the_decoder_preempts_reloads_its_prompt(start, executor):
    p, d = start("kv_producer", SHARING), start("kv_consumer", SHARING, num_blocks=32, **executor)
    prompts = PROMPT, PROMPT[::-1]
    jobs = [d.add(prompt, prefill(p, prompt), max_tokens=280) for prompt in prompts]
    widest_steps = Counter()

    def note(output):
        for request_id, tokens in output.num_scheduled_tokens.items():
            widest_steps[request_id] = max(widest_steps[request_id], tokens)

    d.controls.during_forward = note
    run_until(lambda: all(job.finished for job in jobs), p, d)
    assert sum(job.request.num_preemptions for job in jobs) == 1
    # The other request has evicted all but a block or so. Only the reply so far is computed again.
    assert counted(d, "LOADED")[""] >= WHOLE_BLOCKS - BLOCK and max(widest_steps.values()) < 64
    assert not fallbacks(d)


def test_what_was_evicted_here_while_a_request_queued_is_looked_up_again(fleet):
    a, b = fleet({}, {"num_blocks": 16, "max_seqs": 1})
    for engine in (a, b):
        compute(engine, PROMPT)
    first, queued = b.add(range(230), cache_salt="other"), b.add(PROMPT + QUESTION)
    await_look_ups(b, first, queued)
    assert outcome(finish(queued, b)) == ("length", WHOLE_BLOCKS)


@pytest.mark.parametrize(("token_s", "loaded"), [(1.0, WHOLE_BLOCKS), (1e-9, 0)], ids=["slow", "fast"])
def test_a_new_replica_weighs_a_load_by_its_peers_prefill_rate(fleet, token_s, loaded):
    a, b = fleet({}, {}, extra={"always_load_prefixes": False})
    compute(a, list(range(300)))
    assert controller(a).context.prefill_rate.token_s > 0
    controller(a).context.prefill_rate.token_s = token_s
    assert outcome(compute(b, list(range(200)))) == ("length", loaded)
    assert counted(b, "DECLINED") == ({} if loaded else {"cost": WHOLE_BLOCKS})


def test_a_source_at_its_limit_declines(fleet, monkeypatch):
    monkeypatch.setattr(served_prefixes, "MAX_SERVED", 0)
    a, b = fleet({}, {})
    compute(a, PROMPT)
    assert outcome(compute(b, PROMPT)) == ("length", 0)
    assert counted(b, "DECLINED") == {"overloaded": WHOLE_BLOCKS}


def llm_d_hint(port):
    return {"params": {"remote_kv_source": {"remote_host": "127.0.0.1", "remote_port": float(port)}}}


def dynamo_hint(port):
    from vllm.v1.kv_hints.protocol import KvHintAction, KvHintsEnvelope

    payload = {"source_control_endpoint": f"tcp://127.0.0.1:{port}", "block_hashes": [1, 2]}
    return {"kv_hints": KvHintsEnvelope("0.1", "m", [KvHintAction("a", "kv.fetch", "1.0", payload)])}


@pytest.mark.parametrize("hint", [llm_d_hint, dynamo_hint])
def test_a_routers_hint_is_followed_only_to_an_allowed_peer(start, hint):
    allowed, stranger = start("kv_both", SHARING), start("kv_both", SHARING)
    asker = start("kv_producer", SHARING | {"allowed_peers": [f"127.0.0.1:{allowed.options.port}"]})
    compute(allowed, PROMPT)
    compute(stranger, PROMPT[::-1])
    assert compute(asker, PROMPT[::-1], **hint(stranger.options.port)).external_tokens == 0
    assert compute(asker, PROMPT, **hint(allowed.options.port)).external_tokens == WHOLE_BLOCKS
    assert counted(asker, "LOOKUPS") == {"untrusted": 1, "found": 1}
    assert not len(controller(stranger).as_source.targets)


def test_an_engine_knows_itself_under_another_address(start):
    port = free_port()
    config = SHARING | {"prefix_peers": [f"127.0.0.2:{port}"], "side_channel_bind": "127.0.0.2"}
    engine = start("kv_both", config, port=port)
    peers = controller(engine).as_target.prefix_peers
    run_until(lambda: peers._own and not peers.asked, engine)


def test_random_traffic_on_small_caches(fleet, executor):
    engines = fleet(
        {"num_blocks": 40},
        {"num_blocks": 24, "block_size": 32},
        {"num_blocks": 64, "tp": 2},
        max_batched_tokens=96,
        max_seqs=8,
        **executor,
    )
    draw, jobs = random.Random(0), []
    for _ in range(80):
        engine, topic = draw.choice(engines), draw.randrange(6)
        prompt = [topic, *PROMPT[: draw.randint(70, 200)], *draw.choices(QUESTION, k=draw.randint(1, 40))]
        jobs.append(engine.add(prompt, max_tokens=draw.randint(1, 30)))
        for _ in range(draw.randint(0, 12)):
            draw.choice(engines).step()
        if draw.random() < 0.1:
            engine.abort(jobs[-1])
        # Were they all to arrive first, they would be looked up before anything is cached.
        run_until(lambda: sum(not job.finished for job in jobs) < 6, *engines)
    run_until(lambda: all(job.finished for job in jobs), *engines, timeout_s=120)
    assert {job.finish_reason for job in jobs} == {"length", "abort"}
    assert sum(job.external_tokens for job in jobs) and not any(map(fallbacks, engines))


def test_a_request_is_looked_up_as_it_reaches_the_process_and_sits_out_no_step(fleet):
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

    from nixl_connector.testing.harness.engine import Job

    a, b = fleet({}, {})
    compute(a, PROMPT)
    for prompt, tokens in ((PROMPT[::-1], len(PROMPT)), (PROMPT, WHOLE_BLOCKS)):
        unset = dict.fromkeys(
            ["mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"]
        )
        sent = EngineCoreRequest(
            str(tokens), prompt, sampling_params=SamplingParams(max_tokens=2), arrival_time=0, **unset
        )
        settle(b)
        request, _ = b.core.preprocess_add_request(sent)
        run_until(lambda: b.connector.scheduler.control_thread.has_events)
        job = b.submit(Job(request))
        b.step()
        assert request.num_computed_tokens == tokens
        finish(job, b)
    assert counted(b, "LOOKUPS") == {"none": 1, "found": 1}


def test_a_link_that_was_busy_at_pairing_does_not_end_the_sharing(fleet, monkeypatch):
    bytes_per_s = 1e3

    def measure(_):
        yield
        return LinkCost(bytes_per_s, 1e-6)

    monkeypatch.setattr(Probe, "measure", measure)
    a, b = fleet({}, {}, extra={"always_load_prefixes": False})
    bytes_per_s, controller(b).context.prefill_rate.token_s = 1e9, 1e-3
    first = controller(b).as_target.sources.current(a.connector.scheduler.control_thread.address)
    compute(a, PROMPT)
    assert outcome(compute(b, PROMPT)) == ("length", 0)
    assert counted(b, "DECLINED") == {"cost": WHOLE_BLOCKS}
    run_until(lambda: not first.shares_prefixes)
    await_peers(b, 1)
    compute(a, PROMPT[::-1])
    assert outcome(compute(b, PROMPT[::-1])) == ("length", WHOLE_BLOCKS)


def test_requests_that_vllm_refuses_on_arrival_are_forgotten(fleet):
    """From 0.33 on it does so during a pause, and tells no connector."""
    _, b = fleet({}, {})
    scheduler = b.connector.scheduler
    ahead = scheduler.core.prefix_loads._ahead
    scheduler.on_arrival(b.prepare(PROMPT).request)
    allow_sleep(b)
    b.core.pause_scheduler()
    scheduler.on_arrival(b.prepare(PROMPT).request)
    assert len(ahead) == 1
    b.core.resume_scheduler()
    compute(b, QUESTION, max_tokens=2)
    assert not ahead


def test_an_answer_that_our_own_control_thread_is_late_to_read_is_in_time(fleet):
    a, b = fleet({}, {})
    compute(a, PROMPT)
    look_ups, loop = controller(b).as_target.look_ups, b.connector.scheduler.control_thread._loop
    socket = loop.channel._dials[a.connector.scheduler.control_thread.address].socket

    def open_and_stall(command, now):
        type(look_ups).open(look_ups, command, now - SHARING["prefix_lookup_timeout"] - 1)
        assert socket.poll(SOON_S * 1000)

    look_ups.open = open_and_stall
    assert outcome(compute(b, PROMPT)) == ("length", WHOLE_BLOCKS)


@pytest.mark.parametrize("executor", EXECUTORS.values(), ids=EXECUTORS)
def test_an_idle_engine_takes_no_empty_step_for_a_miss(fleet, executor, monkeypatch):
    monkeypatch.setattr(engine_loop, "MAX_SLEEP_S", 60)
    a, b = fleet({}, {"wakeable": True, **executor})
    gauges = {(Metric.PREFIX_PEERS, "ready"): 1, (Metric.PEERS, "target"): 1}.items()
    run_until(lambda: gauges <= controller(b)._gauges.items())  # Metrics wake an engine too.
    counted(b, "PEERS")
    prefixes, may_answer = controller(a).as_source.prefixes, threading.Event()
    prefixes.answer = lambda *asked: may_answer.wait(SOON_S) and type(prefixes).answer(prefixes, *asked)
    b.take_input()
    job = b.add(PROMPT)
    with ThreadPoolExecutor() as pool:
        awake = pool.submit(b.take_input)
        assert not wait([awake], 0.5).done
        may_answer.set()
        awake.result(SOON_S)
    b.step()
    assert job.request.num_computed_tokens == len(PROMPT)
    assert outcome(finish(job, b)) == ("length", 0)


def test_a_preempted_request_is_looked_up_before_it_lacks_anything(fleet):
    """Were it to wait for an answer later on, vLLM would give its room to the requests behind it."""
    a, d = fleet({}, {"num_blocks": 32})
    compute(a, PROMPT)
    first, second = d.add(PROMPT[::-1], max_tokens=200), d.add(PROMPT, max_tokens=200)
    run_until(lambda: first.request.num_preemptions or second.request.num_preemptions, d)
    wishes = d.connector.scheduler.core.prefix_loads.wishes
    assert any(wish.is_looking or wish.found for wish in wishes.values())
    run_until(lambda: first.finished and second.finished, d)


def test_blocks_that_priority_scheduling_takes_out_of_their_step_are_no_hit(fleet, monkeypatch):
    from nixl_connector.testing.harness import engine

    def by_priority(*arguments, build=engine.build_config):
        config = build(*arguments)
        config.scheduler_config.policy = "priority"
        config.scheduler_config.long_prefill_token_threshold = 48
        config.scheduler_config.scheduler_reserve_full_isl = False
        return config

    monkeypatch.setattr(engine, "build_config", by_priority)
    a, b = fleet({"num_blocks": 18, "max_batched_tokens": 200, "max_seqs": 8}, {})
    prompt = list(range(250))
    low = a.add(prompt, priority=5)
    a.add([1], max_tokens=2, priority=9)  # vLLM does not cut a lone prefill into such chunks.
    await_look_ups(a, low)
    a.step()
    high = a.add(range(3000, 3030), max_tokens=20)  # It needs a block just after `low` has taken the last.
    run_until(lambda: low.finished and high.finished, a)
    settle(a)
    assert low.request.num_preemptions
    assert outcome(compute(b, prompt)) == ("length", 240)


def test_a_pooling_request_loads_nothing_where_vllm_has_turned_prefix_caching_off(start):
    engine = start("kv_both", SHARING, prefix_caching=False)
    sharing, request = engine.connector.scheduler._sharing, engine.prepare(PROMPT).request
    assert sharing._leads(request) is not None
    request.sampling_params = None
    assert sharing._leads(request) is None


@pytest.mark.parametrize(("more_tokens", "loaded"), [(0, 0), (48, WHOLE_BLOCKS)])
def test_a_window_is_loaded_only_if_it_can_be_handed_on_to_larger_blocks(fleet, more_tokens, loaded):
    other, p, d = fleet(P, P, D | {"block_size": 64}, model=Model(sliding_window=32))
    compute(other, PROMPT)
    settle(p)
    leg = finish(p.add(prompt := PROMPT + list(range(more_tokens)), PREFILL_LEG), p)
    assert leg.external_tokens == loaded
    assert outcome(finish(d.add(prompt, leg.ticket), p, d)) == ("length", len(prompt) - 1)


def test_an_abandoned_hold_gives_way_to_a_prefill_that_has_loaded_its_prefix(fleet):
    other, p = fleet(P, P | {"num_blocks": 24}, extra={"kv_grace_period": 0})
    compute(other, PROMPT)
    with held_writes(other) as claims:
        job = p.add(PROMPT + list(range(100)))
        run_until(claims, p)
        prefill(p, range(150))
    run_until(lambda: job.finished, p, timeout_s=SOON_S)
    assert job.external_tokens == WHOLE_BLOCKS and p.metrics()["vllm:nixl_evicted_holds_total"] == 1
