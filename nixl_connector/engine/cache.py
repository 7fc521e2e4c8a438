"""The KV cache as the scheduler side needs to know it."""

from collections.abc import Sequence
from typing import Any

from nixl_connector.engine.kv_cache import describe, fingerprint
from nixl_connector.handoff.scheduler.scheduling import Tables
from nixl_connector.layout.geometry import Kind


class Cache:
    def __init__(self, vllm_config: Any, kv_cache_config: Any) -> None:
        self.config = kv_cache_config
        self._all_groups = describe.describe_groups(vllm_config, kv_cache_config)
        self.groups = {
            index: self._all_groups[index] for index in describe.travelling_groups(kv_cache_config)
        }
        self.is_recurrent = any(group.kind is Kind.STATE for group in self.groups.values())
        self.has_drafter = fingerprint.drafting(vllm_config) is not None
        self.lookahead_tokens = fingerprint.lookahead_tokens(vllm_config)
        # The decoder computes the last token itself, to sample from it. A drafter's KV needs what follows.
        self.kept_back_tokens = max(1, self.lookahead_tokens)

    def tables(self, block_ids: Sequence[Sequence[int]], tokens: int) -> Tables:
        return describe.block_tables(self._all_groups, self.config, block_ids, tokens)
