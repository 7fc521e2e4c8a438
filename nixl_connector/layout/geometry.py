"""Where one worker keeps its KV: all that a peer needs to know to address the cache.

Geometries cross the wire, so each is checked as it is built. One that exists addresses no byte outside
its regions, and its size does not depend on the number of blocks.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

MAX_RANKS = 1024
MAX_GROUPS = 256
MAX_FIELDS = 4096
MAX_REGIONS = 4096
MAX_TEXT_CHARS = 512
MAX_TOKENS = 1 << 31
MAX_BYTES = 1 << 44


class Incompatible(Exception):
    """Two caches differ in a way that no copy can bridge. `setting` is what decides a derived field."""

    def __init__(self, field: str, source: object, target: object, setting: str = "") -> None:
        super().__init__(field, source, target, setting)
        self.field = field
        self.source = source
        self.target = target
        self.setting = setting

    def __str__(self) -> str:
        values = f"{self.field} is {self.source!r} on the sender but {self.target!r} on the receiver"
        return f"{values}, which follows from {self.setting}" if self.setting else values


class Kind(StrEnum):
    FULL = "full"  # every token is kept
    WINDOW = "window"  # only the latest tokens are kept
    STATE = "state"  # one recurrent state stands for all tokens


@dataclass(frozen=True, slots=True)
class Group:
    """Layers that share a block table."""

    kind: Kind
    block_tokens: int
    """Tokens per entry of the scheduler's block table, over all shards."""
    window_tokens: int = 0
    """Tokens that one token attends to, itself included; 0 unless the kind is WINDOW."""
    chunked: bool = False
    """The window does not slide: it starts afresh at each multiple of `window_tokens`."""
    shards: int = 1
    """Decode context parallelism deals the tokens out to this many ranks..."""
    interleave_tokens: int = 1
    """...this many at a time."""
    replayed: bool = False
    """The window is computed anew after a prefix hit, and its blocks may be unwritten behind it."""
    prefix_cached: bool = False
    """Its blocks enter the prefix cache, where another prompt may come to read any of their tokens."""

    def __post_init__(self) -> None:
        windowed = self.kind is Kind.WINDOW
        _check("block_tokens", self.block_tokens, 1, MAX_TOKENS)
        _check("window_tokens", self.window_tokens, int(windowed), MAX_TOKENS if windowed else 0)
        _check("shards", self.shards, 1, 1 if self.kind is Kind.STATE else MAX_RANKS)
        _check("interleave_tokens", self.interleave_tokens, 1, MAX_TOKENS if self.shards > 1 else 1)
        if self.block_tokens % (self.shards * self.interleave_tokens):
            raise ValueError(
                f"a block of {self.block_tokens} tokens cannot be dealt out to {self.shards} shards, "
                f"{self.interleave_tokens} at a time"
            )

    def needed(self, start: int, end: int) -> tuple[int, int]:
        """The tokens that a load of [start, end) must bring so that token `end` can be computed next."""
        if self.kind is Kind.STATE:
            return max(start, end - 1), end
        if self.kind is Kind.WINDOW:
            behind = end % self.window_tokens if self.chunked else self.window_tokens - 1
            return max(start, end - behind), end
        return start, end


@dataclass(frozen=True, slots=True, kw_only=True)
class Field:
    """One strided array of one layer: its keys and values, their scales, or a piece of its state.

    A block is `pages` kernel blocks of `cells` cells each, which share the rank's tokens of the block evenly.
    For each head a cell is `rows` runs of `row_bytes` bytes. Runs are moved whole and never interpreted, so
    whatever cannot be cut by token is one cell: a compressed entry, a packed page, a recurrent state.
    Strides are in bytes, and that of an axis of length 1 is ignored.
    """

    name: str
    """The same on every rank of every engine of the model, such as "model.layers.3.self_attn.attn"."""
    format: str
    """All that gives the bytes their meaning (dtype, quantisation, packing). Peers must agree on it."""
    group: int
    region: int
    offset: int
    """Where in the region block 0 starts."""
    block_stride: int
    row_bytes: int
    pages: int = 1
    page_stride: int = 0
    cells: int = 1
    cell_stride: int = 0
    rows: int = 1
    row_stride: int = 0
    total_heads: int = 1
    """The model's count of whatever tensor parallelism divides here: heads, channels, groups."""
    first_head: int = 0
    heads: int = 1
    """This rank holds [first_head, first_head + heads). Ranks that name the same head hold the same bytes."""
    head_stride: int = 0
    head_scales: tuple[tuple[float, ...], ...] = ()
    """For each of `heads`, the scales by which it was quantised, if the checkpoint has them by head."""

    def __post_init__(self) -> None:
        _check("the length of a field's name", len(self.name), 1, MAX_TEXT_CHARS)
        _check("the length of a field's format", len(self.format), 1, MAX_TEXT_CHARS)
        for size in ("row_bytes", "pages", "cells", "rows", "total_heads", "heads"):
            _check(size, getattr(self, size), 1, MAX_BYTES)
        for place in ("offset", "block_stride", "page_stride", "cell_stride", "row_stride", "head_stride"):
            _check(place, getattr(self, place), 0, MAX_BYTES)
        _check("first_head", self.first_head, 0, self.total_heads - self.heads)
        if self.head_scales:
            _check("the number of heads with scales", len(self.head_scales), self.heads, self.heads)

    @property
    def block_axes(self) -> tuple[tuple[int, int], ...]:
        """(stride, length) of each axis within one block."""
        return (
            (self.page_stride, self.pages),
            (self.head_stride, self.heads),
            (self.cell_stride, self.cells),
            (self.row_stride, self.rows),
        )

    def end_byte(self, num_blocks: int) -> int:
        """The offset just past the last byte. Raises ValueError unless each axis nests within the next."""
        reach = self.row_bytes
        for stride, length in sorted((*self.block_axes, (self.block_stride, num_blocks))):
            if length > 1 and stride < reach:
                raise ValueError(f"{self.name!r} overlaps itself: a stride of {stride} over {reach} bytes")
            reach += stride * (length - 1)
        return self.offset + reach


@dataclass(frozen=True, slots=True, kw_only=True)
class RankGeometry:
    """One worker's cache."""

    groups: tuple[Group, ...]
    """Indexed like vLLM's cache groups, and equal on all ranks of an engine."""
    num_blocks: int
    region_bytes: tuple[int, ...]
    """The size of each flat allocation. Groups may overlay each other in one, as a block has one owner."""
    fields: tuple[Field, ...]
    """Of this rank's layers only. A layer that shares another's KV has none."""
    fine_fields: tuple[Field, ...] = ()
    """The same bytes cut finer, for peers that `fields` do not suit: slower to copy, but more convertible."""
    shard: int = 0
    """The decode-context-parallel rank, which matters to groups with several shards."""
    revised_fields: tuple[Field, ...] = ()
    """More convertible accounts of the fields of the same name, for peers that nothing else suits.

    `fields` and `fine_fields` are compared by earlier releases too, so a cache must keep those that it had.
    """
    causal: bool = True
    """A token's KV does not depend on the rest of the prompt, so a prefix of it serves another prompt."""

    def __post_init__(self) -> None:
        _check("the number of groups", len(self.groups), 1, MAX_GROUPS)
        _check("the number of regions", len(self.region_bytes), 0, MAX_REGIONS)
        _check("num_blocks", self.num_blocks, 1, MAX_BYTES)
        _check(
            "shard",
            self.shard,
            0,
            min((g.shards for g in self.groups if g.shards > 1), default=MAX_RANKS) - 1,
        )
        for size in self.region_bytes:
            _check("region_bytes", size, 1, MAX_BYTES)
        for fields in (self.fields, self.fine_fields, self.revised_fields):
            _check("the number of fields", len(fields), 0, MAX_FIELDS)
            if len({field.name for field in fields}) < len(fields):
                raise ValueError("two fields of one rank have the same name")
            for field in fields:
                self._check_field(field)

    def refined(self) -> "RankGeometry":
        """This cache, described as finely as it can be."""
        return replace(self, fields=self.fine_fields, fine_fields=()) if self.fine_fields else self

    def revised(self) -> "RankGeometry":
        """This cache, with each revised field in the place of its namesakes."""
        if not self.revised_fields:
            return self
        revisions = {field.name: field for field in self.revised_fields}
        fields, fine_fields = (
            tuple(revisions.get(field.name, field) for field in fields)
            for fields in (self.fields, self.fine_fields)
        )
        return replace(self, fields=fields, fine_fields=fine_fields, revised_fields=())

    def _check_field(self, field: Field) -> None:
        _check("group", field.group, 0, len(self.groups) - 1)
        _check("region", field.region, 0, len(self.region_bytes) - 1)
        _check(
            f"the end of {field.name!r}", field.end_byte(self.num_blocks), 1, self.region_bytes[field.region]
        )
        group = self.groups[field.group]
        tokens = 1 if group.kind is Kind.STATE else group.block_tokens // group.shards
        if tokens % (field.pages * field.cells):
            raise ValueError(f"{field.name!r} can't put {tokens} tokens in {field.pages}x{field.cells} cells")


def _check(what: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {value}")
