"""Memory that a silent writer may still reach. Two hosts, on a link slow enough to catch a write."""

import itertools
import os
import time

import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.control.context import RETRY_S, SETTLE_S
from nixl_connector.metrics import Metric
from nixl_connector.testing.model_less.records import Request
from nixl_connector.testing.shapes import Attention, Deployment
from tests.support.hosts import partition, two_hosts
from tests.with_nixl.processes import results_of, spec, wait_for

pytestmark = pytest.mark.slow

SHAPE = {"layers": (Attention(head_bytes=512),) * 2, "deployment": Deployment(num_blocks=256)}
TOKENS = 2000  # 16 MiB.
# Twice what the proof of a death takes. Set it to minutes to outlast UCX's and TCP's own timeouts.
PARTITION_S = float(os.environ.get("PARTITION_S", 2 * (2 * RETRY_S + SETTLE_S)))


class Scene:
    def __init__(self, hosts, process):
        self.far, self.near = hosts
        self.writer, self._siblings = process(self.far), process(self.near)
        self._seeds = itertools.count(1)

    def start(self, path):
        """Returns in the middle of a load."""
        config = {"transfer_path": path, "staging_bytes": "32MiB", "kv_load_timeout": 3}
        self.source = self.writer.start(spec(receives=False, **SHAPE, **config))
        self.target = self._siblings.start(spec(receives=True, **SHAPE, **config))
        self.healthy = self._siblings.start(spec(receives=False, **SHAPE, **config))
        self.hand_off(self.source, 20)
        before = self.near.received_bytes()
        self._send(self.source, TOKENS)
        wait_for(lambda: self.near.received_bytes() > before + 200_000)

    def hand_off(self, source, tokens):
        self._send(source, tokens)
        (result,) = results_of(self.target, 1)
        assert (result.tokens, result.wrong_bytes) == (tokens - 1, 0), result

    def expect_miss(self, reason):
        (result,) = results_of(self.target, 1)
        assert result.reason is reason
        assert self.is_fenced()

    def is_fenced(self):
        state = self.target.state()
        assert state.used_blocks == state.quarantined_blocks
        return bool(state.quarantined_blocks or state.metric(Metric.STAGING).get(""))

    def assert_clean(self):
        state = self.target.state(audit=True)
        assert (state.used_blocks, state.stray_bytes) == (0, 0)

    def _send(self, source, tokens):
        seed = next(self._seeds)
        request = Request(str(seed), seed, tokens)
        self.target.load(request, source.prefill(request, tokens))


@pytest.fixture
def scene(process, tmp_path):
    with two_hosts(tmp_path) as hosts, hosts[0].sending_at(40):
        yield Scene(hosts, process)


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_a_frozen_writer_that_writes_late_harms_nobody(scene, path):
    scene.start(path)
    scene.writer.freeze()
    scene.expect_miss(Reason.TIMEOUT)
    for _ in range(2):  # Through every block and slot that is not fenced off.
        scene.hand_off(scene.healthy, TOKENS)
    assert scene.is_fenced()

    before = scene.near.received_bytes()
    scene.writer.thaw()
    wait_for(lambda: scene.hand_off(scene.healthy, 300) or not scene.is_fenced())
    assert scene.near.received_bytes() > before + 200_000, "nothing was written late"
    scene.assert_clean()


def test_quarantine_outlasts_a_partition_and_ends_with_the_writer(scene):
    scene.start("direct")
    with partition(scene.far, scene.near):
        scene.expect_miss(Reason.TIMEOUT)
        time.sleep(PARTITION_S)
        assert scene.target.state().quarantined_blocks
        scene.hand_off(scene.healthy, TOKENS)
    wait_for(lambda: not scene.is_fenced(), timeout_s=60 + 2 * PARTITION_S)
    scene.assert_clean()

    with scene.far.sending_at(40):
        scene.start("direct")
        scene.writer.kill()
        (result,) = results_of(scene.target, 1)
        assert result.reason is Reason.PEER_LOST and scene.target.state().quarantined_blocks
        wait_for(lambda: not scene.is_fenced())
    scene.hand_off(scene.healthy, TOKENS)
    scene.assert_clean()
