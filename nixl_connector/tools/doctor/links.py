"""Checks that write over real NIXL. No call names the transport in use, so it is read from UCX's output."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import msgspec

from nixl_connector.config import Settings
from nixl_connector.errors import CommandError
from nixl_connector.testing.model_less.records import Spec
from nixl_connector.testing.shapes import Attention, Deployment, build
from nixl_connector.tools.channel import Channel, NoAnswer
from nixl_connector.tools.conformance.remote import RemoteEngine
from nixl_connector.tools.doctor.findings import Finding, Status, from_error
from nixl_connector.tools.doctor.hardware import RDMA_TRANSPORTS, read_list, usable_ports
from nixl_connector.tools.doctor.machine import Machine
from nixl_connector.tools.listeners import local_listener
from nixl_connector.tools.process import cause_of_death, describe_exit, plain_lines
from nixl_connector.tools.rpc import Remote, RemoteError
from nixl_connector.trust import Address, Trust

OUTCOME_PREFIX = "outcome: "
TRIALS_TIMEOUT_S = 300
SAME_HOST_TRANSPORTS = ("sm", "shm", "mm", "cma", "posix", "sysv", "knem", "xpmem", "cuda_ipc")
_NO_PATH = (
    "Check UCX_TLS and UCX_NET_DEVICES on both sides. UCX listens on random ports: see UCX_TCP_PORT_RANGE."
)


class Trial(msgspec.Struct, frozen=True):
    peer: Address
    secrets: tuple[bytes, ...]
    config: dict[str, Any]
    device: str
    environ: dict[str, str] = {}


class Outcome(msgspec.Struct, frozen=True):
    bytes_per_s: dict[int, float] = {}  # From each of the peer's workers.
    back_bytes_per_s: float = 0.0
    on_gpu: bool = False
    error: str = ""


@dataclass(frozen=True, slots=True)
class Choice:
    """How UCX makes a large write."""

    protocol: str  # Such as "zero-copy" or "software emulation".
    transports: tuple[str, ...]  # Such as "rc_mlx5/mlx5_0:1".


def read_choice(output: str, on_gpu: bool) -> Choice | None:
    """From the last row of the last table for such writes to another process, as UCX_PROTO_INFO prints it."""
    choice, is_remote, is_write = None, False, False
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 1 and " cfg#" in cells[0]:
            is_remote, is_write = " self " not in cells[0], False
        elif len(cells) == 1 and cells[0].startswith("remote memory write"):
            is_write = ("from cuda" in cells[0]) == on_gpu
        elif len(cells) == 3 and is_remote and is_write and cells[0].endswith("..inf"):
            transports = re.findall(r"(?<!\S)[a-z_0-9]+/[^\s/,]+", cells[2])
            choice = Choice(cells[1].removeprefix("(?)").strip(), tuple(dict.fromkeys(transports)))
    return choice


@dataclass(frozen=True, slots=True)
class Links:
    machine: Machine
    config: dict[str, Any]
    settings: Settings
    device: str

    def check_this_host(self) -> Iterator[Finding]:
        with ExitStack() as stack:
            try:
                here = self._start_engine(stack)
            except (CommandError, RemoteError, NoAnswer) as error:
                yield from_error("backend", error, "Run `nixl-connector conformance` to see more.")
                return
            yield Finding(
                "backend", Status.OK, f"NIXL starts {', '.join(self.settings.backends)} on {self.device}."
            )
            trials = {"same-host": here}
            if tls := _without_same_host(self.machine.environ.get("UCX_TLS", "all")):
                trials["network"] = msgspec.structs.replace(here, environ={"UCX_TLS": tls})
            for check, (outcome, choice) in zip(trials, self._run(list(trials.values())), strict=True):
                if outcome.error:
                    # Engines of one host do without a network.
                    status = Status.FAIL if check == "same-host" else Status.WARN
                    yield Finding(check, status, f"A test write failed: {outcome.error}.", _NO_PATH)
                else:
                    yield self.judge(check, choice, same_host=check == "same-host")

    def check_peer(self, peer: Address, trust: Trust) -> Iterator[Finding]:
        ((outcome, choice),) = self._run([Trial(peer, trust.secrets, self.config, self.device)])
        if outcome.error:
            message = f"A test write failed: {outcome.error}."
            yield Finding("bandwidth", Status.FAIL, message, _NO_PATH, {"peer": str(peer)})
            return
        transport = self.judge("transport", choice, same_host=peer.is_loopback)
        yield msgspec.structs.replace(transport, data=transport.data | {"peer": str(peer)})

        slowest = min(outcome.bytes_per_s, key=outcome.bytes_per_s.__getitem__)
        rates = (outcome.bytes_per_s[slowest], max(outcome.bytes_per_s.values()), outcome.back_bytes_per_s)
        gbps, best_gbps, back_gbps = (round(rate * 8 / 1e9, 3) for rate in rates)
        message = f"{gbps:.3g} Gbit/s from {peer}, {back_gbps:.3g} back."
        if len(outcome.bytes_per_s) > 1:
            message += f" That is its slowest worker, {slowest}; the fastest makes {best_gbps:.3g}."
        data: dict[str, str | float] = {"peer": str(peer), "gbps": gbps, "back_gbps": back_gbps}
        if gbps >= (floor_gbps := self.settings.min_bandwidth_gbps):
            yield Finding("bandwidth", Status.OK, message, data=data)
        else:
            remedy = f"That is below min_bandwidth_gbps {floor_gbps:g}. Run doctor on that host too."
            yield Finding("bandwidth", Status.FAIL, message, remedy, data)

    def judge(self, check: str, choice: Choice | None, *, same_host: bool) -> Finding:
        if choice is None:
            remedy = "Only UCX reports it. Judge by the bandwidth that `--peer` measures."
            return Finding(
                check, Status.NOTE, "A test write arrived, by a transport that is not known.", remedy
            )
        transports = ", ".join(choice.transports)
        message = f"Writes go by {transports} ({choice.protocol})."
        data: dict[str, str | float] = {"transports": transports, "protocol": choice.protocol}
        fast = [name for name in choice.transports if name.startswith(RDMA_TRANSPORTS + SAME_HOST_TRANSPORTS)]
        if fast and "zero-copy" in choice.protocol:
            return Finding(check, Status.OK, message, data=data)
        if fast:
            remedy = 'UCX copies in small pieces. Enable GPUDirect, or set kv_buffer_device to "cpu".'
        elif usable_ports(self.machine):
            remedy = "RDMA is there but unused. See the rdma, memlock and ucx findings, on both hosts."
        elif same_host:
            remedy = "Allow cma and cuda_ipc in UCX_TLS, and keep both engines in one PID namespace."
        else:
            remedy = (
                "TCP works, but RDMA is faster. See the rdma and ucx findings if this host should have it."
            )
            hint = ' Over TCP, also try kv_buffer_device "cpu".' if self.device == "cuda" else ""
            return Finding(check, Status.NOTE, message, remedy + hint, data)
        return Finding(check, Status.WARN, message, remedy, data)

    def _start_engine(self, stack: ExitStack) -> Trial:
        """Start an engine in another process, since within one UCX chooses neither cma nor cuda_ipc."""
        listener = local_listener("the test engine", "conformance", self.device, env=self.machine.environ)
        address, trust = stack.enter_context(listener)
        config = self.config | {"staging_bytes": "16MiB"}
        remote = Remote(stack.enter_context(Channel(trust)), address, "conformance")
        port = RemoteEngine(remote, Spec(build([Attention()], Deployment()), False, config)).state().port
        return Trial(address._replace(port=port), trust.secrets, self.config, self.device)

    def _run(self, trials: list[Trial]) -> Iterator[tuple[Outcome, Choice | None]]:
        env = {**self.machine.environ, "UCX_PROTO_INFO": "y", "UCX_LOG_FILE": "stdout"}
        try:
            child = subprocess.run(
                [sys.executable, "-m", "nixl_connector.tools.doctor.trial"],
                input=msgspec.msgpack.encode(trials),
                env=env,
                capture_output=True,
                timeout=TRIALS_TIMEOUT_S,
            )
            last_words = " ".join(cause_of_death(plain_lines(child.stderr.decode(errors="replace")), 2))
            output, death = child.stdout, f"its process {describe_exit(child.returncode)}: {last_words}"
        except subprocess.TimeoutExpired as timeout:
            output, death = timeout.stdout or b"", f"it hung for {TRIALS_TIMEOUT_S} s"
        rest = output.decode(errors="replace")
        for _trial in trials:
            printed, found, rest = rest.partition(f"\n{OUTCOME_PREFIX}")
            text, _, rest = rest.partition("\n")
            outcome = msgspec.json.decode(text, type=Outcome) if found else Outcome(error=death)
            yield outcome, read_choice(printed, outcome.on_gpu)


def _without_same_host(tls: str) -> str:
    """UCX_TLS as it applies between hosts. Empty if that leaves nothing."""
    names, excludes = read_list(tls)
    if excludes:
        return "^" + ",".join([*names, "sm", "cuda_ipc"])
    return ",".join(
        "cuda_copy" if name == "cuda" else name for name in names if name not in SAME_HOST_TRANSPORTS
    )
