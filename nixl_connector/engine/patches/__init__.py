"""All that depends on vLLM's version or reaches past its connector interface, for vLLM 0.32 to 0.35.

Each difference is detected by the feature itself, since forks and nightly builds carry any version string.
That string decides only whether the patches for speed go on, and whether a guard's target may be absent.
docs/features.md lists every wrapper and private attribute.
"""

from nixl_connector.engine.kv_cache.specs import (
    CacheGroup,
    cache_group,
    dcp_interleave_tokens,
    is_known_spec,
    state_alignment_bytes,
)
from nixl_connector.engine.patches.blocks import Blocks
from nixl_connector.engine.patches.encoder_cache import drop_position_delta, guard_encoder
from nixl_connector.engine.patches.engine_loop import Engine
from nixl_connector.engine.patches.kv_events import report_hash_boundaries
from nixl_connector.engine.patches.multi_connector import claim_stats, mute_while, sibling_names
from nixl_connector.engine.patches.requests import shorten_prompt, wants_all_computed
from nixl_connector.engine.patches.weights_and_sleep import listen_to_commands

__all__ = [
    "Blocks",
    "CacheGroup",
    "Engine",
    "cache_group",
    "claim_stats",
    "dcp_interleave_tokens",
    "drop_position_delta",
    "guard_encoder",
    "is_known_spec",
    "listen_to_commands",
    "mute_while",
    "report_hash_boundaries",
    "shorten_prompt",
    "sibling_names",
    "state_alignment_bytes",
    "wants_all_computed",
]
