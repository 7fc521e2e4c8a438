"""Whose device memory a process still has, or has mapped, after a sleep, a failed start or a peer's death."""

import gc
import os
from unittest import mock

import pytest
import torch

from nixl_connector.config import read_settings
from nixl_connector.errors import SetupError
from nixl_connector.metrics import Metric
from nixl_connector.transport.worker import agent
from nixl_connector.transport.worker.device import Device
from nixl_connector.transport.worker.nixl_agent import NixlAgent, TransportError
from nixl_connector.values import MIB
from tests.with_nixl.cuda import driver, probes
from tests.with_nixl.cuda.stand_in import Chunks
from tests.with_nixl.forks import PATIENT, hand_off, here
from tests.with_nixl.processes import spec, wait_for

pytestmark = pytest.mark.slow
CACHE_BYTES = sum(spec(receives=True).ranks[0].region_bytes)
FOR_SLEEP = {"engine_config": "RCACHE_ENABLE=n,TLS=^cuda_ipc"}


def start(process, *, receives, cache=None, **config):
    process.call(probes.start, spec(receives=receives, **PATIENT, **config), cache)
    return process


def count(engine, name):
    return engine.call(probes.counts)[name]


def slot_bytes():
    return here.engine.control_thread.info.ranks[0].staging.nbytes


def sleep():
    """As vLLM does it: the heap is frozen, and the cache's tensors stay."""
    gc.freeze()
    here.engine.stop()


def test_a_target_maps_nothing_of_its_source(process):
    source, target = (start(process(), receives=role, transfer_path="direct") for role in (False, True))
    hand_off(source, target)
    assert count(source, "peer_bytes") == CACHE_BYTES + target.call(slot_bytes)
    source.kill()
    wait_for(lambda: not target.state().metric(Metric.PEERS)["source"])
    assert count(target, "opened_handles") == 0


def break_connections():
    nixl = here.engine.agents[0]._nixl
    nixl._broken.update(nixl._users)


@pytest.mark.parametrize("reconnects", [False, True])
def test_a_peer_that_is_watched_can_also_be_written_to(process, reconnects):
    first, second = (start(process(), receives=True, transfer_path="direct") for _ in range(2))
    hand_off(first, second)
    if reconnects:  # When it comes to watch the peer that it has been writing to.
        first.call(break_connections)
    for seed, (source, target) in enumerate([(second, first), (first, second)], start=2):
        before = count(source, "peer_copy_bytes")
        assert hand_off(source, target, seed=seed) <= count(source, "peer_copy_bytes") - before


@pytest.mark.parametrize("ipc_cache", ["y", "n"])
def test_a_source_unmaps_a_dead_target_only_without_ucxs_cache_of_mappings(process, ipc_cache):
    source = start(process(UCX_CUDA_IPC_CACHE=ipc_cache), receives=False, transfer_path="direct")
    target = start(process(), receives=True, transfer_path="direct")
    assert hand_off(source, target) <= count(source, "peer_copy_bytes")
    targets_bytes = count(target, "own_bytes")
    target.kill()
    source.call(age_peers)
    wait_for(lambda: not source.call(has_peers))
    if ipc_cache == "y":  # The manual says so. If this fails, UCX has learnt to let go.
        assert count(source, "peer_bytes") == targets_bytes
    else:
        wait_for(lambda: not count(source, "peer_bytes"))


def age_peers():
    """As if they had been silent for long."""
    for target in here.engine.control_thread.controller.as_source.targets:
        target.heard_at = float("-inf")


def has_peers():
    (worker,) = here.engine.agents
    return bool(worker._writer.links or worker._nixl._users)


@pytest.mark.parametrize("side", [0, 1], ids=["on the sleeper", "on its peer"])
def test_without_cuda_ipc_no_peer_maps_a_sleeping_engine(process, side):
    """With fabric handles, since only then could a peer map the cache in vLLM's sleep pool."""
    sleeper, peer = (
        start(process(), receives=True, cache=Chunks(2 * MIB, True), ucx_backend_params=params)
        for params in ([FOR_SLEEP, {}] if side == 0 else [{}, FOR_SLEEP])
    )
    hand_off(sleeper, peer)
    hand_off(peer, sleeper, seed=2)
    sleeper.call(sleep)
    assert count(sleeper, "own_bytes") == 2 * MIB
    assert count(peer, "opened_handles") == count(sleeper, "opened_handles") == 0


@pytest.mark.parametrize(
    ("path", "cache"), [("staged", None), ("host", None), ("staged", Chunks(2 * MIB, True))]
)
def test_a_sleep_gives_back_all_but_the_cache(process, path, cache):
    config = {"transfer_path": path, "verify": True, "staging_bytes": "16MiB", "cache": cache}
    engines = [start(process(), receives=role, **config) for role in (False, True)]
    hand_off(*engines)
    cache_bytes = CACHE_BYTES if cache is None else cache.chunk_bytes
    for engine in engines:
        assert 0 < count(engine, "own_bytes") - cache_bytes <= 16 * MIB
        engine.call(sleep)
        assert count(engine, "device_bytes") == cache_bytes


def fail_to_start(step):
    """Returns the error, and what is left while the error is still referred to."""
    (geometry,), settings = spec(receives=True).ranks, read_settings({"staging_bytes": "16MiB"})
    regions = [torch.zeros(CACHE_BYTES, dtype=torch.uint8, device=torch.device("cuda", 0))]
    agent.WorkerAgent(geometry, regions, settings, receives=True).stop()  # What a first start keeps for good.
    before = probes.counts()["device_bytes"], len(os.listdir("/proc/self/task"))
    gc.disable()
    match step:
        case "allocate":
            mock.patch.object(Device, "free_bytes", return_value=2**30).start()
            driver.capacity_bytes().value = 2 * CACHE_BYTES
        case "register":
            mock.patch.object(NixlAgent, "register", side_effect=[[mock.ANY], TransportError("no")]).start()
        case "listen":
            mock.patch.object(agent.endpoints, "listen", side_effect=OSError("no port")).start()
    with pytest.raises((SetupError, OSError)) as failure:
        agent.WorkerAgent(geometry, regions, settings, receives=True)
    wait_for(lambda: len(os.listdir("/proc/self/task")) <= before[1], timeout_s=20)
    return str(failure.value), probes.counts()["device_bytes"] - before[0]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("allocate", "out of memory). Lower --gpu-memory"),
        ("register", "cannot register"),
        ("listen", "no port"),
    ],
)
def test_a_start_that_fails_leaves_no_memory_or_thread(process, step, message):
    error, left_bytes = process().call(fail_to_start, step)
    assert message in error and left_bytes == 0
