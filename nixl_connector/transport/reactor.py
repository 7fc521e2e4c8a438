"""An event loop that lets one thread wait on many ZeroMQ sockets, at a cost independent of their number."""

import ctypes
import os
import select
from collections.abc import Callable

import zmq

Socket = zmq.Socket[bytes]
BATCH_MESSAGES = 32  # From one socket, before the others get their turn.
# As plain numbers, since arithmetic on an enumeration is slow.
_EVENTS, _POLLIN, _DONTWAIT, _SNDMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.SNDMORE)
_EPOLL_RESOLUTION_S = 0.001
_ppoll = ctypes.CDLL(None).ppoll  # Unlike the waits that Python has, it takes less than a millisecond.


class Reactor:
    """Passes each socket's messages to its reader. Only `wake` may be called from another thread."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        # Closed only when it is garbage, since another thread may still call `wake` after `close`.
        self._wakeup = os.fdopen(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", buffering=0)
        self._epoll.register(self._wakeup, select.EPOLLIN)
        self._pollfd = (ctypes.c_int * 2)(self._epoll.fileno(), select.POLLIN)
        self._timespec = (ctypes.c_long * 2)()
        self._sockets: dict[int, Socket] = {}
        self._readers: dict[Socket, Callable[[list[bytes]], None]] = {}
        # Sockets that may have input. ZeroMQ's descriptor is edge-triggered, and any use can clear the edge.
        self._unchecked: dict[Socket, None] = {}

    def watch(self, socket: Socket, read: Callable[[list[bytes]], None]) -> None:
        self._epoll.register(socket.fileno(), select.EPOLLIN)
        self._sockets[socket.fileno()], self._readers[socket], self._unchecked[socket] = socket, read, None

    def drop(self, socket: Socket, linger_ms: int = 0) -> None:
        self._epoll.unregister(socket.fileno())
        del self._sockets[socket.fileno()], self._readers[socket]
        self._unchecked.pop(socket, None)
        socket.close(linger_ms)

    def send(self, socket: Socket, *frames: bytes) -> bool:
        """Send a message without blocking. Returns False if there was no room, or no such peer."""
        self._unchecked[socket] = None
        try:
            for frame in frames[:-1]:
                socket.send(frame, _SNDMORE | _DONTWAIT)
            socket.send(frames[-1], _DONTWAIT)
        except zmq.ZMQError:
            return False
        return True

    def wake(self) -> None:
        os.eventfd_write(self._wakeup.fileno(), 1)

    def run_once(self, timeout_s: float | None) -> bool:
        """Wait until something arrives, and pass it to its reader. Returns whether anything did."""
        if self._read_unchecked():
            timeout_s = 0
        elif timeout_s is not None and 0 < timeout_s < _EPOLL_RESOLUTION_S:
            self._timespec[1] = int(timeout_s * 1e9)
            if not _ppoll(self._pollfd, 1, self._timespec, None):
                return False
            timeout_s = 0
        ready = self._epoll.poll(timeout_s)
        for descriptor, _ in ready:
            if descriptor in self._sockets:
                self._unchecked[self._sockets[descriptor]] = None
            else:
                os.eventfd_read(descriptor)
        return self._read_unchecked() or bool(ready)

    def close(self) -> None:
        for socket in list(self._readers):
            self.drop(socket)
        self._epoll.close()

    def _read_unchecked(self) -> bool:
        messages = 0
        for socket in list(self._unchecked):
            for _ in range(BATCH_MESSAGES):
                if socket not in self._readers or not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                    self._unchecked.pop(socket, None)
                    break
                messages += 1
                self._readers[socket](socket.recv_multipart(_DONTWAIT))
        return messages > 0
