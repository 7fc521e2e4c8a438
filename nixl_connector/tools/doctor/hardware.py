"""Checks of the devices, and of the known causes of a silent fall-back to TCP."""

import os
import re
from collections.abc import Iterator

from nixl_connector.tools.doctor.findings import Finding, Status
from nixl_connector.tools.doctor.machine import Machine, PciDevice, RdmaPort

RDMA_TRANSPORTS = ("ib", "rc", "dc", "ud", "srd")
_DISTANCES = ("on its PCIe switch", "on its NUMA node", "across CPU sockets")


def check_hardware(machine: Machine) -> Iterator[Finding]:
    for check in (_gpus, _rdma, _gpu_direct, _affinity, _memlock, _ucx_tls, _ucx_devices, _same_host):
        yield from check(machine)


def usable_ports(machine: Machine) -> list[RdmaPort]:
    """The RDMA ports that are active, and that UCX_NET_DEVICES allows."""
    names, excludes = read_list(machine.environ.get("UCX_NET_DEVICES", "all"))
    return [
        port
        for port in machine.rdma_ports
        if port.is_active and (port.name in names or port.pci.name in names) != excludes
    ]


def read_list(text: str) -> tuple[list[str], bool]:
    """The names in one of UCX's lists, and whether it means all but those."""
    names = [name.strip().lstrip("\\") for name in text.strip().removeprefix("^").split(",") if name.strip()]
    return ([], True) if "all" in names or not names else (names, text.strip().startswith("^"))


def _gpus(machine: Machine) -> Iterator[Finding]:
    if machine.gpus:
        yield Finding("gpu", Status.OK, ", ".join(gpu.name for gpu in machine.gpus) + ".")
    elif machine.nvidia_smi:
        message = f"CUDA_VISIBLE_DEVICES hides all {len(machine.nvidia_smi)} GPUs."
        yield Finding("gpu", Status.WARN, message, "Unset it, or list the GPUs that the engine uses.")
    else:
        remedy = "If the host has one, check `nvidia-smi`, and start the container with `--gpus all`."
        yield Finding("gpu", Status.NOTE, "No GPU is visible, so host memory is tested.", remedy)


def _rdma(machine: Machine) -> Iterator[Finding]:
    active = [port for port in machine.rdma_ports if port.is_active]
    if not machine.rdma_ports:
        remedy = "If the host has an adapter, load its driver (mlx5_ib, efa) and pass it to the container."
        yield Finding("rdma", Status.NOTE, "No RDMA device is visible: hosts will talk over TCP.", remedy)
    elif not active:
        message = f"No RDMA port is active: {', '.join(port.name for port in machine.rdma_ports)}."
        yield Finding("rdma", Status.WARN, message, "Check the cable, and the subnet manager or RoCE link.")
    elif not any(os.access(node, os.R_OK | os.W_OK) for node in machine.root.glob("dev/infiniband/uverbs*")):
        remedy = (
            "Load ib_uverbs. In a container add `--device /dev/infiniband`, or request the RDMA resource."
        )
        yield Finding("rdma", Status.WARN, "No /dev/infiniband/uverbs* can be opened.", remedy)
    else:
        yield Finding("rdma", Status.OK, ", ".join(f"{port.name} ({port.link})" for port in active) + ".")
        if not machine.has("etc/libibverbs.d/*"):
            remedy = "Install rdma-core (Debian: ibverbs-providers) if the network check shows TCP."
            yield Finding("rdma", Status.WARN, "/etc/libibverbs.d names no user-space driver.", remedy)


def _gpu_direct(machine: Machine) -> Iterator[Finding]:
    if not (machine.gpus and usable_ports(machine)):
        return
    if machine.has("sys/module/nvidia_peermem", "sys/kernel/mm/memory_peers/nv_mem"):
        yield Finding("gpudirect", Status.OK, "The peer-memory module is loaded.")
    elif "Open Kernel Module" in machine.read("proc/driver/nvidia/version"):
        yield Finding("gpudirect", Status.OK, "NVIDIA's open driver is loaded, which offers DMA-BUF.")
    else:
        remedy = 'Run `modprobe nvidia_peermem` on the host, or else set kv_buffer_device to "cpu".'
        yield Finding("gpudirect", Status.WARN, "RDMA adapters cannot reach GPU memory.", remedy)


def _affinity(machine: Machine) -> Iterator[Finding]:
    if not (ports := usable_ports(machine)):
        return
    for gpu in machine.gpus:
        distance, nearest = min((_distance(gpu, port.pci), port.name) for port in ports)
        message = f"{gpu.name} has {nearest} {_DISTANCES[distance]}."
        best, better = min((_distance(gpu, p.pci), p.name) for p in machine.rdma_ports if p.is_active)
        if best < distance:
            remedy = f"Add {better}, which is {_DISTANCES[best]}, to UCX_NET_DEVICES, or unset that."
            yield Finding("affinity", Status.WARN, message, remedy)
        elif distance == len(_DISTANCES) - 1:
            remedy = "Give the engine a GPU and an adapter on one socket: see `nvidia-smi topo -m`."
            yield Finding("affinity", Status.WARN, message, remedy)
        else:
            yield Finding("affinity", Status.OK, message)


def _distance(one: PciDevice, other: PciDevice) -> int:
    """An index into `_DISTANCES`. Two devices below the same root port share a PCIe switch."""
    if len(one.path) > 2 and one.path[:2] == other.path[:2]:
        return 0
    return 1 if one.numa_node == other.numa_node else 2


def _memlock(machine: Machine) -> Iterator[Finding]:
    if machine.memlock_bytes is None:
        yield Finding("memlock", Status.OK, "Unlimited.")
        return
    status = Status.WARN if usable_ports(machine) else Status.NOTE
    message = f"Locked memory is limited to {machine.memlock_bytes // 1024} KiB. RDMA locks all it registers."
    remedy = "For RDMA: `ulimit -l unlimited`, Docker's `--ulimit memlock=-1`, or the IPC_LOCK capability."
    yield Finding("memlock", status, message, remedy)


def _ucx_tls(machine: Machine) -> Iterator[Finding]:
    text = machine.environ.get("UCX_TLS", "all")
    names, excludes = read_list(text)
    if excludes:
        lacks_rdma = "ib" in names or "rc" in names
        lacks_cuda = any(name in names for name in ("cuda", "cuda_copy", "cuda_ipc"))
    else:
        lacks_rdma = not any(name.startswith(RDMA_TRANSPORTS) for name in names)
        lacks_cuda = not ("cuda" in names or {"cuda_copy", "cuda_ipc"} <= set(names))
    if lacks_rdma and usable_ports(machine):
        yield Finding("ucx", Status.WARN, f"UCX_TLS={text} leaves out RDMA.", "Unset it, or allow rc.")
    if lacks_cuda and machine.gpus:
        remedy = "Unset it, or allow cuda_copy and cuda_ipc."
        yield Finding("ucx", Status.WARN, f"UCX_TLS={text} leaves out a CUDA transport.", remedy)


def _ucx_devices(machine: Machine) -> Iterator[Finding]:
    text = machine.environ.get("UCX_NET_DEVICES", "all")
    names, excludes = read_list(text)
    present = [*machine.interfaces, *(port.name for port in machine.rdma_ports)]
    known = {*present, *(port.pci.name for port in machine.rdma_ports)}
    active = [port.name for port in machine.rdma_ports if port.is_active]
    if not excludes and (missing := [name for name in names if name not in known]):
        message = f"UCX_NET_DEVICES names {', '.join(missing)}, which this host lacks."
        yield Finding("ucx", Status.WARN, message, f"Choose among {', '.join(present)}.")
    elif active and not usable_ports(machine):
        message = f"UCX_NET_DEVICES={text} leaves out every active RDMA port."
        yield Finding("ucx", Status.WARN, message, f"Unset it, or add {','.join(active)}.")
    elif not excludes and names == ["lo"]:
        message = "UCX_NET_DEVICES=lo keeps KV on this host."
        yield Finding(
            "ucx", Status.NOTE, message, "For peers on other hosts, name the device that reaches them."
        )


def _same_host(machine: Machine) -> Iterator[Finding]:
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if machine.gpus and re.search(r"expandable_segments:\s*True", machine.environ.get(variable, "")):
            message = f"{variable} asks for expandable segments, which cuda_ipc may not be able to share."
            yield Finding("allocator", Status.WARN, message, "Remove expandable_segments for both engines.")
    if (scope := machine.read("proc/sys/kernel/yama/ptrace_scope")) in ("2", "3"):
        message = f"kernel.yama.ptrace_scope is {scope}, which rules out direct copies of host memory (cma)."
        yield Finding("same-host", Status.NOTE, message, "Set it to 1, or grant SYS_PTRACE where it is 2.")
    if machine.has(".dockerenv", "run/.containerenv") or "KUBERNETES_SERVICE_HOST" in machine.environ:
        message = "This is a container. cuda_ipc and cma reach only engines in the same PID namespace."
        remedy = (
            "Run engines of one host in one container, or share the namespaces (`--pid=host --ipc=host`)."
        )
        yield Finding("same-host", Status.NOTE, message, remedy)
