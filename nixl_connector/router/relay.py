"""Gives the client an engine's answer as it comes, but without tickets, which hold engines' addresses."""

import asyncio
import logging
from collections.abc import Callable

from aiohttp import web

from nixl_connector.router import apis, bodies, events
from nixl_connector.router.errors import ApiError
from nixl_connector.router.leg import Leg
from nixl_connector.router.metrics import Metrics

logger = logging.getLogger(__name__)

DEADLINE_SLACK = 1.01  # A deadline may come this much late, which spares setting a timer for every token.


async def relay(
    request: web.Request, leg: Leg, metrics: Metrics, on_ticket: Callable[[bodies.Ticket], None]
) -> web.StreamResponse:
    if leg.status >= 400 and bodies.parse_object(leg.opening) is None:  # From a proxy on the way, say.
        raise ApiError(leg.status, f"The engine answered: {leg.opening[:500].decode(errors='replace')}")
    response = web.StreamResponse(status=leg.status, headers=leg.headers)
    rest = b""
    if not leg.is_stream:
        rest = bodies.hide_ticket(leg.opening, on_ticket)
        response.content_length = len(rest)
    try:
        await response.prepare(request)
        try:
            if leg.is_stream:
                await _relay_events(leg, response, on_ticket)
        except ApiError as error:
            logger.warning("%s cut a stream: %s", leg.rank.engine, error)
            metrics.cut_streams.inc()
            rest = error.to_event(for_anthropic=leg.call.api is apis.ANTHROPIC)
        async with asyncio.timeout(leg.call.timeout_s):
            await response.write(rest)
    except (ConnectionError, TimeoutError):  # The client has gone, or has stopped reading.
        if request.transport is not None:
            request.transport.abort()
    return response


async def _relay_events(
    leg: Leg, response: web.StreamResponse, on_ticket: Callable[[bodies.Ticket], None]
) -> None:
    """Raises ApiError if the engine is lost or too slow, and TimeoutError if the client is."""
    clock, timeout_s = asyncio.get_running_loop().time, leg.call.timeout_s
    data, due_at, awaits_engine = leg.opening, 0.0, False
    try:
        async with asyncio.timeout(None) as deadline:
            while data:
                if due_at < (now := clock()) + timeout_s:
                    deadline.reschedule(due_at := now + timeout_s * DEADLINE_SLACK)
                await response.write(events.hide_tickets(data, on_ticket))
                awaits_engine = True
                data = await leg.next_events()
                awaits_engine = False
    except TimeoutError:
        if awaits_engine:
            raise leg.timeout_error() from None
        raise
