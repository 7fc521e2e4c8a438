"""The table of unsafe combinations, on vLLM's own configurations."""

import copy

import pytest

from nixl_connector.errors import SetupError
from tests.with_vllm.harnesses import finish, prefill

pytestmark = pytest.mark.slow

BOTH_WAYS = {"bidirectional_kv_xfer": True}


@pytest.fixture
def configs(start):
    engine = start("kv_both", BOTH_WAYS)
    return copy.deepcopy(engine.config), copy.deepcopy(engine.scheduler.kv_cache_config)


def read_setup(configs):
    from nixl_connector.engine.setup import read_setup

    return read_setup(*configs)


def test_prefill_context_parallelism_is_refused(configs):
    assert not read_setup(configs).switched_off
    configs[0].parallel_config.prefill_context_parallel_size = 2
    with pytest.raises(SetupError, match="--prefill-context-parallel-size"):
        read_setup(configs)


def test_a_host_pool_is_refused(configs):
    configs[1].kv_cache_groups[0].host_resident = True
    with pytest.raises(SetupError, match="hisparse_config from --attention-config"):
        read_setup(configs)


def test_the_offloading_flag_is_refused_as_it_would_replace_us(configs):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    configs[0].cache_config.kv_offloading_size = 1
    configs[0]._post_init_kv_transfer_config()
    with pytest.raises(SetupError, match=r"--kv-offloading-size .* MultiConnector"):
        KVConnectorFactory.get_connector_class(configs[0].kv_transfer_config)


def test_speculation_over_a_recurrent_state_switches_off_only_the_keeping_of_conversations(
    configs, start, monkeypatch, caplog_vllm
):
    from nixl_connector.engine import setup, unsafe

    configs[0].speculative_config = object()
    assert not read_setup(configs).switched_off
    monkeypatch.setattr(unsafe.Configuration, "has_state", True)
    switched_off = read_setup(configs).switched_off
    monkeypatch.setattr(setup.unsafe, "check", lambda _: switched_off)
    p, d = start("kv_producer"), start("kv_consumer", BOTH_WAYS)
    job = finish(d.add(range(100), prefill(p, range(100))), p, d)
    assert (job.external_tokens, job.ticket) == (99, None)
    assert "keeps no conversations" in caplog_vllm.text
