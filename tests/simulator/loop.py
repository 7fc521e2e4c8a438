"""Threads, sockets and transfers are all queues here. A step serves one item of one, chosen at random."""

import re
from collections import deque

NEVER = float("inf")
SLOW_SHARE = 0.2  # Of the queues. Without some that lag far behind, most races would never be lost.
SLOW_SPEED = 0.08
_NOISE = re.compile(r"functools\.partial|<bound method | of <[^>]*>>| at 0x\w+|(?<=token_ids=)\([^)]*\)")


class Gate:
    """Holds up the queues behind it: a frozen process, a cut link, a delay."""

    __slots__ = ("closed_until",)

    def __init__(self, closed_until=0.0):
        self.closed_until = closed_until


class Queue:
    __slots__ = ("gates", "handle", "is_listed", "is_slow", "items", "loop", "name")

    def __init__(self, loop, name, handle, *gates):
        self.loop, self.name, self.handle, self.gates = loop, name, handle, gates
        self.items = deque()
        self.is_listed = False
        self.is_slow = loop.random() < SLOW_SHARE

    def put(self, item):
        self.items.append(item)
        if not self.is_listed:
            self.is_listed = True
            self.loop.ready.append(self)

    def ring(self, why):
        """Like `put`, but calls that come before the queue is served count as one."""
        if not self.items:
            self.put(why)


class Loop:
    def __init__(self, rng, trace=None):
        self.rng, self.random, self.trace = rng, rng.random, trace
        self.now = 0.0
        self.steps = 0
        self.ready = []
        self._parked = []

    def pick(self, options):
        return options[int(self.random() * len(options))]

    def note(self, who, what):
        if self.trace is not None:
            self.trace(_NOISE.sub("", f"{self.now:7.2f} {who}: {what}"))

    def step(self):
        """Returns False if nothing can happen until time passes."""
        ready = self.ready
        while ready:
            index = int(self.random() * len(ready))
            queue = ready[index]
            if queue.is_slow and len(ready) > 1 and self.random() > SLOW_SPEED:
                continue
            for gate in queue.gates:
                if gate.closed_until > self.now:
                    self._parked.append(ready.pop(index))
                    break
            else:
                item = queue.items.popleft()
                if not queue.items:
                    ready.pop(index).is_listed = False
                self.steps += 1
                if self.trace is not None:
                    self.note(queue.name, item)
                queue.handle(item)
                return True
        return False

    def advance(self, seconds):
        self.now += seconds
        self.ready += [queue for queue in self._parked if all(g.closed_until < NEVER for g in queue.gates)]
        self._parked = []

    @property
    def is_held_up(self):
        return bool(self._parked)
