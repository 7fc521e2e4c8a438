"""What the model found, as it is written to JSON."""

import statistics

import msgspec

from nixl_connector.tools.bench.fabric.cells import FabricCell
from nixl_connector.tools.bench.fabric.constants import Constants


class ThreadTime(msgspec.Struct, frozen=True):
    """One thread's time for the connector in a wave. Of an engine's own threads, that in hooks alone."""

    process: str  # Such as "P" or "D rank 3".
    thread: str
    in_worker: bool  # Or on the scheduler's side. With one rank, both sides share a process.
    python_s: float  # With the GIL.
    native_s: float  # In modelled calls that release it.
    gil_wait_s: float


class Wave(msgspec.Struct, frozen=True):
    hand_off_s: float  # From the requests' arrival on D to the last of their first tokens.
    first_move_s: float  # From that arrival to the first kernel or post that moves KV.
    landed_s: float  # From that arrival until the last byte is in D's cache.
    worker_python_s_per_gib: float  # In the worker where that is most.
    scheduler_python_s: float  # On the scheduler's side of the engine where that is more.
    messages: int  # Between control threads, from the arrival until P has let go.
    transfers: int  # These three are over all ranks.
    descriptors: int
    kernels: int
    threads: list[ThreadTime]  # Of the schedulers, and of each engine's first rank.

    @property
    def transfer_s(self) -> float:
        return self.landed_s - self.first_move_s


class Link(msgspec.Struct, frozen=True):
    preset: str
    constants: Constants
    varied: str = ""  # The constant that differs from the run's, if any,
    factor: float = 1  # and by what factor.

    def __str__(self) -> str:
        return f"{self.preset}, {self.varied} x {self.factor:g}" if self.varied else self.preset


class Dispatch(msgspec.Struct, frozen=True):
    """Means over requests whose legs were sent in one way."""

    prefill_s: float  # From the request's arrival on P to its answer.
    copies_s: float  # Of our kernels meanwhile, on the busiest of P's GPUs.
    wait_s: float  # From then until D's first token.
    writes: float  # Over all ranks.


class FabricOverlap(msgspec.Struct, frozen=True):
    link: Link
    cell: FabricCell
    in_turn: Dispatch
    at_once: Dispatch

    @property
    def slowdown_percent(self) -> float:
        """Of the prefill, if every kernel of ours stops the model's."""
        return 100 * ((self.at_once.prefill_s + self.at_once.copies_s) / self.in_turn.prefill_s - 1)


class FabricTiming(msgspec.Struct, frozen=True):
    link: Link
    cell: FabricCell
    contender: str
    waves: list[Wave]

    def mean(self, measure: str) -> float:
        """The waves arrive at different points of a step, so a median would hide the busy part of it."""
        return statistics.fmean(getattr(wave, measure) for wave in self.waves)

    @property
    def wire_s(self) -> float:
        return self.cell.link_bytes / self.link.constants.link_bytes_per_s
