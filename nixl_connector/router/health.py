"""Asks each engine how it is, and how many data-parallel ranks it has."""

import asyncio
import re
import time

import aiohttp

from nixl_connector.router.leg import describe
from nixl_connector.router.pool import Engine, Health

PROBE_INTERVAL_S = 1.0
PROBE_TIMEOUT_S = 5.0
# A busy API server can miss a probe or two. Only after this long are its requests given up.
GIVE_UP_AFTER_S = 20.0

_RANK_SERIES = re.compile(rb'^vllm:num_requests_running\{[^\n]*?\bengine="(\d+)"', re.MULTILINE)


async def watch(session: aiohttp.ClientSession, engine: Engine) -> None:
    """Probes an engine for ever, and ends every wait on it once it has been silent for too long."""
    heard_at = time.monotonic()
    while True:
        await asyncio.sleep(PROBE_INTERVAL_S)
        await probe(session, engine)
        if engine.health is not Health.SILENT:
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > GIVE_UP_AFTER_S:
            for wait in engine.waits:
                if not wait.expired():
                    wait.reschedule(0)


async def probe(session: aiohttp.ClientSession, engine: Engine) -> None:
    """Updates an engine's health and, when it comes up, counts its ranks in its /metrics."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            status, _ = await _get(session, f"{engine.url}/health")
            if status != 200:
                engine.mark_unhealthy(Health.DOWN, f"/health answers {status}")
            elif engine.health is not Health.UP:
                _, metrics = await _get(session, f"{engine.url}/metrics")
                engine.mark_up(seen_dp_size=len(set(_RANK_SERIES.findall(metrics))) or None)
    except (aiohttp.ClientError, TimeoutError) as error:
        # An engine that is draining refuses new connections but finishes its streams.
        refused = isinstance(getattr(error, "os_error", None), ConnectionError)
        answered = refused or not isinstance(error, (TimeoutError, aiohttp.ClientConnectorError))
        engine.mark_unhealthy(Health.DOWN if answered else Health.SILENT, describe(error))


async def _get(session: aiohttp.ClientSession, url: str) -> tuple[int, bytes]:
    async with session.get(url, allow_redirects=False) as response:
        return response.status, await response.read()
