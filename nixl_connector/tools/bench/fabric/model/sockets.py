"""ZeroMQ's sockets, as far as the connectors use them, with messages that take modelled time.

The real ones deliver on threads of their own, in real time, which the model's clock cannot follow.
"""

import itertools
import os
import struct
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import zmq

from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.model.clock import US
from nixl_connector.tools.bench.fabric.model.waiting import Waiting, replace

_FIRST_FREE_PORT = 4000  # Below the ports that Linux hands out, which the engines are given.


class Network:
    """Stands in for every ZeroMQ context."""

    def __init__(self, waiting: Waiting, constants: Constants) -> None:
        self.waiting, self.clock = waiting, waiting.clock
        self.call_s, self.message_s = constants.socket_call_us * US, constants.message_us * US
        self.bound: dict[str, Socket] = {}
        self.numbers = itertools.count(_FIRST_FREE_PORT)

    def install(self) -> None:
        replace(zmq, Context=lambda: self)

    def socket(self, kind: int) -> "Socket":
        return Socket(self, kind)

    def set(self, option: int, value: int) -> None:
        """No option of a context bears on time."""

    def destroy(self, linger: int = 0) -> None:
        """Other users share this one."""


class Socket:
    def __init__(self, network: Network, kind: int) -> None:
        self._network, self._kind, self._process = network, kind, network.clock.current.process
        self._route = b"%d" % next(network.numbers)
        self._peers: dict[bytes, Socket] = {}
        self._inbox: deque[list[bytes]] = deque()
        self._unsent: list[bytes] = []
        self._options: dict[int, Any] = {}
        self._monitor: Socket | None = None
        self._eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        modelled = network.clock.modelled
        self.get, self.send = modelled(self._get), modelled(self._send)
        self.recv_multipart = modelled(self._receive)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def setsockopt(self, option: int, value: Any) -> None:
        self._options[option] = value

    def getsockopt_string(self, option: int) -> str:
        return str(self._options[option])

    def fileno(self) -> int:
        return self._eventfd

    def get_monitor_socket(self, events: int) -> "Socket":
        self._monitor = Socket(self._network, zmq.PAIR)
        return self._monitor

    def disable_monitor(self) -> None:
        self._monitor = None

    def bind(self, address: str) -> None:
        if address.endswith(":0"):
            address = f"{address[:-1]}{next(self._network.numbers)}"
        self._network.bound[address] = self
        self._options[zmq.LAST_ENDPOINT] = address

    def connect(self, address: str) -> None:
        server = self._network.bound[address]
        self._peers[server._route], server._peers[self._route] = server, self
        if self._monitor is not None:
            event = struct.pack("=hi", zmq.EVENT_HANDSHAKE_SUCCEEDED, 0)
            self._monitor._arrive([event, address.encode()], self._network.clock.now_s())

    def close(self, linger: int = 0) -> None:
        """The descriptor stays open, as a message may be on its way. The process is short-lived."""

    def send_multipart(self, frames: Sequence[bytes], flags: int = 0) -> None:
        for number, frame in enumerate(frames, start=1):
            self.send(frame, zmq.SNDMORE if number < len(frames) else 0)

    def recv(self, flags: int = 0) -> bytes:
        return self.recv_multipart(flags)[0]

    def _get(self, option: int) -> int:
        if option != zmq.EVENTS:
            raise NotImplementedError(f"the modelled socket cannot read option {option}")
        self._network.clock.hold(self._network.call_s)
        self._network.clock.catch_up()
        with suppress(BlockingIOError):  # As with ZeroMQ, the descriptor tells only of what came since.
            os.eventfd_read(self._eventfd)
        return int(zmq.POLLOUT | (zmq.POLLIN if self._inbox else 0))

    def _send(self, frame: bytes, flags: int = 0) -> None:
        clock = self._network.clock
        clock.hold(self._network.call_s)
        self._unsent.append(bytes(frame))
        if flags & zmq.SNDMORE:
            return
        frames, self._unsent = self._unsent, []
        peer = self._peers[frames.pop(0)] if self._kind == zmq.ROUTER else next(iter(self._peers.values()))
        frames = [b"", *frames] if self._kind == zmq.REQ else frames
        frames = [self._route, *frames] if peer._kind == zmq.ROUTER else frames
        frames = frames[1:] if peer._kind == zmq.REQ else frames
        way_s = 0 if peer._process is self._process else self._network.message_s
        clock.at(clock.now_s() + way_s, lambda now_s: peer._arrive(frames, now_s))

    def _receive(self, flags: int = 0) -> list[bytes]:
        self._network.clock.hold(self._network.call_s)
        timeout_ms = 0 if flags & zmq.DONTWAIT else self._options.get(zmq.RCVTIMEO)
        timeout_s = None if timeout_ms is None else timeout_ms / 1e3
        if not self._network.waiting.until(lambda: self._inbox, [self._eventfd], timeout_s):
            raise zmq.Again
        return self._inbox.popleft()

    def _arrive(self, frames: list[bytes], now_s: float) -> None:
        self._inbox.append(frames)
        self._network.waiting.make_readable(self._eventfd, now_s)
