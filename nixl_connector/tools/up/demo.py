"""Sends one request through the router, and reads from the decode engines what moved."""

import http.client
import json
import time
import urllib.error
from collections.abc import Mapping, Sequence
from typing import Any

from nixl_connector.errors import CommandError
from nixl_connector.tools import client
from nixl_connector.tools.process import POLL_S, plain_lines
from nixl_connector.values import MIB

QUESTION = "In one sentence, why is the sky blue?"
MAX_TOKENS = 64
METRICS_DELAY_S = 10  # An engine publishes its figures with a later step than the answer's.
RECEIVED_BYTES = "vllm:nixl_received_bytes_total"


def run_demo(router_url: str, decode_urls: Sequence[str], api_key: str | None) -> str:
    """Sends the request and returns a report. It reads totals, so the engines must have served no other."""
    model = json.loads(_fetch(f"{decode_urls[0]}/v1/models", api_key))["data"][0]["id"]
    started_at = time.monotonic()
    text, prompt_tokens = _ask(router_url, model, api_key)
    elapsed_s = time.monotonic() - started_at
    page = _wait_for_metrics(decode_urls)
    bytes_by_path = client.totals_by(page, RECEIVED_BYTES, "path")
    seconds_by_phase = client.totals_by(page, "vllm:nixl_phase_seconds_sum", "phase")
    paths = " and ".join(path for path, size in bytes_by_path.items() if size)
    phases = ", ".join(f"{phase} {seconds * 1e3:.1f} ms" for phase, seconds in seconds_by_phase.items())
    rows = {
        "Question": QUESTION,
        "Answer": " ".join(plain_lines(text)).strip(),
        "KV moved": f"{client.loaded_tokens(page):.0f} of {prompt_tokens} prompt tokens, "
        f"{sum(bytes_by_path.values()) / MIB:.2f} MiB",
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


def _wait_for_metrics(decode_urls: Sequence[str]) -> str:
    """The decode engines' /metrics, joined, once they show a load."""
    deadline = time.monotonic() + METRICS_DELAY_S
    while True:
        page = "\n".join(_fetch(f"{url}/metrics") for url in decode_urls)
        if client.loaded_tokens(page) and client.total(page, RECEIVED_BYTES):
            return page
        if time.monotonic() > deadline:
            raise CommandError(
                "the request was answered, but the decode engine reports no KV received. Either it computed "
                "the prompt itself (its log or the router's says why), or it has --disable-log-stats."
            )
        time.sleep(POLL_S)


def _fetch(url: str, api_key: str | None = None, body: Mapping[str, Any] | None = None) -> str:
    try:
        return client.fetch(url, body, {"Authorization": f"Bearer {api_key}"} if api_key else {})
    except urllib.error.HTTPError as error:
        raise CommandError(
            f"{url} answered {error.code}: {error.read(1000).decode(errors='replace')}"
        ) from None
    except (OSError, http.client.HTTPException) as error:
        raise CommandError(f"no answer from {url}: {error}") from None
