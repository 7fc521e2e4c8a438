"""Reads vLLM's prefix cache, for `share_prefixes`.

A block's stamp is its `block_hash`, compared by identity. vLLM makes a new object each time that it caches a
block, and takes it away before it reuses the block, at an eviction and at a reset.
"""

from typing import Any

from nixl_connector.engine.vllm_types import KVCacheManager, Request
from nixl_connector.handoff.links import LINK_TOKENS
from nixl_connector.layout.geometry import Group, Kind
from nixl_connector.log import log


class VllmPrefixCache:
    def __init__(self, manager: KVCacheManager, groups: dict[int, Group]) -> None:
        self._manager, self._pool, self._groups = manager, manager.block_pool, groups
        # vLLM caches a window or a recurrent state at the end of a prompt, but not at the end of a reply.
        self.has_replies = all(group.kind is Kind.FULL for group in groups.values())

    def stamp_of(self, block: int) -> object:
        """Any thread may call this."""
        return self._pool.blocks[block].block_hash

    def stamped(self, request: Request, group: int, positions: range) -> tuple[list[int], list[object]]:
        """Of the request's blocks, only those that are cached as whole blocks of its own tokens get a stamp.

        That leaves out a running recurrent state, and one that vLLM has cached from the middle of a block.
        """
        per_block = self._groups[group].block_tokens // self._pool.hash_block_size
        hashes = request.block_hashes[
            (positions.start + 1) * per_block - 1 : positions.stop * per_block : per_block
        ]
        table = self._manager.get_blocks(request.request_id).blocks[group]
        blocks = table[positions.start : positions.start + len(hashes)]
        return [block.block_id for block in blocks], [
            stamp if (stamp := block.block_hash) is not None and stamp.startswith(own) else None
            for block, own in zip(blocks, hashes, strict=False)
        ]


def cache_to_serve(
    vllm_config: Any, manager: KVCacheManager, groups: dict[int, Group], *, is_causal: bool
) -> VllmPrefixCache | None:
    """If there is none, it logs why."""
    if not vllm_config.cache_config.enable_prefix_caching:
        cause = "prefix caching is off"
    elif not (
        is_causal and all(group.kind is not Kind.WINDOW or group.prefix_cached for group in groups.values())
    ):
        cause = "this model's KV cannot be reused for another prompt as it stands"
    elif any(group.block_tokens % LINK_TOKENS for group in groups.values()):
        cause = f"--block-size is not a multiple of {LINK_TOKENS}"
    else:
        return VllmPrefixCache(manager, groups)
    log.warning("This engine serves no prefixes to its peers, since %s.", cause)
    return None
