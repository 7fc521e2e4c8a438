"""Turns what was asked for into the commands to run. Starts nothing."""

import itertools
import json
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from nixl_connector.errors import CommandError
from nixl_connector.tools import arguments
from nixl_connector.tools.host import cpu_environment
from nixl_connector.tools.up import vllm_args
from nixl_connector.tools.up.vllm_args import DP, KV_CONFIG, PP, TP

SECRET_VARIABLE = "NIXL_CONNECTOR_SECRET"
# Our values for these are only defaults.
USER_MAY_SET = ("CUDA_DEVICE_ORDER", *cpu_environment())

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
# Of a shared GPU. The rest is for each engine's CUDA context and staging slots.
SHARED_GPU_FRACTION = 0.8


@dataclass(frozen=True)
class Side:
    name: str
    engines: int
    arguments: Sequence[str]

    @property
    def workers_per_engine(self) -> int:
        tp, pp, dp = (vllm_args.size(self.arguments, flag) for flag in (TP, PP, DP))
        return tp * pp * dp


@dataclass(frozen=True)
class Launch:
    name: str
    side: str
    url: str
    command: Sequence[str]  # As a user would type it.
    env: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    dp_size: int = 1

    @property
    def argv(self) -> list[str]:
        return [sys.executable, "-P", "-m", _MODULES[self.command[0]], *self.command[1:]]


def plan_engines(
    model: str, sides: Sequence[Side], gpus: Sequence[str] | None, cores: int, free_port: Callable[[int], int]
) -> list[Launch]:
    """`gpus` is None for a CPU build of vLLM."""
    engines = [(side, number) for side in sides for number in range(side.engines)]
    workers = [side.workers_per_engine for side, _ in engines]
    assigned = [[] for _ in engines] if gpus is None else _assign_gpus(workers, gpus)
    tenants = Counter(gpu for own in assigned for gpu in own)
    launches = []
    for (side, number), own in zip(engines, assigned, strict=True):
        if gpus is None:
            env, defaults = cpu_environment(threads=max(1, cores // sum(workers))), CPU_DEFAULTS
        else:
            env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(own)}
            defaults = _sharing_defaults(max(tenants[gpu] for gpu in own))
        dp_size = vllm_args.size(side.arguments, DP)
        env |= {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port(dp_size)),
        }
        port = free_port(1)
        command = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
        command += vllm_args.with_defaults(defaults, _with_connector(side))
        url = arguments.http_url("127.0.0.1", port)
        launches.append(Launch(f"{side.name}-{number}", side.name, url, command, env, own, dp_size))
    return launches


def _assign_gpus(workers: Sequence[int], gpus: Sequence[str]) -> list[list[str]]:
    """In order, and round again when they run out."""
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


def _with_connector(side: Side) -> list[str]:
    for flag in ("--host", "--port", "--uds"):
        if vllm_args.take(side.arguments, flag)[0]:
            raise CommandError(
                f"leave {flag} out of vLLM's arguments; clients use up's own --host and --port"
            )
    chosen, others = vllm_args.take_kv_config(side.arguments)
    role = "kv_producer" if side.name == "prefill" else "kv_consumer"
    extra = chosen.get("kv_connector_extra_config")
    if isinstance(extra, dict) and str(extra.get("bidirectional_kv_xfer")).lower() in ("true", "1"):
        role = "kv_both"
    config = {"kv_connector": "NixlConnector", "kv_connector_module_path": "nixl_connector", "kv_role": role}
    return [KV_CONFIG, json.dumps(config | chosen, separators=(",", ":")), *others]


def plan_router(
    program: str,
    engines: Sequence[Launch],
    host: str,
    port: int,
    admin: bool,
    free_port: Callable[[int], int],
) -> Launch:
    options = [word for engine in engines for word in (f"--{engine.side}", engine.url)]
    options += ["--host", host, "--port", str(port)]
    if program == "nixl-connector":
        command = [program, "route", *options, *(["--enable-admin"] if admin else [])]
        return Launch("router", "router", arguments.http_url(host, port), command)
    dp_sizes = {engine.dp_size for engine in engines}
    if admin or len(dp_sizes) > 1:
        raise CommandError(
            "vllm-router has no --enable-admin, and needs one data-parallel size on both sides"
        )
    command = [program, "--vllm-pd-disaggregation", *options]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port(1))]
    if dp_sizes != {1}:
        command += ["--intra-node-data-parallel-size", str(dp_sizes.pop())]
    return Launch("router", "router", arguments.http_url(host, port), command)


def in_waves(engines: Sequence[Launch]) -> list[list[Launch]]:
    """Engines that share a GPU start in turn: vLLM sizes its cache from how free memory changes."""
    waves: list[list[Launch]] = []
    for engine in engines:
        for wave in waves:
            if not any(gpu in other.gpus for other in wave for gpu in engine.gpus):
                wave.append(engine)
                break
        else:
            waves.append([engine])
    return waves


def as_script(waves: Sequence[Sequence[Launch]]) -> str:
    """The same launch for a shell. The secret is made when it runs, so that it is never printed."""
    lines = [f'export {SECRET_VARIABLE}="${{{SECRET_VARIABLE}:-$(openssl rand -hex 32)}}"']
    for wave in waves:
        for launch in wave:
            env = " ".join(f"{name}={shlex.quote(value)}" for name, value in launch.env.items())
            command = " \\\n  ".join(filter(None, [env, shlex.join(launch.command)]))
            lines += ["", f"# {launch.name}", f"{command} &"]
        lines.append("")
        if wave is not waves[-1]:
            lines += [f"until curl -sf {launch.url}/health; do sleep 1; done" for launch in wave]
    return "\n".join([*lines, "wait"])
