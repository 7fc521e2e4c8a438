"""Tells the control thread which blocks enter the prefix cache, so that it can serve them to peers.

An engine caches a block when it schedules the step that fills it. So each report waits for a fence.
"""

from collections.abc import Callable
from dataclasses import dataclass

from nixl_connector.handoff import commands
from nixl_connector.handoff.links import Links
from nixl_connector.layout.geometry import Group

# For a cache group and some positions of a request's block table: the ids of the blocks there, and their
# stamps. A block that is not in the prefix cache has None.
Stamped = Callable[[int, range], tuple[list[int], list[object]]]


@dataclass(slots=True)
class _Progress:
    links: Links
    reported_tokens: int = 0

    def report_up_to(self, tokens: int) -> int:
        """Returns where the last report ended."""
        start, self.reported_tokens = self.reported_tokens, max(self.reported_tokens, tokens)
        return start


class PrefixReports:
    def __init__(self, groups: dict[int, Group], lookahead_tokens: int) -> None:
        self._groups, self._lookahead_tokens = groups, lookahead_tokens
        self.requests: dict[str, _Progress] = {}
        self.prefilling: set[str] = set()  # Of those, the ones whose steps are to be reported.
        self._computing: list[commands.CachedBlocks] = []  # In the step that is being scheduled.
        self._computed: list[commands.CachedBlocks] = []  # In earlier ones.
        self._step_tokens = 0

    def add(self, request_id: str, links: Links) -> None:
        self.requests[request_id] = _Progress(links)

    def start(self, request_id: str) -> None:
        """The request is about to run. Its prefix hit is reported too, as that may have come by a load."""
        if request_id in self.requests:
            self.add(request_id, self.requests[request_id].links)
            self.prefilling.add(request_id)

    def note_step(
        self, request_id: str, computed: int, stamped: Stamped | None, weights: str, step_tokens: int
    ) -> None:
        """A step of `step_tokens` in all takes a prefill this far. Without `stamped`, it is only timed."""
        progress, self._step_tokens = self.requests[request_id], step_tokens
        if computed - self._lookahead_tokens >= progress.links.tokens:
            self.prefilling.remove(request_id)
        if stamped is not None:
            self._computing += self._report(progress, progress.links, computed, stamped, weights)

    def note_end(self, request_id: str, links: Links, computed: int, stamped: Stamped, weights: str) -> None:
        """The request is about to finish. `links` may go on into its output, for the next turn."""
        self._computed += self._report(self.requests[request_id], links, computed, stamped, weights)

    def remove(self, request_id: str) -> None:
        self.requests.pop(request_id, None)
        self.prefilling.discard(request_id)

    def take(self, new_fence: Callable[[], int]) -> list[commands.IndexBlocks]:
        """The step's commands. One without `step_tokens` need not wait for the forward pass."""
        taken = [commands.IndexBlocks(new_fence(), tuple(self._computed))] if self._computed else []
        if self._step_tokens:
            taken.append(commands.IndexBlocks(new_fence(), tuple(self._computing), self._step_tokens))
        self._computing, self._computed, self._step_tokens = [], [], 0
        return taken

    def _report(
        self, progress: _Progress, links: Links, computed: int, stamped: Stamped, weights: str
    ) -> list[commands.CachedBlocks]:
        end = max(0, min(computed - self._lookahead_tokens, links.tokens))
        start = progress.report_up_to(end)
        reports = []
        for index, group in self._groups.items():
            positions = range(start // group.block_tokens, end // group.block_tokens)
            blocks, stamps = stamped(index, positions)
            if any(stamp is not None for stamp in stamps):
                reports.append(commands.CachedBlocks(links, weights, index, positions.start, blocks, stamps))
        return reports
