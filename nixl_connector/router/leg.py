"""One HTTP request to one engine."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import aiohttp
from yarl import URL

from nixl_connector.router import events
from nixl_connector.router.errors import ApiError, EngineLost
from nixl_connector.router.pool import Health, Rank

T = TypeVar("T")
Headers = list[tuple[str, str]]

MAX_ANSWER_BYTES = 512 * 2**20  # Of a whole answer, or of one event in a stream.
CONNECT_TIMEOUT_S = 5.0
# Below the five seconds after which vLLM closes an idle connection, so that we close it first.
KEEP_ALIVE_S = 3.0

RANK_HEADER = "x-data-parallel-rank"
_OWN_HEADERS = frozenset(
    {
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"),
        *("proxy-authenticate", "proxy-authorization", "proxy-connection", "date", "server"),
        *("content-length", "content-encoding", "accept-encoding", RANK_HEADER),
    }
)


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
        # Generation has no deadline of its own: the health watch ends waits on a silent engine.
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookies are not another's.
        headers={"Accept-Encoding": "identity"},  # A compressor would hold tokens back.
        skip_auto_headers=["Content-Type"],
    )


def passed_on(headers: Mapping[str, str]) -> Headers:
    """The headers to forward: all but those that describe one hop."""
    return [(name, value) for name, value in headers.items() if name.lower() not in _OWN_HEADERS]


def describe(error: Exception) -> str:
    """Says what went wrong with a connection, without the engine's address."""
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorError):
        known = error.errno is not None and error.errno > 0
        return f"cannot connect ({os.strerror(error.errno or 0) if known else 'unknown host'})"
    if isinstance(error, aiohttp.ClientResponseError):
        return "it does not speak HTTP"
    return "connection lost"


@dataclass(frozen=True)
class Call:
    """What the legs of one client request have in common."""

    session: aiohttp.ClientSession
    method: str
    path: str  # As the client encoded it, with the query.
    headers: Headers


class Leg:
    """One request to one rank, sent at once. Closing it before its end makes the engine abort the request.

    The task `begun` ends when the engine has begun to answer, or raises if the engine is lost. By then
    `opening` holds the whole of a plain answer, or the events of a stream up to its first output.
    """

    def __init__(self, call: Call, rank: Rank, body: bytes) -> None:
        self.rank = rank
        self.status = 0
        self.headers: Headers = []
        self.is_stream = False
        self.opening = b""
        self.failed = False  # The engine answered, but with an error of its own.
        self._pending = bytearray()
        self._resources = contextlib.ExitStack()
        rank.legs.add(self)
        self._resources.callback(rank.legs.remove, self)
        self.begun = asyncio.create_task(self._begin(call, body))

    def close(self) -> None:
        if not self.begun.cancel() and not self.begun.cancelled():
            self.begun.exception()  # Or asyncio would log that it was never retrieved.
        self._resources.close()

    async def next_events(self) -> bytes:
        """Returns whole events as soon as they arrive, and no bytes at the end of the stream."""
        while chunk := await self._read():
            end = self._pending.rfind(events.END, max(0, len(self._pending) - len(chunk) - 1))
            if end >= 0:
                return self._take(end + len(events.END))
        return self._take(len(self._pending))

    async def _begin(self, call: Call, body: bytes) -> None:
        engine = self.rank.engine
        pin = [(RANK_HEADER, str(self.rank.index))] if len(engine.ranks) > 1 else []
        url = URL(engine.url + call.path, encoded=True)
        response = await self._wait(
            call.session.request(
                call.method, url, data=body or None, headers=call.headers + pin, allow_redirects=False
            )
        )
        self._resources.callback(response.close)
        self._content = response.content
        self.status, self.headers = response.status, passed_on(response.headers)
        self.is_stream = response.status == 200 and response.content_type == "text/event-stream"
        if self.is_stream:
            await self._read_opening()
        else:
            while await self._read():
                pass
            self.opening, self.failed = self._take(len(self._pending)), response.status >= 500
            self._resources.close()

    async def _read_opening(self) -> None:
        verdict = events.Opening.PREAMBLE
        while verdict is events.Opening.PREAMBLE and (more := await self.next_events()):
            self.opening += more
            verdict = events.classify(more)
        self.failed = verdict is not events.Opening.OUTPUT

    async def _read(self) -> bytes:
        chunk = await self._wait(self._content.readany())
        self._pending += chunk
        if len(self._pending) > MAX_ANSWER_BYTES:
            raise ApiError(502, f"The engine's answer is larger than {MAX_ANSWER_BYTES >> 20} MiB.")
        return chunk

    def _take(self, size: int) -> bytes:
        taken = bytes(self._pending[:size])
        del self._pending[:size]
        return taken

    async def _wait(self, step: Awaitable[T]) -> T:
        """Awaits I/O in a way that `health.watch` can end. Raises EngineLost if it fails or is ended."""
        engine = self.rank.engine
        try:
            async with asyncio.timeout(None) as wait:
                engine.waits.add(wait)
                try:
                    return await step
                finally:
                    engine.waits.discard(wait)
        except (aiohttp.ClientError, TimeoutError) as error:
            if engine.health is Health.UP and not self.status:  # The next good probe brings it back.
                engine.mark_unhealthy(Health.DOWN, describe(error))
            raise EngineLost(engine.side, describe(error)) from error
