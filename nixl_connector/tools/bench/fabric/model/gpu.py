"""A GPU for each process: streams on which torch's calls take modelled time and move no bytes."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.model.clock import US, Clock, Process
from nixl_connector.tools.bench.fabric.model.ledger import Area, Kind, Ledger
from nixl_connector.tools.bench.fabric.model.memory import Memory
from nixl_connector.tools.bench.fabric.model.waiting import replace
from nixl_connector.transport.worker.device import Device

FREE_BYTES = 8 << 30  # What vLLM leaves of an 80 GB GPU by default.


class Gpus:
    """Each GPU has the model's stream and the connector's. Neither slows the other."""

    def __init__(self, clock: Clock, constants: Constants, memory: Memory, ledger: Ledger) -> None:
        self._clock, self._constants, self._memory, self._ledger = clock, constants, memory, ledger
        self._idle_at_s: defaultdict[tuple[Process, bool], float] = defaultdict(float)
        self._adopted: set[object] = set()  # The threads on the connector's stream.
        self.run_step = clock.modelled(self._run_step)
        self.launch_layer = clock.modelled(self._launch_layer)
        self.wait_for_stream = clock.modelled(self._wait_for_stream)

    def install(self) -> None:
        modelled, make_device = self._clock.modelled, Device.__init__

        def make_gpu(device: Device, *arguments: Any) -> None:
            make_device(device, *arguments)
            device.is_gpu = True

        replace(
            Device,
            __init__=make_gpu,
            select=lambda _: None,
            adopt_thread=lambda _: self._adopted.add(self._clock.current),
            fence=modelled(lambda _: self._fence()),
            synchronize=modelled(lambda _: self._synchronize()),
            allocate=modelled(lambda _, nbytes, *__, pinned=False: self._allocate(nbytes, pinned)),
            free_bytes=lambda _: FREE_BYTES,
        )
        replace(
            torch,
            index_select=self._kernel(torch.index_select, _gathered),
            add=self._index_work(torch.add, lambda: self._constants.kernel_gb_per_s),
            # With a cache in host memory, this is all that is left of an index's upload.
            from_numpy=self._index_work(torch.from_numpy, lambda: self._constants.pcie_gb_per_s),
        )
        replace(
            torch.Tensor,
            index_copy_=self._kernel(torch.Tensor.index_copy_, _scattered),
            index_fill_=self._kernel(torch.Tensor.index_fill_, _filled),
            copy_=self._kernel(torch.Tensor.copy_, _copied),
        )

    def _run_step(self) -> None:
        """Queue a decode step once the one before has ended, so that one is always under way."""
        self._wait_for_stream()
        self._idle_at_s[self._stream()] = self._clock.now_s() + self._constants.step_ms / 1e3

    def _launch_layer(self, python_s: float, kernels: int, device_s: float) -> None:
        """Each launch lets the GIL go, so the layer is late by whatever our threads then do with it."""
        self._clock.hold(python_s)
        self._clock.release(kernels * self._constants.launch_us * US)
        stream = self._stream()
        self._idle_at_s[stream] = max(self._idle_at_s[stream], self._clock.now_s()) + device_s

    def _wait_for_stream(self) -> None:
        self._clock.sleep(max(0, self._idle_at_s[self._stream()] - self._clock.now_s()))

    def _stream(self) -> tuple[Process, bool]:
        return self._clock.current.process, self._clock.current in self._adopted

    def _allocate(self, nbytes: int, pinned: bool) -> torch.Tensor:
        return self._memory.allocate(nbytes, Kind.PINNED if pinned else Kind.GPU, self._clock.current.process)

    def _fence(self) -> Callable[[], bool]:
        self._clock.hold(self._constants.event_us * US)
        passes_at_s = self._idle_at_s[self._stream()]

        def is_passed() -> bool:
            self._clock.hold(self._constants.event_query_us * US)
            return self._clock.now_s() >= passes_at_s

        return self._clock.modelled(is_passed)

    def _synchronize(self) -> None:
        idle_at_s = max(self._idle_at_s[self._clock.current.process, side] for side in (False, True))
        self._clock.release(max(0, idle_at_s - self._clock.now_s()))

    def _kernel(self, real: Callable[..., Any], operands: Callable[..., "_Operands"]) -> Callable[..., Any]:
        """Model a call whose operands are in the model's memory. Any other is the process's real work."""

        @self._clock.modelled
        def launch(*args: Any, **kwargs: Any) -> torch.Tensor | None:
            source, target, nbytes = operands(*args, **kwargs)
            areas = self._area_of(source), self._area_of(target)
            if not any(areas):
                return None
            on_host = any(area is not None and area.kind is Kind.PINNED for area in areas)
            began_s = self._clock.now_s()
            rate = self._constants.pcie_gb_per_s if on_host else self._constants.kernel_gb_per_s
            ends_s = self._launch(nbytes, rate)
            if not on_host:  # A copy engine does those, beside the model's kernels.
                self._ledger.kernel_s[self._clock.current.process] += nbytes / (rate * 1e9)
            if source is not None:
                self._ledger.move(*areas, nbytes, began_s, ends_s)
            if target is None:
                raise NotImplementedError("the modelled GPU gathers only into a tensor given as `out`")
            return target

        def call(*args: Any, **kwargs: Any) -> Any:
            result = launch(*args, **kwargs)
            return real(*args, **kwargs) if result is None else result

        return call

    def _index_work(self, real: Callable[..., Any], gb_per_s: Callable[[], float]) -> Callable[..., Any]:
        """Model a call that makes an index on the connector's stream. It is also run, for its shape."""

        @self._clock.modelled
        def launch(*args: Any, **kwargs: Any) -> Any:
            result = real(*args, **kwargs)
            self._launch(result.nbytes, gb_per_s())
            return result

        return lambda *args, **kwargs: (launch if self._stream()[1] else real)(*args, **kwargs)

    def _launch(self, nbytes: int, gb_per_s: float) -> float:
        """Returns when the kernel ends."""
        stream, launch_s = self._stream(), self._constants.launch_us * US
        starts_s = max(self._idle_at_s[stream], self._clock.now_s() + launch_s)
        ends_s = self._idle_at_s[stream] = starts_s + nbytes / (gb_per_s * 1e9)
        self._ledger.kernels += 1
        self._clock.release(launch_s)
        return ends_s

    def _area_of(self, tensor: torch.Tensor | None) -> Area | None:
        return None if tensor is None else self._memory.area_at(tensor.data_ptr())


_Operands = tuple[torch.Tensor | None, torch.Tensor | None, int]  # Source, target and bytes.


def _gathered(source: torch.Tensor, dim: int, index: torch.Tensor, out: Any = None) -> _Operands:
    return source, out, _selected_bytes(source, dim, index)


def _scattered(target: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> _Operands:
    return source, target, _selected_bytes(target, dim, index)


def _filled(target: torch.Tensor, dim: int, index: torch.Tensor, value: object) -> _Operands:
    return None, target, _selected_bytes(target, dim, index)


def _copied(target: torch.Tensor, source: Any, non_blocking: bool = False) -> _Operands:
    return source if isinstance(source, torch.Tensor) else None, target, target.nbytes


def _selected_bytes(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> int:
    return tensor.numel() // max(1, tensor.shape[dim]) * index.numel() * tensor.element_size()
