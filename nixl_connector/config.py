"""The connector's configuration: `kv_connector_extra_config` and the environment, checked at start-up."""

import difflib
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, TypeVar

from nixl_connector import values
from nixl_connector.errors import SetupError
from nixl_connector.log import log
from nixl_connector.trust import MAX_PORT, Address, AllowedPeers, Trust, parse_host
from nixl_connector.values import MIB

T = TypeVar("T")

SECRET_VARIABLE = "NIXL_CONNECTOR_SECRET"
HOST_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST"
PORT_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_PORT"
DEFAULT_PORT = 5600
MIN_SECRET_CHARS = 16
MAX_SECRETS = 3
_YEAR_S = 365 * 86_400


class TransferPath(StrEnum):
    AUTO = "auto"
    DIRECT = "direct"
    STAGED = "staged"
    HOST = "host"


def _key(default: T, read: Callable[[object], T]) -> T:
    """Declare a field of `Settings`, with the parser of its value."""
    return field(default_factory=lambda: default, metadata={"read": read})


@dataclass(frozen=True, slots=True)
class Settings:
    """One field for each key. Durations are in seconds, and keep the names that vLLM gave them."""

    transfer_path: TransferPath = _key(
        TransferPath.AUTO, values.choice({path.value: path for path in TransferPath})
    )
    staging_bytes: int = _key(512 * MIB, values.size_bytes(MIB, 2**36))
    verify: bool = _key(False, values.flag)
    min_bandwidth_gbps: float = _key(0.0, values.number(0, 100_000))
    backends: tuple[str, ...] = _key(("UCX",), values.list_of(str.upper, 'plugins, such as ["UCX"]'))
    num_threads: int = _key(0, values.count(0, 256))
    ucx_backend_params: Mapping[str, str] = _key({}, values.text_map)

    kv_lease_duration: float = _key(30.0, values.seconds(0.5, _YEAR_S))
    kv_grace_period: float = _key(2.0, values.seconds(0, _YEAR_S))
    kv_load_timeout: float = _key(30.0, values.seconds(0.5, _YEAR_S))
    engine_ttl: float = _key(3600.0, values.seconds(-1, _YEAR_S))  # 0 or less: keep idle peers.

    model_id: str | None = _key(None, values.text)
    enforce_handshake_compat: bool = _key(True, values.flag)
    allow_stale_kv: bool = _key(False, values.flag)

    bidirectional_kv_xfer: bool = _key(False, values.flag)
    kv_recompute_threshold: int = _key(64, values.count(0, 2**31))
    decoder_kv_blocks_ttl: float = _key(480.0, values.seconds(0.5, _YEAR_S))

    report_all_hash_boundaries: bool = _key(False, values.flag)

    allowed_peers: tuple[AllowedPeers, ...] = _key(
        (), values.list_of(AllowedPeers.parse, 'networks, such as "10.0.0.0/8" or "10.0.0.0/8:5600-5607"')
    )
    insecure: bool = _key(False, values.flag)
    side_channel_bind: Address | None = _key(None, values.address)  # Port 0: the advertised port.


# Keys of vLLM's built-in connector that have nothing left to control.
RETIRED_KEYS = {
    "transfer_mode": "the prefill engine always writes, behind sequential and concurrent routers alike",
    "push_registration_timeout": "kv_load_timeout bounds every wait",
    "mamba_checkpoint_backoff": "recurrent state is handed over just before the prompt's last token",
}


def read_settings(extra_config: object) -> Settings:
    if not isinstance(extra_config, Mapping):
        raise SetupError('kv_connector_extra_config must be a JSON object, such as {"verify": true}.')
    readers = {key.name: key.metadata["read"] for key in fields(Settings)}
    found: dict[str, Any] = {}
    for key, value in extra_config.items():
        if key in readers:
            if value is not None:
                found[key] = _read(f"{key} in kv_connector_extra_config", value, readers[key])
        elif key in RETIRED_KEYS:
            log.info("%s no longer applies: %s.", key, RETIRED_KEYS[key])
        else:
            nearest = difflib.get_close_matches(str(key).lower(), readers, n=1, cutoff=0)[0]
            log.warning("Ignoring the unknown key %s. Did you mean %r?", reprlib.repr(key), nearest)
    settings = Settings(**found)
    if not settings.backends:
        raise SetupError('backends in kv_connector_extra_config is empty. Remove it, or give ["UCX"].')
    return settings


def read_trust(settings: Settings, environ: Mapping[str, str]) -> Trust:
    secrets = [secret.strip() for secret in environ.get(SECRET_VARIABLE, "").split(",") if secret.strip()]
    if len(secrets) > MAX_SECRETS or any(len(secret) < MIN_SECRET_CHARS for secret in secrets):
        raise SetupError(
            f"{SECRET_VARIABLE} takes up to {MAX_SECRETS} secrets, separated by commas, each of at least "
            f"{MIN_SECRET_CHARS} characters. Make one with `openssl rand -hex 32`."
        )
    encoded = tuple(secret.encode(errors="surrogateescape") for secret in secrets)
    trust = Trust(encoded, settings.allowed_peers, settings.insecure)
    for peers in trust.allowed:
        if not peers.network.is_loopback:
            _require_secret(trust, f"allowed_peers lists {peers.network}")
    return trust


@dataclass(frozen=True, slots=True)
class SideChannelConfig:
    advertised: Address
    bind: Address
    port_is_default: bool  # Nobody asked for this port, so any other will do if it is taken.


def read_side_channel(
    settings: Settings, trust: Trust, environ: Mapping[str, str], dp_rank: int
) -> SideChannelConfig:
    host = _read(HOST_VARIABLE, environ.get(HOST_VARIABLE) or "localhost", lambda text: parse_host(str(text)))
    given_port = environ.get(PORT_VARIABLE)
    read_port = values.count(1, MAX_PORT - dp_rank)
    port = _read(PORT_VARIABLE, given_port or DEFAULT_PORT, read_port)
    advertised = Address(host, port + dp_rank)
    if advertised.ip is not None and advertised.ip.is_unspecified:
        raise SetupError(
            f"{HOST_VARIABLE} is {host}, which peers cannot dial. Set it to this host's own address. "
            f'To listen on every interface, add "side_channel_bind": "{host}" to kv_connector_extra_config.'
        )
    wanted = settings.side_channel_bind or Address(host, 0)
    bind = Address(
        wanted.host, _read("The port of side_channel_bind", wanted.port or port, read_port) + dp_rank
    )
    for address in (advertised, bind):
        if not address.is_loopback:
            _require_secret(trust, f"The side channel is at {address}")
    return SideChannelConfig(advertised, bind, port_is_default=not (given_port or wanted.port))


def _require_secret(trust: Trust, cause: str) -> None:
    if not (trust.secrets or trust.insecure):
        raise SetupError(
            f"{cause}, beyond loopback, but {SECRET_VARIABLE} is not set. Give every engine the same value "
            '(`openssl rand -hex 32`), or add "insecure": true to kv_connector_extra_config.'
        )


def _read(where: str, value: object, read: Callable[[object], T]) -> T:
    try:
        return read(value)
    except ValueError as expected:
        raise SetupError(f"{where} is {reprlib.repr(value)}. It must be {expected}.") from None
