"""A worker's cache and its staging slots: a fixed amount of memory, whatever the size of cache or prompt."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from nixl_connector.config import Settings, TransferPath
from nixl_connector.errors import SetupError
from nixl_connector.handoff.commands import NULL_BLOCK
from nixl_connector.handoff.data.io import Scatter, TransportError
from nixl_connector.handoff.data.slots import Pools, Slots, divide
from nixl_connector.handoff.data.windows import slots_for_a_piece
from nixl_connector.handoff.wire import Area, RankInfo
from nixl_connector.layout.extents import Extents, Tile, page_extents
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.layout.located import Cut
from nixl_connector.log import log
from nixl_connector.transport.worker import copier, copying
from nixl_connector.transport.worker.checksums import Checksum, Checksums
from nixl_connector.transport.worker.device import Device
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from nixl_connector.values import MIB

MAX_SLOT_BYTES = 8 * MIB
MIN_SLOTS = 16
MAX_SEND_SLOTS = 28
MAX_PART_SLOTS = 8
PINNED_SLOTS = 16  # With the one for probes. Torch rounds pinned memory up to a power of two.
_SEND_ONLY_BYTES = (2 + MAX_SEND_SLOTS) * MAX_SLOT_BYTES
_PAGE_BYTES = 4096
_GPU_COPIES = 8  # Timed together, since preparing one takes longer than the GPU does.


def most_slot_bytes(settings: Settings, receives: bool) -> int:
    """The most memory that the slots may take. A worker that only sends needs fewer slots."""
    return min(settings.staging_bytes, settings.staging_bytes if receives else _SEND_ONLY_BYTES)


class Staging:
    """Registers the cache and the slots with NIXL, and copies between the two.

    Slot 0 is for probes. The loader has sources write to the next ones, and the writer sends from the
    last. `reserved_bytes` of the device's free memory were kept out of the KV cache for the slots.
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
        through_host = device.is_gpu and not cache
        # Whether a GPU's own memory is quick to write shows only on each link, so `auto` prepares for both.
        has_both = device.is_gpu and bool(cache) and settings.transfer_path is TransferPath.AUTO
        count = budget_bytes // self.slot_bytes - (through_host or has_both)
        count = count if receives else min(count, 1 + MAX_SEND_SLOTS)
        receive, send = divide(count, MAX_SEND_SLOTS, receives=receives)
        self._slots = self._allocate(count * self.slot_bytes, pinned=through_host)
        # With host slots, kernels still copy on the device. One buffer is enough, as they share one stream.
        self._bounce = self._allocate(self.slot_bytes) if through_host or has_both else self._slots[:0]
        self._is_on_host = through_host
        self._copier: copier.Copier | None = copier.Copier(regions)
        self._checksums: Checksums | None = None
        try:
            (staging,) = nixl.register([self._slots])
        except TransportError as error:
            raise SetupError(
                f"NIXL cannot register {len(self._slots) // MIB} MiB of staging memory ({error}). "
                "Raise the memlock limit (`ulimit -l unlimited`), or lower staging_bytes."
            ) from None
        self._pinned: torch.Tensor | None
        self._pinned, pinned = self._add_pinned(nixl) if has_both else (None, None)
        pinned_receive, pinned_send = divide(PINNED_SLOTS, MAX_SEND_SLOTS, receives=receives, is_pinned=True)
        self.to_receive = Pools(receive, None if pinned is None else pinned_receive)
        self.to_send = Pools(send, None if pinned is None else pinned_send)
        # Warm up on another thread, so that torch allocates for the side stream and not in vLLM's pools.
        with ThreadPoolExecutor(1) as beside:
            copy_bytes_per_s = beside.submit(self._warm_up, geometry, settings.verify).result()
        self.info = RankInfo(
            geometry,
            nixl.metadata(),
            cache,
            staging,
            self.slot_bytes,
            receive.free,
            copy_bytes_per_s,
            part_slots=1 if through_host else min(slots_for_a_piece(send.free), MAX_PART_SLOTS),
            pinned=pinned,
            pinned_slots=0 if pinned is None else pinned_receive.free,
            beacon=nixl.beacon,
        )

    def gather(self, cut: Cut, slots: Slots) -> None:
        assert self._copier is not None
        self._copier.gather(cut, *self._on_device(slots))
        if slots.is_pinned or self._is_on_host:
            self._on_host(slots, cut.nbytes).copy_(self._bounce[: cut.nbytes], non_blocking=True)

    def plan_scatter(self, cut: Cut, slots: Slots) -> Scatter:
        assert self._copier is not None
        scatter = self._copier.plan_scatter(cut, *self._on_device(slots))
        if not (slots.is_pinned or self._is_on_host):
            return scatter
        on_host, on_device = self._on_host(slots, cut.nbytes), self._bounce[: cut.nbytes]

        def by_way_of_the_device() -> None:
            on_device.copy_(on_host, non_blocking=True)
            scatter()

        return by_way_of_the_device

    def checksum(self, slots: Slots, nbytes: int) -> Checksum:
        """Of the bytes that have just been gathered into these slots."""
        if self._checksums is None:  # A peer can ask for checksums, so any worker may need them.
            self._checksums = Checksums(self.device.torch)
        memory, start_byte = self._on_device(slots)
        return self._checksums.of(memory[start_byte : start_byte + nbytes])

    def close(self) -> None:
        """Drop every tensor. vLLM calls `gc.freeze`, so the collector would never free them from a cycle."""
        del self._slots, self._pinned, self._bounce
        self.regions, self._copier, self._checksums = (), None, None

    def _on_device(self, slots: Slots) -> tuple[torch.Tensor, int]:
        """The memory in which the device's kernels have these slots' bytes, and where those start."""
        if slots.is_pinned or self._is_on_host:
            return self._bounce, 0
        return self._slots, slots.first * self.slot_bytes

    def _on_host(self, slots: Slots, nbytes: int) -> torch.Tensor:
        memory = self._pinned if slots.is_pinned and self._pinned is not None else self._slots
        return memory[slots.first * self.slot_bytes : slots.first * self.slot_bytes + nbytes]

    def _add_pinned(self, nixl: NixlAgent) -> tuple[torch.Tensor, Area] | tuple[None, None]:
        try:
            slots = self.device.allocate(PINNED_SLOTS * self.slot_bytes, self.regions[0], pinned=True)
            return slots, nixl.register([slots])[0]
        except (RuntimeError, TransportError) as error:
            log.warning(
                "Going on without slots in pinned host memory (%s), so a link without GPUDirect will be "
                "slow. Raise the memlock limit (`ulimit -l unlimited`).",
                error,
            )
            return None, None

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
        slot = Slots(0, 1, self._pinned is not None)
        buffer = self._on_device(slot)[0][: self.slot_bytes]
        for group in range(len(geometry.groups)) if self.device.is_gpu else ():
            page = page_extents(geometry, group, NULL_BLOCK)
            page = page.slice(0, min(page.nbytes, self.slot_bytes))
            copying.gather(self.regions, page, buffer)
            copying.zero(self.regions, page)
            copying.scatter(self.regions, page, buffer)  # This restores the page.
        if self.device.is_gpu:
            copier.warm_up(self.device.torch)
            self._on_host(slot, self.slot_bytes).copy_(buffer, non_blocking=True)
            if verify:
                self.checksum(slot, self.slot_bytes)
        # A GPU shows its rate only on a copy that lasts longer than its launch.
        is_roomy = self.device.is_gpu and not self._is_on_host
        return self._copy_rate(self._slots[: MAX_PART_SLOTS * self.slot_bytes] if is_roomy else buffer)

    def _copy_rate(self, buffer: torch.Tensor) -> float:
        """Measure how many bytes a second can be gathered from the cache."""
        nbytes = min(len(buffer), len(self.regions[0]))
        run_bytes = min(max(_PAGE_BYTES, len(buffer) // 2048), nbytes)
        runs, best_s = nbytes // run_bytes, float("inf")
        times = _GPU_COPIES if self.device.is_gpu else 1
        for attempt in range(3):
            # Read another place each time, since a real hand-off's blocks are not in the CPU's cache.
            first = min(attempt * nbytes, len(self.regions[0]) - nbytes) // run_bytes
            extents = Extents(
                (Tile(np.zeros(runs, np.int64), (first + np.arange(runs)) * run_bytes, (), run_bytes),)
            )
            self.device.synchronize()
            started_at = time.perf_counter()
            copying.gather(self.regions, extents, buffer, times=times)
            self.device.synchronize()
            best_s = min(best_s, time.perf_counter() - started_at)
        return nbytes * times / best_s
