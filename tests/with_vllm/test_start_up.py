"""What cannot work stops start-up, with a message that says what to change."""

import socket
import subprocess
import sys

import pytest

from nixl_connector.errors import SetupError
from nixl_connector.testing.harness.options import CONNECTORS, HarnessOptions
from tests.with_vllm.harnesses import hand_off, harness, outcome

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"extra_config": {"transfer_path": "fast"}},
            "transfer_path .* 'fast'. It must be one of auto, direct",
        ),
        ({"extra_config": {"kv_load_timeout": "soon"}}, "kv_load_timeout .* It must be seconds from 0.5"),
        ({"extra_config": {"side_channel_bind": "0.0.0.0"}}, "NIXL_CONNECTOR_SECRET is not set"),
        ({"buffer_device": "xpu"}, "kv_buffer_device is 'xpu', but the KV cache is on 'cpu'"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_weights_load(options, message, tmp_path):
    assert_refused_by_config(HarnessOptions("kv_producer", **options), message, tmp_path)


def test_a_missing_nixl_is_noticed_before_any_weights_load(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    assert_refused_by_config(
        HarnessOptions("kv_consumer"), "NIXL is not installed. .* `pip install", tmp_path
    )


def assert_refused_by_config(options, message, folder):
    from nixl_connector.testing.harness.config import build_config
    from nixl_connector.testing.harness.executor import HarnessExecutor

    with pytest.raises(SetupError, match=message):
        build_config(options, HarnessExecutor, folder)


def test_an_unknown_backend_is_refused():
    with pytest.raises(SetupError, match=r"backends names 'UXC', but this NIXL has only .*UCX"):
        harness("kv_producer", {"backends": "uxc"})


@pytest.mark.parametrize("absent", ["GDS", "NO_SUCH_PLUGIN"])
def test_an_absent_backend_beside_a_working_one_is_named_and_left_out(start, caplog_vllm, absent):
    p, d = (start(role, {"backends": ["UCX", absent]}) for role in ("kv_producer", "kv_consumer"))
    assert outcome(hand_off(p, d, range(100))) == ("length", 99)
    assert absent in caplog_vllm.text and "UCX_TLS" not in caplog_vllm.text


@pytest.mark.parametrize("name", ["NixlPullConnector", "NixlPushConnector"])
def test_the_built_in_connectors_other_names_load_this_one(start, monkeypatch, name):
    monkeypatch.setitem(CONNECTORS, name, CONNECTORS["ours"] | {"kv_connector": name})
    assert outcome(
        hand_off(
            start("kv_producer", {"model_id": "harness"}, connector=name), start("kv_consumer"), range(100)
        )
    ) == (
        "length",
        99,
    )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "::1", "LOCALHOST"])
def test_engines_of_one_host_need_no_secret_however_they_name_it(start, host):
    p, d = start("kv_producer", host=host), start("kv_consumer", host=host)
    assert outcome(hand_off(p, d, range(100))) == ("length", 99)


def test_an_impossible_ucx_setting_is_named(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "rc_mlx5")
    script = "import nixl_connector.transport.worker.nixl_agent as m; m.NixlAgent(m.Settings())"
    last_line = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stderr.splitlines()[-1]
    assert "SetupError: No NIXL backend can be started: NIXL cannot start its UCX backend" in last_line
    assert "UCX_TLS=rc_mlx5" in last_line


def test_a_port_that_was_asked_for_and_is_taken_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SetupError, match="its own VLLM_NIXL_SIDE"),
    ):
        harness("kv_producer", port=taken.getsockname()[1])


def test_the_built_in_connectors_configuration_works_as_it_is(start, caplog_vllm):
    extra = {"backends": ["UCX"], "num_threads": 2, "kv_lease_duration": "30", "engine_ttl": 3600.0}
    extra |= {
        "transfer_mode": "pull",
        "ucx_backend_params": {"ucx_error_handling_mode": "peer"},
        "verfy": True,
    }
    p, d = start("kv_both", extra, buffer_device="cpu"), start("kv_both", extra)
    assert outcome(hand_off(p, d, range(100))) == ("length", 99)
    assert "transfer_mode no longer applies" in caplog_vllm.text
    assert "Ignoring the unknown key 'verfy'. Did you mean 'verify'?" in caplog_vllm.text
