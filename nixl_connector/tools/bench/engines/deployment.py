"""One contender's P and D as `vllm serve` processes, and the requests sent to them."""

import contextlib
import json
import os
import urllib.request
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from nixl_connector.testing.harness.options import CONNECTORS, PREFILL_LEG
from nixl_connector.tools.bench.cells import OURS
from nixl_connector.tools.bench.engines import model
from nixl_connector.tools.host import free_port, visible_gpus
from nixl_connector.tools.process import Server, direct_http, stop, wait_healthy
from nixl_connector.tools.up import plan

START_TIMEOUT_S = 600
REQUEST_TIMEOUT_S = 120
CACHE_BYTES = 6 * model.KV_BYTES
# What a router that dispatches concurrently knows of P beforehand.
PUSH_ADDRESS_FIELDS = ("do_remote_prefill", "remote_engine_id", "remote_host", "remote_port", "tp_size")

Json = dict[str, Any]


def post(server: Server, prompt: list[int], request_id: str | None = None, **fields: Any) -> Any:
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5} | fields
    headers = {"Content-Type": "application/json", "X-Request-Id": request_id or uuid.uuid4().hex}
    request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
    return direct_http.open(request, timeout=REQUEST_TIMEOUT_S)


def complete(server: Server, prompt: list[int], request_id: str | None = None, **fields: Any) -> Json:
    with post(server, prompt, request_id, **fields) as response:
        answer: Json = json.load(response)
    return answer


def metrics_page(server: Server) -> str:
    with direct_http.open(f"{server.url}/metrics", timeout=REQUEST_TIMEOUT_S) as response:
        return str(response.read().decode())


def metric(page: str, name: str, **labels: str) -> float:
    lines = "\n".join(line for line in page.splitlines() if line.startswith(name))
    samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


class Deployment:
    def __init__(self, contender: str, prefiller: Server, decoder: Server, router: Server | None) -> None:
        self.contender = contender
        self.prefiller = prefiller
        self.decoder = decoder
        self._router = router
        self._push_address: Json | None = None

    def prefill_leg(self, prompt: list[int], request_id: str) -> Json:
        answer = complete(self.prefiller, prompt, request_id, kv_transfer_params=PREFILL_LEG)
        ticket: Json = answer["kv_transfer_params"]
        if self.contender == "push":
            self._push_address = {name: ticket[name] for name in PUSH_ADDRESS_FIELDS}
        return ticket

    def request(self, prompt: list[int]) -> Json:
        """Both legs, dispatched in the way that suits the contender best. Only ours pays for a router."""
        if self._router is not None:
            return complete(self._router, prompt)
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

    def loaded_tokens(self) -> float:
        page = metrics_page(self.decoder)
        return metric(page, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


@contextlib.contextmanager
def deploy(contender: str, folder: Path, device: str, logs: Path) -> Iterator[Deployment]:
    config = {"kv_connector_module_path": None} | CONNECTORS[contender]
    arguments = ["--kv-transfer-config", json.dumps(config), "--dtype", model.DTYPE_AND_LAYERS[device][0]]
    arguments += ["--max-model-len", str(model.MAX_TOKENS), "--kv-cache-memory-bytes", str(CACHE_BYTES)]
    arguments += ["--max-num-batched-tokens", str(model.CHUNK_TOKENS), "--gpu-memory-utilization", "0.1"]
    sides = [
        plan.Side("prefill", 1, arguments),
        # So that each decode leg loads the whole prompt, however often it is sent.
        plan.Side("decode", 1, [*arguments, "--no-enable-prefix-caching"]),
    ]
    cores = os.sched_getaffinity(0)
    gpus = visible_gpus() if device == "cuda" else None
    engines = plan.plan_engines(str(folder), sides, gpus, len(cores), free_port)
    waves = plan.in_waves(engines)
    if contender == OURS:
        waves.append(
            [plan.plan_router("nixl-connector", engines, "127.0.0.1", free_port(), False, free_port)]
        )
    servers: list[Server] = []
    try:
        for wave in waves:
            for each in wave:
                servers.append(
                    Server(each.name, each.argv, url=each.url, log=logs / f"{each.name}.log", env=each.env)
                )
            wait_healthy(servers, START_TIMEOUT_S)
        for server in servers:
            _unpin(server, cores)
        yield Deployment(contender, servers[0], servers[1], servers[2] if contender == OURS else None)
    finally:
        stop(servers)


def _unpin(server: Server, cores: set[int]) -> None:
    """On CPU the built-in connector pins both engines' workers to one core, which a GPU host is spared."""
    for pid in server.pids():
        for thread in Path(f"/proc/{pid}/task").glob("*"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)
