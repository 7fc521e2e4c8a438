"""Thousands of finished prefills reach a decoder within one step. On the harness, which has no model."""

import time

from nixl_connector.testing.harness.options import HarnessOptions
from nixl_connector.tools.host import free_port
from tests.e2e.under_load.scenarios import Served
from tests.with_vllm.harnesses import PREFILL_LEG, harness_class, run_until

TOKENS = 32


def mass_arrival(connector, requests):
    """Returns how they were served, and how long that took."""

    def start(role):
        name = {"ours": "ours", "built-in": "pull"}[connector]
        return harness_class()(HarnessOptions(role, name, port=free_port(), num_blocks=4 * requests))

    prompts = [[1 + number, *range(TOKENS - 1)] for number in range(requests)]
    with start("kv_producer") as p, start("kv_consumer") as d:
        prefills = [p.add(prompt, PREFILL_LEG) for prompt in prompts]
        run_until(lambda: prefills[-1].finished, p, timeout_s=600)
        began = time.monotonic()
        jobs = [d.add(prompt, leg.ticket) for prompt, leg in zip(prompts, prefills, strict=True)]
        run_until(lambda: not d.scheduler.requests, p, d, timeout_s=600)
    answered = [job for job in jobs if job.finish_reason == "length"]
    with_kv = sum(job.external_tokens >= TOKENS - 1 for job in answered)
    return Served(requests, len(answered), with_kv), time.monotonic() - began
