"""Plans the commands for real vLLM engines and a router on this host, and starts them.

`up`, `bench` and the tests of real engines all launch through here.
"""

import contextlib
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nixl_connector import values
from nixl_connector.config import HOST_VARIABLE, MODULE, MODULE_KEY, PORT_VARIABLE
from nixl_connector.errors import CommandError
from nixl_connector.placement import CONNECTOR_NAMES
from nixl_connector.tools import vllm_args
from nixl_connector.tools.arguments import http_url
from nixl_connector.tools.host import cpu_environment, free_port
from nixl_connector.tools.process import Server, stop
from nixl_connector.tools.vllm_args import DP, KV_CONFIG, PP, TP
from nixl_connector.trust import LOOPBACK, Address

# Run through our own interpreter, so that the engines find this package whatever PATH says.
_MODULES = {
    "vllm": "vllm.entrypoints.cli.main",
    "nixl-connector": "nixl_connector",
    "vllm-router": "vllm_router.launch_router",
}

CPU_DEFAULTS = {
    "--dtype": "float32",  # Most CPUs only emulate 16-bit floats.
    "--enforce-eager": None,
    "--max-model-len": "auto",
    "--kv-cache-memory-bytes": "1000000000",  # Left alone, each engine would take most of the memory.
}
# How much of a shared GPU its engines get in all. The rest is for their CUDA contexts and staging slots.
SHARED_GPU_FRACTION = 0.8


@dataclass(frozen=True)
class Side:
    """The prefill engines or the decode engines: how many, and their arguments for vLLM."""

    name: str
    engines: int
    arguments: Sequence[str]

    @property
    def workers_per_engine(self) -> int:
        tp, pp, dp = (vllm_args.size(self.arguments, flag) for flag in (TP, PP, DP))
        return tp * pp * dp


@dataclass(frozen=True)
class Launch:
    """One server that is yet to be started."""

    name: str
    side: str
    url: str
    command: Sequence[str]  # As a user would type it.
    env: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()

    def start(self, log_dir: Path, program: Sequence[str] = ()) -> Server:
        """Starts it without waiting. `program` replaces the command's first word."""
        program = program or [sys.executable, "-P", "-m", _MODULES[self.command[0]]]
        log = log_dir / f"{self.name}.log"
        return Server(self.name, [*program, *self.command[1:]], url=self.url, log=log, env=self.env)


@contextlib.contextmanager
def running(
    waves: Sequence[Sequence[Launch]], log_dir: Path, wait: Callable[[Sequence[Server]], None]
) -> Iterator[list[Server]]:
    """Starts the servers one group at a time, calling `wait` on each group. Stops them all at the end."""
    servers: list[Server] = []
    try:
        for wave in waves:
            for launch in wave:
                servers.append(launch.start(log_dir))
            wait(servers[-len(wave) :])
        yield servers
    finally:
        stop(servers)


def plan_engine(
    name: str, side: str, model: str, words: Sequence[str], env: Mapping[str, str], gpus: Sequence[str] = ()
) -> Launch:
    """Plans one `vllm serve`, with its API and its side channel on free loopback ports."""
    side_channel = {HOST_VARIABLE: LOOPBACK, PORT_VARIABLE: str(free_port(vllm_args.size(words, DP)))}
    port = free_port()
    command = ["vllm", "serve", model, "--host", LOOPBACK, "--port", str(port), *words]
    return Launch(name, side, http_url(LOOPBACK, port), command, {**side_channel, **env}, gpus)


def plan_engines(model: str, sides: Sequence[Side], gpus: Sequence[str] | None) -> list[Launch]:
    """Plans the engines of both sides, sharing out `gpus`, or the cores if that is None (a CPU build)."""
    engines = [(side, number) for side in sides for number in range(side.engines)]
    workers = [side.workers_per_engine for side, _ in engines]
    assigned = [[] for _ in engines] if gpus is None else _assign_gpus(workers, gpus)
    tenants = Counter(gpu for own in assigned for gpu in own)
    launches = []
    for (side, number), own in zip(engines, assigned, strict=True):
        if gpus is None:
            threads = max(1, len(os.sched_getaffinity(0)) // sum(workers))
            env, defaults = cpu_environment(threads), CPU_DEFAULTS
        else:
            env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(own)}
            defaults = _sharing_defaults(max(tenants[gpu] for gpu in own))
        words = vllm_args.with_defaults(defaults, _with_connector(side))
        launches.append(plan_engine(f"{side.name}-{number}", side.name, model, words, env, own))
    return launches


def _assign_gpus(workers: Sequence[int], gpus: Sequence[str]) -> list[list[str]]:
    """Gives each engine the next GPUs, and starts again from the first when they run out."""
    if max(workers) > len(gpus):
        raise CommandError(
            f"an engine needs {max(workers)} GPUs, but only {','.join(gpus)} can be used. "
            "Lower --prefill-tp or --decode-tp, or name more with --gpus."
        )
    supply = itertools.cycle(gpus)
    return [list(itertools.islice(supply, count)) for count in workers]


def _sharing_defaults(tenants: int) -> dict[str, str | None]:
    if tenants == 1:
        return {}
    return {"--gpu-memory-utilization": f"{SHARED_GPU_FRACTION / tenants:.3g}", "--max-model-len": "auto"}


def connector_config(role: str) -> dict[str, str]:
    """The least --kv-transfer-config that loads this connector."""
    return {"kv_connector": "NixlConnector", MODULE_KEY: MODULE, "kv_role": role}


def _with_connector(side: Side) -> list[str]:
    """The side's arguments, with the user's --kv-transfer-config laid over ours."""
    for flag in ("--host", "--port", "--uds"):
        if vllm_args.take(side.arguments, flag)[0]:
            raise CommandError(
                f"leave {flag} out of vLLM's arguments; clients use up's own --host and --port"
            )
    chosen, others = vllm_args.take_kv_config(side.arguments)
    role = "kv_producer" if side.name == "prefill" else "kv_consumer"
    return [KV_CONFIG, _compact(_made_ours(chosen, role)), *others]


def _compact(config: Mapping[str, Any]) -> str:
    return json.dumps(config, separators=(",", ":"))


def _made_ours(given: Mapping[str, Any], role: str) -> dict[str, Any]:
    """A pasted --kv-transfer-config, with this connector in place of the built-in one and the side's role."""
    if given.get("kv_connector", "NixlConnector") in CONNECTOR_NAMES:
        config = connector_config(role) | dict(given)
        is_one_sided = config["kv_role"] in ("kv_producer", "kv_consumer")  # And both sides may be given it.
        return config | {"kv_role": role} if is_one_sided else config
    config, extra = {"kv_role": role, **given}, given.get("kv_connector_extra_config")
    if isinstance(extra, dict) and isinstance(children := extra.get("connectors"), list):
        children = [_made_ours(child, role) if isinstance(child, dict) else child for child in children]
        config["kv_connector_extra_config"] = extra | {"connectors": children}
    return config


def sharing_prefixes(engines: Sequence[Launch]) -> list[Launch]:
    """The same engines, each set to share its prefix cache with all of them.

    The user's own settings win: an engine with "share_prefixes": false stays out, and prefix_peers is kept.
    """
    configs = [vllm_args.take_kv_config(engine.command)[0] for engine in engines]
    sharing = [
        (engine, settings)
        for engine, config in zip(engines, configs, strict=True)
        if _shares(settings := _our_settings(config, engine.name))
    ]
    peers = [_side_channels(engine) for engine, _ in sharing]
    for _, settings in sharing:
        given = settings.get("prefix_peers") or []
        own = values.words(given) if isinstance(given, str) else given if isinstance(given, list) else [given]
        settings.update(share_prefixes=True, prefix_peers=[*peers, *own])
    return [_with_config(engine, config) for engine, config in zip(engines, configs, strict=True)]


def _our_settings(config: dict[str, Any], engine_name: str) -> dict[str, Any]:
    """This connector's kv_connector_extra_config, to be changed in place. It is added if it is missing."""
    candidates = [config]
    for candidate in candidates:  # The list grows by the children of each MultiConnector.
        extra = candidate.get("kv_connector_extra_config") or {}
        if not isinstance(extra, dict):
            raise CommandError(f"kv_connector_extra_config of {engine_name} must be a JSON object")
        if candidate.get(MODULE_KEY) == MODULE:
            candidate["kv_connector_extra_config"] = extra
            return extra
        if isinstance(children := extra.get("connectors"), list):
            candidates += [child for child in children if isinstance(child, dict)]
    raise CommandError(
        f"sharing prefixes needs this connector, and the {KV_CONFIG} of {engine_name} does not load it. "
        'Name "NixlConnector" there, alone or in a MultiConnector.'
    )


def _shares(settings: Mapping[str, Any]) -> bool:
    given = settings.get("share_prefixes")
    try:
        return given is None or values.flag(given)
    except ValueError as expected:
        raise CommandError(f"share_prefixes is {given!r:.200}. It must be {expected}.") from None


def _side_channels(engine: Launch) -> str:
    """Those of all its DP ranks, as one item of prefix_peers."""
    port, ranks = int(engine.env[PORT_VARIABLE]), vllm_args.size(engine.command, DP)
    first = str(Address(engine.env[HOST_VARIABLE], port))
    return first if ranks == 1 else f"{first}-{port + ranks - 1}"


def _with_config(engine: Launch, config: Mapping[str, Any]) -> Launch:
    return replace(
        engine, command=[*vllm_args.take(engine.command, KV_CONFIG)[1], KV_CONFIG, _compact(config)]
    )


def plan_router(program: str, engines: Sequence[Launch], host: str, port: int, *, admin: bool) -> Launch:
    """Plans `nixl-connector route` or `vllm-router` in front of these engines."""
    options = [word for engine in engines for word in (f"--{engine.side}", engine.url)]
    options += ["--host", host, "--port", str(port)]
    if program == "nixl-connector":
        command = [program, "route", *options, *(["--enable-admin"] if admin else [])]
        return Launch("router", "router", http_url(host, port), command)
    dp_sizes = {vllm_args.size(engine.command, DP) for engine in engines}
    if admin or len(dp_sizes) > 1:
        raise CommandError(
            "vllm-router has no --enable-admin, and needs one data-parallel size on both sides"
        )
    command = [program, "--vllm-pd-disaggregation", *options]
    command += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())]
    if dp_sizes != {1}:
        command += ["--intra-node-data-parallel-size", str(dp_sizes.pop())]
    return Launch("router", "router", http_url(host, port), command)


def in_waves(engines: Sequence[Launch]) -> list[list[Launch]]:
    """Groups the engines that can start together.

    Those that share a GPU cannot, as vLLM sizes its cache by how free memory changes while it starts.
    """
    waves: list[list[Launch]] = []
    for engine in engines:
        for wave in waves:
            if not any(gpu in other.gpus for other in wave for gpu in engine.gpus):
                wave.append(engine)
                break
        else:
            waves.append([engine])
    return waves
