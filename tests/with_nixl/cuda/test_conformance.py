"""`conformance --device cuda` on the stand-in driver, which is no GPU."""

import json
import os
import subprocess
import sys
import threading

import pytest

from nixl_connector.cli import main
from nixl_connector.handoff import orders
from nixl_connector.testing.model_less.engine import ModelLessEngine
from nixl_connector.tools.conformance.cases import SECTIONS
from nixl_connector.tools.conformance.command import PATHS
from nixl_connector.tools.conformance.listener import serve
from nixl_connector.tools.host import free_port
from nixl_connector.transport.worker.agent import WorkerAgent
from nixl_connector.trust import Address
from tests.with_nixl.cuda import driver, streams
from tests.with_nixl.processes import SECRET, TRUST

pytestmark = pytest.mark.slow
STAND_IN = "stand-in driver (no GPU)"


def test_it_passes_on_all_three_paths_and_not_on_another_driver(driver_folder, tmp_path, monkeypatch):
    decoy = "#include <stdlib.h>\n__attribute__((constructor)) void loaded(void) { abort(); }"
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=decoy, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    sections = ("sharing", "dp")
    words = ["conformance", "--device", "cuda", "--sections", ",".join(sections)]
    env = os.environ | driver.environment(driver_folder)
    run = subprocess.run(
        [sys.executable, "-m", "nixl_connector", *words],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    found = json.loads((tmp_path / "conformance.json").read_text())
    ran = [(case["section"], case["path"]) for case in found["cases"] if case["received_bytes"]]
    assert ran == [(name, path) for name in sections for path in PATHS for _ in SECTIONS[name].cases]
    assert found["setting"]["sender_device_name"] == found["setting"]["receiver_device_name"] == STAND_IN
    assert f"From {STAND_IN} to {STAND_IN}." in run.stdout


def listen(port):
    threading.Thread(target=serve, args=(Address("127.0.0.1", port), TRUST, "cuda"), daemon=True).start()


def run_first_case(section, words):
    del SECTIONS[section].cases[1:]
    return main(["conformance", "--device", "cuda", "--sections", section, *words])


@pytest.mark.parametrize(
    ("sender_lie", "receiver_lie", "passing"),
    [
        pytest.param("", "", set(PATHS), id="nothing"),
        pytest.param("default", "", set(), id="the prefill's fence"),
        pytest.param("side", "", {"direct"}, id="the gather"),
        pytest.param("", "side", {"direct"}, id="the scatter"),
    ],
)
def test_it_fails_wherever_an_event_lies(process, tmp_path, sender_lie, receiver_lie, passing):
    sender, receiver = (
        process(NIXL_CONNECTOR_SECRET=SECRET, **{streams.LIE_VARIABLE: lie})
        for lie in (sender_lie, receiver_lie)
    )
    sender.call(listen, port := free_port())
    words = ["--peer", f"127.0.0.1:{port}", "--output", str(output := tmp_path / "results.json")]
    status = receiver.call(run_first_case, "sharing", words)
    cases = json.loads(output.read_text())["cases"]
    assert {case["path"]: case["passed"] for case in cases} == {path: path in passing for path in PATHS}
    assert all(case["passed"] or "wanted bytes" in case["problem"] for case in cases)
    assert status == (passing != set(PATHS))


def offer_layers_once_they_are_queued():
    """Planted fault. The seal still waits for the device."""
    report_when_done = WorkerAgent.report_when_done

    def report(agent, reports):
        if isinstance(reports[0], orders.LayersPassed):
            agent._fences.append((lambda: True, reports))
            agent._reactor.wake()
        else:
            report_when_done(agent, reports)

    WorkerAgent.report_when_done = report


def take_any_bytes_for_the_layers():
    """So that a case goes on to its verdict, once the layers' grant is over."""

    def has_landed(engine, request_id, tokens, layers):
        asks = list(engine.control_thread.controller.as_target.asks.values())
        loads = [ask.load for ask in asks if ask.load is not None and not ask.load.is_moving]
        return any(load.granted_tokens if layers is None else len(load.ahead_layers) == 3 for load in loads)

    ModelLessEngine.has_landed = has_landed


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_group_of_layers_is_sent_only_once_the_device_has_written_it(process, tmp_path, is_planted):
    sender, receiver = (process(NIXL_CONNECTOR_SECRET=SECRET) for _ in range(2))
    if is_planted:
        sender.call(offer_layers_once_they_are_queued)
        receiver.call(take_any_bytes_for_the_layers)
    sender.call(listen, port := free_port())
    words = ["--peer", f"127.0.0.1:{port}", "--output", str(output := tmp_path / "results.json")]
    receiver.call(run_first_case, "layers", words)
    cases = json.loads(output.read_text())["cases"]
    assert [(case["passed"], "wanted bytes" in case["problem"]) for case in cases] == [
        (not is_planted, is_planted)
    ] * len(PATHS)
