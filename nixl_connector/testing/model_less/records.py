"""What a model-less engine is told and what it reports. All of it can cross to another process."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.wire import MAX_RANKS
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.metrics import Metric, Samples

MAX_PROMPT_TOKENS = 2**20
Params = dict[str, Any]  # A request's `kv_transfer_params`.


class Spec(Struct, frozen=True):
    ranks: Annotated[tuple[RankGeometry, ...], Meta(min_length=1, max_length=MAX_RANKS)]
    receives: bool
    config: dict[str, Any] = {}  # As `kv_connector_extra_config`.
    fingerprint: dict[str, str] = {}
    lookahead_tokens: int = 0
    scattered: bool = True  # The order in which blocks are handed out.
    host: str = "127.0.0.1"  # Of the side channel, as tickets name it.
    port: int = 0  # 0: any.


class Request(Struct, frozen=True):
    """Prompts with one seed are prefixes of each other. Others share no KV."""

    id: str
    seed: Annotated[int, Meta(ge=0, lt=2**32)]
    tokens: Annotated[int, Meta(ge=2, le=MAX_PROMPT_TOKENS)]

    @property
    def prompt(self) -> Prompt:
        return Prompt(range(self.seed, self.seed + self.tokens))


class Result(Struct, frozen=True):
    """How a request's load ended."""

    request_id: str
    tokens: int = 0  # Loaded.
    right_bytes: int = 0  # With the rest of the last block, so far as it came along.
    wrong_bytes: int = 0  # In wanted runs that do not hold their tags.
    reason: Reason | None = None
    detail: str = ""


class State(Struct, frozen=True):
    port: int
    used_blocks: int
    quarantined_blocks: int
    stray_bytes: int  # Since the start: found changed where nothing was to be written.
    is_moving: bool  # Some part has been claimed and not yet answered for.
    results: list[Result]  # Since the last state.
    samples: Samples  # Since the start, without the histograms.

    def metric(self, metric: Metric) -> dict[str, int]:
        """By label."""
        return {label: int(value) for label, (value,) in self.samples.get(metric.name, {}).items()}
