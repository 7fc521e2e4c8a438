"""The one table of features that are unsafe together. vLLM refuses some more itself: see docs/features.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from nixl_connector.config import Settings
from nixl_connector.engine import patches
from nixl_connector.errors import SetupError

# These answer the same kv_transfer_params. Two tickets for one request end the engine.
_HAND_OFF_CONNECTORS = {
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "MooncakeConnector",
    "MoRIIOConnector",
}


class Feature(Enum):
    """What can be switched off, where the rest works without it."""

    KEEPING_CONVERSATIONS = auto()


@dataclass(frozen=True, slots=True)
class Configuration:
    vllm: Any
    cache_groups: Sequence[Any]
    settings: Settings
    siblings: list[str]  # The names in the enclosing MultiConnector, ours among them.

    @property
    def has_state(self) -> bool:
        groups = map(patches.cache_group, self.cache_groups)
        return any(group.policy in ("recurrent", "ring") for group in groups)

    @property
    def numbers_media(self) -> bool:
        """With no cache to key, vLLM identifies media by a counter that starts alike on every engine."""
        model = self.vllm.model_config
        if model is None or model.multimodal_config is None or self.vllm.cache_config.enable_prefix_caching:
            return False
        return bool(model.multimodal_config.mm_processor_cache_gb == 0 and model.supports_multimodal_inputs)


@dataclass(frozen=True, slots=True)
class Combination:
    applies: Callable[[Configuration], bool]
    why: str
    switches_off: Feature | None = None  # If nothing, start-up is refused.


TABLE = (
    Combination(
        lambda c: c.vllm.parallel_config.prefill_context_parallel_size > 1,
        "KV cannot be handed off under prefill context parallelism. "
        "Drop --prefill-context-parallel-size and use tensor or pipeline parallelism.",
    ),
    Combination(
        lambda c: any(group.host_resident and group.enable_kv_transfer for group in c.cache_groups),
        "KV cannot be handed off from or to HiSparse's host pool. Remove hisparse_config from "
        "--attention-config, and HiSparseConnector from --kv-transfer-config.",
    ),
    Combination(
        lambda c: c.numbers_media,
        "With prefix caching off and --mm-processor-cache-gb 0, vLLM does not hash images, so one could be "
        "given another's KV. Set --mm-processor-cache-gb above 0, or turn prefix caching on.",
    ),
    Combination(
        lambda c: sum(name in _HAND_OFF_CONNECTORS for name in c.siblings) > 1,
        "MultiConnector has a second prefill/decode connector, which would act on the same "
        'kv_transfer_params. Keep one of them in "connectors" of --kv-transfer-config.',
    ),
    Combination(
        lambda c: c.settings.bidirectional_kv_xfer and not c.vllm.kv_transfer_config.is_kv_consumer,
        'With bidirectional_kv_xfer a prefill engine loads KV too. Set kv_role to "kv_both".',
    ),
    Combination(
        lambda c: c.settings.bidirectional_kv_xfer and c.vllm.speculative_config is not None and c.has_state,
        "This engine keeps no conversations for bidirectional_kv_xfer: speculative decoding leaves a "
        "recurrent state past the last accepted token.",
        Feature.KEEPING_CONVERSATIONS,
    ),
)


def check(configuration: Configuration) -> dict[Feature, str]:
    """Raises SetupError, or returns what must stay off and why."""
    switched_off: dict[Feature, str] = {}
    for combination in TABLE:
        if combination.applies(configuration):
            if combination.switches_off is None:
                raise SetupError(combination.why)
            switched_off[combination.switches_off] = combination.why
    return switched_off
