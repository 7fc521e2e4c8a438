"""Which calls a hand-off makes, as the stand-in driver counts them."""

from collections import Counter
from unittest import mock

import pytest
import torch

from nixl_connector.handoff.wire import LinkCost
from nixl_connector.metrics import Metric
from nixl_connector.testing.shapes import Attention, Deployment
from nixl_connector.transport.worker.probe import Probe
from nixl_connector.values import MIB
from tests.with_nixl.cuda import probes
from tests.with_nixl.cuda.stand_in import Chunks
from tests.with_nixl.forks import PATIENT, hand_off, here
from tests.with_nixl.processes import spec

pytestmark = pytest.mark.slow
GIB = 1024 * MIB


def pair(process, *, cache=None, afterwards=None, **options):
    engines = process(), process()
    for engine, receives in zip(engines, (False, True), strict=True):
        engine.call(probes.start, spec(receives=receives, **PATIENT, **options), cache, afterwards)
    return engines


def agents_calls(engine):
    return [call for call in engine.call(probes.take_calls) if call.thread == "nixl-worker-agent"]


def assume_a_fast_link():
    """Parts are cut smaller for a slow one, and the stand-in's speed is the host's."""

    def measure(probe):
        yield
        return LinkCost(bytes_per_s=50e9, descriptor_s=1e-6)

    mock.patch.object(Probe, "measure", measure).start()


@pytest.mark.parametrize("path", ["direct", "staged", "host"])
def test_what_a_gib_costs(process, path):
    """Measured on a sixteenth of one, in scattered runs of 64 KiB, with slots of full size."""
    shape = {"layers": (Attention(head_bytes=512),) * 4, "deployment": Deployment(num_blocks=260)}
    source, target = pair(process, transfer_path=path, staging_bytes="128MiB", **shape)
    source.call(assume_a_fast_link)
    hand_off(source, target)  # So that the probe's writes are not counted.
    before = [Counter(engine.call(probes.counts)) for engine in (source, target)]
    for engine in (source, target):
        agents_calls(engine)

    assert hand_off(source, target, tokens=4097, seed=2) == GIB // 16

    sent, received = (
        Counter(e.call(probes.counts)) - b for e, b in zip((source, target), before, strict=True)
    )
    gathers, scatters = (agents_calls(engine) for engine in (source, target))
    assert not [call for call in gathers + scatters if call.waits or call.stream != "side"]
    for counted in (sent, received):
        assert (counted["stream_syncs"], counted["local_copies"], counted["opened_handles"]) == (0, 0, 0)
    assert sent["peer_copy_bytes"] == (0 if path == "host" else GIB // 16)  # By cuda_ipc.

    a_gib = [Counter(call.name for call in 16 * calls) for calls in (gathers, scatters)]
    if path == "direct":
        assert a_gib == [{}, {}]
        assert 16_000 < 16 * sent["peer_copies"] <= GIB // 2**16  # A few runs have a sibling on both sides.
        return
    parts = GIB // (8 * MIB)
    # Each of the 16 loads uploads its offsets and indexes its 8 parts once. A part may cross to the host.
    common = {"add": 16, "copy_": 16 + parts * (path == "host")}
    assert a_gib == [{"index_select": parts} | common, {"index_copy_": parts} | common]
    assert 16 * sent["peer_copies"] == (0 if path == "host" else parts)


def zero_a_block():
    here.engine.agents[0].zero(0, 1)


@pytest.mark.parametrize("path", ["staged", "host"])
def test_start_up_has_run_every_kernel_that_a_hand_off_needs(process, path):
    source, target = pair(process, transfer_path=path, verify=True)
    for engine in (source, target):
        rehearsed = {(c.name, c.dtype) for c in engine.call(probes.take_calls) if c.stream == "side"}
        assert engine.state(audit=True).stray_bytes == 0  # The cache is as it was.
        engine.call(probes.take_calls)
    hand_off(source, target)
    calls = agents_calls(source) + agents_calls(target)
    target.call(zero_a_block)
    calls += target.call(probes.take_calls)

    kernels = {(call.name, call.dtype) for call in calls if not call.waits}
    assert {"index_select", "index_copy_", "index_fill_"} <= {name for name, _ in kernels}
    assert kernels <= rehearsed
    assert not [call for call in calls if call.waits]


def test_verify_takes_one_pass_over_a_slot(process):
    shape = {"layers": (Attention(head_bytes=512),) * 4, "deployment": Deployment(num_blocks=40)}
    source, target = pair(process, transfer_path="staged", staging_bytes="128MiB", verify=True, **shape)
    source.call(assume_a_fast_link)
    hand_off(source, target)
    agents_calls(source)
    assert hand_off(source, target, tokens=513, seed=2) == 8 * MIB
    gather, checksum = ["copy_", "add", "index_select"], ["mul", "sum", "copy_"]
    assert [call.name for call in agents_calls(source)] == gather + checksum


def assume_no_gpudirect():
    def measure(probe):
        yield
        return LinkCost(10e9 if probe._through_host else 1e9, 1e-6, probe._through_host)

    mock.patch.object(Probe, "measure", measure).start()


def test_a_link_that_is_quicker_through_the_host_leaves_ucx_no_gpu_memory_to_move(process):
    source, target = pair(process)
    source.call(assume_no_gpudirect)
    hand_off(source, target)
    before = [Counter(engine.call(probes.counts)) for engine in (source, target)]
    assert hand_off(source, target, tokens=900, seed=2)
    for engine, counts in zip((source, target), before, strict=True):
        counted = Counter(engine.call(probes.counts)) - counts
        assert (counted["stream_syncs"], counted["local_copies"], counted["peer_copies"]) == (0, 0, 0)
    assert set(target.state().metric(Metric.RECEIVED)) == {"host"}


def use_deterministic_algorithms():
    torch._C._set_deterministic_algorithms(True)  # The public function imports torch's compiler.


def test_a_scatter_works_with_deterministic_algorithms(process):
    source, target = process(), process()
    target.call(use_deterministic_algorithms)
    source.call(probes.start, spec(receives=False, deployment=Deployment(tp=2), **PATIENT))
    target.call(probes.start, spec(receives=True, transfer_path="staged", **PATIENT))
    hand_off(source, target)
    # CUDA's kernel for that mode does arithmetic, which only integers survive bit for bit.
    assert {call.dtype for call in agents_calls(target) if call.name == "index_copy_"} == {torch.int64}


@pytest.mark.parametrize(
    ("cache", "afterwards"),
    [
        pytest.param(None, Chunks(2 * MIB), id="expandable segments"),
        pytest.param(Chunks(2 * MIB), Chunks(16 * MIB), id="vLLM's pool"),
        pytest.param(Chunks(2 * MIB, True), Chunks(MIB // 4, True), id="expandable segments, fabric handles"),
    ],
)
def test_slots_go_by_cuda_ipc_however_torch_allocates(process, cache, afterwards):
    source, target = pair(
        process, cache=cache, afterwards=afterwards, transfer_path="staged", staging_bytes="16MiB"
    )
    hand_off(source, target)
    before = source.call(probes.counts)["peer_copy_bytes"]
    nbytes = hand_off(source, target, tokens=900, seed=2)
    counts = source.call(probes.counts)
    assert (counts["peer_copy_bytes"] - before, counts["local_copies"]) == (nbytes, 0)
    assert target.call(slots_have_a_fabric_handle) == (cache is not None and cache.with_fabric_handles)


def slots_have_a_fabric_handle():
    return probes.handle_types(here.engine.control_thread.info.ranks[0].staging.address) == 0x8
