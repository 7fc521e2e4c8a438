"""Tells when a peer's worker can write no more, whatever UCX has been set to.

Usually a NIXL connection to it fails. Two set-ups hide that. Neither can be overridden, since UCX breaks a
pair whose error modes differ, and some fleets have no transport but shared memory.

- With `ucx_error_handling_mode` "none", UCX may choose a transport that cannot fail. A second agent watches.
- Shared memory notices a death only by keepalive, if at all. Its peers are on this host, and have a beacon.
"""

import hashlib
import socket
from contextlib import suppress
from dataclasses import dataclass, replace

from nixl_connector.config import Settings
from nixl_connector.errors import SetupError
from nixl_connector.log import log
from nixl_connector.transport.worker.nixl_agent import NixlAgent, TransportError

_ERROR_MODE = "ucx_error_handling_mode"


@dataclass(frozen=True, slots=True)
class Watched:
    peer: str | None  # NIXL's name, if there is a connection that can fail.
    beacon: bytes | None  # If one was lit at first contact.


class LivenessMonitor:
    def __init__(self, nixl: NixlAgent, settings: Settings, *, receives: bool) -> None:
        self._own_agent = None
        self._nixl: NixlAgent | None = nixl
        if receives and settings.ucx_backend_params.get(_ERROR_MODE, "peer") != "peer":
            params = {**settings.ucx_backend_params, _ERROR_MODE: "peer"}
            with suppress(SetupError):  # None of the chosen transports can tell of a failure.
                self._own_agent = NixlAgent(replace(settings, num_threads=0, ucx_backend_params=params))
            self._nixl = self._own_agent

    def watch(self, metadata: bytes) -> Watched:
        """Each call needs its own `forget`."""
        peer, beacon = None, _beacon_name(metadata)
        if self._nixl is not None:
            with suppress(TransportError):
                peer = self._nixl.connect(metadata, to_write=False)
        watched = Watched(peer, beacon if _is_lit(beacon) else None)
        if watched == Watched(None, None):
            log.warning(
                "A peer's worker cannot be watched. If it dies in mid-write, that memory stays in quarantine "
                "until this engine restarts. Add tcp to UCX_TLS on both engines."
            )
        return watched

    def is_gone(self, watched: Watched) -> bool:
        """That can take two calls to show; a freeze never does."""
        is_lost = self._nixl is not None and watched.peer is not None and self._nixl.has_lost(watched.peer)
        # On one host a worker can still write with its connection broken, so there the beacon decides.
        is_lit = None if watched.beacon is None else _is_lit(watched.beacon)
        return is_lost if is_lit is None else not is_lit

    def forget(self, watched: Watched) -> None:
        if self._nixl is not None and watched.peer is not None:
            self._nixl.disconnect(watched.peer)

    def tidy(self) -> None:
        if self._own_agent is not None:
            self._own_agent.tidy()

    def close(self) -> None:
        if self._own_agent is not None:
            self._own_agent.close()


def light_beacon(beacon: socket.socket, metadata: bytes) -> None:
    """Takes a name that the kernel keeps until the socket closes or the process ends. It is never read."""
    beacon.bind(_beacon_name(metadata))


def new_beacon() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def _beacon_name(metadata: bytes) -> bytes:
    return b"\0nixl-connector-" + hashlib.sha256(metadata).hexdigest().encode()


def _is_lit(name: bytes) -> bool | None:
    """None if that cannot be found out now."""
    try:
        with new_beacon() as caller:
            caller.connect(name)
    except ConnectionRefusedError:
        return False
    except OSError:
        return None
    return True
