"""The ceiling: one contiguous NIXL write between two processes, with no connector."""

import sys
import time
import uuid
from typing import Any

import torch
from nixl._api import nixl_agent, nixl_agent_config

from nixl_connector.tools.rpc import Service

WAKE_UP_US = 100_000
WRITE_TIMEOUT_S = 120


def make_progress_event_driven() -> None:
    """From now on this process's NIXL agents sleep until the network has something for them.

    NIXL's Python wrapper sets the progress thread's poll timeout to zero, and has no option for it.
    """
    bindings = sys.modules[nixl_agent.__module__].nixlBind
    create = bindings.nixlAgent

    def create_with_timeout(name: str, config: Any) -> Any:
        config.pthrDelay = WAKE_UP_US
        return create(name, config)

    bindings.nixlAgent = create_with_timeout


class RawSide(Service):
    def start(self, size_bytes: int, device: str, writer: bool) -> tuple[bytes, int]:
        """Returns what the writer has to know of this side."""
        make_progress_event_driven()
        self._words = torch.zeros(size_bytes // 8, dtype=torch.int64, device=device)
        self._memory = "DRAM" if device == "cpu" else "VRAM"
        # The writer drives its own progress by polling; a thread beside it would only slow it.
        self._agent = nixl_agent(uuid.uuid4().hex, nixl_agent_config(enable_prog_thread=not writer))
        self._agent.register_memory(self._words)
        return self._agent.get_agent_metadata(), self._words.data_ptr()

    def connect(self, metadata: bytes, address: int) -> None:
        self._peer = self._agent.add_remote_agent(metadata)
        self._peer_address = address

    def write(self, size_bytes: int, tag: int) -> float:
        self._words[: size_bytes // 8] = tag
        if self._words.is_cuda:
            torch.cuda.synchronize()
        source, target = (
            self._agent.get_xfer_descs([(address, size_bytes, 0)], self._memory)
            for address in (self._words.data_ptr(), self._peer_address)
        )
        handle = self._agent.initialize_xfer("WRITE", source, target, self._peer)
        started = time.perf_counter()
        state = self._agent.transfer(handle)
        while state != "DONE":
            if time.perf_counter() - started > WRITE_TIMEOUT_S:
                raise TimeoutError(f"the write did not end in {WRITE_TIMEOUT_S} s")
            state = self._agent.check_xfer_state(handle)
        elapsed_s = time.perf_counter() - started
        self._agent.release_xfer_handle(handle)
        return elapsed_s

    def check(self, size_bytes: int, tag: int) -> None:
        if [int(word) for word in self._words[: size_bytes // 8].aminmax()] != [tag, tag]:
            raise ValueError("wrong bytes arrived")
