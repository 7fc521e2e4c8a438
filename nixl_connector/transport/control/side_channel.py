"""The side channel between engines: ZeroMQ, with CURVE keys derived from the shared secret."""

import errno
import hmac
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from nixl_connector import hosts
from nixl_connector.config import HOST_VARIABLE, PORT_VARIABLE
from nixl_connector.errors import SetupError
from nixl_connector.handoff.wire import MAX_ASKS, MAX_CLAIMS, MAX_FRAME_BYTES, MAX_PEERS
from nixl_connector.transport.control.address import SideChannelConfig
from nixl_connector.transport.control.screening import HANG_UP_BYTES, Found, Screening
from nixl_connector.transport.reactor import Reactor, Socket
from nixl_connector.trust import Address, Trust, derive_key

MAX_UNREAD_MESSAGES = 64  # From one peer. Beyond that, TCP holds it back.
MAX_UNSENT_MESSAGES = 2 * (MAX_ASKS + MAX_CLAIMS)  # To one peer. Beyond that, they are dropped.
HANDSHAKE_MS = 5000
LINGER_MS = 200
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Listener(Protocol):
    def from_target(self, route: bytes, frame: bytes) -> None: ...

    def from_source(self, address: Address, frame: bytes) -> None: ...

    def lost(self, address: Address, detail: str) -> None: ...

    def dropped(self, why: str) -> None: ...


class _KeyPair(NamedTuple):
    public: bytes
    secret: bytes

    @classmethod
    def derive(cls, secret: bytes, role: str) -> "_KeyPair":
        key = z85.encode(derive_key(secret, f"curve {role}"))
        return cls(zmq.curve_public(key), key)


@dataclass(slots=True)
class _Dial:
    socket: Socket
    monitor: Socket
    secret_index: int
    ipv6: bool
    screening: Screening | None  # If there is one, the socket is plain TCP, and carries no message.
    dialled_at: float = field(default_factory=time.monotonic)
    is_accepted: bool = False  # Only for a screening.
    connected: bool = False
    # What was sent before a handshake succeeded, to be sent again on the next connection.
    early: deque[bytes] = field(default_factory=lambda: deque(maxlen=MAX_UNSENT_MESSAGES))

    @property
    def is_overdue(self) -> bool:
        """Whether either end may have given up waiting for the handshake."""
        return time.monotonic() >= self.dialled_at + HANDSHAKE_MS / 1000


class SideChannel:
    def __init__(self, reactor: Reactor, where: SideChannelConfig, trust: Trust, listener: Listener) -> None:
        self._reactor, self._listener = reactor, listener
        self._keys = [(_KeyPair.derive(s, "source"), _KeyPair.derive(s, "target")) for s in trust.secrets]
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 4 * MAX_PEERS)
        self._dials: dict[Address, _Dial] = {}
        self._handshakes_since: deque[float] = deque()  # When each caller's unfinished handshake began.
        self._server = self._socket(zmq.ROUTER)
        self._server.router_mandatory = True  # A send to a lost peer then fails, and can be counted.
        reactor.watch(self._server, self._read_target)
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | _HANDSHAKE_FAILED
        reactor.watch(self._server.get_monitor_socket(events), self._read_caller)
        if self._keys:
            self._server.curve_server, self._server.curve_secretkey = True, self._keys[0][0].secret
            zap = self._context.socket(zmq.REP)
            zap.bind("inproc://zeromq.zap.01")
            reactor.watch(zap, partial(self._authenticate, zap))
        try:
            self.address = self._bind(where)
        except SetupError:
            self.close()
            raise

    def to_target(self, route: bytes, frame: bytes) -> bool:
        return self._reactor.send(self._server, route, frame)

    def to_source(self, address: Address, frame: bytes) -> bool:
        try:
            # CURVE lets no message reach a stranger. Without it, the listener is screened first.
            dial = self._dials.get(address) or self._dial(address, secret_index=0, screens=not self._keys)
        except zmq.ZMQError:  # Out of descriptors, or a name that ZeroMQ will not take.
            return False
        if not dial.connected:
            dial.early.append(frame)
        return dial.screening is not None or self._reactor.send(dial.socket, frame)

    def hang_up(self, address: Address) -> None:
        if (dial := self._dials.pop(address, None)) is not None:
            dial.socket.disable_monitor()
            self._reactor.drop(dial.monitor)
            self._reactor.drop(dial.socket, LINGER_MS if dial.connected else 0)

    def tick(self, now: float) -> None:
        if any(dial.screening is not None for dial in self._dials.values()):
            self._reactor.run_once(0)  # This thread may have been held up, with a peer's hang-up unread.
        for address, dial in list(self._dials.items()):
            if dial.screening is not None:
                dial.screening.tick(now)
                self._end_screening_if_over(address, dial, dial.screening)
        # Overdue handshakes count as dropped. ZeroMQ reports nothing for a caller of another protocol.
        while self._handshakes_since and now > self._handshakes_since[0] + HANDSHAKE_MS / 1000 + 1:
            self._handshakes_since.popleft()
            self._listener.dropped("handshake")

    def close(self) -> None:
        """Close the channel and the reactor, since ZeroMQ's context cannot end while it has open sockets."""
        self._reactor.close()
        self._context.destroy(linger=0)

    def _socket(self, kind: int) -> Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.handshake_ivl = 0, HANDSHAKE_MS
        socket.rcvhwm, socket.sndhwm = MAX_UNREAD_MESSAGES, MAX_UNSENT_MESSAGES
        socket.maxmsgsize = HANG_UP_BYTES  # Above this ZeroMQ hangs up, and we cannot count it.
        return socket

    def _bind(self, where: SideChannelConfig) -> Address:
        bind = where.bind
        try:
            bind = Address(hosts.own_address(bind.host), bind.port)  # To ZeroMQ a name is an interface's.
            self._server.ipv6 = ":" in bind.host
            if not bind.port:
                return Address(where.advertised.host, self._bind_any_port(bind))
            self._server.bind(f"tcp://{bind}")
        except (zmq.ZMQError, OSError) as error:
            if error.errno == errno.EADDRINUSE and where.port_is_default:
                return Address(where.advertised.host, self._bind_any_port(bind))
            remedy = (
                f"Give each engine on this host its own {PORT_VARIABLE}; DP ranks add their rank to it."
                if error.errno == errno.EADDRINUSE
                else f"Set {HOST_VARIABLE} to an address of this host, or set side_channel_bind to one."
            )
            raise SetupError(f"Cannot listen on {where.bind}: {error.strerror}. {remedy}") from None
        return where.advertised

    def _bind_any_port(self, bind: Address) -> int:
        self._server.bind(f"tcp://{bind._replace(port=0)}")
        return int(self._server.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _authenticate(self, zap: Socket, request: list[bytes]) -> None:
        """Answer a ZAP request, ZeroMQ's authentication call. Its last frame is the client's public key."""
        expected = z85.decode(self._keys[0][1].public)
        verdict = b"200" if hmac.compare_digest(request[-1], expected) else b"400"
        self._reactor.send(zap, b"1.0", request[1], verdict, b"", b"", b"")

    def _dial(self, address: Address, secret_index: int, *, screens: bool, ipv6: bool = False) -> _Dial:
        socket = self._socket(zmq.STREAM if screens else zmq.DEALER)
        socket.ipv6 = ipv6 = ipv6 or ":" in address.host
        if self._keys and not screens:
            server, client = self._keys[secret_index]
            socket.curve_serverkey = server.public
            socket.curve_publickey, socket.curve_secretkey = client
        events = zmq.EVENT_CONNECTED if screens else zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        monitor = socket.get_monitor_socket(events | zmq.EVENT_CONNECT_RETRIED)
        screening = Screening() if screens else None
        dial = self._dials[address] = _Dial(socket, monitor, secret_index, ipv6, screening)
        if screening is None:
            self._reactor.watch(socket, partial(self._read_source, address))
        else:
            self._reactor.watch(socket, partial(self._read_screened, address, dial, screening))
        self._reactor.watch(dial.monitor, partial(self._read_event, address, dial))
        socket.connect(f"tcp://{address}")
        return dial

    def _read_event(self, address: Address, dial: _Dial, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            dial.connected = True
            dial.early.clear()
            return
        if event == zmq.EVENT_CONNECTED or dial.is_accepted:
            # A screening hears of the end through its own socket, after the last bytes.
            dial.is_accepted = True
            return
        # Do not let ZeroMQ reconnect: it would deliver the queued messages to whichever engine comes next.
        self.hang_up(address)
        if dial.connected:
            self._listener.lost(address, "it closed the connection")
        elif event == zmq.EVENT_CONNECT_RETRIED and address.ip is None and not dial.ipv6:
            # ZeroMQ tries one address of a name. Listeners prefer IPv4, so that has come first.
            self._dial_again(address, dial, dial.secret_index, ipv6=True, screens=dial.screening is not None)
        elif event == zmq.EVENT_CONNECT_RETRIED:
            self._listener.lost(address, "nothing accepts connections there")
        elif dial.is_overdue:
            # Its kernel accepts, and its process is frozen. That is silence, for the caller to time out.
            self._dial_again(address, dial, dial.secret_index, screens=not self._keys)
        elif dial.secret_index + 1 < len(self._keys):
            self._dial_again(address, dial, dial.secret_index + 1, screens=False)
        elif self._keys:  # ZeroMQ does not say why the handshake failed.
            self._dial_again(address, dial, dial.secret_index, screens=True)
        else:
            self._listener.lost(address, Found.CLOSED)

    def _read_screened(
        self, address: Address, dial: _Dial, screening: Screening, frames: list[bytes]
    ) -> None:
        route, data = frames
        if reply := screening.receive(data, time.monotonic()):
            self._reactor.send(dial.socket, route, reply)
        self._end_screening_if_over(address, dial, screening)

    def _end_screening_if_over(self, address: Address, dial: _Dial, screening: Screening) -> None:
        if not screening.is_over:
            return
        self.hang_up(address)
        if screening.found is Found.OPEN and not self._keys:
            self._dial_again(address, dial, 0, screens=False)
        elif screening.found in (Found.CLOSED, Found.OTHER) and dial.is_overdue:
            self._dial_again(address, dial, 0, screens=not self._keys)  # This process may have been frozen.
        else:
            self._listener.lost(address, screening.found)

    def _dial_again(
        self, address: Address, failed: _Dial, secret_index: int, *, screens: bool, ipv6: bool = False
    ) -> None:
        try:
            self._dial(address, secret_index, screens=screens, ipv6=ipv6 or failed.ipv6)
        except zmq.ZMQError:  # Out of descriptors.
            self._listener.lost(address, "it cannot be dialled")
            return
        for frame in failed.early:
            self.to_source(address, frame)

    def _read_caller(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        if event == zmq.EVENT_ACCEPTED:
            self._handshakes_since.append(time.monotonic())
        elif self._handshakes_since:  # The event does not name the caller, so only the count is right.
            self._handshakes_since.pop()
            if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._listener.dropped("handshake")

    def _read_target(self, frames: list[bytes]) -> None:
        if self._is_acceptable(frames[1:]):
            self._listener.from_target(*frames)

    def _read_source(self, address: Address, frames: list[bytes]) -> None:
        if self._is_acceptable(frames):
            self._listener.from_source(address, frames[0])

    def _is_acceptable(self, frames: list[bytes]) -> bool:
        if len(frames) != 1 or len(frames[0]) > MAX_FRAME_BYTES:
            self._listener.dropped("malformed" if len(frames) != 1 else "oversized")
            return False
        return True
