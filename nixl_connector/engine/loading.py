"""The target's half of the scheduler side: what each request asks of a peer, and where that is to land."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from nixl_connector.engine import patches
from nixl_connector.engine.cache import Cache
from nixl_connector.engine.kv_cache.specs import free_unread_blocks
from nixl_connector.engine.metadata import RecvFence
from nixl_connector.engine.setup import Setup
from nixl_connector.engine.weight_versions import WeightVersions
from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.recv_set import RecvSet, RecvSpec
from nixl_connector.handoff.scheduler.scheduling import Tables
from nixl_connector.handoff.ticket import read_ticket
from nixl_connector.layout.geometry import Kind


class Loader:
    def __init__(
        self,
        recvs: RecvSet,
        cache: Cache,
        setup: Setup,
        engine: patches.Engine,
        weight_versions: WeightVersions,
    ) -> None:
        self._recvs, self._post = recvs, recvs.scheduling.post
        self._cache, self._setup, self._engine, self._weight_versions = cache, setup, engine, weight_versions
        self._fences: list[RecvFence] = []  # For the next step.

    def ask(self, request: Any, prompt: Prompt, *, required: bool) -> None:
        spec = RecvSpec(
            tokens=request.num_prompt_tokens - self._cache.kept_back_tokens,
            required=required and self._setup.misses_fail and not self._engine.recomputes_failures,
            least_tokens=1 if required else max(1, self._setup.settings.kv_recompute_threshold),
            weights=None if self._setup.settings.allow_stale_kv else self._weight_versions.wanted_by(request),
            is_earlier_turn=not required,
        )
        miss = partial(self._recvs.add_missed, request.request_id, spec, now=time.monotonic())
        try:
            ticket = read_ticket(request.kv_transfer_params)
        except BadInput as problem:
            miss(Reason.BAD_TICKET, str(problem))
            return
        if required and ticket.finds_media_missing(prompt):
            # Computing it here would read the placeholders as text, and answer wrongly.
            self._engine.fail(request)
            doomed, detail = replace(spec, required=True), "it came without its media"
            self._recvs.add_missed(request.request_id, doomed, Reason.MISMATCH, detail, time.monotonic())
            self.decline(request)
        elif not self._setup.trust.may_dial(ticket.address, ticket.signature):
            miss(Reason.UNTRUSTED, f"the ticket names {ticket.address}")
        elif not self._setup.receives:
            miss(Reason.WRONG_ROLE, "")
        elif self._engine.is_asleep:
            miss(Reason.RESET, "the engine is asleep")
        elif spec.tokens > 0:
            self._recvs.add(request.request_id, spec, ticket, prompt)

    def decline(self, request: Any) -> None:
        """The request will not run, so the hold that its ticket names can go. That is no fallback."""
        with suppress(BadInput):
            ticket = read_ticket(request.kv_transfer_params)
            if self._setup.trust.may_dial(ticket.address, ticket.signature):
                self._post(commands.DeclineTicket(ticket))

    def load(self, request: Any, blocks: Any, external_tokens: int) -> None:
        receiving = self._recvs.requests.get(request.request_id)
        if receiving is None:
            return
        if not external_tokens:
            self._recvs.remove(request.request_id)
            return
        end = receiving.local_tokens + external_tokens
        # A source with a prefix hit lacks the blocks that a drafter will never read. Left unfilled here,
        # they would enter the prefix cache.
        if free_unread_blocks(self._engine.manager, request.request_id, end + self._cache.kept_back_tokens):
            blocks = self._engine.manager.get_blocks(request.request_id)
        tables = self._cache.tables(blocks.get_block_ids(), end)
        starts = {
            index: _first_empty(blocks.blocks[index], receiving.local_tokens // group.block_tokens)
            * group.block_tokens
            for index, group in self._cache.groups.items()
            if group.kind is not Kind.STATE
        }
        if (fence := self._recvs.load(request.request_id, external_tokens, tables, starts)) is not None:
            self._fences.append(RecvFence(fence, self._pages_to_zero(tables), self._gets_idle_blocks()))

    def build_step(self) -> list[RecvFence]:
        fences, self._fences = self._fences, []
        return fences

    def _gets_idle_blocks(self) -> bool:
        # A drafter still runs when its step's output is out, and zeroing is queued behind the step in flight.
        is_touched = self._cache.has_drafter or self._cache.config.needs_kv_cache_zeroing
        return not is_touched and self._engine.frees_only_idle_blocks

    def _pages_to_zero(self, tables: Tables) -> tuple[tuple[int, int], ...]:
        """vLLM leaves loaded blocks unzeroed, and what another group left in a tail could read as NaN."""
        if not self._cache.config.needs_kv_cache_zeroing:
            return ()
        return tuple(
            (index, tables[index][-1])
            for index, group in self._cache.groups.items()
            if group.kind is not Kind.STATE
        )


def _first_empty(blocks: Sequence[Any], position: int) -> int:
    """Where the blocks start that vLLM has newly allocated in one group, given where the local hit ends.

    A hit does not cover a group that is not prefix-cached, so there they start before it.
    """
    # A block that was hit may have lost its hash since, and must not be written while others read it.
    while (
        position
        and not (block := blocks[position - 1]).is_null
        and block.block_hash is None
        and block.ref_cnt == 1
    ):
        position -= 1
    while position < len(blocks) and blocks[position].is_null:
        position += 1
    return position
