"""What the launch scripts would run, seen through stand-ins for the programs that they call."""

import json
import os
import re
import runpy
import subprocess
from itertools import pairwise

import pytest

from nixl_connector import cli
from tests.support.installs import LAUNCH, ROOT

RECORD = 'printf "%s\\0" "${0##*/}" "$@" >"$CALLS/$$.args"; env -0 >"$CALLS/$$.env"'
SLURM = {
    "scontrol": "printf 'n1\\nn2\\nn3\\n'",
    "getent": '[[ $2 == n1 ]] && echo "127.0.1.1 STREAM" || echo "192.0.2.${2#n} STREAM"',
    "hostname": "echo 192.0.2.1 198.51.100.1",
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "openssl": "echo generated",
}
JOB = {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_GPUS_ON_NODE": "4"}


@pytest.fixture
def call(tmp_path):
    """Runs a script, and returns its status, its errors and each recorded (arguments, environment)."""

    def run(script, *words, programs=None, **env):
        for name, body in ({"vllm": RECORD, "nixl-connector": RECORD} | (programs or {})).items():
            (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        env |= {"PATH": f"{tmp_path}:{os.defpath}", "CALLS": str(tmp_path)}
        result = subprocess.run([LAUNCH / script, *words], env=env, cwd=ROOT, capture_output=True, text=True)
        calls = [
            (
                file.read_text().split("\0")[:-1],
                dict(pair.split("=", 1) for pair in file.with_suffix(".env").read_text().split("\0")[:-1]),
            )
            for file in tmp_path.glob("*.args")
        ]
        return result.returncode, result.stderr, sorted(calls, key=lambda call: call[0])

    return run


def after(words, flag):
    return words[words.index(flag) + 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "tp", "expected"), [(0, "1", ["1", "1"]), (3, "1", ["1", "2"]), (8, "2", ["2", "2"])]
)
def test_one_host_splits_its_gpus(call, gpus, tp, expected):
    _, _, [(words, _)] = call(
        "one-host.sh", "my model", "--demo", programs={"nvidia-smi": f"seq {gpus}"}, TP=tp
    )
    assert [after(words, flag) for flag in ("--prefill", "--decode", "--decode-tp")] == [*expected, tp]
    assert (words[2], words[-1]) == ("my model", "--demo")


@pytest.mark.slow
def test_several_hosts_wants_a_secret_and_takes_settings(call):
    status, errors, calls = call("several-hosts.sh", "decode", "m")
    assert (status, calls) == (1, []) and "same secret" in errors
    settings = {
        "NIXL_CONNECTOR_SECRET": "s",
        "ADDRESS": "192.0.2.7",
        "EXTRA_CONFIG": '{"kv_load_timeout": 5}',
    }
    _, _, [(words, env)] = call("several-hosts.sh", "decode", "m", **settings)
    assert json.loads(after(words, "--kv-transfer-config"))["kv_connector_extra_config"] == {
        "kv_load_timeout": 5
    }
    assert env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == after(words, "--host") == "192.0.2.7"


@pytest.mark.slow
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_several_hosts_recomputes_a_miss_and_drains_unless_told_otherwise(call, side):
    settings = {"NIXL_CONNECTOR_SECRET": "s", "ADDRESS": "192.0.2.7"}
    _, _, [(words, _)] = call("several-hosts.sh", side, "m", "--shutdown-timeout", "7", **settings)
    assert json.loads(after(words, "--kv-transfer-config"))["kv_load_failure_policy"] == "recompute"
    assert [value for flag, value in pairwise(words) if flag == "--shutdown-timeout"] == ["300", "7"]


@pytest.mark.slow
def test_slurm_starts_an_engine_a_node_and_a_router(call):
    status, _, [(router, _), *engines] = call("slurm.sbatch", "m", programs=SLURM, **JOB)
    assert status == 0 and cli.parse(router[1:]).port == 8000
    assert " ".join(router[2:8]) == "--prefill 192.0.2.1:8100 --decode 192.0.2.2:8100 --decode 192.0.2.3:8100"
    roles = [json.loads(after(words, "--kv-transfer-config"))["kv_role"] for words, _ in engines]
    assert roles == ["kv_producer", "kv_consumer", "kv_consumer"]
    for number, (words, env) in enumerate(engines, 1):
        given = [after(words, flag) for flag in ("--host", "--port", "--tensor-parallel-size")]
        assert given == [f"192.0.2.{number}", "8100", "4"]
        assert env["NIXL_CONNECTOR_SECRET"] == "generated"


@pytest.mark.slow
def test_slurm_lets_the_router_finish_before_the_job_ends(call, tmp_path):
    """The router's stand-in signals the job once that traps SIGTERM, and is recorded if it is awaited."""
    programs = SLURM | {
        "vllm": f"until [[ -e {tmp_path}/ended ]]; do sleep 0.05; done",
        "nixl-connector": f"""trap 'touch {tmp_path}/ended' EXIT
            trap 'sleep 0.2; grep -q zombie /proc/$PPID/status || {{ {RECORD}; }}; exit' TERM
            for _ in {{1..600}}; do
                (($(awk '/SigCgt/ {{print "0x" $2}}' /proc/$PPID/status) & 1 << 14)) && break
                sleep 0.05
            done
            kill $PPID
            for _ in {{1..600}}; do sleep 0.05; done""",
    }
    status, _, [(router, _)] = call("slurm.sbatch", "m", programs=programs, **JOB)
    warning_s = re.search(r"#SBATCH --signal=B:TERM@(\d+)", (LAUNCH / "slurm.sbatch").read_text())[1]
    assert status == 0 and int(after(router, "--shutdown-timeout")) < int(warning_s)


def test_the_comparison_forgives_a_broken_tie_but_not_other_kv():
    largest_gap = runpy.run_path(str(LAUNCH / "compare.py"))["largest_gap"]
    lone = [("a", {"a": -0.70, "b": -0.71}), ("c", {"c": -0.1})]
    assert largest_gap(lone, [("b", {"b": -0.70, "a": -0.71}), ("d", {"d": -0.1})]) == pytest.approx(0.01)
    assert largest_gap(lone, [lone[0], ("c", {"c": -0.9})]) == pytest.approx(0.8)
    assert largest_gap(lone, [("z", {"z": -0.7}), lone[1]]) == float("inf")
