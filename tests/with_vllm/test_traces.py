"""Spans, from vLLM's real scheduler through its real exporter to a collector. tests/e2e has the whole way."""

import os
from functools import partial
from unittest import mock

import pytest
from opentelemetry import trace

from nixl_connector.testing.harness.options import CONNECTORS
from nixl_connector.tools.host import free_port
from tests.support.collector import PROMPT_EXPORT, Trace, collecting
from tests.support.multi import children
from tests.support.sharing import SHARING
from tests.with_vllm.harnesses import (
    assert_clean,
    early_ticket,
    finish,
    hand_off,
    harness,
    harness_class,
    held_writes,
    outcome,
    prefill,
    run_until,
)
from tests.with_vllm.test_prefixes import compute
from tests.with_vllm.test_turns import BOTH_WAYS, turn
from tests.with_vllm.trainer import allow_sleep, reset

pytestmark = pytest.mark.slow

PROMPT = list(range(1000, 1200))


@pytest.fixture
def collector(monkeypatch):
    """Harnesses get --otlp-traces-endpoint. As under several API servers, they have no provider."""
    harness_class()
    from nixl_connector.testing.harness import config

    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", trace.Once())
    with collecting() as collector, mock.patch.dict(os.environ, PROMPT_EXPORT):
        arguments = partial(config.EngineArgs, otlp_traces_endpoint=collector.endpoint)
        monkeypatch.setattr(config, "EngineArgs", arguments)
        yield collector
        trace.get_tracer_provider().shutdown()


@pytest.fixture
def pair(collector, start):
    return start("kv_producer"), start("kv_consumer", load_failure_policy="recompute")


def traced_hand_off(p, d, headers, prompt=PROMPT):
    ticket = prefill(p, prompt, trace_headers=headers)
    job = finish(d.add(prompt, ticket, trace_headers=headers), p, d)
    assert_clean(p, d)
    return job


def ending(collector, name, client):
    (span,) = collector.wait_for(name, trace=client.id)
    return span.attributes["nixl.result"], span.attributes.get("nixl.reason"), span.error is not None


def peer_of(engine):
    return f"127.0.0.1:{engine.options.port}"


def counted(engine, series):
    found = [stats[series] for stats in engine.connector_stats if series in stats]
    return [(label, count) for by_label in found for label, (count,) in by_label.items()]


def test_a_hand_off_is_a_load_with_its_phases_and_a_hold(collector, pair):
    (p, d), client = pair, Trace()
    job = traced_hand_off(p, d, client.headers)
    (load,) = collector.wait_for("nixl.load", trace=client.id, parent=client.parent, error=None)
    seconds = {phase: load.attributes.pop(f"nixl.{phase}_seconds") for phase in ("queue", "wire", "exposed")}
    ((path, nbytes),) = counted(d, "RECEIVED")
    assert load.attributes == {
        "nixl.kind": "prefill",
        "nixl.request_id": job.request.request_id,
        "nixl.result": "loaded",
        "nixl.attempts": 1,
        "nixl.peer": peer_of(p),
        "nixl.tokens": len(PROMPT) - 1,
        "nixl.bytes": nbytes,
        "nixl.path": path,
    }
    assert sum(seconds.values()) == pytest.approx(d.metrics()["vllm:nixl_phase_seconds_sum"])
    for phase, expected_s in seconds.items():
        (child,) = collector.wait_for(f"nixl.{phase}", trace=client.id, parent=load.id)
        assert load.start_ns <= child.start_ns <= child.end_ns <= load.end_ns
        assert (child.end_ns - child.start_ns) / 1e9 == pytest.approx(expected_s, abs=1e-6)
    (hold,) = collector.wait_for("nixl.hold", trace=client.id, parent=client.parent, error=None)
    assert (hold.attributes["nixl.result"], hold.attributes["nixl.blocks"]) == ("loaded", 13)

    again = Trace()
    traced_hand_off(p, d, again.headers, PROMPT[:193])  # All that it could load is in its prefix cache.
    for name in ("nixl.load", "nixl.hold"):
        assert ending(collector, name, again) == ("unneeded", None, False)


def test_a_peer_that_has_died_is_named_in_the_span_the_log_and_the_metric(
    collector, start, policy, caplog_vllm
):
    d, client = start("kv_consumer", load_failure_policy=policy), Trace()
    with harness("kv_producer") as p:
        hand_off(p, d, range(100))
        ticket = prefill(p, PROMPT)
    run_until(lambda: not len(d.connector.scheduler.control_thread.controller.as_target.sources), d)
    finish(d.add(PROMPT, ticket, trace_headers=client.headers), d)
    result = {"fail": "failed", "recompute": "recomputed"}[policy]
    assert ending(collector, "nixl.load", client) == (result, "unreachable", True)
    assert collector.find("nixl.load", trace=client.id)[0].attributes["nixl.peer"] == peer_of(p)
    assert f"got no KV from {peer_of(p)} " in caplog_vllm.text

    finish(d.add(range(300, 400), ticket | {"remote_port": free_port()}), d)
    assert counted(d, "PEER_FAILED") == [(peer_of(p), 1), ("other", 1)]


def test_a_ticket_that_is_never_followed_is_an_error_too(collector, pair, caplog_vllm):
    p, d = pair
    for engine, ticket, reason in [
        (d, {"do_remote_prefill": True, "remote_host": "a b"}, "bad_ticket"),
        (p, early_ticket(d), "wrong_role"),
    ]:
        client = Trace()
        finish(engine.add(PROMPT, ticket, trace_headers=client.headers), engine)
        assert ending(collector, "nixl.load", client)[1:] == (reason, True)
        assert counted(engine, "PEER_FAILED") == []
    assert f"got no KV from {peer_of(d)} and fails (wrong_role)" in caplog_vllm.text


def test_an_abort_ends_the_span_whether_or_not_it_has_blocks(collector, pair):
    (p, d), waiting, loading = pair, Trace(), Trace()
    d.abort(d.add(PROMPT, early_ticket(p), trace_headers=waiting.headers))
    assert ending(collector, "nixl.load", waiting) == ("aborted", None, False)

    with held_writes(p) as claims:
        job = d.add(range(100), prefill(p, range(100)), trace_headers=loading.headers)
        run_until(claims, d)
        d.abort(job)
    assert_clean(p, d)
    assert ending(collector, "nixl.load", loading) == ("aborted", None, False)
    collector.wait_for("nixl.wire", trace=loading.id)
    assert collector.find("nixl.exposed") == []


def test_a_hold_that_nobody_claims_is_an_error(collector, start):
    p, client = start("kv_producer", {"kv_lease_duration": 1}), Trace()
    prefill(p, PROMPT, trace_headers=client.headers)
    assert_clean(p)
    assert ending(collector, "nixl.hold", client) == ("lost", "expired", True)


def test_a_sleep_ends_the_span_of_a_hold(collector, start):
    p, client = start("kv_producer"), Trace()
    prefill(p, PROMPT, trace_headers=client.headers)
    allow_sleep(p)
    p.core.sleep(1)
    p.core.wake_up()
    assert_clean(p)
    assert ending(collector, "nixl.hold", client) == ("lost", "reset", True)


def test_a_conversations_turn_may_be_gone_without_an_error(collector, start):
    p, d = (start(role, BOTH_WAYS | {"decoder_kv_blocks_ttl": 1}) for role in ("kv_producer", "kv_consumer"))
    first, second = Trace(), Trace()
    _, job = turn(p, d, PROMPT, trace_headers=first.headers)
    assert_clean(p, d)
    prompt = [*PROMPT, *job.tokens, 7]
    leg = finish(p.add(prompt, job.ticket | {"do_remote_decode": True}, trace_headers=second.headers), p, d)
    holds = collector.wait_for("nixl.hold", 2, trace=first.id, error=None)
    assert [(hold.attributes["nixl.kind"], hold.attributes.get("nixl.reason")) for hold in holds] == [
        ("prefill", None),
        ("turn", "expired"),
    ]
    assert ending(collector, "nixl.load", second) == ("recomputed", "expired", False)
    assert collector.find("nixl.load", trace=second.id)[0].attributes["nixl.kind"] == "turn"
    assert leg.external_tokens == 0 and counted(p, "PEER_FAILED") == []
    reset(p)


def test_a_shared_prefix_is_a_load(collector, start):
    a, b = (start("kv_both", SHARING | {"allowed_peers": ["127.0.0.1"]}) for _ in range(2))
    compute(a, PROMPT)
    hint, client = {"remote_kv_source": {"remote_host": "127.0.0.1", "remote_port": a.options.port}}, Trace()
    assert outcome(finish(b.add(PROMPT, hint, trace_headers=client.headers), b)) == ("length", 192)
    (load,) = collector.wait_for("nixl.load", trace=client.id, parent=client.parent, error=None)
    assert [load.attributes[f"nixl.{key}"] for key in ("kind", "tokens", "peer")] == [
        "prefix",
        192,
        peer_of(a),
    ]


def test_inside_a_multi_connector(collector, start, monkeypatch):
    monkeypatch.setitem(CONNECTORS, "multi", {"kv_connector": "MultiConnector"})
    p, client = start("kv_producer"), Trace()
    with harness("kv_both", children("offload-first", model_id="harness"), connector="multi") as d:
        finish(d.add(PROMPT, prefill(p, PROMPT), trace_headers=client.headers), p, d)
        (load,) = collector.wait_for("nixl.load", trace=client.id, parent=client.parent, error=None)
        assert load.attributes["nixl.bytes"] == d.metrics()["vllm:nixl_peer_received_bytes_total"] > 0


def test_the_parent_decides_on_sampling_and_a_malformed_one_is_as_none(collector, pair):
    unsampled = Trace(flags="00").headers
    malformed = [
        {"traceparent": "00-zz-\n"},
        {"traceparent": f"00-{'0' * 32}-{'0' * 16}-01", "tracestate": "="},
    ]
    for start, headers in enumerate([unsampled, *malformed, None]):
        assert outcome(traced_hand_off(*pair, headers, range(start, 100))) == ("length", 99 - start)
    trace.get_tracer_provider().force_flush()
    for name in ("nixl.load", "nixl.hold"):
        assert [span.parent for span in collector.find(name)] == ["", "", ""]


def test_neither_a_stuck_collector_nor_a_broken_sampler_touches_a_request(collector, pair, caplog_vllm):
    with collector.stuck() as is_waiting:
        traced_hand_off(*pair, Trace().headers)
        run_until(is_waiting)
        assert outcome(traced_hand_off(*pair, Trace().headers, range(100))) == ("length", 99)
    with mock.patch.object(trace.get_tracer_provider().sampler, "should_sample", side_effect=ValueError):
        for prompt in (range(300, 400), range(400, 500)):
            assert outcome(traced_hand_off(*pair, Trace().headers, prompt)) == ("length", 99)
    logged = {record for record in caplog_vllm.records if "span was lost" in record.message}
    assert len(logged) == 2  # Once on each engine.


def test_without_the_flag_nothing_is_traced(start):
    p, d = start("kv_producer"), start("kv_consumer")
    with mock.patch.object(trace, "get_tracer") as get_tracer:
        assert outcome(traced_hand_off(p, d, Trace().headers)) == ("length", len(PROMPT) - 1)
    assert d.connector.scheduler._traces is None and not get_tracer.called
