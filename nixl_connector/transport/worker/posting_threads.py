"""NIXL's posting threads, for caches in one host's memory, where whoever posts a write also copies it.

They spin until a write ends, which on any other link would take cores from the model, and for as long as a
peer is frozen. So a second agent has them, and takes only the links whose writes end as they are posted.
"""

from collections import Counter
from dataclasses import replace

from nixl_connector.config import Settings
from nixl_connector.errors import SetupError
from nixl_connector.handoff.data.io import TransportError
from nixl_connector.layout.extents import Runs
from nixl_connector.log import log
from nixl_connector.transport.worker.nixl_agent import Memory, NixlAgent
from nixl_connector.transport.worker.second_agent import WithSecondAgent
from nixl_connector.values import MIB

THREADS = 4
LEAST_RUNS, LEAST_BYTES = 512, 16 * MIB  # A shorter write gains less than it takes to hand it over.


class ThreadedAgent(WithSecondAgent):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # Writes that ended as they were posted, less those that did not. Over TCP a few do by chance, so
        # each link is judged once, at its first long write, by all that the probe has written before.
        self._votes: Counter[str] = Counter()
        self._judged: set[str] = set()

    def write(
        self, peer: str, local: Memory, source: Runs, remote: Memory, target: Runs, notification: bytes = b""
    ) -> tuple[int, int]:
        is_long = bool(notification) and len(source) >= LEAST_RUNS and source.nbytes >= LEAST_BYTES
        if is_long and (second := self._second_for(peer)):
            return second.write(peer, local, source, remote, target, notification)
        transfer, descriptors = super().write(peer, local, source, remote, target, notification)
        self._votes[peer] += 1 if self._ended_when_posted else -1
        if is_long and peer not in self._judged:
            self._judged.add(peer)
            if self._votes[peer] > 0:
                self._add_threads(peer)
        return transfer, descriptors

    def disconnect(self, peer: str) -> None:
        super().disconnect(peer)
        if peer not in self._users:
            self._judged.discard(peer)
            del self._votes[peer]

    def _add_threads(self, peer: str) -> None:
        try:
            if self._may_use_second(peer):
                self._connect_second(peer, on_gpu=False)
                self.second_peers.add(peer)
        except (SetupError, TransportError) as error:
            log.info("Writes to a peer on this host stay on one thread: %s", error)

    def _start_second(self) -> NixlAgent:
        params = {**self._settings.ucx_backend_params, "split_batch_size": str(LEAST_RUNS)}
        return NixlAgent(replace(self._settings, num_threads=THREADS, ucx_backend_params=params))
