"""Which source rank sends which heads of which field to each target rank, and the proof that all are sent."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from nixl_connector.layout import causes
from nixl_connector.layout.bundles import Match, cell_tokens
from nixl_connector.layout.geometry import MAX_RANKS, Field, Incompatible, Kind, RankGeometry
from nixl_connector.layout.sharding import Overlap, Shard


class Route(NamedTuple):
    source_rank: int
    target_rank: int
    source_group: int
    target_group: int
    overlap: Overlap


class _Slice(NamedTuple):
    """So much of a field as one rank keeps."""

    shard: Shard
    first_head: int
    end_head: int


class _Keeper(NamedTuple):
    rank: int
    group: int
    slice: _Slice


class _Meaning(NamedTuple):
    """What two copies of a field must agree on for the bytes of one to be valid in the other."""

    recurrence: bool
    format: str  # Before what follows from it, as a refusal names the first that differs.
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
        self.fields: dict[str, dict[_Keeper, Field]] = defaultdict(dict)
        # Dictionaries serve as sets with an order, so that a refusal always names the same values.
        self.meanings: dict[str, dict[_Meaning, None]] = defaultdict(dict)
        for rank, geometry in enumerate(ranks):
            shards = [Shard.of(geometry, group) for group in range(len(geometry.groups))]
            for f in geometry.fields:
                group = geometry.groups[f.group]
                kept = _Slice(shards[f.group], f.first_head, f.first_head + f.heads)
                self.fields[f.name][_Keeper(rank, f.group, kept)] = f
                meaning = _Meaning(
                    group.kind is Kind.STATE,
                    f.format,
                    cell_tokens(f, group),
                    f.total_heads,
                    f.rows,
                    f.row_bytes,
                )
                self.meanings[f.name][meaning] = None


def match_fields(source: Sequence[RankGeometry], target: Sequence[RankGeometry]) -> dict[Route, list[Match]]:
    if not (0 < len(source) <= MAX_RANKS and 0 < len(target) <= MAX_RANKS):
        raise Incompatible(
            f"the number of ranks, which must be 1 to {MAX_RANKS},",
            len(source),
            len(target),
            causes.PARALLELISM,
        )
    offered, wanted = _Engine(source), _Engine(target)
    # Most fields are spread over the ranks just like many others, and those are routed together.
    alike: dict[tuple[tuple[_Keeper, ...], tuple[_Keeper, ...], int], list[str]] = defaultdict(list)
    for name, needers in wanted.fields.items():
        meaning = _agreed(name, offered, wanted)
        _check_scales(name, offered.fields[name].values(), needers.values())
        alike[tuple(offered.fields[name]), tuple(needers), meaning.tokens_packed_together].append(name)

    overlap_of = cache(Overlap.of)
    routes: dict[Route, list[Match]] = defaultdict(list)
    for (senders, receivers, packed_tokens), names in alike.items():
        for sender, receiver, heads, share in _assign(senders, receivers, names, overlap_of):
            overlap = overlap_of(sender.slice.shard, receiver.slice.shard)
            route = Route(sender.rank, receiver.rank, sender.group, receiver.group, overlap)
            _check_route(names[0], route, source, target, packed_tokens)
            routes[route] += (
                Match((offered.fields[name][sender], wanted.fields[name][receiver]), heads.start, len(heads))
                for name in share
            )
    return routes


def _agreed(name: str, offered: _Engine, wanted: _Engine) -> _Meaning:
    if name not in offered.meanings:
        raise Incompatible(f"the layer {name!r}", "absent", "present", causes.LAYERS)
    for theirs in offered.meanings[name]:
        for ours in wanted.meanings[name]:
            for what, source, target in zip(_Meaning._fields, theirs, ours, strict=True):
                if source != target:
                    cause = _CAUSES.get(what) or causes.of_format(theirs.format, ours.format)
                    raise Incompatible(f"{what} of {name!r}", source, target, cause)
    return next(iter(wanted.meanings[name]))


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
    # A side without the hybrid cache manager keeps windowed layers in full, and then names no window.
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
    senders: Sequence[_Keeper],
    receivers: Sequence[_Keeper],
    names: list[str],
    overlap_of: Callable[[Shard, Shard], Overlap],
) -> Iterator[tuple[_Keeper, _Keeper, range, list[str]]]:
    """Cover each receiver's slice once, for every one of `names`: (sender, receiver, heads, names)."""
    offers = _replicas(senders)
    dealt = senders[0].slice.shard
    for need, needers in _replicas(receivers).items():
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
                for sender, receiver, share in _spread(offers[offer], needers, names):
                    yield sender, receiver, heads, share
                head = heads.stop


def _replicas(keepers: Sequence[_Keeper]) -> dict[_Slice, list[_Keeper]]:
    replicas = defaultdict(list)
    for keeper in keepers:
        replicas[keeper.slice].append(keeper)
    return replicas


def _spread(
    senders: list[_Keeper], receivers: list[_Keeper], names: list[str]
) -> Iterator[tuple[_Keeper, _Keeper, list[str]]]:
    """Give replicas even shares of the (receiver, field) jobs. Shares are unbroken, to keep lanes few."""
    jobs = len(receivers) * len(names)
    for nth, sender in enumerate(senders):
        job, end = (-(-jobs * n // len(senders)) for n in (nth, nth + 1))
        while job < end:
            receiver, first = divmod(job, len(names))
            share = names[first : first + end - job]
            yield sender, receivers[receiver], share
            job += len(share)
