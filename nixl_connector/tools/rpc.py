"""Calls to the methods of an object in another process, which may be on another host.

Calls travel as MessagePack over the side channel, so they are authenticated and encrypted as the engines'
messages are. Each argument is checked against the annotation of the method's parameter.
"""

import importlib.metadata
import time
import traceback
import typing
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from nixl_connector.errors import CommandError, SetupError
from nixl_connector.handoff.wire import MAX_FRAME_BYTES
from nixl_connector.tools.channel import Channel, NoAnswer
from nixl_connector.trust import Address, Trust

GREETING_TIMEOUT_S = 10
CALL_TIMEOUT_S = 120
CALLER_CHECK_S = 5  # Seldom, since the benchmark measures what an idle process costs.


class RemoteError(Exception):
    """The other process could not do what it was asked."""


class _Greeting(msgspec.Struct, tag=True):
    program: str


class _Call(msgspec.Struct, tag=True):
    method: str
    args: list[Any]


class _Reply(msgspec.Struct):
    value: Any = None
    error: str = ""


class Remote:
    """The caller's end of a connection to a `Listener`. Its methods raise NoAnswer or RemoteError."""

    def __init__(
        self, channel: Channel, address: Address, command: str, timeout_s: float = CALL_TIMEOUT_S
    ) -> None:
        self._channel, self.address, self._timeout_s = channel, address, timeout_s
        channel.send(address, _encode(_Greeting(_program(command))))
        self.receive(GREETING_TIMEOUT_S)

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def send(self, method: str, *args: Any) -> None:
        """Start a call, so that several processes can work at once. `receive` returns its result."""
        self._channel.send(self.address, _encode(_Call(method, list(args))))

    def receive(self, timeout_s: float | None = None) -> Any:
        frame = self._channel.receive(self.address, timeout_s or self._timeout_s)
        try:
            reply = msgspec.msgpack.decode(frame, type=_Reply)
        except msgspec.DecodeError:
            raise NoAnswer("it speaks another protocol") from None
        if reply.error:
            raise RemoteError(reply.error)
        return reply.value


class Service:
    """The base of an object whose public methods a `Listener` offers."""

    def work(self) -> bool:
        """Do what is due between calls. Returns whether there is more to do at once."""
        return False


class Listener:
    """Answers calls to `service`, for one caller at a time: a new caller takes over from the last."""

    def __init__(self, address: Address, trust: Trust, command: str) -> None:
        self.service = Service()
        self._clean_up: Callable[[], None] = lambda: None
        self._program = _program(command)
        self._caller: bytes | None = None
        self._failure: Exception | None = None  # Of the service's work. It is the answer to the next call.
        try:
            self.channel = Channel(trust, address, self._answer)
        except SetupError as error:
            cause = str(error).partition(". ")[0]  # The rest is advice for an engine.
            raise CommandError(f"{cause}. Give --listen an address of this host and a free port.") from None

    def serve(self, service: Service, clean_up: Callable[[], None]) -> NoReturn:
        """Serve until interrupted. `clean_up` is called whenever a caller has gone, and at the end."""
        self.service, self._clean_up = service, clean_up
        check_at = 0.0
        with self.channel:
            try:
                while True:
                    self.channel.reactor.run_once(0 if self._work() else CALLER_CHECK_S)
                    if self._caller is not None and time.monotonic() > check_at:
                        check_at = time.monotonic() + CALLER_CHECK_S
                        if not self.channel.is_connected(self._caller):
                            self._change_caller(None)
            finally:
                clean_up()

    def _work(self) -> bool:
        try:
            return self._failure is None and self.service.work()
        except Exception as error:
            self._failure = error
            return False

    def _change_caller(self, route: bytes | None) -> None:
        if self._caller is not None:
            self._clean_up()
        self._caller, self._failure = route, None

    def _answer(self, route: bytes, frame: bytes) -> bytes:
        try:
            return _encode(_Reply(self._do(route, msgspec.msgpack.decode(frame, type=_Greeting | _Call))))
        except (msgspec.DecodeError, RemoteError, SetupError) as error:
            return _encode(_Reply(error=str(error)))
        except Exception as error:
            traceback.print_exception(error)
            return _encode(_Reply(error=f"{type(error).__name__}: {error}"))

    def _do(self, route: bytes, message: _Greeting | _Call) -> Any:
        if isinstance(message, _Greeting):
            if message.program != self._program:
                raise RemoteError(f"it runs {self._program}")
            return self._change_caller(route)
        if route != self._caller:
            raise RemoteError("another run has taken this listener over")
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
        if message.method.startswith("_") or not hasattr(type(self.service), message.method):
            raise RemoteError(f"it has no method {message.method!r}")
        method = getattr(self.service, message.method)
        kinds = [kind for name, kind in typing.get_type_hints(method).items() if name != "return"]
        return method(*(msgspec.convert(arg, kind) for arg, kind in zip(message.args, kinds, strict=True)))


def _program(command: str) -> str:
    return f"`{command}` of nixl-connector {importlib.metadata.version('nixl-connector')}"


def _encode(message: msgspec.Struct) -> bytes:
    frame = msgspec.msgpack.encode(message)
    if len(frame) > MAX_FRAME_BYTES:  # The other end would drop it without a word.
        raise RemoteError(f"a message of {len(frame)} bytes is above the limit of {MAX_FRAME_BYTES}")
    return frame
