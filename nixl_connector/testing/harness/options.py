"""What a harness pretends to be. Plain data, so that it can be sent to another process."""

from typing import Any, Literal

import msgspec

from nixl_connector.config import DEFAULT_PORT

VOCAB_SIZE = 32_000
ELEMENT_BYTES = 2  # The cache holds bfloat16.
IDLE_STEP_SLEEP_S = 0.001  # What vLLM's loop sleeps after a step without a forward pass.

# The part of --kv-transfer-config that picks a connector.
CONNECTORS: dict[str, dict[str, str]] = {
    "ours": {"kv_connector": "NixlConnector", "kv_connector_module_path": "nixl_connector"},
    "pull": {"kv_connector": "NixlPullConnector"},
    "push": {"kv_connector": "NixlPushConnector"},
}

# The kv_transfer_params that routers send with the prefill leg.
PREFILL_LEG = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


class Model(msgspec.Struct, frozen=True):
    """All that a cache depends on in a model."""

    layers: int = 2
    kv_heads: int = 2
    head_size: int = 16  # A multiple of 8.
    # One latent of `head_size` elements a token, replicated over the TP ranks.
    mla: bool = False
    # Applies to every second layer, which makes two cache groups.
    sliding_window: int | None = None
    # With `mla`, as in DeepSeek-V4.1: the window is not prefix-cached, and is computed again after a hit.
    window_is_replayed: bool = False
    # As for a DFlash drafter, which attends only from beyond the prompt. vLLM has it from 0.35 on.
    window_is_drafters: bool = False
    # Models that differ here compute different KV from the same tokens.
    weights: int = 0

    @property
    def layer_bytes_per_token(self) -> int:
        return (1 if self.mla else 2 * self.kv_heads) * self.head_size * ELEMENT_BYTES

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if layer % 2 else None


class HarnessOptions(msgspec.Struct, frozen=True):
    role: Literal["kv_producer", "kv_consumer", "kv_both"]
    connector: str = "ours"  # A key of CONNECTORS.
    extra_config: dict[str, Any] = {}
    load_failure_policy: Literal["fail", "recompute"] = "fail"
    buffer_device: str | None = None  # kv_buffer_device; by default the cache's device.
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT  # The side channel's.

    model: Model = Model()
    device: str = "cpu"
    tp: int = 1
    pp: int = 1
    num_blocks: int = 256  # vLLM keeps one of them as its null block.
    block_size: int = 16
    kernel_block_size: int | None = None
    layout: str | None = None  # By default the connector's preference, else vLLM's.

    prefix_caching: bool = True
    max_batched_tokens: int = 8192
    max_seqs: int = 256
    async_scheduling: bool = False
    # Behave as the multiprocess executor even with one rank: pickle each step both ways and
    # aggregate the outputs. Several ranks always do.
    aggregated: bool = False
    # Behave as an engine core with a process of its own, whose loop a connector can wake.
    wakeable: bool = False

    @property
    def world_size(self) -> int:
        return self.tp * self.pp
