"""The authenticated connection between the benchmark and one process of an agent."""

import contextlib
import socket
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Self

import msgspec

from nixl_connector.errors import CommandError

MAX_MESSAGE_BYTES = 64 * 2**20
CONNECT_TIMEOUT_S = 10
CALL_TIMEOUT_S = 600
EXIT_TIMEOUT_S = 30

Address = tuple[str, int]


class RunError(Exception):
    """A measurement failed. Others can go on, in fresh processes."""


class Call(msgspec.Struct):
    method: str
    args: list[Any]


class Reply(msgspec.Struct):
    value: Any = None
    error: str | None = None


def wrap(connected: socket.socket) -> Connection:
    """Only frames are used of it, never its pickling."""
    connected.settimeout(None)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.dup().detach())


class Remote:
    """A fresh process of the agent at `address`, which ends when this is closed."""

    def __init__(self, address: Address, secret: bytes) -> None:
        where = f"{address[0]} port {address[1]}"
        remedy = "Start `nixl-connector bench --listen HOST:PORT` there, and wait until it is ready."
        try:
            self._socket = socket.create_connection(address, CONNECT_TIMEOUT_S)
            self._connection = wrap(self._socket)
            if not self._connection.poll(CONNECT_TIMEOUT_S):
                raise TimeoutError("no answer")
            answer_challenge(self._connection, secret)
            deliver_challenge(self._connection, secret)
        except AuthenticationError:
            raise CommandError(
                f"{where} has another NIXL_CONNECTOR_SECRET. Give both hosts the same."
            ) from None
        except (OSError, EOFError, AssertionError) as error:
            raise CommandError(f"found no benchmark at {where} ({error}). {remedy}") from None
        self.own_host: str = self._socket.getsockname()[0]
        self.agent_host: str = self._socket.getpeername()[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Waits for the process to go, so that its threads cannot disturb the next contender."""
        with contextlib.suppress(OSError), self._socket, self._connection:
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(EXIT_TIMEOUT_S)
            while kind is not KeyboardInterrupt and self._socket.recv(65536):
                pass

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def send(self, method: str, *args: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports it.
            self._connection.send_bytes(msgspec.msgpack.encode(Call(method, list(args))))

    def receive(self) -> Any:
        try:
            if not self._connection.poll(CALL_TIMEOUT_S):
                raise RunError(f"an engine did not answer in {CALL_TIMEOUT_S} s")
            reply = msgspec.msgpack.decode(self._connection.recv_bytes(MAX_MESSAGE_BYTES), type=Reply)
        except (OSError, EOFError):
            raise RunError("an engine's process died, perhaps for lack of memory") from None
        if reply.error is not None:
            raise RunError(reply.error)
        return reply.value
