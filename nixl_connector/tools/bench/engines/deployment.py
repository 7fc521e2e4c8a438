"""One contender's P and D as `vllm serve` processes, and the requests sent to them."""

import contextlib
import importlib.util
import json
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

import psutil

from nixl_connector.testing.harness.options import CONNECTORS, PREFILL_LEG
from nixl_connector.tools import client, launcher
from nixl_connector.tools.bench.cells import OURS
from nixl_connector.tools.bench.engines import model
from nixl_connector.tools.host import free_port, visible_gpus
from nixl_connector.tools.process import Server, wait_healthy

START_TIMEOUT_S = 600
REQUEST_TIMEOUT_S = 120
CACHE_BYTES = 6 * model.KV_BYTES
# What a router that dispatches concurrently knows of P beforehand.
PUSH_ADDRESS_FIELDS = ("do_remote_prefill", "remote_engine_id", "remote_host", "remote_port", "tp_size")
CLIENT = "the client"  # In place of a router.
LAYER_CLOCK = "nixl_connector.tools.bench.engines.layer_clock.LayerClock"

Json = dict[str, Any]


def post(server: Server, prompt: list[int], request_id: str | None = None, **fields: Any) -> HTTPResponse:
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5} | fields
    headers = {"X-Request-Id": request_id or uuid.uuid4().hex}
    return client.send(f"{server.url}/v1/completions", body, headers, REQUEST_TIMEOUT_S)


def complete(server: Server, prompt: list[int], request_id: str | None = None, **fields: Any) -> Json:
    with post(server, prompt, request_id, **fields) as response:
        answer: Json = json.load(response)
    return answer


def metrics_page(server: Server) -> str:
    return client.fetch(f"{server.url}/metrics")


@dataclass
class Deployment:
    contender: str
    chunks: int
    layers: int
    prefiller: Server
    decoder: Server
    routers: dict[str, Server]
    _push_address: Json | None = field(default=None, init=False)

    @property
    def router_names(self) -> list[str]:
        return list(self.routers) or [CLIENT]

    def prefill_leg(self, prompt: list[int], request_id: str) -> Json:
        answer = complete(self.prefiller, prompt, request_id, kv_transfer_params=PREFILL_LEG)
        ticket: Json = answer["kv_transfer_params"]
        if self.contender == "push":
            self._push_address = {name: ticket[name] for name in PUSH_ADDRESS_FIELDS}
        return ticket

    def send(self, router: str, prompt: list[int], **fields: Any) -> HTTPResponse:
        """As the client, we send the two legs in the way that is fastest for the contender."""
        if router != CLIENT:
            return post(self.routers[router], prompt, **fields)
        request_id = uuid.uuid4().hex
        if self._push_address is None:
            ticket = self.prefill_leg(prompt, request_id)
            return post(self.decoder, prompt, request_id, kv_transfer_params=ticket, **fields)
        ticket = self._push_address | {"remote_request_id": request_id}
        with ThreadPoolExecutor(1) as pool:
            prefill = pool.submit(self.prefill_leg, prompt, request_id)
            response = post(self.decoder, prompt, request_id, kv_transfer_params=ticket, **fields)
            prefill.result()
        return response

    def take_layer_ends(self) -> list[float]:
        answer = client.fetch(f"{self.prefiller.url}/collective_rpc", {"method": "take_layer_ends"})
        ends: list[float] = json.loads(answer)["results"][0]
        return ends


@contextlib.contextmanager
def deploy(contender: str, chunks: int, folder: Path, device: str, logs: Path) -> Iterator[Deployment]:
    """Runs the contender's engines on the model in `folder`, and each router that is installed and fits."""
    config = {"kv_connector_module_path": None} | CONNECTORS[contender]
    (dtype, layers), chunk_tokens = model.DTYPE_AND_LAYERS[device], model.PROMPT_TOKENS // chunks
    arguments = ["--kv-transfer-config", json.dumps(config), "--dtype", dtype]
    arguments += ["--max-model-len", str(model.MAX_TOKENS), "--kv-cache-memory-bytes", str(CACHE_BYTES)]
    arguments += ["--max-num-batched-tokens", str(chunk_tokens), "--gpu-memory-utilization", "0.1"]
    sides = [
        launcher.Side("prefill", 1, [*arguments, "--worker-extension-cls", LAYER_CLOCK]),
        # So that each decode leg loads the whole prompt, however often it is sent.
        launcher.Side("decode", 1, [*arguments, "--no-enable-prefix-caching"]),
    ]
    engines = launcher.plan_engines(str(folder), sides, visible_gpus() if device == "cuda" else None)
    programs = {"route": "nixl-connector"} if contender == OURS else {}
    if importlib.util.find_spec("vllm_router"):
        programs["vllm-router"] = "vllm-router"
    routers = [
        [replace(launcher.plan_router(program, engines, "127.0.0.1", free_port(), admin=False), name=name)]
        for name, program in programs.items()
    ]
    waves = [*launcher.in_waves(engines), *routers]
    with launcher.running(waves, logs, partial(wait_healthy, timeout_s=START_TIMEOUT_S)) as servers:
        for server in servers:
            _unpin(server)
        prefiller, decoder, *started = servers
        yield Deployment(contender, chunks, layers, prefiller, decoder, {one.name: one for one in started})


def _unpin(server: Server) -> None:
    """Lets every thread run on all our cores. On CPU the built-in connector pins all workers to one."""
    for pid in server.pids():
        with contextlib.suppress(psutil.NoSuchProcess):
            for thread in psutil.Process(pid).threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, os.sched_getaffinity(0))
