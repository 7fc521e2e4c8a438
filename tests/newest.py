"""The official vLLM 0.35 runs no model without a GPU, but its scheduler, specs and configuration do run."""

import os
import subprocess
import sys
from pathlib import Path

NEWEST = Path(sys.prefix) / "vllm-0.35.0"


def run_on_newest(*arguments):
    assert (NEWEST / "vllm").is_dir(), f"{NEWEST} is missing: run `make setup`"
    run = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": str(NEWEST), "VLLM_TARGET_DEVICE": "cpu", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-4_000:]
