"""What this host offers: ports, GPUs and a vLLM build."""

import importlib.metadata
import os
import random
import socket
import subprocess
from collections import deque
from collections.abc import Mapping

from nixl_connector.errors import CommandError

# Below Linux's ephemeral range: an engine binds its ports a minute after we chose them, and by
# then an outgoing connection could have taken an ephemeral one. Also below the default ports of
# torch, vLLM and vllm-router, and Kubernetes' node ports, which start at 29000.
PORTS = range(20000, 29000)
MAX_RESERVATIONS = 128  # Each takes a file descriptor, so the oldest are given up.
_handed_out: set[int] = set()
_reservations: deque[socket.socket] = deque()


def free_port(count: int = 1) -> int:
    """The first of `count` consecutive free loopback ports, reserved, and none of them returned before."""
    for first in random.SystemRandom().sample(PORTS[:-count], 200):
        ports = range(first, first + count)
        if _handed_out.isdisjoint(ports) and all(
            _reserve(port) and bind_error("127.0.0.1", port) is None for port in ports
        ):
            _handed_out.update(ports)
            return first
    raise CommandError(f"found no {count} free ports in a row from {PORTS.start} to {PORTS.stop}")


def _reserve(port: int) -> bool:
    """Keeps our other processes from choosing a port whose server has yet to bind it.

    It binds an abstract socket, whose name is unique in the network namespace and is freed when we end.
    """
    reservation = socket.socket(socket.AF_UNIX)
    try:
        reservation.bind(f"\0nixl-connector-port-{port}")
    except OSError:
        reservation.close()
        return False
    _reservations.append(reservation)
    if len(_reservations) > MAX_RESERVATIONS:
        _reservations.popleft().close()
    return True


def bind_error(host: str, port: int) -> str | None:
    """Why a server could not listen there, if it could not."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return str(error.strerror).partition(" (")[0]
    return None


def installed_version(distribution: str) -> str | None:
    """The version in the package's metadata, since importing vLLM takes many seconds."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_cpu_build(version: str) -> bool:
    """Whether a version of vLLM or torch, such as 0.32.0+cpu, is that of a build without GPU support."""
    return "cpu" in version.partition("+")[2]


def visible_gpus() -> list[str]:
    """The ids of the GPUs that this process may use, as CUDA_VISIBLE_DEVICES takes them."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    return query_gpus("index", os.environ)


def query_gpus(columns: str, environ: Mapping[str, str]) -> list[str]:
    """Asks nvidia-smi for these columns, and returns a line for each GPU. Empty if it is missing or fails."""
    query = ["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader"]
    try:
        return subprocess.check_output(
            query, env=environ, stderr=subprocess.DEVNULL, text=True, timeout=60
        ).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def cpu_environment(threads: int = 1) -> dict[str, str]:
    """The variables under which several engines of a CPU build can share one host."""
    return {
        "UCX_NET_DEVICES": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        # Left alone, every engine would pin its threads to the same cores.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(threads),
        # Even in eager mode, the first request for logprobs would wait half a minute for a C++ compiler.
        "TORCH_COMPILE_DISABLE": "1",
    }
