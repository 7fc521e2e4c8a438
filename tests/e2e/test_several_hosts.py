"""launch/several-hosts.sh on two hosts, which are network namespaces joined by a veth pair."""

import os
import secrets
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nixl_connector.tools.host import cpu_environment
from nixl_connector.tools.process import wait_healthy
from tests.e2e.fleet import FLAGS, FORKED_VLLM, arguments, fork_server, model
from tests.support import vllms
from tests.support.hosts import two_hosts
from tests.support.installs import LAUNCH

pytestmark = [pytest.mark.engines, pytest.mark.slow]

VLLM_ARGUMENTS = arguments(FLAGS)


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


def test_kv_crosses_the_network_and_the_comparison_can_fail(hosts, tmp_path):
    first, second = hosts
    p, d = f"{first.ipv4}:8100", f"{second.ipv4}:8200"
    env = cpu_environment() | {"UCX_NET_DEVICES": "eth0", "UCX_TLS": "tcp", "HF_HUB_OFFLINE": "1"}
    env |= {"NIXL_CONNECTOR_SECRET": secrets.token_hex(32)}
    env |= {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= {"VLLM_FORK_SERVER": fork_server(vllms.NEWEST)}
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, FORKED_VLLM])} "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    script = LAUNCH / "several-hosts.sh"
    route = ["nixl-connector", "route", "--prefill", p, "--decode", d]
    prefill = first.serve("p", [script, "prefill", model(), *VLLM_ARGUMENTS], f"http://{p}", env)
    decode = second.serve("d", [script, "decode", model(), *VLLM_ARGUMENTS], f"http://{d}", env)
    wait_healthy([second.serve("router", route, "http://127.0.0.1:8000", env), prefill, decode], 500)
    for server in (prefill, decode):
        assert f"LLM engine (v{vllms.NEWEST})" in server.log.read_text()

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
