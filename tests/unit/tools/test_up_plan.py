"""The commands that `up` would run, read from --dry-run."""

import json
import shlex
import socket
import subprocess

import pytest

from nixl_connector.cli import main
from nixl_connector.config import read_settings
from nixl_connector.tools import host, vllm_args
from nixl_connector.tools.up.command import USER_MAY_SET


@pytest.fixture
def machine(monkeypatch):
    def describe(vllm="0.35.0", gpus=8):
        monkeypatch.setattr(host, "installed_version", {"vllm": vllm}.get)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))

    for name in USER_MAY_SET:
        monkeypatch.delenv(name, raising=False)
    describe()
    return describe


class Printed:
    def __init__(self, block):
        words = shlex.split(block.replace("\\\n", ""), comments=True)
        start = next(index for index, word in enumerate(words) if "=" not in word)
        self.env = dict(word.split("=", 1) for word in words[:start])
        self.command = words[start:-1]

    def values(self, flag):
        return vllm_args.take(self.command, flag)[0]

    @property
    def config(self):
        (text,) = self.values("--kv-transfer-config")
        return json.loads(text)


@pytest.fixture
def dry_run(machine, capsys):
    def run(*words, model="m"):
        assert main(["up", model, "--dry-run", *words]) == 0
        run.script = capsys.readouterr().out
        blocks = [block for block in run.script.split("\n\n") if block.startswith("# ")]
        return {block.split()[1]: Printed(block) for block in blocks}

    return run


def test_each_engine_gets_its_own_gpus_and_ports(dry_run):
    *engines, router = dry_run("--prefill", "2", "--decode-tp", "2", "--decode-args", "-dp 2").values()
    assert [engine.env["CUDA_VISIBLE_DEVICES"] for engine in engines] == ["0", "1", "2,3,4,5"]
    assert [engine.config["kv_role"] for engine in engines] == ["kv_producer", "kv_producer", "kv_consumer"]
    assert [engine.values(vllm_args.TP) for engine in engines] == [[], [], ["2"]]
    assert not any(engine.values("--gpu-memory-utilization") for engine in engines)
    http_ports = [int(engine.values("--port")[0]) for engine in engines]
    side_ports = [int(engine.env["VLLM_NIXL_SIDE_CHANNEL_PORT"]) for engine in engines]
    assert len({*http_ports, *side_ports, side_ports[-1] + 1}) == 7
    urls = [f"http://127.0.0.1:{port}" for port in http_ports]
    assert (router.values("--prefill"), router.values("--decode")) == (urls[:2], urls[2:])


def test_engines_that_share_a_gpu_split_it_and_start_in_turn(dry_run, machine):
    machine(gpus=1)
    prefill, decode, _ = dry_run("--decode-args", "--gpu_memory_utilization=0.3").values()
    assert prefill.env["CUDA_VISIBLE_DEVICES"] == decode.env["CUDA_VISIBLE_DEVICES"] == "0"
    assert [engine.values("--gpu-memory-utilization") for engine in (prefill, decode)] == [["0.4"], ["0.3"]]
    assert dry_run.script.index("until curl") < dry_run.script.index("# decode-0")


def test_a_cpu_build_gets_defaults_that_the_user_can_override(dry_run, machine, monkeypatch):
    machine(vllm="0.32.0+cpu")
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    prefill, decode, _ = dry_run("--decode-args", "--no-enforce-eager", "--", "--dtype", "bfloat16").values()
    assert ["--enforce-eager" in engine.command for engine in (prefill, decode)] == [True, False]
    assert prefill.values("--dtype") == ["bfloat16"]
    assert prefill.env.items() >= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "7"}.items()
    assert "CUDA_VISIBLE_DEVICES" not in prefill.env


def side_channel(engine, rank=0):
    return "127.0.0.1", int(engine.env["VLLM_NIXL_SIDE_CHANNEL_PORT"]) + rank


def test_one_flag_lets_every_rank_share_prefixes_with_every_other(dry_run):
    *engines, _ = dry_run("--share-prefixes", "--prefill", "2", "--decode-args", "-dp 2").values()
    everyone = (*map(side_channel, engines), side_channel(engines[-1], rank=1))
    for engine in engines:
        settings = read_settings(engine.config["kv_connector_extra_config"])
        assert (settings.share_prefixes, settings.prefix_peers) == (True, everyone)
    assert "prefix" not in str(dry_run()["prefill-0"].config)


@pytest.mark.parametrize("own_peers", [["127.0.0.1:7", "127.0.0.1:8"], "127.0.0.1:7, 127.0.0.1:8"])
def test_sharing_is_merged_into_our_entry_of_a_multi_connector(dry_run, own_peers):
    own = {"verify": True, "prefix_peers": own_peers}
    other = {"kv_connector": "OffloadingConnector"}
    children = [other, {"kv_connector": "NixlConnector", "kv_connector_extra_config": own}]
    multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
    prefill, decode, _ = dry_run("--share-prefixes", "--", "--kv-transfer-config", json.dumps(multi)).values()
    ((first, ours),) = prefill.config["kv_connector_extra_config"].values()
    assert first == other | {"kv_role": "kv_producer"}
    settings = read_settings(ours["kv_connector_extra_config"])
    assert settings.verify and settings.share_prefixes
    assert settings.prefix_peers == (
        *map(side_channel, (prefill, decode)),
        ("127.0.0.1", 7),
        ("127.0.0.1", 8),
    )


def test_a_side_can_stay_out_of_the_sharing(dry_run):
    out = {"share_prefixes": "False"}
    words = shlex.join(["--kv-transfer-config", json.dumps({"kv_connector_extra_config": out})])
    prefill, decode, _ = dry_run("--share-prefixes", "--decode-args", words).values()
    assert decode.config["kv_connector_extra_config"] == out
    assert read_settings(prefill.config["kv_connector_extra_config"]).prefix_peers == (side_channel(prefill),)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kv_connector": "OffloadingConnector"}, "does not load it"),
        ({"kv_connector_extra_config": "verify"}, "must be a JSON object"),
        ({"kv_connector_extra_config": {"share_prefixes": "maybe"}}, "must be true or false"),
    ],
)
def test_sharing_is_refused_where_it_cannot_be_merged(machine, capsys, config, message):
    assert main(
        ["up", "m", "--dry-run", "--share-prefixes", "--", "--kv-transfer-config", json.dumps(config)]
    )
    assert message in capsys.readouterr().err


def test_the_users_connector_settings_are_laid_over_ours(dry_run):
    both = {"kv_connector_extra_config": {"bidirectional_kv_xfer": "True"}}
    own = {"kv_connector_extra_config": {"transfer_path": "staged"}, "kv_buffer_device": "cpu"}
    flag = "--kv-transfer-config"
    prefill, decode, _ = dry_run(
        "--decode-args", f"{flag} '{json.dumps(own)}'", "--", flag, json.dumps(both)
    ).values()
    assert decode.config == {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": "nixl_connector",
        "kv_role": "kv_consumer",
        "kv_buffer_device": "cpu",
        "kv_connector_extra_config": {"bidirectional_kv_xfer": "True", "transfer_path": "staged"},
    }
    assert prefill.config["kv_role"] == "kv_producer"


@pytest.mark.parametrize(
    ("pasted", "roles"),
    [
        ("kv_producer", ["kv_producer", "kv_consumer"]),
        ("kv_consumer", ["kv_producer", "kv_consumer"]),
        ("kv_both", ["kv_both", "kv_both"]),
    ],
)
def test_a_role_pasted_from_one_side_is_not_given_to_the_other(dry_run, pasted, roles):
    prefill, decode, _ = dry_run("--", "--kv-transfer-config", json.dumps({"kv_role": pasted})).values()
    assert [prefill.config["kv_role"], decode.config["kv_role"]] == roles


def test_in_a_pasted_multi_connector_the_nixl_entry_becomes_ours(dry_run):
    other = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    children = [{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}, other]
    pasted = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
    config = dry_run("--", "--kv-transfer-config", json.dumps(pasted))["decode-0"].config
    ours = children[0] | {"kv_connector_module_path": "nixl_connector", "kv_role": "kv_consumer"}
    assert config == pasted | {
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {"connectors": [ours, other]},
    }


@pytest.mark.slow
def test_the_script_is_valid_shell(dry_run, machine):
    machine(gpus=1)
    dry_run("--router", "vllm-router", "--prefill", "2", model="/my models/it's $(here)")
    assert subprocess.run(["sh", "-n"], input=dry_run.script, text=True).returncode == 0


def test_text_stays_text_and_the_secret_is_never_printed(dry_run, monkeypatch):
    monkeypatch.setenv("NIXL_CONNECTOR_SECRET", "hunter2")
    model = "/my models/it's $(here)"
    assert dry_run(model=model)["prefill-0"].command[:3] == ["vllm", "serve", model]
    assert "hunter2" not in dry_run.script


def test_vllm_router_and_admin_options(dry_run):
    router = dry_run("--router", "VLLM-Router", "--", "-dp", "2")["router"]
    assert router.command[:2] == ["vllm-router", "--vllm-pd-disaggregation"]
    assert router.values("--intra-node-data-parallel-size") == ["2"]
    prefill, _, router = dry_run("--enable-admin", "--gpus", "2-3").values()
    assert prefill.env.items() >= {"VLLM_SERVER_DEV_MODE": "1", "CUDA_VISIBLE_DEVICES": "2"}.items()
    assert "--enable-admin" in router.command


@pytest.mark.parametrize(
    ("host_has", "words", "message"),
    [
        ({"vllm": None}, [], "vLLM is not installed"),
        ({"gpus": 0}, [], "needs a GPU"),
        ({"gpus": 2}, ["--decode-tp", "4"], "needs 4 GPUs"),
        ({"vllm": "0.32.0+cpu"}, ["--gpus", "0"], "is a CPU build"),
        ({}, ["--router", "vllm-router"], "pip install vllm-router"),
        ({}, ["--", "--port", "9000"], "leave --port out"),
        ({}, ["--", "-tp", "two"], "must be a whole number"),
        ({}, ["--", "--kv-transfer-config", "{kv_role:x}"], "is not a JSON object"),
        ({}, ["--", "--kv-transfer-config.kv_role", "kv_both"], "one JSON object"),
        ({}, ["--log-dir", "/dev/null/logs"], "cannot write the log"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(machine, capsys, host_has, words, message):
    machine(**host_has)
    assert main(["up", "m", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_taken_port_is_refused_before_anything_starts(machine, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["up", "m", "--port", str(taken.getsockname()[1])]) == 1
    assert "Address already in use" in capsys.readouterr().err


def test_a_vllm_option_in_the_wrong_place_is_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["up", "m", "--max-model-len", "4096"])
    assert "after --" in capsys.readouterr().err
