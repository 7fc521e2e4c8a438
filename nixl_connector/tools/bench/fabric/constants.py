"""Every number that the model assumes, with where it comes from, and the presets that set the link's."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from nixl_connector import values


class Constants(msgspec.Struct, frozen=True):
    """The defaults are those of the 400G preset. `FACTS` says what each means."""

    gpu_link_gb_per_s: float = 48
    host_link_gb_per_s: float = 48
    link_latency_us: float = 5
    write_us: float = 5
    descriptor_us: float = 0.35
    descriptor_list_us: float = 0.02
    nixl_call_us: float = 2
    notification_us: float = 10
    notifications_queue: float = 1
    launch_us: float = 10
    kernel_gb_per_s: float = 1000
    pcie_gb_per_s: float = 50
    event_us: float = 8
    event_query_us: float = 2
    socket_call_us: float = 5
    message_us: float = 50
    wake_us: float = 20
    step_ms: float = 13
    model_python_ms: float = 3
    model_gil_hold_us: float = 300
    scheduler_python_ms: float = 2
    python_time_factor: float = 1
    prefill_token_us: float = 240
    layer_python_us: float = 200

    @property
    def link_bytes_per_s(self) -> float:
        """The best that the link can do, which is what a share of the link is a share of."""
        return 1e9 * max(self.gpu_link_gb_per_s, self.host_link_gb_per_s)


class Fact(NamedTuple):
    meaning: str
    source: str
    low: float = 0
    high: float = 10_000


_TIMED = "timed on an AMD EPYC"
FACTS = {
    "gpu_link_gb_per_s": Fact(
        "One GPU's link, each way, when either end is GPU memory",
        "400g: 96% of line rate. nvlink: assumed, of an H100's nominal 450. tcp: assumed, from the stream "
        "synchronisation that UCX 1.23 makes for every 8 KB",
        low=0.1,
    ),
    "host_link_gb_per_s": Fact(
        "The same between host memories",
        "400g: 96% of line rate. nvlink: assumed, for one core's copy. tcp: 94% of line rate",
        low=0.1,
    ),
    "link_latency_us": Fact("From a transfer's last byte to its completion", "assumed"),
    "write_us": Fact("Posting a write or a read, without the GIL", "assumed"),
    "descriptor_us": Fact(
        "Posting each descriptor, without the GIL; shared among NIXL's posting threads",
        "400g: assumed. nvlink: the low end of UCX's own 4 to 7 for cuda_ipc. tcp: assumed, one send each",
    ),
    "descriptor_list_us": Fact(
        "Each descriptor, in making a list (with the GIL) or a request (without)", f"NIXL 1.5.1, {_TIMED}"
    ),
    "nixl_call_us": Fact("Any other call to NIXL", "assumed", low=0.1),
    "notification_us": Fact("A notification's way to its receiver", "assumed"),
    "notifications_queue": Fact(
        "1 if a notification waits behind the writes already posted to its receiver",
        "assumed: they share a queue pair or a socket, but not NVLink",
        high=1,
    ),
    "launch_us": Fact("Launching a kernel or a copy from torch, without the GIL", "assumed"),
    "kernel_gb_per_s": Fact(
        "A kernel's copy within a GPU", "assumed: 60% of an H100's 3,350, which it uses twice", low=0.1
    ),
    "pcie_gb_per_s": Fact("A copy between GPU and host", "assumed, of PCIe 5's nominal 63", low=0.1),
    "event_us": Fact("Making and recording a CUDA event, with the GIL", "assumed"),
    "event_query_us": Fact("Asking whether it has passed, with the GIL", "assumed", low=0.1),
    "socket_call_us": Fact("A call on a ZeroMQ socket, with the GIL", f"pyzmq, {_TIMED}: 3 to 7"),
    "message_us": Fact("A message's way to another process", f"ZeroMQ with CURVE on loopback, {_TIMED}"),
    "wake_us": Fact("Waking a thread, also one that waits for the GIL", "assumed", low=0.1),
    "step_ms": Fact("A step of the engine", "assumed", low=1, high=1000),
    "model_python_ms": Fact("Python that the model thread runs in each step", "assumed", high=1000),
    "model_gil_hold_us": Fact("How long it holds the GIL at a time", "assumed", low=1),
    "scheduler_python_ms": Fact(
        "Python that the scheduler runs in each step, never letting go", "assumed", high=1000
    ),
    "python_time_factor": Fact(
        "Multiplies the measured processor time of all real code", "1 is the machine of the run", high=100
    ),
    "prefill_token_us": Fact(
        "One GPU's time to prefill a token, in the table of overlap", "assumed: 70B at 60% of an H100's peak"
    ),
    "layer_python_us": Fact("Python that launches one layer of that prefill", "assumed"),
}
# Halving or doubling a switch means nothing, and no hand-off's time depends on the prefill's.
_FIXED = ("notifications_queue", "prefill_token_us", "layer_python_us")
VARIABLE = tuple(name for name in FACTS if name not in _FIXED)
FACTORS = (0.5, 2.0)

MAIN_PRESET = "400g"
PRESETS = {
    MAIN_PRESET: Constants(),
    "nvlink": Constants(gpu_link_gb_per_s=370, host_link_gb_per_s=10, descriptor_us=4, notifications_queue=0),
    "tcp": Constants(
        gpu_link_gb_per_s=1,
        host_link_gb_per_s=11.75,
        link_latency_us=50,
        write_us=10,
        descriptor_us=3,
        notification_us=30,
    ),
}


def read_assignment(text: str) -> tuple[str, float]:
    """Parse `name=value`. As with the parsers in `values`, the error describes what would be valid."""
    name, _, value = text.strip().lower().replace("-", "_").partition("=")
    if name not in FACTS:
        raise ValueError(f"NAME=VALUE, with one of the names {', '.join(FACTS)}")
    return name, values.number(FACTS[name].low, FACTS[name].high)(text.partition("=")[2] if value else "")


def changed(constants: Constants, changes: Mapping[str, float]) -> Constants:
    return msgspec.structs.replace(constants, **changes)
