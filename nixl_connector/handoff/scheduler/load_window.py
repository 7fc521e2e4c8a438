"""Limits the loads that are under way from each source, and keeps the rest in line.

A source writes its loads one after another, so more would only tie up blocks. And up to 0.33 vLLM goes
through all of them to start each, in one pass that keeps the GIL from the control thread.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from nixl_connector.trust import Address

MAX_LOADS = 256


class LoadWindow:
    def __init__(self) -> None:
        self.max_loads = MAX_LOADS
        self._loading: dict[str, Address] = {}  # By request.
        self._counts: Counter[Address] = Counter()
        self._lines: dict[Address, OrderedDict[str, None]] = {}

    def __len__(self) -> int:
        return len(self._loading)

    def admits(self, request_id: str, source: Address) -> bool:
        """If it does not, the request is in line."""
        if self._counts[source] < self.max_loads:
            return True
        self._lines.setdefault(source, OrderedDict())[request_id] = None
        return False

    def begin(self, request_id: str, source: Address) -> None:
        self._loading[request_id] = source
        self._counts[source] += 1

    def leave(self, request_id: str, source: Address) -> None:
        """The request's load has ended, or it waits for none any more."""
        self._lines.get(source, OrderedDict()).pop(request_id, None)
        if self._loading.pop(request_id, None) is not None:
            self._counts[source] -= 1
            if not self._counts[source]:
                del self._counts[source]

    def take_next(self) -> Iterator[str]:
        """The requests in line that there is room for."""
        for source, line in list(self._lines.items()):
            for _ in range(min(len(line), self.max_loads - self._counts[source])):
                yield line.popitem(last=False)[0]
            if not line:
                del self._lines[source]
