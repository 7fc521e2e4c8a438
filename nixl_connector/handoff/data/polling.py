"""When to look again. Neither NIXL nor CUDA signals a completion, and each look takes the model's GIL."""

MIN_POLL_S = 30e-6
MAX_POLL_S = 0.001
LATE_SHARE = 1 / 8  # The interval, as a share of how overdue something is.
SETTLED_S = MAX_POLL_S / LATE_SHARE  # From when on that interval is at its longest.
SLOW_POLL_S = 0.004
STALLED_S = 5.0
STALLED_POLL_S = 0.02


def poll_s(due_in_s: float, most_s: float = MAX_POLL_S) -> float:
    """The pause before the next look, for work that should last `due_in_s` longer. It may be overdue.

    Halving the time that is left costs few looks while the link is busy, and ends before it runs dry.
    """
    if due_in_s < -STALLED_S:
        return STALLED_POLL_S
    return min(max(due_in_s / 2, -due_in_s * LATE_SHARE, MIN_POLL_S), most_s)


def write_poll_s(due_in_s: float, most_s: float = MAX_POLL_S) -> float:
    """The same for writes. Where they take tens of milliseconds, a few more cost less than the looks do."""
    return poll_s(due_in_s, max(most_s, min(abs(due_in_s) * LATE_SHARE, SLOW_POLL_S)))
