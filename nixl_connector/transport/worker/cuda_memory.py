"""GPU memory straight from the CUDA driver, in a form that a peer can map over NVLink.

Torch's allocator will not do for that. With expandable segments, or inside vLLM's sleep pool, it gives
virtual memory, which UCX can export only with a fabric handle and only one chunk at a time. It also keeps
what is freed.
"""

import ctypes
from contextlib import ExitStack
from ctypes import Structure, byref, c_int, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from functools import cache
from types import SimpleNamespace

import torch

# From cuda.h.
_POINTER_IS_LEGACY_IPC_CAPABLE, _POINTER_ALLOWED_HANDLE_TYPES = 10, 14
_HANDLE_TYPE_FABRIC = 0x8
_ALLOCATION_PINNED = 1
_LOCATION_DEVICE = 1
_ACCESS_READ_WRITE = 3
_GRANULARITY_MINIMUM = 0


class _AllocationProperties(Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32_metadata", c_void_p),
        ("compression", c_uint8),
        ("gpudirect_rdma", c_uint8),
        ("usage", c_uint16),
        ("reserved", c_uint8 * 4),
    )


class _Access(Structure):
    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


def allocate(nbytes: int, cache_region: torch.Tensor, owner: ExitStack) -> torch.Tensor:
    """Allocate bytes on the cache's GPU, which are freed when `owner` closes. Raises MemoryError.

    The device's CUDA context must be current on the thread that calls this, and on the one that closes.
    """
    device = cache_region.device
    # Only a fabric handle reaches other hosts of an NVLink domain, so the slots have one if the cache does.
    if _has_fabric_handle(cache_region):
        address = _allocate_for_fabric(nbytes, device.index, owner)
    else:
        address = c_uint64()
        _call("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
        owner.callback(_driver().cuMemFree_v2, address)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _has_fabric_handle(tensor: torch.Tensor) -> bool:
    is_legacy, handle_types = c_int(), c_uint64()
    attributes = (c_int * 2)(_POINTER_IS_LEGACY_IPC_CAPABLE, _POINTER_ALLOWED_HANDLE_TYPES)
    answers = (c_void_p * 2)(ctypes.addressof(is_legacy), ctypes.addressof(handle_types))
    _call("cuPointerGetAttributes", 2, attributes, answers, c_uint64(tensor.data_ptr()))
    return not is_legacy.value and bool(handle_types.value & _HANDLE_TYPE_FABRIC)


def _allocate_for_fabric(nbytes: int, gpu: int, owner: ExitStack) -> c_uint64:
    properties = _AllocationProperties(
        _ALLOCATION_PINNED, _HANDLE_TYPE_FABRIC, _LOCATION_DEVICE, gpu, gpudirect_rdma=1
    )
    granularity, handle, address, zero = c_size_t(), c_uint64(), c_uint64(), c_uint64(0)
    _call("cuMemGetAllocationGranularity", byref(granularity), byref(properties), _GRANULARITY_MINIMUM)
    size = c_size_t(nbytes + -nbytes % granularity.value)
    _call("cuMemCreate", byref(handle), size, byref(properties), zero)
    owner.callback(_driver().cuMemRelease, handle)
    _call("cuMemAddressReserve", byref(address), size, granularity, zero, zero)
    owner.callback(_driver().cuMemAddressFree, address, size)
    _call("cuMemMap", address, size, zero, handle, zero)
    owner.callback(_driver().cuMemUnmap, address, size)
    access = _Access(_LOCATION_DEVICE, gpu, _ACCESS_READ_WRITE)
    _call("cuMemSetAccess", address, size, byref(access), c_size_t(1))
    return address


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        raise MemoryError(f"{name}: {text.value.decode() if text.value else code}")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
