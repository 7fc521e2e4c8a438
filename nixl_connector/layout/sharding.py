"""Which tokens two ranks have in common when decode context parallelism spreads tokens over ranks."""

from bisect import bisect_right
from dataclasses import dataclass
from math import gcd, lcm
from typing import NamedTuple

import numpy as np

from nixl_connector.layout import causes
from nixl_connector.layout.extents import Ints
from nixl_connector.layout.geometry import Incompatible, RankGeometry

MAX_RUNS_PER_PERIOD = 1 << 14


class Shard(NamedTuple):
    """The tokens that one rank keeps: every `ways`-th run of `interleave_tokens`, from run `position` on."""

    ways: int
    interleave_tokens: int
    position: int

    @staticmethod
    def of(geometry: RankGeometry, group: int) -> "Shard":
        ways, interleave_tokens = geometry.groups[group].shards, geometry.groups[group].interleave_tokens
        return Shard(ways, interleave_tokens, geometry.shard % ways)

    @property
    def period_tokens(self) -> int:
        return self.ways * self.interleave_tokens

    def keeps(self, tokens: Ints) -> Ints:
        return tokens.compress(tokens // self.interleave_tokens % self.ways == self.position)

    def positions(self, tokens: Ints) -> Ints:
        """The index of each of `tokens` among those that this rank keeps."""
        return tokens // self.period_tokens * self.interleave_tokens + tokens % self.interleave_tokens


@dataclass(frozen=True, slots=True)
class Overlap:
    """The tokens that two shards both keep: in each period, a run of `run_tokens` at each of `starts`."""

    source: Shard
    target: Shard
    period_tokens: int
    run_tokens: int
    starts: tuple[int, ...]

    @staticmethod
    def of(source: Shard, target: Shard) -> "Overlap":
        period = lcm(source.period_tokens, target.period_tokens)
        run = gcd(*(shard.interleave_tokens for shard in (source, target) if shard.ways > 1)) or 1
        if period > run * MAX_RUNS_PER_PERIOD:
            raise Incompatible(
                "the DCP interleave", source.interleave_tokens, target.interleave_tokens, causes.DCP
            )
        starts = source.keeps(target.keeps(np.arange(0, period, run)))
        return Overlap(source, target, period, run, tuple(starts.tolist()))

    @property
    def unbroken_tokens(self) -> int:
        """How many common tokens in a row are adjacent on both ranks; 0 if all of them are."""
        return 0 if self.source == self.target else self.run_tokens

    def fills(self, shard: Shard) -> bool:
        """Whether the common tokens are all of the shard's tokens."""
        return len(self.starts) * self.run_tokens * shard.ways == self.period_tokens

    def count(self, end: int) -> int:
        """How many of the tokens before `end` are common."""
        periods, rest = divmod(end, self.period_tokens)
        whole = bisect_right(self.starts, rest - self.run_tokens)
        partial = max(rest - self.starts[whole], 0) if whole < len(self.starts) else 0
        return (periods * len(self.starts) + whole) * self.run_tokens + partial

    def positions(self, shard: Shard, first: int, end: int, every: int) -> Ints:
        """The index, among the shard's own tokens, of every `every`-th common token of [first, end)."""
        nth = np.arange(self.count(first), self.count(end), every)
        if self.fills(shard):
            return nth
        runs, within = np.divmod(nth, self.run_tokens)
        periods, run = np.divmod(runs, len(self.starts))
        return shard.positions(periods * self.period_tokens + np.array(self.starts)[run] + within)
