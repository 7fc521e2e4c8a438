"""A model-less engine's prefix cache. Its blocks keep their tags while free, and get poison when evicted."""

from collections.abc import Callable, Iterable, Sequence

from nixl_connector.handoff.commands import NULL_BLOCK, Tables
from nixl_connector.handoff.scheduler.prefix_reports import Stamped
from nixl_connector.layout.geometry import Group, Kind

_WIPED_AT_ONCE = 32  # A wipe copies its blocks, and a large copy would pass for a leak in the soak.


class PrefixCache:
    """Only peers hit it: the engine itself computes or loads every prompt whole."""

    def __init__(self, groups: Sequence[Group], wipe: Callable[[Sequence[int]], object]) -> None:
        self._groups, self._wipe = groups, wipe
        self._stamps: dict[int, object] = {}

    def stamp_of(self, block: int) -> object:
        """Any thread may call this."""
        return self._stamps.get(block)

    def add(self, tables: Tables, tokens: int) -> Stamped:
        """Cache a prefill's first `tokens` tokens, and the recurrent state after them if they end a block."""
        cached = []
        for group, table in zip(self._groups, tables, strict=True):
            whole, rest = divmod(tokens, group.block_tokens)
            if group.kind is Kind.STATE:
                blocks = {} if rest else {whole - 1: table[0]}
            else:
                blocks = dict(enumerate(table[:whole]))
            cached.append(blocks)
            self._stamps.update((block, object()) for block in blocks.values())

        def stamped(group: int, positions: range) -> tuple[list[int], list[object]]:
            blocks = [cached[group].get(position, NULL_BLOCK) for position in positions]
            return blocks, list(map(self.stamp_of, blocks))

        return stamped

    def evict(self, blocks: Iterable[int]) -> None:
        """The stamps go first, as in vLLM, since a write to a peer may be reading the blocks."""
        evicted = [block for block in blocks if self._stamps.pop(block, None) is not None]
        for first in range(0, len(evicted), _WIPED_AT_ONCE):
            self._wipe(evicted[first : first + _WIPED_AT_ONCE])
