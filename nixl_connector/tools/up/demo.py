"""Sends one request through the router, and reads from the decode engines what moved."""

import http.client
import json
import re
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nixl_connector.errors import CommandError
from nixl_connector.tools.process import POLL_S, direct_http, plain_lines

QUESTION = "In one sentence, why is the sky blue?"
MAX_TOKENS = 64
REQUEST_TIMEOUT_S = 600
METRICS_DELAY_S = 10  # An engine publishes its figures with a later step than the answer's.

TOKENS = ("vllm:prompt_tokens_by_source_total", "source")
BYTES = ("vllm:nixl_received_bytes_total", "path")
SECONDS = ("vllm:nixl_phase_seconds_sum", "phase")


@dataclass(frozen=True)
class Moved:
    tokens: float
    bytes_by_path: Mapping[str, float]
    seconds_by_phase: Mapping[str, float]


def run_demo(router_url: str, decode_urls: Sequence[str], api_key: str | None) -> str:
    """The report. The engines must be fresh, since their counters are taken as this request's."""
    model = json.loads(_fetch(f"{decode_urls[0]}/v1/models", api_key))["data"][0]["id"]
    started_at = time.monotonic()
    text, prompt_tokens = _ask(router_url, model, api_key)
    elapsed_s = time.monotonic() - started_at
    moved = _wait_for_figures(decode_urls)
    paths = " and ".join(path for path, size in moved.bytes_by_path.items() if size)
    phases = ", ".join(f"{phase} {seconds * 1e3:.1f} ms" for phase, seconds in moved.seconds_by_phase.items())
    rows = {
        "Question": QUESTION,
        "Answer": " ".join(plain_lines(text)).strip(),
        "KV moved": f"{moved.tokens:.0f} of {prompt_tokens} prompt tokens, "
        f"{sum(moved.bytes_by_path.values()) / 2**20:.2f} MiB",
        "Path": paths,
        "Hand-off": phases,
        "Request": f"{elapsed_s:.2f} s",
    }
    return "\n".join(f"{label + ':':<10} {value}" for label, value in rows.items())


def _ask(url: str, model: str, api_key: str | None) -> tuple[str, int]:
    common = {"model": model, "max_tokens": MAX_TOKENS, "temperature": 0}
    try:
        chat = {**common, "messages": [{"role": "user", "content": QUESTION}]}
        answer = json.loads(_fetch(f"{url}/v1/chat/completions", api_key, chat))
        message = answer["choices"][0]["message"]
        text = message.get("content") or message.get("reasoning") or ""
    except CommandError as error:
        if "chat template" not in str(error):  # A base model has none.
            raise
        answer = json.loads(_fetch(f"{url}/v1/completions", api_key, {**common, "prompt": QUESTION}))
        text = answer["choices"][0]["text"]
    return text, answer["usage"]["prompt_tokens"]


def _wait_for_figures(decode_urls: Sequence[str]) -> Moved:
    deadline = time.monotonic() + METRICS_DELAY_S
    while True:
        metrics = "\n".join(_fetch(f"{url}/metrics") for url in decode_urls)
        tokens = sum_by_label(metrics, *TOKENS).get("external_kv_transfer", 0)
        moved = Moved(tokens, sum_by_label(metrics, *BYTES), sum_by_label(metrics, *SECONDS))
        if moved.tokens and any(moved.bytes_by_path.values()):
            return moved
        if time.monotonic() > deadline:
            raise CommandError(
                "the request was answered, but the decode engine reports no KV received. Either it computed "
                "the prompt itself (its log or the router's says why), or it has --disable-log-stats."
            )
        time.sleep(POLL_S)


def sum_by_label(metrics: str, name: str, label: str) -> dict[str, float]:
    """Adds up a Prometheus series over engines and ranks."""
    sums: dict[str, float] = defaultdict(float)
    for key, value in re.findall(rf'^{re.escape(name)}\{{(?:.*,)?{label}="(\w+)".*\}} (\S+)$', metrics, re.M):
        sums[key] += float(value)
    return dict(sums)


def _fetch(url: str, api_key: str | None = None, body: Mapping[str, Any] | None = None) -> str:
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {api_key}"} if api_key else {}
    )
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    try:
        with direct_http.open(request, timeout=REQUEST_TIMEOUT_S) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        raise CommandError(
            f"{url} answered {error.code}: {error.read(1000).decode(errors='replace')}"
        ) from None
    except (OSError, http.client.HTTPException) as error:
        raise CommandError(f"no answer from {url}: {error}") from None
