"""What a reset, a weight update and a sleep do to the hand-offs under way."""

import hashlib
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakSet

from nixl_connector.engine import patches
from nixl_connector.engine.weight_versions import WeightVersions
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.commands import Writes
from nixl_connector.handoff.scheduler.recv_set import RecvSet
from nixl_connector.handoff.scheduler.save_set import SaveSet
from nixl_connector.metrics import Metric

DRAIN_BEFORE_SLEEP_S = 2.0
POLL_S = 0.002


class EngineLifecycle:
    def __init__(
        self,
        engine: patches.Engine,
        saves: SaveSet,
        recvs: RecvSet,
        writes: Callable[[], Writes],
        *,
        allow_stale: bool,
    ) -> None:
        self._engine, self._saves, self._recvs, self._writes = engine, saves, recvs, writes
        self._allow_stale = allow_stale
        self._blocks = patches.Blocks(engine)
        self.weight_versions = WeightVersions(engine, self._blocks, allow_stale=allow_stale)
        self._loads: WeakSet[Any] = WeakSet()  # The requests that wait for us, and not for another connector.
        recvs.accept = self.weight_versions.accept
        patches.listen_to_commands(engine, self)

    def allocated(self, request: Any, *, for_load: bool) -> None:
        self.weight_versions.admit(request)
        (self._loads.add if for_load else self._loads.discard)(request)

    # Resets.

    def reset(self, do_it: Callable[[], bool], *, running: bool, external: bool) -> bool:
        if not running and self._blocks.users():
            return do_it()  # vLLM is going to decline, so nothing is given up for it.
        # These are about to be preempted. Their peers ask again, and get what is computed after the reset.
        for request_id in list(self._saves.requests):
            self._saves.restart(request_id, Reason.PREEMPTED)
        self._saves.revoke_saved(Reason.RESET)
        self._discard_loads(Reason.RESET)
        with self._blocks.overlooking(lambda: chain(*self._recvs.quarantine.values())):
            succeeded = do_it()
        if succeeded:
            self.weight_versions.forget(external=external)
        return succeeded

    def _discard_loads(self, reason: Reason) -> None:
        self._recvs.discard_all(reason, time.monotonic())
        if landed := self._blocks.take_back_loads(self._loads):
            self._recvs.scheduling.stats.add(Metric.FALLBACKS, landed, reason.value)

    # Weight updates.

    def relabel(self, label: str) -> None:
        if self.weight_versions.weights.relabel(label):
            self._outdate()

    def begin_update(self) -> None:
        self.weight_versions.weights.begin_update()
        self._outdate()

    def end_update(self) -> None:
        self.weight_versions.weights.end_update()
        self._outdate()

    def load_adapter(self, name: str, path: str) -> None:
        if self.weight_versions.weights.load_adapter(name, _adapter_digest(Path(path))):
            self._outdate(name)

    def _outdate(self, adapter: str | None = None) -> None:
        """Holds stay: they name their weights, and a peer that has yet to be updated can use them."""
        if not self._allow_stale:
            self._discard_loads(Reason.WEIGHTS)
        self.weight_versions.outdate(adapter)

    # Sleep.

    def prepare_to_sleep(self) -> None:
        """vLLM has reset the cache, so all that is left of any hand-off is the writes on the wire."""
        deadline = time.monotonic() + DRAIN_BEFORE_SLEEP_S
        while any(writes := self._writes()) and time.monotonic() < deadline:
            time.sleep(POLL_S)
        if writers := writes.incoming:
            raise RuntimeError(
                f"The KV cache cannot be released while {writers[0]} may still write to it. "
                f"{Reason.PEER_STALLED.advice}"
            )

    def start_afresh(self) -> None:
        """The workers have new agents, so nothing can be written for the old control thread, which is about to go."""
        self._saves.revoke_saved(Reason.RESET)
        self._discard_loads(Reason.RESET)
        self._recvs.end_quarantine()


def _adapter_digest(folder: Path) -> str | None:
    """None if the adapter is not in a folder here, but on a hub or in a trainer's memory."""
    digest, found = hashlib.sha256(), False
    try:
        for path in sorted(folder.expanduser().glob("adapter_*")):
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
            found = True
    except OSError:
        return None
    return digest.hexdigest()[:32] if found else None
