"""Long writes between caches in one host's memory are shared among NIXL's threads. No others are."""

import pytest

from nixl_connector.testing.model_less.engine import ModelLessEngine
from nixl_connector.testing.model_less.records import Request
from nixl_connector.testing.shapes import Attention, Deployment
from nixl_connector.transport.worker import posting_threads
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from tests.with_nixl.processes import TRUST, results_of, spec

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("transports", "config", "has_threads"),
    [("all", {}, True), ("tcp", {}, False), ("all", {"num_threads": 1}, False)],
    ids=["shared memory", "tcp", "the operator's own number"],
)
def test_threads_take_only_the_writes_that_their_poster_would_copy(
    monkeypatch, request, transports, config, has_threads
):
    def write(agent, *arguments):
        posters.add(agent)
        return real_write(agent, *arguments)

    monkeypatch.setenv("UCX_TLS", transports)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(posting_threads, "LEAST_RUNS", 16)
    posters, real_write = set(), NixlAgent.write
    monkeypatch.setattr(NixlAgent, "write", write)
    shape = {"layers": [Attention(head_bytes=512)] * 32, "deployment": Deployment(num_blocks=512)}
    source, target = engines = [
        ModelLessEngine(
            spec(receives=receives, transfer_path="direct", **shape, **config), TRUST, lambda: None
        )
        for receives in (False, True)
    ]
    for engine in engines:
        request.addfinalizer(engine.stop)
    for seed in 1, 2:
        prompt = Request(str(seed), seed, 512)
        target.load(prompt, source.prefill(prompt, 512))
        (result,) = results_of(target, 1)
        assert (result.tokens, result.wrong_bytes) == (511, 0)
    assert len(posters) == 1 + has_threads
