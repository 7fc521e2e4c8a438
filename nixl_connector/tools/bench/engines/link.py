"""The loopback device of our private network namespace: brings it up, slows it and reads its counter."""

import contextlib
import subprocess
from collections.abc import Iterator

import psutil


def bring_up() -> None:
    if _run("ip -o link show up"):
        raise RuntimeError("this is not a fresh network namespace, and its links are not ours to shape")
    _run("ip link set lo up")


@contextlib.contextmanager
def shaped(bytes_per_s: float) -> Iterator[None]:
    # The bucket has to hold a timer tick's worth, or the rate is never reached.
    burst_bytes = max(256 * 1024, round(bytes_per_s / 250))
    _run(f"tc qdisc add dev lo root tbf rate {round(8 * bytes_per_s)}bit burst {burst_bytes} limit 8mb")
    try:
        yield
    finally:
        _run("tc qdisc del dev lo root")


def carried_bytes() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_recv)


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
