"""Stand-ins for torch's CUDA streams and events, which run their work as late as CUDA allows.

Nothing runs until somebody waits for it. So a missing wait gives wrong bytes every time, on any host.
"""

import os
import threading
import weakref
from collections import deque

import torch

from tests.with_nixl.cuda import driver

DEVICES = 2
# "default" or "side": events on streams of that kind pass at once, with their work not done.
LIE_VARIABLE = "STAND_IN_EVENTS_LIE"
_streams = weakref.WeakSet()
_lock = threading.RLock()


class Stream:
    def __init__(self, device, priority=0, kind="side"):
        self.device, self.kind = device, kind
        self.queued = 0
        self._jobs = deque()
        with _lock:
            _streams.add(self)

    def put(self, job):
        with _lock:
            self._jobs.append(job)
            self.queued += 1

    def run_until(self, position):
        with _lock, torch.inference_mode(), torch._C.DisableTorchFunctionSubclass():
            while self.queued - len(self._jobs) < position:
                self._jobs.popleft()()

    def synchronize(self):
        self.run_until(self.queued)


class Event:
    def record(self, stream):
        self._stream, self._position, self._was_asked = stream, stream.queued, False

    def query(self):
        if os.environ.get(LIE_VARIABLE) == self._stream.kind:
            return True
        if not self._was_asked:
            self._was_asked = True
            return False
        self._stream.run_until(self._position)
        return True


class _Current(threading.local):
    def __init__(self):
        self.streams = list(_defaults)


_defaults = [Stream(torch.device("cuda", index), kind="default") for index in range(DEVICES)]
_current = _Current()


def set_device(device):
    driver.load().stand_in_set_device(device.index)


def set_stream(stream):
    _current.streams[stream.device.index] = stream


def current_stream(device):
    return _current.streams[device.index]


def synchronize(device):
    with _lock:
        for stream in list(_streams):
            if stream.device == device:
                stream.synchronize()
    driver.load().cuCtxSynchronize()
