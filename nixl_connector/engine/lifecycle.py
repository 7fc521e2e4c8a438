"""What a reset, a weight update and a sleep do to the hand-offs under way. The patches report each."""

import hashlib
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from nixl_connector.engine import patches
from nixl_connector.engine.cached_kv import VllmCachedKV
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.scheduler.core import SchedulerCore

DRAIN_BEFORE_SLEEP_S = 2.0
POLL_S = 0.002


class EngineLifecycle:
    def __init__(self, engine: patches.Engine, core: SchedulerCore, cached: VllmCachedKV) -> None:
        self._blocks, self._core, self._cached = patches.Blocks(engine), core, cached

    def reset(self, do_it: Callable[[], bool], *, running: bool, external: bool) -> bool:
        """Give up our share of the KV, so that `do_it`, which is vLLM's own reset, can succeed."""
        if not running and self._blocks.users():
            return do_it()  # vLLM is going to decline, so nothing is given up for it.
        self._core.reset(self._cached, time.monotonic())
        with self._blocks.overlooking(lambda: chain(*self._core.recvs.quarantine.values())):
            succeeded = do_it()
        if succeeded:
            self._core.weights.forget_all()
            self._cached.after_reset(external=external)
        return succeeded

    def relabel(self, label: str) -> None:
        if self._core.weights.relabel(label):
            self._core.weights_changed(self._cached, time.monotonic())

    def begin_update(self) -> None:
        self._core.weights.begin_update()
        self._core.weights_changed(self._cached, time.monotonic())

    def end_update(self) -> None:
        self._core.weights.end_update()
        self._core.weights_changed(self._cached, time.monotonic())

    def load_adapter(self, name: str, path: str) -> None:
        if self._core.weights.load_adapter(name, _adapter_digest(Path(path))):
            self._core.weights_changed(self._cached, time.monotonic(), name)

    def prepare_to_sleep(self) -> None:
        """Wait for the last writes. vLLM has reset the cache, so nothing else is left of any hand-off."""
        deadline = time.monotonic() + DRAIN_BEFORE_SLEEP_S
        while any(writes := self._core.control.writes()) and time.monotonic() < deadline:
            time.sleep(POLL_S)
        if writes.incoming:
            raise RuntimeError(
                f"The KV cache cannot be released while {writes.incoming[0]} may still write to it. "
                f"{Reason.PEER_STALLED.advice}"
            )


def _adapter_digest(folder: Path) -> str | None:
    """A digest of the adapter's files. None if it is in no local folder, but on a hub or with a trainer."""
    # Engines of different releases compare this, so it stays one hash over the files' bytes in a row.
    digest, found = hashlib.sha256(), False
    try:
        for path in sorted(folder.expanduser().glob("adapter_*")):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
            found = True
    except OSError:
        return None
    return digest.hexdigest()[:32] if found else None
