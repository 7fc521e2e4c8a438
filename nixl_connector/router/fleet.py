"""The engines of both sides: keeps the list of them current, and a watch on each."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Collection, Coroutine, Mapping
from dataclasses import dataclass
from typing import Protocol

import aiohttp

from nixl_connector.router import health, stalls
from nixl_connector.router.engine import Engine
from nixl_connector.router.pool import Pool

logger = logging.getLogger(__name__)

RELIST_INTERVAL_S = 2.0


class EngineList(Protocol):
    @property
    def is_stale(self) -> bool:
        """Whether the last reading failed, in whole or in part."""

    async def read(self) -> Mapping[str, Collection[str]]:
        """The URLs of each side's engines. It neither raises nor takes long."""


@dataclass(frozen=True)
class Settings:
    concurrent: bool  # Whether a request's two legs may leave together.
    affinity: bool
    skip_prefill_below_tokens: int
    stuck_timeout_s: float
    request_timeout_s: float
    trace_ratio: float
    max_body_mib: int
    enable_admin: bool


class Fleet:
    def __init__(self, engine_list: EngineList, prefill: Pool, decode: Pool, settings: Settings) -> None:
        self.engine_list = engine_list
        self.prefill = prefill
        self.decode = decode
        self.settings = settings
        self.relist_now = asyncio.Event()
        self._watches: dict[Engine, asyncio.Task[None]] = {}

    @property
    def engines(self) -> list[Engine]:
        return self.prefill.engines + self.decode.engines

    @contextlib.asynccontextmanager
    async def watched(self, session: aiohttp.ClientSession) -> AsyncIterator[None]:
        """Begins once each engine has been asked how it is."""
        await self._relist(session)
        following = _start(self._follow(session))
        try:
            await asyncio.gather(*(health.probe(session, engine) for engine in self.engines))
            yield
        finally:
            tasks = [following, *self._watches.values()]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _follow(self, session: aiohttp.ClientSession) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RELIST_INTERVAL_S):
                    await self.relist_now.wait()
            self.relist_now.clear()
            await self._relist(session)

    async def _relist(self, session: aiohttp.ClientSession) -> None:
        urls = await self.engine_list.read()
        for pool in (self.prefill, self.decode):
            pool.update(urls[pool.side])
            for engine in pool.engines:
                if engine not in self._watches:
                    self._watches[engine] = _start(self._watch(session, pool, engine))
        for engine in self._watches.keys() - self.engines:
            self._watches.pop(engine).cancel()

    async def _watch(self, session: aiohttp.ClientSession, pool: Pool, engine: Engine) -> None:
        await asyncio.gather(
            health.watch(session, pool, engine), stalls.watch(session, engine, self.settings.stuck_timeout_s)
        )


def _start(watch: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Nobody awaits such a task, so a bug that ends it would go unseen."""

    def report(task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            logger.error("a watch on the engines has ended; restart the router", exc_info=task.exception())

    task = asyncio.create_task(watch)
    task.add_done_callback(report)
    return task
