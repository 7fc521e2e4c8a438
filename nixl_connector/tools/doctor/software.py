"""Checks of what is installed, and of the configuration."""

import platform
import re
from collections.abc import Callable, Iterator, Mapping

from nixl_connector.config import Settings, read_trust
from nixl_connector.errors import SetupError
from nixl_connector.tools.doctor.findings import Finding, Status, from_error
from nixl_connector.tools.host import is_cpu_build
from nixl_connector.transport.control.address import read_side_channel

VLLM_RELEASES = ((0, 31), (0, 35))
LEAST_NIXL = (1, 4, 1)
# Each brings a UCX of its own, and two in one process have caused hangs and crashes.
OTHER_UCX = ("ucx-py", "ucx-py-cu12", "ucxx", "ucxx-cu12", "ucxx-cu13")


def check_versions(version_of: Callable[[str], str | None], has_gpus: bool) -> Iterator[Finding]:
    found = {name: version_of(name) for name in ("nixl-connector", "vllm", "nixl", "torch")}
    installed = {"python": platform.python_version()} | {name: text for name, text in found.items() if text}
    listed = ", ".join(f"{name} {version}" for name, version in installed.items())
    yield Finding("versions", Status.OK, f"{listed}.", data=dict(installed))

    oldest, newest = VLLM_RELEASES
    if found["vllm"] is None:
        yield Finding("vllm", Status.NOTE, "vLLM is not installed.", "Run this where the engine runs.")
    elif not oldest <= _numbers(found["vllm"])[:2] <= newest:
        remedy = "Use vLLM {}.{} to {}.{}, or a newer nixl-connector.".format(*oldest, *newest)
        yield Finding("vllm", Status.WARN, f"vLLM {found['vllm']} has not been tested.", remedy)
    if _numbers(found["nixl"] or "") < LEAST_NIXL:
        remedy = f"Run `pip install 'nixl>={'.'.join(map(str, LEAST_NIXL))}'`."
        yield Finding("nixl", Status.FAIL, f"NIXL is {found['nixl'] or 'not installed'}.", remedy)
    if found["torch"] is None:
        yield Finding("torch", Status.FAIL, "torch is not installed.", "Run this where vLLM is installed.")
    elif has_gpus and is_cpu_build(found["torch"]):
        remedy = "Install a CUDA build of vLLM, which brings its own torch."
        yield Finding("torch", Status.WARN, "This torch cannot use the host's GPUs.", remedy)
    if others := [name for name in OTHER_UCX if version_of(name)]:
        remedy = "Uninstall it, or see that nothing imports it in an engine's process."
        yield Finding("ucx", Status.WARN, f"{others[0]} brings a second copy of UCX.", remedy)


def check_side_channel(settings: Settings, environ: Mapping[str, str]) -> Iterator[Finding]:
    try:
        trust = read_trust(settings, environ)
        address = read_side_channel(settings, trust, environ, dp_rank=0).advertised
    except SetupError as error:
        yield from_error("side-channel", error, "Correct the environment.")
        return
    message = f"An engine here would be at {address}, {'with' if trust.secrets else 'without'} a secret."
    if address.is_loopback:
        remedy = "For peers on other hosts, set VLLM_NIXL_SIDE_CHANNEL_HOST and NIXL_CONNECTOR_SECRET."
        yield Finding("side-channel", Status.NOTE, message, remedy)
    elif not trust.secrets:
        remedy = 'Whoever reaches it can read KV. Set NIXL_CONNECTOR_SECRET and remove "insecure".'
        yield Finding("side-channel", Status.WARN, message, remedy)
    else:
        yield Finding("side-channel", Status.OK, message)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
