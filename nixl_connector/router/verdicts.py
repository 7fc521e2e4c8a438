"""Decides whether a leg's answer is the client's, or a fault for which another leg is worth sending."""

import contextlib
import enum
import time
from dataclasses import dataclass, field

import aiohttp

from nixl_connector.router import apis, events, health
from nixl_connector.router.engine import Engine
from nixl_connector.router.errors import EngineLost
from nixl_connector.router.leg import Leg


class Retry(enum.StrEnum):
    """Why a leg is sent again."""

    UNREACHABLE = enum.auto()
    LOST = enum.auto()  # The engine broke off, froze or is stuck.
    BUSY = enum.auto()
    REFUSED = enum.auto()  # Another engine may have that model, or take that key.
    ERROR = enum.auto()  # A failed load is one.
    ABORTED = enum.auto()
    NO_TICKET = enum.auto()


_BY_STATUS = dict.fromkeys((408, 429, 503), Retry.BUSY) | dict.fromkeys((401, 403, 404), Retry.REFUSED)


@dataclass(frozen=True)
class Fault:
    engine: Engine
    reason: Retry
    cause: str
    at: float = field(default_factory=time.monotonic)


async def judge_prefill(leg: Leg) -> Fault | None:
    """Waits for the answer."""
    if fault := await _judge(leg):
        return fault
    if leg.status // 100 == 4 or leg.ticket or (leg.has_succeeded and leg.call.api is apis.CHAT_BATCH):
        return None
    cause = "its answer has no ticket (is it paused, or started without --kv-transfer-config?)"
    return Fault(leg.rank.engine, Retry.NO_TICKET, cause)


async def judge_decode(leg: Leg) -> Fault | None:
    """Waits for the answer, or for the first output of a stream."""
    if fault := await _judge(leg):
        return fault
    if leg.call.api and events.is_aborted(leg.opening, leg.is_stream) and not await _aborts_on_command(leg):
        return Fault(leg.rank.engine, Retry.ABORTED, "it aborted the request, as it does when it shuts down")
    return None


async def _judge(leg: Leg) -> Fault | None:
    engine = leg.rank.engine
    try:
        await leg.begun
    except EngineLost as error:
        return Fault(engine, Retry.LOST if error.was_reached else Retry.UNREACHABLE, error.cause)
    if reason := _BY_STATUS.get(leg.status, Retry.ERROR if leg.failed else None):
        return Fault(
            engine, reason, "it failed the request" if leg.is_stream else f"it answered {leg.status}"
        )
    return None


async def _aborts_on_command(leg: Leg) -> bool:
    """Whether a trainer may have asked for the abort, and waits to see it."""
    if leg.call.api is apis.TOKENS:  # Its clients have a route of their own for that.
        return True
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        # Commands need the development routes, and only a live engine core answers this one of them.
        status, _ = await health.get(leg.call.session, leg.rank.engine, "/is_paused")
        return status == 200
    return False
