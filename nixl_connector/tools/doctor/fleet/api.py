"""Calls to engines' HTTP API, each with a deadline and a limit on the answer's size."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from nixl_connector.values import MIB

T = TypeVar("T")
KEY_VARIABLE = "VLLM_API_KEY"
ANSWER_S = 15.0
MAX_ANSWER_BYTES = 16 * MIB
MAX_QUOTED_CHARS = 200


class Failure(Exception):
    """A call gave no usable answer. `status` is None if there was none at all."""

    def __init__(self, url: str, path: str, what: str, status: int | None = None) -> None:
        super().__init__(f"{url}{path} {what}")
        self.url, self.status = url, status


class _Detail(msgspec.Struct):
    message: str


class _Error(msgspec.Struct):
    error: _Detail | str


class Api:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def text(self, url: str, path: str) -> str:
        return (await self._call(url, path, None, ANSWER_S)).decode(errors="replace")

    async def json(
        self, url: str, path: str, kind: type[T], body: Mapping[str, Any] | None = None, timeout_s: float = 0
    ) -> T:
        """POSTs `body`, or sends a GET if there is none."""
        answer = await self._call(url, path, body, timeout_s or ANSWER_S)
        try:
            return msgspec.json.decode(answer, type=kind)
        except (ValueError, RecursionError):
            raise Failure(url, path, "did not answer as vLLM does", 200) from None

    async def _call(self, url: str, path: str, body: Mapping[str, Any] | None, timeout_s: float) -> bytes:
        method, answer = "GET" if body is None else "POST", bytearray()
        timeout = aiohttp.ClientTimeout(total=timeout_s)
        try:
            async with self._session.request(
                method, url + path, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if len(answer) > MAX_ANSWER_BYTES:
                        what = f"answered with over {MAX_ANSWER_BYTES // MIB} MiB"
                        raise Failure(url, path, what, response.status)
        except TimeoutError:
            raise Failure(url, path, f"did not answer within {timeout_s:g} s") from None
        except aiohttp.ClientResponseError:
            raise Failure(url, path, "answered in another protocol than HTTP") from None
        except aiohttp.ClientError as error:
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
            raise Failure(url, path, f"gave no HTTP answer ({_quoted(str(cause))})") from None
        if response.status != 200:
            raise Failure(url, path, f"answered {response.status} ({_reason(answer)})", response.status)
        return bytes(answer)


@asynccontextmanager
async def connect(key: str) -> AsyncIterator[Api]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # A connection for each call, since an engine may close an idle one just as it is used again.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    async with aiohttp.ClientSession(headers=headers, connector=connector) as session:
        yield Api(session)


def _reason(answer: bytearray) -> str:
    try:
        error = msgspec.json.decode(answer, type=_Error).error
    except (ValueError, RecursionError):
        return _quoted(answer.decode(errors="replace"))
    return _quoted(error if isinstance(error, str) else error.message)


def _quoted(text: str) -> str:
    return " ".join(text[:MAX_QUOTED_CHARS].split()).removesuffix(".") or "no reason given"
