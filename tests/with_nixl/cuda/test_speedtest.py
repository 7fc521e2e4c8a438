"""`speedtest` on the stand-in driver, which is no GPU."""

import json
import threading

import pytest

from nixl_connector.cli import main
from nixl_connector.tools.host import free_port
from nixl_connector.tools.speedtest import command, report, runner
from nixl_connector.values import MIB
from tests.with_nixl.processes import SECRET

pytestmark = pytest.mark.slow


def listen(address):
    ready = threading.Event()
    command.say_ready = lambda *_: ready.set()
    threading.Thread(target=main, args=(["speedtest", "--listen", address],), daemon=True).start()
    assert ready.wait(60)


def measure(words):
    runner.PROBE_BYTES["cuda"] = 8 * MIB
    return main(["speedtest", "--geometries", "gqa-tp8", "--tokens", "32", "--runs", "1", *words])


def test_it_goes_from_the_first_gpu_to_the_last_and_measures_every_constant(process, tmp_path):
    source, target = (process(NIXL_CONNECTOR_SECRET=SECRET) for _ in range(2))
    source.call(listen, address := f"127.0.0.1:{free_port()}")
    status = target.call(measure, ["--peer", address, "--output", str(output := tmp_path / "results.json")])
    found = json.loads(output.read_text())
    assert (status, found["error"], len(found["rows"])) == (0, "", 2)
    assert [facts["device"] for facts in found["setting"].values()] == ["cuda:0", "cuda:1"]
    assert [row["batched_copies"] for row in found["rows"]] == [True, True]
    assert set(found["constants"]) == set(report.CONSTANTS)
