"""The unsafe combinations, on vLLM's own configurations."""

import copy

import pytest

from nixl_connector.errors import SetupError
from nixl_connector.testing.harness.options import Model
from tests.with_vllm.events.conftest import publishing, start  # noqa: F401
from tests.with_vllm.harnesses import hand_off, harness, outcome

pytestmark = pytest.mark.slow

BOTH_WAYS = {"bidirectional_kv_xfer": True}


@pytest.fixture
def configs(start):  # noqa: F811
    engine = start("kv_both", extra=BOTH_WAYS)
    return copy.deepcopy(engine.config), copy.deepcopy(engine.scheduler.kv_cache_config)


def read_setup(configs):
    from nixl_connector.engine.setup import read_setup

    return read_setup(*configs)


def test_prefill_context_parallelism_is_refused(configs):
    assert read_setup(configs).keeps_conversations
    configs[0].parallel_config.prefill_context_parallel_size = 2
    with pytest.raises(SetupError, match="--prefill-context-parallel-size"):
        read_setup(configs)


def test_a_host_pool_is_refused(configs):
    configs[1].kv_cache_groups[0].host_resident = True
    with pytest.raises(SetupError, match="hisparse_config from --attention-config"):
        read_setup(configs)


def test_caching_every_recurrent_state_is_refused(configs):
    configs[0].cache_config.mamba_cache_mode = "all"
    with pytest.raises(SetupError, match="--mamba-cache-mode all"):
        read_setup(configs)


def test_a_replayed_window_is_refused_where_vllm_cannot_be_told_that_it_is_loaded(monkeypatch):
    hooks = "vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1"
    monkeypatch.delattr(f"{hooks}.get_loaded_kv_cache_group_ids", raising=False)  # As in 0.31.
    with pytest.raises(SetupError, match="--no-swa-bounded-replay"):
        harness("kv_both", model=Model(mla=True, sliding_window=128, window_is_replayed=True))


def test_the_offloading_flag_is_refused_as_it_would_replace_us(configs):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    configs[0].cache_config.kv_offloading_size = 1
    configs[0]._post_init_kv_transfer_config()
    with pytest.raises(SetupError, match=r"--kv-offloading-size .* MultiConnector"):
        KVConnectorFactory.get_connector_class(configs[0].kv_transfer_config)


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("speculates", [False, True])
def test_speculation_over_a_recurrent_state_switches_off_only_the_keeping_of_conversations(
    start,  # noqa: F811
    publishing,  # noqa: F811
    monkeypatch,
    caplog_vllm,
    is_recurrent,
    speculates,
):
    from vllm.config import SpeculativeConfig

    build_config = publishing.build_config

    def with_speculation(*arguments):
        config = build_config(*arguments)
        config.speculative_config = SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=1,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
        return config

    options = {"unit": 4, "max_batched_tokens": 32, "max_seqs": 4} if is_recurrent else {}
    p = start("kv_producer", **options)
    if speculates:
        monkeypatch.setattr(publishing, "build_config", with_speculation)
    d = start("kv_consumer", extra=BOTH_WAYS | {"decoder_kv_blocks_ttl": 1}, **options)
    job = hand_off(p, d, range(100, 175))
    is_unsafe = is_recurrent and speculates
    assert outcome(job) == ("length", 74)
    assert (job.ticket is None, "keeps no conversations" in caplog_vllm.text) == (is_unsafe, is_unsafe)
