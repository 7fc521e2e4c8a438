"""The save set: the requests whose KV is to be handed over, and the blocks that are pinned for them.

A block is saved once, in the step that completes it. Saving copies nothing: it pins the block and tells
the control thread, which lets it be read as soon as every worker has finished that step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import lcm

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands
from nixl_connector.handoff.commands import Tables
from nixl_connector.handoff.control.holds import needed_positions
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.pins import Pins
from nixl_connector.layout.geometry import Group, Kind
from nixl_connector.metrics import Metric, Stats

# Saved ahead of a sliding window, since a target with larger blocks fills its first one from the start.
WINDOW_SLACK_TOKENS = 256
# How long the control thread gets to evict a hold, before a running request is preempted instead.
EVICTION_WAIT_S = 0.05


@dataclass(frozen=True, slots=True)
class Save:
    hold: str
    prompt: Prompt
    tokens: int  # How many of the prompt's are handed over.
    final_at: int  # How many tokens must be computed for the KV of all those to be final.
    shared_id: str = ""
    saved_tokens: int = 0


class SaveSet:
    def __init__(
        self,
        pins: Pins,
        post: Callable[[commands.Command], None],
        stats: Stats,
        groups: dict[int, Group],
        lookahead_tokens: int,
        new_hold_id: Callable[[], str],
    ) -> None:
        self._pins, self._post, self._stats = pins, post, stats
        self._groups, self._lookahead_tokens, self._new_hold_id = groups, lookahead_tokens, new_hold_id
        self.requests: dict[str, Save] = {}
        self.pinned: dict[str, list[int]] = {}  # By hold. An entry outlives its request, until the release.
        self.started: set[str] = set()  # The requests that have saved something. The others only queue.
        self._kept: set[str] = set()  # The holds of finished requests. Only those can be evicted.
        self._pinned_blocks = 0
        self._is_short = False  # In this step.
        self._short_since: float | None = None  # Since when room has been lacking, with no hold released.

    def add(
        self, request_id: str, prompt: Prompt, tokens: int, prefill_tokens: int, shared_id: str = ""
    ) -> None:
        """Offer the first `tokens` tokens of a prompt of which this engine computes `prefill_tokens`."""
        final_at = min(tokens + self._lookahead_tokens, prefill_tokens)
        save = self.requests[request_id] = Save(self._new_hold_id(), prompt, tokens, final_at, shared_id)
        self.pinned[save.hold] = []
        self._post(commands.AddHold(save.hold, prompt, tokens, shared_id))

    def is_saving(self, request_id: str) -> bool:
        """Whether the request has KV left to save. It has none if its target has let the hold go."""
        save = self.requests.get(request_id)
        return save is not None and save.saved_tokens < save.tokens and save.hold in self.pinned

    def save(
        self,
        request_id: str,
        computed: int,
        tables: Callable[[int], Tables],
        weights: str,
        fence: int,
        hit_tokens: int = 0,
    ) -> int:
        """Pin the blocks that are final once `computed` tokens are. Returns how many tokens that adds."""
        save = self.requests[request_id]
        start, end = save.saved_tokens, self._final_tokens(save, computed)
        if end <= start or save.hold not in self.pinned:
            return 0
        by_group = tables(end)
        blocks = []
        for index, group in self._groups.items():
            positions = _new_positions(group, start, end, save.tokens)
            if ids := by_group[index][positions.start : positions.stop]:
                blocks.append(commands.TableSlice(index, positions.start, ids))
                real = [block for block in ids if block != commands.NULL_BLOCK]
                self._pins.pin(real)
                self.pinned[save.hold] += real
                self._count(len(real))
        self.requests[request_id] = replace(save, saved_tokens=end)
        self.started.add(request_id)
        self._post(commands.SaveBlocks(save.hold, fence, end, tuple(blocks), weights, hit_tokens))
        return end - start

    def restart(self, request_id: str) -> bool:
        """Give a preempted request a new, empty hold. Returns whether it had saved anything."""
        save = self.requests.get(request_id)
        if save is None or not save.saved_tokens or save.hold not in self.pinned:
            return False
        self._revoke(save.hold, Reason.PREEMPTED)
        self.started.remove(request_id)
        self.add(request_id, save.prompt, save.tokens, save.final_at, save.shared_id)
        return True

    def remove(self, request_id: str, keep_s: float | None, *, is_optional: bool = False) -> Save | None:
        """Take the request out. A complete hold is kept for `keep_s`, if given. Any other is revoked."""
        save = self.requests.pop(request_id, None)
        if save is None:
            return None
        self.started.discard(request_id)
        if keep_s is not None and save.saved_tokens == save.tokens:
            if save.hold in self.pinned:
                self._kept.add(save.hold)
            self._post(commands.KeepHold(save.hold, keep_s, is_optional))
        else:
            self._revoke(save.hold, Reason.ABORTED)
        return save

    def revoke_saved(self, reason: Reason) -> None:
        """Revoke every hold that has KV. Requests that have yet to start keep theirs."""
        unstarted = {save.hold for save in self.requests.values() if not save.saved_tokens}
        for hold in [hold for hold in self.pinned if hold not in unstarted]:
            self._revoke(hold, reason)

    def offer_again(self) -> None:
        """Tell a new control thread of the holds that are left after `revoke_saved`."""
        for save in self.requests.values():
            if save.hold in self.pinned:
                self._post(commands.AddHold(save.hold, save.prompt, save.tokens, save.shared_id))

    def make_room(self, blocks: int) -> None:
        """Have the control thread evict holds that no target waits for, until this many blocks are free."""
        self._post(commands.EvictHolds(self._pinned_blocks - blocks))

    def evict_all(self) -> None:
        self.make_room(self._pinned_blocks)

    def may_make_room(self, now: float) -> bool:
        """Whether it is still worth waiting for `make_room` to have an effect."""
        if not self._kept:
            return False
        self._is_short = True
        if self._short_since is None:
            self._short_since = now
        return now < self._short_since + EVICTION_WAIT_S

    def end_step(self) -> None:
        """A step that lacked no room ends a shortage, so the next one gets its own wait."""
        if not self._is_short:
            self._short_since = None
        self._is_short = False

    def release(self, hold: str) -> None:
        self._kept.discard(hold)
        if blocks := self.pinned.pop(hold, None):
            self._short_since = None
            # Last block first, as vLLM frees them: its prefix cache then evicts tails before heads.
            self._pins.unpin(blocks[::-1])
            self._count(-len(blocks))

    def _revoke(self, hold: str, reason: Reason) -> None:
        # In this order, so that the control thread learns of it before any worker can have reused a block.
        self._post(commands.RevokeHold(hold, reason))
        self.release(hold)

    def _final_tokens(self, save: Save, computed: int) -> int:
        if computed >= save.final_at:
            return save.tokens
        stride = lcm(*(group.block_tokens for group in self._groups.values() if group.kind is not Kind.STATE))
        return min(computed - self._lookahead_tokens, save.tokens - 1) // stride * stride

    def _count(self, blocks: int) -> None:
        self._pinned_blocks += blocks
        self._stats.add(Metric.HELD, self._pinned_blocks)


def _new_positions(group: Group, start: int, end: int, total: int) -> range:
    """The table entries that tokens [start, end) complete, of those that a hand-off of `total` needs."""
    needed = needed_positions(group, total)
    if group.kind is Kind.STATE:
        return needed if end == total else range(0)
    first = max(start // group.block_tokens, needed.start - WINDOW_SLACK_TOKENS // group.block_tokens)
    return range(first, needed.stop if end == total else end // group.block_tokens)
