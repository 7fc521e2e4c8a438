"""Flags of GPU deployments that change how an engine starts: Ray, several nodes, sleep and the front end."""

import copy
import os
from contextlib import contextmanager

import pytest

from nixl_connector.config import HOST_VARIABLE, SECRET_VARIABLE
from nixl_connector.errors import SetupError
from nixl_connector.testing.harness.options import HarnessOptions
from tests.with_vllm.harnesses import hand_off, outcome

pytestmark = pytest.mark.slow

COPIES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
NODE = "192.0.2.1"  # Only ever parsed.


@pytest.fixture
def config(tmp_path, monkeypatch):
    from nixl_connector.testing.harness.config import build_config
    from nixl_connector.testing.harness.executor import HarnessExecutor

    for variable in (SECRET_VARIABLE, "UCX_TLS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv(COPIES, "THEIRS")
    return build_config(HarnessOptions("kv_consumer"), HarnessExecutor, tmp_path)


def configure(self):
    """Looks the class up, as `VllmConfig` does when it is built. The connector finds it as `self`."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.supports_hma_config(self.kv_transfer_config)


@pytest.mark.parametrize("inside_multi", [False, True])
def test_ray_data_parallel_gives_its_engines_the_secret(config, monkeypatch, inside_multi):
    from vllm.config import KVTransferConfig
    from vllm.ray.ray_env import get_env_vars_to_copy

    monkeypatch.setenv(SECRET_VARIABLE, "s" * 32)
    if inside_multi:
        ours = {"kv_connector": "NixlConnector", "kv_connector_module_path": "nixl_connector"}
        children = {"connectors": [ours | {"kv_role": "kv_both"}]}
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=children
        )
    configure(config)
    assert SECRET_VARIABLE not in get_env_vars_to_copy()
    config.parallel_config.data_parallel_backend = "ray"
    configure(config)
    configure(config)
    assert SECRET_VARIABLE in get_env_vars_to_copy()
    assert os.environ[COPIES] == f"THEIRS,{SECRET_VARIABLE}"


def test_ray_data_parallel_without_a_secret_warns_before_the_weights_load(config, caplog_vllm):
    config.parallel_config.data_parallel_backend = "ray"
    configure(config)
    configure(config)
    assert len({record for record in caplog_vllm.records if SECRET_VARIABLE in record.message}) == 1


def test_a_worker_needs_no_secret(start, monkeypatch):
    from nixl_connector.testing.harness.worker import Worker

    as_current = Worker.as_current

    @contextmanager
    def on_another_node(worker):
        with as_current(worker), monkeypatch.context() as node:
            node.delenv(SECRET_VARIABLE)
            node.setenv(HOST_VARIABLE, NODE)
            configure(worker._config)  # As when it derives a drafter's configuration.
            yield

    monkeypatch.setenv(SECRET_VARIABLE, "s" * 32)
    monkeypatch.setattr(Worker, "as_current", on_another_node)
    p, d = start("kv_producer", tp=2), start("kv_consumer", tp=2)
    assert outcome(hand_off(p, d, range(100))) == ("length", 99)


def test_only_the_node_with_the_scheduler_needs_the_secret(config, monkeypatch):
    monkeypatch.setenv(HOST_VARIABLE, NODE)
    config.parallel_config.nnodes, config.parallel_config.node_rank = 2, 1
    configure(config)
    config.parallel_config.node_rank = 0
    with pytest.raises(SetupError, match=f"{SECRET_VARIABLE} is not set"):
        configure(config)
    config.parallel_config.data_parallel_size_local = 0  # A head that only serves the API.
    configure(config)


def on_a_gpu(config, *, sleeps, extra=(), buffer_device="cuda"):
    config = copy.deepcopy(config)
    config.device_config.device_type, config.model_config.enable_sleep_mode = "cuda", sleeps
    config.kv_transfer_config.kv_buffer_device = buffer_device
    config.kv_transfer_config.kv_connector_extra_config |= dict(extra)
    return config


def test_sleep_mode_keeps_ucx_from_holding_on_to_gpu_memory(config):
    from nixl_connector.engine.setup import read_setup

    def params(**options):
        return read_setup(on_a_gpu(config, **options)).settings.ucx_backend_params

    assert params(sleeps=True) == {"engine_config": "RCACHE_ENABLE=n,TLS=^cuda_ipc"}
    theirs = {"engine_config": "TLS=rc,MAX_RMA_RAILS=4", "num_workers": "2"}
    assert params(sleeps=True, extra={"ucx_backend_params": theirs}) == theirs | {
        "engine_config": "TLS=rc,MAX_RMA_RAILS=4,RCACHE_ENABLE=n"
    }
    assert params(sleeps=False) == params(sleeps=True, buffer_device="cpu") == {}
    assert params(sleeps=True, extra={"transfer_path": "host"}) == {}


@pytest.mark.parametrize(
    ("transports", "warns"),
    [("all", True), ("rc,cuda", True), ("^tcp", True), ("rc,cuda_copy", False), ("^tcp,cuda_ipc", False)],
)
def test_transports_that_defeat_a_sleep_are_named(config, monkeypatch, caplog_vllm, transports, warns):
    monkeypatch.setenv("UCX_TLS", transports)
    configure(on_a_gpu(config, sleeps=False))
    assert "UCX_TLS" not in caplog_vllm.text
    configure(on_a_gpu(config, sleeps=True))
    assert (f"UCX_TLS={transports} allows cuda_ipc" in caplog_vllm.text) == warns


def test_the_rust_front_end_is_said_to_lack_our_metrics(start, monkeypatch, caplog_vllm):
    start("kv_producer")
    assert "Rust front end" not in caplog_vllm.text
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    start("kv_consumer")
    assert "Unset VLLM_USE_RUST_FRONTEND" in caplog_vllm.text


@pytest.mark.usefixtures("from_0_32")
def test_loaded_tokens_are_labelled_as_from_a_peer(start):
    p, d = start("kv_producer"), start("kv_consumer")
    job = hand_off(p, d, range(100))
    assert d.connector.get_external_cache_hit_sources(job.request, job.external_tokens) == {"p2p": 99}
