"""Checks --config as an engine would, and also what an engine would let pass without a word."""

import difflib
import logging
import reprlib
from collections.abc import Iterator, Mapping
from logging.handlers import BufferingHandler
from typing import Any

from nixl_connector.config import MODULE, MODULE_KEY, Settings, read_settings
from nixl_connector.errors import SetupError
from nixl_connector.log import log
from nixl_connector.placement import CONNECTOR_NAMES, check_key_placement
from nixl_connector.tools.doctor.findings import Finding, Status, from_error

EXTRA = "kv_connector_extra_config"
_CHOICES = {
    "kv_role": ("kv_producer", "kv_consumer", "kv_both"),
    "kv_load_failure_policy": ("fail", "recompute"),
}
_VLLM_KEYS = (
    *("kv_connector", MODULE_KEY, EXTRA, *_CHOICES),
    *("kv_buffer_device", "engine_id", "kv_port", "enable_permute_local_kv"),
    *("kv_buffer_size", "kv_rank", "kv_parallel_size", "kv_ip"),  # Only vLLM 0.31 has these.
)
MAX_WARNINGS = 65_536  # More than --config has room for keys.


def read(given: Mapping[str, Any]) -> tuple[dict[str, Any], Settings | None, list[Finding]]:
    """Returns the extra config, its settings unless an engine would refuse them, and the findings."""
    found: list[Finding] = []
    extra: Any = given
    warnings = BufferingHandler(MAX_WARNINGS)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        if {"kv_connector", "kv_role", EXTRA} & set(given):
            check_key_placement(given)
            ours = _our_entry(given)
            found += _check_vllm_keys(given)
            found += _check_vllm_keys(ours) if ours is not given else ()
            found += _check_connector(ours)
            extra = ours.get(EXTRA) or {}
            if str(ours.get("kv_buffer_device")).strip().lower() == "cpu" and isinstance(extra, dict):
                extra = extra | {"transfer_path": "host"}
        settings = read_settings(extra)
    except SetupError as error:
        return {}, None, [*found, from_error("config", error, "Correct --config.")]
    finally:
        log.removeHandler(warnings)
    for record in warnings.buffer:
        found.append(from_error("config", record.getMessage(), "Correct --config.", Status.WARN))
    if given and not found:
        found.append(Finding("config", Status.OK, "Every key is known, and every value can be read."))
    return dict(extra), settings, found


def _our_entry(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The configuration itself, or the NIXL entry of a MultiConnector."""
    extra = config.get(EXTRA)
    entries = extra.get("connectors") if isinstance(extra, dict) else None
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and entry.get("kv_connector") in CONNECTOR_NAMES:
            return entry
    return config


def _check_vllm_keys(config: Mapping[str, Any]) -> Iterator[Finding]:
    for key, choices in _CHOICES.items():
        is_due = key in config or (key == "kv_role" and "kv_connector" in config)
        if is_due and config.get(key) not in choices:
            value = reprlib.repr(config[key]) if key in config else "missing"
            yield Finding("config", Status.FAIL, f"{key} is {value}.", f"Give one of {', '.join(choices)}.")
    for key in config:
        if key not in _VLLM_KEYS:
            nearest = difflib.get_close_matches(key, _VLLM_KEYS, n=1)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Remove it, or move it into {EXTRA}."
            message = f"{reprlib.repr(key)} is no key of --kv-transfer-config."
            yield Finding("config", Status.FAIL, message, remedy)


def _check_connector(entry: Mapping[str, Any]) -> Iterator[Finding]:
    if "kv_connector" not in entry:  # Only a part was given.
        return
    if (name := entry["kv_connector"]) not in CONNECTOR_NAMES:
        remedy = f'Write "kv_connector": "NixlConnector", "{MODULE_KEY}": "{MODULE}".'
        yield Finding("config", Status.FAIL, f"{reprlib.repr(name)} would not load this connector.", remedy)
    elif entry.get(MODULE_KEY) != MODULE:
        message = "This would not load this connector: vLLM has a built-in one of the same name."
        yield Finding("config", Status.FAIL, message, f'Add "{MODULE_KEY}": "{MODULE}" beside kv_connector.')
