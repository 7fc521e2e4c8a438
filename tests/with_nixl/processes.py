"""Processes that run model-less engines, for tests that kill, freeze or cut them off."""

import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from nixl_connector.testing.model_less.records import Spec
from nixl_connector.testing.shapes import Attention, Deployment, build
from nixl_connector.tools.channel import Channel
from nixl_connector.tools.conformance.remote import RemoteEngine
from nixl_connector.tools.host import free_port
from nixl_connector.tools.listeners import listen_command, wait_ready
from nixl_connector.tools.process import Server, stop
from nixl_connector.tools.rpc import Remote
from nixl_connector.trust import Address, Trust

TWO_LAYERS = (Attention(),) * 2
SECRET = "a secret for tests alone"
TRUST = Trust((SECRET.encode(),))
# On one host UCX would copy from process to process, which neither a freeze nor a slow link can interrupt.
OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "NIXL_CONNECTOR_SECRET": SECRET}


def spec(*, receives, layers=TWO_LAYERS, port=0, deployment=None, **config):
    ranks = build(layers, deployment or Deployment())
    return Spec(ranks, receives, {"staging_bytes": "1MiB", **config}, port=port)


def wait_for(condition, timeout_s=60):
    started_at = time.monotonic()
    while not (found := condition()):
        waited_s = time.monotonic() - started_at
        assert waited_s < timeout_s, "the condition never held"
        time.sleep(min(0.002 + waited_s / 8, 0.1))
    return found


def results_of(engine, count):
    """The next `count` results."""
    found = []
    wait_for(lambda: found.extend(engine.state().results) or len(found) >= count)
    return found


class Process:
    """Starts in the background. `host` is one of `tests.support.hosts`."""

    def __init__(self, log, host=None, env=()):
        self._address = Address(host.ipv4 if host else "127.0.0.1", free_port())
        self._enter, self._remote, self._stack = host.enter if host else (), None, ExitStack()
        env = OVER_TCP | dict(env) | ({"UCX_NET_DEVICES": "eth0"} if host else {})
        command = [*self._enter, *listen_command("conformance", self._address)]
        self.server = Server(log.stem, command, url="", log=log, env=env)
        self.pid = self.server.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in (text := self.server.log.read_text()), text

    def start(self, spec):
        if self._remote is None:
            wait_ready(self.server)
            channel = self._stack.enter_context(Channel(TRUST))
            self._remote = Remote(channel, self._tunnel() if self._enter else self._address, "conformance")
        return RemoteEngine(self._remote, replace(spec, host=self._address.host))

    def freeze(self):
        self.server.send_signal(signal.SIGSTOP)
        threads = Path(f"/proc/{self.pid}/task")
        wait_for(lambda: all(") T " in stat.read_text() for stat in threads.glob("*/stat")))

    def thaw(self):
        self.server.send_signal(signal.SIGCONT)

    def kill(self):
        stop([self.server], grace_s=0)
        self.server.process.wait()  # Its last thread may still hold its ports.
        self._stack.close()

    def _tunnel(self):
        """A way into its network namespace that no partition between hosts touches."""

        def relay():
            script = f"exec 3<>/dev/tcp/{self._address.host}/{self._address.port}; cat >&3 <&0 & exec cat <&3"
            with door, door.accept()[0] as caller:
                subprocess.run([*self._enter, "bash", "-c", script], stdin=caller, stdout=caller)

        door = socket.create_server(("127.0.0.1", 0))
        address = Address(*door.getsockname())
        threading.Thread(target=relay, daemon=True).start()
        return address
