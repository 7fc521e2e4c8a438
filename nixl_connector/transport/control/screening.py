"""Tells what listens at an address, without giving it a message. No I/O.

vLLM's built-in connector listens on the same default port and the same kind of socket as a side channel
without a secret, and any message that it does not expect ends its listener for good. Their handshakes are
alike. What differs is that a side channel, of any release, hangs up as soon as an oversized frame is
announced. So this speaks ZeroMQ's protocol (ZMTP 3.0) as far as that announcement, and never sends the frame.
"""

from collections.abc import Generator
from enum import StrEnum

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.handoff.wire import MAX_FRAME_BYTES

HANG_UP_BYTES = 2 * MAX_FRAME_BYTES  # A side channel's limit. Earlier releases have the same.
HANG_UP_S = 3.0  # ZeroMQ's own thread does it, so a busy interpreter is no slower.

_GREETING_BYTES = 64
# The signature and the major version. Its padding is free, and line ends there make an HTTP server answer.
_OPENING = b"\xff" + b"\r\n\r\n".ljust(8, b"\0") + b"\x7f\x03"
_REST_OF_GREETING = b"\0NULL".ljust(_GREETING_BYTES - len(_OPENING), b"\0")
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
_IS_ROUTER = b"\x0bSocket-Type\0\0\0\x06ROUTER"
_COMMAND, _LONG_FRAME = b"\x04", b"\x02"


class Found(StrEnum):
    """Each value says why a caller got no further."""

    OPEN = f"it has no secret, but {SECRET_VARIABLE} is set here"
    LOCKED = f"it listens with a secret that {SECRET_VARIABLE} lacks here"
    BUILT_IN = "it is not this connector's side channel, but a ZeroMQ listener like the built-in connector's"
    HTTP = "it is an HTTP port, not a side channel"
    OTHER = "it is not a side channel"
    CLOSED = "it hung up before it had said what it is"


class Screening:
    """One connection's progress. `found` is what to conclude if the other end hangs up now."""

    def __init__(self) -> None:
        self.found = Found.CLOSED
        self.is_over = False
        self.has_begun = False
        self._received = b""
        self._steps = self._converse()
        self._due_at = float("inf")

    def receive(self, data: bytes, now: float) -> bytes:
        """Takes what came, and returns what to send. Empty data is the connection's start, or its end."""
        if self.has_begun and not data:
            self.is_over = True
            return b""
        self.has_begun = True
        self._received += data
        reply = next(self._steps, None)
        self.is_over = reply is None
        if self.found is Found.OPEN:
            self._due_at = now + HANG_UP_S
        return reply or b""

    def tick(self, now: float) -> None:
        if now >= self._due_at:
            self.found, self.is_over = Found.BUILT_IN, True

    def _converse(self) -> Generator[bytes, None, None]:
        # In steps, since a listener that hangs up drops what it has yet to send.
        yield _OPENING
        if not self._received.startswith(b"\xff"):
            self.found = Found.HTTP if self._received.startswith((b"HTTP/", b"<")) else Found.OTHER
            return
        greeting = yield from self._read(_GREETING_BYTES)
        if (mechanism := greeting[12:32].rstrip(b"\0")) != b"NULL":
            self.found = Found.LOCKED if mechanism == b"CURVE" else Found.OTHER
            return
        self.found = Found.OTHER  # A socket of another kind may hang up at once.
        yield _REST_OF_GREETING + _COMMAND + bytes([len(_READY)]) + _READY
        _, size = yield from self._read(2)
        if _IS_ROUTER in (yield from self._read(size)):
            self.found = Found.OPEN
            yield _LONG_FRAME + (HANG_UP_BYTES + 1).to_bytes(8)
            self.found = Found.OTHER  # A side channel has no more to say.

    def _read(self, count: int) -> Generator[bytes, None, bytes]:
        while len(self._received) < count:
            yield b""
        taken, self._received = self._received[:count], self._received[count:]
        return taken
