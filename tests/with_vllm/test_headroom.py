"""The slots beside an extensible cache. vLLM's own worker asks and sizes; the memory is a stand-in."""

from unittest import mock

import pytest
import torch

from nixl_connector.config import read_settings
from nixl_connector.testing.harness.options import HarnessOptions
from nixl_connector.transport.worker.device import Device
from nixl_connector.values import MIB
from tests.with_vllm.harnesses import hand_off, outcome

pytestmark = pytest.mark.slow

GIB = 1024 * MIB
DEVICE_BYTES, WEIGHTS_BYTES, PEAK_BYTES = 80 * GIB, 20 * GIB, GIB
MARGIN_BYTES = GIB  # vLLM's, at that peak.


def is_extensible():
    """The hook in which room is made came with that cache. An older vLLM must have neither."""
    from vllm.config import CacheConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    has_cache = hasattr(CacheConfig, "enable_extensible_kv_cache")
    assert has_cache == hasattr(KVConnectorBase_V1, "kv_cache_access")
    return has_cache


def size_cache(config):
    """What a GPU worker does before it builds the connector. Returns the sizes held outside torch's pool."""
    from vllm.v1.worker import gpu_worker

    held = []

    def allocate(device, nbytes, _cache_region):
        held.append(nbytes)
        device._allocations.callback(held.remove, nbytes)
        return torch.empty(nbytes, dtype=torch.uint8, device="meta")

    worker = object.__new__(gpu_worker.Worker)
    worker.vllm_config, worker.device, worker.init_snapshot = config, torch.device("cpu"), None
    with (
        mock.patch.multiple(
            gpu_worker,
            vmm_unavailable_reason=lambda _: None,
            all_reduce_int=lambda _group, value, _operation: value,
            get_world_group=mock.DEFAULT,
        ),
        mock.patch.object(Device, "allocate", allocate),
    ):
        for _ in range(2):  # vLLM asks the connector several times.
            assert worker.extensible_kv_cache_unsupported_reason() is None
    return held


@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
def test_the_slots_leave_vllms_margin_whole(role, start, monkeypatch, caplog_vllm):
    if not is_extensible():
        return
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

    from nixl_connector.testing.harness.worker import Worker

    initialize, cache_bytes = Worker.initialize_from_config, []

    def size_and_initialize(worker, configs):
        cache_config = worker._config.cache_config
        cache_config.enable_extensible_kv_cache = True
        held = size_cache(worker._config)
        cache_bytes.append(
            measure_kv_cache_bytes(
                init_free_memory=DEVICE_BYTES,
                free_memory=DEVICE_BYTES - WEIGHTS_BYTES - sum(held),
                committed_bytes=0,
                requested_memory=int(DEVICE_BYTES * cache_config.resolved_gpu_memory_utilization),
                transient_peak_bytes=PEAK_BYTES,
            )
        )
        initialize(worker, configs)
        assert not held
        assert not size_cache(worker._config)  # Too late: there is a connector.

    other = start("kv_both")
    monkeypatch.setattr(Worker, "initialize_from_config", size_and_initialize)
    monkeypatch.setattr(Device, "free_bytes", lambda _: 512 * MIB + MARGIN_BYTES)  # A quarter is too little.
    engine = start(role, {"staging_bytes": None}, aggregated=True)
    staging = engine.workers[0].connector.worker._agent._staging
    # A GPU also has a slot's worth for copies to the host. A worker that receives takes it from its slots.
    slots_bytes = staging._slots.nbytes + staging.slot_bytes * (role == "kv_producer")
    assert DEVICE_BYTES - WEIGHTS_BYTES - cache_bytes[0] - slots_bytes == PEAK_BYTES + MARGIN_BYTES
    assert "safety margin" not in caplog_vllm.text
    p, d = (engine, other) if role == "kv_producer" else (other, engine)
    assert outcome(hand_off(p, d, range(100))) == ("length", 99)


def test_room_is_made_beside_every_extensible_cache(tmp_path, caplog_vllm):
    if not is_extensible():
        return
    from nixl_connector.engine import headroom
    from nixl_connector.testing.harness.config import build_config
    from nixl_connector.testing.harness.executor import HarnessExecutor
    from nixl_connector.transport.worker.staging import MAX_SLOT_BYTES

    config = build_config(HarnessOptions("kv_consumer"), HarnessExecutor, tmp_path)
    config.device_config.device_type = "cuda"

    def reserved(extensible=True, utilization=None, buffer_device="cuda"):
        config.cache_config.enable_extensible_kv_cache = extensible
        config.cache_config.gpu_memory_utilization = utilization
        config.kv_transfer_config.kv_buffer_device = buffer_device
        nbytes = sum(size_cache(config))
        assert headroom.release(config) == nbytes
        return nbytes

    assert reserved(extensible=False) == 0
    assert reserved(buffer_device="cpu") == MAX_SLOT_BYTES
    # Just under 1, the margin still decides the cache's size.
    assert reserved() == reserved(utilization=0.99) == read_settings({}).staging_bytes
    assert "safety margin" not in caplog_vllm.text
    headroom.release(config)  # As if a later vLLM had not asked in time.
    assert "use vLLM's safety margin. Lower --gpu-memory-utilization" in caplog_vllm.text
