"""A vLLM that is not as we know it works, or stops at start-up. Each is the installed one, changed."""

import pkgutil
import threading
from collections import deque
from contextlib import nullcontext
from functools import partial

import pytest

from nixl_connector.errors import SetupError
from nixl_connector.log import log
from nixl_connector.tools.doctor.software import VLLM_RELEASES
from tests.support import vllms
from tests.with_vllm.harnesses import (
    fallbacks,
    finish,
    hand_off,
    harness,
    held_writes,
    outcome,
    prefill,
    run_until,
)
from tests.with_vllm.renaming import rename
from tests.with_vllm.trainer import call, change_weights

pytestmark = pytest.mark.slow

PROMPT, LOADED, COMPUTED = range(100), ("length", 99), ("length", 0)
CLASSES = {
    "scheduler": "vllm.v1.core.sched.scheduler:Scheduler",
    "core": "vllm.v1.engine.core:EngineCore",
    "executor": "vllm.v1.executor.abstract:Executor",
    "worker": "vllm.v1.worker.gpu_worker:Worker",
    "manager": "vllm.v1.core.kv_cache_manager:KVCacheManager",
    "pool": "vllm.v1.core.block_pool:BlockPool",
    "request": "vllm.v1.request:Request",
    "output": "vllm.v1.core.sched.output:SchedulerOutput",
    "lora": "vllm.lora.request:LoRARequest",
    "hooks": "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1",
    "served": "nixl_connector.testing.harness.engine:WakeableCore",
}


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(log, "warning", lambda message, *values: lines.append(message % values))
    return lines


def class_of(name):
    return pkgutil.resolve_name(CLASSES[name])


def assert_refused(message, **options):
    before = set(threading.enumerate())
    with pytest.raises(SetupError, match=rf"{message}.* This is vLLM 0\..* or a newer nixl-connector"):
        harness("kv_both", **options).close()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("nixl-")]


def speed_patches(engine):
    patched = {*vars(engine.scheduler), *vars(engine.core)} & {"get_request_counts", "_process_input_queue"}
    wrapper = getattr(engine.scheduler.schedule, "func", None)  # The outermost.
    patched |= {"schedule"} if "poll_before_each_step" in getattr(wrapper, "__qualname__", "") else set()
    return patched | ({"wake"} if engine.connector.scheduler._engine.can_be_woken else set())


ALL_SPEED_PATCHES = {"schedule", "get_request_counts", "_process_input_queue", "wake"}


# The version.


@pytest.mark.parametrize(
    ("version", "is_tested", "predates_0_34"),
    [
        ("0.32.0+cpu", True, True),
        ("0.33.0.post1", True, True),
        ("0.34.0", True, False),
        ("0.35.1", True, False),
        ("0.31.0", True, True),
        ("0.30.2", False, True),
        ("0.33.1.dev7+gabc", False, True),
        ("0.34.0rc1", False, True),
        ("0.34.1rc1", False, False),
        ("0.35.1.dev12+gabc", False, False),
        ("0.36.0rc1", False, False),
        ("0.36.0", False, False),
        ("0.320.0", False, False),
        ("1.0.0", False, False),
        ("0.1.dev123+gabc", False, False),
        ("dev", False, False),
    ],
)
def test_what_a_version_string_tells(monkeypatch, version, is_tested, predates_0_34):
    from nixl_connector.engine.patches import release

    monkeypatch.setattr("vllm.__version__", version)
    assert (release.is_tested(), release.predates(0, 34)) == (is_tested, predates_0_34)


def test_the_doctor_knows_the_same_releases_and_the_tests_run_each():
    from nixl_connector.engine.patches import release

    assert VLLM_RELEASES == (release.OLDEST, release.NEWEST)
    assert list(vllms.OFFICIAL) == [
        f"0.{minor}.0" for minor in range(release.OLDEST[1], release.NEWEST[1] + 1)
    ]


@pytest.mark.parametrize("version", ["0.36.0", "0.30.0"])
@pytest.mark.usefixtures("from_0_32")  # One that says that it is newer must have all of that.
def test_an_untested_vllm_is_warned_of_and_hands_off_without_the_speed_patches(
    start, monkeypatch, warnings, version
):
    monkeypatch.setattr("vllm.__version__", version)
    p = start("kv_producer", wakeable=True, tp=2)
    assert sum(f"vLLM {version} has not been tested" in line for line in warnings) == 1
    d = start("kv_consumer", wakeable=True, async_scheduling=True)
    assert speed_patches(p) == speed_patches(d) == set()
    ticket = prefill(p, PROMPT)
    assert p.has_work  # Nothing would wake it to free the hold.
    assert outcome(finish(d.add(PROMPT, ticket), p, d)) == LOADED
    assert p.core.input_queue.empty() and d.core.input_queue.empty()


# What is missing.


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("scheduler", "deferred_frees"),
        ("scheduler", "pause_state"),
        ("core", "get_weight_version"),
        ("core", "model_executor"),
        ("served", "is_running"),
        ("manager", "get_block_ids"),
        ("pool", "touch"),
        ("request", "abort_immediately"),
        ("request", "num_in_flight_tokens"),
        ("request", "_prompt_embeds_per_block_hashes"),
        ("output", "has_sync_kv_loads"),
        ("output", "preempted_req_ids"),
        ("lora", "load_inplace"),
        ("hooks", "on_new_request"),
    ],
)
def test_a_rename_stops_start_up(monkeypatch, owner, name):
    rename(monkeypatch, class_of(owner), name)
    assert_refused(name, wakeable=True)


@pytest.mark.parametrize(
    ("owner", "name", "changed", "message"),
    [
        ("pool", "touch", lambda self, blocks, owner: None, r"cannot be called as touch\(blocks\)"),
        ("core", "add_lora", lambda self, adapter: None, "add_lora that does not take lora_request"),
        (
            "scheduler",
            "reset_prefix_cache",
            lambda self, reset_running_requests=True, reset_connector=False: None,
            "reset_prefix_cache that does not take reset_running_requests",
        ),
        ("request", "skip_reading_external_kv", True, "request does not heed"),
        ("request", "num_tokens", 2, "request does not heed"),
    ],
)
def test_a_change_of_meaning_stops_start_up(monkeypatch, owner, name, changed, message):
    monkeypatch.setattr(class_of(owner), name, changed, raising=False)
    assert_refused(message)


def test_another_tag_for_a_sleeping_cache_stops_start_up(monkeypatch):
    monkeypatch.setattr("vllm.v1.executor.abstract.SLEEP_TAGS", frozenset({"weights", "cache"}))
    assert_refused("no kv_cache among its SLEEP_TAGS")


def test_another_name_for_the_position_delta_stops_a_model_that_has_one(monkeypatch):
    from vllm.config import ModelConfig
    from vllm.distributed.kv_transfer.kv_connector import utils

    monkeypatch.setattr("vllm.__version__", "0.36.0")
    monkeypatch.setattr(utils, "MROPE_POSITION_DELTA_KEY", "position_delta", raising=False)
    monkeypatch.setattr(ModelConfig, "uses_mrope", True)
    assert_refused("no mrope_position_delta")


def test_a_new_argument_is_passed_on(start, monkeypatch):
    got = []

    def reset_prefix_cache(self, reset_running_requests=False, reset_connector=False, new=None):
        return not got.append(new)

    monkeypatch.setattr(class_of("scheduler"), "reset_prefix_cache", reset_prefix_cache)
    for owner, name, method in [
        ("core", "set_weight_version", lambda self, weight_version, *, new=None: got.append(new)),
        ("served", "_process_input_queue", lambda self, new=None: got.append(new)),
    ]:
        monkeypatch.setattr(class_of(owner), name, method)
    engine = start("kv_both", wakeable=True)
    assert speed_patches(engine) == ALL_SPEED_PATCHES
    assert engine.scheduler.reset_prefix_cache(False, False, 1)
    engine.core.set_weight_version("step-1", new=2)
    engine.core._process_input_queue(new=3)
    assert got == [1, 2, 3]


# The patches for speed.


@pytest.mark.parametrize(
    "name", ["EngineCoreProc", "DPEngineCoreProc", "EngineCoreActor", "DPMoEEngineCoreActor"]
)
def test_each_kind_of_served_core_takes_every_patch(monkeypatch, warnings, name):
    """vLLM's own EngineCoreProc.__init__ runs, so nothing that the patches need comes from the harness."""
    from vllm.v1.engine import core
    from vllm.v1.engine.utils import EngineZmqAddresses

    from nixl_connector.engine.patches import release

    class WithoutSockets(getattr(core, name)):
        def __init__(self, config, executor, has_stats):
            core.EngineCoreProc.__init__(self, config, True, "", executor, has_stats)

        def _perform_handshakes(self, *_):
            return nullcontext(EngineZmqAddresses([], []))

        def process_input_sockets(self, *arguments):
            arguments[-1].set()  # The event that says that they are ready.

        _init_data_parallel = process_output_sockets = lambda *_: None

    monkeypatch.setattr("nixl_connector.testing.harness.engine.WakeableCore", WithoutSockets)
    with harness("kv_both", wakeable=True) as engine:
        assert speed_patches(engine) == ALL_SPEED_PATCHES
        assert {"collective_rpc", "set_weight_version", "add_lora"} <= vars(engine.core).keys()
        # No check at start-up covers this one, as older versions lack it.
        assert hasattr(engine.core, "_deferred_inputs") != release.predates(0, 34)
        engine.connector.scheduler._engine.wake()
        assert engine.core.input_queue.qsize() == 1
        engine.core.process_input_queue_block = False
        engine.take_input()
        assert engine.core.input_queue.empty()
    assert warnings == []


@pytest.mark.parametrize(
    ("owner", "name", "left_off"),
    [
        ("scheduler", "_update_from_kv_xfer_finished", "schedule"),
        ("served", "engines_running", "_process_input_queue"),
        ("scheduler", "_enqueue_waiting_request", "get_request_counts"),
    ],
)
def test_a_speed_patch_without_its_target_is_left_off(start, monkeypatch, warnings, owner, name, left_off):
    rename(monkeypatch, class_of(owner), name)
    p, d = start("kv_producer"), start("kv_consumer", wakeable=True)
    assert speed_patches(d) == ALL_SPEED_PATCHES - {left_off}
    assert any("Hand-offs work, but" in line and f"has no {name}" in line for line in warnings)
    assert outcome(hand_off(p, d, PROMPT)) == LOADED


def test_the_sleep_waits_for_a_step_in_flight_without_reading_the_batch_queue(start, monkeypatch):
    p, d = start("kv_producer"), start("kv_consumer", wakeable=True, async_scheduling=True)
    has_no_step_due = partial(d.connector.scheduler._engine._has_no_step_due, d.core, d.scheduler)
    with held_writes(p) as claims:
        job, other = d.add(PROMPT, prefill(p, PROMPT)), d.add(range(200, 210), max_tokens=1000)
        run_until(lambda: claims() and other.tokens, d)
        d.abort(other)
        with monkeypatch.context() as patch:
            patch.setattr(d.core, "batch_queue", deque([object()]))
            patch.setattr(d.scheduler, "finished_req_ids", set())
            patch.setattr(d.connector, "has_pending_push_work", lambda: False)
            assert not has_no_step_due()
        run_until(has_no_step_due, d)
    assert outcome(finish(job, p, d)) == LOADED


# Weight updates.


@pytest.fixture
def worker_class(monkeypatch):
    """vLLM's own, which the harness's workers now wrap as an executor's do."""
    cls = class_of("worker")
    monkeypatch.setattr(
        "nixl_connector.testing.harness.worker.Worker.worker", object.__new__(cls), raising=False
    )
    return cls


def test_every_weight_call_of_vllms_worker_and_core_is_known(start, worker_class, warnings):
    start("kv_both")
    assert warnings == []


def test_a_worker_without_a_call_that_we_listen_for_stops_start_up(monkeypatch, worker_class):
    rename(monkeypatch, worker_class, "finish_weight_update", "commit")
    assert_refused("worker has no finish_weight_update")


@pytest.mark.parametrize("owner", ["worker", "core"])
def test_a_new_call_that_may_change_weights_counts_as_an_update(
    start, monkeypatch, worker_class, warnings, owner
):
    for name in ("swap_weights", "get_weight_norms"):
        monkeypatch.setattr(class_of(owner), name, lambda self: None, raising=False)
    p, d = start("kv_producer"), start("kv_consumer")
    assert any("has a method swap_weights" in line for line in warnings)

    def send(engine, name):
        call(engine, name) if owner == "worker" else getattr(engine.core, name)()

    send(p, "get_weight_norms")
    assert outcome(hand_off(p, d, range(200, 300))) == LOADED
    for engine, expected in ((p, COMPUTED), (d, LOADED)):
        change_weights(engine, 1)
        send(engine, "swap_weights")
        assert outcome(hand_off(p, d, PROMPT)) == expected
    assert fallbacks(d) == {"weights": 1}
