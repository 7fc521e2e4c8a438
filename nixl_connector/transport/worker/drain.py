"""Whether a dead worker's bytes can still arrive through libfabric's TCP connections. EFA has none.

A dead process's socket goes on sending what it holds. We cannot tell which connection from its host is that
one, so each must either end, or acknowledge new bytes of ours, which a closed socket answers with a reset.
"""

import fcntl
import os
import socket
import sys
import termios
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nixl_connector.transport.worker.tcp_beacon import keep_alive

LOOK_S = 0.5  # Each load in quarantine asks, and a look goes through all the files of this process.
_BYTES_ACKED = slice(120, 128)  # In Linux's `struct tcp_info`.


class Drain:
    """It finds the connections by the two NIXL metadata, which hold libfabric's addresses in binary."""

    def __init__(self, ours: bytes, theirs: bytes) -> None:
        self._ours, self._theirs = ours, theirs
        self._suspects: dict[int, int] | None = (
            None  # By inode, the bytes that we had sent at the first look.
        )
        self._look_at = 0.0

    def is_over(self, now: float) -> bool:
        """Call it only after the death."""
        if self._suspects != {} and now >= self._look_at:
            self._look_at = now + LOOK_S
            with suppress(OSError):
                self._suspects = dict(self._find() if self._suspects is None else _left_of(self._suspects))
        return self._suspects == {}

    def _find(self) -> Iterator[tuple[int, int]]:
        for inode, connection in _tcp_sockets():
            try:
                local, remote = _packed(connection.getsockname()), _packed(connection.getpeername())
            except OSError:  # It is not connected.
                continue
            if remote[1] in self._theirs and (_names(self._ours, *local) or _names(self._theirs, *remote)):
                keep_alive(connection)  # Or one whose reset was lost in an outage would never end.
                unacknowledged = _number(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
                yield inode, unacknowledged + _acknowledged_bytes(connection)


def _left_of(suspects: dict[int, int]) -> Iterator[tuple[int, int]]:
    for inode, connection in _tcp_sockets():
        if inode in suspects and _acknowledged_bytes(connection) <= suspects[inode]:
            yield inode, suspects[inode]


def _tcp_sockets() -> Iterator[tuple[int, socket.socket]]:
    """Duplicates of all that this process has. Raises OSError rather than miss one."""
    for path in Path("/proc/self/fd").iterdir():
        if not path.is_socket():
            continue
        try:
            # With this type, Python leaves the blocking mode alone, which the original shares.
            duplicate = socket.fromfd(int(path.name), socket.AF_INET6, socket.SOCK_NONBLOCK)
        except OSError:
            if path.is_socket():  # Otherwise its owner has just closed it.
                raise
            continue
        with duplicate:
            if duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                yield os.fstat(duplicate.fileno()).st_ino, duplicate


def _packed(address: tuple[str, int]) -> tuple[bytes, bytes]:
    ip, port = address[:2]
    return port.to_bytes(2, "big"), socket.inet_pton(socket.AF_INET6 if ":" in ip else socket.AF_INET, ip)


def _names(metadata: bytes, port: bytes, ip: bytes) -> bool:
    flow_label = b"" if len(ip) == 4 else bytes(4)
    return port + flow_label + ip in metadata


def _acknowledged_bytes(connection: socket.socket) -> int:
    return _number(
        connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)[_BYTES_ACKED]
    )


def _number(data: bytes) -> int:
    return int.from_bytes(data, sys.byteorder)
