"""The builds of vLLM that `make setup` installs, and how a process comes to use one."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
OFFICIAL = ("0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0")
OLDEST, NEWEST = OFFICIAL[0], OFFICIAL[-1]
OLDEST_NIXL = "1.4.1"  # The oldest vLLM runs with it, as in Dynamo's image. The others have `.venv`'s.
CPU_BUILD = "0.32.0+cpu"  # vllm-cpu, a community build. It is the one that pytest's own process imports.


def folder(version):
    """The one in which this build's `vllm` package is."""
    found = Path(sysconfig.get_path("purelib") if version == CPU_BUILD else f"{sys.prefix}/vllm-{version}")
    assert (found / "vllm").is_dir(), f"{found}/vllm is missing: run `make setup`"
    return found


def oldest_nixl():
    found = Path(f"{sys.prefix}/nixl-{OLDEST_NIXL}")
    assert (found / "nixl").is_dir(), f"{found}/nixl is missing: run `make setup`"
    return found


def environment(version):
    """Under which a process imports this build."""
    folders = [] if version == CPU_BUILD else [folder(version)]
    if version == OLDEST:
        folders.append(oldest_nixl())
    return {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        # What vLLM caches about a model's class is keyed by that file alone, and breaks other versions.
        "VLLM_CACHE_ROOT": str(ROOT / ".cache" / f"vllm-{version}"),
        # The official wheels are installed uncompiled, and many CI images forbid keeping what is compiled.
        "PYTHONDONTWRITEBYTECODE": "",
    }


def serving_environment(version):
    """For `vllm serve`. An official wheel gets the stand-in for a GPU."""
    env = environment(version) | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}
    if version != CPU_BUILD:
        env["PYTHONPATH"] += os.pathsep + str(ROOT / "tests/e2e/platform")
        env |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        env["VLLM_CPU_SIM_MULTI_NUMA"] = "0"  # Unless it is set, each data-parallel rank wants a NUMA node.
    return env


def run_on(version, *arguments):
    """Runs Python with an official wheel, whose scheduler, specs and configuration need no device."""
    env = os.environ | environment(version) | {"VLLM_TARGET_DEVICE": "cpu", "PYTEST_ADDOPTS": ""}
    run = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-4_000:]
