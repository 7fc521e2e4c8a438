"""Whether a load waits for the decode step in flight, which a stand-in for events makes endless."""

from contextlib import contextmanager
from unittest import mock

import pytest

from nixl_connector.testing.harness.options import CONNECTORS, Model
from tests.support.multi import children
from tests.with_vllm.harnesses import finish, hand_off, harness, held_writes, outcome, prefill, run_until

pytestmark = pytest.mark.slow

PROMPT, LOADED = range(100), ("length", 99)
DIRECT = {"transfer_path": "direct"}  # So that the target records no event for a scatter.


@contextmanager
def long_step(engine):
    """No event that the engine records passes before the block ends. Yields the query for them."""
    (worker,) = engine.workers
    query = mock.Mock(return_value=False)
    with mock.patch.object(worker.connector.worker._agent._staging.device, "fence", lambda: query):
        try:
            yield query
        finally:
            query.return_value = True


def assert_waits(p, d):
    hand_off(p, d, range(1000, 1005))
    with held_writes(p) as claims, long_step(d) as query:
        job = d.add(PROMPT, prefill(p, PROMPT))
        run_until(lambda: query.call_count > 20, d)
        assert not claims()
    assert outcome(finish(job, p, d)) == LOADED


@pytest.mark.parametrize("model", [Model(), Model(sliding_window=32)], ids=["full", "window"])
def test_it_does_not_where_that_step_cannot_touch_its_blocks(start, executor, model):
    p, d = (start(role, DIRECT, model=model, **executor) for role in ("kv_producer", "kv_consumer"))
    with long_step(d):
        assert outcome(hand_off(p, d, PROMPT)) == LOADED


def test_it_gets_no_block_of_a_request_that_was_aborted_in_that_step(start):
    p, d = start("kv_producer"), start("kv_consumer", async_scheduling=True, num_blocks=10)
    hand_off(p, d, range(1000, 1005))
    ticket, other = prefill(p, PROMPT), d.add(range(200, 300), max_tokens=20)
    run_until(lambda: other.tokens, d)
    assert d.core.batch_queue
    d.abort(other)
    assert d.used_blocks == 7  # Too many for the load to fit.
    assert outcome(finish(d.add(PROMPT, ticket), p, d)) == LOADED


@pytest.mark.parametrize("cause", ["a drafter", "zeroing", "partial hits", "frees that are not deferred"])
def test_it_does_where_queued_work_may(start, monkeypatch, cause):
    p, d = start("kv_producer", DIRECT), start("kv_consumer", DIRECT, async_scheduling=True)
    side = d.connector.scheduler
    change = {
        "a drafter": (side, "_has_drafter", True),
        "zeroing": (type(side._kv_cache_config), "needs_kv_cache_zeroing", property(lambda _: True)),
        "partial hits": (d.scheduler.kv_cache_manager.coordinator, "enable_partial_hash_hits", True),
        "frees that are not deferred": (d.scheduler, "defer_block_free", False),
    }
    monkeypatch.setattr(*change[cause], raising=False)
    assert_waits(p, d)


def test_it_does_on_a_producer_that_takes_conversations_back(start):
    both_ways = DIRECT | {"bidirectional_kv_xfer": True, "decoder_kv_blocks_ttl": 0.5}
    assert_waits(start("kv_producer", DIRECT), start("kv_producer", both_ways, async_scheduling=True))


def test_it_does_on_an_untested_vllm(start, monkeypatch):
    import vllm

    monkeypatch.setattr(vllm, "__version__", vllm.__version__.partition("+")[0] + "rc1")
    assert_waits(start("kv_producer", DIRECT), start("kv_consumer", DIRECT))


def test_it_does_beside_another_connector(monkeypatch):
    monkeypatch.setitem(CONNECTORS, "multi", {"kv_connector": "MultiConnector"})
    with harness("kv_both", children("ours-first", model_id="harness"), connector="multi") as d:
        assert not d.connector.sub_connectors[0].scheduler._gets_idle_blocks()
