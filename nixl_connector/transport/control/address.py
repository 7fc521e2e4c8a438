"""Works out where the side channel listens, and what address its tickets give."""

from collections.abc import Mapping
from dataclasses import dataclass

from nixl_connector import hosts, values
from nixl_connector.config import (
    DEFAULT_PORT,
    HOST_VARIABLE,
    PORT_VARIABLE,
    SECRET_VARIABLE,
    Settings,
    read_value,
    require_secret,
)
from nixl_connector.log import warn_once
from nixl_connector.trust import LOOPBACK, MAX_PORT, WILDCARDS, Address, Trust


@dataclass(frozen=True, slots=True)
class SideChannelConfig:
    advertised: Address
    bind: Address
    port_is_default: bool  # Nobody asked for this port, so any other will do if it is taken.


def read_side_channel(
    settings: Settings, trust: Trust, environ: Mapping[str, str], dp_rank: int
) -> SideChannelConfig:
    given_host = read_value(HOST_VARIABLE, environ.get(HOST_VARIABLE) or "localhost", values.listening_host)
    host, bind_host = _advertise_and_bind(given_host, trust, environ)
    given_port = environ.get(PORT_VARIABLE)
    read_port = values.count(1, MAX_PORT - dp_rank)
    port = read_value(PORT_VARIABLE, given_port or DEFAULT_PORT, read_port)
    advertised = Address(host, port + dp_rank)
    wanted = settings.side_channel_bind or Address(bind_host, 0)
    bind = Address(
        wanted.host, read_value("The port of side_channel_bind", wanted.port or port, read_port) + dp_rank
    )
    for address in (advertised, bind):
        if not address.is_loopback:
            require_secret(trust, f"The side channel is at {address}")
    return SideChannelConfig(advertised, bind, port_is_default=not (given_port or wanted.port))


def _advertise_and_bind(host: str, trust: Trust, environ: Mapping[str, str]) -> tuple[str, str]:
    """Where peers are told to find the side channel, and where it listens."""
    is_open = bool(trust.secrets or trust.insecure)
    if host in WILDCARDS:
        if not is_open:  # A peer that dials a wildcard reaches its own host, so no other could have called.
            warn_once(
                f"{HOST_VARIABLE} is {host}, but {SECRET_VARIABLE} is not set, so the side channel serves "
                "only this host. For peers on other hosts, give every engine the same secret."
            )
            return LOOPBACK, LOOPBACK
        public = read_value("VLLM_HOST_IP", hosts.public_address(environ) or LOOPBACK, values.dialled_host)
        if Address(public, 0).is_loopback:
            warn_once(
                f"{HOST_VARIABLE} is {host}, and no address is known at which other hosts reach this one, so "
                f"tickets give {public}. For peers on other hosts, set it to this host's own address."
            )
        return public, "::" if ":" in public else host
    if Address(host, 0).ip is None and not is_open:
        found = hosts.resolve(host)
        if found and all(Address(one, 0).is_loopback for one in found):
            return found[0], found[0]
    return host, host
