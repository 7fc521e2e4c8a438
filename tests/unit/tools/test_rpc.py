"""Calls between two threads, over loopback."""

import threading
from contextlib import ExitStack, suppress

import pytest

from nixl_connector.handoff.wire import MAX_FRAME_BYTES
from nixl_connector.tools import rpc
from nixl_connector.tools.channel import ANY_LOOPBACK_PORT, Channel, NoAnswer
from nixl_connector.trust import Address, Trust

TRUST = Trust((b"a secret for tests alone",))


class Example(rpc.Service):
    def __init__(self):
        self.cleaned_up, self.may_answer, self.trouble = threading.Event(), threading.Event(), None

    def work(self):
        trouble, self.trouble = self.trouble, None
        if trouble is not None:
            raise trouble
        return False

    def show(self, address: Address) -> str:
        return str(address)

    def zeros(self, count: int) -> bytes:
        return bytes(count)

    def break_down(self) -> None:
        self.trouble = ValueError("the engine broke")

    def stall(self) -> None:
        self.may_answer.wait(10)


@pytest.fixture
def service():
    return Example()


@pytest.fixture
def address(service, monkeypatch):
    def serve():
        with suppress(SystemExit):
            listener.serve(service, service.cleaned_up.set)

    monkeypatch.setattr(rpc, "CALLER_CHECK_S", 0.01)
    listener = rpc.Listener(ANY_LOOPBACK_PORT, TRUST, "example")
    (thread := threading.Thread(target=serve, daemon=True)).start()
    yield listener.channel.address
    service.may_answer.set()
    service.trouble = SystemExit()
    thread.join(10)
    assert not thread.is_alive()


@pytest.fixture
def connect(address):
    def connect(trust=TRUST, command="example", timeout_s=10):
        return rpc.Remote(stack.enter_context(Channel(trust)), address, command, timeout_s)

    with ExitStack() as stack:
        yield connect


def test_arguments_arrive_as_their_annotated_types(connect):
    assert connect().call("show", Address("::1", 7)) == "[::1]:7"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("zeros", "three"), "Expected `int`, got `str`"),
        (("zeros", -1), "ValueError: negative count"),
        (("__init__",), "it has no method '__init__'"),
        (("trouble",), "it has no method 'trouble'"),
        (("zeros", MAX_FRAME_BYTES), "above the limit"),
        (("show", "x" * MAX_FRAME_BYTES), "above the limit"),
    ],
)
def test_a_call_that_fails_says_why_and_the_next_one_works(connect, call, message):
    remote = connect()
    with pytest.raises(rpc.RemoteError, match=message):
        remote.call(*call)
    assert remote.call("zeros", 1) == b"\0"


def test_a_failure_between_calls_answers_the_next_call(connect, service):
    remote = connect()
    remote.call("break_down")
    with pytest.raises(rpc.RemoteError, match="ValueError: the engine broke"):
        for _ in range(100):  # Calls in quick succession may leave no time for work between them.
            remote.call("zeros", 1)


def test_a_silent_listener_times_out(connect):
    with pytest.raises(NoAnswer, match=r"did not answer within 0\.1 s"):
        connect(timeout_s=0.1).call("stall")


def test_another_secret_or_command_is_refused_and_takes_nothing_over(connect):
    remote = connect()
    with pytest.raises(NoAnswer, match="a secret that NIXL_CONNECTOR_SECRET lacks"):
        connect(trust=Trust((b"the secret of another fleet",)))
    with pytest.raises(rpc.RemoteError, match="it runs `example` of nixl-connector"):
        connect(command="bench")
    assert remote.call("zeros", 0) == b""


def test_a_new_caller_takes_over(connect, service):
    first = connect()
    assert not service.cleaned_up.is_set()
    connect()
    assert service.cleaned_up.is_set()
    with pytest.raises(rpc.RemoteError, match="another run has taken this listener over"):
        first.call("zeros", 1)


def test_a_caller_is_cleaned_up_after_only_once_it_has_gone(address, service):
    with Channel(TRUST) as channel:
        remote = rpc.Remote(channel, address, "example")
        assert not service.cleaned_up.wait(0.1)
        assert remote.call("zeros", 0) == b""
    assert service.cleaned_up.wait(10)
