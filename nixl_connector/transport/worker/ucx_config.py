"""Checks on what the operator has told UCX, in variables and in the parameter `engine_config`."""

import re
from collections.abc import Mapping, MutableMapping

from nixl_connector.log import log

# The settings that decide how soon UCX notices a dead peer. InfiniBand treats a few hours as no timeout.
_PEER_TIMEOUT = re.compile(r"((RC|DC|UD)(_MLX5|_VERBS)?|TCP_USER)_TIMEOUT|KEEPALIVE_INTERVAL")
MAX_PEER_TIMEOUT_S = 3600
_DURATION = re.compile(r"(?P<number>\d+\.?\d*(e[-+]?\d+)?) *(?P<unit>[mun]?s|m|)")
_UNIT_S = {"": 1, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def checked_params(params: Mapping[str, str], environ: MutableMapping[str, str]) -> dict[str, str]:
    """Return `params` without timeouts that would hide a peer's death. Also delete those from `environ`."""
    for variable, value in list(environ.items()):
        if variable.startswith("UCX_") and _ignore_if_endless(variable.removeprefix("UCX_"), value):
            del environ[variable]
    if "engine_config" not in params:
        return dict(params)
    entries = params["engine_config"].split(",")
    kept = [entry for entry in entries if not _ignore_if_endless(*entry.partition("=")[::2])]
    return {**params, "engine_config": ",".join(kept)}


def _ignore_if_endless(key: str, value: str) -> bool:
    if not _PEER_TIMEOUT.fullmatch(key):
        return False
    word = value.strip().lower()
    match = _DURATION.fullmatch(word)
    is_endless = (
        float(match["number"]) * _UNIT_S[match["unit"]] > MAX_PEER_TIMEOUT_S if match else word == "inf"
    )
    if is_endless:
        log.warning(
            "Ignoring UCX's %s=%s: a dead peer would keep memory in quarantine. Give at most %d s.",
            key,
            value,
            MAX_PEER_TIMEOUT_S,
        )
    return is_endless
