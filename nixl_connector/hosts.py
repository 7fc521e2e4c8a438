"""What this host's resolver and routes say about addresses. Nothing here sends a packet to a peer."""

import socket
from collections.abc import Mapping
from contextlib import suppress

from nixl_connector.trust import WILDCARDS

# Reserved for documentation. Connecting a UDP socket to one only looks up the default route.
_ELSEWHERE = {socket.AF_INET: "192.0.2.1", socket.AF_INET6: "2001:db8::1"}


def resolve(host: str) -> list[str]:
    """The host's IP addresses, IPv4 first. There are none for an unknown name."""
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda ip: ":" in ip)
    return []


def is_own(ip: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
        probe.bind((ip, 0))
        return True
    return False


def own_address(host: str) -> str:
    """The first of the host's addresses at which we can listen. Raises OSError if there is none."""
    if not (found := resolve(host)):
        raise OSError(0, "the name is unknown")
    if (own := next(filter(is_own, found), None)) is None:
        raise OSError(0, f"this host does not have the address {found[0]}")
    return own


def public_address(environ: Mapping[str, str]) -> str | None:
    """Where other hosts most likely reach this one: at VLLM_HOST_IP, or else by its default route."""
    if (given := environ.get("VLLM_HOST_IP", "").strip()) not in ("", *WILDCARDS):
        return given
    for family, elsewhere in _ELSEWHERE.items():
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((elsewhere, 9))
            return str(probe.getsockname()[0])
    return None
