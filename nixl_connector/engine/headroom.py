"""Makes room for the staging slots beside vLLM's extensible KV cache.

At a high utilisation that cache takes all the memory that is free after warm-up but for a safety margin, and
only then is the connector built. So a placeholder is held while vLLM measures, and the slots take its place.
Lowering the utilisation would not do: a budget replaces the margin rather than adding to it, and the margin's
size is not known before warm-up.
"""

from typing import Any

import torch
from vllm.distributed.kv_transfer import has_kv_transfer_group

from nixl_connector.config import TransferPath, read_settings
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import caller
from nixl_connector.engine.setup import receives, transfer_path
from nixl_connector.log import log
from nixl_connector.transport.worker.device import Device
from nixl_connector.transport.worker.staging import MAX_SLOT_BYTES, most_slot_bytes
from nixl_connector.values import MIB

# Global, because it is allocated before any connector exists.
_placeholder: tuple[Device, torch.Tensor] | None = None


def reserve(transfer: Any) -> None:
    """Allocates the placeholder, if the caller is a worker that is about to size an extensible cache."""
    global _placeholder
    if _placeholder is not None or has_kv_transfer_group():
        return
    worker = caller(Patch.FIND_WORKER, lambda owner: "init_snapshot" in getattr(owner, "__dict__", ()))
    if worker is None or not _is_extensible(worker.vllm_config.cache_config):
        return
    nbytes = _slots_bytes(transfer, worker.vllm_config.device_config.device_type)
    # Outside torch, as the slots will be. Else vLLM would count it into the cap that it sets on torch.
    device = Device(worker.device)
    try:
        _placeholder = device, device.allocate(nbytes, torch.empty(1, device=worker.device))
    except (MemoryError, torch.OutOfMemoryError):
        return  # The slots will shrink to fit, and `release` warns.
    log.info("Keeping %d MiB out of the KV cache for staging.", nbytes // MIB)


def release(vllm_config: Any) -> int:
    """Frees the placeholder, just before the slots are allocated. Returns its size in bytes."""
    global _placeholder
    if _placeholder is None:
        if _is_extensible(vllm_config.cache_config):
            log.warning(
                "No memory was kept out of the KV cache for staging, which may therefore use vLLM's safety "
                "margin. Lower --gpu-memory-utilization or staging_bytes."
            )
        return 0
    device, nbytes = _placeholder[0], _placeholder[1].nbytes
    _placeholder = None
    device.free_all()
    torch.cuda.empty_cache()  # On ROCm it was torch's, and the slots go by what the driver has free.
    return nbytes


def _is_extensible(cache_config: Any) -> bool:
    return bool(getattr(cache_config, "enable_extensible_kv_cache", False))  # From 0.34 on.


def _slots_bytes(transfer: Any, cache_device: str) -> int:
    """The most device memory that staging can take."""
    settings = read_settings(transfer.kv_connector_extra_config or {})
    if transfer_path(transfer, cache_device, settings.transfer_path) is TransferPath.HOST:
        return min(settings.staging_bytes, MAX_SLOT_BYTES)
    return most_slot_bytes(settings, receives(transfer, settings))
