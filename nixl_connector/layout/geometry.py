"""Where one worker keeps its KV: all that a peer needs to know to address the cache.

Peers send geometries, so each is validated as it is built, and can address no byte outside its regions.
The size of the description does not depend on the number of blocks.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

MAX_PLANNED_RANKS = 1024  # The planner's own bound. An engine's info has a lower one: `wire.MAX_RANKS`.
MAX_GROUPS = 256
MAX_FIELDS = 4096
MAX_REGIONS = 4096
MAX_FIELD_TEXT_CHARS = 512  # Of a field's name or format.
MAX_TOKENS = 1 << 31
MAX_BYTES = 1 << 44


class Incompatible(Exception):
    """Two caches differ in `field`, and no copy can convert them. `setting` is the option that causes it."""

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
    block_tokens: int  # Tokens per entry of the scheduler's block table, over all shards.
    window_tokens: int = 0  # Tokens that one token attends to, itself included; 0 unless the kind is WINDOW.
    chunked: bool = False  # The window does not slide, but starts afresh at each multiple of `window_tokens`.
    shards: int = 1  # The ranks over which decode context parallelism spreads the tokens.
    interleave_tokens: int = 1  # How many consecutive tokens each of those ranks gets in its turn.
    replayed: bool = False  # vLLM recomputes the window after a prefix hit, so older tokens may be unwritten.
    prefix_cached: bool = False  # Its blocks enter the prefix cache, where other prompts may read any token.

    def __post_init__(self) -> None:
        windowed = self.kind is Kind.WINDOW
        _check("block_tokens", self.block_tokens, 1, MAX_TOKENS)
        _check("window_tokens", self.window_tokens, int(windowed), MAX_TOKENS if windowed else 0)
        _check("shards", self.shards, 1, 1 if self.kind is Kind.STATE else MAX_PLANNED_RANKS)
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

    name: str  # The same on every rank of every engine of the model, such as "model.layers.3.self_attn.attn".
    format: str  # The dtype, quantisation and packing, as text. Peers must agree on it.
    group: int
    region: int
    offset: int  # Where in the region block 0 starts.
    block_stride: int
    row_bytes: int
    pages: int = 1
    page_stride: int = 0
    cells: int = 1
    cell_stride: int = 0
    rows: int = 1
    row_stride: int = 0
    total_heads: int = 1  # The model's count of what tensor parallelism divides here: heads or channels, say.
    first_head: int = 0  # This rank has the heads [first_head, first_head + heads).
    heads: int = 1  # Ranks that have the same head have the same bytes for it.
    head_stride: int = 0
    head_scales: tuple[tuple[float, ...], ...] = ()  # Quantisation scales, if the checkpoint's are by head.

    def __post_init__(self) -> None:
        _check("the length of a field's name", len(self.name), 1, MAX_FIELD_TEXT_CHARS)
        _check("the length of a field's format", len(self.format), 1, MAX_FIELD_TEXT_CHARS)
        for size in ("row_bytes", "pages", "cells", "rows", "total_heads", "heads"):
            _check(size, getattr(self, size), 1, MAX_BYTES)
        for place in ("offset", "block_stride", "page_stride", "cell_stride", "row_stride", "head_stride"):
            _check(place, getattr(self, place), 0, MAX_BYTES)
        _check("first_head", self.first_head, 0, self.total_heads - self.heads)
        if self.head_scales:
            _check("the number of heads with scales", len(self.head_scales), self.heads, self.heads)

    @property
    def layer(self) -> str:
        """The model's layer that it belongs to. One that has several fields names them "LAYER:PART"."""
        return self.name.partition(":")[0]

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

    groups: tuple[Group, ...]  # Indexed like vLLM's cache groups, and equal on all ranks of an engine.
    num_blocks: int
    # The size of each flat allocation. Groups may overlap in one, since only one group at a time has a block.
    region_bytes: tuple[int, ...]
    fields: tuple[Field, ...]  # Of this rank's layers only. A layer that shares another's KV has none.
    # The same bytes in smaller runs, tried if `fields` do not match the peer's. They are slower to copy.
    fine_fields: tuple[Field, ...] = ()
    shard: int = 0  # The decode-context-parallel rank, which matters to groups with several shards.
    # Replacements for the fields of the same name, tried last. A better description goes here, and not in
    # `fields` or `fine_fields`, because earlier releases compare those two.
    revised_fields: tuple[Field, ...] = ()
    causal: bool = True  # A token's KV does not depend on later tokens, so prompts can share a prefix's KV.

    def __post_init__(self) -> None:
        _check("the number of groups", len(self.groups), 1, MAX_GROUPS)
        _check("the number of regions", len(self.region_bytes), 0, MAX_REGIONS)
        _check("num_blocks", self.num_blocks, 1, MAX_BYTES)
        shards = min((g.shards for g in self.groups if g.shards > 1), default=MAX_PLANNED_RANKS)
        _check("shard", self.shard, 0, shards - 1)
        for size in self.region_bytes:
            _check("region_bytes", size, 1, MAX_BYTES)
        for fields in (self.fields, self.fine_fields, self.revised_fields):
            _check("the number of fields", len(fields), 0, MAX_FIELDS)
            if len({field.name for field in fields}) < len(fields):
                raise ValueError("two fields of one rank have the same name")
            for field in fields:
                self._check_field(field)

    def refined(self) -> "RankGeometry":
        """This cache, described by its `fine_fields` if it has any."""
        return replace(self, fields=self.fine_fields, fine_fields=()) if self.fine_fields else self

    def revised(self) -> "RankGeometry":
        """This cache, with each of `revised_fields` replacing the fields of the same name."""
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
