"""Which source rank sends which heads of each field to each target rank. A pair with a gap is refused."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from nixl_connector.layout import causes
from nixl_connector.layout.bundles import Match, cell_tokens
from nixl_connector.layout.geometry import MAX_PLANNED_RANKS, Field, Incompatible, Kind, RankGeometry
from nixl_connector.layout.sharding import Overlap, Shard


class Route(NamedTuple):
    source_rank: int
    target_rank: int
    source_group: int
    target_group: int
    overlap: Overlap


class _Slice(NamedTuple):
    """The tokens and heads of a field that one rank keeps."""

    shard: Shard
    first_head: int
    end_head: int


class _Owner(NamedTuple):
    rank: int
    group: int
    slice: _Slice


class _Encoding(NamedTuple):
    """What two copies of a field must agree on for the bytes of one to be valid in the other."""

    recurrence: bool
    format: str  # A refusal names the first that differs, so this precedes the sizes that follow from it.
    tokens_packed_together: int
    total_heads: int
    rows: int
    row_bytes: int


_CAUSES = {
    "recurrence": causes.MODEL,
    "tokens_packed_together": causes.BLOCK_SIZE,
    "total_heads": causes.SHARE,
    "rows": causes.SIZE,
    "row_bytes": causes.SIZE,
}


class _Engine:
    """An engine's fields, by name."""

    def __init__(self, ranks: Sequence[RankGeometry]) -> None:
        self.fields: dict[str, dict[_Owner, Field]] = defaultdict(dict)
        # Dictionaries serve as sets with an order, so that a refusal always names the same values.
        self.encodings: dict[str, dict[_Encoding, None]] = defaultdict(dict)
        for rank, geometry in enumerate(ranks):
            shards = [Shard.of(geometry, group) for group in range(len(geometry.groups))]
            for f in geometry.fields:
                group = geometry.groups[f.group]
                kept = _Slice(shards[f.group], f.first_head, f.first_head + f.heads)
                self.fields[f.name][_Owner(rank, f.group, kept)] = f
                encoding = _Encoding(
                    group.kind is Kind.STATE,
                    f.format,
                    cell_tokens(f, group),
                    f.total_heads,
                    f.rows,
                    f.row_bytes,
                )
                self.encodings[f.name][encoding] = None


def match_fields(source: Sequence[RankGeometry], target: Sequence[RankGeometry]) -> dict[Route, list[Match]]:
    if not (0 < len(source) <= MAX_PLANNED_RANKS and 0 < len(target) <= MAX_PLANNED_RANKS):
        raise Incompatible(
            f"the number of ranks, which must be 1 to {MAX_PLANNED_RANKS},",
            len(source),
            len(target),
            causes.PARALLELISM,
        )
    offered, wanted = _Engine(source), _Engine(target)
    # Fields that are spread over the ranks in the same way are routed together. Most layers' are.
    alike: dict[tuple[tuple[_Owner, ...], tuple[_Owner, ...], int], list[str]] = defaultdict(list)
    for name, wanting in wanted.fields.items():
        encoding = _common_encoding(name, offered, wanted)
        _check_scales(name, offered.fields[name].values(), wanting.values())
        alike[tuple(offered.fields[name]), tuple(wanting), encoding.tokens_packed_together].append(name)

    overlap_of = cache(Overlap.of)
    routes: dict[Route, list[Match]] = defaultdict(list)
    for (sources, targets, packed_tokens), names in alike.items():
        for src, dst, heads, share in _assign(sources, targets, names, overlap_of):
            overlap = overlap_of(src.slice.shard, dst.slice.shard)
            route = Route(src.rank, dst.rank, src.group, dst.group, overlap)
            _check_route(names[0], route, source, target, packed_tokens)
            routes[route] += (
                Match((offered.fields[name][src], wanted.fields[name][dst]), heads.start, len(heads))
                for name in share
            )
    return routes


def _common_encoding(name: str, offered: _Engine, wanted: _Engine) -> _Encoding:
    if name not in offered.encodings:
        raise Incompatible(f"the layer {name!r}", "absent", "present", causes.LAYERS)
    for theirs in offered.encodings[name]:
        for ours in wanted.encodings[name]:
            for what, source, target in zip(_Encoding._fields, theirs, ours, strict=True):
                if source != target:
                    cause = _CAUSES.get(what) or causes.of_format(theirs.format, ours.format)
                    raise Incompatible(f"{what} of {name!r}", source, target, cause)
    return next(iter(wanted.encodings[name]))


def _check_scales(name: str, offered: Iterable[Field], wanted: Iterable[Field]) -> None:
    theirs = {head: scales for f in offered for head, scales in enumerate(f.head_scales, f.first_head)}
    for field in wanted:
        for head, ours in enumerate(field.head_scales, field.first_head):
            if theirs.get(head, ours) != ours:
                what = f"(k_scale, v_scale) of head {head} of {name!r}"
                raise Incompatible(what, theirs[head], ours, causes.CHECKPOINT_SCALES)


def _check_route(
    name: str,
    route: Route,
    source: Sequence[RankGeometry],
    target: Sequence[RankGeometry],
    packed_tokens: int,
) -> None:
    theirs = source[route.source_rank].groups[route.source_group]
    ours = target[route.target_rank].groups[route.target_group]
    # Without the hybrid cache manager a windowed layer is of kind FULL, and has no window to compare.
    if theirs.kind is ours.kind:
        for what in ("window_tokens", "chunked"):
            if getattr(theirs, what) != getattr(ours, what):
                raise Incompatible(
                    f"{what} of {name!r}", getattr(theirs, what), getattr(ours, what), causes.WINDOW
                )
    if theirs.replayed and ours.prefix_cached:
        raise Incompatible(f"the window of {name!r}", "replayed", "prefix-cached", causes.REPLAY)
    if route.overlap.unbroken_tokens % packed_tokens:
        raise Incompatible(
            f"(DCP size, interleave) of {name!r}, which packs {packed_tokens} tokens together,",
            (theirs.shards, theirs.interleave_tokens),
            (ours.shards, ours.interleave_tokens),
            causes.DCP,
        )


def _assign(
    sources: Sequence[_Owner],
    targets: Sequence[_Owner],
    names: list[str],
    overlap_of: Callable[[Shard, Shard], Overlap],
) -> Iterator[tuple[_Owner, _Owner, range, list[str]]]:
    """Yield (source, target, heads, names) so that each target gets its slice of each field exactly once."""
    offers = _replicas(sources)
    dealt = sources[0].slice.shard
    for need, wanting in _replicas(targets).items():
        for position in range(dealt.ways):
            shard = dealt._replace(position=position)
            head = need.first_head
            while head < need.end_head and overlap_of(shard, need.shard).starts:
                offer = next(
                    (o for o in offers if o.shard == shard and o.first_head <= head < o.end_head), None
                )
                if offer is None:
                    raise Incompatible(
                        f"head {head} of {names[0]!r} in shard {position}",
                        "absent",
                        "present",
                        causes.PARALLELISM,
                    )
                heads = range(head, min(offer.end_head, need.end_head))
                for source, target, share in _spread(offers[offer], wanting, names):
                    yield source, target, heads, share
                head = heads.stop


def _replicas(owners: Sequence[_Owner]) -> dict[_Slice, list[_Owner]]:
    replicas = defaultdict(list)
    for owner in owners:
        replicas[owner.slice].append(owner)
    return replicas


def _spread(
    sources: list[_Owner], targets: list[_Owner], names: list[str]
) -> Iterator[tuple[_Owner, _Owner, list[str]]]:
    """Share the (target, field) jobs evenly among identical sources, consecutively to keep lanes few."""
    jobs = len(targets) * len(names)
    for nth, source in enumerate(sources):
        job, end = (-(-jobs * n // len(sources)) for n in (nth, nth + 1))
        while job < end:
            target, first = divmod(job, len(names))
            share = names[first : first + end - job]
            yield source, targets[target], share
            job += len(share)
