"""Whatever UCX is set to, a writer's death ends its quarantine, and nothing less does."""

import os
import signal
import time
from contextlib import closing
from unittest import mock

import pytest
import torch

from nixl_connector.config import read_settings
from nixl_connector.fallbacks import Reason
from nixl_connector.transport.worker import agent, liveness, ucx_config
from nixl_connector.transport.worker.beacon import light_beacon, new_beacon
from nixl_connector.transport.worker.nixl_agent import NixlAgent, TransportError
from tests.with_nixl.forks import PATIENT, Forks, hand_off, here, send
from tests.with_nixl.processes import results_of, spec, wait_for

NONE = {"ucx_error_handling_mode": "none"}
RARE_KEEPALIVE = {"UCX_MM_ERROR_HANDLING": "y", "UCX_KEEPALIVE_INTERVAL": "30m"}


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    with Forks(tmp_path_factory.mktemp("forks"), {}) as forks:
        yield forks


@pytest.fixture
def agents():
    """Ours, a peer's, and our lookout."""
    settings = read_settings({})
    with closing(NixlAgent(settings)) as ours, closing(NixlAgent(settings)) as theirs:
        yield ours, theirs, liveness.LivenessMonitor(ours, settings, receives=True)


def go_without_beacon():
    """As a worker of an older release, or in another network namespace, appears."""
    mock.patch.object(agent, "light_beacon", create=True).start()


def stall_writes():
    mock.patch.object(here.engine.agents[0]._writer, "_start_piece", return_value=False).start()


def is_writing():
    return here.engine.control_thread.writes().outgoing > 0


def takes_source_for_gone():
    (worker,) = here.engine.agents
    ((writer,),) = worker._watched.values()
    return any(worker._liveness.is_gone(writer) or time.sleep(0.02) for _ in range(5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("params", "env", "has_beacon"),
    [
        pytest.param(NONE, {"UCX_TLS": "sm,tcp"}, False, id="no error handling"),
        pytest.param(NONE, {"UCX_TLS": "sm"}, True, id="only shared memory"),
        pytest.param({}, {"UCX_TLS": "sm"} | RARE_KEEPALIVE, True, id="a rare keepalive"),
    ],
)
def test_a_dead_writers_quarantine_ends(forks, params, env, has_beacon):
    config = {"transfer_path": "direct", "ucx_backend_params": params, **PATIENT}
    source, target = forks.new(**env), forks.new(**env).start(spec(receives=True, **config))
    if not has_beacon:
        source.call(go_without_beacon)
    hand_off(source.start(spec(receives=False, **config)), target)
    source.call(stall_writes)
    send(source, target, seed=2)
    wait_for(lambda: target.state().is_moving and source.call(is_writing))

    os.kill(source.pid, signal.SIGSTOP)
    assert not target.call(takes_source_for_gone)
    source.kill()
    assert results_of(target, 1)[0].reason is Reason.PEER_LOST
    wait_for(lambda: not target.state().used_blocks, timeout_s=30)
    target.kill()


@pytest.mark.slow
def test_a_peer_that_cannot_be_watched_is_warned_of_and_never_taken_for_gone(monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "sm")
    settings = read_settings({"ucx_backend_params": NONE})
    ours, theirs = NixlAgent(settings), NixlAgent(settings)
    watch = liveness.LivenessMonitor(ours, settings, receives=True)
    watched = watch.watch(theirs.metadata())
    assert "cannot be watched" in caplog.text and not watch.is_gone(watched)
    for started in (watch, ours, theirs):
        started.close()


@pytest.mark.slow
def test_a_lit_beacon_outweighs_a_broken_connection(agents):
    ours, theirs, watch = agents
    with new_beacon() as beacon:
        light_beacon(beacon, theirs.metadata())
        watched = watch.watch(theirs.metadata())
        ours._broken.add(watched.peer)
        assert not watch.is_gone(watched)
    assert watch.is_gone(watched)


@pytest.mark.slow
def test_a_peer_whose_keys_fail_to_load_is_not_taken_for_gone(agents):
    ours, theirs, watch = agents
    theirs.register([torch.zeros(4096, dtype=torch.uint8)])
    watched = watch.watch(theirs.metadata())
    with pytest.raises(TransportError):
        ours.connect(theirs.metadata()[:-20])
    assert not any(watch.is_gone(watched) for _ in range(3))


@pytest.mark.parametrize("key", ["RC_TIMEOUT", "KEEPALIVE_INTERVAL", "DC_MLX5_TIMEOUT", "UD_VERBS_TIMEOUT"])
@pytest.mark.parametrize(
    ("value", "is_kept"),
    [("inf", False), ("INF", False), ("1e5s", False), ("600m", False), ("30s", True), ("9000000us", True)],
)
def test_timeouts_that_never_end_are_ignored(key, value, is_kept, caplog):
    environ = {f"UCX_{key}": value, "UCX_RNDV_THRESH": "inf"}
    params = ucx_config.checked_params({"engine_config": f"{key}={value},RNDV_THRESH=inf"}, environ)
    assert params == {"engine_config": f"{key}={value}," * is_kept + "RNDV_THRESH=inf"}
    assert list(environ) == [f"UCX_{key}"] * is_kept + ["UCX_RNDV_THRESH"]
    assert caplog.text.count(f"{key}={value}") == (0 if is_kept else 2)


@pytest.mark.slow
def test_an_agent_starts_without_an_endless_timeout(engine_here, monkeypatch):
    monkeypatch.setenv("UCX_RC_TIMEOUT", "inf")
    engine_here(spec(receives=True))
    assert "UCX_RC_TIMEOUT" not in os.environ
