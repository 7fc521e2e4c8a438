"""Building a model rewrites its worker's configuration, which a scheduler in another process cannot see."""

from unittest import mock

import pytest

from nixl_connector.handoff import wire
from tests.with_vllm.harnesses import fallbacks, hand_off, outcome

pytestmark = pytest.mark.slow

LOADED = ("length", 99)


@pytest.fixture
def built(start):
    """Starts an engine whose model, on these stages, resolves the cache's dtype as DeepSeek's does."""
    from nixl_connector.testing.harness.worker import Worker

    def built(role, cache_dtype="fp8_ds_mla", stages=(0,), **options):
        initialize = Worker.initialize_from_config

        def build_and_initialize(worker, configs):
            if worker.pp_rank in stages:
                worker._config.cache_config.cache_dtype = cache_dtype
                worker._config.model_config.hf_config.attn_temperature_tuning = True  # As Llama 4 does.
            initialize(worker, configs)

        with mock.patch.object(Worker, "initialize_from_config", build_and_initialize):
            return start(role, load_failure_policy="recompute", **options)

    return built


@pytest.mark.parametrize(
    "options", [{"tp": 2}, {"pp": 2, "stages": (0,)}, {"pp": 2, "stages": (1,)}], ids=["tp", "first", "last"]
)
def test_the_executor_does_not_matter(built, options):
    several, single = built("kv_both", **options), built("kv_both")
    assert outcome(hand_off(several, single, range(100))) == LOADED
    assert outcome(hand_off(single, several, range(200, 300))) == LOADED


def test_workers_that_resolved_the_same_flag_differently_are_refused(built, caplog_vllm):
    p, d = built("kv_producer", tp=2), built("kv_consumer", "nvfp4_ds_mla", tp=2)
    assert outcome(hand_off(p, d, range(100))) == ("length", 0)
    assert fallbacks(d) == {"incompatible": 1}
    assert "kv_cache_dtype is 'fp8_ds_mla' on the sender but 'nvfp4_ds_mla'" in caplog_vllm.text


@pytest.mark.parametrize(("tp", "said"), [(1, "fp8_ds_mla"), (2, "bfloat16")])
def test_an_engine_of_the_release_before_still_pairs(built, tp, said):
    """It sends no resolved fingerprint, and compares the other with what its own scheduler saw."""
    info = wire.EngineInfo
    with mock.patch.object(wire, "EngineInfo", lambda *fields: info(*fields[:4])):
        earlier = built("kv_both", tp=tp)
    upgraded = built("kv_both", tp=tp)
    assert earlier.connector.scheduler.control_thread.info.resolved_fingerprint is None
    assert upgraded.connector.scheduler.control_thread.info.fingerprint["kv_cache_dtype"] == said
    assert outcome(hand_off(earlier, upgraded, range(100))) == LOADED
    assert outcome(hand_off(upgraded, earlier, range(200, 300))) == LOADED
