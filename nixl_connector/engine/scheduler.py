"""The connector inside vLLM's scheduler: it keeps the save set and the recv set in step with requests."""

import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from nixl_connector.engine import patches, prometheus
from nixl_connector.engine.cache import Cache
from nixl_connector.engine.kv_cache import fingerprint
from nixl_connector.engine.lifecycle import EngineLifecycle
from nixl_connector.engine.loading import Loader
from nixl_connector.engine.metadata import NixlConnectorMetadata, NixlHandshakeMetadata
from nixl_connector.engine.prompts import prompt_of
from nixl_connector.engine.saving import Saver
from nixl_connector.engine.setup import Setup
from nixl_connector.handoff import commands
from nixl_connector.handoff.scheduler.recv_set import LoadResult, RecvSet
from nixl_connector.handoff.scheduler.save_set import SaveSet
from nixl_connector.handoff.scheduler.scheduling import Scheduling
from nixl_connector.handoff.ticket import Ticket, is_set, write_ticket
from nixl_connector.log import log
from nixl_connector.metrics import Samples
from nixl_connector.transport.control.thread import ControlThread

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class NixlConnectorScheduler:
    control_thread: ControlThread
    _resolved_fingerprint: dict[str, str]

    def __init__(self, vllm_config: Any, kv_cache_config: Any, setup: Setup, engine: patches.Engine) -> None:
        self._vllm_config = vllm_config
        self._setup, self._settings, self._engine = setup, setup.settings, engine
        for why in setup.switched_off.values():
            log.warning(why)
        prometheus.warn_if_unexported()
        self._fingerprint = fingerprint.model_fingerprint(vllm_config, setup.settings.model_id)
        self._cache = cache = Cache(vllm_config, kv_cache_config)

        self._scheduling = Scheduling(pins=engine, post=lambda command: self.control_thread.post(command))
        self.saves = SaveSet(
            self._scheduling, cache.groups, cache.lookahead_tokens, partial(secrets.token_hex, 12)
        )
        self.recvs = RecvSet(self._scheduling)
        self._lifecycle = EngineLifecycle(
            engine,
            self.saves,
            self.recvs,
            lambda: self.control_thread.writes(),
            allow_stale=setup.settings.allow_stale_kv,
        )
        self._saver = Saver(
            self.saves,
            cache,
            setup,
            engine,
            self._lifecycle.weight_versions,
            vllm_config.model_config.get_vocab_size(),
        )
        self._loader = Loader(self.recvs, cache, setup, engine, self._lifecycle.weight_versions)
        self._workers: list[bytes] = []  # By their keys.
        self._unplaced: tuple[Any, int] | None = None  # Looked up in this step but given no blocks; its hit.
        engine.poll_before_each_step(lambda: self.recvs.is_active and bool(self.control_thread.events))
        engine.sleep_while_loading(self.recvs.awaits_peer)

    def connect(self, workers: Sequence[NixlHandshakeMetadata]) -> None:
        """Called again on waking, when the workers may or may not have registered anew."""
        keys = [worker.endpoint.key for worker in workers]
        if keys == self._workers or len(keys) < len(self._workers):
            return
        if self._workers:
            self._lifecycle.start_afresh()
            self.stop()
            self._scheduling.stats.merge(self.control_thread.take_samples())
        else:  # Only once, as reloading weights rewrites the configuration.
            by_worker = [worker.fingerprint for worker in workers]
            self._resolved_fingerprint = fingerprint.resolved_fingerprint(
                self._vllm_config, self._fingerprint, by_worker
            )
        self._workers = keys
        self.control_thread = ControlThread(
            [worker.endpoint for worker in workers],
            fingerprint=self._fingerprint,
            resolved_fingerprint=self._resolved_fingerprint,
            settings=self._settings,
            trust=self._setup.trust,
            where=self._setup.side_channel,
            lookahead_tokens=self._cache.lookahead_tokens,
            on_news=self._engine.wake,
        )
        self.saves.offer_again()
        guard = "with a secret" if self._setup.trust.secrets else "without a secret"
        log.info(
            "Side channel at %s, %s; transfer path %s.",
            self.control_thread.address,
            guard,
            self._settings.transfer_path,
        )

    def stop(self) -> None:
        if hasattr(self, "control_thread"):
            self.control_thread.stop()

    # A request's life, in vLLM's order.

    def arrive(self, request: Any) -> None:
        params = request.kv_transfer_params
        patches.drop_position_delta(params)
        prefills, decodes = is_set(params, "do_remote_decode"), is_set(params, "do_remote_prefill")
        if not (prefills or decodes) or request.resumable:  # A streamed input has no whole prompt to name.
            return
        if request.abort_immediately:  # vLLM's way of telling us that it has rejected a request.
            self._loader.decline(request)
            return
        prompt = prompt_of(request)
        if prefills:
            self._saver.offer(request, prompt)
        continues = (
            self._settings.bidirectional_kv_xfer and prefills and params.get("remote_host") is not None
        )
        if decodes or continues:
            self._loader.ask(request, prompt, required=decodes)

    def match(self, request: Any, local_tokens: int) -> int | None:
        self._take_events()
        failing = self._engine.is_failing(request.request_id)
        tokens = None if failing else self.recvs.match(request.request_id, local_tokens)
        self._unplaced = None if tokens is None else (request, local_tokens)
        return tokens

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        self._unplaced = None
        self._lifecycle.allocated(request, for_load=bool(external_tokens))
        self._saver.allocated(request)
        self._loader.load(request, blocks, external_tokens)

    def build_step(self, output: Any) -> NixlConnectorMetadata:
        self._take_events()
        self._lifecycle.weight_versions.end_step()
        step = NixlConnectorMetadata(
            self._saver.build_step(output, self._unplaced), self._loader.build_step()
        )
        self._unplaced = None
        if self.recvs.is_active:
            step.failed, step.wants_answer = list(self.recvs.take_reports(LoadResult.FAILED)), True
        return step

    def complete_loads(self, output: Any) -> None:
        """The control thread knows of every rank, so a load need not wait a step for the workers to say so as well."""
        self._take_events()
        if reports := self.recvs.take_reports(LoadResult.LOADED, LoadResult.RECOMPUTE):
            output.finished_recving = {*(output.finished_recving or ()), *reports}
            for request_id, report in reports.items():
                if report is LoadResult.RECOMPUTE:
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
            hold = self._saver.keep_conversation(request, block_ids)
        return None if hold is None else self._ticket(request, *hold, for_decode=False)

    # The engine's life.

    def has_work(self) -> bool:
        """Whether the engine must take a step for our sake."""
        has_news = self._has_samples() or self._engine.has_unpublished_events
        if self.control_thread.events or (has_news and not self._engine.is_paused):
            return True
        # The control thread serves a hold without any step, and wakes the engine to free it.
        must_poll = not (self._engine.can_be_woken or self._engine.is_paused)
        return bool(self.saves.pinned) and (self._engine.is_shutting_down or must_poll)

    def free_for_running(self) -> bool:
        return self._saver.free_for_running()

    def take_samples(self) -> Samples:
        if self.control_thread.has_samples:
            self._scheduling.stats.merge(self.control_thread.take_samples())
        return self._scheduling.stats.take()

    def _has_samples(self) -> bool:
        return self.control_thread.has_samples or bool(self._scheduling.stats.samples)

    def _take_events(self) -> None:
        while self.control_thread.events:
            if isinstance(event := self.control_thread.events.popleft(), commands.HoldReleased):
                self.saves.release(event.hold)
                self._unplaced = None  # It may fit now.
            else:
                self.recvs.take(event, time.monotonic())

    def _ticket(self, request: Any, hold: str, prompt_tokens: int, *, for_decode: bool) -> dict[str, Any]:
        signature = self._setup.trust.sign(self.control_thread.address)
        return write_ticket(
            Ticket(self.control_thread.address, signature, hold, prompt_tokens, len(request.mm_features)),
            for_decode=for_decode,
            engine_id=self._vllm_config.kv_transfer_config.engine_id,
            tp_size=self._vllm_config.parallel_config.tensor_parallel_size,
        )
