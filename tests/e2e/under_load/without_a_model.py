"""Scenarios for the harness: vLLM's real scheduler, where no forward pass hides what a step costs."""

import time
from contextlib import contextmanager

from nixl_connector.testing.harness.options import PREFILL_LEG, HarnessOptions
from nixl_connector.tools.host import free_port
from tests.e2e.under_load.scenarios import Served
from tests.with_vllm.harnesses import early_ticket, finish, hand_off, harness_class, run_until

TOKENS = 32
PREFIX_TOKENS = 8000
BLOCKS = 16_384
MEASURED_S = 10  # Two heartbeats, so that renewing the queued requests' leases counts too.


@contextmanager
def pair(connector):
    def start(role):
        name = {"ours": "ours", "built-in": "pull"}[connector]
        return harness_class()(HarnessOptions(role, name, port=free_port(), num_blocks=BLOCKS))

    with start("kv_producer") as p, start("kv_consumer") as d:
        yield p, d


def mass_arrival(connector, requests):
    """Finished prefills all reach D within one step. Returns how they were served, and how long that took."""
    prompts = [[1 + number, *range(TOKENS - 1)] for number in range(requests)]
    with pair(connector) as (p, d):
        prefills = [p.add(prompt, PREFILL_LEG) for prompt in prompts]
        run_until(lambda: prefills[-1].finished, p, timeout_s=600)
        began = time.monotonic()
        jobs = [d.add(prompt, leg.ticket) for prompt, leg in zip(prompts, prefills, strict=True)]
        run_until(lambda: not d.scheduler.requests, p, d, timeout_s=600)
    answered = [job for job in jobs if job.finish_reason == "length"]
    with_kv = sum(job.external_tokens >= TOKENS - 1 for job in answered)
    return Served(requests, len(answered), with_kv), time.monotonic() - began


def step_beside_a_queue(connector, requests):
    """The CPU time of a decode step, without and with requests queued on P. It covers both engines' threads.

    The built-in connector needs a sequential router, so there D does not have those requests yet.
    """
    prefix = list(range(PREFIX_TOKENS))

    def step_s(d):
        steps, cpu_s, until = 0, time.process_time(), time.monotonic() + MEASURED_S
        while time.monotonic() < until:
            steps += len(finish(d.add(range(5), max_tokens=100), d).tokens)
        return (time.process_time() - cpu_s) / steps

    with pair(connector) as (p, d):
        hand_off(p, d, [*prefix, 1])
        idle_s = step_s(d)
        for number in range(requests):
            p.add([*prefix, *[number] * 40], PREFILL_LEG)
            if connector == "ours":
                d.add([*prefix, *[number] * 40], early_ticket(p))
        finish(d.add(range(5)), d)  # Each is looked up once.
        time.sleep(2)
        return idle_s, step_s(d)
