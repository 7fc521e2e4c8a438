"""One prefill engine that is short of blocks, two decode engines and two routers, with either connector.

No timeout is changed, and no key of the connector is set.
"""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil

from nixl_connector.tools import host, launcher, process
from tests.e2e.fleet import Client, Engine, Spec, eventually, fleet, random_prompt, scratch
from tests.support import vllms

CONNECTORS = {"ours": {}, "built-in": {"kv_connector_module_path": None}}
FLAGS = {
    "--distributed-executor-backend": "mp",  # So that the worker can be suspended alone.
    "--max-model-len": 4096,
    "--block-size": 16,
    "--enable-prompt-tokens-details": True,
}
PREFILL_BLOCKS = 384  # About 20 of the scenarios' prompts.


@dataclass
class Site:
    p: Engine
    strict: Engine  # With vLLM's default policy, `fail`. The routers send here.
    lenient: Engine  # With `recompute`.
    vllm_router: Client
    route: Client


@contextmanager
def start(connector, vllm=vllms.NEWEST):
    def spec(role, blocks, **transfer):
        flags = FLAGS | {"--num-gpu-blocks-override": blocks, "--kv-cache-memory-bytes": 300_000_000}
        return Spec(role, transfer=CONNECTORS[connector] | transfer, flags=flags, vllm=vllm)

    specs = (
        spec("kv_producer", PREFILL_BLOCKS),
        spec("kv_consumer", 2048),
        spec("kv_consumer", 2048, kv_load_failure_policy="recompute"),
    )
    with fleet(*specs) as (p, strict, lenient), ExitStack() as stack:
        sides = [
            launcher.Launch(side, side, engine.url, ())
            for side, engine in (("prefill", p), ("decode", strict))
        ]
        routers = []
        for program in ("vllm-router", "nixl-connector"):
            plan = launcher.plan_router(program, sides, launcher.LOOPBACK, host.free_port(), admin=False)
            server = stack.enter_context(plan.start(scratch() / program))
            process.wait_healthy([server], 60)
            routers.append(Client(plan.url))
        for router in routers:  # A first request is slow, and tells `route` where to send early tickets.
            router.complete(random_prompt(20))
        lenient.complete(prompt := random_prompt(20), p.prefill(prompt))
        yield Site(p, strict, lenient, *routers)


def process_of(engine, name):
    """The process that has this name in the engine's log."""
    return psutil.Process(int(re.search(rf"\({name}\w* pid=(\d+)\)", engine.log.read_text())[1]))


@contextmanager
def long_step(engine):
    """Fault injection: the engine's worker is suspended in mid-step until the block ends."""
    worker, running = process_of(engine, "Worker"), engine.metric("vllm:num_requests_running")
    leg = engine.send("/v1/completions", {"prompt": random_prompt(5), "max_tokens": 1000, "ignore_eos": True})
    eventually(running.peek, 1)
    worker.suspend()
    leg.close()
    try:
        yield
    finally:
        worker.resume()


@contextmanager
def paused(engine):
    engine.post("/pause?mode=keep", {})
    try:
        yield
    finally:
        engine.post("/resume", {})
