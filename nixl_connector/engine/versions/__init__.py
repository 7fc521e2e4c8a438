"""All that depends on vLLM's version or reaches past its connector interface, for vLLM 0.32 to 0.35.

Each difference is detected by the feature itself, since forks and nightly builds carry any version string.
docs/features.md lists every wrapper and private attribute.
"""

from nixl_connector.engine.versions.caches import (
    CacheGroup,
    cache_group,
    dcp_interleave_tokens,
    is_known_spec,
    state_alignment_bytes,
)
from nixl_connector.engine.versions.core import Engine, shorten_prompt

__all__ = [
    "CacheGroup",
    "Engine",
    "cache_group",
    "dcp_interleave_tokens",
    "is_known_spec",
    "shorten_prompt",
    "state_alignment_bytes",
]
