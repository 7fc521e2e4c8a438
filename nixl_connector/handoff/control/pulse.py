"""Whether our own engine is getting on with its work.

The control thread runs on while the engine is paused or stuck in a step. Without this it would go on keeping
peers' memory for requests that do not move, and blame the peers for the delay.
"""

PAUSE_S = 2.0  # A shorter pause is sat out like a step.
CATCH_UP_S = 5.0  # For an engine that has stalled to read the requests that piled up meanwhile.
_NEVER = float("-inf")


class Pulse:
    def __init__(self) -> None:
        self._paused_since: float | None = None
        # Since when each has had work and given no sign of life.
        self._scheduler_since: float | None = None
        self._workers_since: float | None = None
        self._stalled_at = _NEVER
        self.frozen_s = 0.0  # How far the control thread's clock, which stops with it, is behind the others'.

    @property
    def is_paused(self) -> bool:
        return self._paused_since is not None

    def pause(self, is_paused: bool, now: float) -> None:
        self._paused_since = now if is_paused else None

    def hear_scheduler(self) -> None:
        self._scheduler_since = None

    def hear_workers(self) -> None:
        self._workers_since = None

    def expect(self, now: float, *, scheduler: bool, workers: bool) -> None:
        """Say which have work. Only its own sign of life excuses one, even if the work is given up."""
        if scheduler and self._scheduler_since is None and not self.is_paused:
            self._scheduler_since = now
        if workers and self._workers_since is None:
            self._workers_since = now

    def step_s(self, now: float) -> float:
        """How long the step under way has lasted. It is 0 for an engine that is idle or paused."""
        return now - min(
            (at for at in (self._scheduler_since, self._workers_since) if at is not None), default=now
        )

    def is_long_paused(self, now: float) -> bool:
        return self._paused_since is not None and now >= self._paused_since + PAUSE_S

    def note_frozen(self, frozen_s: float) -> None:
        self.frozen_s += frozen_s

    def note_stall(self, now: float) -> None:
        self._stalled_at = now

    def has_delayed(self, asked_at: float) -> bool:
        """Whether an ask of that time may have been held up by a stall."""
        return asked_at <= self._stalled_at + CATCH_UP_S
