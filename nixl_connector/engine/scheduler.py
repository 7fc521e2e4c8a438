"""The connector inside vLLM's scheduler. It reads vLLM's objects, and drives the scheduler core with them."""

import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from nixl_connector.engine import next_token, patches, prometheus
from nixl_connector.engine.adapters import AdapterTracker, adapter_of
from nixl_connector.engine.kv_cache import describe, fingerprint
from nixl_connector.engine.kv_cache.specs import free_unread_blocks
from nixl_connector.engine.lifecycle import EngineLifecycle, VllmCachedKV
from nixl_connector.engine.metadata import NixlConnectorMetadata, NixlHandshakeMetadata
from nixl_connector.engine.prefix_cache import cache_to_serve
from nixl_connector.engine.prefix_sharing import PrefixSharing
from nixl_connector.engine.prompts import prompt_of
from nixl_connector.engine.setup import Setup
from nixl_connector.engine.vllm_types import (
    KVCacheBlock,
    KVCacheBlocks,
    KVCacheConfig,
    KVConnectorOutput,
    Request,
    RequestStatus,
    SchedulerOutput,
)
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import routers
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.peer_failures import PeerFailures
from nixl_connector.handoff.scheduler.core import Conversation, SchedulerCore
from nixl_connector.handoff.scheduler.recv_set import LoadResult, Recv
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.handoff.ticket import NO_HOLD, is_set, write_ticket
from nixl_connector.layout.geometry import Kind
from nixl_connector.log import log
from nixl_connector.transport.control.thread import ControlThread

if TYPE_CHECKING:
    from nixl_connector.engine.traces import Traces

_BlockIds = Sequence[Sequence[int]]  # By cache group.


class NixlConnectorScheduler:
    """Its public methods are vLLM's hooks, in the order in which a request meets them."""

    def __init__(
        self,
        vllm_config: Any,
        kv_cache_config: KVCacheConfig,
        setup: Setup,
        engine: patches.Engine,
        workers: Sequence[NixlHandshakeMetadata],
    ) -> None:
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._setup, self._engine = setup, engine
        prometheus.warn_if_unexported()
        all_groups = describe.describe_groups(vllm_config, kv_cache_config)
        self._groups = {index: all_groups[index] for index in describe.travelling_group_ids(kv_cache_config)}
        self._tables = partial(describe.block_tables, all_groups, kv_cache_config)
        self._has_drafter = fingerprint.drafting(vllm_config) is not None
        self._lookahead_tokens = fingerprint.lookahead_tokens(vllm_config)
        self._next_tokens: WeakKeyDictionary[Request, int] = WeakKeyDictionary()  # See next_token.py.
        self._loads: WeakKeyDictionary[Request, Recv] = WeakKeyDictionary()
        self._pinned_to_rank: WeakSet[Request] = WeakSet()
        self._parking = patches.Parking()
        self._traces = _start_traces(setup.traces_endpoint)

        # Both are worked out only once, as reloading weights rewrites the configuration.
        self._fingerprint, self._resolved_fingerprint = fingerprint.fingerprints(
            vllm_config, setup.settings, [worker.fingerprint for worker in workers]
        )
        weights = Weights(engine.weight_version, engine=secrets.token_hex(8))
        self._cached = VllmCachedKV(engine, weights, allow_stale=setup.settings.allow_stale_kv)
        self._workers = workers
        self._prefix_cache = self._sharing = None
        if setup.settings.share_prefixes:
            is_causal = all(worker.endpoint.info.geometry.causal for worker in workers)
            self._prefix_cache = cache_to_serve(
                vllm_config, engine.manager, self._groups, is_causal=is_causal
            )
        self.control_thread = self._start_control_thread()
        self.core = SchedulerCore(
            self.control_thread,
            engine,
            groups=self._groups,
            lookahead_tokens=self._lookahead_tokens,
            settings=setup.settings,
            trust=setup.trust,
            weights=weights,
            receives=setup.receives,
            misses_fail=setup.misses_fail and not engine.recomputes_failures,
            on_news=self._parking.wake,
            on_release=self._traces.hold_ended if self._traces else lambda released: None,
        )
        self.core.recvs.add_watcher(PeerFailures(self.core.stats, setup.trust))
        if self._traces is not None:
            self.core.recvs.add_watcher(self._traces)
        self._adapters = AdapterTracker(self.core, self._cached)
        if setup.settings.share_prefixes:
            self._sharing = PrefixSharing(
                self.core, engine, self._prefix_cache, self._prompt_of, reads_hints=setup.reads_llm_d_keys
            )
        try:
            patches.listen_to_commands(engine, EngineLifecycle(engine, self.core, self._cached))
            patches.listen_to_adapters(engine.core, self._adapters.add, self._adapters.remove)
            if self._prefix_cache is not None:
                patches.evict_unwritten_blocks(engine, self._groups)
        except BaseException:
            self.shutdown()  # Start-up ends here, and nobody else has a reference to the thread.
            raise
        patches.listen_to_arrivals(engine.core, self.on_arrival)
        self._parking.install(engine.scheduler)  # First, so that it sees the news of the step's poll.
        engine.poll_before_each_step(lambda: self.core.recvs.is_active and self.control_thread.has_events)
        engine.sleep_while_loading(
            lambda: self.core.awaiting_peers, self.core.awaits_look_up, self.core.note_idle
        )

    # A request's life.

    def on_arrival(self, request: Request, is_pinned_to_rank: bool = False) -> None:
        """Unlike the others, this is called by a patch, and on vLLM's input thread."""
        params = request.kv_transfer_params
        if self._setup.reads_llm_d_keys:
            routers.translate_llm_d(params)
        if self._setup.is_under_dynamo:
            patches.identify_made_up_media(request)
        if self._sharing is not None:
            self._sharing.on_arrival(request)
        if request.abort_immediately and is_set(params, patches.REJECTED_KEY):
            self.core.reject(str(params[patches.REJECTED_KEY]))
        elif _is_leg(request) and not (request.abort_immediately or self._engine.is_shutting_down):
            if is_pinned_to_rank:
                self._pinned_to_rank.add(request)
            # An alias can do no harm here, as nothing is loaded under these names.
            prompt = prompt_of(request, has_alias=True)
            self.core.note_arrival(
                request.request_id, prompt, params if is_set(params, "do_remote_prefill") else None
            )

    def on_new_request(self, request: Request) -> None:
        """Put the request in the save set, the recv set or both, as its `kv_transfer_params` say."""
        params = request.kv_transfer_params
        patches.drop_position_delta(params)
        if self._setup.reads_llm_d_keys:
            routers.translate_llm_d(params)
        if request.abort_immediately:  # vLLM's way of telling us that it has rejected a request.
            if _is_leg(request):
                self.core.accept(request.request_id)
                self.core.decline(params)
            return
        if self._setup.is_under_dynamo:
            patches.identify_made_up_media(request)
        if self._traces is not None:
            self._traces.on_new_request(request)
        self._adapters.use(request)
        if self._sharing is not None:  # Ahead of `_offer`, which may shorten the prompt.
            self._sharing.on_new_request(request)
        if _is_leg(request):
            self._add_leg(request)
        self._cached.outdate_superseded([request])  # Last, as it changes the salt that a leg is named by.

    def _add_leg(self, request: Request) -> None:
        params = request.kv_transfer_params
        prompt, decodes = self._prompt_of(request), is_set(params, "do_remote_prefill")
        if is_set(params, "do_remote_decode"):
            self._offer(request, prompt)
        self.core.accept(request.request_id)
        # The prefill leg of a conversation's next turn carries a ticket for the KV of the last.
        if decodes or (self._setup.settings.bidirectional_kv_xfer and params.get("remote_host") is not None):
            can_run = self.core.ask(
                request.request_id,
                prompt,
                params,
                time.monotonic(),
                adapter=adapter_of(request),
                is_earlier_turn=not decodes,
                is_asleep=self._engine.is_asleep,
            )
            if not can_run:
                self._engine.fail(request)

    def get_num_new_matched_tokens(self, request: Request, local_tokens: int) -> int | None:
        if self._engine.is_failing(request.request_id):
            return None
        tokens = self.core.match(request.request_id, request.num_tokens, local_tokens, time.monotonic())
        if self.core.recvs.must_fail(request.request_id):
            self._engine.fail(request)
            return None
        # Parking would cost a request its place in the queue, which the short wait for a prefix must not.
        if tokens is None and self.core.recvs.is_put_off(request.request_id):
            self._parking.put_off(request)
        return tokens

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        self._cached.allocated(request, for_load=bool(external_tokens))
        if (token := self._next_tokens.pop(request, None)) is not None:
            next_token.sample_only(request, token)
        recv = self.core.recvs.requests.get(request.request_id)
        if recv is not None and external_tokens:
            self._loads[request] = recv
            self._load(request, blocks, recv.local_tokens, external_tokens)
            return
        if recv is not None and recv.source_hit_tokens is not None and not recv.is_cache_hit:
            patches.report_cached_tokens(request, recv.source_hit_tokens)
        self.core.compute_here(request.request_id)

    def build_connector_meta(self, output: SchedulerOutput) -> NixlConnectorMetadata:
        """Save the blocks that this step completes, and tell the workers which fences to set."""
        core, now = self.core, time.monotonic()
        core.note_paused(self._engine.is_paused)
        core.take_events(now)
        self._cached.end_step()
        if core.saves.pinned:
            core.preempted(output.preempted_req_ids or ())
            for request_id in filter(core.saves.is_saving, output.num_scheduled_tokens):
                self._save(self._engine.request(request_id), output)
            if self._engine.is_shutting_down:
                core.saves.evict_all()
        if self._sharing is not None:
            self._sharing.on_step(output)
        saves, recvs = core.end_step(self._engine.free_blocks, is_empty=not output.num_scheduled_tokens)
        if not core.recvs.is_active:
            return NixlConnectorMetadata(saves, recvs)
        failed = list(core.recvs.take_results(LoadResult.FAILED))
        return NixlConnectorMetadata(saves, recvs, failed, wants_output=True)

    def update_connector_output(self, output: KVConnectorOutput) -> None:
        """Tell vLLM which loads have ended. Going through the workers, as is usual, would cost a step."""
        if results := self.core.take_results(time.monotonic(), LoadResult.LOADED, LoadResult.RECOMPUTE):
            output.finished_recving = {*(output.finished_recving or ()), *results}
            for request_id, result in results.items():
                request = self._engine.request(request_id)
                recv = self._loads.pop(request)
                if result is LoadResult.RECOMPUTE:
                    self._engine.recompute(request_id)
                elif not recv.is_cache_hit:
                    patches.report_cached_tokens(request, recv.source_hit_tokens)

    def request_finished(self, request: Request, block_ids: _BlockIds) -> dict[str, Any] | None:
        """Take the request out of both sets. Returns its `kv_transfer_params`: a ticket, if KV stays held."""
        completed = request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
        self._parking.forget(request)
        if request.kv_transfer_params:  # A streamed input's end marker arrives, but is no new request.
            self.core.accept(request.request_id)
        was_saving = request.request_id in self.core.saves.requests
        if self._sharing is not None:
            self._sharing.on_finish(request, completed=completed)
        # The next turn finds such a conversation in the prefix cache, and its ticket only says where.
        is_cached_turn = self._is_turn(request) and bool(
            self._prefix_cache and self._prefix_cache.has_replies
        )
        conversation = None if is_cached_turn else partial(self._conversation, request, block_ids)
        ticket = self.core.finish(request.request_id, completed=completed, conversation=conversation)
        is_prefill = was_saving or is_set(request.kv_transfer_params, "do_remote_decode")
        if ticket is None and completed and (is_prefill or is_cached_turn):
            ticket = self.core.ticket(NO_HOLD, 0, len(request.mm_features))  # Routers expect one anyway.
        if ticket is None:
            return None
        if self._traces is not None and (blocks := self.core.saves.pinned.get(ticket.hold)):
            self._traces.hold_began(request, ticket.hold, len(blocks), is_turn=not is_prefill)
        return write_ticket(
            ticket,
            for_decode=is_prefill,
            engine_id=self._vllm_config.kv_transfer_config.engine_id,
            tp_size=self._vllm_config.parallel_config.tensor_parallel_size,
            push=self._may_push(request) if is_prefill and self._setup.settings.concurrent_dispatch else None,
        )

    def _may_push(self, request: Request) -> bool:
        """Whether the router may send later legs at once. It keeps to that, and to this rank's address."""
        is_address_certain = not self._setup.shares_its_url or request in self._pinned_to_rank
        return is_address_certain and self.core.targets.take_router_tickets

    # The engine's life.

    def has_pending_block_frees(self) -> bool:
        """vLLM asks when a running request lacks a block. If we can free one, it preempts nobody."""
        if not self.core.saves.pinned:
            return False
        saving = map(self._engine.request, self.core.saves.started)
        preempted = [request.request_id for request in saving if request.status == RequestStatus.PREEMPTED]
        return self.core.wait_for_room(preempted, time.monotonic())

    def has_pending_push_work(self) -> bool:
        """Whether an idle engine must take a step for our sake."""
        engine, control_thread = self._engine, self.control_thread
        self.core.note_paused(engine.is_paused)  # A paused engine takes no step, but vLLM does ask this.
        has_news = control_thread.has_samples or self.core.stats.samples or engine.has_unpublished_events
        if control_thread.has_events or (has_news and not engine.is_paused):
            return True
        # The control thread serves a hold without any step, and wakes the engine to free it.
        must_poll = not (engine.can_be_woken or engine.is_paused)
        return bool(self.core.saves.pinned) and (engine.is_shutting_down or must_poll)

    def reset_cache(self) -> None:
        self.core.saves.revoke_saved(Reason.RESET)

    def reconnect(self, workers: Sequence[NixlHandshakeMetadata]) -> None:
        """Replace the control thread if the workers have started new agents, as they do after a sleep."""
        keys, known = ([worker.endpoint.key for worker in these] for these in (workers, self._workers))
        if keys == known or len(keys) < len(known):
            return
        self.core.disconnect(self._cached, time.monotonic())
        self.control_thread.stop()
        if self._traces is not None:
            self._traces.end_holds()
        self._workers = workers
        self.control_thread = self._start_control_thread()
        self.core.reconnect(self.control_thread)

    def shutdown(self) -> None:
        self.control_thread.stop()

    def _start_control_thread(self) -> ControlThread:
        setup = self._setup
        started = ControlThread(
            [worker.endpoint for worker in self._workers],
            fingerprint=self._fingerprint,
            resolved_fingerprint=self._resolved_fingerprint,
            model_path=self._vllm_config.model_config.model,
            settings=setup.settings,
            trust=setup.trust,
            where=setup.side_channel,
            lookahead_tokens=self._lookahead_tokens,
            on_news=self._engine.wake,
            stamp_of=self._prefix_cache.stamp_of if self._prefix_cache else None,
        )
        guard = "with a secret" if setup.trust.secrets else "without a secret"
        log.info(
            "Side channel at %s, %s; transfer path %s.", started.address, guard, setup.settings.transfer_path
        )
        return started

    def _prompt_of(self, request: Request, *, with_output: bool = False) -> Prompt:
        adapter = adapter_of(request)
        has_alias = adapter is not None and self.core.weights.adapters.is_by_content(adapter)
        return prompt_of(request, with_output=with_output, has_alias=has_alias)

    # As a source.

    def _offer(self, request: Request, prompt: Prompt) -> None:
        if self.core.is_recurrent and patches.wants_all_computed(request):
            return  # Stopping the prefill early would drop a prompt logprob.
        shared_id = routers.shared_id(request.request_id, request.kv_transfer_params)
        tokens = self.core.offer(request.request_id, prompt, shared_id)
        if tokens < request.num_prompt_tokens:
            token = next_token.token_at(request, tokens, self._vllm_config.model_config.get_vocab_size())
            if self._lookahead_tokens and token is not None and request.sampling_params is not None:
                self._next_tokens[request] = token
            patches.shorten_prompt(request, tokens)

    def _save(self, request: Request, output: SchedulerOutput) -> None:
        request_id, computed = request.request_id, request.num_computed_tokens
        block_ids = self._engine.manager.get_block_ids(request_id)
        tables, adapter = partial(self._tables, block_ids), adapter_of(request)
        hit_tokens = request.prefill_stats.num_cached_tokens if request.prefill_stats else 0
        save = partial(self.core.save, request_id, tables=tables, adapter=adapter, hit_tokens=hit_tokens)
        is_first_step = not self.core.saves.requests[request_id].saved_tokens
        if computed and is_first_step and self._is_hit_final(output, block_ids):
            # A prefix hit can go out while the rest of the prompt is computed.
            save(computed, cached=True)
        # Another connector may load a hit layer by layer, and after our hook for that layer.
        save(computed + output.num_scheduled_tokens[request_id], by_layer=not output.has_sync_kv_loads)

    def _is_hit_final(self, output: SchedulerOutput, block_ids: _BlockIds) -> bool:
        """Whether a hit's KV exists yet. vLLM also hits on blocks that others fill in this same step."""
        if output.has_sync_kv_loads or self.core.is_recurrent:
            return False
        return len(output.num_scheduled_tokens) == 1 or all(map(self._engine.has_one_user, block_ids))

    def _is_turn(self, request: Request) -> bool:
        """Whether the request is a decode leg whose KV is to go back for the conversation's next turn."""
        params = request.kv_transfer_params
        if not self._setup.keeps_conversations or not is_set(params, "do_remote_prefill"):
            return False
        return not (
            is_set(params, "do_remote_decode") or request.prompt_embeds is not None or request.resumable
        )

    def _conversation(self, request: Request, block_ids: _BlockIds) -> Conversation | None:
        """What a finished decode leg can keep for the next turn, if anything."""
        if not self._is_turn(request):
            return None
        return Conversation(
            self._prompt_of(request, with_output=True),
            request.num_computed_tokens,
            request.num_in_flight_tokens,
            partial(self._tables, block_ids),
            adapter_of(request),
        )

    # As a target.

    def _load(self, request: Request, blocks: KVCacheBlocks, local_tokens: int, external_tokens: int) -> None:
        manager, end = self._engine.manager, local_tokens + external_tokens
        # A source with a prefix hit lacks the blocks that a drafter will never read. Left unfilled here,
        # they would enter the prefix cache.
        if free_unread_blocks(manager, request.request_id, end + self.core.kept_back_tokens):
            blocks = manager.get_blocks(request.request_id)
        tables = self._tables(blocks.get_block_ids(), end)
        starts = {
            index: _first_new_token(blocks.blocks[index], group.block_tokens, local_tokens)
            for index, group in self._groups.items()
            if group.kind is not Kind.STATE
        }
        # vLLM does not zero loaded blocks, and what another group left in the last one could read as NaN.
        zeroes = self._kv_cache_config.needs_kv_cache_zeroing
        zero = tuple((index, tables[index][-1]) for index in starts) if zeroes else ()
        self.core.load(
            request.request_id, external_tokens, tables, starts, zero=zero, idle=self._gets_idle_blocks()
        )

    def _gets_idle_blocks(self) -> bool:
        """Whether no work that is queued on the device can touch a block that vLLM has just allocated."""
        # A drafter still runs when its step's output is out, and zeroing is queued behind the step in flight.
        is_touched = self._has_drafter or self._kv_cache_config.needs_kv_cache_zeroing
        return not is_touched and self._engine.frees_only_idle_blocks


def _start_traces(endpoint: str | None) -> "Traces | None":
    if endpoint is None:
        return None
    from nixl_connector.engine.traces import Traces  # vLLM runs without OpenTelemetry, unless it traces.

    return Traces(endpoint)


def _is_leg(request: Request) -> bool:
    params = request.kv_transfer_params
    is_marked = is_set(params, "do_remote_decode") or is_set(params, "do_remote_prefill")
    return is_marked and not request.resumable  # A streamed input has no whole prompt to name.


def _first_new_token(blocks: Sequence[KVCacheBlock], block_tokens: int, local_tokens: int) -> int:
    """Where the blocks start that vLLM has newly allocated in one group.

    That is usually where the local hit ends, but a hit does not cover a group that is not prefix-cached.
    """
    position = local_tokens // block_tokens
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
    return position * block_tokens
