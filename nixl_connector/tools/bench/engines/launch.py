"""Starts one contender's real engines in a private network namespace, and collects their results."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nixl_connector.errors import CommandError
from nixl_connector.tools.bench.engines import model
from nixl_connector.tools.bench.results import RESULTS_FILE, Results, load
from nixl_connector.tools.process import Server
from nixl_connector.tools.rpc import RemoteError

# In a namespace of our own we may shape the loopback device without privileges, and leave the host's alone.
PRIVATE_NETWORK = ("unshare", "--user", "--map-root-user", "--net")
TIMEOUT_S = 1800


def check_requirements(device: str, vllm_is_cpu_build: bool) -> None:
    without = "or leave `engines` out of --sections."
    if device == "cpu" and not vllm_is_cpu_build:
        raise CommandError(f"this vLLM serves only on GPUs. Add --device cuda, {without}")
    for program, package in (("unshare", "util-linux"), ("ip", "iproute2"), ("tc", "iproute2")):
        if shutil.which(program) is None:
            raise CommandError(f"shaping a link needs `{program}` on the PATH. Install {package}, {without}")
    probe = subprocess.run([*PRIVATE_NETWORK, "true"], capture_output=True, text=True, timeout=30)
    if probe.returncode:
        raise CommandError(f"{probe.stderr.strip()}. Allow user namespaces here, {without}")


def measure(contender: str, link: str, chunks: int, device: str, output: Path, results: Results) -> None:
    logs = output.resolve() / f"engines-{contender}-{link}"
    if chunks != model.CHUNKS[0]:
        logs /= f"chunks-{chunks}"
    # Every contender gets the link that was shaped for the first.
    wire_s = next((found.wire_s for found in results.overlaps if found.chunks == chunks), 0)
    with tempfile.TemporaryDirectory() as folder:
        module = "nixl_connector.tools.bench.engines.measure"
        arguments = contender, link, str(chunks), device, folder, str(logs), str(wire_s)
        command = [*PRIVATE_NETWORK, sys.executable, "-m", module, *arguments]
        with Server("the measurement", command, url="", log=logs / "measure.log") as server:
            try:
                if server.process.wait(TIMEOUT_S):
                    server.raise_if_dead()
            except (CommandError, subprocess.TimeoutExpired) as error:
                raise RemoteError(str(error)) from None
        found = load(Path(folder) / RESULTS_FILE)
    results.figures += found.figures
    results.timelines += found.timelines
    results.overlaps += found.overlaps
