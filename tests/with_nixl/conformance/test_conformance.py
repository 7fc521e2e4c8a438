import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from nixl_connector.cli import main
from nixl_connector.log import log
from nixl_connector.tools import listeners
from nixl_connector.tools.conformance import command
from nixl_connector.tools.conformance.cases import SECTIONS, Section
from nixl_connector.tools.host import free_port
from nixl_connector.tools.listeners import listen_command, wait_ready
from nixl_connector.tools.process import Server
from nixl_connector.trust import Address
from tests.support.hosts import two_hosts
from tests.with_nixl.conformance import plants
from tests.with_nixl.processes import OVER_TCP, SECRET

ROOT = Path(__file__).parents[3]
COMMAND = [sys.executable, "-m", "nixl_connector", "conformance"]


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    before, level = dict(os.environ), log.level
    os.environ |= OVER_TCP
    yield
    os.environ.clear()
    os.environ |= before
    log.setLevel(level)


def results():
    return json.loads(Path("conformance.json").read_text())


@pytest.mark.slow
def test_the_default_set_passes_without_vllm(tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit('vLLM was imported')")
    env = {name: value for name, value in os.environ.items() if name not in OVER_TCP}
    run = subprocess.run(COMMAND, capture_output=True, text=True, env=env | {"PYTHONPATH": str(tmp_path)})
    assert run.returncode == 0, run.stdout + run.stderr
    found = results()
    assert (found["format_version"], found["passed"]) == (1, True)
    ran = [(case["section"], case["case"], case["path"]) for case in found["cases"]]
    assert sorted(ran) == sorted(
        {
            (name, case.name, path)
            for name in SECTIONS
            for case in SECTIONS[name].cases
            for path in command.PATHS
        }
    )
    assert all((case["received_bytes"] > 0) == (case["section"] != "refusals") for case in found["cases"])
    assert re.search(r"^tp .* 25 ok +25 ok +25 ok", run.stdout, re.MULTILINE)
    assert f"/{len(ran)} volume" in run.stderr


@pytest.mark.slow
def test_two_hosts(tmp_path):
    env = OVER_TCP | {"UCX_NET_DEVICES": "eth0"}
    with two_hosts(tmp_path) as (first, second):
        listener = first.serve("listener", listen_command("conformance", Address("0.0.0.0", 7700)), "", env)
        options = ["--peer", f"{first.ipv4}:7700", "--sections", "dp,streaming,volume", "--paths", "auto"]
        wait_ready(listener)
        run = subprocess.run([*second.enter, *COMMAND, *options], capture_output=True, env=os.environ | env)
        assert run.returncode == 0, run.stdout + run.stderr
        assert second.received_bytes() > sum(case["received_bytes"] for case in results()["cases"]) > 2**26


@pytest.fixture(scope="module")
def sender(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("sender"), f"127.0.0.1:{free_port()}"
    (fault := folder / "fault").touch()
    words = [sys.executable, "-m", plants.__name__, str(fault), "conformance", "--listen", address]
    with Server(
        "sender", words, url=address, log=folder / "log", env=OVER_TCP | {"PYTHONPATH": str(ROOT)}
    ) as host:
        wait_ready(host)
        host.fault = fault
        yield host


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "section", "path", "problem"),
    [
        (plants.flipped_bit, "tp", "staged", "wanted bytes"),
        (plants.flipped_bit, "verify", "staged", "no KV arrived (checksum)"),
        (plants.short_write, "tp", "direct", "wanted bytes"),
        (plants.stray_write, "tp", "direct", "1 bytes changed that were not to be written"),
        (plants.swapped_blocks, "tp", "host", "wanted bytes"),
        (plants.another_path, "tp", "direct", "it took another path"),
        (plants.sent_too_early, "streaming", "direct", "wanted bytes"),
        (plants.never_released, "tp", "direct", "did not release"),
        (plants.skipped_scatter, "tp", "host", "wanted bytes"),
        (plants.more_than_the_window, "window", "direct", "bytes changed that were not to be written"),
        (plants.unchecked_model, "refusals", "direct", "it was not refused, but loaded"),
    ],
)
def test_a_planted_fault_is_caught(sender, monkeypatch, capsys, plant, section, path, problem):
    monkeypatch.setitem(SECTIONS, section, Section("", SECTIONS[section].cases[:1]))
    words = ["conformance", "--peer", sender.url, "--sections", section, "--paths", path]
    sender.fault.write_text("")
    assert main(words) == 0

    side = plants.SIDES.get(plant, "source")
    sender.fault.write_text("" if side == "target" else plant.__name__)
    with nullcontext() if side == "source" else plant():
        assert main(words) == 1
    (case,) = results()["cases"]
    assert not results()["passed"] and not case["passed"] and problem in case["problem"]
    assert "1 FAIL" in (printed := capsys.readouterr().out) and problem in printed


@pytest.mark.slow
@pytest.mark.parametrize("secret", ["", "the secret of another fleet"])
def test_a_listener_serves_only_its_secret(sender, capsys, secret):
    os.environ["NIXL_CONNECTOR_SECRET"] = secret
    assert main(["conformance", "--peer", sender.url]) == 1
    assert (
        "a secret that NIXL_CONNECTOR_SECRET lacks" in (printed := capsys.readouterr().err)
        and SECRET not in printed
    )
    assert not results()["passed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--peer", "{free}"], "nothing accepts connections there"),
        (["--listen", "{taken}"], "Give --listen an address of this host and a free port"),
        (["--peer", "{taken}", "--device", "cuda"], "needs a GPU"),
    ],
)
def test_trouble_at_the_start_names_its_cause(sender, capsys, monkeypatch, words, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["conformance", *(word.format(free=free_port(), taken=sender.url) for word in words)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_senders_log_is_kept_only_if_an_error_names_it(sender, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with listeners.local_listener("the sending process", "conformance", "cpu"):
        assert list(tmp_path.rglob("*.log"))
    assert not list(tmp_path.iterdir())

    monkeypatch.setattr(listeners, "free_port", lambda: int(sender.url.rpartition(":")[2]))
    assert main(["conformance"]) == 1
    log = capsys.readouterr().err.partition("Its whole log is ")[2].strip()
    assert "Address already in use" in Path(log).read_text()


@pytest.mark.parametrize(
    ("words", "secret", "message"),
    [
        (["--listen", "0.0.0.0:7700"], "", "beyond loopback, but NIXL_CONNECTOR_SECRET is not set"),
        (["--listen", "7700"], "short", "at least 16 characters"),
        (["--output", "no/such/folder.json"], "", "cannot write"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(capsys, monkeypatch, words, secret, message):
    os.environ["NIXL_CONNECTOR_SECRET"] = secret
    monkeypatch.setattr(command, "_require", lambda _: pytest.fail("it went on"))
    assert main(["conformance", *words]) == 1
    assert message in capsys.readouterr().err


def test_the_manual_lists_every_section_with_its_cases():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \|", (ROOT / "docs/conformance.md").read_text(), re.MULTILINE)
    assert rows == [(name, str(len(section.cases))) for name, section in SECTIONS.items()]
