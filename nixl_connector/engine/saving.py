"""The source's half of the scheduler side: what each request offers, and what each step makes final."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.request import RequestStatus

from nixl_connector.engine import next_token, patches
from nixl_connector.engine.cache import Cache
from nixl_connector.engine.metadata import SaveFence
from nixl_connector.engine.prompts import prompt_of
from nixl_connector.engine.setup import Setup
from nixl_connector.engine.unsafe import Feature
from nixl_connector.engine.weight_versions import WeightVersions
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.save_set import SaveSet
from nixl_connector.layout.geometry import Kind


class Saver:
    def __init__(
        self,
        saves: SaveSet,
        cache: Cache,
        setup: Setup,
        engine: patches.Engine,
        weight_versions: WeightVersions,
        vocab_size: int,
    ) -> None:
        self._saves, self._post = saves, saves.scheduling.post
        self._cache, self._setup, self._engine, self._weight_versions = cache, setup, engine, weight_versions
        self._fences: list[SaveFence] = []  # For the next step.
        self._vocab_size = vocab_size
        self._next_tokens: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # Of requests that stop early.

    def build_step(self, output: Any, unplaced: tuple[Any, int] | None) -> list[SaveFence]:
        """`unplaced` is a request that the step had no blocks for, with its local hit."""
        if self._saves.pinned:
            self._restart(output.preempted_req_ids or ())
            self._save_scheduled(output)
            self._relieve_pressure(output, unplaced)
        fences, self._fences = self._fences, []
        return fences

    def offer(self, request: Any, prompt: Prompt) -> None:
        tokens = request.num_prompt_tokens - self._cache.kept_back_tokens
        if tokens <= 0:
            return
        if self._cache.is_recurrent:
            # Stopping early would drop a prompt logprob, or cut a picture in two.
            if patches.wants_all_computed(request) or any(
                m.first_token + m.tokens > tokens for m in prompt.media
            ):
                return
            token = next_token.token_at(request, tokens, self._vocab_size)
            if self._cache.lookahead_tokens and token is not None and request.sampling_params is not None:
                self._next_tokens[request] = token
            patches.shorten_prompt(request, tokens)
        self._saves.add(request.request_id, prompt, tokens, request.num_prompt_tokens)

    def allocated(self, request: Any) -> None:
        if (token := self._next_tokens.pop(request, None)) is not None:
            next_token.sample_only(request, token)

    def _save_scheduled(self, output: Any) -> None:
        for request_id, new_tokens in output.num_scheduled_tokens.items():
            if not self._saves.is_saving(request_id):
                continue
            computed = self._engine.request(request_id).num_computed_tokens
            block_ids = self._engine.manager.get_block_ids(request_id)
            if (
                computed
                and not self._saves.requests[request_id].saved_tokens
                and self._is_hit_final(output, block_ids)
            ):
                self._save(request_id, computed, block_ids, cached=True)
            self._save(request_id, computed + new_tokens, block_ids, cached=False)

    def _is_hit_final(self, output: Any, block_ids: Sequence[Sequence[int]]) -> bool:
        """vLLM also hits on blocks that another request, or another connector, fills in this same step."""
        if output.has_sync_kv_loads or self._cache.is_recurrent:
            return False
        return len(output.num_scheduled_tokens) == 1 or all(map(self._engine.has_one_user, block_ids))

    def _save(
        self, request_id: str, computed: int, block_ids: Sequence[Sequence[int]], *, cached: bool
    ) -> None:
        weights = self._weight_versions.of(self._engine.request(request_id))
        fence = self._saves.save(request_id, computed, partial(self._cache.tables, block_ids), weights)
        if fence is not None:
            self._fences.append(SaveFence(fence, cached))

    def _restart(self, preempted: Iterable[str]) -> bool:
        return sum(self._saves.restart(request_id, Reason.PREEMPTED) for request_id in preempted) > 0

    def _relieve_pressure(self, output: Any, unplaced: tuple[Any, int] | None) -> None:
        if self._engine.is_shutting_down:
            self._post(commands.EvictHolds(down_to_blocks=0))
        elif unplaced is not None:
            request, local_tokens = unplaced
            # An estimate, which may err low as the next step asks again.
            growing = [group.block_tokens for group in self._cache.groups.values() if group.kind is Kind.FULL]
            needed = sum((request.num_tokens - local_tokens) // block_tokens for block_tokens in growing)
            lacking = needed + len(self._cache.groups) - self._engine.free_blocks
            # With room to spare it may have met a budget instead, but not in a step that runs nothing.
            if lacking > 0 or not output.num_scheduled_tokens:
                self._saves.make_room(max(lacking, 1))

    def keep_conversation(self, request: Any, block_ids: Sequence[Sequence[int]]) -> tuple[str, int] | None:
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        tokens = min(computed, request.num_tokens - self._cache.kept_back_tokens)
        state_moved_on = self._cache.is_recurrent and request.num_computed_tokens != tokens
        if tokens <= 0 or state_moved_on or request.prompt_embeds is not None or request.resumable:
            return None
        if Feature.KEEPING_CONVERSATIONS in self._setup.switched_off or self._weight_versions.is_useless(
            request
        ):
            return None
        self._saves.add(request.request_id, prompt_of(request, with_output=True), tokens, tokens)
        self._save(request.request_id, tokens, block_ids, cached=True)
        return self._saves.finish(
            request.request_id, self._setup.settings.decoder_kv_blocks_ttl, is_optional=True
        )

    def free_for_running(self) -> bool:
        """A running request lacks a block. Returns whether to wait for one, rather than preempt."""
        if not self._saves.pinned:
            return False
        self._saves.make_room(1)
        # A request that was just preempted has freed nothing yet, and others would be preempted in vain.
        preempted = RequestStatus.PREEMPTED
        if self._restart([r for r in self._saves.requests if self._engine.request(r).status == preempted]):
            return True
        return self._saves.may_make_room(time.monotonic())
