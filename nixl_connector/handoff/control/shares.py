"""What each of a source's workers is to write of a grant. Only KV that is on offer and computed passes."""

from collections.abc import Iterable

from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control import version_1
from nixl_connector.handoff.control.holds import Hold
from nixl_connector.handoff.control.leases import Lease
from nixl_connector.layout.bundles import SOURCE
from nixl_connector.layout.planner import Lane, Part


class ShortWindow(ValueError):
    """The source does not have a window as far back as the target's first block of it begins."""


def shares_of(lease: Lease, hold: Hold, grant: wire.Grant | wire.Claim) -> dict[int, orders.WriteShare]:
    """The order for each rank that has a share. Raises ValueError if the grant asks for anything else."""
    lanes, relayed, layers = lease.target.lanes, None, None
    if isinstance(grant, wire.Claim):
        parts, relayed = (
            {grant.lane: grant.part},
            version_1.as_notification(grant, lease.target.cost.through_host),
        )
    else:
        layers = grant.layers
        parts = {at: _lane(lanes, at).narrowed(layers).whole(first, end) for at, first, end in grant.spans}
        if not 0 < len(parts) == len(grant.spans):
            raise ValueError("the grant names no lane, or one twice")
    spans: dict[int, list[orders.Span]] = {}
    for span in _spans(lease, hold, parts.items(), layers):
        spans.setdefault(lanes[span.lane].source_rank, []).append(span)
    named = grant.session, grant.ask, grant.lease, grant.number
    return {rank: orders.WriteShare(*named, tuple(share), relayed, layers) for rank, share in spans.items()}


def _lane(lanes: tuple[Lane, ...], index: int) -> Lane:
    if index >= len(lanes):
        raise ValueError("the grant is for a lane that does not exist")
    return lanes[index]


def _spans(
    lease: Lease, hold: Hold, parts: Iterable[tuple[int, Part]], layers: frozenset[str] | None
) -> Iterable[orders.Span]:
    found: dict[tuple[int, range], tuple[int, ...] | None] = {}  # Most lanes have the same blocks.
    ready_tokens = hold.ready_tokens_in(layers)
    for index, part in parts:
        lane = _lane(lease.target.lanes, index)
        group, positions = lane.source_group, lane.narrowed(layers).positions(SOURCE, part)
        final = ready_tokens == hold.tokens or part.end_token <= ready_tokens
        if not final or lane.floor(part.end_token - 1) >= lease.tokens:
            raise ValueError("the grant is for KV that is not on offer")
        if (group, positions) not in found:
            found[group, positions] = commands.blocks_at(hold.tables.get(group, []), positions)
        if (blocks := found[group, positions]) is None:
            raise ShortWindow(
                f"the receiver needs token {part.first_token}, which has left the sender's attention window: "
                "--block-size or --disable-hybrid-kv-cache-manager differs"
            )
        yield orders.Span(index, part, blocks)
