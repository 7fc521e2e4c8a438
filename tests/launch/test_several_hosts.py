"""launch/several-hosts.sh on two hosts, which are network namespaces joined by a veth pair."""

import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nixl_connector.cli.up.host import cpu_environment
from nixl_connector.cli.up.process import wait_healthy
from tests.engines.fleet import model
from tests.hosts import two_hosts
from tests.launch.installs import LAUNCH, QUICK_START

pytestmark = [pytest.mark.engines, pytest.mark.slow]

VLLM_ARGUMENTS = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", "100000000"]


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


def test_kv_crosses_the_network_and_the_comparison_can_fail(hosts):
    first, second = hosts
    p, d = f"{first.ipv4}:8100", f"{second.ipv4}:8200"
    env = cpu_environment() | {"UCX_NET_DEVICES": "eth0", "UCX_TLS": "tcp", "HF_HUB_OFFLINE": "1"}
    env |= {"NIXL_CONNECTOR_SECRET": secrets.token_hex(32), **QUICK_START}
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = LAUNCH / "several-hosts.sh"
    route = ["nixl-connector", "route", "--prefill", p, "--decode", d]
    prefill = first.serve("p", [script, "prefill", model(), *VLLM_ARGUMENTS], f"http://{p}", env)
    decode = second.serve("d", [script, "decode", model(), *VLLM_ARGUMENTS], f"http://{d}", env)
    wait_healthy([second.serve("router", route, "http://127.0.0.1:8000", env), prefill, decode], 500)

    def compare(lone, *options):
        command = [*second.enter, sys.executable, LAUNCH / "compare.py", "--router", "127.0.0.1:8000"]
        command += ["--decode", d, "--lone", lone, "--tolerance", "0.001", *options]
        result = subprocess.run(command, capture_output=True, text=True)
        verdicts = [line.rpartition("  ")[2] for line in result.stdout.splitlines()[1:]]
        return result.returncode, verdicts or result.stderr

    before = second.received_bytes()
    assert compare(p) == (0, ["ok"] * 4)
    bytes_per_token = 4 * 4 * 64 * 2 * 4  # Layers, heads, head size, K and V, float32.
    assert second.received_bytes() - before > (16 + 127 + 128 + 999) * bytes_per_token

    prefill.send_signal(signal.SIGKILL)  # Service goes on, with the right answer but no transfer.
    assert compare(d, "--lengths", "200") == (1, ["NOT MOVED"])
