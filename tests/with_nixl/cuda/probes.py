"""What the tests call inside a process that runs on the stand-in."""

import ctypes
from unittest import mock

from nixl_connector.testing.model_less import engine
from tests.with_nixl.cuda import driver, stand_in
from tests.with_nixl.forks import start_engine


def start(spec, cache=None, afterwards=None):
    """The two say how torch allocates: see `stand_in.chunks`."""

    def agent(*args, **options):
        stand_in.chunks = afterwards
        return original(*args, **options)

    stand_in.chunks, original = cache, engine.WorkerAgent
    with mock.patch.object(engine, "WorkerAgent", agent):
        start_engine(spec, "cuda")


def counts():
    found = driver.counts()
    assert not found["misuses"]
    return found | {"device_bytes": stand_in.device_bytes()}


def take_calls():
    taken = list(stand_in.calls)
    del stand_in.calls[: len(taken)]
    return taken


def handle_types(address):
    allowed_handle_types, found = 14, ctypes.c_uint64()
    assert not driver.load().cuPointerGetAttribute(
        ctypes.byref(found), allowed_handle_types, ctypes.c_uint64(address)
    )
    return found.value
