"""Gives a CPU build of torch tensors that say they are on a GPU, over the stand-in driver.

Each operation on them is a view, a kernel that is queued on the current stream, or else a host sync. One that
is not listed here counts as a sync, so new code cannot slip past the tests that forbid those.
"""

import ctypes
import threading
import weakref
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.with_nixl.cuda import driver, streams

_FINGERPRINT = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "storage_offset"}
_VIEWS = {"__getitem__", "as_strided", "split", "unbind", "unfold", "view"}
_IN_PLACE = {"add_", "copy_", "fill_", "index_copy_", "index_fill_", "mul_", "zero_"}
_WITH_RESULT = {"add", "cat", "long", "mul", "new_zeros", "sum"}
_UNWRITTEN = 0xEE
_plainly = torch._C.DisableTorchFunctionSubclass


class Call(NamedTuple):
    thread: str
    stream: str  # Its kind.
    name: str
    dtype: torch.dtype | None
    waits: bool  # The host waits for the device.


class Chunks(NamedTuple):
    """Virtual memory, such as torch's expandable segments and vLLM's own allocators give."""

    chunk_bytes: int
    with_fabric_handles: bool = False


calls: list[Call] = []
chunks: Chunks | None = None  # How torch allocates from now on. None: with cuMemAlloc.
_temporaries = weakref.WeakValueDictionary()


class DeviceTensor(torch.Tensor):
    is_cuda = True

    @property
    def device(self):
        return self._stand_in_device

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with _plainly():
            if function.__name__ in _FINGERPRINT:
                return function(*args, **(kwargs or {}))
            return _operate(function, args, kwargs or {})


def _operate(function, args, kwargs):
    name, tensors = function.__name__, [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
    devices = {tensor.device for tensor in tensors if isinstance(tensor, DeviceTensor)}
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor) and tensor.dim()]
    if len(devices) > 1 or (on_host and name != "copy_") or name == "numpy":
        raise RuntimeError(f"{name} was given tensors on more than one device")
    (device,) = devices

    def run():
        return function(*args, **kwargs)

    if name in _VIEWS and len(tensors) == 1:
        return _on(device, run())
    if name == "index_copy_" and torch.are_deterministic_algorithms_enabled() and not args[0].is_contiguous():
        # On CUDA, torch then calls the sorting index_put_, which starts with a dense copy of its target.
        raise torch.OutOfMemoryError(f"tried to allocate {args[0].numel() * args[0].itemsize} bytes")

    stream = streams.current_stream(device)
    if name in _IN_PLACE or "out" in kwargs:
        result = kwargs.get("out", args[0])
        waits = bool(on_host) and not (kwargs.get("non_blocking") and _is_pinned(on_host[0]))
        stream.put(run)
    elif name in _WITH_RESULT:
        like = function(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
        result, waits = _temporary(like, device), False
        stream.put(lambda: result.copy_(run()))
    else:
        result, waits = None, True
    calls.append(Call(threading.current_thread().name, stream.kind, name, tensors[0].dtype, waits))
    if waits:
        stream.synchronize()
    return _on(device, run()) if result is None else result


def _on(device, results):
    def move(tensor):
        with _plainly():
            tensor = tensor.as_subclass(DeviceTensor)
        tensor._stand_in_device = device
        return tensor

    return tree_map_only(torch.Tensor, move, results)


# Memory.


def device_bytes():
    """All that this process has allocated on the devices, and not given back."""
    return driver.counts()["own_bytes"] + sum(array.nbytes for array in list(_temporaries.values()))


def _temporary(like, device):
    """Device memory that UCX never sees, and that therefore needs no driver."""
    array = np.full(max(like.nbytes, 1), _UNWRITTEN, np.uint8)
    _temporaries[id(array)] = array
    return _on(device, torch.from_numpy(array[: like.nbytes]).view(like.dtype).view(like.shape))


def _allocate(shape, device):
    library, nbytes = driver.load(), prod(shape)
    streams.set_device(device)
    if chunks is not None:
        address = library.stand_in_map_chunks(-(-nbytes // chunks.chunk_bytes), *chunks)
        return _over((ctypes.c_char * nbytes).from_address(address), shape, device)
    address = ctypes.c_uint64()
    if library.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(nbytes)):
        raise torch.OutOfMemoryError(f"tried to allocate {nbytes} bytes")
    memory = (ctypes.c_char * nbytes).from_address(address.value)
    weakref.finalize(memory, library.stand_in_free, address).atexit = False
    return _over(memory, shape, device)


def _over(memory, shape, device):
    return _on(device, torch.frombuffer(memory, dtype=torch.uint8).view(shape))


def _is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_stand_in_pinned")


def _pin(tensor):
    tensor.untyped_storage().is_stand_in_pinned = True
    return tensor


# What replaces torch's own functions.


def _is_cuda(device):
    return isinstance(device, torch.device) and device.type == "cuda"


def _factory(original):
    def make(*args, device=None, pin_memory=False, **options):
        if not _is_cuda(device):
            tensor = original(*args, device=device, **options)
            return _pin(tensor) if pin_memory else tensor
        like = original(*args, device="meta", **options)
        tensor = _allocate(like.shape, device) if like.dtype is torch.uint8 else _temporary(like, device)
        return tensor if original.__name__ == "empty" else tensor.fill_(args[1] if args[1:] else 0)

    return make


def _as_tensor(original):
    def as_tensor(data, *args, **options):
        if (interface := getattr(data, "__cuda_array_interface__", None)) is None:
            return original(data, *args, **options)
        assert interface["typestr"] == "|u1" and interface["version"] == 2
        (address, _), shape = interface["data"], interface["shape"]
        return _over((ctypes.c_char * prod(shape)).from_address(address), shape, options["device"])

    return as_tensor


def _to(original):
    def to(tensor, *args, **options):
        if not (args and _is_cuda(args[0])):
            return original(tensor, *args, **options)
        return _temporary(tensor, args[0]).copy_(tensor, **options)

    return to


def _synchronize(device):
    calls.append(Call(threading.current_thread().name, "all", "synchronize", None, waits=True))
    streams.synchronize(device)


def _memory_info(device):
    total_bytes = driver.capacity_bytes().value
    return total_bytes - device_bytes(), total_bytes


def install():
    driver.load()
    for name in ("Stream", "Event", "set_device", "set_stream", "current_stream"):
        setattr(torch.cuda, name, getattr(streams, name))
    torch.cuda.synchronize, torch.cuda.mem_get_info = _synchronize, _memory_info
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: streams.DEVICES
    torch.cuda.get_device_name = lambda device=None: driver.device_name()
    for name in ("empty", "zeros", "full"):
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.as_tensor, torch.Tensor.to = _as_tensor(torch.as_tensor), _to(torch.Tensor.to)
    torch.Tensor.pin_memory = lambda tensor: _pin(tensor.clone())
