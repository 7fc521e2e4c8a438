"""Runs real threads one at a time, each on a clock of its own, as if each had a core.

A thread's clock advances by the processor time that its real code takes, and by what the model charges for
the calls that it stands in for. The thread whose clock is furthest behind runs next. So any number of
processes fit in this one, and other work on the machine hardly shows in the result.
"""

import _thread
import functools
import heapq
import itertools
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.model.gil import Rival

P = ParamSpec("P")
T = TypeVar("T")
US = 1e-6
_CALIBRATION_CALLS = 200


@dataclass(eq=False)
class Process:
    """A modelled process: a GIL, and the threads that share it."""

    name: str
    rival: Rival | None = None
    holder: "Strand | None" = None
    free_since_s: float = 0.0
    waiting: deque[tuple["Strand", float]] = field(default_factory=deque)  # With when each asked.
    own_globals: list[Any] | None = None


class Strand:
    """A real thread's place in the model."""

    def __init__(self, name: str, process: Process, now_s: float, *, is_main: bool) -> None:
        self.name, self.process, self.now_s = name, process, now_s
        # The rival stands for the process's main thread at other work, so that thread never waits for it.
        self.is_main = is_main
        self.python_s = self.native_s = self.gil_wait_s = 0.0
        self.in_model = True  # The model's own processor time is charged to nobody.
        self.left_model_at_s = 0.0  # On the thread's processor clock.
        self.released_s = 0.0  # In short calls, since it last lost the GIL.
        self.is_asleep = True
        self.sleep_number = 0  # So that what was meant to end an earlier sleep ends no later one.
        self.turn = _thread.allocate_lock()
        self.turn.acquire()


class Clock:
    """`process_globals` are (module, name) pairs of which each process's main thread has its own value."""

    def __init__(self, constants: Constants, process_globals: Sequence[tuple[Any, str]] = ()) -> None:
        self.wake_s = constants.wake_us * US
        self._factor = constants.python_time_factor
        self._globals = process_globals
        self._first_globals = [getattr(module, name) for module, name in process_globals]
        self._events: list[tuple[float, int, Callable[[float], Strand | None]]] = []
        self._numbers = itertools.count()
        # The thread that makes the clock directs the run, which takes no modelled time.
        self.current = Strand("director", Process("director"), time.monotonic(), is_main=True)
        self.current.process.holder, self.current.is_asleep = self.current, False
        self._globals_of = self.current.process
        self.strands = [self.current]
        self._overhead_s = 0.0
        self._overhead_s = self._measure_overhead_s()

    def modelled(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wrap a stand-in, so that its caller's clock is right on entry and stands still inside."""

        @functools.wraps(function)
        def stand_in(*args: P.args, **kwargs: P.kwargs) -> T:
            strand = self.current
            if strand.in_model:
                return function(*args, **kwargs)
            ran_s = (time.thread_time() - strand.left_model_at_s - self._overhead_s) * self._factor
            strand.in_model = True
            if ran_s > 0:
                strand.now_s += ran_s
                strand.python_s += ran_s
            try:
                return function(*args, **kwargs)
            finally:
                strand.in_model = False
                strand.left_model_at_s = time.thread_time()

        return stand_in

    # The rest is for stand-ins, and acts for the thread that calls it.

    def now_s(self) -> float:
        return self.current.now_s

    def at(self, when_s: float, action: Callable[[float], Strand | None]) -> None:
        """Call `action` with the time once every thread has got that far. It may return a thread to run."""
        heapq.heappush(self._events, (when_s, next(self._numbers), action))

    def hold(self, seconds: float) -> None:
        """Spend time in a call that keeps the GIL."""
        self.current.now_s += seconds
        self.current.python_s += seconds

    def release(self, seconds: float) -> None:
        """Spend time in a call that lets the GIL go.

        A waiting thread has to wake before it can take the GIL, so a call shorter than that loses it only
        now and then: here, once in every `wake_s` of such calls.
        """
        strand = self.current
        strand.native_s += seconds
        strand.released_s += seconds
        if strand.released_s < self.wake_s:
            strand.now_s += seconds
        else:
            self.sleep(seconds)

    def catch_up(self) -> None:
        """Let all that happens before this thread's present happen. Call it before reading others' state."""
        self._catch_up()
        strand = self.current
        if (waiting := strand.process.waiting) and strand.now_s > waiting[0][1] + sys.getswitchinterval():
            self.sleep(0)

    def sleep(self, seconds: float | None) -> None:
        """Wait without the GIL until `wake`, or for `seconds`."""
        strand = self.current
        self._catch_up()
        strand.released_s, strand.is_asleep = 0.0, True
        self._drop_gil(strand)
        if seconds is not None:
            self.wake(strand, strand.now_s + seconds)
        self._pass_turn()

    def wake(self, strand: Strand, when_s: float) -> None:
        """End the sleep that `strand` is in, if it is in one."""
        if strand.is_asleep:
            self.at(when_s, functools.partial(self._end_sleep, strand, strand.sleep_number))

    def add(self, name: str, process: Process | None = None) -> Strand:
        """Make room for a new thread: the main one of `process`, or else another of the caller's process."""
        strand = Strand(name, process or self.current.process, self.now_s(), is_main=process is not None)
        self.strands.append(strand)
        self.wake(strand, strand.now_s + self.wake_s)
        return strand

    def run(self, strand: Strand, body: Callable[[], None]) -> None:
        """The whole life of a thread that was added."""
        strand.turn.acquire()
        strand.in_model, strand.left_model_at_s = False, time.thread_time()
        try:
            body()
        finally:
            strand.in_model = True
            self._catch_up()
            self._drop_gil(strand)
            self._next().turn.release()

    def _catch_up(self) -> None:
        strand = self.current
        if self._events and self._events[0][0] < strand.now_s:
            self.at(strand.now_s, lambda _: strand)
            self._pass_turn()

    def _drop_gil(self, strand: Strand) -> None:
        process = strand.process
        process.holder, process.free_since_s = None, strand.now_s
        if process.waiting:
            heir, asked_s = process.waiting.popleft()
            process.holder = heir
            self.at(strand.now_s + self.wake_s, functools.partial(self._resume, heir, asked_s))

    def _end_sleep(self, strand: Strand, sleep_number: int, now_s: float) -> Strand | None:
        if strand.sleep_number != sleep_number:
            return None
        strand.sleep_number += 1
        strand.is_asleep = False
        process = strand.process
        if process.holder is None and process.rival is not None and not strand.is_main:
            free_at_s = process.rival.lets_go_at(now_s, process.free_since_s)
            if free_at_s > now_s:
                self.at(free_at_s, functools.partial(self._take_gil, strand, now_s))
                return None
        return self._take_gil(strand, now_s, now_s)

    def _take_gil(self, strand: Strand, asked_s: float, now_s: float) -> Strand | None:
        if strand.process.holder is not None:
            strand.process.waiting.append((strand, asked_s))
            return None
        strand.process.holder = strand
        return self._resume(strand, asked_s, now_s)

    def _resume(self, strand: Strand, asked_s: float, now_s: float) -> Strand:
        strand.gil_wait_s += now_s - asked_s
        strand.now_s = max(strand.now_s, now_s)
        return strand

    def _pass_turn(self) -> None:
        strand = self.current
        if (successor := self._next()) is not strand:
            successor.turn.release()
            strand.turn.acquire()

    def _next(self) -> Strand:
        """There always is one, as the director never waits without a deadline."""
        strand = None
        while strand is None:
            when_s, _, action = heapq.heappop(self._events)
            strand = action(when_s)
        if strand.is_main and strand.process is not self._globals_of:
            self._globals_of.own_globals = [getattr(module, name) for module, name in self._globals]
            self._globals_of = strand.process
            values = strand.process.own_globals or self._first_globals
            for (module, name), value in zip(self._globals, values, strict=True):
                setattr(module, name, value)
        self.current = strand
        return strand

    def _measure_overhead_s(self) -> float:
        """What a thread would be charged between two stand-ins with no code between them."""
        strand, nothing, charges_s = self.current, self.modelled(lambda: None), []
        factor, now_s, self._factor = self._factor, strand.now_s, 1
        strand.in_model, strand.left_model_at_s = False, time.thread_time()
        for _ in range(_CALIBRATION_CALLS):
            strand.python_s = 0
            nothing()
            charges_s.append(strand.python_s)
        strand.in_model, strand.now_s, self._factor = True, now_s, factor
        return statistics.median(charges_s)
