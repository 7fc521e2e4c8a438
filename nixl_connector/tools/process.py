"""A server process with a log, which cannot outlive the process that started it."""

import contextlib
import http.client
import os
import re
import signal
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Self

import psutil

from nixl_connector.errors import CommandError

STOP_GRACE_S = 10
POLL_S = 0.2
PROBE_TIMEOUT_S = 2.0
LOG_TAIL_BYTES = 256 * 1024
MAX_CAUSE_LINES = 8

# A shell script that leads the server's process group, and reads a pipe that only we hold. However we
# end, SIGKILL included, the pipe closes and the script kills the group.
GUARD = f"trap '' TERM HUP; read -r _; kill -TERM 0; kill -CONT 0; sleep {STOP_GRACE_S // 2}; kill -KILL 0"

# A local server is never behind the user's HTTP proxy.
direct_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """Starts `command` in a process group of its own. `env` is laid over our environment."""

    def __init__(
        self, name: str, command: Sequence[str], *, url: str, log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.url = url
        self.log = log
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            output = log.open("wb")
        except OSError as error:
            raise CommandError(f"cannot write the log {log}: {error.strerror}") from error
        with output:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", GUARD], stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0
            )
            try:
                self.process = subprocess.Popen(
                    command,
                    env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._guard.pid,
                )
            except OSError as error:
                self._kill_group()
                raise CommandError(f"cannot start {name}: {command[0]}: {error.strerror}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        stop([self])

    def pids(self) -> list[int]:
        """The living processes of the server, its descendants included."""
        return [pid for pid in psutil.pids() if pid != self._guard.pid and _lives_in(self._guard.pid, pid)]

    def send_signal(self, number: signal.Signals) -> None:
        """Signals every process of the server."""
        if self._guard.returncode is None:  # Until the guard is reaped, the group's id is ours.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._guard.pid, number)

    def is_healthy(self) -> bool:
        try:
            with direct_http.open(f"{self.url}/health", timeout=PROBE_TIMEOUT_S):
                return True
        except (OSError, http.client.HTTPException):
            return False

    def log_tail(self, max_bytes: int = LOG_TAIL_BYTES) -> list[str]:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - max_bytes))
            return plain_lines(file.read().decode(errors="replace"))

    def raise_if_dead(self) -> None:
        status = self.process.poll()
        if status is None:
            return
        raise CommandError(
            f"{self.name} {explain_exit(status, self.log_tail())}\nIts whole log is {self.log}"
        )

    def _kill_group(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._guard.wait()
        assert self._guard.stdin is not None
        self._guard.stdin.close()


def _lives_in(group: int, pid: int) -> bool:
    try:
        return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):  # It ended while we looked.
        return False


def wait_healthy(
    servers: Sequence[Server],
    timeout_s: float,
    on_poll: Callable[[Sequence[Server]], None] = lambda waiting: None,
) -> None:
    """Returns once all answer /health. Raises, with the cause, as soon as one dies."""
    deadline = time.monotonic() + timeout_s
    waiting = list(servers)
    while True:
        for server in servers:
            server.raise_if_dead()
        waiting = [server for server in waiting if not server.is_healthy()]
        on_poll(waiting)
        if not waiting:
            return
        if time.monotonic() > deadline:
            late = waiting[0]
            raise CommandError(f"{late.name} was not healthy after {timeout_s:g} s. Its log is {late.log}")
        time.sleep(POLL_S)


def stop(servers: Iterable[Server], grace_s: float = STOP_GRACE_S) -> None:
    """Asks all to end at once, and kills what is left after the grace. Safe to repeat."""
    running = [server for server in servers if server._guard.returncode is None]
    try:
        for server in running:
            server.send_signal(signal.SIGTERM)
            server.send_signal(signal.SIGCONT)
        _wait_gone(running, grace_s)
    finally:  # A second Ctrl-C skips the grace, not the killing.
        for server in running:
            server._kill_group()
        _wait_gone(running, STOP_GRACE_S)
        for server in running:
            server.process.poll()


def _wait_gone(servers: Sequence[Server], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(server.pids() for server in servers) and time.monotonic() < deadline:
        time.sleep(POLL_S / 4)


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL, often for lack of memory)"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_VLLM_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) )*((?P<level>[A-Z]+) \d\d-\d\d [\d:.]+ \[[^\]]*\] ?)?")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\w*: |\S+( \w+)?: error: ")
# What vLLM's outer processes raise when an inner one has died of something more telling.
_ECHOES = re.compile(r"initialization failed|EngineDeadError|see (the )?(root cause|stack trace)", re.I)
# vLLM's API server exits with status 0 both when it is asked to and when its engine has died.
_ASKED_TO_STOP = re.compile(r"API server: shutdown triggered")
_ENGINE_DIED = re.compile(r"EngineCore encountered a fatal error|(died|exited) unexpectedly|EngineDeadError")


def plain_lines(text: str) -> list[str]:
    return [line for line in _TERMINAL_CODES.sub("", text).splitlines() if line.strip()]


def without_prefix(line: str) -> str:
    return _VLLM_PREFIX.sub("", line)


def explain_exit(status: int, log_lines: Sequence[str]) -> str:
    """Says how a server ended. It may have logged errors that it survived, and those are not the cause."""
    died_at, asked_at = (_first(pattern, log_lines) for pattern in (_ENGINE_DIED, _ASKED_TO_STOP))
    if status == 0 and (asked_at < died_at or died_at == len(log_lines)):
        return "was stopped, as by SIGTERM."
    if status < 0 and died_at == len(log_lines):
        return f"{describe_exit(status)}."
    if died_at < len(log_lines):
        earlier = [line for line in log_lines[:died_at] if not line.startswith("(APIServer")]
        lines = [*earlier, *log_lines[died_at:]]
        cause = _last_exception(lines) or [without_prefix(log_lines[died_at])]
    else:
        cause = cause_of_death(log_lines)
    return f"{describe_exit(status)}:" + "".join(f"\n    {line}" for line in cause)


def _first(pattern: re.Pattern[str], lines: Sequence[str]) -> int:
    """The index of the first line that matches, or else their number."""
    return next((index for index, line in enumerate(lines) if pattern.search(line)), len(lines))


def cause_of_death(log_lines: Sequence[str], max_lines: int = MAX_CAUSE_LINES) -> list[str]:
    """Finds the last exception in a log that does not just report another, or else the log's last lines."""
    return _last_exception(log_lines, max_lines) or _without_warnings(log_lines)[-max_lines:]


def _last_exception(log_lines: Sequence[str], max_lines: int = MAX_CAUSE_LINES) -> list[str]:
    lines = _without_warnings(log_lines)
    for index in reversed(range(len(lines))):
        if _EXCEPTION.match(lines[index]) and not _ECHOES.search(lines[index]):
            details = takewhile(lambda line: line.startswith(" "), lines[index + 1 : index + max_lines])
            return [lines[index], *details]
    return []


def _without_warnings(log_lines: Sequence[str]) -> list[str]:
    return [without_prefix(line) for line in log_lines if not _is_warning(line)]


def _is_warning(line: str) -> bool:
    prefix = _VLLM_PREFIX.match(line)
    return prefix is not None and prefix["level"] == "WARNING"
