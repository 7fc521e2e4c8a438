"""The private connection between an engine's control thread and each of its workers.

Workers start first, so each listens. vLLM's own RPC carries its `WorkerEndpoint` to the control thread.
"""

import os
import secrets
from dataclasses import dataclass, field
from functools import cache

import zmq

from nixl_connector.handoff.wire import RankInfo
from nixl_connector.transport.reactor import Socket
from nixl_connector.trust import Address


@dataclass(frozen=True, slots=True)
class WorkerEndpoint:
    info: RankInfo
    address: Address
    process: str
    # CURVE's public key. It acts as a password: a client needs it, and only the control thread is told it.
    key: bytes = field(repr=False)


@cache
def _context_of(pid: int) -> tuple["zmq.Context[Socket]", str]:
    """This process's ZeroMQ context and a random id. Cached by pid, as a context does not survive a fork."""
    return zmq.Context(), secrets.token_hex(8)


def _socket(address: Address) -> Socket:
    socket = _context_of(os.getpid())[0].socket(zmq.DEALER)
    # No high-water mark: no message may be dropped, and the limits on claims and asks bound the queue.
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.ipv6 = ":" in address.host
    return socket


def listen(info: RankInfo, host: str) -> tuple[Socket, WorkerEndpoint]:
    anywhere = Address(host, 0)
    socket, (public, secret) = _socket(anywhere), zmq.curve_keypair()
    socket.curve_server, socket.curve_secretkey = True, secret
    socket.bind(f"tcp://{anywhere}")
    address = Address(host, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))
    socket.bind(f"inproc://{public.hex()}")
    return socket, WorkerEndpoint(info, address, _context_of(os.getpid())[1], public)


def connect(endpoint: WorkerEndpoint) -> Socket:
    socket = _socket(endpoint.address)
    if endpoint.process == _context_of(os.getpid())[1]:
        socket.connect(f"inproc://{endpoint.key.hex()}")
    else:
        socket.curve_serverkey = endpoint.key
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(f"tcp://{endpoint.address}")
    return socket
