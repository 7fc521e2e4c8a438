"""An abstract Unix socket, by which processes on one host can tell that a worker lives."""

import hashlib
import socket


def light_beacon(beacon: socket.socket, metadata: bytes) -> None:
    """Bind the beacon. The kernel keeps its name until the socket closes or the process ends."""
    beacon.bind(beacon_name(metadata))


def new_beacon() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def beacon_name(metadata: bytes) -> bytes:
    return b"\0nixl-connector-" + hashlib.sha256(metadata).hexdigest().encode()


def is_beacon_lit(name: bytes) -> bool | None:
    """Whether a beacon of this name is bound. None if an error prevents finding out."""
    try:
        with new_beacon() as caller:
            caller.connect(name)
    except ConnectionRefusedError:
        return False
    except OSError:
        return None
    return True
