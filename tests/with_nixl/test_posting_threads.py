"""Long writes between caches in one host's memory are shared among NIXL's threads. No others are."""

import pytest

from nixl_connector.testing.model_less.engine import ModelLessEngine
from nixl_connector.testing.model_less.records import Request
from nixl_connector.testing.shapes import Attention, Deployment
from nixl_connector.transport.worker import posting_threads
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from tests.with_nixl.processes import TRUST, results_of, spec

pytestmark = pytest.mark.slow


@pytest.fixture
def posters(monkeypatch):
    """The agents that have posted a write, in order."""

    def write(agent, *arguments):
        agents.append(agent)
        return real_write(agent, *arguments)

    agents, real_write = [], NixlAgent.write
    monkeypatch.setattr(NixlAgent, "write", write)
    monkeypatch.setattr(posting_threads, "LEAST_RUNS", 16)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    return agents


def start_pair(request, **config):
    shape = {"layers": [Attention(head_bytes=512)] * 32, "deployment": Deployment(num_blocks=512)}
    engines = [
        ModelLessEngine(
            spec(receives=receives, transfer_path="direct", **shape, **config), TRUST, lambda: None
        )
        for receives in (False, True)
    ]
    for engine in engines:
        request.addfinalizer(engine.stop)
    return engines


def hand_off(source, target, *seeds):
    for seed in seeds:
        prompt = Request(str(seed), seed, 512)
        target.load(prompt, source.prefill(prompt, 512))
        (result,) = results_of(target, 1)
        assert (result.tokens, result.wrong_bytes) == (511, 0)


@pytest.mark.parametrize(
    ("transports", "config", "has_threads"),
    [("all", {}, True), ("tcp", {}, False), ("all", {"num_threads": 1}, False)],
    ids=["shared memory", "tcp", "the operator's own number"],
)
def test_threads_take_only_the_writes_that_their_poster_would_copy(
    monkeypatch, request, posters, transports, config, has_threads
):
    monkeypatch.setenv("UCX_TLS", transports)
    hand_off(*start_pair(request, **config), 1, 2)
    assert len(set(posters)) == 1 + has_threads


def test_a_long_write_that_ends_at_once_over_tcp_brings_no_threads(monkeypatch, request, posters):
    def post(agent, peer, lists, notification):
        transfer = real_post(agent, peer, lists, notification)
        agent._ended_when_posted = bool(notification)  # The probe's writes have none.
        return transfer

    real_post = NixlAgent._post
    monkeypatch.setattr(NixlAgent, "_post", post)
    monkeypatch.setenv("UCX_TLS", "tcp")
    hand_off(*start_pair(request), 1, 2)
    assert len(set(posters)) == 1


def test_the_first_agent_takes_over_a_connection_that_has_failed_in_the_second(request, posters):
    engines = start_pair(request)
    hand_off(*engines, 1, 2)
    first, second = dict.fromkeys(posters)
    second._broken.update(first.second_peers)
    posters.clear()
    hand_off(*engines, 3)
    assert set(posters) == {first}
