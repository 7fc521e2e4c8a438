"""A worker's cache and its staging slots: one fixed allocation, whatever the size of cache or prompt."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from nixl_connector.config import Settings, TransferPath
from nixl_connector.errors import SetupError
from nixl_connector.handoff.commands import NULL_BLOCK
from nixl_connector.handoff.wire import Area, RankInfo
from nixl_connector.layout.extents import Extents, Tile, page_extents
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.log import log
from nixl_connector.transport.worker import copying
from nixl_connector.transport.worker.device import Device
from nixl_connector.transport.worker.nixl_agent import Memory, NixlAgent, TransportError
from nixl_connector.values import MIB

MAX_SLOT_BYTES = 8 * MIB
MIN_SLOTS = 16
MAX_SEND_SLOTS = 16
_SEND_ONLY_BYTES = (1 + MAX_SEND_SLOTS) * MAX_SLOT_BYTES
_PAGE_BYTES = 4096


def most_slot_bytes(settings: Settings, receives: bool) -> int:
    """The most memory that the slots may take. A worker that only sends needs fewer slots."""
    return min(settings.staging_bytes, settings.staging_bytes if receives else _SEND_ONLY_BYTES)


class Staging:
    """Registers the cache and the slots with NIXL, and copies between the two.

    Slot 0 is for probes. The control thread grants the next ones to sources, and the writer sends from the
    rest. `reserved_bytes` of the device's free memory were kept out of the KV cache for the slots.
    """

    def __init__(
        self,
        nixl: NixlAgent,
        device: Device,
        geometry: RankGeometry,
        regions: Sequence[torch.Tensor],
        settings: Settings,
        receives: bool,
        reserved_bytes: int = 0,
    ) -> None:
        self.device, self.regions = device, regions
        cache = self._register_cache(nixl, settings.transfer_path)
        budget_bytes = settings.staging_bytes
        if cache:
            budget_bytes = self._within_headroom(most_slot_bytes(settings, receives), reserved_bytes)
        self.slot_bytes = min(MAX_SLOT_BYTES, budget_bytes // MIN_SLOTS // _PAGE_BYTES * _PAGE_BYTES)
        through_host = self.device.is_gpu and not cache
        slots = budget_bytes // self.slot_bytes - 1 - through_host
        send_slots = min(MAX_SEND_SLOTS, slots // 4 if receives else slots)
        receive_slots = slots - send_slots if receives else 0
        self.free_send_slots = list(range(receive_slots + send_slots, receive_slots, -1))

        count = 1 + receive_slots + send_slots
        self._slots = self._allocate(count * self.slot_bytes, pinned=through_host).view(count, -1)
        # With host slots, kernels still copy on the device. One buffer is enough, as they share one stream.
        self._bounce = self._allocate(self.slot_bytes) if through_host else None
        self._checksum_weights: torch.Tensor | None = None
        try:
            (staging,) = nixl.register([self._slots.view(-1)])
        except TransportError as error:
            raise SetupError(
                f"NIXL cannot register {count * self.slot_bytes // MIB} MiB of staging memory ({error}). "
                "Raise the memlock limit (`ulimit -l unlimited`), or lower staging_bytes."
            ) from None
        self.cache_memory, self.slot_memory = Memory.of(cache), Memory.of([staging])
        # Warm up on another thread, so that torch allocates for the side stream and not in vLLM's pools.
        with ThreadPoolExecutor(1) as beside:
            copy_bytes_per_s = beside.submit(self._warm_up, geometry, settings.verify).result()
        self.info = RankInfo(
            geometry, nixl.metadata(), cache, staging, self.slot_bytes, receive_slots, copy_bytes_per_s
        )

    def gather(self, extents: Extents, slot: int) -> torch.Tensor:
        """Copy from the cache into a slot. Returns those bytes on the device, valid until the next copy."""
        packed = self._slots[slot, : extents.nbytes]
        if self._bounce is None:
            copying.gather(self.regions, extents, packed)
            return packed
        copying.gather(self.regions, extents, self._bounce)
        packed.copy_(self._bounce[: len(packed)], non_blocking=True)
        return self._bounce[: len(packed)]

    def scatter(self, extents: Extents, slot: int) -> None:
        packed = self._slots[slot, : extents.nbytes]
        if self._bounce is not None:
            packed = self._bounce[: len(packed)].copy_(packed, non_blocking=True)
        copying.scatter(self.regions, extents, packed)

    def checksum(self, data: torch.Tensor) -> torch.Tensor:
        if self._checksum_weights is None:  # A peer can ask for checksums, so any worker may need them.
            self._checksum_weights = copying.checksum_weights(self.device.torch)
        return copying.checksum(data, self._checksum_weights)

    def close(self) -> None:
        """Drop every tensor. vLLM calls `gc.freeze`, so the collector would never free them from a cycle."""
        del self._slots, self._bounce, self._checksum_weights
        self.regions = ()

    def _allocate(self, nbytes: int, *, pinned: bool = False) -> torch.Tensor:
        try:
            return self.device.allocate(nbytes, self.regions[0], pinned=pinned)
        except MemoryError as error:
            raise SetupError(
                f"No room for {nbytes // MIB} MiB of staging memory on {self.device.torch} ({error}). "
                "Lower --gpu-memory-utilization or staging_bytes."
            ) from None

    def _register_cache(self, nixl: NixlAgent, path: TransferPath) -> tuple[Area, ...]:
        if path is TransferPath.HOST:
            return ()
        try:
            return nixl.register(self.regions)
        except TransportError as error:
            problem = f"NIXL cannot register the KV cache on {self.device.torch} ({error})"
            if path is not TransferPath.AUTO:
                raise SetupError(
                    f'{problem}. Set transfer_path to "host", or run `nixl-connector doctor`.'
                ) from None
            log.warning("%s, so KV will travel through host memory. Run `nixl-connector doctor`.", problem)
            return ()

    def _within_headroom(self, wanted_bytes: int, reserved_bytes: int) -> int:
        """Shrink the slots to a quarter of free GPU memory. vLLM's activations and graphs need the rest."""
        free_bytes = self.device.free_bytes()
        if free_bytes is None or wanted_bytes <= max(free_bytes // 4, reserved_bytes):
            return wanted_bytes
        problem = f"Only {free_bytes // MIB} MiB are free on {self.device.torch}"
        remedy = 'Lower --gpu-memory-utilization or staging_bytes, or set kv_buffer_device to "cpu".'
        if free_bytes < 4 * MIN_SLOTS * MIB:
            raise SetupError(f"{problem}, too little for staging. {remedy}")
        log.warning("%s, so staging gets %d MiB. %s", problem, free_bytes // 4 // MIB, remedy)
        return free_bytes // 4

    @torch.inference_mode()  # vLLM may have made the cache in this mode, outside which it cannot be written.
    def _warm_up(self, geometry: RankGeometry, verify: bool) -> float:
        """Run each kind of copy once, since CUDA loads a kernel at its first use. Returns the copy rate."""
        self.device.adopt_thread()
        self.device.synchronize()
        for group in range(len(geometry.groups)) if self.device.is_gpu else ():
            page = page_extents(geometry, group, NULL_BLOCK)
            page = page.slice(0, min(page.nbytes, self.slot_bytes))
            packed = self.gather(page, 0)
            if verify:
                self.checksum(packed)
            copying.zero(self.regions, page)
            self.scatter(page, 0)  # This restores the page.
        return self._copy_rate()

    def _copy_rate(self) -> float:
        """Measure how many bytes a second can be gathered from the cache."""
        nbytes = min(self.slot_bytes, len(self.regions[0]))
        run_bytes = min(_PAGE_BYTES, nbytes)
        runs, best_s = nbytes // run_bytes, float("inf")
        for attempt in range(3):
            # Read another place each time, since a real hand-off's blocks are not in the CPU's cache.
            first = min(attempt * nbytes, len(self.regions[0]) - nbytes) // run_bytes
            extents = Extents(
                (Tile(np.zeros(runs, np.int64), (first + np.arange(runs)) * run_bytes, (), run_bytes),)
            )
            self.device.synchronize()
            started_at = time.perf_counter()
            self.gather(extents, 0)
            self.device.synchronize()
            best_s = min(best_s, time.perf_counter() - started_at)
        return nbytes / best_s
