"""Plain NIXL writes, with no connector around them."""

import time
from statistics import median

import numpy as np
import torch
from msgspec import Struct

from nixl_connector.config import Settings
from nixl_connector.handoff.wire import Area
from nixl_connector.layout.extents import Runs
from nixl_connector.tools.rpc import RemoteError
from nixl_connector.tools.speedtest.pages import Pages
from nixl_connector.transport.worker.nixl_agent import Memory, NixlAgent

BUDGET_S = 5  # After this nothing is repeated any more, so that a slow link does not take an hour.
WRITE_TIMEOUT_S = 90  # Below that of a call, so that the caller hears the cause.


class Door(Struct, frozen=True):
    """What a writer has to know of its target."""

    metadata: bytes
    area: Area


class WriteTime(Struct, frozen=True):
    post_s: float  # Building the descriptors and posting them.
    total_s: float  # From the same start until NIXL says that the write is done.
    descriptors: int


class PlainAgent:
    def __init__(self, memory: torch.Tensor) -> None:
        self._agent = NixlAgent(Settings())
        self.close = self._agent.close
        try:
            (area,) = self._agent.register([memory])
        except BaseException:
            self.close()
            raise
        self._local = Memory.of([area])
        self.door = Door(self._agent.metadata(), area)

    def connect(self, door: Door) -> None:
        self._peer, self._remote = self._agent.connect(door.metadata), Memory.of([door.area])

    def time_writes(self, source: Pages, target: Pages, repeats: int) -> WriteTime:
        """Make the same write several times, back to back, and return the medians."""
        deadline = time.monotonic() + BUDGET_S
        runs = [self._write(source, target)]
        while len(runs) < repeats and time.monotonic() < deadline:
            runs.append(self._write(source, target))
        post_s, total_s = median(run.post_s for run in runs), median(run.total_s for run in runs)
        return WriteTime(post_s, total_s, runs[0].descriptors)

    def _write(self, source: Pages, target: Pages) -> WriteTime:
        whole = source == target == source.packed()
        started_at = time.perf_counter()
        runs = (Runs.single(0, 0, source.nbytes),) * 2 if whole else _runs(source, target)
        transfer, descriptors = self._agent.write(self._peer, self._local, runs[0], self._remote, runs[1])
        post_s = time.perf_counter() - started_at
        while not self._agent.is_done(transfer):
            if time.perf_counter() - started_at > WRITE_TIMEOUT_S:
                raise RemoteError(f"a write of {source.nbytes} bytes did not end in {WRITE_TIMEOUT_S} s")
        return WriteTime(post_s, time.perf_counter() - started_at, descriptors)


def _runs(source: Pages, target: Pages) -> tuple[Runs, Runs]:
    """A run for each page. Neighbours on both sides are merged, as NIXL does for prepared lists."""
    blocks = np.array([source.blocks, target.blocks], np.int64)
    firsts = np.append(0, (np.diff(blocks) != 1).any(axis=0).nonzero()[0] + 1)
    length = np.tile(np.diff(firsts, append=blocks.shape[1]) * source.page_bytes, source.layers)

    def place(pages: Pages, starts: np.ndarray[tuple[int], np.dtype[np.int64]]) -> Runs:
        page = np.arange(pages.layers)[:, None] * pages.num_blocks + starts
        return Runs(np.zeros_like(length), page.ravel() * pages.page_bytes, length)

    return place(source, blocks[0, firsts]), place(target, blocks[1, firsts])
