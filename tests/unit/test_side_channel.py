"""The side channel over real sockets on loopback."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest
import zmq

from nixl_connector.handoff.wire import MAX_FRAME_BYTES
from nixl_connector.tools.host import free_port
from nixl_connector.transport.control import side_channel
from nixl_connector.transport.control.address import SideChannelConfig
from nixl_connector.transport.control.screening import HANG_UP_S, Found, Screening
from nixl_connector.transport.control.side_channel import SideChannel
from nixl_connector.transport.reactor import Reactor
from nixl_connector.trust import Address, Trust

OLD, NEW, OTHER = (
    b"the secret that is going out",
    b"the secret that is coming in",
    b"the secret of another fleet",
)


class End:
    def __init__(self, secrets, where):
        self.reactor, self.frames, self.losses, self.drops = Reactor(), [], [], []
        self.channel = SideChannel(self.reactor, where, Trust(secrets), self)
        self.address = self.channel.address

    def from_target(self, route, frame):
        self.frames.append(frame)
        self.channel.to_target(route, b"re: " + frame[:20])

    def from_source(self, address, frame):
        self.frames.append(frame)

    def lost(self, address, detail):
        self.losses.append(detail)

    def dropped(self, why):
        self.drops.append(why)


@pytest.fixture
def end():
    def end(*secrets, host="127.0.0.1", port=None, bind=None, port_is_default=False):
        address = Address(host, port or free_port())
        made = End(secrets, SideChannelConfig(address, address._replace(host=bind or host), port_is_default))
        stack.callback(made.channel.close)
        return made

    with ExitStack() as stack:
        yield end


def run_until(done, *ends):
    deadline = time.monotonic() + 10
    while not done():
        assert time.monotonic() < deadline
        for each in ends:
            each.reactor.run_once(0.002)


def greet(target, source):
    target.frames.clear()
    target.channel.to_source(source.address, b"hello")
    run_until(lambda: target.frames or target.losses, target, source)
    return target.frames or target.losses


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("secrets", [(), (OLD,)])
def test_a_message_and_its_answer(end, host, secrets):
    assert greet(end(*secrets), end(*secrets, host=host)) == [b"re: hello"]


def test_each_step_of_changing_the_secret_talks_to_the_next(end):
    steps = [(OLD,), (OLD, NEW), (NEW, OLD), (NEW,)]
    for before, after in pairwise(steps):
        assert greet(end(*before), end(*after)) == greet(end(*after), end(*before)) == [b"re: hello"]


@pytest.mark.parametrize(
    ("ours", "theirs"), [((OTHER,), (OLD,)), ((), (OLD,)), ((OLD,), ()), ((OTHER, NEW), (OLD,))]
)
def test_another_secret_gets_no_message_through(end, ours, theirs):
    target, source = end(*ours), end(*theirs)
    assert greet(target, source) == [Found.LOCKED if theirs else Found.OPEN]
    run_until(lambda: source.drops, source)
    assert (source.frames, set(source.drops)) == ([], {"handshake"})


@pytest.mark.parametrize("secrets", [(), (OLD,)])
@pytest.mark.parametrize(
    ("kind", "found"), [(zmq.ROUTER, Found.BUILT_IN), (zmq.PUB, Found.OTHER), (zmq.REP, Found.OTHER)]
)
def test_another_programs_socket_gets_no_message(end, secrets, kind, found):
    """The ROUTER is a stand-in for the built-in connector's. The tests of real engines have that one."""
    target = end(*secrets)
    with zmq.Context() as context, context.socket(kind) as theirs:
        address = Address("127.0.0.1", theirs.bind_to_random_port("tcp://127.0.0.1"))
        target.channel.to_source(address, b"hello")
        run_until(lambda: target.channel.tick(time.monotonic() + HANG_UP_S) or target.losses, target)
        assert target.losses == [found]
        assert not theirs.poll(100)


@pytest.mark.slow
def test_a_caller_that_is_held_up_does_not_take_a_side_channel_for_the_built_in_one(end):
    target, source = end(), end()
    target.channel.to_source(source.address, b"hello")
    screening = target.channel._dials[source.address].screening
    run_until(lambda: screening.found is Found.OPEN, target, source)
    time.sleep(HANG_UP_S)
    target.channel.tick(time.monotonic())
    assert target.losses == []
    run_until(lambda: source.frames, target, source)


@pytest.mark.parametrize("secrets", [(), (OLD,)])
def test_an_http_port_is_not_a_wrong_secret(end, secrets):
    """This server reads a whole line before it answers."""
    target = end(*secrets)
    with HTTPServer(("127.0.0.1", 0), Hasty) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        target.channel.to_source(Address(*server.server_address), b"hello")
        run_until(lambda: target.losses, target)
        server.shutdown()
    assert target.losses == [Found.HTTP]


class Hasty(BaseHTTPRequestHandler):
    timeout = 0.1  # It gives up on CURVE's greeting, which has no line end.


def test_screening_costs_a_side_channel_no_dropped_message_and_keeps_the_order(end):
    target, source, frames = end(), end(), [b"%d" % number for number in range(200)]
    for frame in frames:
        assert target.channel.to_source(source.address, frame)
    run_until(lambda: len(source.frames) == len(frames), target, source)
    source.channel.tick(time.monotonic() + 10)
    assert (source.frames, source.drops) == (frames, [])


@pytest.mark.parametrize(
    ("pieces", "found"),
    [
        ([], Found.CLOSED),
        ([b"SSH-2.0"], Found.OTHER),
        ([b"\xff", b"\0" * 11, b"CURVE", b"\0" * 47], Found.LOCKED),
    ],
)
def test_screening_reads_an_answer_in_any_pieces(pieces, found):
    screening = Screening()
    for piece in [b"", *pieces, b""]:
        if not screening.is_over:
            screening.receive(piece, now=0)
    assert screening.is_over and screening.found is found


def test_with_a_secret_no_message_is_readable_on_the_way(end):
    target, source, seen = end(OLD), end(OLD), bytearray()
    with socket.create_server(("127.0.0.1", 0)) as relay, socket.create_connection(source.address) as onward:
        target.channel.to_source(Address(*relay.getsockname()), b"a message in plain words")
        inward = relay.accept()[0]

        def pass_on():
            for this, that in ((inward, onward), (onward, inward)):
                try:
                    data = this.recv(65536, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    continue
                seen.extend(data)
                that.sendall(data)
            return target.frames

        with inward:
            run_until(pass_on, target, source)
    assert source.frames == [b"a message in plain words"]
    assert b"a message" not in seen


def test_strays_are_dropped_and_counted_and_others_still_get_through(end):
    source = end()
    with zmq.Context() as context, context.socket(zmq.DEALER) as stray:
        stray.connect(f"tcp://{source.address}")
        stray.send_multipart([b"two", b"frames"])
        stray.send(bytes(MAX_FRAME_BYTES + 1))
        with socket.create_connection(source.address), socket.create_connection(source.address) as browser:
            browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
            browser.close()
            run_until(lambda: len(source.drops) >= 2, source)
            assert greet(end(), source) == [b"re: hello"]
    assert {"malformed", "oversized"} <= set(source.drops)


def test_another_protocol_is_counted_once_its_time_for_a_handshake_is_up(end):
    source = end(OLD)
    with socket.create_connection(source.address) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert greet(end(OLD), source) == [b"re: hello"]
    source.channel.tick(time.monotonic() + 10)
    assert source.drops == ["handshake"]


def test_a_peer_that_is_not_there_or_leaves_is_reported(end):
    target, source = end(), end()
    target.channel.to_source(Address("127.0.0.1", free_port()), b"hello")
    run_until(lambda: target.losses, target)
    assert target.losses.pop() == "nothing accepts connections there"
    greet(target, source)
    source.channel.close()
    run_until(lambda: target.losses, target)
    assert target.losses == ["it closed the connection"]


@pytest.mark.parametrize("secrets", [(), (OLD,)])
def test_a_frozen_peer_is_silent_and_not_one_with_another_secret(end, monkeypatch, secrets):
    monkeypatch.setattr(side_channel, "HANDSHAKE_MS", 100)
    target = end(*secrets)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        address, until = Address(*frozen.getsockname()), time.monotonic() + 0.5
        target.channel.to_source(address, b"hello")
        run_until(lambda: time.monotonic() > until, target)
        target.channel.tick(until + 60)
        assert target.losses == []


@pytest.mark.parametrize("ip", ["127.0.0.1", "::1"])
def test_a_name_of_either_family(tmp_path, ip):
    """In namespaces of its own, where a made-up name can be in /etc/hosts."""
    (tmp_path / "hosts").write_text(f"{ip} engine.test\n")
    script = """if True:
        from tests.unit.test_side_channel import *
        named, plain = Address("engine.test", 5600), Address("127.0.0.1", 5601)
        source, target = (End((OLD,), SideChannelConfig(at, at, False)) for at in (named, plain))
        print(greet(target, source))
        source.channel.close(), target.channel.close()
    """
    shell = 'mount --bind "$1" /etc/hosts && PATH=$PATH:/usr/sbin ip link set lo up && exec "$2" -c "$3"'
    command = ["unshare", "-rmn", "sh", "-c", shell, "sh", tmp_path / "hosts", sys.executable, script]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "[b're: hello']\n"


def test_engines_on_one_host_need_no_port_setting(end):
    first = end(port_is_default=True)
    second = end(port=first.address.port, port_is_default=True)
    assert second.address.port != first.address.port
    assert greet(first, second) == [b"re: hello"]
    assert greet(second, first) == [b"re: hello"]


def test_the_advertised_address_need_not_be_the_bound_one(end):
    source = end(host="127.0.0.2", bind="127.0.0.3")
    assert source.address.host == "127.0.0.2"
    source.address = source.address._replace(host="127.0.0.3")
    assert greet(end(), source) == [b"re: hello"]
