"""Ordering against the model's work: a stream and events on CUDA. On CPU, work is done when it returns."""

from collections.abc import Callable, Iterator

import torch

from nixl_connector.handoff.errors import SetupError

IsPassed = Callable[[], bool]
Task = Iterator[None]  # Yields whenever it has to wait.


class Device:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise SetupError(f"The KV cache is on {device.type!r}. This connector needs CUDA or CPU memory.")
        self.torch = device
        self.is_gpu = device.type == "cuda"
        # High priority: a copy is short, and a request or the wire is waiting for it.
        self._stream = torch.cuda.Stream(device, priority=-1) if self.is_gpu else None  # type: ignore[no-untyped-call]

    def select(self) -> None:
        """Needed on each thread that touches NIXL, or UCX finds no CUDA context and gives up cuda_ipc."""
        if self.is_gpu:
            torch.cuda.set_device(self.torch)

    def adopt_thread(self) -> None:
        """From now on this thread's work runs beside the model's."""
        self.select()
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)

    def mark(self) -> IsPassed:
        """Tells when all that this thread has queued so far is done."""
        if not self.is_gpu:
            return lambda: True
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.torch))
        return event.query

    def finish(self) -> Task:
        yield from until(self.mark())

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.torch)

    def free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self.torch)[0] if self.is_gpu else None


def until(is_passed: IsPassed) -> Task:
    while not is_passed():
        yield
