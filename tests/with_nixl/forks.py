"""Processes with one model-less engine each. They start quickly, forked from one that has imported torch."""

import os
import pickle
import signal
import sys
import traceback
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import SimpleNamespace

from nixl_connector.testing.model_less.engine import ModelLessEngine
from nixl_connector.testing.model_less.records import Request
from nixl_connector.tools.process import Server
from tests.with_nixl.processes import TRUST, results_of, wait_for

# Nothing that these tests wait for can come from a timeout.
PATIENT = {"kv_load_timeout": 3600, "kv_lease_duration": 3600}
here = SimpleNamespace(engine=None)  # In a fork.


class Forks:
    """All forks end with this."""

    def __init__(self, folder, env, imports="torch"):
        self._door = folder / "door"
        root = os.pathsep.join(filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))))
        env = {"PYTHONPATH": root, "OMP_NUM_THREADS": "1", "UCX_NET_DEVICES": "lo", **env}
        script = f"import {imports}, {__name__} as forks; forks.serve({str(self._door)!r})"
        command = [sys.executable, "-c", script]
        self._server = Server("forks", command, url="", log=folder / "log", env=env)
        self._forks = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.__exit__()
        assert "Traceback" not in (text := self._server.log.read_text()), text

    def new(self, **env):
        wait_for(lambda: self._server.raise_if_dead() or "listening" in self._server.log_tail(), 300)
        self._forks.append(Fork(Client(str(self._door)), env))
        return self._forks[-1]

    def kill_all(self):
        while self._forks:
            self._forks.pop().kill()


class Fork:
    """Has the methods of its `ModelLessEngine`."""

    def __init__(self, connection, env):
        self._connection = connection
        self.pid = self.call(_begin, env)

    def __getattr__(self, name):
        return partial(self.call, _use_engine, name)

    def call(self, function, *args, **options):
        self._connection.send((function, args, options))
        result, problem = self._connection.recv()
        assert problem is None, problem
        return result

    def start(self, spec, device="cpu"):
        self.call(start_engine, spec, device)
        return self

    def kill(self):
        if not self._connection.closed:
            os.kill(self.pid, signal.SIGKILL)
            wait_for(lambda: not Path(f"/proc/{self.pid}").exists())
            self._connection.close()


def send(source, target, tokens=40, seed=1):
    request = Request(str(seed), seed, tokens)
    target.load(request, source.prefill(request, tokens))


def hand_off(source, target, tokens=40, seed=1):
    """Returns how many bytes arrived."""
    send(source, target, tokens, seed)
    (result,) = results_of(target, 1)
    assert (result.tokens, result.wrong_bytes) == (tokens - 1, 0), result
    wait_for(lambda: not source.state().used_blocks)
    return result.right_bytes


# In the forks.


def start_engine(spec, device):
    here.engine = ModelLessEngine(spec, TRUST, lambda: None, device)


def _begin(env):
    os.environ |= env
    return os.getpid()


def _use_engine(name, *args, **options):
    return getattr(here.engine, name)(*args, **options)


def _answer(connection):
    while True:
        frame = connection.recv_bytes()
        try:
            function, args, options = pickle.loads(frame)
            connection.send((function(*args, **options), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


def serve(door):
    import pytest  # noqa: F401  # The forks import test modules, to find the functions that they are to call.

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    listener = Listener(door)
    print("listening")
    while True:
        with listener.accept() as connection:
            if not os.fork():
                try:
                    _answer(connection)
                finally:
                    os._exit(0)
