"""What a source offers of its prefix cache: the answer to a look-up, and a hold for an ask.

Such a hold pins nothing. The source checks its blocks before it writes a grant, and again before the vouch.
"""

from functools import partial

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import wire
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.holds import Hold, HoldPhase
from nixl_connector.handoff.control.prefix_index import Prefix, PrefixIndex
from nixl_connector.handoff.control.remote_targets import RemoteTarget
from nixl_connector.handoff.links import LINK_TOKENS
from nixl_connector.handoff.names import DIGEST_BYTES, mixed_version
from nixl_connector.layout.planner import Lane

MAX_SERVED = 32


class ServedPrefixes:
    def __init__(self, context: Context, index: PrefixIndex) -> None:
        self._context, self._index = context, index
        self.by_lease: dict[int, Prefix] = {}

    def answer(self, target: RemoteTarget, look_up: wire.LookUp) -> wire.Found:
        prefix = self._find(target, look_up.links, look_up.first_link, look_up.tokens)
        return wire.Found(
            target.session,
            look_up.number,
            prefix.tokens,
            prefix.may_go_on,
            self._refusal(prefix, look_up.weights) if prefix.tokens else None,
            target.token_wire_s if prefix.tokens else 0,
            self._context.prefill_rate.token_s,
        )

    def hold(self, lease: int, target: RemoteTarget, announce: wire.Announce) -> Hold | Reason:
        """A hold of the longest prefix for that lease alone, or else why there is none."""
        prefix = self._find(target, announce.links, 0, announce.tokens)
        if reason := self._refusal(prefix, announce.weights) if prefix.tokens else Reason.EVICTED:
            return reason
        self.by_lease[lease] = prefix
        versions = prefix.versions
        return Hold(
            "",
            (),
            prefix.tokens,
            phase=HoldPhase.FINISHED,
            tables=self._index.tables(prefix),
            ready_tokens=prefix.tokens,
            weights=versions.pop() if len(versions) == 1 else mixed_version(self._context.info.engine),
        )

    def is_evicted(self, lease: int) -> bool:
        return lease in self.by_lease and not self._index.is_intact(self.by_lease[lease])

    def end(self, lease: int) -> None:
        self.by_lease.pop(lease, None)

    def _find(self, target: RemoteTarget, links: bytes, first_link: int, most: int) -> Prefix:
        def link_at(tokens: int) -> bytes:
            end = (tokens // LINK_TOKENS - first_link) * DIGEST_BYTES
            return links[end - DIGEST_BYTES : end]

        most = min(most, (first_link + len(links) // DIGEST_BYTES) * LINK_TOKENS)
        return self._index.find(link_at, first_link * LINK_TOKENS, most, partial(_first_needed, target.lanes))

    def _refusal(self, prefix: Prefix, weights: str | None) -> Reason | None:
        if weights is not None and prefix.versions - {weights}:
            return Reason.WEIGHTS
        return Reason.OVERLOADED if len(self.by_lease) >= MAX_SERVED else None


def _first_needed(lanes: tuple[Lane, ...], end: int) -> dict[int, int] | None:
    """The target's shape decides, since it fills a window's first block from that block's beginning."""
    firsts: dict[int, int] = {}
    for lane in lanes:
        if lane.floor(end) != end:
            return None
        firsts[lane.source_group] = min(firsts.get(lane.source_group, end), lane.span(0, end)[0])
    return firsts
