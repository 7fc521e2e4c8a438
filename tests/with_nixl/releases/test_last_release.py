"""Today's engines against those of the last release, whose package is `git archive --format=zip` of it."""

import itertools
import json
import os
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from nixl_connector.handoff.ticket import read_ticket, write_ticket
from nixl_connector.metrics import Metric
from nixl_connector.router import bodies
from nixl_connector.testing.model_less.records import Request, State
from nixl_connector.testing.shapes import Attention, Deployment, Recurrent
from nixl_connector.tools.doctor import peers
from nixl_connector.trust import Address, Trust
from tests.with_nixl.processes import OVER_TCP, results_of, spec, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("last release")]

RELEASE = "085c775"
PACKAGE = Path(__file__).with_name(f"{RELEASE}.zip")
LAYERS = (Attention(head_bytes=256), Attention(head_bytes=256, window_tokens=100), Recurrent())
TOKENS = 300
_numbers = itertools.count(1)


class OldEngine:
    """Has the methods of `ModelLessEngine`."""

    def __init__(self, process, engine_spec, has_secret=True):
        self._process, self._number = process, next(_numbers)
        fields = msgspec.to_builtins(engine_spec)
        assert self._call("start", fields, has_secret).startswith(str(PACKAGE))

    def prefill(self, request, computed):
        return self._call("prefill", request, computed)

    def load(self, request, params):
        self._call("load", request, params)

    def abort(self, request_id):
        self._call("abort", request_id)

    def state(self, audit=False):
        return msgspec.convert(self._call("state", audit), State)

    def close(self):
        self._call("stop")

    def _call(self, method, *arguments):
        self._process.stdin.write(msgspec.json.encode([self._number, method, arguments]) + b"\n")
        self._process.stdin.flush()
        return json.loads(self._process.stdout.readline())


@pytest.fixture(scope="module")
def old_process(tmp_path_factory):
    assert zipfile.ZipFile(PACKAGE).comment.decode().startswith(RELEASE)
    log = tmp_path_factory.mktemp("release") / "log"
    command = [sys.executable, "-P", Path(__file__).with_name("old_engines.py")]
    env = os.environ | OVER_TCP | {"PYTHONPATH": str(PACKAGE), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with log.open("w") as errors, subprocess.Popen(command, env=env, stderr=errors, **pipes) as process:
        yield process
    assert "Traceback" not in (text := log.read_text()), text


@pytest.fixture(params=["old source", "old target"])
def pair(request, old_process, engine_here):
    """Starts a source at TP 2 and a target at TP 4, whose blocks differ in size."""

    def start(**config):
        specs = [
            spec(receives=receives, layers=LAYERS, deployment=deployment, **config)
            for receives, deployment in ((False, Deployment(tp=2)), (True, Deployment(tp=4, block_tokens=32)))
        ]
        is_old = [request.param == "old source", request.param == "old target"]
        started = [
            OldEngine(old_process, one) if old else engine_here(one)
            for one, old in zip(specs, is_old, strict=True)
        ]
        request.addfinalizer(started[is_old.index(True)].close)
        return started

    return start


def assert_clean(source, target):
    wait_for(lambda: not source.state().used_blocks and not target.state().used_blocks)
    assert target.state(audit=True).stray_bytes == 0


@pytest.mark.parametrize(
    ("path", "verify"),
    [("direct", False), ("staged", False), ("host", False), ("direct", True), ("staged", True)],
)
def test_kv_crosses_byte_for_byte(pair, path, verify):
    source, target = pair(transfer_path=path, verify=verify)
    request = Request("r", next(_numbers), TOKENS)
    target.load(request, source.prefill(request, TOKENS))
    (result,) = results_of(target, 1)
    assert (result.tokens, result.wrong_bytes, result.reason) == (TOKENS - 1, 0, None)
    wait_for(lambda: target.state().metric(Metric.RECEIVED) == {path: result.right_bytes})
    assert_clean(source, target)


def test_its_side_channel_without_a_secret_passes_screening(old_process):
    with closing(OldEngine(old_process, spec(receives=False), has_secret=False)) as old:
        peer, found = peers.meet(Address("127.0.0.1", old.state().port), Trust())
        assert peer is not None, found
        assert not any(old.state().metric(Metric.DROPPED).values())


def test_a_ticket_that_says_push_is_read_like_any_other(pair):
    source, target = pair()
    request = Request("r", next(_numbers), TOKENS)
    ticket = read_ticket(source.prefill(request, TOKENS))
    target.load(request, write_ticket(ticket, for_decode=True, engine_id="p", tp_size=2, push=True))
    (result,) = results_of(target, 1)
    assert (result.tokens, result.wrong_bytes) == (TOKENS - 1, 0)


def test_both_legs_at_once_with_whatever_layers_the_source_offers(pair):
    source, target = pair()
    known, request = (
        source.prefill(Request("first", next(_numbers), 5), 5),
        Request("r", next(_numbers), TOKENS),
    )
    target.load(request, bodies.early_ticket(known))
    if not isinstance(source, OldEngine):
        source.prefill(request, TOKENS, ["layers.0.kv"])
        wait_for(lambda: source.state() and target.state().used_blocks)
    source.prefill(request, TOKENS)
    (result,) = results_of(target, 1)
    assert (result.tokens, result.wrong_bytes) == (TOKENS - 1, 0)


def test_loads_that_are_aborted_at_any_point_leave_nothing_behind(pair):
    source, target = pair(transfer_path="direct")
    for polls in (None, 0, 1, 2, 4, 8, None):
        request = Request(f"r{(seed := next(_numbers))}", seed, TOKENS)
        target.load(request, source.prefill(request, TOKENS))
        results = [result for _ in range(polls or 0) for result in target.state().results]
        if polls is not None:
            target.abort(request.id)
        (result,) = results or results_of(target, 1)
        assert result.wrong_bytes == 0 and (polls is not None or result.tokens == TOKENS - 1)
        assert_clean(source, target)
