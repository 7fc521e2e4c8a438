"""What does and does not prove a death on LIBFABRIC, on real sockets."""

import itertools
import socket
import struct
import time
from contextlib import ExitStack, closing, suppress

import pytest
from msgspec.structs import replace

from nixl_connector.handoff.wire import Beacon
from nixl_connector.transport.worker import tcp_beacon
from nixl_connector.transport.worker.drain import Drain
from nixl_connector.transport.worker.tcp_beacon import BeaconWatch, TcpBeacon

HOST, OTHER_HOST = "127.0.0.1", "127.0.0.2"
TOKEN = "token"
seconds = itertools.count()  # The time that a `Drain` is told.


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield lambda opened: stack.enter_context(closing(opened))


@pytest.fixture
def listener(keep):
    listener = keep(socket.create_server((HOST, 0)))
    listener.settimeout(60)
    return listener


def test_a_beacon_that_closes_is_in_doubt_at_once_and_then_out(keep):
    with closing(TcpBeacon(HOST)) as beacon:
        watch = keep(BeaconWatch(beacon.info))
        wait_for(lambda: watch.has_answered)
        assert not watch.is_in_doubt() and watch.out_at is None
    assert watch.is_in_doubt()
    wait_for(lambda: watch.out_at)


def test_a_reset_and_silence_prove_nothing(keep, listener):
    watch = keep(BeaconWatch(Beacon(*listener.getsockname(), TOKEN)))
    with listener.accept()[0] as first:
        first.sendall(TOKEN.encode())
        wait_for(lambda: watch.has_answered)
        first.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    second = keep(listener.accept()[0])
    assert watch.is_in_doubt() and watch.out_at is None
    second.sendall(TOKEN.encode())
    wait_for(lambda: not watch.is_in_doubt())


def test_another_process_at_that_address_proves_nothing_by_ending(keep, monkeypatch):
    warnings = []
    monkeypatch.setattr(tcp_beacon, "MAX_PAUSE_S", tcp_beacon.FIRST_PAUSE_S)
    monkeypatch.setattr(tcp_beacon, "warn_once", warnings.append)
    with closing(TcpBeacon(HOST)) as stranger:
        watch = keep(BeaconWatch(replace(stranger.info, token="x" * len(stranger.info.token))))
        wait_for(lambda: warnings)
    calls = len(warnings)
    wait_for(lambda: len(warnings) > calls + 1)
    assert watch.out_at is None and not watch.is_in_doubt() and "VLLM_HOST_IP" in warnings[0]


def test_callers_are_limited_and_one_that_leaves_makes_room(keep, monkeypatch):
    monkeypatch.setattr(tcp_beacon, "MAX_CALLERS", 1)
    beacon = keep(TcpBeacon(HOST)).info
    first = keep(BeaconWatch(beacon))
    wait_for(lambda: first.has_answered)
    assert keep(socket.create_connection((beacon.host, beacon.port), 60)).recv(64) == b""
    first.close()
    second = keep(BeaconWatch(beacon))
    wait_for(lambda: second.has_answered)


def metadata(host, port):
    """With a `sockaddr_in`, as libfabric names an endpoint."""
    return b"before" + struct.pack("=H", socket.AF_INET) + struct.pack("!H", port) + socket.inet_aton(host)


def link(keep, listener, host=OTHER_HOST):
    caller = keep(socket.create_connection(listener.getsockname(), source_address=(host, 0)))
    return caller, keep(listener.accept()[0])


@pytest.mark.parametrize("dialled_by", ["them", "us"])
def test_a_closed_socket_that_is_still_sending_has_not_drained(keep, listener, dialled_by):
    caller, called = link(keep, listener)
    ends = [(called, metadata(*listener.getsockname())), (caller, metadata(OTHER_HOST, 1))]
    (ours, our_metadata), (theirs, their_metadata) = ends if dialled_by == "them" else ends[::-1]
    theirs.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            theirs.send(bytes(2**16))
    theirs.close()

    drain = Drain(our_metadata, their_metadata)
    assert not drain.is_over(next(seconds))
    assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) and ours.recv(2**16)
    ours.send(b"?")  # Only a reset can answer that.
    assert not drain.is_over(next(seconds))
    ours.close()
    assert drain.is_over(next(seconds))


def test_a_live_neighbour_is_cleared_by_acknowledging_new_bytes(keep, listener):
    _, neighbours = link(keep, listener)
    neighbours.send(b"earlier")
    link(keep, listener, "127.0.0.3")  # Another host's does not count, and neither does another port's.
    link(keep, keep(socket.create_server((HOST, 0))))
    drain = Drain(metadata(*listener.getsockname()), metadata(OTHER_HOST, 1))
    assert not drain.is_over(next(seconds)) and not drain.is_over(next(seconds))
    neighbours.send(b"new")
    wait_for(lambda: drain.is_over(next(seconds)))
