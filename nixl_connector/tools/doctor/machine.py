"""What sysfs, procfs and nvidia-smi say about a host."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nixl_connector.tools.host import query_gpus

_CAP_IPC_LOCK = 14


@dataclass(frozen=True, slots=True)
class PciDevice:
    name: str
    path: tuple[str, ...]  # From its root complex down, through each bridge.
    numa_node: str


@dataclass(frozen=True, slots=True)
class RdmaPort:
    name: str  # As UCX_NET_DEVICES has it: mlx5_0:1.
    is_active: bool
    link: str
    pci: PciDevice


@dataclass(frozen=True)
class Machine:
    root: Path
    environ: Mapping[str, str]

    def read(self, path: str | Path) -> str:
        """Reads a file under `root`. Empty if there is no such file."""
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return ""

    def has(self, *patterns: str) -> bool:
        return any(path for pattern in patterns for path in self.root.glob(pattern))

    @cached_property
    def interfaces(self) -> list[str]:
        return sorted(path.name for path in self.root.glob("sys/class/net/*"))

    @cached_property
    def rdma_ports(self) -> list[RdmaPort]:
        ports = []
        for port in sorted(self.root.glob("sys/class/infiniband/*/ports/*")):
            adapter, place = port.parents[1], port.relative_to(self.root)
            link = f"{self.read(place / 'link_layer')} {self.read(place / 'rate').partition(' (')[0]}".strip()
            is_active = self.read(place / "state").endswith(": ACTIVE")
            pci = self._pci(adapter.name, adapter / "device")
            ports.append(RdmaPort(f"{adapter.name}:{port.name}", is_active, link, pci))
        return ports

    @cached_property
    def gpus(self) -> list[PciDevice]:
        """The GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
        chosen, found = self.environ.get("CUDA_VISIBLE_DEVICES"), []
        words = [word.strip() for word in (chosen or "").split(",")]
        for index, uuid, bus_id, name in self.nvidia_smi:
            by_uuid = any(word.startswith("GPU-") and uuid.startswith(word) for word in words)
            if chosen is None or chosen.startswith("MIG-") or index in words or by_uuid:
                place = self.root / "sys/bus/pci/devices" / bus_id[-12:].lower()
                found.append(self._pci(f"GPU {index} ({name})", place))
        return found

    @cached_property
    def nvidia_smi(self) -> list[list[str]]:
        """Index, UUID, PCI address and name of every GPU. Empty if the command is missing or fails."""
        lines = query_gpus("index,uuid,pci.bus_id,name", self.environ)
        return [row for line in lines if len(row := line.split(", ", 3)) == 4]

    @cached_property
    def memlock_bytes(self) -> int | None:
        """How much memory this process may lock, or None if there is no limit."""
        capabilities = re.search(r"^CapEff:\s+([0-9a-f]+)", self.read("proc/self/status"), re.MULTILINE)
        if capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1:
            return None
        limit = re.search(r"^Max locked memory\s+(\d+)", self.read("proc/self/limits"), re.MULTILINE)
        return int(limit[1]) if limit else None

    def _pci(self, name: str, link: Path) -> PciDevice:
        parts = Path(os.path.realpath(link)).parts
        first = next((at for at, part in enumerate(parts) if re.fullmatch(r"pci\w+:\w+", part)), len(parts))
        return PciDevice(name, parts[first:], self.read(link.relative_to(self.root) / "numa_node"))
