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


async def relay(
    request: web.Request, leg: Leg, metrics: Metrics, on_ticket: Callable[[bodies.Ticket], None]
) -> web.StreamResponse:
    if leg.status >= 400 and bodies.parse_object(leg.opening) is None:  # From a proxy on the way, say.
        raise ApiError(leg.status, f"The engine answered: {leg.opening[:500].decode(errors='replace')}")
    response = web.StreamResponse(status=leg.status, headers=leg.headers)

    async def send(data: bytes) -> None:
        async with asyncio.timeout(leg.call.timeout_s):
            await response.write(data)

    async def send_events() -> None:
        data = leg.opening
        try:
            while data:
                await send(events.hide_tickets(data, on_ticket))
                data = await leg.next_events()
        except ApiError as error:
            logger.warning("%s cut a stream: %s", leg.rank.engine, error)
            metrics.cut_streams.inc()
            await send(error.to_event(for_anthropic=leg.call.api is apis.ANTHROPIC))

    if not leg.is_stream:
        body = bodies.hide_ticket(leg.opening, on_ticket)
        response.content_length = len(body)
    try:
        await response.prepare(request)
        await (send_events() if leg.is_stream else send(body))
    except (ConnectionError, TimeoutError):  # The client has gone, or has stopped reading.
        if request.transport is not None:
            request.transport.abort()
    return response
