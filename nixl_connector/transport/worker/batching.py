"""NIXL's batched copies: between the GPUs of one host, CUDA 13 can copy all the runs of a write in one call.

NIXL switches them on for a whole agent, and then fails every write that UCX would have had to emulate, as
from a GPU over TCP. So a second agent has them, and takes only the links that have passed a trial.
"""

import os
import re
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

import numpy as np

from nixl_connector.config import Settings
from nixl_connector.errors import SetupError
from nixl_connector.handoff.data.io import Peer, TransportError
from nixl_connector.handoff.wire import Area, RankInfo
from nixl_connector.layout.extents import Runs
from nixl_connector.log import log
from nixl_connector.transport.worker.nixl_agent import Memory, NixlAgent, load_nixl, starting
from nixl_connector.transport.worker.probe import TIMEOUT_S, Probe
from nixl_connector.transport.worker.second_agent import WithSecondAgent

VARIABLE = "NIXL_UCX_SGL_ENABLE"
LEAST_CUDA = 13
LEAST_NIXL = (1, 5)


def may_batch() -> bool:
    """Whether this NIXL and the CUDA that it is built for have them, and the operator has left it to us."""
    build = re.match(r"nixl_cu(\d+)", getattr(load_nixl(), "__name__", ""))
    if build is None or int(build[1]) < LEAST_CUDA or VARIABLE in os.environ:
        return False
    with suppress(metadata.PackageNotFoundError):  # A build from source may not say which release it is.
        return tuple(map(int, re.findall(r"\d+", metadata.version(build[0]))[:2])) >= LEAST_NIXL
    return True


class BatchingAgent(WithSecondAgent):
    def __init__(self, settings: Settings) -> None:
        # Adding or removing a variable while the engine serves could crash another thread's `getenv`, but
        # changing one cannot. `putenv` leaves `os.environ` as the operator set it.
        with starting:
            os.putenv(VARIABLE, "false")
        super().__init__(settings)

    def try_batches(self, own: RankInfo, peer: Peer) -> Generator[None, None, None]:
        """Batch the writes to this connected peer, if all our GPU memory can reach all of theirs that way."""
        sides = [(*rank.cache, rank.staging) for rank in (own, peer.info)]
        if not self._may_use_second(peer.name) or any(area.gpu is None for side in sides for area in side):
            return
        try:
            second = self._connect_second(peer.name, on_gpu=True)
            yield from _write_nothing(second, peer.name, *sides)
            yield from Probe(second, own, *peer).connect()  # The empty runs did not reach the driver.
        except (SetupError, TransportError) as error:
            self.second_peers.discard(peer.name)
            log.info(
                "A link on this host goes without batched copies, which need cuda_ipc. Their trial failed "
                "(%s), so an error from UCX or NIXL just above is harmless.",
                error,
            )
        else:
            if peer.name in self._second_users:  # It may have been disconnected meanwhile.
                self.second_peers.add(peer.name)
                log.info("A link on this host uses batched copies. %s=false turns them off.", VARIABLE)

    def write(
        self, peer: str, local: Memory, source: Runs, remote: Memory, target: Runs, notification: bytes = b""
    ) -> tuple[int, int]:
        if local.gpu is not None and remote.gpu is not None and (second := self._second_for(peer)):
            return second.write(peer, local, source, remote, target, notification)
        return super().write(peer, local, source, remote, target, notification)

    def _start_second(self) -> NixlAgent:
        params = self._settings.ucx_backend_params
        # So the network adapters do not register the cache a second time, and only cuda_ipc passes the trial.
        config = ",".join(filter(None, (params.get("engine_config"), "IB_GPU_DIRECT_RDMA=n")))
        params = {**params, "engine_config": config}
        settings = replace(self._settings, num_threads=0, ucx_backend_params=params)
        with starting:
            os.putenv(VARIABLE, "true")
            try:
                return NixlAgent(settings)
            finally:
                os.putenv(VARIABLE, "false")


def _write_nothing(
    agent: NixlAgent, peer: str, ours: Sequence[Area], theirs: Sequence[Area]
) -> Generator[None, None, None]:
    """One empty run in each area. UCX checks it as it would a real write, and the peer's cache is safe."""
    empty = np.zeros(max(len(ours), len(theirs)), np.int64)
    source, target = (Runs(np.arange(len(empty)) % len(areas), empty, empty) for areas in (ours, theirs))
    transfer, _ = agent.write(peer, Memory.of(ours), source, Memory.of(theirs), target)
    deadline = time.monotonic() + TIMEOUT_S
    while not agent.is_done(transfer):
        if time.monotonic() > deadline:
            agent.release(transfer)
            raise TransportError(f"no answer within {TIMEOUT_S:g} s")
        yield
