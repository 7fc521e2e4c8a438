"""Many peers, sick peers and departed peers, over real NIXL."""

import itertools
import os
import threading
from contextlib import contextmanager
from unittest import mock

import pytest

from nixl_connector.metrics import Metric
from nixl_connector.testing.model_less.records import Request
from nixl_connector.testing.shapes import Attention, Deployment
from nixl_connector.transport.worker import probe
from nixl_connector.values import MIB
from tests.with_nixl.processes import results_of, spec, wait_for

pytestmark = pytest.mark.slow

# Nothing that these tests wait for can come from a timeout.
PATIENT = {"kv_load_timeout": 3600, "kv_lease_duration": 3600}
_seeds = itertools.count(1)


def send(source, target, tokens=40):
    seed = next(_seeds)
    request = Request(str(seed), seed, tokens)
    target.load(request, source.prefill(request, tokens))


def assert_loaded(target, count=1, tokens=40):
    found = [(result.tokens, result.wrong_bytes, result.reason) for result in results_of(target, count)]
    assert found == [(tokens - 1, 0, None)] * count


def pair_both_ways(center, peers):
    for peer in peers:
        send(peer, center)
        send(center, peer)
    assert_loaded(center, len(peers))
    for peer in peers:
        assert_loaded(peer)


def serve_all(center, sources, targets):
    """A few at a time, as the peers share one interpreter."""
    for at in range(0, len(sources), 5):
        for source, target in zip(sources[at : at + 5], targets[at : at + 5], strict=True):
            send(source, center)
            send(center, target)
        assert_loaded(center, 5)
        for target in targets[at : at + 5]:
            assert_loaded(target)


def have_claimed(agent):
    return sum(len(link.queue) >= 3 for link in list(agent._writer.links.values()))


@contextmanager
def about_to_move(center, peers, tokens):
    """Starts a load in each direction with each peer. The first byte moves only when the block is left."""
    (agent,), controller = center.agents, center.control_thread.controller
    with mock.patch.object(agent._writer, "_start_piece", return_value=False):
        for peer in peers:
            send(center, peer, tokens)
        wait_for(lambda: have_claimed(agent) == len(peers))
        with mock.patch.object(agent, "fence") as fences:
            for peer in peers:
                send(peer, center, tokens)
        center.control_thread.writes()  # It has opened every ask, so none can be missing from the next look.
        wait_for(lambda: all(ask.admitted for ask in list(controller.as_target.asks.values())))
        wait_for(lambda: len(controller.as_target.asks) == len(peers))
        yield
    for call in fences.call_args_list:
        agent.fence(*call.args)
    wait_for(lambda: len(center.control_thread.writes().incoming) == len(peers))


def test_256_peers_are_served_while_some_are_frozen(process, engine_here):
    well, sick = process(), process()
    center = engine_here(
        spec(receives=True, deployment=Deployment(num_blocks=2048), staging_bytes="256MiB", **PATIENT)
    )
    frozen = [sick.start(spec(receives=True, transfer_path="staged", **PATIENT)) for _ in range(6)]
    healthy = [[well.start(spec(receives=role, **PATIENT)) for _ in range(125)] for role in (False, True)]
    pair_both_ways(center, frozen)

    with about_to_move(center, frozen, tokens=300):
        sick.freeze()
    serve_all(center, *healthy)
    wait_for(lambda: center.state().metric(Metric.PEERS) == {"source": 6 + 125, "target": 6 + 125})
    assert len((writes := center.control_thread.writes()).incoming) == 6 and writes.outgoing

    sick.thaw()
    assert_loaded(center, 6, tokens=300)
    for peer in frozen:
        assert_loaded(peer, tokens=300)
    wait_for(lambda: not center.state().used_blocks)
    assert center.state(audit=True).stray_bytes == 0


def test_frozen_targets_cannot_keep_every_send_slot(process, engine_here):
    sick = process()
    center = engine_here(
        spec(receives=False, deployment=Deployment(num_blocks=512), transfer_path="host", **PATIENT)
    )
    healthy = engine_here(spec(receives=True, **PATIENT))
    frozen = [sick.start(spec(receives=True, transfer_path="staged", **PATIENT)) for _ in range(16)]
    for peer in frozen:
        send(center, peer)
        assert_loaded(peer)
    (agent,) = center.agents
    with mock.patch.object(agent._writer, "_start_piece", return_value=False):
        for peer in frozen:
            send(center, peer, tokens=300)
        wait_for(lambda: have_claimed(agent) == 16)
        sick.freeze()
    agent.fence([])
    wait_for(lambda: not agent._staging.to_send.usual.free)

    send(center, healthy)
    assert_loaded(healthy)

    sick.thaw()  # Their slots have carried another prompt since.
    for peer in frozen:
        assert_loaded(peer, tokens=300)


def traces_of_peers(engine):
    (agent,), controller = engine.agents, engine.control_thread.controller
    tables = {
        "sources": controller.as_target.sources,
        "targets": controller.as_source.targets,
        "asks": controller.as_target.asks,
        "leases": controller.as_source.leases,
        "dials": engine.control_thread._loop.channel._dials,
        "links": [*agent._writer.links, *agent._loader.feeds, *agent._watched],
        "tasks": agent._tasks,
        "agents": agent._nixl._users,
        "transfers": agent._nixl._transfers,
    }
    return {name for name, table in tables.items() if len(table)}


def open_files():
    return len(os.listdir("/proc/self/fd"))


def known_to_nixl(agent, names):
    nothing = agent._nixl.nixlXferDList(agent._nixl.DRAM_SEG)
    return [name for name in names if agent._agent.checkRemoteMD(name, nothing) == agent._nixl.NIXL_SUCCESS]


def test_peers_that_are_killed_in_mid_write_leave_nothing_behind(process, engine_here, monkeypatch):
    monkeypatch.setattr("nixl_connector.handoff.control.source.SILENCE_S", 3)
    others = process()
    center = engine_here(spec(receives=True, deployment=Deployment(num_blocks=256), kv_lease_duration=3))
    peers = [others.start(spec(receives=True, transfer_path="staged")) for _ in range(4)]
    agent, files = center.agents[0]._nixl, open_files()
    pair_both_ways(center, peers)
    names = list(agent._users)
    assert len(known_to_nixl(agent, names)) == 4 and open_files() > files

    with about_to_move(center, peers[:2], tokens=300):  # The other two are idle.
        others.freeze()
    others.server.process.kill()
    wait_for(lambda: not traces_of_peers(center) and not center.state().used_blocks)
    wait_for(lambda: open_files() <= files and not known_to_nixl(agent, names))
    wait_for(lambda: center.state().metric(Metric.PEERS) == {"source": 0, "target": 0})


def test_peers_that_freeze_when_idle_or_at_first_contact_are_forgotten(process, engine_here, monkeypatch):
    for module in ("source", "watchdog"):
        monkeypatch.setattr(f"nixl_connector.handoff.control.{module}.SILENCE_S", 2)
    others = process()
    center = engine_here(spec(receives=True, kv_lease_duration=2, kv_load_timeout=4))
    idle, new = (others.start(spec(receives=True)) for _ in range(2))
    pair_both_ways(center, [idle])
    measure, asked = probe.Probe.measure, threading.Event()
    with (
        mock.patch.object(probe, "TIMEOUT_S", 1),
        mock.patch.object(
            probe.Probe, "measure", lambda self: (asked.wait(), others.freeze(), measure(self))[-1]
        ),
    ):
        send(center, new)
        asked.set()
        wait_for(lambda: not center.state().used_blocks and not traces_of_peers(center))

    healthy = engine_here(spec(receives=True))
    pair_both_ways(center, [healthy])
    others.thaw()
    assert results_of(new, 1)[0].tokens == 0
    for peer in (idle, new):
        for source, target in ((center, peer), (peer, center)):
            send(source, target)
            assert_loaded(target)


def test_idle_peers_are_forgotten_and_can_come_back_without_a_leak(process, engine_here, monkeypatch):
    monkeypatch.setattr("nixl_connector.transport.worker.agent.IDLE_S", 0.2)
    others, center = process(), engine_here(spec(receives=True, engine_ttl=0.5))
    peers = [others.start(spec(receives=True, engine_ttl=0.5)) for _ in range(3)]
    agent, files = center.agents[0]._nixl, open_files()

    for visit in range(5):
        pair_both_ways(center, peers)
        wait_for(lambda: not traces_of_peers(center))
        if not visit:
            names = list(agent._former)
            assert len(names) == 3 and len(known_to_nixl(agent, names)) == len(agent._parked)
    # UCX keeps the socket of the first connection, and we keep the second.
    wait_for(lambda: open_files() <= files + 2 * len(peers))

    for peer in peers:
        peer.stop()
    wait_for(lambda: open_files() <= files and not known_to_nixl(agent, names))


def test_staging_stays_within_its_bound(engine_here):
    """32 MiB from four peers at once, through 1 MiB."""
    big = {"layers": (Attention(head_bytes=512),) * 2, "transfer_path": "host"}
    target = engine_here(spec(receives=True, deployment=Deployment(num_blocks=260), **big))
    sources = [engine_here(spec(receives=False, **big)) for _ in range(4)]
    staging, in_use = target.agents[0]._staging, []
    pools, give_back = staging.to_receive, staging.to_receive.usual.give_back
    pools.usual.give_back = lambda slots: (in_use.append(pools.in_use), give_back(slots))
    for source in sources:
        send(source, target, tokens=1000)
    assert_loaded(target, 4, tokens=1000)

    assert sum(target.state().metric(Metric.RECEIVED).values()) > 30 * MIB
    for (rank,) in (engine.control_thread.info.ranks for engine in (target, *sources)):
        assert not rank.cache and rank.staging.nbytes <= MIB  # All that NIXL can reach.
    assert MIB // 4 < max(in_use) * staging.slot_bytes <= MIB and pools.in_use == 0
