import argparse
import json
import socket
import sys

import pytest

from nixl_connector.cli import main
from nixl_connector.errors import CommandError
from nixl_connector.tools.bench import command
from nixl_connector.tools.bench.hosts import start_hosts
from nixl_connector.tools.bench.results import load
from nixl_connector.tools.channel import Channel
from nixl_connector.tools.host import free_port
from nixl_connector.tools.listeners import connect, wait_ready
from nixl_connector.tools.process import Server
from nixl_connector.trust import Address

TINY_CELL = ["--geometries", "shard", "--tokens", "40", "--links", "tcp", "--blocks", "scattered"]
SECRET = "a secret for the two hosts"

# A prefill host that spoils one bit of each prompt's KV, near the end of what D loads.
CORRUPTING_HOST = """
import sys
from nixl_connector.testing.harness.values import LayerValues
from nixl_connector.cli import main

write = LayerValues.write

def write_and_spoil(self, blocks, tags, start, stop):
    write(self, blocks, tags, start, stop)
    if stop > 20:
        self._words[blocks[(stop - 2) // 16], 0, (stop - 2) % 16, -1] ^= 1

LayerValues.write = write_and_spoil
main(["bench", "--listen", sys.argv[1]])
"""


def plan_of(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.make_plan(parser.parse_args(words))


def test_lists_as_people_type_them():
    plan = plan_of(
        "--tokens", "256, 2K,", "--tokens", "256", "--geometries", "MLA", "--contenders", "ours pull"
    )
    assert {cell.tokens for cell in plan.cells} == {256, 2048}
    assert len(plan.cells) == 8
    assert plan.contenders == ["ours", "pull"]


def test_all_widens_only_the_lists_that_are_not_given():
    plan = plan_of("--all", "--geometries", "shard", "--peer", "[::1]:7600")
    assert (len(plan.cells), len(plan.contenders), plan.peer) == (24, 5, ("::1", 7600))
    assert "hooks" in plan.sections
    assert "engines" not in plan.sections


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--geometries", "lama"], "'lama' is not one of llama, shard"),
        (["--tokens", "0"], "not a whole number from 32"),
        (["--concurrency", ""], "not a whole number from 1"),
        (["--peer", "somewhere"], "is not HOST:PORT"),
        (["--listen", "127.0.0.1:99999"], "is not HOST:PORT"),
    ],
)
def test_bad_options_are_named(words, message, capsys):
    with pytest.raises(SystemExit):
        plan_of(*words)
    assert message in capsys.readouterr().err


def test_a_cell_that_cannot_fit_is_refused_before_anything_starts():
    with pytest.raises(CommandError, match="Lower --tokens or --wave-mib"):
        plan_of("--tokens", "1024k", "--concurrency", "256", "--wave-mib", "1024k")


def test_two_hosts_need_a_secret_and_a_listener(monkeypatch, tmp_path, capsys):
    words = ["bench", *TINY_CELL, "--peer", f"127.0.0.1:{free_port()}", "--output", str(tmp_path)]
    monkeypatch.delenv("NIXL_CONNECTOR_SECRET", raising=False)
    assert main(words) == 1
    assert "Set NIXL_CONNECTOR_SECRET" in capsys.readouterr().err
    monkeypatch.setenv("NIXL_CONNECTOR_SECRET", SECRET)
    assert main(words) == 1
    assert "bench --listen" in capsys.readouterr().err


@pytest.mark.slow
def test_a_tiny_cell_is_measured_for_every_kind_of_contender(tmp_path, capsys):
    words = [*TINY_CELL, "--concurrency", "2", "--contenders", "ours,pull,push-event"]
    status = main(["bench", *words, "--output", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert (status, results["failures"]) == (0, [])
    timings = {timing["contender"]: timing for timing in results["matrix"]}
    assert set(timings) == {"ours", "pull", "push-event", "raw"}
    assert all(len(timing["seconds"]) == 7 and timing["descriptors"] >= 1 for timing in timings.values())
    assert "Speed vs shipped peer" in capsys.readouterr().out


@pytest.mark.slow
def test_every_connector_runs_over_the_modelled_link(tmp_path, capsys):
    cell = ["--shapes", "tp4-8", "--tokens", "256", "--concurrency", "1", "--blocks", "scattered"]
    # With real code taking no time, no figure depends on this machine.
    link = ["--presets", "400g", "--constants", "python_time_factor=0"]
    status = main(["bench", "--sections", "fabric", *cell, *link, "--output", str(tmp_path)])
    results = load(tmp_path / "results.json")
    assert (status, results.failures) == (0, [])
    idle, decoding = ({t.contender: t for t in results.fabric if t.cell.decoding == d} for d in (False, True))
    assert set(idle) == set(decoding) == {"ours", "pull", "push"}
    for timing in results.fabric:
        assert all(0 < timing.wire_s < wave.transfer_s < wave.hand_off_s for wave in timing.waves)
        assert (timing.mean("messages") > 0) == (timing.contender == "ours")
    assert idle["pull"].mean("descriptors") == pytest.approx(8 * 80 * 16, rel=0.1)  # Ranks, layers, blocks.
    step_s = idle["ours"].link.constants.step_ms / 1e3
    assert decoding["ours"].mean("landed_s") < step_s < decoding["ours"].mean("hand_off_s")
    assert "fabric_worst_fixed_cost_ms" in {figure.name for figure in results.figures}
    (overlap,) = results.fabric_overlaps
    assert all(0 < way.wait_s < way.prefill_s for way in (overlap.in_turn, overlap.at_once))
    assert overlap.at_once.writes == overlap.in_turn.writes  # A short prompt on a fast link is one group.
    printed = capsys.readouterr().out
    assert "A MODEL of a fabric: hand-off time" in printed and "A MODEL of a fabric: overlap" in printed


@pytest.mark.slow
def test_one_wrong_bit_from_another_host_fails_the_run(monkeypatch, tmp_path, capsys):
    address = f"127.0.0.1:{free_port()}"
    words = ["bench", *TINY_CELL, "--contenders", "ours,pull", "--peer", address, "--output", str(tmp_path)]
    environment = {"NIXL_CONNECTOR_SECRET": SECRET, "VLLM_TARGET_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
    listen = [sys.executable, "-c", CORRUPTING_HOST, address]
    with Server("the prefill host", listen, url="", log=tmp_path / "peer.log", env=environment) as peer:
        wait_ready(peer)
        monkeypatch.setenv("NIXL_CONNECTOR_SECRET", SECRET.upper())
        assert main(words) == 1
        assert "a secret that NIXL_CONNECTOR_SECRET lacks" in capsys.readouterr().err
        monkeypatch.setenv("NIXL_CONNECTOR_SECRET", SECRET)
        assert main(words) == 1
    results = json.loads((tmp_path / "results.json").read_text())
    assert ["WrongKVError: 32 wrong words" in failure for failure in results["failures"]] == [True, True]
    assert {timing["contender"] for timing in results["matrix"]} == {"raw"}


@pytest.mark.slow
def test_a_run_stops_when_another_takes_its_listener(tmp_path):
    with start_hosts("cpu", None, tmp_path / "agent.log") as hosts, Channel(hosts.trust) as other:
        with pytest.raises(CommandError, match="another run has taken"), hosts.processes("raw", "tcp"):
            connect(other, hosts.prefill_agent, "bench")
        assert hosts.describe()["hosts"] == "one"


def test_a_peer_with_only_an_ipv6_address_is_dialled_there(monkeypatch, tmp_path):
    found = [(socket.AF_INET6, socket.SOCK_STREAM, 6, "", ("::1", 7600, 0, 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    monkeypatch.setenv("NIXL_CONNECTOR_SECRET", SECRET)
    monkeypatch.setattr("nixl_connector.tools.bench.hosts._describe", lambda peer, *_: sys.exit(str(peer)))
    with pytest.raises(SystemExit, match=r"\[::1\]:7600"), start_hosts("cpu", Address("p1", 7600), tmp_path):
        pass
