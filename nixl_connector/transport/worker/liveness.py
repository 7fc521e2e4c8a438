"""Detects that a source's worker has died, so that the memory that it was writing can leave quarantine.

Usually the NIXL connection to it fails. Two UCX set-ups hide that, and we cannot override either: UCX breaks
a pair whose error modes differ, and some fleets have no transport but shared memory.

- With `ucx_error_handling_mode` "none", UCX may never report a failure. A second agent, in "peer" mode, does.
- Shared memory notices a death only by keepalive, if at all. So each worker binds an abstract Unix socket,
  its *beacon*, which peers on the same host can connect to for as long as it lives.

LIBFABRIC never reports a failure. There the worker's TCP beacon must be out, and its bytes must have drained.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from nixl_connector.config import Settings
from nixl_connector.errors import SetupError
from nixl_connector.handoff.data.io import TransportError
from nixl_connector.handoff.wire import Beacon
from nixl_connector.log import log
from nixl_connector.transport.worker.beacon import beacon_name, is_beacon_lit
from nixl_connector.transport.worker.drain import Drain
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from nixl_connector.transport.worker.tcp_beacon import BeaconWatch

# A dying process may close its beacon before its network adapter has finished the writes that it had posted.
ADAPTER_S = 5.0
_ERROR_MODE = "ucx_error_handling_mode"


@dataclass(frozen=True, slots=True)
class Watched:
    peer: str | None  # NIXL's name, if there is a connection that can fail.
    beacon: bytes | None  # The socket's name, if it could be reached at first contact.
    on_libfabric: tuple[BeaconWatch, Drain] | None = None


class LivenessMonitor:
    def __init__(self, nixl: NixlAgent, settings: Settings, *, receives: bool) -> None:
        self._own_agent, self._sees_deaths = None, nixl.sees_deaths
        self._nixl: NixlAgent | None = nixl
        if receives and nixl.sees_deaths and settings.ucx_backend_params.get(_ERROR_MODE, "peer") != "peer":
            params = {**settings.ucx_backend_params, _ERROR_MODE: "peer"}
            with suppress(SetupError):  # None of the chosen transports can tell of a failure.
                self._own_agent = NixlAgent(replace(settings, num_threads=0, ucx_backend_params=params))
            self._nixl = self._own_agent

    def watch(self, metadata: bytes, tcp_beacon: Beacon | None = None) -> Watched:
        """Start watching the worker that has this NIXL metadata. Each call needs its own `forget`."""
        if not self._sees_deaths:
            return self._watch_by_tcp(metadata, tcp_beacon)
        peer, beacon = None, beacon_name(metadata)
        if self._nixl is not None:
            with suppress(TransportError):
                peer = self._nixl.connect(metadata, to_write=False)
        watched = Watched(peer, beacon if is_beacon_lit(beacon) else None)
        if watched == Watched(None, None):
            log.warning(
                "A peer's worker cannot be watched. If it dies in mid-write, that memory stays in quarantine "
                "until this engine restarts. Add tcp to UCX_TLS on both engines."
            )
        return watched

    def is_gone(self, watched: Watched) -> bool:
        """Whether the worker has died. A death can take two calls to show. A frozen worker is not gone."""
        if watched.on_libfabric is not None:
            watch, drain = watched.on_libfabric
            now = time.monotonic()
            return watch.out_at is not None and now >= watch.out_at + ADAPTER_S and drain.is_over(now)
        is_lost = self._nixl is not None and watched.peer is not None and self._nixl.has_lost(watched.peer)
        # On one host a worker can still write with its connection broken, so there the beacon decides.
        is_lit = None if watched.beacon is None else is_beacon_lit(watched.beacon)
        return is_lost if is_lit is None else not is_lit

    def forget(self, watched: Watched) -> None:
        if self._nixl is not None and watched.peer is not None:
            self._nixl.disconnect(watched.peer)

    def tidy(self) -> None:
        if self._own_agent is not None:
            self._own_agent.take_notifications()
            self._own_agent.tidy()

    def close(self) -> None:
        if self._own_agent is not None:
            self._own_agent.close()

    def _watch_by_tcp(self, metadata: bytes, beacon: Beacon | None) -> Watched:
        # Beside another backend, bytes could also wait in sockets that `Drain` does not know.
        if (nixl := self._nixl) is not None and nixl.has_only_libfabric and beacon is not None:
            with suppress(TransportError):
                peer = nixl.connect(metadata, beacon, to_write=False)
                return Watched(peer, None, (nixl.watches[peer], Drain(nixl.metadata(), metadata)))
        log.warning(
            "A peer's worker cannot be watched. If it dies in mid-write, that memory stays in quarantine "
            "until this engine restarts. Run this release on both engines, with no backend beside LIBFABRIC."
        )
        return Watched(None, None)
