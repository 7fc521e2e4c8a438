"""One HTTP request to one engine."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import aiohttp
from yarl import URL

from nixl_connector.router import bodies, events
from nixl_connector.router.apis import Api
from nixl_connector.router.engine import RANK_HEADER, Rank, State
from nixl_connector.router.errors import ApiError, EngineLost, is_shortage

T = TypeVar("T")
Headers = list[tuple[str, str]]

MAX_ANSWER_BYTES = 512 * 2**20  # Of a whole answer, or of one event in a stream.
CONNECT_TIMEOUT_S = 5.0
# Below the five seconds after which vLLM closes an idle connection, so that we close it first.
KEEP_ALIVE_S = 3.0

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
        # Each wait has a deadline of its own, as a stream may rightly last for any time.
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
    timeout_s: float  # For the answer, or for the next piece of it.
    api: Api | None = None  # If it generates.

    @functools.cached_property
    def authorization(self) -> str | None:
        return next((value for name, value in self.headers if name.lower() == "authorization"), None)


class Leg:
    """One request to one rank, sent at once. Closing it before its end makes the engine abort the request.

    The task `begun` ends when the engine has begun to answer, or raises if the engine is lost. By then
    `opening` holds the whole of a plain answer, or the events of a stream up to its first output.
    """

    def __init__(self, call: Call, rank: Rank, body: bytes) -> None:
        self.call = call
        self.rank = rank
        self.sent_at = rank.sent_at = time.monotonic()
        self.status = 0
        self.headers: Headers = []
        self.is_stream = False
        self.opening = b""
        self.failed = False  # The engine answered, but with an error of its own.
        self.has_succeeded = False  # It gave output.
        self.has_broken_off = False  # It closed the connection in the middle of its answer.
        self._pending = bytearray()
        self._deadline: asyncio.Timeout | None = None
        self._given_up_because: str | None = None
        self._resources = contextlib.ExitStack()
        rank.legs.add(self)
        self._resources.callback(self._leave_rank)
        if call.api:
            rank.note_request(self.sent_at, call.authorization)
        self.begun = asyncio.create_task(self._begin(body))

    @property
    def has_begun(self) -> bool:
        return self.begun.done()

    @property
    def is_streaming(self) -> bool:
        return self.is_stream and self.has_succeeded

    @property
    def ticket(self) -> bodies.Ticket | None:
        """That of a whole answer."""
        return bodies.ticket_in(self.opening) if self.has_succeeded else None

    def give_up(self, cause: str) -> None:
        """Ends the present wait on the engine, if there is one, with EngineLost."""
        if self._deadline is not None and not self._deadline.expired():
            self._given_up_because = cause
            self._deadline.reschedule(0)

    def timeout_error(self) -> ApiError:
        side = self.rank.engine.side
        return ApiError(504, f"The {side} engine gave no answer in {self.call.timeout_s:g} s.")

    def close(self) -> None:
        if not self.begun.cancel() and not self.begun.cancelled():
            self.begun.exception()  # Or asyncio would log that it was never retrieved.
        self._resources.close()

    async def next_events(self) -> bytes:
        """Returns whole events as soon as they arrive, and no bytes at the end of the stream."""
        while chunk := await self._read():
            if self.has_succeeded:
                self._note_output()
            end = self._pending.rfind(events.END, max(0, len(self._pending) - len(chunk) - 1))
            if end >= 0:
                return self._take(end + len(events.END))
        return self._take(len(self._pending))

    async def _begin(self, body: bytes) -> None:
        call = self.call
        url = URL(self.rank.engine.url + call.path, encoded=True)
        headers = [*call.headers, *self.rank.headers.items()]
        response = await self._wait(
            call.session.request(call.method, url, data=body or None, headers=headers, allow_redirects=False)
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
        if response.status == 200 and not self.failed:
            self.has_succeeded = True
            self._note_output()
        if not self.is_stream:
            self._resources.close()

    def _note_output(self) -> None:
        if self.call.api:  # Other routes can answer without the engine core.
            self.rank.note_output(time.monotonic(), self.call.authorization)

    def _leave_rank(self) -> None:
        self.rank.legs.remove(self)
        if self.call.api and (self.has_succeeded or self.failed or self.status >= 300):
            self.rank.note_answer(self.status, self.call.authorization)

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
        """Awaits I/O in a way that `give_up` can end. Once a leg has begun, its reader keeps the deadline."""
        try:
            async with asyncio.timeout(None if self.has_begun else self.call.timeout_s) as self._deadline:
                return await step
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._explain(error) from error
        finally:
            self._deadline = None

    def _explain(self, error: Exception) -> ApiError:
        engine = self.rank.engine
        if self._given_up_because is not None:
            return EngineLost(engine.side, self._given_up_because, was_reached=True)
        if not isinstance(error, aiohttp.ClientError):
            return self.timeout_error()
        if isinstance(error, OSError) and is_shortage(error):
            return ApiError(503, f"The router cannot open a connection: {os.strerror(error.errno or 0)}.")
        self.has_broken_off = bool(self.status)
        if engine.health is State.UP and not self.status:  # The next good probe brings it back.
            engine.mark_unhealthy(State.DOWN, describe(error))
        unreached = isinstance(error, (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError))
        return EngineLost(engine.side, describe(error), was_reached=not unreached)
