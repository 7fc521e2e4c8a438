"""Puts the standard library's clocks, threads and ways to wait on the model's clock.

A thread that waited in any other way would stop all of them, since only one runs at a time.
"""

import _thread
import ctypes
import math
import os
import queue
import select
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nixl_connector.tools.bench.fabric.model.clock import Clock, Process, Strand

T = TypeVar("T")
_PR_GET_TIMERSLACK = 30
_libc = ctypes.PyDLL(None)
_EPOLL_RESOLUTION_S = 0.001
_real_epoll, _real_eventfd_write = select.epoll, os.eventfd_write
_real_start = threading.Thread.start


def replace(owner: Any, **members: Any) -> None:
    for name, member in members.items():
        getattr(owner, name)  # Fails if the name has gone, where setting it would quietly do nothing.
        setattr(owner, name, member)


class Waiting:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._sleepers: defaultdict[object, list[Strand]] = defaultdict(list)  # By what they wait for.
        self._ended: set[threading.Thread] = set()
        self._epolls: dict[int, _Epoll] = {}
        self._starting = False
        self.until = clock.modelled(self._until)
        self.signal = clock.modelled(self._signal)

    def install(self) -> None:
        modelled = self.clock.modelled
        now_s = modelled(self.clock.now_s)
        replace(time, monotonic=now_s, perf_counter=now_s, sleep=modelled(self._sleep))
        replace(threading, _time=now_s, _allocate_lock=self._new_lock, Lock=self._new_lock, _CRLock=None)
        replace(queue, time=now_s, SimpleQueue=vars(queue)["_PySimpleQueue"])
        replace(select, epoll=self._new_epoll)
        replace(os, eventfd_write=self._eventfd_write)
        replace(
            threading.Thread,
            start=modelled(lambda thread: self._start(thread, None)),
            join=lambda thread, timeout=None: self.until(lambda: thread in self._ended, [thread], timeout),
        )

    def start_process(self, process: Process, main: Callable[[], None]) -> None:
        thread = threading.Thread(target=main, name="main", daemon=True)
        self.clock.modelled(self._start)(thread, process)

    def make_readable(self, eventfd: int, when_s: float) -> None:
        _real_eventfd_write(eventfd, 1)
        self.signal_at(eventfd, when_s)

    def signal_at(self, subject: object, when_s: float) -> None:
        for strand in self._sleepers.get(subject, ()):
            self.clock.wake(strand, when_s + self.clock.wake_s)

    def _signal(self, subject: object) -> None:
        self.signal_at(subject, self.clock.now_s())

    def _until(self, look: Callable[[], T], subjects: Sequence[object], timeout_s: float | None) -> T:
        """Return what `look` finds, once that is anything. It looks whenever a subject is signalled."""
        strand = self.clock.current
        self.clock.catch_up()
        ends_s = math.inf if timeout_s is None else strand.now_s + timeout_s
        while not (found := look()) and strand.now_s < ends_s:
            for subject in subjects:
                self._sleepers[subject].append(strand)
            self.clock.sleep(None if timeout_s is None else ends_s - strand.now_s + _timer_slack_s())
            for subject in subjects:
                self._sleepers[subject].remove(strand)
                if not self._sleepers[subject]:
                    del self._sleepers[subject]
        return found

    def _sleep(self, seconds: float) -> None:
        self.clock.sleep(seconds + _timer_slack_s())

    def _eventfd_write(self, eventfd: int, value: int) -> None:
        _real_eventfd_write(eventfd, value)
        self.signal(eventfd)

    def ppoll(self, pollfd: Any, count: int, timespec: Any, signals: None) -> int:
        """The C library's call, for waiting on one epoll object."""
        epoll, at_once = self._epolls[pollfd[0]], (ctypes.c_long * 2)()

        def look() -> int:
            return int(_libc.ppoll(pollfd, count, at_once, signals))

        look()  # For its processor time.
        return self.until(look, tuple(epoll.descriptors), timespec[0] + timespec[1] / 1e9)

    def _new_epoll(self) -> "_Epoll":
        epoll = _Epoll(self)
        self._epolls[epoll.fileno()] = epoll
        return epoll

    def _new_lock(self) -> Any:
        return _thread.allocate_lock() if self._starting else _Lock(self)

    def _start(self, thread: threading.Thread, process: Process | None) -> None:
        strand, run = self.clock.add(thread.name, process), thread.run

        def body() -> None:
            try:
                run()
            finally:
                self._ended.add(thread)
                self.signal(thread)

        # The new thread says that it has started before it has a turn, so that takes real locks.
        self._starting = True
        try:
            replace(thread, run=lambda: self.clock.run(strand, body), _started=threading.Event())
            _real_start(thread)
        finally:
            self._starting = False


class _Lock:
    __slots__ = ("_held", "_waiting", "_wanted")

    def __init__(self, waiting: Waiting) -> None:
        self._waiting, self._held, self._wanted = waiting, False, False

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._held:
            if not blocking:
                return False
            self._wanted = True
            if not self._waiting.until(lambda: not self._held, [self], None if timeout < 0 else timeout):
                return False
        self._held = True
        return True

    def release(self, *_: object) -> None:
        self._held = False
        if self._wanted:
            self._waiting.signal(self)

    def locked(self) -> bool:
        return self._held

    __enter__, __exit__ = acquire, release


class _Epoll:
    def __init__(self, waiting: Waiting) -> None:
        self._waiting, self._real = waiting, _real_epoll()
        self.descriptors: list[int] = []
        self.fileno, self.close = self._real.fileno, self._real.close

    def register(self, file: Any, events: int) -> None:
        self._real.register(file, events)
        self.descriptors.append(file if isinstance(file, int) else file.fileno())

    def unregister(self, descriptor: int) -> None:
        self._real.unregister(descriptor)
        self.descriptors.remove(descriptor)

    def poll(self, timeout_s: float | None = None) -> list[tuple[int, int]]:
        self._real.poll(0)  # For its processor time.
        if timeout_s is not None:
            timeout_s = math.ceil(timeout_s / _EPOLL_RESOLUTION_S) * _EPOLL_RESOLUTION_S
        return self._waiting.until(lambda: self._real.poll(0), tuple(self.descriptors), timeout_s)


def _timer_slack_s() -> float:
    """How late Linux ends the calling thread's timed waits. A thread may have changed that."""
    return float(_libc.prctl(_PR_GET_TIMERSLACK, 0, 0, 0, 0)) / 1e9
