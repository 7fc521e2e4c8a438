"""Fingerprints a checkpoint from samples of its weights, whatever its path and its division into files."""

import hashlib
import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

SAMPLE_BYTES = 4096
TOTAL_SAMPLES = 32768  # Shared among the tensors, but each gets at least one.
MAX_SAMPLES_PER_TENSOR = 64
MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.
_ARCHIVE_TAIL_BYTES = 1 << 20
_READERS = 16  # Network file systems answer many small reads at once far sooner than one after another.
_NOT_WEIGHTS = {"training_args", "optimizer", "scheduler", "scaler"}
_SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class _Tensor(NamedTuple):
    label: str
    start: int
    size: int


def weight_files(location: Path, *, prefer_consolidated: bool) -> list[Path]:
    """The files that vLLM loads from a folder, which may hold the same weights in several formats."""
    if location.is_file():
        return [location]
    consolidated = sorted(location.glob("consolidated*.safetensors"))
    if consolidated and prefer_consolidated:
        return consolidated
    index = location / "model.safetensors.index.json"
    if index.is_file():
        return sorted({location / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    for pattern in ("*.safetensors", "*.bin", "*.pt", "*.gguf"):
        if files := sorted(path for path in location.glob(pattern) if path.stem not in _NOT_WEIGHTS):
            return files
    raise FileNotFoundError(f"no weights in {location}")


def weights_digest(files: list[Path]) -> str:
    """A digest that differs if any tensor was retrained. An edit of a few of its rows can go unseen."""
    with ThreadPoolExecutor(_READERS) as pool:
        listed = list(pool.map(_tensors, files))
        samples = _samples_per_tensor(sum(map(len, listed)))
        by_file = pool.map(_digests, files, listed, [samples] * len(files))
        return _combined([digest for digests in by_file for digest in digests])


def pickled_digest(files: list[Path]) -> str | None:
    """For PyTorch's files: the `weights_digest` of the same tensors as safetensors. None for any other."""
    if any(path.suffix not in (".bin", ".pt") for path in files):
        return None
    try:
        loaded = [torch.load(path, map_location="cpu", weights_only=True, mmap=True) for path in files]
        tensors: dict[object, tuple[str, torch.Tensor]] = {}
        for name, tensor in (item for of_file in loaded for item in of_file.items()):
            label = f"{name} {_SAFETENSORS_DTYPES[tensor.dtype]} {list(tensor.shape)}"
            # Tied weights are one tensor with two names here, and have only the first in safetensors.
            tensors.setdefault((tensor.data_ptr() or name, tensor.shape, tensor.stride()), (label, tensor))
    except (RuntimeError, pickle.UnpicklingError, AttributeError, KeyError):
        return None  # Too old a format to map, or not a plain table of tensors.
    samples, digests = _samples_per_tensor(len(tensors)), []
    for label, tensor in tensors.values():
        content, digest = (
            tensor.detach().reshape(-1).view(torch.uint8).numpy(),
            hashlib.sha256(label.encode()),
        )
        for offset, length in _sample_ranges(len(content), samples):
            digest.update(content[offset : offset + length].tobytes())
        digests.append(digest.digest())
    return _combined(digests)


def _samples_per_tensor(tensors: int) -> int:
    return max(1, min(TOTAL_SAMPLES // max(tensors, 1), MAX_SAMPLES_PER_TENSOR))


def _combined(digests: list[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def _tensors(path: Path) -> list[_Tensor]:
    size = path.stat().st_size
    if path.suffix != ".safetensors":
        # Sample it in slices, and read all of its tail, where PyTorch keeps a checksum of every tensor.
        step = max(size // MAX_SAMPLES_PER_TENSOR, SAMPLE_BYTES)
        tail = range(max(size - _ARCHIVE_TAIL_BYTES, 0), size, SAMPLE_BYTES)
        slices = [(start, step) for start in range(0, size, step)] + [(start, SAMPLE_BYTES) for start in tail]
        return [_Tensor(f"{start} of {size}", start, min(length, size - start)) for start, length in slices]

    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(MAX_HEADER_BYTES, size - 8):
            raise ValueError(f"{path} is not a safetensors file")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors.append(
            _Tensor(f"{name} {entry['dtype']} {entry['shape']}", 8 + header_bytes + start, end - start)
        )
    return tensors


def _digests(path: Path, tensors: list[_Tensor], samples: int) -> list[bytes]:
    digests = []
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for tensor in tensors:
            digest = hashlib.sha256(tensor.label.encode())
            for offset, length in _sample_ranges(tensor.size, samples):
                digest.update(os.pread(file.fileno(), length, tensor.start + offset))
            digests.append(digest.digest())
    return digests


def _sample_ranges(size: int, samples: int) -> list[tuple[int, int]]:
    """Spreads (offset, length) pairs evenly. One is always at the end, where added tokens change the rows."""
    if size <= samples * SAMPLE_BYTES:
        return [(0, size)]
    last = size - SAMPLE_BYTES
    return [(last - last * index // max(samples - 1, 1), SAMPLE_BYTES) for index in range(samples)]
