"""What stock routers put in a request when they send both of its legs at once, or know who has its prefix."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Protocol

from nixl_connector import values
from nixl_connector.trust import LOOPBACK, MAX_PORT, Address, parse_host_to_dial

MAX_HINTS = 4
_MAX_ID_CHARS = 1024
# vllm-router's X-Request-Id, which vLLM builds into the id of the request.
_VLLM_ROUTER_ID = re.compile(r"___decode_addr_.{0,300}?_([0-9a-f]{32})(?![0-9a-f])")
_LLM_D_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_LLM_D_PREFILL, LLM_D_DECODE = "remote_decoder", "remote_prefiller"


class HintAction(Protocol):
    """One of those in a request's `kv_hints`, which Dynamo sets."""

    action_type: str
    action_version: str
    payload: Mapping[str, object]


def prefix_hints(params: object, actions: Iterable[HintAction] = ()) -> tuple[Address, ...]:
    """The side channels at which a router expects the request's prefix. A malformed hint is no hint."""
    found = []
    if isinstance(params, Mapping) and isinstance(source := params.get("remote_kv_source"), Mapping):
        with suppress(ValueError):
            host = values.dialled_host(source.get("remote_host"))
            found.append(Address(host, values.count(1, MAX_PORT)(source.get("remote_port"))))
    endpoints = [
        action.payload.get("source_control_endpoint")
        for action in actions
        if action.action_type == "kv.fetch" and action.action_version.partition(".")[0] == "1"
    ]
    for endpoint in endpoints[: MAX_HINTS - len(found)]:
        with suppress(ValueError):
            host, port = values.address(values.text(endpoint).removeprefix("tcp://"), LOOPBACK)
            found += [Address(parse_host_to_dial(host), port)] if port else []
    return tuple(found)


def vllm_router_id(request_id: object) -> str:
    """The part of a request's id that vllm-router gives both legs. Empty if it comes from elsewhere."""
    found = _VLLM_ROUTER_ID.search(request_id[:_MAX_ID_CHARS]) if isinstance(request_id, str) else None
    return found[1] if found else ""


def shared_id(request_id: object, params: Mapping[str, object]) -> str:
    """What tells a request's two legs from those of another with the same prompt. Empty if nothing does."""
    for key in (_LLM_D_PREFILL, LLM_D_DECODE):
        if isinstance(leg := params.get(key), Mapping):
            given = leg.get("kv_request_id")
            return given if isinstance(given, str) and _LLM_D_ID.fullmatch(given) else ""
    return vllm_router_id(request_id)


def is_prefill_leg(params: object) -> bool:
    if not isinstance(params, Mapping):
        return False
    return bool(params.get("do_remote_decode")) or isinstance(params.get(_LLM_D_PREFILL), Mapping)


def translate_llm_d(params: object) -> None:
    """Add the usual keys to those of llm-d's `offloading` mode. vLLM's scheduler goes by them too."""
    if not isinstance(params, dict):
        return
    if isinstance(params.get(_LLM_D_PREFILL), Mapping):
        params["do_remote_decode"] = True
    elif isinstance(source := params.get(LLM_D_DECODE), Mapping) and not params.get("do_remote_prefill"):
        params.update(
            {key: source.get(key) for key in ("remote_host", "remote_port")}, do_remote_prefill=True
        )
