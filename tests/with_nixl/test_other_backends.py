"""What is done differently for LIBFABRIC. UCX stands in for it here, under that name."""

from contextlib import closing

import pytest
import torch

from nixl_connector.config import read_settings
from nixl_connector.handoff.data.io import TransportError
from nixl_connector.handoff.data.writer import Writer
from nixl_connector.transport.worker import beacon
from nixl_connector.transport.worker.liveness import LivenessMonitor
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from tests.with_nixl.forks import hand_off
from tests.with_nixl.processes import spec, wait_for

pytestmark = pytest.mark.slow
SETTINGS = read_settings({"backends": ["LIBFABRIC"]})


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    create = NixlAgent._create_backend
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(
        NixlAgent, "_create_backend", lambda agent, _, settings: create(agent, "UCX", settings)
    )


@pytest.fixture
def agents():
    with closing(NixlAgent(SETTINGS)) as ours, closing(NixlAgent(SETTINGS)) as theirs:
        yield ours, theirs


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_the_target_confirms_each_write(engine_here, monkeypatch, path):
    take, receipts = Writer.take_receipt, []
    monkeypatch.setattr(Writer, "take_receipt", lambda *call: (receipts.append(call[1]), take(*call)))
    source, target = (
        engine_here(spec(receives=role, backends=["LIBFABRIC"], transfer_path=path)) for role in (False, True)
    )
    hand_off(source, target, tokens=300)
    assert len(receipts) > 1
    assert sorted(receipt.piece for receipt in receipts) == list(range(len(receipts)))


def test_every_write_carries_a_notification(agents):
    ours, theirs = agents
    areas = [agent.register([torch.zeros(8, dtype=torch.uint8)])[0] for agent in agents]
    write = ours.write_area(ours.connect(theirs.metadata()), *areas, b"")
    wait_for(lambda: ours.is_done(write))
    assert wait_for(theirs.take_notifications) == [b"?"]


def test_a_dead_peer_on_this_host_is_sent_nothing_and_yet_not_taken_for_gone(agents, caplog):
    ours, theirs = agents
    monitor = LivenessMonitor(ours, SETTINGS, receives=True)
    with beacon.new_beacon() as lit:
        beacon.light_beacon(lit, theirs.metadata())
        peer, watched = ours.connect(theirs.metadata()), monitor.watch(theirs.metadata())
        ours.notify(peer, b"hello")
    with pytest.raises(TransportError, match="has died"):
        ours.notify(peer, b"hello")
    assert not monitor.is_gone(watched) and "stays in quarantine" in caplog.text
