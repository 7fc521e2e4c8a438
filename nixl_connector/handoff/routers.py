"""What stock routers put in a request when they send both of its legs at once."""

import re
from collections.abc import Mapping

_MAX_ID_CHARS = 1024
# vllm-router's X-Request-Id, which vLLM builds into the id of the request.
_VLLM_ROUTER_ID = re.compile(r"___decode_addr_.{0,300}?_([0-9a-f]{32})(?![0-9a-f])")
_LLM_D_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_LLM_D_PREFILL, LLM_D_DECODE = "remote_decoder", "remote_prefiller"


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
