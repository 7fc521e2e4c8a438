"""Both legs at once, under vLLM's real scheduler: layers in mid-step, and the stock routers' shapes."""

from unittest import mock

import pytest

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.handoff.wire import LinkCost
from nixl_connector.testing.harness.options import CONNECTORS, PREFILL_LEG, Model
from nixl_connector.tools.host import free_port
from nixl_connector.transport.worker.probe import Probe
from tests.support.multi import children
from tests.support.routers import as_vllm_router_passes_on, llm_d_legs, vllm_router_id
from tests.with_vllm.harnesses import (
    early_ticket,
    fallbacks,
    finish,
    hand_off,
    harness,
    outcome,
    prefill,
    run_until,
)

pytestmark = pytest.mark.slow

MODEL = Model(layers=4)
PROMPT = range(100)


@pytest.fixture(autouse=True)
def slow_link(monkeypatch):
    """So that a hundred tokens are worth several groups, whatever the host."""

    def measure(probe):
        yield
        return LinkCost(bytes_per_s=1e6, descriptor_s=1e-6)

    monkeypatch.setattr(Probe, "measure", measure)


def paired(start, extra=(), **options):
    p, d = (start(role, extra, **{"model": MODEL} | options) for role in ("kv_producer", "kv_consumer"))
    hand_off(p, d, range(1000, 1020))
    return p, d


def loaded_bytes(d):
    """Of loads that are still under way."""
    asks = list(d.connector.scheduler.control_thread.controller.as_target.asks.values())
    return sum(ask.load.bytes_by_path.total() for ask in asks if ask.load is not None)


def in_the_last_layer(p, d, then=lambda: None):
    """Has P's last worker wait there until D has some of the step's KV. Returns how much it had each time."""
    seen = []

    def wait(layer, tokens):
        if layer == MODEL.layers - 1:
            calls.append(layer)
            if len(calls) == p.options.tp:
                p.controls.after_layer = None
                run_until(lambda: loaded_bytes(d), d)
                seen.append(loaded_bytes(d))
                then()

    calls, p.controls.after_layer = [], wait
    return seen


@pytest.mark.parametrize(
    "options",
    [{}, {"async_scheduling": True}, {"tp": 2}, {"pp": 2}, {"model": Model(layers=4, sliding_window=32)}],
    ids=str,
)
def test_layers_arrive_while_later_ones_are_computed(start, options):
    p, d = paired(start, **options)
    seen = in_the_last_layer(p, d)
    job = d.add(PROMPT, early_ticket(p))
    prefill(p, PROMPT)
    assert len(seen) == 1 and outcome(finish(job, p, d)) == ("length", 99)


def test_an_abort_in_mid_step_leaves_the_decoder_nothing_of_it(start):
    p, d = paired(start, load_failure_policy="recompute")
    job, leg = d.add(PROMPT, early_ticket(p)), p.add(PROMPT, PREFILL_LEG)
    in_the_last_layer(
        p, d, then=lambda: p.connector.scheduler.core.finish(leg.request.request_id, completed=False)
    )
    assert outcome(finish(job, p, d)) == ("length", 0)
    assert fallbacks(d) == {"aborted": 1}


def test_a_layer_that_is_written_in_two_goes_is_loaded_again(start):
    p, d = paired(start)
    (worker,) = p.workers
    first, write_layer = next(iter(worker._layers)), worker.forward.write_layer

    def write_again():
        write_layer(first)
        worker.connector.save_kv_layer(first, None, None)

    with mock.patch.object(worker.forward, "write_layer", lambda name: name == first or write_layer(name)):
        in_the_last_layer(p, d, then=write_again)
        job = d.add(PROMPT, early_ticket(p))
        prefill(p, PROMPT)
    assert (outcome(finish(job, p, d)), fallbacks(d)) == (("length", 99), {})


def groups_of_steps(p, prompt):
    found = []
    p.controls.during_forward = lambda step: found.extend(
        save.layer_groups for save in step.kv_connector_metadata.saves
    )
    return prefill(p, prompt), found


def test_only_the_last_chunk_is_cut_and_none_behind_a_sequential_router(start):
    p, d = paired(start, max_batched_tokens=48, max_seqs=8)
    ticket, groups = groups_of_steps(p, range(144))
    assert groups == [1, 1, 4]
    finish(d.add(range(144), ticket), p, d)
    ticket, groups = groups_of_steps(p, range(1, 145))
    assert groups == [1, 1, 1]
    finish(d.add(range(1, 145), ticket), p, d)


def test_it_leaves_cuda_graphs_whole(start):
    assert not start("kv_producer").connector.requires_piecewise_for_cudagraph({})


# Stock routers.


def test_the_ticket_says_push_once_a_decoder_has_been_met_unless_that_is_turned_off(start):
    d = start("kv_consumer")
    for extra, modes in (({}, [None, "push"]), ({"concurrent_dispatch": False}, [None, None])):
        p = start("kv_producer", extra)
        for number, mode in enumerate(modes):
            ticket = prefill(p, prompt := range(number + p.options.port, number + p.options.port + 5))
            assert ticket.get("transfer_mode") == mode
            assert outcome(finish(d.add(prompt, ticket), p, d)) == ("length", 4)
        assert (ticket["remote_engine_id"] == p.config.kv_transfer_config.engine_id) == bool(extra)


@pytest.fixture
def routed(start, monkeypatch, policy):
    """P, D, and a call that gives a new request's id with the ticket that vllm-router writes for it."""
    monkeypatch.setenv(SECRET_VARIABLE, "a secret for these two engines")
    p, d = paired(start, load_failure_policy=policy)
    known = prefill(p, range(2000, 2020))
    finish(d.add(range(2000, 2020), known), p, d)
    return p, d, lambda **change: (name := vllm_router_id(), as_vllm_router_passes_on(known | change, name))


def test_vllm_routers_few_fields_are_enough(routed):
    p, d, route = routed
    name, ticket = route()
    job = d.add(PROMPT, ticket, name=name)
    prefill(p, PROMPT, name=name)
    assert outcome(finish(job, p, d)) == ("length", 99)


@pytest.mark.parametrize("reason", ["untrusted", "unreachable", "not_arrived"])
def test_a_stale_ticket_fails_nobody(routed, reason):
    p, d, route = routed
    nobody = p.connector.scheduler.control_thread.address._replace(port=free_port())
    signature = p.connector._setup.trust.sign(nobody)
    change = {
        "untrusted": {"remote_engine_id": "nc1.0123.p"},
        "unreachable": {"remote_engine_id": f"nc1.{signature}.p", "remote_port": nobody.port},
        "not_arrived": {},
    }[reason]
    assert outcome(finish(d.add(PROMPT, route(**change)[1]), p, d)) == ("length", 0)
    assert fallbacks(d) == {reason: 1}


def test_a_decoder_does_not_answer_for_a_prefill_that_was_refused(routed):
    p, d, route = routed
    name, ticket = route()
    job = d.add(PROMPT, ticket)
    p.connector.scheduler.core.reject(name[-32:])
    assert (finish(job, p, d).finish_reason, job.tokens, fallbacks(d)) == ("error", [], {"rejected": 1})


@pytest.mark.parametrize("has_died", [True, False])
def test_a_lost_connection_fails_a_request_only_if_its_prefill_has_died(start, routed, policy, has_died):
    _, d, _ = routed
    with harness("kv_producer", model=MODEL, max_batched_tokens=48, max_seqs=8) as p:
        known = prefill(p, range(3000, 3020))
        finish(d.add(range(3000, 3020), known), p, d)
        name = vllm_router_id()
        job, _ = d.add(PROMPT, as_vllm_router_passes_on(known, name)), p.add(PROMPT, PREFILL_LEG, name=name)
        p.step()
        run_until(lambda: loaded_bytes(d), d)
        if not has_died:
            loop = d.connector.scheduler.control_thread._loop
            address = p.connector.scheduler.control_thread.address

            def lose_once(now):  # On the control thread.
                del loop.controller.tick
                loop.lost(address, "")

            loop.controller.tick = lose_once
            run_until(lambda: "tick" not in vars(loop.controller), d)
            assert outcome(finish(job, p, d)) == ("length", 99)
            return
    assert outcome(finish(job, d)) == ("error" if policy == "fail" else "length", 0)


def test_llm_ds_concurrent_mode(start):
    p, d = paired(start, {"allowed_peers": ["127.0.0.1"]})
    for_p, for_d = llm_d_legs("one", p.options.port)
    seen, job = in_the_last_layer(p, d), d.add(PROMPT, for_d)
    assert job.request.kv_transfer_params["do_remote_prefill"]  # vLLM's `may_load_async` goes by this.
    finish(p.add(PROMPT, for_p), p)
    assert len(seen) == 1 and outcome(finish(job, p, d)) == ("length", 99)

    # That router drops P's answer, so the client is still owed D's.
    job = d.add(range(1, 101), llm_d_legs("two", p.options.port)[1])
    p.connector.scheduler.core.reject("two")
    assert (outcome(finish(job, p, d)), fallbacks(d)) == (("length", 0), {"rejected": 1})


@pytest.mark.parametrize("tier", ["p2p", "fs"])
def test_its_keys_are_left_to_a_sibling_with_a_p2p_tier(monkeypatch, tier):
    monkeypatch.setitem(CONNECTORS, "multi", {"kv_connector": "MultiConnector"})
    ours, offload = children("ours-first", model_id="harness")["connectors"]
    extra = offload["kv_connector_extra_config"] | {"secondary_tiers": [{"type": tier}]}
    both = {"connectors": [ours, offload | {"kv_connector_extra_config": extra}]}
    with harness("kv_both", both, connector="multi") as engine:
        job = finish(engine.add(PROMPT, llm_d_legs("one", 1)[0]), engine)
    assert (job.ticket is None) == (tier == "p2p")
