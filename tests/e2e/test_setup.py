"""scripts/setup where the user has a vLLM of their own. CI's first step covers the CPU build."""

import os
import shutil
import sys
import sysconfig

import pytest

from tests.support.installs import ROOT, copy_of_source, run

pytestmark = pytest.mark.slow


def test_the_demo_uses_the_users_vllm_and_leaves_it_alone(tmp_path):
    clone, theirs = copy_of_source(tmp_path / "a clone"), tmp_path / "theirs"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    shutil.copy(ROOT / "Makefile", clone)
    run(sys.executable, "-m", "venv", "--without-pip", theirs)
    (site_packages,) = theirs.glob("lib/python*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (metadata := site_packages / "vllm-0.35.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.35.0\n")
    for name, output in {
        "vllm": "",
        "nvidia-smi": "case $1 in --list-gpus) echo GPU;; *) seq 0 1;; esac",
    }.items():
        (theirs / "bin" / name).write_text(f"#!/bin/sh\n{output}\n")
        (theirs / "bin" / name).chmod(0o755)

    def snapshot():
        return {file: file.lstat().st_mtime_ns for file in theirs.rglob("*")}

    before = snapshot()
    dropped = ("PYTHON", "CUDA_VISIBLE_DEVICES", "MAKEFLAGS")
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    env["PATH"] = f"{theirs}/bin:{env['PATH']}"
    demo = ["make", "-C", clone, "demo", "ARGS=--dry-run"]
    assert "CUDA_VISIBLE_DEVICES=1" in run(*demo, env=env)
    installs = (clone / ".cache/setup.log").read_text()
    assert "CUDA_VISIBLE_DEVICES=1" in run(*demo, env=env)
    assert (clone / ".cache/setup.log").read_text() == installs
    assert snapshot() == before
    assert not (clone / ".venv").exists()
    assert (ROOT / ".venv/bin/nixl-connector").exists()
