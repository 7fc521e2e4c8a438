"""The load that a serving engine puts on a process's GIL, worked out and not run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Burst(NamedTuple):
    """A stretch of each step in which one of the engine's threads wants the GIL."""

    start_s: float
    length_s: float
    hold_s: float  # It lets go this often.


@dataclass
class Rival:
    step_s: float
    bursts: Sequence[Burst]
    origin_s: float = 0.0  # When some step began.

    def lets_go_at(self, now_s: float, free_since_s: float) -> float:
        """When a thread that asks now gets the GIL, which no real thread has held since `free_since_s`."""
        step_began_s = now_s - (now_s - self.origin_s) % self.step_s
        for burst in self.bursts:
            start_s = step_began_s + burst.start_s
            if start_s <= now_s < start_s + burst.length_s:
                taken_s = max(start_s, free_since_s)
                holds = math.ceil((now_s - taken_s) / burst.hold_s)
                return max(now_s, min(taken_s + holds * burst.hold_s, start_s + burst.length_s))
        return now_s
