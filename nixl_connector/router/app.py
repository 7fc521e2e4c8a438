"""The HTTP server: which route goes where, and the relay of an answer to the client."""

import asyncio
import contextlib
import dataclasses
import posixpath
import re
import uuid
from collections.abc import AsyncIterator, Callable

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from nixl_connector.router import admin, bodies, events, health
from nixl_connector.router.dispatch import Dispatch, Fleet, pick_decode
from nixl_connector.router.errors import ApiError
from nixl_connector.router.leg import Call, Leg, new_session, passed_on
from nixl_connector.router.memory import Conversation, Table, Turn, digest
from nixl_connector.router.pool import Rank
from nixl_connector.values import MIB

MAX_IN_FLIGHT = 16_384
BODY_TIMEOUT_S = 120
MAX_HEADER_BYTES = 32 * 1024  # Of one header. Signed tokens outgrow aiohttp's 8 KiB.

# vLLM's routes that change or expose an engine. They are refused: any client could call them, and a call
# would reach only one engine.
ENGINE_CONTROL = re.compile(
    r"/(v1/)?(abort_requests|checkpoint/.*|collective_rpc|fault_tolerance/.*|release_kv_cache_memory"
    r"|reset_\w+|scale_elastic_ep|server_info|sleep|wake_up|pause|resume|(start|stop)_profile"
    r"|(un)?load_lora_adapter|\w*weight(s|_transfer_engine|_update|_version|_checker))"
)
_STORED_RESPONSE = re.compile(r"/v1/responses/([^/]+)")
_FORM_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")


class Router:
    """Serves every HTTP route, and remembers which decode engine has a conversation or a response."""

    def __init__(self, fleet: Fleet, *, max_body_mib: int, enable_admin: bool) -> None:
        self._fleet = fleet
        self._max_body_mib = max_body_mib
        self._enable_admin = enable_admin
        self._turns: Table[Turn] = Table()
        self._stored_responses: Table[Rank] = Table()
        self._commanding = asyncio.Lock()
        self._in_flight = 0
        self._session: aiohttp.ClientSession

    def runner(self, shutdown_timeout_s: float) -> web.AppRunner:
        limits = {"max_field_size": MAX_HEADER_BYTES}
        app = web.Application(client_max_size=self._max_body_mib * MIB, handler_args=limits)
        app.cleanup_ctx.append(self._watching_engines)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # When a client hangs up its handler is cancelled, which closes the legs and so aborts them.
        return web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=shutdown_timeout_s
        )

    async def _watching_engines(self, _: web.Application) -> AsyncIterator[None]:
        async with new_session() as self._session:
            await asyncio.gather(*(health.probe(self._session, engine) for engine in self._fleet.engines))
            watches = asyncio.gather(*(health.watch(self._session, engine) for engine in self._fleet.engines))
            yield
            watches.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await watches

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        path = posixpath.normpath("/" + request.path.lstrip("/"))
        self._in_flight += 1
        try:
            if path == "/health":
                return self._health()
            if self._in_flight > MAX_IN_FLIGHT:
                raise ApiError(503, f"The router already has {MAX_IN_FLIGHT} requests in flight.")
            if path in bodies.GENERATE_PATHS and request.method == "POST":
                return await self._generate(request, path)
            if path in admin.COMMANDS:
                return await self._command(request, path)
            if ENGINE_CONTROL.fullmatch(path):
                raise ApiError(404, "The router does not pass this route on. Call it on each engine.")
            return await self._pass_on(request, path)
        except ApiError as error:
            return web.Response(status=error.status, body=error.to_json(), content_type="application/json")
        finally:
            self._in_flight -= 1

    def _health(self) -> web.Response:
        counts = {
            pool.side: {"healthy": pool.count_healthy(), "total": len(pool.engines)}
            for pool in (self._fleet.prefill, self._fleet.decode)
        }
        return web.json_response(counts, status=200 if self._fleet.decode.count_healthy() else 503)

    async def _generate(self, request: web.Request, path: str) -> web.StreamResponse:
        """Serves a completion, chat or Responses request through a prefill and a decode engine."""
        body = bodies.parse_request(await self._read(request))
        if self._commanding.locked():
            async with self._commanding:  # Requests wait while the fleet is half way through a command.
                pass
        conversation = Conversation(body, request.headers)
        key = conversation.key_of_last_turn() if self._turns else None
        last_turn = self._turns.pop(key, None) if key else None
        body.pop("conversation_id", None)  # The router's own field, unknown to vLLM.
        home = last_turn.decode if last_turn else self._home_of(bodies.field(body, "previous_response_id"))

        def remember(ticket: bodies.Ticket) -> None:
            key = conversation.key_of_this_turn()
            if key and ticket.get("do_remote_decode") and not self._commanding.locked():
                self._turns.put(key, Turn(leg.rank, ticket))

        request_id = request.headers.get("X-Request-Id") or uuid.uuid4().hex
        call = _as_json(self._call(request, path), request_id)
        earlier_turn = last_turn.ticket if last_turn else None
        dispatch = Dispatch(self._fleet, call, path, body, request_id, earlier_turn, home)
        try:
            leg = await dispatch.run()
            if path == bodies.RESPONSES and (response_id := events.response_id(leg.opening)):
                self._stored_responses.put(digest(response_id), leg.rank)
            response = await _relay(request, leg, remember)
            if leg.status == 200:
                dispatch.finish()
            return response
        finally:
            dispatch.abort()

    async def _pass_on(self, request: web.Request, path: str) -> web.StreamResponse:
        """Sends any other request to one decode engine."""
        data = await self._read(request)
        # Other routes take kv_transfer_params too, so remove them. vLLM never reads them from a form.
        if data and request.content_type not in _FORM_TYPES:
            data = bodies.encode(bodies.parse_request(data))
        stored = _STORED_RESPONSE.match(path)
        rank = pick_decode(self._fleet, self._home_of(stored[1] if stored else None))
        with contextlib.closing(Leg(self._call(request, request.rel_url.raw_path), rank, data)) as leg:
            await leg.begun
            return await _relay(request, leg, on_ticket=lambda ticket: None)

    async def _command(self, request: web.Request, path: str) -> web.Response:
        """Sends an admin command to every engine. New requests wait until it is done."""
        if not self._enable_admin:
            raise ApiError(404, f"{path} is off. Start the router with --enable-admin.")
        if request.method != "POST":
            raise ApiError(405, f"{path} takes POST.")
        target, body = admin.engine_request(path, request.query, await self._read(request))
        call = dataclasses.replace(_as_json(self._call(request, path), uuid.uuid4().hex), path=target)

        async def run() -> web.Response:
            async with self._commanding:
                self._turns.clear()  # Or a prefill engine could take stale KV back from a decode engine.
                status, report = await admin.fan_out(self._fleet, path, call, body)
                for engine in self._fleet.prefill.engines:
                    engine.forget_addresses()  # No decode leg may wait on a prefill engine that is paused.
            return web.json_response(report, status=status)

        return await asyncio.shield(run())  # A hang-up must not leave the command half done.

    async def _read(self, request: web.Request) -> bytes:
        too_large = ApiError(413, f"The request body is over the router's limit of {self._max_body_mib} MiB.")
        if (request.content_length or 0) > request.client_max_size:
            raise too_large
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except TimeoutError:
            raise ApiError(408, f"The request body did not arrive within {BODY_TIMEOUT_S} s.") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The request body does not match its encoding.") from None

    def _call(self, request: web.Request, path: str) -> Call:
        query = request.rel_url.raw_query_string
        return Call(
            self._session, request.method, f"{path}?{query}" if query else path, passed_on(request.headers)
        )

    def _home_of(self, response_id: object) -> Rank | None:
        """The rank that made a stored response. The Responses API keeps it nowhere else."""
        return self._stored_responses.get(digest(response_id)) if isinstance(response_id, str) else None


def _as_json(call: Call, request_id: str) -> Call:
    """Sets the request id and a JSON content type: `curl -d` sends that of a form, which vLLM refuses."""
    own = {"content-type": "application/json", "x-request-id": request_id}
    headers = [(name, value) for name, value in call.headers if name.lower() not in own]
    return dataclasses.replace(call, headers=[*headers, *own.items()])


async def _relay(
    request: web.Request, leg: Leg, on_ticket: Callable[[bodies.Ticket], None]
) -> web.StreamResponse:
    """Gives the client the answer as it comes, but without tickets, which hold engines' addresses."""
    if leg.status >= 400 and bodies.parse_object(leg.opening) is None:  # From a proxy on the way, say.
        raise ApiError(leg.status, f"The engine answered: {leg.opening[:500].decode(errors='replace')}")
    if not leg.is_stream:
        body = bodies.hide_ticket(leg.opening, on_ticket)
        return web.Response(status=leg.status, headers=leg.headers, body=body)
    response = web.StreamResponse(status=leg.status, headers=leg.headers)
    with contextlib.suppress(ConnectionError):  # The client has gone.
        await response.prepare(request)
        data = leg.opening
        try:
            while data:
                await response.write(events.hide_tickets(data, on_ticket))
                data = await leg.next_events()
        except ApiError as error:
            await response.write(b"data: " + error.to_json() + events.END)
    return response
