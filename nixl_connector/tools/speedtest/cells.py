"""What is measured: the models, and the cells made of them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from nixl_connector.testing import shapes
from nixl_connector.testing.model_less.records import Spec

BLOCK_TOKENS = 16
MAX_TOKENS = 65_536
PLACEMENTS = ("contiguous", "scattered")
_BF16_BYTES = 2


class Geometry(NamedTuple):
    """The cache of one worker."""

    layers: int
    heads: int
    head_bytes: int

    @property
    def page_bytes(self) -> int:
        return BLOCK_TOKENS * self.heads * self.head_bytes


GEOMETRIES = {
    "gqa-tp1": Geometry(80, 8, 2 * 128 * _BF16_BYTES),
    "gqa-tp8": Geometry(80, 1, 2 * 128 * _BF16_BYTES),
    "mla": Geometry(61, 1, 576 * _BF16_BYTES),
}


class Cell(msgspec.Struct, frozen=True):
    geometry: str
    tokens: int  # Handed over, in whole blocks. The prompt has one more, which the target would compute.
    blocks: str
    path: str

    @property
    def nbytes(self) -> int:
        model = GEOMETRIES[self.geometry]
        return model.layers * self.tokens // BLOCK_TOKENS * model.page_bytes

    def spec(self, *, receives: bool, host: str = "127.0.0.1") -> Spec:
        """Describe an engine with room for two prompts, so that scattered blocks have gaps between them.

        Only the source has a block for the prompt's last token. The pools thus differ in size, which
        also shuffles them differently.
        """
        model = GEOMETRIES[self.geometry]
        prompt_blocks = self.tokens // BLOCK_TOKENS + (not receives)
        ranks = shapes.build(
            [shapes.Attention(heads=model.heads, head_bytes=model.head_bytes)] * model.layers,
            shapes.Deployment(block_tokens=BLOCK_TOKENS, layout="LBNHC", num_blocks=1 + 2 * prompt_blocks),
        )
        config = {"transfer_path": self.path}
        return Spec(ranks, receives, config, scattered=self.blocks == "scattered", host=host)

    def __str__(self) -> str:
        return f"{self.geometry}, {self.tokens} tokens, {self.blocks} blocks, {self.path} path"


def matrix(geometries: Sequence[str], tokens: Sequence[int], paths: Sequence[str]) -> list[Cell]:
    """Short prompts come first, so that a slow link shows before it has cost much time."""
    axes = (sorted(set(tokens)), dict.fromkeys(geometries), PLACEMENTS, dict.fromkeys(paths))
    return [Cell(name, length, blocks, path) for length, name, blocks, path in itertools.product(*axes)]
