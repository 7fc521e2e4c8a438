"""Which of a step's layers go out together, while later ones are still being computed.

The step's own fence *seals* it: that covers every layer, and no load ends without it. So a layer that is
never reported here only goes out later.
"""

from collections.abc import Iterable
from math import isqrt

from nixl_connector.handoff import orders

MAX_GROUPS = 16
GROUP_S = 0.0005  # About what one more group costs each engine, in messages and planning.


def count_groups(wire_s: float) -> int:
    """How many groups to make of KV that takes the link this long.

    The client waits for the last group, and the engines pay for each, so the best number is a square root.
    As a power of two, it lets the requests of a step share their boundaries.
    """
    best = min(max(isqrt(int(wire_s / GROUP_S)), 1), MAX_GROUPS)
    return 1 << best.bit_length() - 1


class LayerGroups:
    """Follows one worker's forward passes, and says when a group of layers is complete."""

    def __init__(self, layers: Iterable[str]) -> None:
        self._followed = set(layers)
        self._expected = len(self._followed)  # As many as the last forward pass had, once there has been one.
        self._fences: dict[int, list[int]] = {}  # Of the step under way, by their number of groups.
        self._written: list[str] = []
        self._reported: dict[int, int] = {}  # How many of those, by the number of groups.
        self._is_open = False

    def begin_step(self, groups_by_fence: Iterable[tuple[int, int]]) -> None:
        self.seal()
        for fence, groups in groups_by_fence:
            if groups > 1:
                self._fences.setdefault(groups, []).append(fence)
        self._reported = dict.fromkeys(self._fences, 0)
        self._is_open = True

    def note_written(self, layer: str) -> list[orders.Report]:
        """The layer's KV is queued on the device. Returns what to report once the device has got that far."""
        if not self._fences or layer not in self._followed:
            return []
        if layer in self._written:  # As with micro-batches, so the first time did not cover all the tokens.
            self._followed.remove(layer)
            self._reported.clear()
            return [orders.LayersRewritten(tuple(fences)) for fences in self._fences.values()]
        if not self._is_open:
            return []
        self._written.append(layer)
        count = len(self._written)
        reports: list[orders.Report] = []
        for groups, first in self._reported.items():
            if count * groups // self._expected > (count - 1) * groups // self._expected:
                reports.append(orders.LayersPassed(tuple(self._fences[groups]), tuple(self._written[first:])))
                self._reported[groups] = count
        return reports

    def end_forward(self) -> None:
        """Whatever follows the model itself, such as a drafter, is left to the seal."""
        self._is_open = False

    def seal(self) -> None:
        self._expected = len(self._written) or self._expected
        self._fences, self._written = {}, []
