"""The engines' side channel with blocking calls, for commands. The same secret and size limits apply."""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from nixl_connector.config import SECRET_VARIABLE, Settings, read_trust
from nixl_connector.errors import CommandError, SetupError
from nixl_connector.transport.control.address import SideChannelConfig
from nixl_connector.transport.control.side_channel import SideChannel
from nixl_connector.transport.reactor import Reactor
from nixl_connector.trust import Address, Trust

ANY_LOOPBACK_PORT = Address("127.0.0.1", 0)
TICK_S = 0.5


class NoAnswer(Exception):
    """The connection closed, could not be made, or stayed silent."""


def trust_for(where: Address, *, insecure: bool = False) -> Trust:
    """Read the secret from the environment. As for an engine, anything beyond loopback needs one."""
    try:
        trust = read_trust(Settings(), os.environ)
    except SetupError as error:
        raise CommandError(str(error)) from None
    if not (trust.secrets or where.is_loopback or insecure):
        raise CommandError(
            f"{where} is beyond loopback, but {SECRET_VARIABLE} is not set. "
            "Give both hosts the same value (`openssl rand -hex 32` makes one)."
        )
    return trust


class Channel:
    """Dials peers and waits for their frames. With `answer`, it also serves those who dial `listen`."""

    def __init__(
        self,
        trust: Trust,
        listen: Address = ANY_LOOPBACK_PORT,
        answer: Callable[[bytes, bytes], bytes] | None = None,
    ) -> None:
        self.reactor = Reactor()
        self._answer = answer
        self._received: dict[Address, deque[bytes | NoAnswer]] = {}
        self._sockets = SideChannel(
            self.reactor, SideChannelConfig(listen, listen, port_is_default=False), trust, self
        )
        self.address = self._sockets.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for peer in self._received:
            self._sockets.hang_up(peer)  # Unlike closing, this gives the last frames time to leave.
        self._sockets.close()

    def send(self, peer: Address, frame: bytes) -> None:
        self._received.setdefault(peer, deque())
        if not self._sockets.to_source(peer, frame):
            self.lost(peer, "it cannot be dialled")

    def wait(self, peer: Address, timeout_s: float) -> bool:
        """Wait until there is something to receive. Returns False if the time ran out first."""
        deadline = time.monotonic() + timeout_s
        while not self._received[peer] and (left_s := deadline - time.monotonic()) > 0:
            self.reactor.run_once(min(left_s, TICK_S))
            self._sockets.tick(time.monotonic())
        return bool(self._received[peer])

    def receive(self, peer: Address, timeout_s: float) -> bytes:
        if not self.wait(peer, timeout_s):
            self._sockets.hang_up(peer)  # Or a late answer would pass for that of the next question.
            raise NoAnswer(f"it did not answer within {timeout_s:g} s")
        if isinstance(found := self._received[peer].popleft(), NoAnswer):
            raise found
        return found

    def is_connected(self, route: bytes) -> bool:
        """Whether a caller is still there. Only a failed send can tell, so this sends an empty frame."""
        return self._sockets.to_target(route, b"")

    # What `SideChannel` calls.

    def from_target(self, route: bytes, frame: bytes) -> None:
        if self._answer is not None:
            self._sockets.to_target(route, self._answer(route, frame))

    def from_source(self, address: Address, frame: bytes) -> None:
        if frame:  # An empty one comes from `is_connected`.
            self._received[address].append(frame)

    def lost(self, address: Address, detail: str) -> None:
        self._received[address].append(NoAnswer(detail))

    def dropped(self, why: str) -> None:
        pass
