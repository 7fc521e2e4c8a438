"""The fleet's engines and routers as processes, and their counters."""

import contextlib
import importlib.util
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.tools import client, launcher
from nixl_connector.tools.bench.engines import model
from nixl_connector.tools.bench.engines.deployment import START_TIMEOUT_S, complete, metrics_page
from nixl_connector.tools.bench.fleet.plan import BLOCK_TOKENS, PREFILL_ENGINES, FleetPlan
from nixl_connector.tools.bench.fleet.records import Counts
from nixl_connector.tools.host import free_port, visible_gpus
from nixl_connector.tools.process import Server, wait_healthy
from nixl_connector.tools.rpc import RemoteError
from nixl_connector.trust import LOOPBACK

PEERS_TIMEOUT_S = 120
REPORT_WAIT_S = 1.0
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"


@dataclass(frozen=True)
class Deployment:
    prefillers: list[Server]
    decoder: Server
    routers: dict[str, Server]

    def wait_for_peers(self) -> None:
        deadline = time.monotonic() + PEERS_TIMEOUT_S
        for engine in (*self.prefillers, self.decoder):
            while (ready := _ready_peers(engine)) < PREFILL_ENGINES:
                if time.monotonic() > deadline:
                    raise RemoteError(
                        f"{engine.name} has {ready:.0f} of {PREFILL_ENGINES} prefix peers ready after "
                        f"{PEERS_TIMEOUT_S} s. Its log is {engine.log}"
                    )
                time.sleep(REPORT_WAIT_S)

    def pages(self) -> list[str]:
        """The metrics of each P, then of D. An engine can count a request after it has answered."""
        time.sleep(REPORT_WAIT_S)
        return [metrics_page(engine) for engine in (*self.prefillers, self.decoder)]


def _ready_peers(engine: Server) -> float:
    complete(engine, [0])  # vLLM collects a connector's metrics when it takes a step.
    return client.total(metrics_page(engine), "vllm:nixl_prefix_peers", state="ready")


def rises(before: list[str], after: list[str], name: str, label: str) -> dict[str, int]:
    """How much a series rose between two readings of the same engines, for each value of `label`."""
    risen: Counter[str] = Counter()
    for sign, pages in ((1, after), (-1, before)):
        for page in pages:
            for sample in client.samples(page, name):
                risen[sample.labels.get(label, "")] += sign * round(sample.value)
    return dict(+risen)


def counts_between(before: list[str], after: list[str]) -> Counts:
    """From two results of `Deployment.pages`."""
    on_p = rises(before[:-1], after[:-1], _BY_SOURCE, "source")
    on_d = rises(before[-1:], after[-1:], _BY_SOURCE, "source")
    return Counts(
        computed_on_p=on_p.get("local_compute", 0),
        computed_on_d=on_d.get("local_compute", 0),
        handed_off=on_d.get("external_kv_transfer", 0),
        from_peers=sum(rises(before, after, "vllm:nixl_prefix_loaded_tokens_total", "engine").values()),
        declined=rises(before, after, "vllm:nixl_prefix_declined_tokens_total", "reason"),
    )


@contextlib.contextmanager
def deploy(plan: FleetPlan, folder: Path, device: str, logs: Path) -> Iterator[list[Deployment]]:
    """Runs two fleets on the model in `folder`, the first without sharing and the second with it."""
    off, on = _plan_engines(plan, folder, device)
    fleets = {"off": off, "on": launcher.sharing_prefixes(on)}
    routers = {fleet: _plan_routers(engines, fleet) for fleet, engines in fleets.items()}
    waves = launcher.in_waves([*chain(*fleets.values())])
    waves.append([launch for launches in routers.values() for launch in launches.values()])
    with launcher.running(waves, logs, partial(wait_healthy, timeout_s=START_TIMEOUT_S)) as servers:
        named = {server.name: server for server in servers}
        yield [
            Deployment(
                [named[engine.name] for engine in prefillers],
                named[decoder.name],
                {router: named[launch.name] for router, launch in routers[fleet].items()},
            )
            for fleet, (*prefillers, decoder) in fleets.items()
        ]


def _plan_engines(plan: FleetPlan, folder: Path, device: str) -> list[list[launcher.Launch]]:
    """The Ps and D of each fleet. Both are planned at once, so that each has its share of the host."""
    arguments = ["--dtype", model.DTYPE_AND_LAYERS[device][0], "--block-size", str(BLOCK_TOKENS)]
    arguments += ["--max-model-len", str(plan.max_tokens), "--kv-cache-memory-bytes", str(plan.cache_bytes)]
    arguments += ["--gpu-memory-utilization", "0.05"]
    sides = [launcher.Side("prefill", PREFILL_ENGINES, arguments), launcher.Side("decode", 1, arguments)]
    env = {SECRET_VARIABLE: secrets.token_hex(32), "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    engines = launcher.plan_engines(str(folder), 2 * sides, visible_gpus() if device == "cuda" else None)
    halves = {"off": engines[: len(engines) // 2], "on": engines[len(engines) // 2 :]}
    return [
        [replace(one, name=f"{fleet}-{one.name}", env={**one.env, **env}) for one in half]
        for fleet, half in halves.items()
    ]


def _plan_routers(engines: list[launcher.Launch], fleet: str) -> dict[str, launcher.Launch]:
    """Each that is installed, by its name in the report."""

    def router(program: str, *options: str) -> launcher.Launch:
        launch = launcher.plan_router(program, engines, LOOPBACK, free_port(), admin=False)
        return replace(launch, name=f"{fleet}-{program}", command=[*launch.command, *options])

    routers = {"route": router("nixl-connector", "--no-affinity")}
    if importlib.util.find_spec("vllm_router"):
        routers["vllm-router"] = router("vllm-router", "--policy", "round_robin")
    return routers
