"""Inside a MultiConnector, beside vLLM's OffloadingConnector."""

import pytest

from nixl_connector.engine.patches.multi_connector import connectors_in, is_ours
from nixl_connector.errors import SetupError
from nixl_connector.testing.harness.options import CONNECTORS
from tests.support.multi import children
from tests.support.sharing import SHARING
from tests.with_vllm.harnesses import (
    SOON_S,
    assert_clean,
    finish,
    hand_off,
    harness,
    held_writes,
    outcome,
    prefill,
    run_until,
)
from tests.with_vllm.renaming import rename
from tests.with_vllm.trainer import change_weights, reset, update_and_label

pytestmark = pytest.mark.slow

PROMPT = range(100)


@pytest.fixture(params=["ours-first", "offload-first"])
def order(request):
    return request.param


@pytest.fixture
def multi(monkeypatch):
    def multi(extra, **options):
        started.append(harness("kv_both", extra, connector="multi", **options))
        return started[-1]

    monkeypatch.setitem(CONNECTORS, "multi", {"kv_connector": "MultiConnector"})
    started = []
    yield multi
    try:
        run_until(lambda: not any(engine.used_blocks for engine in started), *started, timeout_s=SOON_S)
    finally:
        for engine in started:
            engine.close()


def received_bytes(engine):
    return engine.metrics()["vllm:nixl_received_bytes_total"]


def offload(engine, prompt):
    """Leaves the prompt in the offloading tier alone."""
    finish(engine.add(prompt, max_tokens=3), engine)
    run_until(lambda: not engine.has_work, engine)
    assert reset(engine)


def test_both_sides_hand_off_and_keep_their_metrics(multi, order, executor):
    p, d = (multi(children(order, model_id="harness"), **executor) for _ in range(2))
    assert outcome(hand_off(p, d, PROMPT, max_tokens=3)) == ("length", 99)
    run_until(lambda: not d.has_work, p, d)
    assert received_bytes(d) > 0
    logged = [type(d.connector).build_kv_connector_stats(stats) for stats in d.connector_stats]
    assert sum(stats.reduce().get("NixlConnector", {}).get("Loads", 0) for stats in logged) == 1
    assert any("OffloadingConnector" in stats.reduce() for stats in logged)


def test_the_source_is_released_whichever_wins(start, multi, order):
    p, d = start("kv_producer"), multi(children(order, model_id="harness"))
    offload(d, PROMPT)
    job = hand_off(p, d, PROMPT)
    assert (job.external_tokens, received_bytes(d) > 0) == (
        (99, True) if order == "ours-first" else (96, False)
    )
    assert_clean(p)


def test_the_outer_failure_policy_holds(start, multi, order, policy):
    p, d = start("kv_producer"), multi(children(order, model_id="harness"), load_failure_policy=policy)
    job = finish(d.add(range(200, 300), prefill(p, PROMPT)), p, d)
    assert job.finish_reason == {"fail": "error", "recompute": "length"}[policy]


def test_a_reset_in_mid_load(start, multi, order):
    p, d = start("kv_producer"), multi(children(order, model_id="harness"))
    ticket = prefill(p, PROMPT)
    with held_writes(p) as claims:
        job = d.add(PROMPT, ticket)
        run_until(claims, d)
        change_weights(d, 1)
        assert reset(d, external=True)
    assert outcome(finish(job, p, d)) == ("length", 0)


def test_the_offloading_tier_is_passed_over_from_an_update_until_its_reset(start, multi, order):
    p, d = multi(children(order, model_id="harness")), start("kv_consumer")
    offload(p, PROMPT)
    for engine in (p, d):
        update_and_label(engine, 1)
    assert outcome(hand_off(p, d, PROMPT)) == ("length", 99)
    assert reset(p, external=True)
    p.core.set_weight_version("a label that follows the reset")
    offload(p, PROMPT)
    assert finish(p.add(PROMPT), p).external_tokens == 96


def test_a_multi_connector_that_hides_its_children_is_refused(multi, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    rename(monkeypatch, MultiConnector, "sub_connectors")
    with pytest.raises(SetupError, match="MultiConnector has no sub_connectors"):
        multi(children("ours-first", model_id="harness"))


def test_a_second_hand_off_connector_is_refused(multi):
    ours, _ = children("ours-first")["connectors"]
    with pytest.raises(SetupError, match="second prefill/decode connector"):
        multi({"connectors": [ours, {"kv_connector": "NixlConnector", "kv_role": "kv_both"}]})


def test_prefixes_are_shared_beside_another_connector(multi, order):
    a = multi(children(order, model_id="harness", **SHARING))
    b = multi(children(order, model_id="harness", prefix_peers=[a.options.port], **SHARING))
    ours = [next(filter(is_ours, connectors_in(one.connector))).scheduler.control_thread for one in (a, b)]
    finish(a.add(PROMPT), a)
    run_until(
        lambda: (
            len(ours[0].controller.index) == 6 and ours[1].controller.as_target.prefix_peers.count_ready()
        ),
        a,
        b,
    )
    assert outcome(finish(b.add(PROMPT), b)) == ("length", 96)
