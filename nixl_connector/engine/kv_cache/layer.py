"""One layer's cache on one worker, as vLLM presents it."""

from dataclasses import dataclass
from typing import Any

import torch

from nixl_connector.layout.geometry import Field


@dataclass(frozen=True, slots=True)
class Ranks:
    """A worker's place among those that share its layers. Pipeline stages differ only in their layers."""

    tp_rank: int = 0
    tp_size: int = 1
    dcp_rank: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    name: str
    spec: Any
    module: Any
    """The model's layer that reads and writes the cache."""
    view: torch.Tensor
    """Shaped [kernel blocks, head slots, stored states, content], with any strides."""
    num_blocks: int
    group: int
    is_state: bool
    """Its one page stands for the whole request, not for a stretch of tokens."""
    region: int
    ranks: Ranks

    def __post_init__(self) -> None:
        if self.view.dim() != 4 or self.view.shape[0] % self.num_blocks or self.view.stride(3) != 1:
            raise ValueError(
                f"{self.name} has shape {tuple(self.view.shape)} and strides {self.view.stride()} "
                f"for {self.num_blocks} blocks"
            )

    def stride_bytes(self, axis: int) -> int:
        return self.view.stride(axis) * self.view.element_size()

    def field(
        self, part: str, format: str, *, shards: int, heads: int = 1, skip_bytes: int = 0, **axes: int
    ) -> Field:
        """A field that starts `skip_bytes` into each page.

        The ranks hold `shards` different sets of `heads` heads each; adjacent ranks hold the copies.
        """
        pages = self.view.shape[0] // self.num_blocks
        return Field(
            name=f"{self.name}:{part}" if part else self.name,
            format=format,
            group=self.group,
            region=self.region,
            offset=int(self.view.storage_offset()) * self.view.element_size() + skip_bytes,
            block_stride=self.stride_bytes(0) * pages,
            pages=pages,
            page_stride=self.stride_bytes(0),
            total_heads=heads * shards,
            first_head=heads * (self.ranks.tp_rank * shards // self.ranks.tp_size),
            heads=heads,
            head_scales=(),
            **axes,
        )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
