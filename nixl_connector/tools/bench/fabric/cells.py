"""What is handed off over the modelled link."""

from typing import NamedTuple

import msgspec

from nixl_connector.testing.harness.options import Model
from nixl_connector.tools.bench.cells import BLOCK_SIZE


class Shape(NamedTuple):
    model: Model
    prefill_tp: int = 1
    decode_tp: int = 1


_LLAMA_3_70B = Model(layers=80, kv_heads=8, head_size=128)
SHAPES = {
    "tp1": Shape(_LLAMA_3_70B),
    "tp8": Shape(_LLAMA_3_70B, 8, 8),
    "tp4-8": Shape(_LLAMA_3_70B, 4, 8),
    "mla": Shape(Model(layers=61, kv_heads=1, head_size=576, mla=True)),  # DeepSeek-V3
}
TOKENS = (256, 8192, 32_768)
# The built-in connectors keep tables of 24 bytes for each layer of each block, three or so for each rank.
MAX_WAVE_TOKENS = 2**20


class FabricCell(msgspec.Struct, frozen=True):
    """`concurrency` hand-offs of `tokens` tokens each, started together: one wave."""

    shape: str
    tokens: int
    concurrency: int = 1
    blocks: str = "scattered"
    decoding: bool = False  # Whether D's GPUs run decode steps meanwhile.

    @property
    def wave_blocks(self) -> int:
        return self.concurrency * -(-self.tokens // BLOCK_SIZE)

    @property
    def loaded_tokens(self) -> int:
        return self.concurrency * (self.tokens - 1)  # D computes each prompt's last token itself.

    @property
    def link_bytes(self) -> int:
        """What has to cross the busiest GPU's link."""
        shape = SHAPES[self.shape]
        return self.loaded_tokens * self.rank_bytes_per_token(min(shape.prefill_tp, shape.decode_tp))

    def rank_bytes_per_token(self, tp: int) -> int:
        model = SHAPES[self.shape].model
        return model.layers * model.layer_bytes_per_token // (1 if model.mla else tp)

    def __str__(self) -> str:
        beside = ", beside decode steps" if self.decoding else ""
        return f"{self.shape}, {self.concurrency} x {self.tokens} tokens, {self.blocks}{beside}"
