"""P or D as modelled processes: a harness, run by the loop of a served engine."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nixl_connector.testing.harness.engine import Harness
from nixl_connector.testing.harness.executor import HarnessExecutor
from nixl_connector.testing.harness.options import IDLE_STEP_SLEEP_S, HarnessOptions
from nixl_connector.tools.bench.fabric.model.clock import US, Process, Strand
from nixl_connector.tools.bench.fabric.model.gil import Burst, Rival
from nixl_connector.tools.bench.fabric.model.machines import Machines
from nixl_connector.tools.bench.fabric.ranks import Mailbox, RankExecutor
from nixl_connector.tools.bench.fabric.records import ThreadTime
from nixl_connector.tools.bench.hook_timer import wrap_hooks

START_TIMEOUT_S = 600
# Empty steps this far from the end of any transfer can find nothing, and are left out to save real time.
QUIET_S = 0.01
MAX_SKIP_S = 0.5  # So that heartbeats still go out.
GIL_SWITCH_S = 0.005  # After this long, CPython takes the GIL from a thread that never lets go.
# The threads on the scheduler's side. They need names only because with one rank it shares its process.
SCHEDULER_THREADS = ("nixl-control", "nixl_handshake_listener")
HOOKS = "hooks"


class Engine:
    def __init__(self, machines: Machines, name: str, options: HarnessOptions) -> None:
        self._machines, self._clock = machines, machines.clock
        constants = machines.constants
        step_s, scheduler_s = constants.step_ms / 1e3, constants.scheduler_python_ms / 1e3
        scheduling = Burst(0, scheduler_s, GIL_SWITCH_S)
        forward = Burst(scheduler_s, constants.model_python_ms / 1e3, constants.model_gil_hold_us * US)
        if options.tp == 1:  # vLLM then runs the worker in the scheduler's process, on the same thread.
            self._core = Process(name, Rival(step_s, [scheduling, forward]))
            self.ranks = [self._core]
            executor: Callable[..., HarnessExecutor] = HarnessExecutor
        else:
            self._core = Process(name, Rival(step_s, [scheduling]))
            self.ranks = [Process(f"{name} rank {n}", Rival(step_s, [forward])) for n in range(options.tp)]
            executor = partial(RankExecutor, machines.waiting, self.ranks)
        self._calls: deque[Callable[[], None]] = deque()
        self._awaited: Callable[[], object] | None = None
        self._answers = Mailbox(machines.waiting)
        self._in_hooks_s: dict[tuple[Process, bool], list[float]] = {}
        machines.waiting.start_process(self._core, lambda: self._main(options, executor))
        self.harness: Harness = self._answers.get(START_TIMEOUT_S)
        self.harness.controls.write = self.harness.controls.check = False
        self._time_hooks(self._core, self.harness.connector, in_worker=False)
        for process, worker in zip(self.ranks, self.harness.workers, strict=True):
            self._time_hooks(process, worker.connector, in_worker=True)

    def run(self, start: Callable[[], object], until: Callable[[], object], timeout_s: float) -> list[float]:
        """Have the engine call `start` between steps. Returns when it did, and when `until` first held."""
        self.begin(start, until)
        return self.wait(timeout_s)

    def begin(self, start: Callable[[], object], until: Callable[[], object]) -> None:
        def begin() -> None:
            self._answers.put(time.monotonic())
            start()
            self._awaited = until

        self._clock.catch_up()
        self._calls.append(begin)
        self.harness.core.input_queue.put(None)

    def wait(self, timeout_s: float) -> list[float]:
        return [self._answers.get(timeout_s) for _ in range(2)]

    def set_phase(self, share_of_step: float) -> None:
        """Put the present this far into a step of the threads that compete for the GIL."""
        for process in self._core, *self.ranks:
            assert process.rival is not None
            process.rival.origin_s = self._clock.now_s() - share_of_step * process.rival.step_s

    def take_times(self) -> Iterator[tuple[Process, ThreadTime]]:
        """What the connector has cost each thread since the last call."""
        for (process, in_worker), totals_s in self._in_hooks_s.items():
            yield process, ThreadTime(process.name, HOOKS, in_worker, *totals_s)
            totals_s[:] = 0, 0, 0
        for strand in self._clock.strands:
            if not strand.is_main and strand.process in (self._core, *self.ranks) and strand.python_s:
                in_worker = strand.process in self.ranks and strand.name not in SCHEDULER_THREADS
                yield strand.process, ThreadTime(strand.process.name, strand.name, in_worker, *_spent(strand))
                strand.python_s = strand.native_s = strand.gil_wait_s = 0

    def _main(self, options: HarnessOptions, executor: Callable[..., HarnessExecutor]) -> None:
        try:
            harness = Harness(options, executor)
            self._answers.put(harness)
            while True:
                self._turn(harness)
        except Exception as error:
            self._answers.put(error)

    def _turn(self, harness: Harness) -> None:
        if not harness.has_work:
            harness.core.input_queue.get()
        harness.take_input()
        while self._calls:
            self._calls.popleft()()
        ran_forward = harness.step()
        if self._awaited is not None and self._awaited():
            self._awaited = None
            self._answers.put(time.monotonic())
        if not ran_forward and harness.has_work:
            time.sleep(self._clock.modelled(self._pause_s)())

    def _pause_s(self) -> float:
        if self.harness.options.connector == "ours":  # Its transfers are not driven by steps.
            return IDLE_STEP_SLEEP_S
        self._clock.catch_up()
        now_s = self._clock.now_s()
        ends_s = self._machines.wire.next_end_s(now_s - QUIET_S) or now_s
        return max(IDLE_STEP_SLEEP_S, min(ends_s - now_s - QUIET_S, MAX_SKIP_S))

    def _time_hooks(self, process: Process, connector: Any, *, in_worker: bool) -> None:
        totals_s = self._in_hooks_s[process, in_worker] = [0.0, 0.0, 0.0]
        depth = 0

        @self._clock.modelled
        def count(step: int) -> None:
            nonlocal depth
            depth += step
            if depth == max(step, 0):  # Only the outermost hook counts, as hooks call each other.
                for index, spent_s in enumerate(_spent(self._clock.current)):
                    totals_s[index] -= step * spent_s

        def timed(hook: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                if not self._clock.current.is_main:  # That thread's whole time is counted already.
                    return hook(*args, **kwargs)
                count(1)
                try:
                    return hook(*args, **kwargs)
                finally:
                    count(-1)

            return call

        wrap_hooks(connector, timed)


def _spent(strand: Strand) -> tuple[float, float, float]:
    return strand.python_s, strand.native_s, strand.gil_wait_s
