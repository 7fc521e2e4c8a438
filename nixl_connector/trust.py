"""Which addresses an engine may dial. A client can forge a ticket, so the address in one is checked first."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

_HOST_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,251}[A-Za-z0-9])?\.?")
_WITH_PORTS = re.compile(r"(?P<network>.+/\d+|\[.+\]|[^:]+):(?P<first>\d+)(-(?P<last>\d+))?")
MAX_KNOWN_HOSTS = 512
MAX_PORT = 65_535
LOOPBACK = "127.0.0.1"
WILDCARDS = ("0.0.0.0", "::")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address. None for a host name, which could resolve to anything."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.ip is not None and self.ip.is_loopback


def parse_host(text: str) -> str:
    """Normalise a host's spelling. Raises ValueError for characters that ZeroMQ would read as syntax."""
    host = text.strip().removeprefix("[").removesuffix("]").lower()
    if host == "localhost":
        return LOOPBACK
    if "%" not in host and (ip := Address(host, 0).ip) is not None:
        return str(getattr(ip, "ipv4_mapped", None) or ip)
    if not _HOST_NAME.fullmatch(host):
        raise ValueError("an IP address or a host name, without a scheme or a port")
    return host


def is_host_name(text: str) -> bool:
    """Its last label must have a letter, so that a mistyped IP address or port does not pass for one."""
    return bool(_HOST_NAME.fullmatch(text) and re.search(r"[A-Za-z][^.]*\.?$", text))


@lru_cache(MAX_KNOWN_HOSTS)  # Each request's ticket has one, which the scheduler's thread reads.
def parse_host_to_dial(text: str) -> str:
    """As `parse_host`. A wildcard means this host, as it does to the kernel."""
    host = parse_host(text)
    return LOOPBACK if host in WILDCARDS else host


@dataclass(frozen=True, slots=True)
class AllowedPeers:
    hosts: ipaddress.IPv4Network | ipaddress.IPv6Network | str  # A name may start with "*.", for a domain.
    ports: range

    @classmethod
    def parse(cls, text: str) -> "AllowedPeers":
        ports = range(1, MAX_PORT + 1)
        if match := _WITH_PORTS.fullmatch(text):
            text = match["network"]
            ports = range(int(match["first"]), int(match["last"] or match["first"]) + 1)
        if not 0 < ports.start < ports.stop <= MAX_PORT + 1:
            raise ValueError(f"ports from 1 to {MAX_PORT}, the lower one first")
        text = re.sub(r"^localhost(?=/|$)", LOOPBACK, text.lower().replace("[", "").replace("]", ""))
        if is_host_name(text.removeprefix("*.")):
            return cls(text.rstrip("."), ports)
        return cls(ipaddress.ip_network(text, strict=False), ports)

    def __contains__(self, address: Address) -> bool:
        if isinstance(self.hosts, str):
            is_listed = address.ip is None and fnmatchcase(address.host.rstrip("."), self.hosts)
        else:
            is_listed = address.ip is not None and address.ip in self.hosts
        return is_listed and address.port in self.ports


@dataclass(frozen=True, slots=True)
class Trust:
    # The first signs tickets and keys the listener. The rest are accepted, so that a fleet can rotate them.
    secrets: tuple[bytes, ...] = field(default=(), repr=False)
    allowed: tuple[AllowedPeers, ...] = ()
    insecure: bool = False

    def sign(self, address: Address) -> str:
        return _signature(self.secrets[0], address) if self.secrets else ""

    def may_dial(self, address: Address, signature: str) -> bool:
        listed = any(address in peers for peers in self.allowed)
        if self.secrets:
            given = signature.encode(errors="replace")
            return listed or any(
                hmac.compare_digest(given, _signature(secret, address).encode()) for secret in self.secrets
            )
        return (self.insecure or address.is_loopback) and (listed or not self.allowed)


def derive_key(secret: bytes, purpose: str) -> bytes:
    """Derive a 32-byte key, which reveals neither the secret nor the key for another purpose."""
    return hmac.digest(secret, f"nixl-connector {purpose}".encode(), hashlib.sha256)


def _signature(secret: bytes, address: Address) -> str:
    return derive_key(secret, f"address {address}")[:16].hex()
