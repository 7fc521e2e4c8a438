"""Learns what is in each LoRA adapter, whether an operator loads it or a request is the first to name it."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from nixl_connector.engine.kv_cache.fingerprint import on_disk
from nixl_connector.engine.lifecycle import VllmCachedKV
from nixl_connector.engine.patches import release
from nixl_connector.engine.vllm_types import LoRARequest, Request
from nixl_connector.handoff.scheduler.core import SchedulerCore


def adapter_of(request: Request) -> int | None:
    return request.lora_request.lora_int_id if request.lora_request else None


class AdapterTracker:
    def __init__(self, core: SchedulerCore, cached: VllmCachedKV) -> None:
        self._core, self._cached, self._adapters = core, cached, core.weights.adapters

    def add(self, lora: LoRARequest) -> None:
        """The workers have loaded it. Queued requests of its name get it too, unless they have another id."""
        # The API server of 0.32 keeps the call's flag, and passes it on with every request.
        if self._load(lora, repeats_in_place=lora.load_inplace and release.predates(0, 33)):
            self._cached.outdate_superseded()

    def remove(self, adapter_id: int) -> None:
        self._adapters.unload(adapter_id)

    def use(self, request: Request) -> None:
        """If the request makes the workers read its adapter, they do so only once it is scheduled."""
        lora = request.lora_request
        if (
            lora
            and self._adapters.will_be_read(lora.lora_int_id, in_place=lora.load_inplace)
            and self._load(lora)
        ):
            self._cached.outdate_ahead_of(request)

    def _load(self, lora: LoRARequest, *, repeats_in_place: bool = False) -> bool:
        """Returns whether it replaces other content."""
        name, digest = lora.lora_name, _digest(Path(lora.lora_path))
        snapshot = None if digest else _snapshot(lora.lora_path)
        is_replaced = self._adapters.load(
            lora.lora_int_id, name, digest, snapshot=snapshot, repeats_in_place=repeats_in_place
        )
        if is_replaced:
            self._core.weights_changed(self._cached, time.monotonic(), name)
        return is_replaced


def _snapshot(path: str) -> str | None:
    """For a hub's id, the folder of the commit that has been downloaded."""
    with suppress(OSError, ValueError):
        return None if Path(path).exists() else str(on_disk(path, revision=None))
    return None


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
