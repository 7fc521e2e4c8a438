"""NIXL's batched copies are used where they work, and cost no link its hand-offs where they do not."""

import ctypes
import os
from collections import Counter
from unittest import mock

import pytest

from nixl_connector.testing.shapes import Deployment
from nixl_connector.transport.worker import agent
from nixl_connector.transport.worker.batching import VARIABLE
from nixl_connector.transport.worker.nixl_agent import load_nixl
from nixl_connector.values import MIB
from tests.with_nixl.cuda import driver, probes
from tests.with_nixl.cuda.stand_in import Chunks
from tests.with_nixl.cuda.test_copies import assume_a_fast_link
from tests.with_nixl.forks import PATIENT, hand_off
from tests.with_nixl.processes import spec

pytestmark = pytest.mark.slow


def counts_of_a_hand_off(source, target, *, cache=None, source_tp=1, **targets_config):
    options = {"transfer_path": "direct", **PATIENT}
    source.call(assume_a_fast_link)
    source.call(probes.start, spec(receives=False, deployment=Deployment(tp=source_tp), **options))
    target.call(probes.start, spec(receives=True, **options | targets_config), cache)
    hand_off(source, target)
    before = Counter(source.call(probes.counts))
    nbytes = hand_off(source, target, tokens=200, seed=2)
    assert target.state(audit=True).stray_bytes == 0
    return nbytes, Counter(source.call(probes.counts)) - before


def the_variable():
    """As Python and as NIXL see it."""
    getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    return os.environ.get(VARIABLE), getenv(VARIABLE.encode())


def test_the_runs_of_a_write_go_in_one_call_whatever_the_target_has_set(process):
    source = process()
    nbytes, counts = counts_of_a_hand_off(source, process(**{VARIABLE: "false"}), source_tp=2)
    assert counts["peer_copy_bytes"] == nbytes
    assert 0 < 4 * counts["batches"] < counts["peer_copies"]
    assert source.call(the_variable) == (None, b"false")  # Or any later agent would take it up.


def switch_off():
    os.environ[VARIABLE] = "false"


def pass_for_cuda_12():
    load_nixl().__name__ = "nixl_cu12._bindings"


def pass_for_nixl_1_4():
    mock.patch("importlib.metadata.version", lambda _: "1.4.1").start()


def refuse_batches():
    ctypes.c_bool.in_dll(driver.load(), "stand_in_refuses_batches").value = True


def seem_to_be_on_another_host():
    mock.patch.object(agent, "light_beacon").start()


@pytest.mark.parametrize(
    "change", [switch_off, pass_for_cuda_12, pass_for_nixl_1_4, refuse_batches, seem_to_be_on_another_host]
)
def test_each_run_is_copied_by_itself_if_need_be(process, change):
    engines = process(), process()
    for engine in engines:
        engine.call(change)
    nbytes, counts = counts_of_a_hand_off(*engines)
    assert (counts["peer_copy_bytes"], counts["batches"]) == (nbytes, 0)


@pytest.mark.parametrize(
    "target",
    [
        pytest.param({"ucx_backend_params": {"engine_config": "TLS=^cuda_ipc"}}, id="no cuda_ipc"),
        pytest.param({"cache": Chunks(2 * MIB)}, id="slots that can be mapped, and a cache that cannot"),
        pytest.param({"transfer_path": "host"}, id="pinned slots"),
    ],
)
def test_a_link_that_ucx_must_emulate_still_carries_hand_offs(process, target):
    _, counts = counts_of_a_hand_off(process(), process(), **target)
    assert counts["local_copies"] and not counts["batches"]
