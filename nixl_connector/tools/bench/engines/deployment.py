"""One contender's P and D as `vllm serve` processes, and the requests sent to them."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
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
    prefiller: Server
    decoder: Server
    router: Server | None = None
    _push_address: Json | None = field(default=None, init=False)

    def prefill_leg(self, prompt: list[int], request_id: str) -> Json:
        answer = complete(self.prefiller, prompt, request_id, kv_transfer_params=PREFILL_LEG)
        ticket: Json = answer["kv_transfer_params"]
        if self.contender == "push":
            self._push_address = {name: ticket[name] for name in PUSH_ADDRESS_FIELDS}
        return ticket

    def request(self, prompt: list[int]) -> Json:
        """Sends both legs in the way that is fastest for the contender. Only ours goes through a router."""
        if self.router is not None:
            return complete(self.router, prompt)
        request_id = uuid.uuid4().hex
        if self._push_address is None:
            ticket = self.prefill_leg(prompt, request_id)
            return complete(self.decoder, prompt, request_id, kv_transfer_params=ticket)
        ticket = self._push_address | {"remote_request_id": request_id}
        with ThreadPoolExecutor(1) as pool:
            prefill = pool.submit(self.prefill_leg, prompt, request_id)
            answer = complete(self.decoder, prompt, request_id, kv_transfer_params=ticket)
            prefill.result()
        return answer


@contextlib.contextmanager
def deploy(contender: str, folder: Path, device: str, logs: Path) -> Iterator[Deployment]:
    """Runs the contender's engines on the model in `folder`."""
    config = {"kv_connector_module_path": None} | CONNECTORS[contender]
    arguments = ["--kv-transfer-config", json.dumps(config), "--dtype", model.DTYPE_AND_LAYERS[device][0]]
    arguments += ["--max-model-len", str(model.MAX_TOKENS), "--kv-cache-memory-bytes", str(CACHE_BYTES)]
    arguments += ["--max-num-batched-tokens", str(model.CHUNK_TOKENS), "--gpu-memory-utilization", "0.1"]
    sides = [
        launcher.Side("prefill", 1, arguments),
        # So that each decode leg loads the whole prompt, however often it is sent.
        launcher.Side("decode", 1, [*arguments, "--no-enable-prefix-caching"]),
    ]
    engines = launcher.plan_engines(str(folder), sides, visible_gpus() if device == "cuda" else None)
    waves = launcher.in_waves(engines)
    if contender == OURS:
        waves.append([launcher.plan_router("nixl-connector", engines, "127.0.0.1", free_port(), admin=False)])
    with launcher.running(waves, logs, partial(wait_healthy, timeout_s=START_TIMEOUT_S)) as servers:
        for server in servers:
            _unpin(server)
        yield Deployment(contender, *servers)


def _unpin(server: Server) -> None:
    """Lets every thread run on all our cores. On CPU the built-in connector pins all workers to one."""
    for pid in server.pids():
        with contextlib.suppress(psutil.NoSuchProcess):
            for thread in psutil.Process(pid).threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, os.sched_getaffinity(0))
