"""`report_all_hash_boundaries`: KV events for the hashes that lead up to a cache entry inside a block.

vLLM announces such an entry with the hash one `prefix_match_unit` earlier as its parent, but never announces
that one. Only the events change here. The prefix cache is neither read nor written.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils as hashing

from nixl_connector.engine.kv_cache.specs import cache_group
from nixl_connector.engine.patches import release
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import checked, installing, require, wrap
from nixl_connector.engine.vllm_types import BlockPool, KVCacheBlock, KVCacheConfig, Request
from nixl_connector.log import log

_Hash = int | bytes


class _PublishingPool(Protocol):
    enable_kv_cache_events: bool
    kv_event_queue: list[Any]
    hash_block_size: int


def report_hash_boundaries(block_pool: BlockPool, kv_cache_config: KVCacheConfig) -> None:
    with installing(Patch.HASH_BOUNDARIES):
        pool = checked(block_pool, _PublishingPool)
        if not pool.enable_kv_cache_events:
            log.warning(
                "report_all_hash_boundaries has no effect: turn KV events on with --kv-events-config."
            )
            return
        _check_events(pool)
        groups = enumerate(map(cache_group, kv_cache_config.kv_cache_groups))
        boundaries = _Boundaries(pool, {index for index, group in groups if group.policy == "full"})
        wrap(Patch.HASH_BOUNDARIES, pool, cache_partial_block=boundaries.cache_partial_block)
        wrap(Patch.HASH_BOUNDARIES, pool, take_events=boundaries.take_events)


def _check_events(pool: _PublishingPool) -> None:
    require(hashing, "generate_block_hash_extra_keys(request, start, end, first_item)")
    require(hashing, "to_event_extra_keys(keys)", "maybe_convert_block_hash(block_hash)")
    require(BlockStored, "block_hashes", "parent_block_hash", "token_ids", "extra_keys", "group_idx")
    require(BlockRemoved, "block_hashes", "group_idx")
    if not release.predates(0, 33):
        require(pool, "num_hash_lookahead_tokens")
    if getattr(pool, "num_hash_lookahead_tokens", 0):
        require(hashing, "generate_lookahead_block_hash_extra_keys(request, start, end, ahead, item)")
        require(BlockStored, "lookahead_token_ids")


@dataclass(frozen=True, slots=True)
class _Tail:
    """The chain of events for one cache entry. It replaces the last of them, vLLM's own, in the queue."""

    events: list[Any]


@dataclass(slots=True)
class _Announced:
    parent: _Hash | None
    entries: int = 0  # Cache entries that end here or further on in the block.


class _Boundaries:
    """Adds the missing hashes to the events.

    Prompts that part inside a block share its first hashes. So a hash is announced with the first cache
    entry that needs it, and removed with the last.
    """

    def __init__(self, pool: _PublishingPool, groups: set[int]) -> None:
        self._pool, self._groups = pool, groups
        self._announced: dict[tuple[int, _Hash | None], _Announced] = {}  # By group and hash.

    def cache_partial_block(
        self,
        original: Callable[..., Any],
        request: Request,
        block: KVCacheBlock,
        num_tokens: int,
        kv_cache_group_id: int,
        block_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        queue, unit = self._pool.kv_event_queue, self._pool.hash_block_size
        queued = len(queue)
        key = original(request, block, num_tokens, kv_cache_group_id, block_size, *args, **kwargs)
        if kv_cache_group_id in self._groups and len(queue) > queued:
            starts = range((num_tokens - 1) // block_size * block_size, num_tokens - unit, unit)
            queue[-1] = _Tail([*(self._event_at(start, request, queue[-1]) for start in starts), queue[-1]])
        return key

    def take_events(self, original: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        events: list[Any] = []
        for event in original(*args, **kwargs):
            if isinstance(event, _Tail):
                events += self._store(event)
            elif isinstance(event, BlockRemoved):
                hashes = [gone for one in event.block_hashes for gone in self._remove(event.group_idx, one)]
                if hashes:
                    events.append(replace(event, block_hashes=hashes))
            else:
                if isinstance(event, AllBlocksCleared):
                    self._announced.clear()
                events.append(event)
        return events

    def _store(self, tail: _Tail) -> Iterator[Any]:
        for event in tail.events:
            key = (event.group_idx, event.block_hashes[0])
            if key not in self._announced:
                self._announced[key] = _Announced(event.parent_block_hash)
                yield event
            self._announced[key].entries += 1

    def _remove(self, group: int, block_hash: _Hash | None) -> Iterator[_Hash | None]:
        """The hashes to remove when one cache entry goes, children first."""
        if (group, block_hash) not in self._announced:
            yield block_hash
        while (announced := self._announced.get((group, block_hash))) is not None:
            announced.entries -= 1
            if not announced.entries:
                del self._announced[group, block_hash]
                yield block_hash
            block_hash = announced.parent

    def _event_at(self, start: int, request: Request, like: BlockStored) -> Any:
        """The event for the unit from token `start` on."""
        unit = self._pool.hash_block_size
        index, end, ahead = start // unit, start + unit, {}
        # From 0.33 on, a hash also covers the tokens that a drafter reads after it.
        if lookahead := getattr(self._pool, "num_hash_lookahead_tokens", 0):
            keys, _ = hashing.generate_lookahead_block_hash_extra_keys(
                request, start, end, end + lookahead, 0
            )
            ahead["lookahead_token_ids"] = [request.all_token_ids[end : end + lookahead]]
        else:
            keys, _ = hashing.generate_block_hash_extra_keys(request, start, end, 0)
        published = hashing.maybe_convert_block_hash
        return replace(
            like,
            block_hashes=[published(request.block_hashes[index])],
            parent_block_hash=published(request.block_hashes[index - 1]) if index else None,
            token_ids=request.all_token_ids[start:end],
            extra_keys=hashing.to_event_extra_keys([keys]),
            **ahead,
        )
