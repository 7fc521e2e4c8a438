"""The cache's device: allocation on it, and the CUDA stream and events that order copies against the model.

On CPU every operation is synchronous, so a fence passes at once.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np
import torch

from nixl_connector.errors import SetupError
from nixl_connector.handoff.data.io import IsPassed
from nixl_connector.transport.worker import cuda_memory

Task = Iterator[None]  # Yields whenever it has to wait.


class Device:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise SetupError(f"The KV cache is on {device.type!r}. This connector needs CUDA or CPU memory.")
        self.torch = device
        self.is_gpu = device.type == "cuda"
        # High priority: a copy is short, and a request or the wire is waiting for it.
        new_stream: Callable[..., torch.cuda.Stream] = torch.cuda.Stream
        self._stream = new_stream(device, priority=-1) if self.is_gpu else None
        self._allocations = ExitStack()

    def select(self) -> None:
        """Make this the thread's device. On a thread without a CUDA context, UCX gives up cuda_ipc."""
        if self.is_gpu:
            torch.cuda.set_device(self.torch)

    def adopt_thread(self) -> None:
        """Put the calling thread's work on the side stream, where it runs beside the model's."""
        self.select()
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)

    def fence(self) -> IsPassed:
        """Return a function that says whether the work that this thread has queued so far is done."""
        if not self.is_gpu:
            return lambda: True
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.torch))
        return event.query

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.torch)

    def allocate(self, nbytes: int, cache_region: torch.Tensor, *, pinned: bool = False) -> torch.Tensor:
        """Allocate bytes, valid until `free_all`. They are zeroed to spare the first hand-off page faults."""
        if not self.is_gpu:  # NumPy asks for huge pages, which are quicker to register, pin and copy.
            return torch.from_numpy(np.empty(nbytes, np.uint8)).zero_()
        if pinned or torch.version.hip:  # ROCm calls its devices "cuda" too, but has no CUDA driver.
            return torch.zeros(
                nbytes, dtype=torch.uint8, device="cpu" if pinned else self.torch, pin_memory=pinned
            )
        self.synchronize()  # This makes the device's context current, as the driver needs.
        return cuda_memory.allocate(nbytes, cache_region, self._allocations).zero_()

    def free_all(self) -> None:
        """Give GPU memory back to the driver now, even if tensors still refer to it."""
        self._allocations.close()

    def free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self.torch)[0] if self.is_gpu else None


def until(is_passed: IsPassed) -> Task:
    while not is_passed():
        yield
