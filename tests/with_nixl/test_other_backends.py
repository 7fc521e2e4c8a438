"""What is done differently for LIBFABRIC. UCX stands in for it here, under that name."""

import os
import signal
from contextlib import closing
from unittest import mock

import pytest
import torch

from nixl_connector.config import read_settings
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.data.io import TransportError
from nixl_connector.handoff.data.writer import Writer
from nixl_connector.transport.worker import liveness
from nixl_connector.transport.worker.liveness import LivenessMonitor
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from nixl_connector.transport.worker.tcp_beacon import TcpBeacon
from tests.with_nixl.forks import PATIENT, Forks, hand_off, here, send
from tests.with_nixl.processes import results_of, spec, wait_for
from tests.with_nixl.test_liveness import is_writing, stall_writes, takes_source_for_gone

pytestmark = pytest.mark.slow
SETTINGS = read_settings({"backends": ["LIBFABRIC"]})


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    create = NixlAgent._create_backend
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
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


def test_a_dead_peer_is_sent_nothing_and_is_gone_once_its_bytes_are_in(agents, monkeypatch):
    ours, theirs = agents
    monitor = LivenessMonitor(ours, SETTINGS, receives=True)
    with closing(TcpBeacon("127.0.0.1")) as beacon:
        watched = monitor.watch(theirs.metadata(), beacon.info)
        watch, drain = watched.on_libfabric
        wait_for(lambda: watch.has_answered)
        ours.notify(watched.peer, b"hello")
        monkeypatch.setattr(liveness, "ADAPTER_S", 0)
        assert not monitor.is_gone(watched)
    with pytest.raises(TransportError, match="has died"):
        ours.notify(watched.peer, b"hello")
    wait_for(lambda: watch.out_at)
    with mock.patch.object(liveness, "ADAPTER_S", 3600):
        assert not monitor.is_gone(watched)
    with mock.patch.object(drain, "is_over", return_value=False):
        assert not monitor.is_gone(watched)
    assert monitor.is_gone(watched)
    monitor.forget(watched)
    assert not ours.watches


@pytest.mark.parametrize("backends", [["LIBFABRIC"], ["LIBFABRIC", "UCX"]], ids=["no beacon", "two backends"])
def test_a_peer_whose_death_cannot_be_proven_is_warned_of(monkeypatch, caplog, backends):
    monkeypatch.setattr(NixlAgent, "_create_backend", lambda *_: None)
    with closing(NixlAgent(settings := read_settings({"backends": backends}))) as ours:
        monitor = LivenessMonitor(ours, settings, receives=True)
        monkeypatch.setattr(ours, "connect", mock.Mock(side_effect=AssertionError))
        watched = monitor.watch(b"metadata", ours.beacon if len(backends) > 1 else None)
        assert not monitor.is_gone(watched) and "stays in quarantine" in caplog.text


def test_only_libfabric_opens_a_port(agents):
    with closing(NixlAgent(read_settings({}))) as on_ucx:
        assert on_ucx.beacon is None and agents[0].beacon.host == "127.0.0.1"


def stand_in_here():
    create = NixlAgent._create_backend
    NixlAgent._create_backend = lambda agent, _, settings: create(agent, "UCX", settings)
    liveness.ADAPTER_S = 0


def watches():
    return [
        (watch.has_answered, watch.is_in_doubt()) for watch in here.engine.agents[0]._nixl.watches.values()
    ]


def test_a_killed_sources_quarantine_ends_and_a_frozen_ones_does_not(tmp_path):
    with Forks(tmp_path, {"VLLM_HOST_IP": "127.0.0.1"}) as forks:
        source, target = engines = forks.new(), forks.new()
        for engine, receives in zip(engines, (False, True), strict=True):
            engine.call(stand_in_here)
            engine.start(spec(receives=receives, backends=["LIBFABRIC"], transfer_path="direct", **PATIENT))
        hand_off(source, target)
        wait_for(lambda: source.call(watches) == target.call(watches) == [(True, False)])
        source.call(stall_writes)
        send(source, target, seed=2)
        wait_for(lambda: target.state().is_moving and source.call(is_writing))

        os.kill(source.pid, signal.SIGSTOP)
        assert not target.call(takes_source_for_gone)
        source.kill()
        assert results_of(target, 1)[0].reason is Reason.PEER_LOST
        wait_for(lambda: not target.state().used_blocks)
