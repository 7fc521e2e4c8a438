"""`bench --listen`: a process that forks a fresh process for each engine that the benchmark needs.

vLLM is imported once, before the forks. Each contender so gets fresh processes in a fraction of a
second, and leaves no thread or memory behind for the next.
"""

import gc
import importlib
import importlib.metadata
import multiprocessing
import os
import pkgutil
import platform
import signal
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.errors import CommandError
from nixl_connector.tools.bench.cells import ucx_environment
from nixl_connector.tools.channel import ANY_LOOPBACK_PORT, trust_for
from nixl_connector.tools.listeners import say_ready
from nixl_connector.tools.rpc import Listener, Service
from nixl_connector.trust import Address, Trust

FIRST_CALL_TIMEOUT_S = 60
# What a fork can become. They are named, not imported, since on CUDA only a fork may import them.
SIDES = {
    "engine": "nixl_connector.tools.bench.engine_side:EngineSide",
    "fabric": "nixl_connector.tools.bench.fabric.side:FabricSide",
    "raw": "nixl_connector.tools.bench.raw_side:RawSide",
}


def shared_trust() -> Trust:
    """Read the secret. It is needed on loopback too, so that the connector pays for its authentication."""
    if not (trust := trust_for(ANY_LOOPBACK_PORT)).secrets:
        raise CommandError(
            f"two hosts need a shared secret. Set {SECRET_VARIABLE} to the same value on both "
            "(`openssl rand -hex 32` makes one)."
        )
    return trust


def serve(address: Address, device: str) -> NoReturn:
    trust = shared_trust()
    listener = Listener(address, trust, "bench")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # CUDA does not survive a fork, and an import may start it. There each process imports for itself.
    if device == "cpu":
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
        importlib.import_module("nixl_connector.tools.bench.engine_side").preload()
        gc.freeze()
    say_ready("bench", address)
    forks = Forks(address.host, trust, device)
    listener.serve(forks, forks.kill_all)


class Forks(Service):
    def __init__(self, host: str, trust: Trust, device: str) -> None:
        self._host, self._trust, self._device = host, trust, device

    def fork(self) -> int:
        """Start a process that serves a `NewFork`, and return its port."""
        reader, writer = multiprocessing.Pipe(duplex=False)
        with reader:
            with writer:
                multiprocessing.get_context("fork").Process(target=self._run_fork, args=(writer,)).start()
            return int(reader.recv())

    def kill_all(self) -> None:
        """Kill the forks and wait for them to go, so that their threads cannot disturb the next contender."""
        for process in multiprocessing.active_children():
            process.kill()
            process.join()

    def _run_fork(self, to_parent: Connection) -> None:
        signal.alarm(FIRST_CALL_TIMEOUT_S)  # Ends a fork that nobody calls, even if its parent has died.
        listener = Listener(Address(self._host, 0), self._trust, "bench")
        to_parent.send(listener.channel.address.port)
        # It ends at once with its caller: tearing down a connector can take seconds.
        listener.serve(NewFork(listener, self._device), clean_up=lambda: os._exit(0))


class NewFork(Service):
    """What a fork answers until it becomes one side of a measurement."""

    def __init__(self, listener: Listener, device: str) -> None:
        self._listener, self._device = listener, device

    def describe(self) -> dict[str, str]:
        signal.alarm(0)
        cpu_lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = [line.partition(":")[2].strip() for line in cpu_lines if line.startswith("model name")]
        memory_gib = psutil.virtual_memory().total / 2**30
        cores = len(os.sched_getaffinity(0))
        hardware = f"{names[0] if names else platform.machine()}, {cores} cores, {memory_gib:.0f} GiB"
        if self._device == "cuda":
            hardware += f", {importlib.import_module('torch').cuda.get_device_name()}"
        versions = [
            f"{name} {importlib.metadata.version(name)}" for name in ("nixl-connector", "vllm", "nixl")
        ]
        return {"device": self._device, "hardware": hardware, "software": ", ".join(versions)}

    def become(self, kind: str, link: str, loopback: bool) -> None:
        signal.alarm(0)
        os.environ |= ucx_environment(link, self._device, loopback)
        self._listener.service = pkgutil.resolve_name(SIDES[kind])()
