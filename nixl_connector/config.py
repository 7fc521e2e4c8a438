"""The connector's configuration: `kv_connector_extra_config` and the environment, checked at start-up."""

import difflib
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, TypeVar

from nixl_connector import values
from nixl_connector.errors import SetupError
from nixl_connector.log import log
from nixl_connector.trust import Address, AllowedPeers, Trust
from nixl_connector.values import MIB

T = TypeVar("T")

MODULE_KEY, MODULE = "kv_connector_module_path", "nixl_connector"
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
    kv_arrival_timeout: float = _key(10.0, values.seconds(0, _YEAR_S))
    kv_load_timeout: float = _key(30.0, values.seconds(0.5, _YEAR_S))
    engine_ttl: float = _key(3600.0, values.seconds(-1, _YEAR_S))  # 0 or less: keep idle peers.

    model_id: str | None = _key(None, values.text)
    enforce_handshake_compat: bool = _key(True, values.flag)
    allow_stale_kv: bool = _key(False, values.flag)

    concurrent_dispatch: bool = _key(True, values.flag)

    bidirectional_kv_xfer: bool = _key(False, values.flag)
    kv_recompute_threshold: int = _key(64, values.count(0, 2**31))
    decoder_kv_blocks_ttl: float = _key(480.0, values.seconds(0.5, _YEAR_S))

    share_prefixes: bool = _key(False, values.flag)
    prefix_peers: tuple[Address, ...] = _key((), values.addresses(DEFAULT_PORT))
    prefix_lookup_timeout: float = _key(0.05, values.seconds(0.001, 60))
    always_load_prefixes: bool = _key(False, values.flag)

    report_all_hash_boundaries: bool = _key(False, values.flag)

    allowed_peers: tuple[AllowedPeers, ...] = _key(
        (),
        values.list_of(
            AllowedPeers.parse, 'peers, such as "10.0.0.0/8", "10.0.0.7:5600-5607" or "*.prefill.svc"'
        ),
    )
    insecure: bool = _key(False, values.flag)
    side_channel_bind: Address | None = _key(None, values.address)  # Port 0: the advertised port.

    @property
    def least_optional_tokens(self) -> int:
        """The fewest that are worth loading for a request that could just as well compute them."""
        return max(1, self.kv_recompute_threshold)


# Keys of vLLM's built-in connector that have nothing left to control.
RETIRED_KEYS = {
    "transfer_mode": "the prefill engine always writes, and concurrent_dispatch says what routers are told",
    "push_registration_timeout": "kv_arrival_timeout and kv_load_timeout bound the waits",
    "mamba_checkpoint_backoff": "recurrent state is handed over just before the prompt's last token",
}


# Dynamo reads it from whichever connector there is, and only then sends an engine its hints.
_DYNAMO_KEY = "secondary_tiers"

# What people put in kv_connector_extra_config by mistake, and where it belongs.
_UP_A_LEVEL = "Move it up a level, beside kv_connector"
MISPLACED_KEYS = {
    **dict.fromkeys(("kv_connector", MODULE_KEY, "kv_role", "kv_load_failure_policy"), _UP_A_LEVEL),
    **dict.fromkeys(("kv_buffer_device", "kv_port", "engine_id", "enable_permute_local_kv"), _UP_A_LEVEL),
    **dict.fromkeys(("secret", SECRET_VARIABLE.lower()), f"Set the environment variable {SECRET_VARIABLE}"),
    **dict.fromkeys(
        ("side_channel_host", HOST_VARIABLE.lower()), f"Set the environment variable {HOST_VARIABLE}"
    ),
    **dict.fromkeys(
        ("side_channel_port", PORT_VARIABLE.lower()), f"Set the environment variable {PORT_VARIABLE}"
    ),
}


def read_settings(extra_config: object) -> Settings:
    if not isinstance(extra_config, Mapping):
        raise SetupError('kv_connector_extra_config must be a JSON object, such as {"verify": true}.')
    readers = {key.name: key.metadata["read"] for key in fields(Settings)}
    found: dict[str, Any] = {}
    for key, value in extra_config.items():
        if key in readers:
            if value is not None:
                found[key] = read_value(f"{key} in kv_connector_extra_config", value, readers[key])
        elif key in RETIRED_KEYS:
            log.info("%s no longer applies: %s.", key, RETIRED_KEYS[key])
        elif key != _DYNAMO_KEY:
            log.warning("Ignoring the unknown key %s. %s", reprlib.repr(key), _advice_for(str(key), readers))
    if found.get("kv_grace_period", 0) > Settings().kv_arrival_timeout:
        # Configurations from before that key existed lengthen its wait with the grace period.
        found.setdefault("kv_arrival_timeout", found["kv_grace_period"])
    settings = Settings(**found)
    if not settings.backends:
        raise SetupError('backends in kv_connector_extra_config is empty. Remove it, or give ["UCX"].')
    if settings.prefix_peers and "share_prefixes" not in found:
        log.warning('prefix_peers has no effect without "share_prefixes": true.')
    return settings


def _advice_for(key: str, known: Iterable[str]) -> str:
    match difflib.get_close_matches(key.lower(), [*known, *MISPLACED_KEYS], n=1):
        case [nearest] if nearest in MISPLACED_KEYS:
            return f"{nearest} is no key of kv_connector_extra_config. {MISPLACED_KEYS[nearest]}."
        case [nearest]:
            return f"Did you mean {nearest!r}?"
    return "docs/configuration.md lists the keys."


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
        if isinstance(peers.hosts, str) or not peers.hosts.is_loopback:
            require_secret(trust, f"allowed_peers lists {peers.hosts}")
    for peer in settings.prefix_peers if settings.share_prefixes else ():
        if not peer.is_loopback:
            require_secret(trust, f"prefix_peers lists {peer}")
    return trust


def require_secret(trust: Trust, cause: str) -> None:
    if not (trust.secrets or trust.insecure):
        raise SetupError(
            f"{cause}, beyond loopback, but {SECRET_VARIABLE} is not set. Give every engine the same value "
            '(`openssl rand -hex 32`), or add "insecure": true to kv_connector_extra_config.'
        )


def read_value(where: str, value: object, read: Callable[[object], T]) -> T:
    try:
        return read(value)
    except ValueError as expected:
        raise SetupError(f"{where} is {reprlib.repr(value)}. It must be {expected}.") from None
