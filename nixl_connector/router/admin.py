"""Sends a trainer's command to every engine, in an order that keeps stale KV out."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from yarl import URL

from nixl_connector.router import bodies
from nixl_connector.router.engine import Engine
from nixl_connector.router.errors import ApiError
from nixl_connector.router.fleet import Fleet
from nixl_connector.router.leg import Call, Leg

logger = logging.getLogger(__name__)

ENGINE_TIMEOUT_S = 600  # A pause in the `wait` mode lasts as long as the longest request.
MAX_TEXT_CHARS = 2000

_SWITCH = {"true": "true", "1": "true", "false": "false", "0": "false"}


# The options of each route, with the values that each takes, or None for any text. A client gives them in the
# query or in a JSON object.
COMMANDS: dict[str, dict[str, dict[str, str] | None]] = {
    "/reset_prefix_cache": {"reset_running_requests": _SWITCH, "reset_external": _SWITCH},
    "/pause": {"mode": {mode: mode for mode in ("abort", "wait", "keep")}, "clear_cache": _SWITCH},
    "/resume": {},
    "/update_weight_version": {"new_version": None},
}


def engine_request(path: str, query: Mapping[str, str], data: bytes) -> tuple[str, bytes]:
    """Checks the client's options, and returns the path and body to send to each engine."""
    body = bodies.parse_request(data) if data.strip() else {}
    known = COMMANDS[path]
    if unknown := {*query, *body} - known.keys():
        logger.warning("%s ignores %.200r; it takes %s", path, sorted(unknown), ", ".join(known) or "nothing")
    options = {}
    for name, choices in known.items():
        given: list[Any] = [query[name]] if name in query else []
        given += [bodies.field(body, name)] if name in body else []
        values = {_check(name, value, choices) for value in given}
        if len(values) > 1:
            raise ApiError(400, f"The query and the body disagree on {name}.")
        if values:
            options[name] = values.pop()
    if path == "/update_weight_version":
        if not options:
            raise ApiError(400, 'Give the version, as in {"new_version": "step-100"}.')
        return path, bodies.encode(options)
    if path == "/reset_prefix_cache":
        options.setdefault("reset_running_requests", "false")
    return str(URL(path).with_query(options)), b""


def _check(name: str, value: Any, choices: Mapping[str, str] | None) -> str:
    if choices is None:
        if type(value) not in (str, int) or not 0 < len(str(value)) <= MAX_TEXT_CHARS:
            raise ApiError(400, f"{name} must be a string of 1 to {MAX_TEXT_CHARS} characters.")
        return str(value)
    if (choice := choices.get(str(value).strip().lower())) is None:
        raise ApiError(400, f"{name} must be one of: {', '.join(dict.fromkeys(choices.values()))}.")
    return choice


async def fan_out(fleet: Fleet, path: str, call: Call, body: bytes) -> tuple[int, dict[str, Any]]:
    """Sends the command to one side and then the other, going on past any engine that fails it."""
    # Prefill engines pause, reset and change version first, or they could fill the decode engines with stale
    # KV again. They resume last, when the decode engines can take their KV.
    sides = (fleet.decode, fleet.prefill) if path == "/resume" else (fleet.prefill, fleet.decode)
    results: list[dict[str, Any]] = []
    for pool in sides:
        results += await asyncio.gather(*(_send(engine, path, call, body) for engine in pool.engines))
    # As in vLLM, a declined reset is a 200 that says `"success": false`.
    status = 200 if all(result["status"] == 200 for result in results) else 502
    return status, {"success": all(result["success"] for result in results), "engines": results}


async def _send(engine: Engine, path: str, call: Call, body: bytes) -> dict[str, Any]:
    result = {"side": engine.side, "url": engine.url, "success": False, "status": None}
    leg = Leg(call, engine.ranks[0], body)  # The API server passes a command on to all its ranks.
    try:
        await leg.begun
    except ApiError as error:
        return {**result, "error": str(error)}
    finally:
        leg.close()
    try:
        answer = msgspec.json.decode(leg.opening)
    except ValueError:
        answer = leg.opening.decode(errors="replace")[:MAX_TEXT_CHARS]
    declined = isinstance(answer, dict) and answer.get("success") is False
    result.update(success=leg.status == 200 and not declined, status=leg.status, answer=answer)
    if result["success"]:
        _note_effect(engine, path)
    if leg.status == 404:
        result["error"] = "The engine lacks this route. Start it with VLLM_SERVER_DEV_MODE=1."
    return result


def _note_effect(engine: Engine, path: str) -> None:
    if path in ("/pause", "/resume"):
        engine.is_paused = path == "/pause"
    engine.forget_prefixes()  # Or a prompt could skip the prefill for a prefix that has been cleared.
