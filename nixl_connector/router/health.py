"""Asks an engine's API server how it is, and ends the waits on an engine that will not answer them."""

import asyncio
import re
import time

import aiohttp

from nixl_connector.router.engine import Engine, State
from nixl_connector.router.errors import is_shortage
from nixl_connector.router.leg import describe
from nixl_connector.router.pool import Pool

PROBE_INTERVAL_S = 1.0
PROBE_TIMEOUT_S = 5.0
# vLLM stops listening only when its engine core has exited, and can then leave requests open for good. A
# proxy in front may stop listening first, so a leg stays for as long as the engine gives any output.
MOVE_FROM_CLOSED_AFTER_S = 5.0
# A busy API server can miss a probe or two. Only after this long are its requests given up.
GIVE_UP_AFTER_S = 20.0
# For legs that cannot be sent elsewhere. It is how long vLLM itself waits for a step.
GIVE_UP_ON_STUCK_AFTER_S = 300.0

_RANK_SERIES = re.compile(rb'^vllm:num_requests_running\{[^\n]*?\bengine="(\d+)"', re.MULTILINE)


async def watch(session: aiohttp.ClientSession, pool: Pool, engine: Engine) -> None:
    """Probes an engine for ever."""
    reached_at = time.monotonic()
    while True:
        await asyncio.sleep(PROBE_INTERVAL_S)
        if await probe(session, engine):
            reached_at = time.monotonic()
        end_hopeless_waits(pool, engine, reached_at, time.monotonic())


def end_hopeless_waits(pool: Pool, engine: Engine, reached_at: float, now: float) -> None:
    """Gives a leg up early if that only sends it elsewhere, and late if that fails its request."""
    gone_s = now - max(reached_at, engine.output_at)
    move_after_s = MOVE_FROM_CLOSED_AFTER_S if engine.health is State.DOWN else GIVE_UP_AFTER_S
    for rank in engine.ranks:
        if gone_s <= min(move_after_s, GIVE_UP_AFTER_S) and not rank.is_stuck:
            continue
        has_stand_in = pool.side == "prefill" or pool.has_one_up()
        is_long_stuck = rank.is_stuck and now - (rank.quiet_since or now) > GIVE_UP_ON_STUCK_AFTER_S
        for leg in rank.legs:
            if (has_stand_in and not leg.has_begun) or gone_s > GIVE_UP_AFTER_S or is_long_stuck:
                leg.give_up("it makes no progress" if rank.is_stuck else engine.reason)


async def probe(session: aiohttp.ClientSession, engine: Engine) -> bool:
    """Updates an engine's health and, when it comes up, counts its ranks. Returns False if it is gone."""
    try:
        status, _ = await get(session, engine, "/health")
        if status != 200:
            engine.mark_unhealthy(State.DOWN, f"/health answers {status}")
        elif engine.health is not State.UP:
            _, metrics = await get(session, engine, "/metrics")
            engine.mark_up(seen_dp_size=len(set(_RANK_SERIES.findall(metrics))) or None)
    except (aiohttp.ClientError, TimeoutError) as error:
        if is_shortage(error):
            return True
        refused = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
        answered = not isinstance(error, (TimeoutError, aiohttp.ClientConnectorError))
        engine.mark_unhealthy(State.DOWN if refused or answered else State.SILENT, describe(error))
        if refused:
            engine.mark_exited()
        return answered
    return True


async def get(session: aiohttp.ClientSession, engine: Engine, path: str) -> tuple[int, bytes]:
    async with asyncio.timeout(PROBE_TIMEOUT_S), session.get(engine.url + path, allow_redirects=False) as got:
        return got.status, await got.read()
