"""Builds the stand-in driver, and reaches it from a process that runs on it."""

import ctypes
import importlib.util
import os
import subprocess
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent


class Counts(ctypes.Structure):
    """`stand_in_counts` of driver.c."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in (
            *("own_bytes", "peer_bytes", "opened_handles", "peer_copies", "peer_copy_bytes"),
            *("batches", "local_copies", "stream_syncs", "misuses"),
        )
    )


def build(folder):
    # Triton ships NVIDIA's own header, so the compiler holds the stand-in to the real signatures.
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    for name, arguments in {
        "libcuda.so.1": [f"-I{headers}", HERE / "driver.c", HERE / "unsupported.c"],
        "libnvidia-ml.so.1": ["-DNVML", HERE / "unsupported.c"],
    }.items():
        options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run(["cc", *options, *arguments], check=True)


def environment(folder):
    """Puts every Python process on the stand-in that was built in `folder`, ahead of any real driver."""

    def first_in(variable, *paths):
        return os.pathsep.join(filter(None, (*map(str, paths), os.environ.get(variable))))

    return {
        "LD_LIBRARY_PATH": first_in("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": first_in("PYTHONPATH", HERE / "site", HERE.parents[2]),
        "OMP_NUM_THREADS": "1",
        "UCX_NET_DEVICES": "lo",
        # UCX would patch the driver's code to follow its allocations.
        "UCX_MEM_CUDA_HOOK_MODE": "none",
        "UCX_MEMTYPE_CACHE": "n",
    }


@cache
def load():
    """Raises AttributeError if the loader has found another driver."""
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_free.argtypes = (ctypes.c_uint64,)
    library.stand_in_map_chunks.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_bool)
    library.stand_in_map_chunks.restype = ctypes.c_uint64
    return library


def counts():
    found = Counts.in_dll(load(), "stand_in_counts")
    return {name: getattr(found, name) for name, _ in Counts._fields_}


def capacity_bytes():
    return ctypes.c_long.in_dll(load(), "stand_in_capacity_bytes")


def device_name():
    name = ctypes.create_string_buffer(64)
    load().cuDeviceGetName(name, len(name), 0)
    return name.value.decode()
