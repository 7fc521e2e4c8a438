"""Model-less engines in another process, perhaps on another host: the calls, and the caller's end."""

import importlib.metadata
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.errors import CommandError
from nixl_connector.testing.model_less.records import Params, Request, Spec, State
from nixl_connector.tools.host import free_port
from nixl_connector.tools.process import POLL_S, Server
from nixl_connector.tools.rpc import Line, NoAnswer
from nixl_connector.trust import Address, Trust

READY = "Ready for `nixl-connector conformance --peer`"
START_TIMEOUT_S = 300
GREETING_TIMEOUT_S = 10
CALL_TIMEOUT_S = 120


class _Call(Struct, frozen=True, tag=True):
    pass


class Begin(_Call, frozen=True):
    """Takes the host over from any earlier caller, and stops all its engines."""

    release: str


class Start(_Call, frozen=True):
    spec: Spec


class Stop(_Call, frozen=True):
    engine: int


class Prefill(_Call, frozen=True):
    engine: int
    request: Request
    computed: int


class Load(_Call, frozen=True):
    engine: int
    request: Request
    params: Params


class Abort(_Call, frozen=True):
    engine: int
    request_id: str


class Look(_Call, frozen=True):
    engine: int
    audit: bool


Call = Begin | Start | Stop | Prefill | Load | Abort | Look


class Reply(Struct, frozen=True, omit_defaults=True):
    error: str = ""
    device: str = ""
    device_name: str = ""
    engine: int = 0
    params: Params | None = None
    state: State | None = None


class RemoteError(Exception):
    """The other process could not do what it was asked."""


def release() -> str:
    return importlib.metadata.version("nixl-connector")


class Remote:
    """Raises NoAnswer or RemoteError."""

    def __init__(self, line: Line, address: Address) -> None:
        self._line, self.address = line, address
        greeting = self.call(Begin(release()), GREETING_TIMEOUT_S)
        self.device, self.device_name = greeting.device, greeting.device_name

    def start(self, spec: Spec) -> "RemoteEngine":
        return RemoteEngine(self, self.call(Start(spec)).engine)

    def call(self, call: Call, timeout_s: float = CALL_TIMEOUT_S) -> Reply:
        self._line.send(self.address, msgspec.msgpack.encode(call))
        try:
            reply = msgspec.msgpack.decode(self._line.receive(self.address, timeout_s), type=Reply)
        except msgspec.DecodeError:
            raise NoAnswer("it speaks another protocol") from None
        if reply.error:
            raise RemoteError(reply.error)
        return reply


@dataclass(frozen=True, slots=True)
class RemoteEngine:
    """See `ModelLessEngine`."""

    remote: Remote
    number: int

    def prefill(self, request: Request, computed: int) -> Params | None:
        return self.remote.call(Prefill(self.number, request, computed)).params

    def load(self, request: Request, params: Params) -> None:
        self.remote.call(Load(self.number, request, params))

    def abort(self, request_id: str) -> None:
        self.remote.call(Abort(self.number, request_id))

    def state(self, *, audit: bool = False) -> State:
        state = self.remote.call(Look(self.number, audit)).state
        assert state is not None
        return state

    def stop(self) -> None:
        self.remote.call(Stop(self.number))


def host_command(listen: Address, device: str = "cpu") -> list[str]:
    return [
        sys.executable,
        "-m",
        "nixl_connector",
        "conformance",
        "--device",
        device,
        "--listen",
        str(listen),
    ]


def wait_ready(host: Server) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not any(line.startswith(READY) for line in host.log_tail()):
        host.raise_if_dead()
        if time.monotonic() > deadline:
            raise CommandError(f"{host.name} did not start in {START_TIMEOUT_S} s. Its log is {host.log}")
        time.sleep(POLL_S / 4)


@contextmanager
def local_host(
    name: str, device: str, env: Mapping[str, str], while_it_starts: Callable[[], None] = lambda: None
) -> Iterator[tuple[Address, Trust]]:
    """Runs a process for model-less engines on loopback, with a secret of its own. Yields once it listens."""
    address, secret = Address("127.0.0.1", free_port()), secrets.token_hex(32)
    log = Path(tempfile.mkdtemp(prefix="nixl-connector-"), "engines.log")
    with ExitStack() as clean_up:
        clean_up.callback(shutil.rmtree, log.parent)
        env = {**env, SECRET_VARIABLE: secret}
        with Server(name, host_command(address, device), url="", log=log, env=env) as host:
            while_it_starts()
            try:
                wait_ready(host)
            except CommandError:
                clean_up.pop_all()  # The error sends its reader to the log.
                raise
            yield address, Trust((secret.encode(),))
