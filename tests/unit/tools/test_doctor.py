"""The checks that only read, on a made-up host with two sockets, each with a GPU and an adapter."""

import shutil

import pytest

from nixl_connector.config import Settings
from nixl_connector.tools.doctor import transfer_config
from nixl_connector.tools.doctor.findings import Finding, Status, as_row
from nixl_connector.tools.doctor.hardware import check_hardware
from nixl_connector.tools.doctor.links import Choice, Links, read_choice
from nixl_connector.tools.doctor.machine import Machine
from nixl_connector.tools.doctor.software import check_side_channel, check_versions


def put(root, path, text=""):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(text + "\n")


@pytest.fixture
def root(tmp_path):
    rows = []
    for node, bus in enumerate(("1a", "9a")):
        switch = f"sys/devices/pci0000:{node}0/0000:{node}0:01.0/0000:{node}1:00.0"
        gpu, adapter = (
            f"{switch}/0000:{node}2:00.0/0000:{bus}:00.0",
            f"{switch}/0000:{node}2:01.0/0000:{node}c:00.0",
        )
        for device, link in (
            (gpu, f"bus/pci/devices/0000:{bus}:00.0"),
            (adapter, f"class/infiniband/mlx5_{node}/device"),
        ):
            put(tmp_path, f"{device}/numa_node", str(node))
            (tmp_path / "sys" / link).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "sys" / link).symlink_to(tmp_path / device)
        for name, text in (
            ("state", "4: ACTIVE"),
            ("link_layer", "InfiniBand"),
            ("rate", "400 Gb/sec (4X NDR)"),
        ):
            put(tmp_path, f"sys/class/infiniband/mlx5_{node}/ports/1/{name}", text)
        rows.append(f"echo '{node}, GPU-{node}abc, 00000000:{bus.upper()}:00.0, NVIDIA H100'")
    put(tmp_path, "bin/nvidia-smi", "\n".join(["#!/bin/sh", *rows]))
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    for path in (
        "dev/infiniband/uverbs0",
        "etc/libibverbs.d/mlx5.driver",
        "sys/module/nvidia_peermem/refcnt",
    ):
        put(tmp_path, path)
    for interface in ("lo", "eth0"):
        put(tmp_path, f"sys/class/net/{interface}/mtu")
    put(
        tmp_path,
        "proc/self/limits",
        "Max locked memory         unlimited            unlimited            bytes",
    )
    return tmp_path


def machine(root, **environ):
    return Machine(root, {"PATH": str(root / "bin"), **environ})


def complaints(findings):
    return "\n".join(f"{f.status} {f.check}: {f.message} {f.remedy}" for f in findings if f.status != "ok")


def test_a_sound_host(root):
    found = list(check_hardware(machine(root, UCX_TLS="rc_x,cuda", UCX_NET_DEVICES="mlx5_0:1,mlx5_1:1")))
    assert not complaints(found)
    assert [finding.message for finding in found if finding.check in ("affinity", "rdma")] == [
        "mlx5_0:1 (InfiniBand 400 Gb/sec), mlx5_1:1 (InfiniBand 400 Gb/sec).",
        "GPU 0 (NVIDIA H100) has mlx5_0:1 on its PCIe switch.",
        "GPU 1 (NVIDIA H100) has mlx5_1:1 on its PCIe switch.",
    ]


@pytest.mark.parametrize(
    ("environ", "complaint"),
    [
        ({"UCX_TLS": "tcp,cuda"}, "warn ucx: UCX_TLS=tcp,cuda leaves out RDMA"),
        ({"UCX_TLS": "^ib"}, "warn ucx: UCX_TLS=^ib leaves out RDMA"),
        ({"UCX_TLS": "rc,cuda_copy"}, "leaves out a CUDA transport"),
        ({"UCX_TLS": "^cuda_ipc"}, "leaves out a CUDA transport"),
        (
            {"UCX_NET_DEVICES": "eth0"},
            "leaves out every active RDMA port. Unset it, or add mlx5_0:1,mlx5_1:1",
        ),
        ({"UCX_NET_DEVICES": "mlx5_0:1,mlx5_1:1,ib7"}, "names ib7, which this host lacks. Choose among eth0"),
        (
            {"UCX_NET_DEVICES": "mlx5_0:1"},
            "GPU 1 (NVIDIA H100) has mlx5_0:1 across CPU sockets. Add mlx5_1:1",
        ),
        (
            {"UCX_NET_DEVICES": "^mlx5_0:1", "CUDA_VISIBLE_DEVICES": "GPU-0a"},
            "GPU 0 (NVIDIA H100) has mlx5_1:1",
        ),
        ({"CUDA_VISIBLE_DEVICES": ""}, "hides all 2 GPUs"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, "warn allocator"),
        ({"KUBERNETES_SERVICE_HOST": "kubernetes"}, "same PID namespace"),
    ],
)
def test_one_wrong_variable_gives_one_finding(root, environ, complaint):
    (line,) = complaints(check_hardware(machine(root, **environ))).splitlines()
    assert complaint in line


DOWN = "1: DOWN"
LIMITED = "Max locked memory         65536                65536                bytes"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"sys/class/infiniband": None}, "note rdma: No RDMA device"),
        ({f"sys/class/infiniband/mlx5_{n}/ports/1/state": DOWN for n in (0, 1)}, "No RDMA port is active"),
        ({"sys/class/infiniband/mlx5_1/ports/1/state": DOWN}, "across CPU sockets. Give the engine"),
        ({"dev/infiniband": None}, "--device /dev/infiniband"),
        ({"etc/libibverbs.d": None}, "rdma-core"),
        ({"sys/module": None}, "modprobe nvidia_peermem"),
        ({"sys/module": None, "proc/driver/nvidia/version": "NVIDIA UNIX Open Kernel Module"}, None),
        ({"proc/self/limits": LIMITED}, "warn memlock: Locked memory is limited to 64 KiB"),
        ({"proc/self/limits": LIMITED, "proc/self/status": "CapEff:\t0000000000004000"}, None),
        ({"proc/sys/kernel/yama/ptrace_scope": "2"}, "ptrace_scope is 2"),
        ({"bin/nvidia-smi": "#!/bin/sh\nexit 9"}, "note gpu: No GPU is visible"),
    ],
)
def test_one_fault_of_the_host_gives_one_finding(root, changes, complaint):
    for path, text in changes.items():
        shutil.rmtree(root / path) if text is None else put(root, path, text)
    lines = complaints(check_hardware(machine(root))).splitlines()
    assert len(lines) == (complaint is not None) and all(complaint in line for line in lines)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"vllm": "0.30.2"}, "warn vllm"),
        ({"vllm": "0.36.0rc1"}, "warn vllm"),
        ({"vllm": None}, "note vllm"),
        ({"nixl": "1.4.0"}, "fail nixl"),
        ({"nixl": None}, "fail nixl"),
        ({"torch": None}, "fail torch"),
        ({"torch": "2.13.0+cpu"}, "warn torch"),
        ({"ucxx-cu12": "0.46"}, "warn ucx"),
    ],
)
def test_versions(changes, complaint):
    sound = {"nixl-connector": "0.1.0", "vllm": "0.35.1.dev3+gabc", "nixl": "1.10.0", "torch": "2.13.0+cu130"}
    assert not complaints(check_versions(sound.get, has_gpus=True))
    assert complaints(check_versions((sound | changes).get, has_gpus=True)).startswith(complaint)


def test_the_side_channel():
    host, secret = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "10.0.0.1"}, {"NIXL_CONNECTOR_SECRET": "s" * 16}
    assert not complaints(check_side_channel(Settings(), host | secret))
    assert complaints(check_side_channel(Settings(), host)).startswith("fail")
    assert complaints(check_side_channel(Settings(insecure=True), host)).startswith("warn")


def table(endpoint, memory, *rows):
    lines = [
        f"| agent {endpoint} cfg#1 |",
        f"| remote memory write by ucp_put*(multi) from {memory} |",
        *rows,
    ]
    return "".join(f"[1.5] [host:1 :0]   {line}\n" for line in lines)


def test_the_choice_is_that_for_large_writes_of_the_right_memory_to_another_process():
    rails = "50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_1:1"
    output = (
        table(
            "inter-node",
            "cuda/GPU0 to cuda",
            "| 0..64 | short | tcp/eth0 |",
            f"| 65..inf | zero-copy | {rails} |",
        )
        + table("inter-node", "host memory to host", "| 0..inf | software emulation | tcp/eth0 |")
        + table("self", "cuda/GPU0 to cuda", "| 0..inf | zero-copy | cuda_copy/cuda |")
    )
    assert read_choice(output, on_gpu=True) == Choice("zero-copy", ("rc_mlx5/mlx5_0:1", "rc_mlx5/mlx5_1:1"))
    assert read_choice(output, on_gpu=False) == Choice("software emulation", ("tcp/eth0",))
    assert read_choice("", on_gpu=False) is None


@pytest.mark.parametrize(
    ("choice", "status", "remedy"),
    [
        (Choice("zero-copy", ("rc_mlx5/mlx5_0:1",)), "ok", ""),
        (Choice("software emulation", ("rc_mlx5/mlx5_0:1",)), "warn", "GPUDirect"),
        (Choice("zero-copy", ("tcp/eth0",)), "warn", "RDMA is there but unused"),
        (None, "note", "Only UCX"),
    ],
)
def test_a_slow_choice_on_a_host_with_rdma_is_a_warning(root, choice, status, remedy):
    finding = Links(machine(root), {}, Settings(), "cuda").judge("network", choice, same_host=False)
    assert finding.status == status and remedy in finding.remedy


def test_a_peers_text_cannot_steer_the_terminal():
    (text,) = as_row(Finding("reach", Status.OK, "a\x1b[2J\n[bold]b")).columns[1].cells
    assert text.plain == "a [2J [bold]b"


OURS = {"kv_connector": "NixlConnector", "kv_connector_module_path": "nixl_connector", "kv_role": "kv_both"}
EXTRA = "kv_connector_extra_config"


def multi(entry):
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", EXTRA: {"connectors": [7, entry]}}


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (OURS | {"kv_role": "kv_prodcer"}, "fail config: kv_role is 'kv_prodcer'. Give one of kv_producer"),
        (OURS | {"kv_role": ["kv_both"]}, "fail config: kv_role is ['kv_both']"),
        ({key: OURS[key] for key in OURS if key != "kv_role"}, "fail config: kv_role is missing"),
        (OURS | {"kv_load_failure_policy": "retry"}, "Give one of fail, recompute"),
        (OURS | {"kv_connector_module_path": None}, "vLLM has a built-in one"),
        (multi({"kv_connector": "NixlConnector", "kv_role": "kv_both"}), "vLLM has a built-in one"),
        (multi(OURS | {"kv_role": "both"}), "fail config: kv_role is 'both'"),
        ({"kv_connector": "Mooncake", "kv_role": "kv_both"}, "'Mooncake' would not load this connector"),
        (OURS | {"kv_buffer_devise": "cpu"}, "Did you mean 'kv_buffer_device'?"),
        (OURS | {"verify": True}, "fail config: verify belongs one level down"),
        (OURS | {EXTRA: "verify"}, "must be a JSON object"),
        (OURS | {EXTRA: {"verfy": True}}, "warn config: Ignoring the unknown key 'verfy'. Did you mean"),
        ({"verfy": True}, "Did you mean 'verify'?"),
    ],
)
def test_one_mistake_in_the_configuration_gives_one_finding(config, complaint):
    (line,) = complaints(transfer_config.read(config)[2]).splitlines()
    assert complaint in line


@pytest.mark.parametrize("wrap", [dict, multi])
def test_a_sound_configuration_is_read_as_the_engine_reads_it(wrap):
    _, settings, found = transfer_config.read(wrap(OURS | {"kv_buffer_device": "cpu", EXTRA: {"verify": 1}}))
    assert [finding.status for finding in found] == ["ok"]
    assert (settings.verify, settings.transfer_path) == (True, "host")
