"""Small HTTP servers that answer as vLLM does, and the real router in front of them."""

import argparse
import asyncio
import json
import threading
import time
import urllib.error
import urllib.request
from dataclasses import dataclass

import openai
from aiohttp import web

from nixl_connector.router import apis
from nixl_connector.tools import client
from nixl_connector.tools import route as command
from nixl_connector.tools.host import free_port
from nixl_connector.tools.process import direct_http

WORDS = ["The", " sky", " is", " blue"]
TEXT = "".join(WORDS)
HELLO = [{"role": "user", "content": "Hello"}]
LOAD_FAILED = {"error": {"message": "Internal server error", "type": "InternalServerError", "code": 500}}
# How a stream opens, and how it reports a failed load.
OTHER_STREAMS = {
    "/v1/messages": ({"type": "message_start"}, {"type": "error", "error": {"type": "api_error"}}),
    "/cohere/v2/chat": (
        {"type": "message-start"},
        {"type": "message-end", "delta": {"finish_reason": "ERROR"}},
    ),
}


def eventually(condition, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


@dataclass
class Seen:
    path: str
    headers: dict
    query: dict
    raw: bytes
    hung_up: bool = False

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def params(self):
        return self.body.get("kv_transfer_params")

    @property
    def sent_early(self):
        return "remote_request_id" not in self.params


class MockEngine:
    """`faults` are applied one to a request: an HTTP status, "drop", "no ticket", "load fails" or "abort"."""

    def __init__(self, routed, name, dp_size=1):
        self.routed, self.name, self.dp_size = routed, name, dp_size
        self.host, self.port = "127.0.0.1", free_port()
        self.url = f"http://{self.host}:{self.port}"
        self.seen = []
        self.faults = []
        self.fault_for = lambda seen: None  # Once `faults` are used up.
        self.signature = "signed"
        self.block_ids = [[]]
        self.gives_tickets = name.startswith("p")
        self.publishes_ranks = True
        self.command_answer = {"success": True}
        self.gates = set()  # Points at which it waits: "answer", "second token", "health", "probe".
        self.probes = []  # The router's own requests for one token.
        self.steps = None  # What its metrics count, if it is making progress.
        self.is_paused = None  # None without vLLM's development routes.

    async def start(self):
        app = web.Application(client_max_size=2**30, handler_args={"max_field_size": 2**16})
        app.router.add_route("*", "/{path:.*}", self.handle)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self.runner.setup()
        await web.TCPSite(self.runner, self.host, self.port).start()

    async def gate(self, name):
        while name in self.gates:
            await asyncio.sleep(0.005)

    async def handle(self, request):
        if request.path == "/health":
            await self.gate("health")
            response = web.Response()
            response.force_close()  # So that each probe needs a new connection.
            return response
        if request.path == "/metrics":
            ranks = range(self.dp_size if self.publishes_ranks else 0)
            series = 'vllm:num_requests_running{{engine="{0}",model_name="m"}} 0.0\n'
            tokens = next(self.steps) if self.steps else 0
            series += 'vllm:generation_tokens_total{{engine="{0}",model_name="m"}} {1}\n'
            return web.Response(text="".join(series.format(rank, tokens * (rank == 0)) for rank in ranks))
        if request.path == "/is_paused":
            status = 404 if self.is_paused is None else 200
            return web.json_response({"is_paused": self.is_paused}, status=status)
        seen = Seen(request.path, request.headers, dict(request.query), await request.read())
        if seen.raw == b'{"prompt":[0],"max_tokens":1}':
            self.probes.append(seen)
            await self.gate("probe")
            return web.json_response({})
        self.seen.append(seen)
        self.routed.order.append(self.name)
        try:
            return await self.answer(
                request, seen, self.faults.pop(0) if self.faults else self.fault_for(seen)
            )
        except asyncio.CancelledError:
            seen.hung_up = True
            raise

    async def answer(self, request, seen, fault):
        generates = seen.path in apis.BY_PATH
        if generates and seen.body.get("stream") and fault in (None, "load fails", "abort"):
            return await self.stream(request, seen, fault)
        await self.gate("answer")
        if fault == "drop":
            request.transport.abort()
            return web.Response()
        if fault == "load fails":
            return web.json_response(LOAD_FAILED, status=500)
        if fault == "abort":
            return web.json_response({"choices": [{"text": "", "finish_reason": "abort"}]})
        if isinstance(fault, int):
            return web.json_response({"error": {"message": f"from {self.name}", "code": fault}}, status=fault)
        if not generates:
            answer = {"data": [{"id": "m"}]} if seen.path == "/v1/models" else self.command_answer
            return web.json_response(answer, headers={"X-Engine": self.name, "Set-Cookie": "who=first"})
        gives_ticket = fault != "no ticket" and seen.path != apis.CHAT_BATCH.path
        content = [{"type": "output_text", "text": TEXT}]
        return web.json_response(
            {
                "id": f"resp_{self.name}_{len(self.seen)}",
                "choices": [{"text": TEXT, "message": {"role": "assistant", "content": TEXT}}],
                "output": [{"type": "message", "content": content}],
                "kv_transfer_params": self.ticket(seen) if gives_ticket else None,
            }
        )

    async def stream(self, request, seen, fault):
        """Like vLLM: 200 and a preamble come before the KV has loaded."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)

        async def send(event):
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
            for piece in (data[:20], data[20:-1], data[-1:]):  # TCP keeps no boundaries.
                await response.write(piece)
                await asyncio.sleep(0.001)

        responses = seen.path == "/v1/responses"
        if responses:
            await send({"type": "response.created", "response": {"id": f"resp_{self.name}_{len(self.seen)}"}})
        elif seen.path == "/v1/chat/completions":
            await send({"choices": [{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}]})
        elif seen.path in OTHER_STREAMS:
            await send(OTHER_STREAMS[seen.path][0])
        await self.gate("answer")
        if fault and responses:
            request.transport.close()
            return response
        for word in [] if fault else WORDS:
            chunk = {"choices": [{"text": word, "delta": {"content": word}}]}
            chunk["kv_transfer_params"] = self.ticket(seen) if word == WORDS[-1] else None
            await send({"type": "response.output_text.delta", "delta": word} if responses else chunk)
            await self.gate("second token")
        if fault == "abort":
            await send({"choices": [{"text": "", "delta": {}, "finish_reason": "abort"}]})
        elif fault:
            await send(OTHER_STREAMS[seen.path][1] if seen.path in OTHER_STREAMS else LOAD_FAILED)
        await response.write(b"" if responses else b"data: [DONE]\n\n")
        return response

    def ticket(self, seen):
        if not self.gives_tickets:
            return None
        rank = int(seen.headers.get("X-data-parallel-rank", 0))
        prefills = self.name.startswith("p")
        return {
            "do_remote_prefill": prefills,
            "do_remote_decode": not prefills,
            "remote_engine_id": self.name + (f"_dp{rank}" if self.dp_size > 1 else ""),
            "remote_block_ids": self.block_ids,
            "remote_host": "127.0.0.1",
            "remote_port": 5600 + rank,
            "remote_signature": self.signature,
            "remote_request_id": f"request-{self.seen.index(seen)}",
        }


class RoutedMocks:
    """The servers run on a thread of their own, so that tests can use the blocking client."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        self.loop_errors = []
        self.loop.set_exception_handler(lambda _, context: self.loop_errors.append(context))
        self.order = []
        self.engines = []
        self.runner = None

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def start(self, *options, prefill=1, decode=1, dp_size=1, decode_url=None, prepare=lambda engine: None):
        self.ps = [MockEngine(self, f"p{index}", dp_size) for index in range(prefill)]
        self.ds = [MockEngine(self, f"d{index}", dp_size) for index in range(decode)]
        self.p, self.d, self.engines = self.ps[0], self.ds[0], self.ps + self.ds
        for engine in self.engines:
            prepare(engine)
            self.call(engine.start())
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        urls = ["--prefill", *(p.url for p in self.ps), "--decode", *(decode_url or d.url for d in self.ds)]
        if any(str(option).startswith(("--engines-file", "--decode=")) for option in options):
            urls = []
        self.router = command.build_router(parser.parse_args([*urls, *map(str, options)]))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.call(self._serve())
        return self

    async def _serve(self):
        self.runner = self.router.runner(shutdown_timeout_s=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()

    def stop(self, engine):
        self.call(engine.runner.cleanup())

    def stop_listening(self, engine):
        self.call(next(iter(engine.runner.sites)).stop())

    def close(self):
        for runner in filter(None, [self.runner, *(engine.runner for engine in self.engines)]):
            if runner.server is not None:
                self.call(runner.cleanup())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    @property
    def client(self):
        return _CLIENT.with_options(base_url=f"{self.url}/v1")

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="m", messages=messages, **options)

    def ask(self, api, stream, text="Hello", model="m", **options):
        """The text of an answer from any of the three APIs."""
        options |= {"model": model, "stream": stream}
        if api == "responses":
            answer = self.client.responses.create(input=text, **options)
            return "".join(getattr(event, "delta", "") for event in answer) if stream else answer.output_text
        if api == "chat":
            answer = self.client.chat.completions.create(
                messages=[{"role": "user", "content": text}], **options
            )
            parts = [chunk.choices[0].delta for chunk in answer] if stream else [answer.choices[0].message]
            return "".join(part.content or "" for part in parts)
        answer = self.client.completions.create(prompt=text, **options)
        return "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))

    def warm(self):
        """Lets the router learn every prefill address, and clears the records."""
        for _ in range(len(self.ps) * self.p.dp_size):
            self.chat()
        self.order.clear()
        for engine in self.engines:
            engine.seen.clear()
        return self

    def http(self, path, data=None, headers=None, method=None):
        """Status and JSON, for requests that the official client would not send."""
        data = json.dumps(data).encode() if isinstance(data, dict) else data
        headers = headers or {"Content-Type": "application/json"}
        try:
            with direct_http.open(
                urllib.request.Request(self.url + path, data, headers, method=method)
            ) as ok:
                return ok.status, json.load(ok)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)

    def metric(self, name, **labels):
        page = client.fetch(f"{self.url}/metrics")
        assert client.samples(page, f"nixl_router_{name}"), name
        return client.total(page, f"nixl_router_{name}", **labels)

    def wait_for(self, name, value):
        eventually(lambda: self.metric(name) == value)

    def state_of(self, engine):
        found = client.samples(client.fetch(f"{self.url}/metrics"), "nixl_router_engine_state")
        return next(
            (one.labels["state"] for one in found if one.labels["url"] == engine.url and one.value), None
        )

    def legs_in_flight(self):
        return sum(len(rank.legs) for engine in self.router.fleet.engines for rank in engine.ranks)


_CLIENT = openai.OpenAI(
    api_key="key", max_retries=0, timeout=20, http_client=openai.DefaultHttpxClient(trust_env=False)
)
