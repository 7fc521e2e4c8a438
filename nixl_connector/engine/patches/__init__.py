"""All that reaches past vLLM's connector interface, for vLLM 0.31 to 0.35. table.py lists every patch.

Each difference is detected by the feature itself, since forks and nightly builds carry any version string.
That string decides only whether the patches for speed go on, and whether a guard's target may be absent.
"""

from nixl_connector.engine.patches.arrivals import listen_to_arrivals
from nixl_connector.engine.patches.blocks import Blocks
from nixl_connector.engine.patches.encoder_cache import drop_position_delta, guard_encoder
from nixl_connector.engine.patches.engine_loop import Engine
from nixl_connector.engine.patches.kv_events import report_hash_boundaries
from nixl_connector.engine.patches.made_up_media import identify_made_up_media, is_under_dynamo
from nixl_connector.engine.patches.multi_connector import (
    claim_stats,
    has_p2p_sibling,
    mute_while,
    sibling_names,
)
from nixl_connector.engine.patches.parking import Parking
from nixl_connector.engine.patches.preemption import evict_unwritten_blocks
from nixl_connector.engine.patches.rejections import REJECTED_KEY, report_rejections
from nixl_connector.engine.patches.requests import report_cached_tokens, shorten_prompt, wants_all_computed
from nixl_connector.engine.patches.weights_and_sleep import listen_to_adapters, listen_to_commands

__all__ = [
    "REJECTED_KEY",
    "Blocks",
    "Engine",
    "Parking",
    "claim_stats",
    "drop_position_delta",
    "evict_unwritten_blocks",
    "guard_encoder",
    "has_p2p_sibling",
    "identify_made_up_media",
    "is_under_dynamo",
    "listen_to_adapters",
    "listen_to_arrivals",
    "listen_to_commands",
    "mute_while",
    "report_cached_tokens",
    "report_hash_boundaries",
    "report_rejections",
    "shorten_prompt",
    "sibling_names",
    "wants_all_computed",
]
