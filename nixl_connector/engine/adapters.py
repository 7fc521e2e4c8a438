"""Learns what is in each LoRA adapter, whether an operator loads it or a request is the first to name it."""

import hashlib
import time
from pathlib import Path

from nixl_connector.engine.vllm_types import LoRARequest, Request
from nixl_connector.handoff.scheduler.core import CachedKV, SchedulerCore


def adapter_of(request: Request) -> int | None:
    return request.lora_request.lora_int_id if request.lora_request else None


class AdapterTracker:
    def __init__(self, core: SchedulerCore, cached: CachedKV) -> None:
        self._core, self._cached, self._adapters = core, cached, core.weights.adapters

    def load(self, lora: LoRARequest) -> None:
        if self._adapters.load(lora.lora_int_id, lora.lora_name, _digest(Path(lora.lora_path))):
            self._core.weights_changed(self._cached, time.monotonic(), lora.lora_name)

    def unload(self, adapter_id: int) -> None:
        self._adapters.unload(adapter_id)

    def use(self, lora: LoRARequest) -> None:
        """A request names the adapter, so the workers are going to read it unless they have it."""
        if lora.load_inplace or not self._adapters.is_loaded(lora.lora_int_id):
            self.load(lora)


def _digest(folder: Path) -> str | None:
    """A digest of the adapter's files. None if it is in no local folder, but on a hub or with a trainer."""
    # Engines of different releases compare this, so it stays one hash over the files' bytes in a row.
    digest, found = hashlib.sha256(), False
    try:
        for path in sorted(folder.expanduser().glob("adapter_*")):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
            found = True
    except (OSError, RuntimeError, ValueError):  # Also an unknown user's home, or a path with a NUL.
        return None
    return digest.hexdigest()[:32] if found else None
