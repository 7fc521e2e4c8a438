"""Makes room for the staging slots beside vLLM's extensible KV cache.

At full utilisation that cache takes all the memory that is free after warm-up but for a safety margin, and
only then is the connector built. So a placeholder is held while vLLM measures, and the slots take its place.
Lowering the utilisation would not do: a budget replaces the margin rather than adding to it, and the margin's
size is not known before warm-up.
"""

from typing import Any

import torch
from vllm.distributed.kv_transfer import has_kv_transfer_group

from nixl_connector.engine.setup import transfer_path
from nixl_connector.engine.versions.reach import caller
from nixl_connector.handoff.reasons import log
from nixl_connector.handoff.settings import MIB, Path, read_settings
from nixl_connector.transport.device import Device
from nixl_connector.transport.staging import MAX_SEND_SLOTS, MAX_SLOT_BYTES

# The process's, as there is no connector yet to own it.
_placeholder: tuple[Device, torch.Tensor] | None = None


def reserve(transfer: Any) -> None:
    """Hold the slots' memory, if the caller is a worker that is about to size such a cache."""
    global _placeholder
    if _placeholder is not None or has_kv_transfer_group():
        return
    worker = caller(lambda owner: "init_snapshot" in getattr(owner, "__dict__", ()))
    if worker is None or not _takes_all_memory(worker.vllm_config.cache_config):
        return
    nbytes = _slots_bytes(transfer, worker.vllm_config.device_config.device_type)
    # Outside torch, as the slots will be. Else vLLM would count it into the cap that it sets on torch.
    device = Device(worker.device)
    try:
        _placeholder = device, device.allocate(nbytes, torch.empty(1, device=worker.device))
    except (MemoryError, torch.OutOfMemoryError):
        return  # The slots will shrink to fit, and `release` warns.
    log.info("Keeping %d MiB out of the KV cache for staging.", nbytes // MIB)


def release(vllm_config: Any) -> None:
    """Give the memory back, just before the slots are allocated."""
    global _placeholder
    if _placeholder is not None:
        _placeholder[0].free_all()
        _placeholder = None
        torch.cuda.empty_cache()  # On ROCm it was torch's, and the slots go by what the driver has free.
    elif _takes_all_memory(vllm_config.cache_config):
        log.warning(
            "No memory was kept out of the KV cache for staging, which therefore uses vLLM's safety margin. "
            "Lower --gpu-memory-utilization or staging_bytes."
        )


def _takes_all_memory(cache_config: Any) -> bool:
    """An operator who lowers the utilisation has made room, and a cache of a given size is not extensible."""
    is_extensible = getattr(cache_config, "enable_extensible_kv_cache", False)  # From 0.34 on.
    return bool(is_extensible) and cache_config.resolved_gpu_memory_utilization >= 1


def _slots_bytes(transfer: Any, cache_device: str) -> int:
    """The most device memory that staging can take."""
    settings = read_settings(transfer.kv_connector_extra_config or {})
    if transfer_path(transfer, cache_device, settings.transfer_path) is Path.HOST:
        return min(settings.staging_bytes, MAX_SLOT_BYTES)
    if not transfer.is_kv_consumer:
        return min(settings.staging_bytes, (1 + MAX_SEND_SLOTS) * MAX_SLOT_BYTES)
    return settings.staging_bytes
