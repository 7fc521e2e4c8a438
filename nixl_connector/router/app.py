"""The HTTP server: which route goes where."""

import asyncio
import dataclasses
import posixpath
import random
import re
import time
import uuid
from collections.abc import AsyncIterator

import aiohttp
import prometheus_client
from aiohttp import web
from aiohttp.http import HttpProcessingError

from nixl_connector.router import admin, apis, bodies, events
from nixl_connector.router.dispatch import Dispatch, Request
from nixl_connector.router.engine import Rank, State
from nixl_connector.router.errors import ApiError
from nixl_connector.router.fleet import Fleet
from nixl_connector.router.leg import Call, new_session, passed_on
from nixl_connector.router.memory import Conversation, Table, Turn, digest
from nixl_connector.router.metrics import Metrics
from nixl_connector.router.pool import Affinity
from nixl_connector.router.prefixes import Prompt
from nixl_connector.router.relay import relay
from nixl_connector.values import MIB

MAX_IN_FLIGHT = 16_384
DESCRIPTORS_PER_REQUEST = 3  # For the client and for each leg.
SPARE_DESCRIPTORS_SHARE = 0.1  # For probes, idle connections and the clients that are turned away.
HUNG_UP = 499  # The status that proxies log for a client that left.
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

    def __init__(self, fleet: Fleet, max_descriptors: int) -> None:
        self.fleet = fleet
        self._settings = fleet.settings
        self._metrics = Metrics(fleet)
        self._turns: Table[Turn] = Table()
        self._stored_responses: Table[Rank] = Table()
        self._commanding = asyncio.Lock()
        self._in_flight = 0
        self._metrics.in_flight.set_function(lambda: self._in_flight)
        room = int(max_descriptors * (1 - SPARE_DESCRIPTORS_SHARE)) // DESCRIPTORS_PER_REQUEST
        self.max_in_flight = min(MAX_IN_FLIGHT, room)
        self._session: aiohttp.ClientSession

    def runner(self, shutdown_timeout_s: float) -> web.AppRunner:
        limits = {"max_field_size": MAX_HEADER_BYTES}
        app = web.Application(client_max_size=self._settings.max_body_mib * MIB, handler_args=limits)
        app.cleanup_ctx.append(self._watching_engines)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # aiohttp waits for this long twice over.
        each_wait_s = shutdown_timeout_s / 2
        # When a client hangs up its handler is cancelled, which closes the legs and so aborts them.
        return web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=each_wait_s)

    async def _watching_engines(self, _: web.Application) -> AsyncIterator[None]:
        async with new_session() as self._session, self.fleet.watched(self._session):
            yield

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        path = posixpath.normpath("/" + request.path.lstrip("/"))
        if path == "/health":
            return self._health()
        if path == "/metrics":
            page = prometheus_client.generate_latest(self._metrics.registry)
            return web.Response(body=page, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})
        self._in_flight += 1
        status = 500
        try:
            response = await self._serve(request, path)
            status = response.status
        except ApiError as error:
            status, body = error.status, error.to_json(for_anthropic=path == apis.ANTHROPIC.path)
            response = web.Response(status=status, body=body, content_type="application/json")
            if status == 503:
                response.force_close()  # Descriptors may be what is short.
        except asyncio.CancelledError:
            status = HUNG_UP
            raise
        finally:
            self._in_flight -= 1
            self._metrics.requests.labels(path if path in apis.BY_PATH else "other", status).inc()
        return response

    async def _serve(self, request: web.Request, path: str) -> web.StreamResponse:
        if self._in_flight > self.max_in_flight:
            limit = "" if self.max_in_flight == MAX_IN_FLIGHT else ", all that its `ulimit -n` allows"
            raise ApiError(503, f"The router already has {self.max_in_flight} requests in flight{limit}.")
        if path in apis.BY_PATH and request.method == "POST":
            return await self._generate(request, apis.BY_PATH[path])
        if path in admin.COMMANDS:
            return await self._command(request, path)
        if ENGINE_CONTROL.fullmatch(path):
            raise ApiError(404, "The router does not pass this route on. Call it on each engine.")
        return await self._pass_on(request, path)

    def _health(self) -> web.Response:
        counts = {}
        for pool in (self.fleet.prefill, self.fleet.decode):
            states = [engine.state for engine in pool.engines if not engine.is_draining]
            counts[pool.side] = {"healthy": states.count(State.UP), "total": len(states)}
        # Only a request can clear a failing engine, and none would come to a router that is not ready.
        return web.json_response(counts, status=200 if self.fleet.decode.has_one_healthy() else 503)

    async def _generate(self, request: web.Request, api: apis.Api) -> web.StreamResponse:
        """Serves a request through a prefill and a decode engine."""
        arrived_at = time.monotonic()
        body = bodies.parse_request(await self._read(request))
        if self._commanding.locked():
            async with self._commanding:  # Requests wait while the fleet is half way through a command.
                pass
        conversation = Conversation(body, request.headers)
        key = conversation.key_of_last_turn() if self._turns else None
        last_turn = self._turns.pop(key, None) if key else None
        body.pop("conversation_id", None)  # The router's own field, unknown to vLLM.

        def remember(ticket: bodies.Ticket) -> None:
            key = conversation.key_of_this_turn()
            if key and ticket.get("do_remote_decode") and not self._commanding.locked():
                self._turns.put(key, Turn(leg.rank, ticket))

        request_id = request.headers.get("X-Request-Id") or uuid.uuid4().hex
        call = _as_json(self._call(request, api.path), request_id)
        trace = {} if "traceparent" in request.headers else _new_trace(self._settings.trace_ratio)
        call = dataclasses.replace(call, api=api, headers=[*call.headers, *trace.items()])
        prompt = Prompt(api, body) if self._settings.affinity else None
        wanted = Request(
            request_id,
            call,
            body,
            affinity=Affinity(prompt, home=last_turn.decode if last_turn else None),
            earlier_turn=last_turn.ticket if last_turn else None,
            stored_on=self._home_of(bodies.field(body, "previous_response_id")),
        )
        dispatch = Dispatch(self.fleet, self._metrics, wanted)
        try:
            leg = await dispatch.run()
            if leg.is_streaming:
                self._metrics.first_output.observe(time.monotonic() - arrived_at)
            if api is apis.RESPONSES and (response_id := events.response_id(leg.opening)):
                self._stored_responses.put(digest(response_id), leg.rank)
            response = await relay(request, leg, self._metrics, remember)
            if leg.status == 200:
                dispatch.finish()
            return response
        finally:
            dispatch.abort()

    async def _pass_on(self, request: web.Request, path: str) -> web.StreamResponse:
        """Sends any other request to a decode engine."""
        data = await self._read(request)
        # Other routes take kv_transfer_params too, so remove them. vLLM never reads them from a form.
        if data and request.content_type not in _FORM_TYPES:
            data = bodies.encode(bodies.parse_request(data))
        stored = _STORED_RESPONSE.match(path)
        wanted = Request(
            request.headers.get("X-Request-Id", path),
            self._call(request, request.rel_url.raw_path),
            data=data,
            stored_on=self._home_of(stored[1] if stored else None),
        )
        dispatch = Dispatch(self.fleet, self._metrics, wanted)
        try:
            return await relay(request, await dispatch.run(), self._metrics, on_ticket=lambda ticket: None)
        finally:
            dispatch.abort()

    async def _command(self, request: web.Request, path: str) -> web.Response:
        """Sends an admin command to every engine. New requests wait until it is done."""
        if not self._settings.enable_admin:
            raise ApiError(404, f"{path} is off. Start the router with --enable-admin.")
        if request.method != "POST":
            raise ApiError(405, f"{path} takes POST.")
        target, body = admin.engine_request(path, request.query, await self._read(request))
        call = _as_json(self._call(request, path), uuid.uuid4().hex)
        call = dataclasses.replace(call, path=target, timeout_s=admin.ENGINE_TIMEOUT_S)

        async def run() -> web.Response:
            async with self._commanding:
                self._turns.clear()  # Or a prefill engine could take stale KV back from a decode engine.
                status, report = await admin.fan_out(self.fleet, path, call, body)
                for engine in self.fleet.prefill.engines:
                    engine.forget_addresses()  # No decode leg may wait on a prefill engine that is paused.
            return web.json_response(report, status=status)

        return await asyncio.shield(run())  # A hang-up must not leave the command half done.

    async def _read(self, request: web.Request) -> bytes:
        limit_mib = self._settings.max_body_mib
        too_large = ApiError(413, f"The request body is over the router's limit of {limit_mib} MiB.")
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
        target, headers = f"{path}?{query}" if query else path, passed_on(request.headers)
        return Call(self._session, request.method, target, headers, self._settings.request_timeout_s)

    def _home_of(self, response_id: object) -> Rank | None:
        """The rank that made a stored response. The Responses API keeps it nowhere else."""
        return self._stored_responses.get(digest(response_id)) if isinstance(response_id, str) else None


def _as_json(call: Call, request_id: str) -> Call:
    """Sets the request id and a JSON content type: `curl -d` sends that of a form, which vLLM refuses."""
    own = {"content-type": "application/json", "x-request-id": request_id}
    headers = [(name, value) for name, value in call.headers if name.lower() not in own]
    return dataclasses.replace(call, headers=[*headers, *own.items()])


def _new_trace(ratio: float) -> dict[str, str]:
    """The header that puts the spans of both legs in one trace. Without it each would start its own."""
    if not ratio:
        return {}
    trace, parent, is_sampled = random.randbytes(16), random.randbytes(8), random.random() < ratio
    return {"traceparent": f"00-{trace.hex()}-{parent.hex()}-{is_sampled:02x}"}
