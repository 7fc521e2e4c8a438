"""The engine around the connector, to which vLLM gives it no way in."""

import queue
from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.outputs import KVConnectorOutput

from nixl_connector.engine.patches import release
from nixl_connector.engine.patches.expected import check_vllm
from nixl_connector.engine.patches.multi_connector import connectors_in, is_ours
from nixl_connector.engine.patches.requests import allow_external_kv
from nixl_connector.engine.patches.tools import caller, only_for_speed, require, wrap

MAX_SLEEP_S = 0.1  # Whatever wants a step and cannot wake the engine waits no longer than this.


class Engine:
    """The scheduler that owns the connector, and the engine core that owns the scheduler."""

    def __init__(self, kv_cache_manager: Any) -> None:
        """To be called while the scheduler is being built."""
        from vllm.v1.engine.core import EngineCoreProc

        self.scheduler = caller(lambda owner: getattr(owner, "kv_cache_manager", None) is kv_cache_manager)
        self.core = caller(lambda owner: hasattr(owner, "model_executor"))
        if self.core is None:
            raise release.unsupported(
                "vLLM's engine core, with its model_executor, was not found among the connector's callers, "
                "so a weight update or a sleep would go unnoticed"
            )
        check_vllm(self.core, self.scheduler, kv_cache_manager)
        self.manager, self._pool = kv_cache_manager, kv_cache_manager.block_pool
        # Only a core with a process of its own sleeps on a queue. Any other is stepped by its caller.
        self._is_served = isinstance(self.core, EngineCoreProc) or hasattr(self.core, "input_queue")
        self._inbox: Any = None
        if self._is_served:
            require(self.core, "engine core", "is_running()")
            if release.is_tested():
                self._find_inbox()
        self._knows_frees = False
        if release.is_tested():
            with only_for_speed("start a load beside the step in flight"):
                require(self.scheduler, "scheduler", "defer_block_free")
                require(self.core.vllm_config, "configuration", "max_concurrent_batches")
                require(self.manager.coordinator, "cache coordinator", "enable_partial_hash_hits")
                self._knows_frees = True
        release.warn_if_untested()

    def _find_inbox(self) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        with only_for_speed("sleep while it holds or awaits KV"):
            require(EngineCoreRequestType, "engine input", "WAKEUP")
            require(self.core, "engine core", "input_queue")
            if not isinstance(self.core.input_queue, queue.Queue):
                raise release.unsupported("vLLM's engine core has an input_queue of another kind")
            self._inbox, self._wake_up = self.core.input_queue, (EngineCoreRequestType.WAKEUP, None)

    @property
    def can_be_woken(self) -> bool:
        return self._inbox is not None

    def wake(self) -> None:
        """From any thread. An idle engine then asks `has_pending_push_work` again."""
        if self._inbox is not None and self._inbox.empty():
            self._inbox.put_nowait(self._wake_up)

    def poll_before_each_step(self, has_news: Callable[[], bool]) -> None:
        """Have `update_connector_output` called before a step, too, whenever there is news.

        A served engine with nothing to run sleeps between steps. It would spend one more step, and one more
        sleep, on learning of a load that ended meanwhile.
        """

        def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if has_news():
                self.scheduler._update_from_kv_xfer_finished(KVConnectorOutput())
            return original(*args, **kwargs)

        if self.can_be_woken:
            with only_for_speed("run a load in the step after it lands"):
                require(self.scheduler, "scheduler", "_update_from_kv_xfer_finished(output)")
                wrap(self.scheduler, "scheduler", "schedule", schedule)

    def sleep_while_loading(self, awaits_peer: Callable[[str], bool]) -> None:
        """Sleep, as an idle engine does, while every request waits for the control thread. Any input ends the sleep.

        vLLM would take a thousand empty steps a second, each with a call to every worker. With concurrent
        dispatch that lasts the whole prefill, and it holds the GIL against the control thread.
        """

        def take_input(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._has_no_step_due() and all(map(awaits_peer, self.scheduler.requests)):
                with inbox.not_empty:
                    inbox.not_empty.wait_for(lambda: inbox.queue, MAX_SLEEP_S)
            return original(*args, **kwargs)

        inbox = self._inbox
        if self.can_be_woken:
            with only_for_speed("sleep while every request awaits KV"):
                require(self.core, "engine core", "engines_running")
                require(self.scheduler, "scheduler", "running", "finished_req_ids", "ec_connector")
                wrap(self.core, "engine core", "_process_input_queue", take_input)

    def _has_no_step_due(self) -> bool:
        core, scheduler = self.core, self.scheduler
        return bool(scheduler.requests) and not (
            scheduler.running
            or scheduler.finished_req_ids
            or scheduler.finished_recving_kv_req_ids
            or scheduler.deferred_frees  # A step is in flight for a request that no longer runs.
            or core.engines_running  # Ranks with expert layers step together.
            or getattr(core, "_deferred_inputs", None)  # From 0.34 on. Else they wait out one doze.
            or self.is_paused
            or self.is_shutting_down
            or self.siblings  # Other connectors may need steps to make progress.
            or scheduler.ec_connector is not None
            or scheduler.connector.has_pending_push_work()
        )

    @property
    def is_shutting_down(self) -> bool:
        return self._is_served and not self.core.is_running()

    @property
    def is_paused(self) -> bool:
        return bool(self.scheduler.pause_state != PauseState.UNPAUSED)

    @property
    def weight_version(self) -> str:
        return str(self.core.get_weight_version())

    @property
    def is_asleep(self) -> bool:
        """Whether the cache's memory has been given up."""
        return "kv_cache" in self.core.model_executor.sleeping_tags

    @property
    def siblings(self) -> list[Any]:
        """The other connectors of a MultiConnector."""
        return [found for found in connectors_in(self.scheduler.connector) if not is_ours(found)]

    @property
    def recomputes_failures(self) -> bool:
        """Inside a MultiConnector vLLM goes by the outer policy, which our own configuration lacks."""
        return bool(self.scheduler.recompute_kv_load_failures)

    @property
    def frees_only_idle_blocks(self) -> bool:
        """Whether vLLM keeps a block out of the pool until every step that uses it has ended.

        The copy for a partial hit goes into a new block, and a sibling may read a block after it is freed.
        """
        if not self._knows_frees or self.siblings or self.manager.coordinator.enable_partial_hash_hits:
            return False
        return bool(self.scheduler.defer_block_free or self.core.vllm_config.max_concurrent_batches == 1)

    @property
    def has_unpublished_events(self) -> bool:
        """Only a step publishes KV events, so an idle engine would keep a reset to itself."""
        return bool(self._pool.kv_event_queue)

    @property
    def free_blocks(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def request(self, request_id: str) -> Any:
        return self.scheduler.requests[request_id]

    def recompute(self, request_id: str) -> None:
        """What `kv_load_failure_policy: recompute` does to a failed load, whatever the policy."""
        request = self.request(request_id)
        if not request.is_finished():
            request.num_computed_tokens = 0
            self.scheduler.failed_recving_kv_req_ids.add(request_id)

    def fail(self, request: Any) -> None:
        """Answer a waiting request with an error, whatever the policy. Its look-ups must be put off."""
        self.scheduler.encoder_cache_mismatch_reqs.add(request.request_id)
        allow_external_kv(request)  # Else vLLM overrules the connector and runs it.

    def is_failing(self, request_id: str) -> bool:
        return request_id in self.scheduler.encoder_cache_mismatch_reqs

    def pin(self, blocks: Sequence[int]) -> None:
        self._pool.touch(list(map(self._pool.blocks.__getitem__, blocks)))

    def unpin(self, blocks: Sequence[int]) -> None:
        self._pool.free_blocks(list(map(self._pool.blocks.__getitem__, blocks)))

    def has_one_user(self, blocks: Sequence[int]) -> bool:
        return all(
            self._pool.blocks[block].ref_cnt == 1 or self._pool.blocks[block].is_null for block in blocks
        )
