"""The connector inside vLLM's scheduler: it keeps the save set and the recv set in step with requests."""

import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from nixl_connector.engine import describe, identity, versions
from nixl_connector.engine.prompts import prompt_of
from nixl_connector.engine.setup import Setup
from nixl_connector.engine.step import Recv, Save, Step
from nixl_connector.engine.unsafe import Feature
from nixl_connector.engine.upkeep import Upkeep
from nixl_connector.handoff import commands
from nixl_connector.handoff.errors import BadInput
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.reasons import Reason, log
from nixl_connector.handoff.recv_set import RecvSet, Report, Wish
from nixl_connector.handoff.save_set import SaveSet
from nixl_connector.handoff.scheduling import Scheduling, Tables
from nixl_connector.handoff.tally import Samples
from nixl_connector.handoff.ticket import Ticket, is_set, read_ticket, write_ticket
from nixl_connector.layout.geometry import Kind
from nixl_connector.transport.hub import Hub
from nixl_connector.transport.ports import Port

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class SchedulerSide:
    hub: Hub

    def __init__(self, vllm_config: Any, kv_cache_config: Any, setup: Setup, engine: versions.Engine) -> None:
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._setup, self._settings, self._engine = setup, setup.settings, engine
        for why in setup.switched_off.values():
            log.warning(why)
        self._facts = identity.model_facts(vllm_config, setup.settings.model_id)
        self._lookahead_tokens = identity.lookahead_tokens(vllm_config)
        # The decoder computes the last token itself, to sample from it. A drafter's KV needs what follows.
        self._kept_back_tokens = max(1, self._lookahead_tokens)
        self._all_groups = describe.describe_groups(vllm_config, kv_cache_config)
        self._groups = {
            index: self._all_groups[index] for index in describe.travelling_groups(kv_cache_config)
        }
        self._is_recurrent = any(group.kind is Kind.STATE for group in self._groups.values())

        self._scheduling = Scheduling(pins=engine, post=lambda command: self.hub.post(command))
        self.saves = SaveSet(
            self._scheduling, self._groups, self._lookahead_tokens, partial(secrets.token_hex, 12)
        )
        self.recvs = RecvSet(self._scheduling)
        self._upkeep = Upkeep(
            engine, self.saves, self.recvs, lambda: self.hub.node, allow_stale=setup.settings.allow_stale_kv
        )
        self._freshness = self._upkeep.freshness
        self._workers: list[bytes] = []  # By their keys.
        self._step = Step()
        self._unplaced: tuple[Any, int] | None = None  # Looked up in this step but given no blocks; its hit.

    def connect(self, workers: Sequence[Port]) -> None:
        """Called again on waking, when the workers may or may not have registered anew."""
        keys = [port.key for port in workers]
        if keys == self._workers or len(keys) < len(self._workers):
            return
        if self._workers:
            self._upkeep.start_afresh()
            self.stop()
            self._scheduling.tally.merge(self.hub.take_samples())
        self._workers = keys
        self.hub = Hub(
            workers,
            facts=self._facts,
            settings=self._settings,
            trust=self._setup.trust,
            where=self._setup.side_channel,
            lookahead_tokens=self._lookahead_tokens,
            on_news=self._engine.wake,
        )
        self.saves.offer_again()
        guard = "with a secret" if self._setup.trust.secrets else "without a secret"
        log.info(
            "Side channel at %s, %s; transfer path %s.", self.hub.address, guard, self._settings.transfer_path
        )

    def stop(self) -> None:
        if hasattr(self, "hub"):
            self.hub.stop()

    # A request's life, in vLLM's order.

    def arrive(self, request: Any) -> None:
        params = request.kv_transfer_params
        versions.drop_position_delta(params)
        prefills, decodes = is_set(params, "do_remote_decode"), is_set(params, "do_remote_prefill")
        if not (prefills or decodes) or request.resumable:  # A streamed input has no whole prompt to name.
            return
        prompt = prompt_of(request)
        if prefills and not request.abort_immediately:
            self._offer(request, prompt)
        continues = (
            self._settings.bidirectional_kv_xfer and prefills and params.get("remote_host") is not None
        )
        if decodes or continues:
            self._ask(request, prompt, required=decodes)

    def match(self, request: Any, local_tokens: int) -> int | None:
        self._take_events()
        failing = self._engine.is_failing(request.request_id)
        tokens = None if failing else self.recvs.match(request.request_id, local_tokens)
        self._unplaced = None if tokens is None else (request, local_tokens)
        return tokens

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        self._unplaced = None
        self._upkeep.allocated(request, for_load=bool(external_tokens))
        receiving = self.recvs.requests.get(request.request_id)
        if receiving is None:
            return
        if not external_tokens:
            self.recvs.remove(request.request_id)
            return
        tables = self._tables(blocks.get_block_ids(), receiving.local_tokens + external_tokens)
        if (mark := self.recvs.load(request.request_id, external_tokens, tables)) is not None:
            self._step.recvs.append(Recv(mark, self._pages_to_zero(tables)))

    def build_step(self, output: Any) -> Step:
        self._take_events()
        self._freshness.end_step()
        if self.saves.pinned:
            self._restart(output.preempted_req_ids or ())
            self._save_scheduled(output)
            self._relieve_pressure(output)
        step, self._step, self._unplaced = self._step, Step(), None
        if self.recvs.is_active:
            step.failed, step.wants_answer = list(self.recvs.take_reports(Report.FAILED)), True
        return step

    def complete_loads(self, output: Any) -> None:
        """The hub knows of every rank, so a load need not wait a step for the workers to say so as well."""
        self._take_events()
        if reports := self.recvs.take_reports(Report.LOADED, Report.RECOMPUTE):
            output.finished_recving = {*(output.finished_recving or ()), *reports}
            for request_id, report in reports.items():
                if report is Report.RECOMPUTE:
                    self._engine.recompute(request_id)

    def finish(self, request: Any, block_ids: Sequence[Sequence[int]]) -> dict[str, Any] | None:
        # Out of both sets first: the params may be gone by now, and aborts come in every phase.
        self.recvs.remove(request.request_id)
        completed = request.status in _COMPLETED
        hold = self.saves.finish(request.request_id, self._settings.kv_lease_duration if completed else None)
        if hold is not None:
            return self._ticket(request, *hold, for_decode=True)
        if not completed:
            return None
        if is_set(request.kv_transfer_params, "do_remote_decode"):
            # Routers expect one, even with nothing held.
            return self._ticket(request, "none", 0, for_decode=True)
        if self._settings.bidirectional_kv_xfer and is_set(request.kv_transfer_params, "do_remote_prefill"):
            return self._keep_conversation(request, block_ids)
        return None

    # The engine's life.

    def has_work(self) -> bool:
        """Whether the engine must take a step for our sake."""
        has_news = self._has_samples() or self._engine.has_unpublished_events
        if self.hub.events or (has_news and not self._engine.is_paused):
            return True
        # The hub serves a hold without any step, and wakes the engine to free it.
        must_poll = not (self._engine.can_be_woken or self._engine.is_paused)
        return bool(self.saves.pinned) and (self._engine.is_shutting_down or must_poll)

    def free_for_running(self) -> bool:
        """A running request lacks a block. Returns whether to wait for one, rather than preempt."""
        if not self.saves.pinned:
            return False
        self.saves.make_room(1)
        # A request that was just preempted has freed nothing yet, and others would be preempted in vain.
        preempted = RequestStatus.PREEMPTED
        if self._restart([r for r in self.saves.requests if self._engine.request(r).status == preempted]):
            return True
        return self.saves.may_make_room(time.monotonic())

    def take_samples(self) -> Samples:
        if self.hub.has_samples:
            self._scheduling.tally.merge(self.hub.take_samples())
        return self._scheduling.tally.take()

    def _has_samples(self) -> bool:
        return self.hub.has_samples or bool(self._scheduling.tally.samples)

    def _take_events(self) -> None:
        while self.hub.events:
            if isinstance(event := self.hub.events.popleft(), commands.Released):
                self.saves.release(event.hold)
                self._unplaced = None  # It may fit now.
            else:
                self.recvs.take(event, time.monotonic())

    # Saving.

    def _offer(self, request: Any, prompt: Prompt) -> None:
        tokens = request.num_prompt_tokens - self._kept_back_tokens
        if tokens <= 0:
            return
        if self._is_recurrent:
            # Stopping early would drop a prompt logprob, or cut a picture in two.
            if versions.wants_all_computed(request) or any(
                m.first_token + m.tokens > tokens for m in prompt.media
            ):
                return
            versions.shorten_prompt(request, tokens)
        self.saves.add(request.request_id, prompt, tokens, request.num_prompt_tokens)

    def _save_scheduled(self, output: Any) -> None:
        for request_id, new_tokens in output.num_scheduled_tokens.items():
            if not self.saves.is_saving(request_id):
                continue
            computed = self._engine.request(request_id).num_computed_tokens
            block_ids = self._engine.manager.get_block_ids(request_id)
            if (
                computed
                and not self.saves.requests[request_id].saved_tokens
                and self._is_hit_final(output, block_ids)
            ):
                self._save(request_id, computed, block_ids, cached=True)
            self._save(request_id, computed + new_tokens, block_ids, cached=False)

    def _is_hit_final(self, output: Any, block_ids: Sequence[Sequence[int]]) -> bool:
        """vLLM also hits on blocks that another request, or another connector, fills in this same step."""
        if output.has_sync_kv_loads or self._is_recurrent:
            return False
        return len(output.num_scheduled_tokens) == 1 or all(map(self._engine.has_one_user, block_ids))

    def _save(
        self, request_id: str, computed: int, block_ids: Sequence[Sequence[int]], *, cached: bool
    ) -> None:
        weights = self._freshness.of(self._engine.request(request_id))
        mark = self.saves.save(request_id, computed, partial(self._tables, block_ids), weights)
        if mark is not None:
            self._step.saves.append(Save(mark, cached))

    def _restart(self, preempted: Iterable[str]) -> bool:
        return sum(self.saves.restart(request_id, Reason.PREEMPTED) for request_id in preempted) > 0

    def _relieve_pressure(self, output: Any) -> None:
        if self._engine.is_shutting_down:
            self.hub.post(commands.Yield(down_to_blocks=0))
        elif self._unplaced is not None:
            request, local_tokens = self._unplaced
            # An estimate, which may err low as the next step asks again.
            growing = [group.block_tokens for group in self._groups.values() if group.kind is Kind.FULL]
            needed = sum((request.num_tokens - local_tokens) // block_tokens for block_tokens in growing)
            lacking = needed + len(self._groups) - self._engine.free_blocks
            # With room to spare it may have met a budget instead, but not in a step that runs nothing.
            if lacking > 0 or not output.num_scheduled_tokens:
                self.saves.make_room(max(lacking, 1))

    def _keep_conversation(self, request: Any, block_ids: Sequence[Sequence[int]]) -> dict[str, Any] | None:
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        tokens = min(computed, request.num_tokens - self._kept_back_tokens)
        state_moved_on = self._is_recurrent and request.num_computed_tokens != tokens
        if tokens <= 0 or state_moved_on or request.prompt_embeds is not None or request.resumable:
            return None
        if Feature.KEEPING_CONVERSATIONS in self._setup.switched_off or self._freshness.is_useless(request):
            return None
        self.saves.add(request.request_id, prompt_of(request, with_output=True), tokens, tokens)
        self._save(request.request_id, tokens, block_ids, cached=True)
        hold = self.saves.finish(request.request_id, self._settings.decoder_kv_blocks_ttl, is_optional=True)
        return None if hold is None else self._ticket(request, *hold, for_decode=False)

    def _ticket(self, request: Any, hold: str, prompt_tokens: int, *, for_decode: bool) -> dict[str, Any]:
        signature = self._setup.trust.sign(self.hub.address)
        return write_ticket(
            Ticket(self.hub.address, signature, hold, prompt_tokens, len(request.mm_features)),
            for_decode=for_decode,
            engine_id=self._vllm_config.kv_transfer_config.engine_id,
            tp_size=self._vllm_config.parallel_config.tensor_parallel_size,
        )

    # Loading.

    def _ask(self, request: Any, prompt: Prompt, *, required: bool) -> None:
        wish = Wish(
            tokens=request.num_prompt_tokens - self._kept_back_tokens,
            required=required and self._setup.misses_fail and not self._engine.recomputes_failures,
            least_tokens=1 if required else max(1, self._settings.kv_recompute_threshold),
            weights=None if self._settings.allow_stale_kv else self._freshness.wanted_by(request),
            is_earlier_turn=not required,
        )
        miss = partial(self.recvs.add_missed, request.request_id, wish, now=time.monotonic())
        try:
            ticket = read_ticket(request.kv_transfer_params)
        except BadInput as problem:
            miss(Reason.BAD_TICKET, str(problem))
            return
        may_dial = self._setup.trust.may_dial(ticket.address, ticket.signature)
        if required and not request.abort_immediately and ticket.finds_media_missing(prompt):
            # Computing it here would read the placeholders as text, and answer wrongly.
            self._engine.fail(request)
            doomed, detail = replace(wish, required=True), "it came without its media"
            self.recvs.add_missed(request.request_id, doomed, Reason.MISMATCH, detail, time.monotonic())
            if may_dial:
                self.hub.post(commands.Reject(ticket))
        elif not may_dial:
            miss(Reason.UNTRUSTED, f"the ticket names {ticket.address}")
        elif not self._setup.receives:
            miss(Reason.WRONG_ROLE, "")
        elif request.abort_immediately:  # vLLM's way of telling us that it has rejected a request.
            self.hub.post(commands.Reject(ticket))
        elif self._engine.is_asleep:
            miss(Reason.RESET, "the engine is asleep")
        elif wish.tokens > 0:
            self.recvs.add(request.request_id, wish, ticket, prompt)

    def _pages_to_zero(self, tables: Tables) -> tuple[tuple[int, int], ...]:
        """vLLM leaves loaded blocks unzeroed, and what another group left in a tail could read as NaN."""
        if not self._kv_cache_config.needs_kv_cache_zeroing:
            return ()
        return tuple(
            (index, tables[index][-1])
            for index, group in self._groups.items()
            if group.kind is not Kind.STATE
        )

    def _tables(self, block_ids: Sequence[Sequence[int]], tokens: int) -> Tables:
        return describe.block_tables(self._all_groups, self._kv_cache_config, block_ids, tokens)
