"""How long this engine takes to compute a token, going by the fences of its last prefill steps."""

import statistics
from collections import deque

MIN_STEP_TOKENS = 256  # A smaller step lasts about as long as any, whatever its tokens.
MAX_STEPS = 15


class PrefillRate:
    def __init__(self) -> None:
        self.token_s = 0.0  # 0 until it has been measured.
        self._samples: deque[float] = deque(maxlen=MAX_STEPS)
        self._ended_at = float("-inf")

    def note_step(self, tokens: int, scheduled_at: float, now: float) -> None:
        """A step has ended. It may have been scheduled while the one before it still ran."""
        began_at, self._ended_at = max(scheduled_at, self._ended_at), now
        if tokens >= MIN_STEP_TOKENS:
            self._samples.append((now - began_at) / tokens)
            self.token_s = statistics.median(self._samples)
