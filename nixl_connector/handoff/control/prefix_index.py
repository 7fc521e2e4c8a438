"""Finds a prompt's computed blocks in the engine's prefix cache, without the scheduler and without pins.

The engine may reuse any of those blocks at any time. So each is noted with its *stamp*: an object that the
engine replaces before it gives the block out again, and never puts back. A block whose stamp is still the one
that was noted has held the same KV all along.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from itertools import count
from math import lcm
from typing import NamedTuple

from nixl_connector.handoff.commands import NULL_BLOCK, CachedBlocks
from nixl_connector.handoff.links import Links
from nixl_connector.layout.geometry import Group, Kind

_NEAR_TOKENS = 2048  # A checkpoint is mostly this near the end of what full attention has cached.

StampOf = Callable[[int], object]  # By block. The control thread calls it while the scheduler runs.
LinkAt = Callable[[int], bytes]  # The link of a prompt's first so many tokens.
# For a prefix of so many tokens, the first token that each group must supply. None if it cannot end there.
FirstNeeded = Callable[[int], Mapping[int, int] | None]


class _Entry(NamedTuple):
    block: int
    stamp: object
    weights: str
    group: int
    link: bytes


class Prefix(NamedTuple):
    tokens: int
    entries: dict[int, list[_Entry]]  # By group, up to the prefix's end.
    may_go_on: bool = False  # A longer look-up could find more.

    @property
    def versions(self) -> set[str]:
        """Of the weights that went into it."""
        return {entry.weights for entries in self.entries.values() for entry in entries}


class PrefixIndex:
    """It has at most one entry for each block of the cache."""

    def __init__(self, groups: dict[int, Group], stamp_of: StampOf) -> None:
        self._groups, self._stamp_of = groups, stamp_of
        self._full = [index for index, group in groups.items() if group.kind is Kind.FULL]
        # These are cached only around some tokens: the engine's checkpoints.
        self._sparse = [index for index in groups if index not in self._full]
        self._step_tokens = lcm(*(group.block_tokens for group in groups.values()))
        self._by_link: dict[int, dict[bytes, _Entry]] = {index: {} for index in groups}
        self._by_block: dict[int, _Entry] = {}

    def __len__(self) -> int:
        return len(self._by_block)

    def add(self, cached: CachedBlocks) -> None:
        """Every worker has computed these blocks."""
        group = cached.group
        by_link, size = self._by_link[group], self._groups[group].block_tokens
        for ordinal, block, stamp in zip(count(cached.first_position + 1), cached.blocks, cached.stamps):
            known = self._by_block.get(block)
            if stamp is None or (known and known.stamp is stamp) or self._stamp_of(block) is not stamp:
                continue
            link = cached.links.at(ordinal * size)
            if known is not None:
                del self._by_link[known.group][known.link]
            if (twin := by_link.get(link)) is not None:  # Two requests computed it at once.
                del self._by_block[twin.block]
            by_link[link] = self._by_block[block] = _Entry(block, stamp, cached.weights, group, link)

    def find(self, link_at: LinkAt, start: int, most: int, first_needed: FirstNeeded | None = None) -> Prefix:
        """The longest prefix of at most `most` tokens that is whole from `start` on. It may have none."""
        runs, reach = {}, most
        for group in self._full:
            size = self._groups[group].block_tokens
            wanted = range(start // size, reach // size)
            runs[group] = self._run(group, link_at, wanted)
            if len(runs[group]) < len(wanted):
                reach = (wanted.start + len(runs[group])) * size
        for end in range(reach - reach % self._step_tokens, start, -self._step_tokens):
            if self._sparse and link_at(end) not in self._by_link[self._sparse[0]]:
                continue
            firsts = (first_needed or self._first_needed_here)(end)
            if firsts is not None and (entries := self._checkpoint(link_at, start, end, firsts)) is not None:
                for group, run in runs.items():
                    size = self._groups[group].block_tokens
                    entries[group] = run[: end // size - start // size]
                return Prefix(end, entries, reach == most)
        return Prefix(0, {}, reach == most)

    def estimate(self, links: Links, most: int) -> int:
        """How many of a prompt's tokens are here, without a walk over all of a long prefix.

        An engine evicts a prefix from its end, so a block that is here stands for those before it.
        """
        start, step = 0, self._step_tokens
        if self._full and self._by_block:
            group = self._full[0]
            size = self._groups[group].block_tokens
            start = step * bisect_left(
                range(step, most + 1, step),
                True,
                key=lambda end: not self._run(group, links.alone_at, range(end // size - 1, end // size)),
            )
        if not self._sparse or not self._by_block:
            return start
        near = self.find(links.at, max(0, start - _NEAR_TOKENS), start).tokens if start else 0
        return near or self.find(links.at, 0, start if self._full else most).tokens

    def is_intact(self, prefix: Prefix) -> bool:
        """Whether none of its blocks has been given out again since it was computed."""
        stamp_of = self._stamp_of
        return all(stamp_of(entry.block) is entry.stamp for run in prefix.entries.values() for entry in run)

    def tables(self, prefix: Prefix) -> dict[int, list[int]]:
        """Its block ids by group and position, as a hold has them."""
        tables = {}
        for index, entries in prefix.entries.items():
            group = self._groups[index]
            length = 1 if group.kind is Kind.STATE else prefix.tokens // group.block_tokens
            tables[index] = [NULL_BLOCK] * (length - len(entries)) + [entry.block for entry in entries]
        return tables

    def _first_needed_here(self, end: int) -> dict[int, int]:
        return {index: self._groups[index].needed(0, end)[0] for index in self._sparse}

    def _checkpoint(
        self, link_at: LinkAt, start: int, end: int, firsts: Mapping[int, int]
    ) -> dict[int, list[_Entry]] | None:
        """The windows and recurrent states at `end`, if all of them are whole."""
        entries = {}
        for group in self._sparse:
            size = self._groups[group].block_tokens
            wanted = range(max(firsts.get(group, end), start) // size, end // size)
            entries[group] = self._run(group, link_at, wanted)
            if len(entries[group]) < len(wanted):
                return None
        return entries

    def _run(self, group: int, link_at: LinkAt, positions: range) -> list[_Entry]:
        """The entries at these positions, up to the first that is missing."""
        by_link, size, stamp_of = self._by_link[group], self._groups[group].block_tokens, self._stamp_of
        run = []
        for position in positions:
            entry = by_link.get(link_at((position + 1) * size))
            if entry is None or stamp_of(entry.block) is not entry.stamp:
                break
            run.append(entry)
        return run
