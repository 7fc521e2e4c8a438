"""The checks that write over real NIXL, to model-less engines in another process."""

import json
import os
import socket

import pytest
from msgspec.structs import replace

from nixl_connector.cli import main
from nixl_connector.handoff import wire
from nixl_connector.metrics import Metric
from nixl_connector.testing.shapes import Attention, Deployment
from nixl_connector.tools.doctor import peers
from nixl_connector.tools.doctor.links import Links
from nixl_connector.tools.host import free_port
from tests.with_nixl.processes import OVER_TCP, SECRET, Process, spec, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with Process(tmp_path_factory.mktemp("engines") / "log") as process:
        yield {
            "p": process.start(spec(receives=False, deployment=Deployment(tp=2))),
            "d": process.start(spec(receives=True)),
            "fp8": process.start(spec(receives=True, layers=(Attention(format="fp8"),) * 2)),
            "tuned": process.start(replace(spec(receives=True), fingerprint={"checkpoint": "tuned"})),
        }


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run(*words):
        status = main(["doctor", "--json", *map(str, words)])
        printed = capsys.readouterr().out
        report = json.loads(printed)
        assert (report["format_version"], report["healthy"]) == (1, status == 0) and SECRET not in printed
        return status, {finding["check"]: finding for finding in report["findings"]}

    for name, value in OVER_TCP.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return run


@pytest.fixture
def peer_doctor(doctor, monkeypatch):
    monkeypatch.setattr(Links, "check_this_host", lambda _: ())
    return doctor


@pytest.fixture
def card_doctor(peer_doctor, monkeypatch):
    monkeypatch.setattr(Links, "check_peer", lambda *_: ())
    return peer_doctor


def at(engine):
    return "--peer", f"localhost:{engine.state().port}"


def test_the_transports_are_observed(doctor, engines):
    del os.environ["UCX_TLS"]
    status, found = doctor(*at(engines["p"]))
    assert status == 0
    assert found["same-host"]["data"] == {"transports": "cma/memory", "protocol": "zero-copy"}
    assert found["network"]["data"]["transports"] == "tcp/lo"
    # This host allows cma, but the peer does not.
    assert (found["transport"]["status"], found["transport"]["data"]["transports"]) == ("warn", "tcp/lo")
    assert found["bandwidth"]["data"]["gbps"] > 0 and "slowest worker" in found["bandwidth"]["message"]
    wait_for(lambda: not engines["p"].state().metric(Metric.PEERS).get("target"), timeout_s=10)
    assert engines["p"].state(audit=True).stray_bytes == 0


def test_a_link_below_the_floor_fails(peer_doctor, engines):
    config = {"kv_role": "kv_consumer", "kv_connector_extra_config": {"min_bandwidth_gbps": "90000"}}
    status, found = peer_doctor(*at(engines["d"]), "--config", json.dumps(config))
    assert status == 1 and "below min_bandwidth_gbps 90000" in found["bandwidth"]["remedy"]


def test_a_backend_that_nixl_lacks(doctor):
    status, found = doctor("--config", '{"backends": "carrier-pigeon"}')
    assert status == 1 and "has only" in found["backend"]["message"] and "UCX" in found["backend"]["message"]


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        ("p", "d", None),
        ("d", "p", None),
        ("p", "fp8", {"field": "format of 'layers.0.kv'", "sender": "bfloat16", "receiver": "fp8"}),
        ("tuned", "p", {"field": "checkpoint", "sender": "None", "receiver": "tuned"}),
        ("p", "p", {}),
    ],
)
def test_two_peers_are_compared(card_doctor, engines, first, second, difference):
    status, found = card_doctor(*at(engines[first]), *at(engines[second]))
    assert (status, found["compatible"]["data"]) == (int(difference is not None), difference or {})


@pytest.mark.parametrize("secret", ["", "the secret of another fleet"])
def test_another_secret(card_doctor, engines, secret):
    os.environ["NIXL_CONNECTOR_SECRET"] = secret
    status, found = card_doctor(*at(engines["p"]))
    assert (status, found["secret"]["status"]) == (1, "fail") and "old,new" in found["secret"]["remedy"]


def test_the_whole_list_reaches_an_engine_while_its_secret_is_changed(card_doctor, engines):
    os.environ["NIXL_CONNECTOR_SECRET"] = f"the secret that is coming in,{SECRET}"
    status, found = card_doctor(*at(engines["p"]))
    assert (status, found["secret"]["status"]) == (0, "ok")


def test_another_wire_version(card_doctor, engines, monkeypatch):
    monkeypatch.setattr(wire, "VERSIONS", (7,))
    status, found = card_doctor(*at(engines["p"]))
    assert status == 1 and "(1, 2), and this release (7,)" in found["wire"]["message"]


def test_a_closed_port_and_a_silent_one(card_doctor, monkeypatch):
    status, found = card_doctor("--peer", free_port())
    assert status == 1 and "nothing accepts connections" in found["reach"]["message"]
    monkeypatch.setattr(peers, "ANSWER_S", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        status, found = card_doctor("--peer", silent.getsockname()[1])
    assert status == 1 and "did not answer" in found["reach"]["message"]


def test_a_bad_setting_is_a_finding_in_plain_text_too(capsys):
    assert main(["doctor", "--config", '{"verify": "perhaps"}']) == 1
    assert "-> It must be true or false." in capsys.readouterr().out
