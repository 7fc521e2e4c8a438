"""A TCP port by which workers on any host can tell that this one lives, where NIXL's backend cannot.

The beacon sends each caller its token, and then nothing. A frozen process keeps the port and its connections,
and the kernel closes them when the process ends. Silence proves nothing, and neither does a reset, which a
firewall can send. The proof is a refused call, at an address that has given the token before.
"""

import secrets
import select
import socket
import threading
import time
from contextlib import suppress

from nixl_connector.handoff import wire
from nixl_connector.log import warn_once
from nixl_connector.trust import Address

MAX_CALLERS = 512
DIAL_S = 5.0
FIRST_PAUSE_S, MAX_PAUSE_S = 0.02, 5.0
# These keep a firewall from forgetting the connection, and end one whose other host has vanished.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}


class TcpBeacon:
    def __init__(self, ip: str) -> None:
        self._listener = socket.create_server((ip, 0), family=_family(ip))
        self._listener.setblocking(False)
        keep_alive(self._listener)  # Its connections inherit that.
        self.info = wire.Beacon(ip, self._listener.getsockname()[1], secrets.token_hex(16))
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="nixl-beacon", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread.
        self._thread.join()
        self._listener.close()

    def _serve(self) -> None:
        callers: dict[int, socket.socket] = {}
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        while not self._is_closed.is_set():
            for number, _ in poll.poll():
                if number in callers:  # It has hung up, or spoken, which no peer does.
                    poll.unregister(number)
                    callers.pop(number).close()
                elif caller := self._answer(has_room=len(callers) < MAX_CALLERS):
                    poll.register(caller, select.POLLIN)
                    callers[caller.fileno()] = caller
        for caller in callers.values():
            caller.close()

    def _answer(self, *, has_room: bool) -> socket.socket | None:
        try:
            caller, _ = self._listener.accept()
        except OSError:  # Perhaps for lack of file descriptors, which must not make this thread spin.
            self._is_closed.wait(FIRST_PAUSE_S)
            return None
        if has_room:
            with suppress(OSError):
                caller.sendall(self.info.token.encode())
                return caller
        caller.close()
        return None


class BeaconWatch:
    """Keeps a connection to a peer's beacon, on a thread that calls again as soon as it ends."""

    def __init__(self, beacon: wire.Beacon) -> None:
        self._address, self._token = Address(beacon.host, beacon.port), beacon.token.encode()
        self.has_answered = False
        self.out_at: float | None = None  # When a call was refused, after it had answered.
        self._connection: socket.socket | None = None  # Only once the token has come over it.
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        if self._address.ip is not None:  # A name could come to mean another host.
            threading.Thread(target=self._follow, name="nixl-beacon-watch", daemon=True).start()

    def is_in_doubt(self) -> bool:
        """Whether it has answered once, and is not connected now. This asks the kernel, which knows first."""
        with self._lock:
            return self.has_answered and (self._connection is None or _is_readable(self._connection, 0))

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._is_closed.set()
            if self._connection is not None:
                self._connection.shutdown(socket.SHUT_RDWR)

    def _follow(self) -> None:
        pause_s = 0.0
        while not self._is_closed.wait(pause_s):
            pause_s = min(max(2 * pause_s, FIRST_PAUSE_S), MAX_PAUSE_S)
            try:
                with socket.create_connection(self._address, DIAL_S) as connection:
                    if self._has_token(connection):
                        self._hold(connection)
                        pause_s = FIRST_PAUSE_S
            except ConnectionRefusedError:
                if self.has_answered:
                    self.out_at = time.monotonic()
                    return
            except OSError:
                pass
            if pause_s == MAX_PAUSE_S and not self.has_answered:
                warn_once(
                    f"A peer's worker does not answer at {self._address.host}, so its death would go "
                    "unnoticed. Set its VLLM_HOST_IP to an address at which this host can reach any TCP port."
                )

    def _has_token(self, connection: socket.socket) -> bool:
        keep_alive(connection)
        while not _is_readable(connection, DIAL_S):  # A frozen peer would queue up every further call.
            if self._is_closed.is_set():
                return False
        with connection.makefile("rb") as stream:
            return stream.read(len(self._token)) == self._token

    def _hold(self, connection: socket.socket) -> None:
        with self._lock:
            if self._is_closed.is_set():
                return
            self._connection, self.has_answered = connection, True
        _is_readable(connection, None)
        with self._lock:
            self._connection = None


def _is_readable(connection: socket.socket, timeout_s: float | None) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(None if timeout_s is None else timeout_s * 1000))


def keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET
