"""Finds a rank whose engine core is stuck, which vLLM's /health does not show.

A rank that owes output and gives none may only be busy with a long answer, paused, or waiting for a peer. So
it counts as stuck only if its metrics stand still, it is not paused, and it cannot generate one token either.
"""

import asyncio
import contextlib
import logging
import re
import time

import aiohttp

from nixl_connector.router import apis, bodies, health
from nixl_connector.router.engine import Engine, Rank, State

logger = logging.getLogger(__name__)

LOOKS_PER_TIMEOUT = 9
FIRST_LOOK = 3
_ONE_TOKEN = bodies.encode({"prompt": [0], "max_tokens": 1})
# Cache use is the only one that moves between the chunks of a long prefill.
_PROGRESS = rb'^vllm:(?:(?:generation|prompt)_tokens_total|kv_cache_usage_perc)\{[^\n]*?\bengine="%s".*$'


async def watch(session: aiohttp.ClientSession, engine: Engine, timeout_s: float) -> None:
    """Watches an engine's ranks for ever. It asks nothing of a rank that is idle or gives output."""
    interval_s = timeout_s / LOOKS_PER_TIMEOUT
    searches: dict[Rank, asyncio.Task[None]] = {}
    try:
        while True:
            await asyncio.sleep(interval_s)
            now = time.monotonic()
            quiet_s = {rank: now - rank.quiet_since for rank in engine.ranks if rank.quiet_since is not None}
            suspects = [rank for rank in quiet_s if quiet_s[rank] >= FIRST_LOOK * interval_s]
            for rank in searches.keys() - suspects:
                searches.pop(rank).cancel()
            for rank in suspects:
                if rank not in searches or searches[rank].done():
                    searches[rank] = asyncio.create_task(_await_life(session, rank, interval_s))
                elif quiet_s[rank] >= timeout_s and not rank.is_stuck and engine.health is not State.SILENT:
                    logger.warning("%s is stuck: rank %d makes no progress", engine, rank.index)
                    rank.is_stuck, rank.early_ticket = True, None
    finally:
        for search in searches.values():
            search.cancel()


async def _await_life(session: aiohttp.ClientSession, rank: Rank, interval_s: float) -> None:
    """Returns when the rank has shown that it is alive."""
    before = await _progress(session, rank)
    if before == [] and rank.engine.side == "decode" and not any(leg.is_streaming for leg in rank.legs):
        # Without metrics, a rank that is full of long answers which are not streamed would look stuck.
        rank.note_life(time.monotonic())
        return
    generating: asyncio.Task[bool] | None = None
    try:
        while True:
            await asyncio.sleep(interval_s)
            after = await _progress(session, rank)
            has_generated = generating is not None and generating.done() and generating.result()
            if has_generated or (before and after and before != after) or await _is_paused(session, rank):
                rank.note_life(time.monotonic())
                return
            before = after or before
            if generating is None or generating.done():
                generating = asyncio.create_task(_generates(session, rank))
    finally:
        if generating is not None:
            generating.cancel()


async def _progress(session: aiohttp.ClientSession, rank: Rank) -> list[bytes] | None:
    """The rank's samples that change with its steps. There are none under `--disable-log-stats`."""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        _, page = await health.get(session, rank.engine, "/metrics")
        index = b"%d" % rank.index if len(rank.engine.ranks) > 1 else rb"\d+"
        return sorted(re.findall(_PROGRESS % index, page, re.MULTILINE))
    return None


async def _is_paused(session: aiohttp.ClientSession, rank: Rank) -> bool:
    """A core that is loading new weights cannot say, and then what we last knew stands."""
    engine = rank.engine
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        _, answer = await health.get(session, engine, "/is_paused")
        engine.is_paused = bodies.field(bodies.parse_object(answer) or {}, "is_paused") is True
    return engine.is_paused


async def _generates(session: aiohttp.ClientSession, rank: Rank) -> bool:
    """Asks for one token. An engine that refuses the request itself gets the benefit of the doubt."""
    headers = {"Content-Type": "application/json", **rank.headers}
    if rank.authorization is not None:
        headers["Authorization"] = rank.authorization
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        url = rank.engine.url + apis.COMPLETIONS.path
        async with (
            asyncio.timeout(health.GIVE_UP_ON_STUCK_AFTER_S),
            session.post(url, data=_ONE_TOKEN, headers=headers, allow_redirects=False) as answer,
        ):
            return answer.status < 500 and answer.status != 429
    return False
