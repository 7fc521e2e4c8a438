"""What the fabric model charges for NIXL's calls, and the rules of NIXL that it keeps."""

from types import SimpleNamespace

import numpy as np
import pytest

from nixl_connector.tools.bench.fabric.constants import PRESETS
from nixl_connector.tools.bench.fabric.model.agents import Fabric
from nixl_connector.tools.bench.fabric.model.ledger import Kind
from nixl_connector.tools.bench.fabric.model.machines import Machines
from nixl_connector.transport.worker.nixl_agent import load_nixl

AREA_BYTES = 2**30


class Pair:
    """Two agents, on a copy of NIXL's module, so that this process keeps the real one."""

    def __init__(self, preset, kind=Kind.GPU, threads=0):
        machines = Machines(PRESETS[preset])
        self.clock, self.nixl = machines.clock, SimpleNamespace(**vars(load_nixl()))
        Fabric(self.clock, machines.constants, machines.memory, machines.wire, self.nixl, {}).install()
        self.source, self.target = self.nixl.nixlAgent("source", None), self.nixl.nixlAgent("target", None)
        self.source.createBackend("UCX", {"num_threads": str(threads)})
        self.addresses = []
        for agent in self.source, self.target:
            self.addresses.append(machines.memory.allocate(AREA_BYTES, kind, agent).data_ptr())
            agent.registerMem(self.nixl.nixlRegDList(None, [(self.addresses[-1], AREA_BYTES, 0, "")]))

    def connect(self):
        self.source.loadRemoteMD(self.target.getLocalMD())
        return self

    def lists(self, count, run_bytes):
        runs = [[(at + n * run_bytes, run_bytes, 0) for n in range(count)] for at in self.addresses]
        return [self.nixl.nixlXferDList(None, np.array(entries)) for entries in runs]

    def write(self, count, run_bytes, notification=b""):
        lists = self.lists(count, run_bytes)
        handle = self.source.createXferReq(self.nixl.NIXL_WRITE, *lists, "target", notification)
        self.posted_s = self.clock.now_s()
        self.source.postXferReq(handle)
        return handle

    def wait_ms(self, handle):
        while self.source.getXferStatus(handle) != self.nixl.NIXL_SUCCESS:
            self.clock.sleep(1e-5)
        return 1e3 * (self.clock.now_s() - self.posted_s)


@pytest.mark.parametrize(
    ("preset", "kind", "threads", "count", "run_bytes", "expected_ms"),
    [
        ("400g", Kind.GPU, 0, 1, 480_000_000, 10),
        ("400g", Kind.GPU, 0, 20_000, 8192, 7),
        ("nvlink", Kind.GPU, 4, 4000, 8192, 4),
        ("nvlink", Kind.GPU, 4, 1000, 8192, 4),  # Too few for the posting threads.
        ("tcp", Kind.PINNED, 0, 1, 117_500_000, 10),
        ("tcp", Kind.GPU, 0, 1, 10_000_000, 10),
    ],
)
def test_a_write_takes_the_longer_of_its_bytes_and_its_posting(
    preset, kind, threads, count, run_bytes, expected_ms
):
    pair = Pair(preset, kind, threads).connect()
    assert pair.wait_ms(pair.write(count, run_bytes)) == pytest.approx(expected_ms, rel=0.01)


def test_writes_share_the_link():
    pair = Pair("400g").connect()
    pair.write(1, 480_000_000)
    assert pair.wait_ms(pair.write(1, 480_000_000)) == pytest.approx(20, rel=0.01)


def test_a_writes_notification_needs_the_data_and_then_a_status_check():
    pair = Pair("400g").connect()
    handle = pair.write(1, 480_000_000, b"landed")
    assert pair.source.getXferStatus(handle) == pair.nixl.NIXL_IN_PROG
    pair.clock.sleep(1)
    assert pair.target.getNotifs({}) == {}
    for _ in range(2):
        pair.source.getXferStatus(handle)
    pair.clock.sleep(1)
    assert pair.target.getNotifs({}) == {"source": [b"landed"]}


def test_metadata_without_keys_carries_notifications_and_no_writes():
    pair = Pair("400g")
    pair.source.loadRemoteMD(pair.target.getLocalPartialMD(pair.nixl.nixlRegDList(None), True))
    pair.source.genNotif("target", b"hello")
    pair.clock.sleep(1)
    assert pair.target.getNotifs({}) == {"source": [b"hello"]}
    with pytest.raises(pair.nixl.nixlNotFoundError):
        pair.write(1, 8)


def test_prepared_descriptors_are_joined_only_where_both_sides_run_on():
    pair = Pair("400g").connect()
    local, remote = map(pair.source.prepXferDlist, ("", "target"), pair.lists(8, 4096))
    handle = pair.source.makeXferReq(pair.nixl.NIXL_READ, local, [0, 1, 2, 3], remote, [4, 5, 7, 6])
    telemetry = pair.source.getXferTelemetry(handle)
    assert (telemetry.descCount, telemetry.totalBytes) == (3, 4 * 4096)
