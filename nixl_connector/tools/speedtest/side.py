"""One of the two processes: its memory, its plain NIXL agent and its engine.

The target calls its own side directly, and the source's through a `Listener`.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

import psutil
import torch

from nixl_connector.testing.model_less.engine import ModelLessEngine, place
from nixl_connector.testing.model_less.records import Params, Request, Spec
from nixl_connector.tools.host import installed_version
from nixl_connector.tools.rpc import RemoteError, Service
from nixl_connector.tools.speedtest import device_costs
from nixl_connector.tools.speedtest.pages import PageCache, Pages, fill, synchronize
from nixl_connector.tools.speedtest.writes import Door, PlainAgent, WriteTime
from nixl_connector.trust import Trust

MAX_MEMORY_BYTES = 48 * 2**30  # Enough for the largest geometry at the most tokens.
AGENT_THREAD, CONTROL_THREAD = "nixl-worker-agent", "nixl-control"
# Torch's allocator decides whether a peer can map the cache.
_VARIABLES = ("UCX_", "NIXL_", "CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_PRIVATE_WORDS = ("SECRET", "KEY", "TOKEN", "PASSWORD")  # Results are made to be passed around.


class Side(Service):
    def __init__(
        self, device: str, trust: Trust, on_news: Callable[[], None], host: str, *, receives: bool
    ) -> None:
        self._device = place(device, 0, receives=receives)
        self._trust, self._on_news, self._host = trust, on_news, host
        self._opened = ExitStack()
        self.engine: ModelLessEngine | None = None

    def work(self) -> bool:
        if self.engine is not None:
            self.engine.step()
        return False

    def open(self, nbytes: int) -> Door:
        """Allocate the memory of all cells at once, since UCX keeps a peer's GPU memory mapped once freed."""
        if nbytes > MAX_MEMORY_BYTES:
            raise RemoteError(f"it takes caches of at most {MAX_MEMORY_BYTES} bytes")
        self.close()
        is_gpu = self._device.type == "cuda"
        if is_gpu:
            torch.cuda.set_device(self._device)  # On a thread without a CUDA context, UCX gives up cuda_ipc.
        free_bytes = torch.cuda.mem_get_info(self._device)[0] if is_gpu else psutil.virtual_memory().available
        if nbytes > free_bytes:
            raise RemoteError(
                f"the cache needs {nbytes / 2**30:.1f} GiB, but {self._device} of {socket.gethostname()} has "
                f"{free_bytes / 2**30:.1f} free. Lower --tokens, or leave gqa-tp1 out of --geometries."
            )
        self.memory = torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
        synchronize(self._device)  # Or the zeros could land on top of the first write.
        if is_gpu:
            self._opened.callback(torch.cuda.empty_cache)
        self._opened.callback(delattr, self, "memory")
        self._plain = PlainAgent(self.memory)
        self._opened.callback(self._plain.close)
        self._opened.callback(self.stop_engine)
        return self._plain.door

    def close(self) -> None:
        self._opened.close()

    def describe(self) -> dict[str, str]:
        is_gpu = self._device.type == "cuda"
        return {
            "host": socket.gethostname(),
            "device": str(self._device),
            "device_name": torch.cuda.get_device_name(self._device) if is_gpu else "host memory",
            **{name: installed_version(name) or "" for name in ("nixl-connector", "nixl")},
            "torch": str(torch.__version__),
            **({"cuda": torch.version.cuda} if torch.version.cuda else {}),
            **{
                name: value
                for name, value in sorted(os.environ.items())
                if name.startswith(_VARIABLES) and not any(word in name for word in _PRIVATE_WORDS)
            },
        }

    def device_costs(self, nbytes: int) -> dict[str, float]:
        return device_costs.measure(self.memory[:nbytes])

    def connect(self, door: Door) -> None:
        self._plain.connect(door)

    def write(self, source: Pages, target: Pages, seed: int, repeats: int) -> WriteTime:
        fill(self.memory, source, seed)
        return self._plain.time_writes(source, target, repeats)

    def start_engine(self, spec: Spec) -> None:
        self.stop_engine()
        (geometry,) = spec.ranks
        self.cache = cache = PageCache(geometry, self.memory)
        self.engine = ModelLessEngine(
            spec, self._trust, self._on_news, self._device.type, self._host, lambda *_: cache
        )

    def stop_engine(self) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.stop()
            del self.cache  # It would keep the memory after `close`.

    def prefill(self, request: Request) -> tuple[Params | None, Pages]:
        assert self.engine is not None
        ticket = self.engine.prefill(request, request.tokens)
        assert self.cache.latest is not None
        return ticket, self.cache.pages(self.cache.latest)

    def used_blocks(self) -> int:
        assert self.engine is not None
        return self.engine.state().used_blocks

    def batches(self) -> bool:
        assert self.engine is not None
        return self.engine.agents[0].batches

    def cpu_s(self) -> tuple[float, float]:
        """The CPU time so far of the engine's worker agent, and of its control thread."""
        return _thread_cpu_s(AGENT_THREAD), _thread_cpu_s(CONTROL_THREAD)


def _thread_cpu_s(name: str) -> float:
    threads = [thread.ident for thread in threading.enumerate() if thread.name == name and thread.ident]
    if not threads:
        raise RemoteError(f"the engine has no thread named {name}")
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)
