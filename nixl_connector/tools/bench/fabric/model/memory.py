"""Memory that has addresses and no pages."""

import bisect
import mmap

import torch

from nixl_connector.tools.bench.fabric.model.clock import Process
from nixl_connector.tools.bench.fabric.model.ledger import Area, Kind

_MAP_NORESERVE = 0x4000  # Python names it from 3.13 on.


class Memory:
    def __init__(self) -> None:
        self._areas: list[Area] = []
        self._starts: list[int] = []
        self._mappings: list[mmap.mmap] = []  # Kept, so that no address is used twice.

    def allocate(self, nbytes: int, kind: Kind, owner: Process) -> torch.Tensor:
        self._mappings.append(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE))
        tensor = torch.frombuffer(self._mappings[-1], dtype=torch.uint8)
        index = bisect.bisect(self._starts, start := tensor.data_ptr())
        self._starts.insert(index, start)
        self._areas.insert(index, Area(start, start + nbytes, kind, owner))
        return tensor

    def area_at(self, address: int) -> Area | None:
        """None for memory that is not the model's."""
        index = bisect.bisect(self._starts, address) - 1
        return self._areas[index] if index >= 0 and address < self._areas[index].end else None
