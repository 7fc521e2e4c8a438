"""The child process that pairs with engines and writes to them, while UCX reports what it chooses.

It reads a list of `Trial`s, and prints an `Outcome` after UCX's output for each.
"""

import os
import secrets
import sys
import time
from collections.abc import Generator
from typing import TypeVar

import msgspec
import torch
from msgspec.structs import replace

from nixl_connector.config import read_settings
from nixl_connector.errors import SetupError
from nixl_connector.handoff import wire
from nixl_connector.handoff.data.io import TransportError
from nixl_connector.handoff.data.polling import MIN_POLL_S
from nixl_connector.testing.shapes import Attention, Deployment, build
from nixl_connector.tools.channel import Channel, NoAnswer
from nixl_connector.tools.doctor import peers
from nixl_connector.tools.doctor.links import OUTCOME_PREFIX, Outcome, Trial
from nixl_connector.transport.worker import probe
from nixl_connector.transport.worker.device import Device
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from nixl_connector.transport.worker.staging import Staging
from nixl_connector.trust import Address, Trust
from nixl_connector.values import MIB

T = TypeVar("T")
STAGING_BYTES = 128 * MIB  # The least that gives slots of full size.


def run(trial: Trial) -> Outcome:
    os.environ |= trial.environ
    settings = read_settings(trial.config | {"staging_bytes": STAGING_BYTES})
    device = Device(torch.device("cuda", 0) if trial.device == "cuda" else torch.device("cpu"))
    device.select()
    agent, (geometry,) = NixlAgent(settings), build([Attention()], Deployment())
    try:
        regions = [
            torch.zeros(nbytes, dtype=torch.uint8, device=device.torch) for nbytes in geometry.region_bytes
        ]
        staging = Staging(agent, device, geometry, regions, settings, receives=False)
        with Channel(Trust(trial.secrets)) as channel:
            engine = peers.inquire(channel, trial.peer).info
            # One worker at a time: all at once would share this process's one adapter.
            welcomes = {
                number: _pair(channel, trial.peer, engine, replace(staging.info, geometry=rank.geometry))
                for number, rank in enumerate(engine.ranks)
                if rank.geometry.fields
            }
        # Only the writer chooses a transport, so write back: to the slot that is there for probes.
        theirs = next(iter(welcomes.values())).info.ranks[0]
        back = probe.Probe(agent, staging.info, agent.connect(theirs.agent, theirs.beacon), theirs)
        _finish(back.connect())
        rates = {number: welcome.cost.bytes_per_s for number, welcome in welcomes.items()}
        return Outcome(
            rates, _finish(back.measure()).bytes_per_s, on_gpu=staging.info.staging.gpu is not None
        )
    finally:
        agent.close()
        device.free_all()


def _pair(channel: Channel, address: Address, theirs: wire.EngineInfo, ours: wire.RankInfo) -> wire.Welcome:
    """Poses as a worker with the peer's own geometry but no cache, so that only the probe can be written."""
    session = secrets.token_hex(12)
    info = wire.EngineInfo(session, theirs.fingerprint, (replace(ours, cache=()),))
    answer = peers.ask(channel, address, wire.Hello(session, wire.VERSIONS, info), 3 * probe.TIMEOUT_S)
    if not isinstance(answer, wire.Welcome):
        raise TransportError(answer.detail if isinstance(answer, wire.Refusal) else "it did not pair")
    channel.send(address, wire.encode(wire.Bye(session)))
    return answer


def _finish(task: Generator[None, None, T]) -> T:
    try:
        while True:
            next(task)
            time.sleep(MIN_POLL_S)
    except StopIteration as end:
        result: T = end.value
        return result


def main() -> None:
    for trial in msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Trial]):
        try:
            outcome = run(trial)
        except (SetupError, TransportError, NoAnswer) as error:
            outcome = Outcome(error=str(error))
        print(f"\n{OUTCOME_PREFIX}{msgspec.json.encode(outcome).decode()}", flush=True)


if __name__ == "__main__":
    main()
