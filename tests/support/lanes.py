"""Cuts and locates a lane's parts in one go, where the connector does so one at a time."""

from nixl_connector.layout.located import Located


def split(lane, first, end, limit_bytes=1 << 30):
    parts, span = [], lane.whole(first, end) if first < end else None
    left_bytes = span.nbytes if span else 0
    while left_bytes:
        parts.append(lane.next_part(span, parts[-1] if parts else None, limit_bytes))
        left_bytes -= parts[-1].nbytes
    return parts


def cut(lane, side, part, block_ids):
    return Located(lane, side, part, block_ids).cut(part)


def in_table(lane, side, span, table):
    """A span, located by a whole block table."""
    return Located(lane, side, span, [table[position] for position in lane.positions(side, span)])
