"""One worker's cache, in which each byte is either poison or a tag: a hash of its coordinates and prompt."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from nixl_connector.handoff.commands import Tables
from nixl_connector.layout.geometry import Field, Kind, RankGeometry
from nixl_connector.testing.reference import Places, places
from nixl_connector.testing.tags import mix

_EVERY_TOKEN = range(2**62)


@dataclass(frozen=True, slots=True)
class Stretch:
    """Some of one prompt's KV."""

    seed: int
    tables: Tables
    tokens: Sequence[range]  # By group. A recurrent state is the one at the end of its range.
    layers: frozenset[str] | None = None  # None: all.


class AnyCache(Protocol):
    """What an engine needs of a worker's cache."""

    regions: list[torch.Tensor]

    def write(self, stretch: Stretch) -> None: ...
    def count_wrong(self, stretch: Stretch) -> int: ...
    def take(self, stretch: Stretch) -> tuple[int, int]: ...
    def wipe(self, blocks: Sequence[int]) -> int: ...
    def wipe_all(self) -> int: ...


class Cache:
    def __init__(self, geometry: RankGeometry, device: torch.device, poison: int) -> None:
        self._geometry, self._device, self._poison = geometry.refined(), device, poison
        self.regions = [
            torch.full((nbytes,), poison, dtype=torch.uint8, device=device)
            for nbytes in geometry.region_bytes
        ]

    def write(self, stretch: Stretch) -> None:
        for runs, index, tags in self._tagged(stretch):
            runs.index_copy_(0, index, tags)

    def count_wrong(self, stretch: Stretch) -> int:
        return sum(_count(runs.index_select(0, index) != tags) for runs, index, tags in self._tagged(stretch))

    def take(self, stretch: Stretch) -> tuple[int, int]:
        """Poison the runs that hold their tags. Returns the bytes in those runs, and in the whole stretch."""
        right_bytes = all_bytes = 0
        for runs, index, tags in self._tagged(stretch):
            right = index[(runs.index_select(0, index) == tags).all(dim=1)]
            runs.index_fill_(0, right, self._poison)
            right_bytes += len(right) * tags.shape[1]
            all_bytes += tags.numel()
        return right_bytes, all_bytes

    def wipe(self, blocks: Sequence[int]) -> int:
        """Poison the blocks. Returns how many bytes that changed."""
        changed = 0
        for field in self._geometry.fields:
            runs, index = self._runs(field, places(self._geometry, field, blocks, _EVERY_TOKEN))
            changed += _count(runs.index_select(0, index) != self._poison)
            runs.index_fill_(0, index, self._poison)
        return changed

    def wipe_all(self) -> int:
        """Poison every byte, the padding and the null block too. Returns how many that changed."""
        changed = sum(_count(region != self._poison) for region in self.regions)
        for region in self.regions:
            region.fill_(self._poison)
        return changed

    def _tagged(self, stretch: Stretch) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """(runs, index, tags) for each field, where `runs[index]` should equal `tags`."""
        for field in self._geometry.fields:
            is_wanted = stretch.layers is None or field.layer in stretch.layers
            if is_wanted and (tokens := stretch.tokens[field.group]):
                found = places(self._geometry, field, stretch.tables[field.group], tokens)
                if self._geometry.groups[field.group].kind is Kind.STATE:
                    found = found._replace(token=found.token + tokens.stop)
                yield *self._runs(field, found), _tags(stretch.seed, field, found).to(self._device)

    def _runs(self, field: Field, found: Places) -> tuple[torch.Tensor, torch.Tensor]:
        at_every_offset = self.regions[field.region].unfold(0, field.row_bytes, 1)
        return at_every_offset, torch.from_numpy(found.offset).to(self._device)


def _tags(seed: int, field: Field, found: Places) -> torch.Tensor:
    run = np.full(len(found.token), seed << 32 | zlib.crc32(field.name.encode()), np.uint64)
    for coordinate in (found.token, found.head, found.row):
        run = mix(run) + coordinate.astype(np.uint64)
    words = mix(mix(run)[:, None] + np.arange(-(-field.row_bytes // 8), dtype=np.uint64))
    return torch.from_numpy(np.ascontiguousarray(words.view(np.uint8)[:, : field.row_bytes]))


def _count(flags: torch.Tensor) -> int:
    return int(torch.count_nonzero(flags))
