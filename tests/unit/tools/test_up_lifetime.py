"""However `up` ends, it says why and leaves no process behind."""

import contextlib
import json
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from nixl_connector.tools.host import free_port
from nixl_connector.tools.process import Server, cause_of_death, explain_exit, plain_lines
from tests.unit.router.mocks import eventually


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Up(Server):
    def __init__(self, folder, fault, *options):
        entry = folder / "vllm/entrypoints/cli/main.py"
        entry.parent.mkdir(parents=True)
        (folder / "vllm/__init__.py").touch()
        shutil.copy(Path(__file__).with_name("stand_in.py"), entry)
        port = free_port()
        self.logs = folder / "logs"
        command = [sys.executable, "-m", "nixl_connector", "up", fault, "--port", str(port), *options]
        env = {"PYTHONPATH": str(folder), "NIXL_CONNECTOR_SECRET": ""}
        command += ["--log-dir", str(self.logs)]
        super().__init__("up", command, url=f"http://127.0.0.1:{port}", log=folder / "up.log", env=env)

    def wait_for(self, text):
        eventually(lambda: text in self.log.read_text(), 60)

    def engines(self):
        logs = [self.logs / f"{side}-0.log" for side in ("prefill", "decode")]
        eventually(lambda: all(log.exists() and "\n" in log.read_text() for log in logs), 60)
        return [json.loads(log.read_text().splitlines()[0]) for log in logs]

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]


@pytest.fixture
def up(tmp_path):
    # Where the tests run in the background, SIGINT is ignored, and children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, before)
        yield lambda *words: stack.enter_context(Up(tmp_path, *words))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_everything(up, number):
    running = up("healthy", "--prefill", "2")
    running.wait_for("Serving the OpenAI API")
    assert running.is_healthy()
    pids = running.descendants()
    (secret,) = {engine["secret"] for engine in running.engines()}
    assert len(secret) == 64
    assert secret not in running.log.read_text() + str([psutil.Process(pid).cmdline() for pid in pids])
    running.process.send_signal(number)
    assert running.process.wait(30) == 0
    assert len(pids) >= 7
    assert not any(map(is_running, pids))


@pytest.mark.slow
def test_even_stubborn_engines_end_when_up_is_killed(up):
    running = up("ignores-sigterm")
    running.wait_for("Serving the OpenAI API")
    pids = running.descendants()
    running.process.kill()
    eventually(lambda: not any(map(is_running, pids)), 30)


@pytest.mark.slow
def test_ctrl_c_while_engines_load(up):
    running = up("never-ready")
    running.engines()
    pids = running.descendants()
    running.process.send_signal(signal.SIGINT)
    assert running.process.wait(30) == 130
    assert not any(map(is_running, pids))
    assert "Traceback" not in running.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dies"], "decode-0 exited with status 1:\n    MemoryError: no room for the cache"),
        (["never-ready", "--start-timeout", "2"], "prefill-0 was not healthy after 2 s"),
        (["recomputes", "--once"], "reports no KV received"),
    ],
)
def test_a_failure_is_explained(up, words, message):
    running = up(*words)
    assert running.process.wait(60) == 1
    assert message in running.log.read_text()
    records = [
        line for log in running.logs.iterdir() for line in log.read_text().splitlines() if '"pids"' in line
    ]
    assert records
    assert not any(is_running(pid) for record in records for pid in json.loads(record)["pids"])


@pytest.mark.slow
def test_an_engine_that_dies_later_is_noticed(up):
    running = up("healthy")
    running.wait_for("Serving the OpenAI API")
    pids = running.descendants()
    psutil.Process(running.engines()[0]["pids"][0]).kill()
    assert running.process.wait(30) == 1
    assert "prefill-0 was killed (SIGKILL" in running.log.read_text()
    assert not any(map(is_running, pids))


def test_the_cause_is_the_inner_exception_not_its_echoes():
    log = """\
(Worker pid=3) ERROR 01-02 03:04:05 [executor.py:9] Traceback (most recent call last):
\x1b[0;36m(Worker pid=3)\x1b[0m ERROR 01-02 03:04:05 [executor.py:9] pkg.SetupError: transfer_path is 'fast'
(Worker pid=3) ERROR 01-02 03:04:05 [executor.py:9]   Choose auto.
(EngineCore pid=2) Exception: WorkerProc initialization failed due to an exception in a background process.
(EngineCore pid=2) WARNING 01-02 03:04:06 [imports.py:1] ImportError: no optional kernels
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
"""
    assert cause_of_death(plain_lines(log)) == ["pkg.SetupError: transfer_path is 'fast'", "  Choose auto."]
    assert cause_of_death(["loading", "Segmentation fault"], max_lines=1) == ["Segmentation fault"]


SURVIVED = "(APIServer pid=1) ERROR 01-02 03:00:00 [hermes.py:1] json.decoder.JSONDecodeError: no value"
ASKED = "(APIServer pid=1) INFO 01-02 03:01:30 [launcher.py:1] [shutdown] API server: shutdown triggered"
CORE_GONE = "(APIServer pid=1) WARNING 01-02 03:01:30 [core_client.py:1] engine core exited unexpectedly"
CORE_RAISED = [
    "(EngineCore pid=2) ERROR 01-02 03:01:30 [core.py:1] EngineCore encountered a fatal error.",
    "(EngineCore pid=2) ERROR 01-02 03:01:30 [core.py:1] RuntimeError: CUDA error",
]
ECHO = "(APIServer pid=1) ERROR 01-02 03:01:31 [async_llm.py:1] vllm.EngineDeadError: It has died."


@pytest.mark.parametrize(
    ("status", "last_lines", "explanation"),
    [
        (0, [], "was stopped, as by SIGTERM."),
        (0, [ASKED, CORE_GONE, ECHO], "was stopped, as by SIGTERM."),
        (-signal.SIGKILL, [], "was killed (SIGKILL, often for lack of memory)."),
        (0, [CORE_GONE, ECHO], "exited with status 0:\n    engine core exited unexpectedly"),
        (0, [*CORE_RAISED, ECHO, ASKED], "exited with status 0:\n    RuntimeError: CUDA error"),
        (1, ["(APIServer pid=1) OSError: no room"], "exited with status 1:\n    OSError: no room"),
    ],
)
def test_an_error_that_the_engine_survived_is_not_the_cause(status, last_lines, explanation):
    assert explain_exit(status, [SURVIVED, *last_lines]) == explanation
