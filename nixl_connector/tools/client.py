"""Sends HTTP requests to engines and routers, and reads their Prometheus metrics."""

import json
import urllib.request
from collections import defaultdict
from collections.abc import Mapping
from http.client import HTTPResponse
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from nixl_connector.tools.process import direct_http

REQUEST_TIMEOUT_S = 600


def send(
    url: str, body: Any = None, headers: Mapping[str, str] | None = None, timeout_s: float = REQUEST_TIMEOUT_S
) -> HTTPResponse:
    """POSTs `body` as JSON, or sends a GET if there is none."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    response: HTTPResponse = direct_http.open(request, timeout=timeout_s)
    return response


def fetch(url: str, body: Any = None, headers: Mapping[str, str] | None = None) -> str:
    with send(url, body, headers) as response:
        return response.read().decode()


def samples(page: str, name: str) -> list[Sample]:
    """The samples of one series in the text of /metrics. Parsing all of it would be slow."""
    lines = "\n".join(line for line in page.splitlines() if line.startswith(name))
    families = text_string_to_metric_families(lines)
    return [sample for family in families for sample in family.samples if sample.name == name]


def total(page: str, name: str, **labels: str) -> float:
    """Adds up the samples that have these labels, over engines and ranks."""
    return sum(sample.value for sample in samples(page, name) if labels.items() <= sample.labels.items())


def totals_by(page: str, name: str, label: str) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for sample in samples(page, name):
        totals[sample.labels[label]] += sample.value
    return dict(totals)


def loaded_tokens(page: str) -> float:
    """The prompt tokens whose KV came through a connector, as vLLM counts them."""
    return total(page, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
