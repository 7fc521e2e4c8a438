"""The requests whose KV is to be handed over, and the blocks that are pinned for them.

A block is saved once, in the step that completes it. Saving copies nothing: it pins the block and tells
the control thread, which offers it as soon as every worker has finished that step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import lcm

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands
from nixl_connector.handoff.control.holds import needed_positions
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.scheduling import Scheduling, Tables
from nixl_connector.layout.geometry import Group, Kind
from nixl_connector.metrics import Metric

# A target with larger blocks fills the first block of its window from that block's start.
WINDOW_SLACK_TOKENS = 256
GIVE_WAY_S = (
    0.05  # How long the control thread gets to release a hold, before a running request is preempted instead.
)


@dataclass(slots=True)
class _Saving:
    hold: str
    prompt: Prompt
    tokens: int
    final_at: int  # How many tokens must be computed for all `tokens` to be final.
    saved_tokens: int = 0


@dataclass(slots=True)
class SaveSet:
    scheduling: Scheduling
    groups: dict[int, Group]
    lookahead_tokens: int
    new_hold_id: Callable[[], str]  # Unguessable, as whoever shows the id can end the hold.
    requests: dict[str, _Saving] = field(default_factory=dict)
    pinned: dict[str, list[int]] = field(default_factory=dict)  # By hold, from its offer to its release.
    _pinned_blocks: int = 0
    _short_since: float | None = None  # Since when room has been lacking, with no hold released.

    def add(self, request_id: str, prompt: Prompt, tokens: int, prefill_tokens: int) -> None:
        """Offer the first `tokens` tokens of a prompt of which this engine computes `prefill_tokens`."""
        final_at = min(tokens + self.lookahead_tokens, prefill_tokens)
        saving = self.requests[request_id] = _Saving(self.new_hold_id(), prompt, tokens, final_at)
        self.pinned[saving.hold] = []
        self.scheduling.post(commands.AddHold(saving.hold, prompt, tokens))

    def is_saving(self, request_id: str) -> bool:
        saving = self.requests.get(request_id)
        return saving is not None and saving.saved_tokens < saving.tokens and saving.hold in self.pinned

    def save(
        self, request_id: str, computed: int, tables: Callable[[int], Tables], weights: str
    ) -> int | None:
        """Save what is final once `computed` tokens are. Returns the fence to pass, if anything is new."""
        saving = self.requests[request_id]
        start, end = saving.saved_tokens, self._final_tokens(saving, computed)
        if end <= start or saving.hold not in self.pinned:  # Its peer may have let the hold go.
            return None
        by_group = tables(end)
        blocks = []
        for index, group in self.groups.items():
            positions = _new_positions(group, start, end, saving.tokens)
            if ids := by_group[index][positions.start : positions.stop]:
                blocks.append(commands.TableSlice(index, positions.start, ids))
                real = [block for block in ids if block != commands.NULL_BLOCK]
                self.scheduling.pins.pin(real)
                self.pinned[saving.hold] += real
                self._count(len(real))
        saving.saved_tokens, fence = end, next(self.scheduling.numbers)
        self.scheduling.post(commands.SaveBlocks(saving.hold, fence, end, tuple(blocks), weights))
        return fence

    def restart(self, request_id: str, reason: Reason) -> bool:
        """The request has lost its blocks and will be computed again. Returns whether any were unpinned."""
        saving = self.requests.get(request_id)
        if saving is None or not saving.saved_tokens or saving.hold not in self.pinned:
            return False
        self._revoke(saving.hold, reason)
        self.add(request_id, saving.prompt, saving.tokens, saving.final_at)
        return True

    def finish(
        self, request_id: str, lease_s: float | None, *, is_optional: bool = False
    ) -> tuple[str, int] | None:
        """Take the request out. With a lease, returns its hold's id and prompt length; else revokes it."""
        saving = self.requests.pop(request_id, None)
        if saving is None:
            return None
        if lease_s is not None and saving.saved_tokens == saving.tokens:
            self.scheduling.post(commands.KeepHold(saving.hold, lease_s, is_optional))
        else:
            self._revoke(saving.hold, Reason.ABORTED)
        return (saving.hold, len(saving.prompt.token_ids)) if lease_s is not None else None

    def revoke_saved(self, reason: Reason) -> None:
        """Revoke every hold that has KV. Requests that have yet to start keep their offers."""
        unstarted = {saving.hold for saving in self.requests.values() if not saving.saved_tokens}
        for hold in [hold for hold in self.pinned if hold not in unstarted]:
            self._revoke(hold, reason)

    def make_room(self, blocks: int) -> None:
        """Have holds that no peer has asked about give way, until this many more blocks are unpinned."""
        self.scheduling.post(commands.EvictHolds(self._pinned_blocks - blocks))

    def offer_again(self) -> None:
        """To a new control thread, once all that had been saved is revoked."""
        for saving in self.requests.values():
            if saving.hold in self.pinned:
                self.scheduling.post(commands.AddHold(saving.hold, saving.prompt, saving.tokens))

    def may_make_room(self, now: float) -> bool:
        """Whether `make_room` may yet have an effect. Kept conversations fill a cache in normal use."""
        if self.pinned.keys() <= {saving.hold for saving in self.requests.values()}:
            return False
        if self._short_since is None:
            self._short_since = now
        return now < self._short_since + GIVE_WAY_S

    def release(self, hold: str) -> None:
        if blocks := self.pinned.pop(hold, None):
            self._short_since = None
            # Last block first, as vLLM frees them: its prefix cache then evicts tails before heads.
            self.scheduling.pins.unpin(blocks[::-1])
            self._count(-len(blocks))

    def _revoke(self, hold: str, reason: Reason) -> None:
        # In this order, so that the control thread learns of it before any worker can have reused a block.
        self.scheduling.post(commands.RevokeHold(hold, reason))
        self.release(hold)

    def _final_tokens(self, saving: _Saving, computed: int) -> int:
        if computed >= saving.final_at:
            return saving.tokens
        stride = lcm(*(group.block_tokens for group in self.groups.values() if group.kind is not Kind.STATE))
        return min(computed - self.lookahead_tokens, saving.tokens - 1) // stride * stride

    def _count(self, blocks: int) -> None:
        self._pinned_blocks += blocks
        self.scheduling.stats.add(Metric.HELD, self._pinned_blocks)


def _new_positions(group: Group, start: int, end: int, total: int) -> range:
    """The entries that [start, end) completes, of those that a hand-off of `total` tokens needs."""
    needed = needed_positions(group, total)
    if group.kind is Kind.STATE:
        return needed if end == total else range(0)
    first = max(start // group.block_tokens, needed.start - WINDOW_SLACK_TOKENS // group.block_tokens)
    return range(first, needed.stop if end == total else end // group.block_tokens)
