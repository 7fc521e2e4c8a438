"""Learns what is in each LoRA adapter, whether an operator loads it or a request is the first to name it."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path

from nixl_connector.engine.lifecycle import VllmCachedKV
from nixl_connector.engine.vllm_types import LoRARequest, Request
from nixl_connector.handoff.scheduler.core import SchedulerCore


def adapter_of(request: Request) -> int | None:
    return request.lora_request.lora_int_id if request.lora_request else None


class AdapterTracker:
    def __init__(self, core: SchedulerCore, cached: VllmCachedKV) -> None:
        self._core, self._cached, self._adapters = core, cached, core.weights.adapters

    def add(self, lora: LoRARequest) -> None:
        """The workers have loaded it. Queued requests of its name get it too, unless they have another id."""
        self._load(lora, is_added=True, gets_it=lambda request: adapter_of(request) == lora.lora_int_id)

    def remove(self, adapter_id: int) -> None:
        self._adapters.unload(adapter_id)

    def use(self, request: Request) -> None:
        """If the request makes the workers read its adapter, they do so only once it is scheduled."""
        lora = request.lora_request
        if lora is not None and self._adapters.will_be_read(lora.lora_int_id, in_place=lora.load_inplace):
            self._load(lora, is_added=False, gets_it=lambda other: other is request)

    def _load(self, lora: LoRARequest, *, is_added: bool, gets_it: Callable[[Request], bool]) -> None:
        name, digest = lora.lora_name, _digest(Path(lora.lora_path))
        if self._adapters.load(lora.lora_int_id, name, digest, is_added=is_added):
            self._core.weights_changed(self._cached, time.monotonic(), name)
            self._cached.outdate_queued(name, unless=gets_it)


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
