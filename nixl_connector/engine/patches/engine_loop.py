"""vLLM's scheduler and engine core as the connector sees them, and the patches that speed up their loop."""

import queue
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.outputs import KVConnectorOutput

from nixl_connector.engine.patches import release
from nixl_connector.engine.patches.expected import check_vllm
from nixl_connector.engine.patches.multi_connector import connectors_in, is_ours
from nixl_connector.engine.patches.requests import allow_external_kv
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import caller, checked, installing, require, wrap
from nixl_connector.engine.vllm_types import EngineCore, KVCacheManager, KVConnector, Request, Scheduler

CHECK_S = 0.1  # How often a sleeping engine looks whether a step is due that could not wake it.
# After any step, vLLM's worker processes spin for a second. So a sleep should be several times as long.
MAX_SLEEP_S = 4.0


class _ServedCore(Protocol):
    def is_running(self) -> bool: ...


class _CoreWithInbox(Protocol):
    input_queue: queue.Queue[object]


class _CoreInLockstep(Protocol):
    engines_running: bool


class _PolledScheduler(Protocol):
    def _update_from_kv_xfer_finished(self, output: object) -> None: ...


class _SleepingScheduler(Scheduler, Protocol):
    running: Sequence[Request]
    finished_req_ids: set[str]
    ec_connector: object


class _DeferringScheduler(Protocol):
    defer_block_free: bool


class _PartialHitCoordinator(Protocol):
    enable_partial_hash_hits: bool


class Engine:
    """The scheduler that owns the connector, and the engine core that owns the scheduler."""

    def __init__(self, kv_cache_manager: KVCacheManager) -> None:
        """To be called while the scheduler is being built."""
        from vllm.v1.engine.core import EngineCoreProc

        self.scheduler: Scheduler = caller(
            Patch.FIND_SCHEDULER, lambda owner: getattr(owner, "kv_cache_manager", None) is kv_cache_manager
        )
        self.core: EngineCore = caller(Patch.FIND_CORE, lambda owner: hasattr(owner, "model_executor"))
        check_vllm(self.core, self.scheduler, kv_cache_manager)
        self.manager, self._pool = kv_cache_manager, kv_cache_manager.block_pool
        # Only a core with a process of its own sleeps on a queue. Any other is stepped by its caller.
        is_served = isinstance(self.core, EngineCoreProc) or hasattr(self.core, "input_queue")
        self._served_core = checked(self.core, _ServedCore) if is_served else None
        self._inbox: queue.Queue[object] | None = None
        self._frees_after_steps: Callable[[], bool] = lambda: False
        if release.is_tested():
            if is_served:
                self._find_inbox()
            self._find_when_blocks_are_freed()
        release.warn_if_untested()

    def _find_inbox(self) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        with installing(Patch.WAKE_ENGINE):
            require(EngineCoreRequestType, "WAKEUP")
            inbox = checked(self.core, _CoreWithInbox).input_queue
            if not isinstance(inbox, queue.Queue):
                raise release.unsupported("vLLM's engine core has an input_queue of another kind")
            self._inbox, self._wake_up = inbox, (EngineCoreRequestType.WAKEUP, None)

    def _find_when_blocks_are_freed(self) -> None:
        def frees_after_steps() -> bool:
            if coordinator.enable_partial_hash_hits:  # The copy for such a hit goes into a new block.
                return False
            return bool(scheduler.defer_block_free or self.core.vllm_config.max_concurrent_batches == 1)

        with installing(Patch.LOAD_BESIDE_STEP):
            scheduler = checked(self.scheduler, _DeferringScheduler)
            coordinator = checked(self.manager.coordinator, _PartialHitCoordinator)
            require(self.core.vllm_config, "max_concurrent_batches")
            self._frees_after_steps = frees_after_steps

    @property
    def can_be_woken(self) -> bool:
        return self._inbox is not None

    def wake(self) -> None:
        """Has an idle engine ask `has_pending_push_work` again. Any thread may call this."""
        if self._inbox is not None and self._inbox.empty():
            self._inbox.put_nowait(self._wake_up)

    def poll_before_each_step(self, has_news: Callable[[], bool]) -> None:
        """Has `update_connector_output` called before a step, too, whenever there is news.

        A served engine with nothing to run sleeps between steps. It would spend one more step, and one more
        sleep, on learning of a load that ended meanwhile.
        """

        def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if has_news():
                scheduler._update_from_kv_xfer_finished(KVConnectorOutput())
            return original(*args, **kwargs)

        if self.can_be_woken:
            with installing(Patch.POLL_BEFORE_STEP):
                scheduler = checked(self.scheduler, _PolledScheduler)
                wrap(Patch.POLL_BEFORE_STEP, scheduler, schedule=schedule)

    def sleep_while_loading(
        self,
        awaiting_peers: Callable[[], int],
        awaits_look_up: Callable[[str], bool],
        on_idle: Callable[[], None],
    ) -> None:
        """Has the engine sleep until its next input while every request waits for the control thread.

        vLLM would take a thousand empty steps a second, each with a call to every worker. With concurrent
        dispatch that lasts the whole prefill, and it holds the GIL against the control thread.
        A new request sleeps through its look-up before any step, since one empty step would take longer.
        """
        if (inbox := self._inbox) is None:
            return

        def sleep_while(all_wait: Callable[[], bool]) -> None:
            step_at = time.monotonic() + MAX_SLEEP_S
            while self._has_no_step_due(core, scheduler) and all_wait():
                with inbox.not_empty:
                    if inbox.not_empty.wait_for(lambda: inbox.queue, CHECK_S) or time.monotonic() >= step_at:
                        break
                on_idle()

        def all_look_up() -> bool:
            return all(map(awaits_look_up, scheduler.requests))

        def take_input(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            sleep_while(lambda: awaiting_peers() == len(scheduler.requests))
            result = original(*args, **kwargs)
            if not (all_look_up() and self._has_no_step_due(core, scheduler)):
                return result
            sleep_while(all_look_up)
            return original(*args, **kwargs)

        with installing(Patch.SLEEP_WHILE_LOADING):
            core = checked(self.core, _CoreInLockstep)
            scheduler = checked(self.scheduler, _SleepingScheduler)
            wrap(Patch.SLEEP_WHILE_LOADING, core, _process_input_queue=take_input)

    def _has_no_step_due(self, core: _CoreInLockstep, scheduler: _SleepingScheduler) -> bool:
        """Whether the engine has requests, and nothing else that a step would serve."""
        return bool(scheduler.requests) and not (
            scheduler.running
            or scheduler.finished_req_ids
            or scheduler.finished_recving_kv_req_ids
            or scheduler.deferred_frees  # A step is in flight for a request that no longer runs.
            or core.engines_running  # Ranks with expert layers step together.
            or getattr(core, "_deferred_inputs", None)  # From 0.34 on: inputs already taken off the queue.
            or self.is_paused
            or self.is_shutting_down
            or self.siblings  # Other connectors may need steps to make progress.
            or scheduler.ec_connector is not None
            or scheduler.connector.has_pending_push_work()
        )

    @property
    def is_shutting_down(self) -> bool:
        return self._served_core is not None and not self._served_core.is_running()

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
    def siblings(self) -> list[KVConnector]:
        """The other connectors of a MultiConnector."""
        return [found for found in connectors_in(self.scheduler.connector) if not is_ours(found)]

    @property
    def recomputes_failures(self) -> bool:
        """Whether vLLM recomputes a failed load. In a MultiConnector that is the outer policy, not ours."""
        return self.scheduler.recompute_kv_load_failures

    @property
    def frees_only_idle_blocks(self) -> bool:
        """Whether vLLM keeps a block out of the pool until every step that uses it has ended."""
        return self._frees_after_steps() and not self.siblings  # A sibling may read a block that is free.

    @property
    def has_unpublished_events(self) -> bool:
        """Whether KV events are queued. Only a step publishes them, and an idle engine takes none."""
        return bool(self._pool.kv_event_queue)

    @property
    def free_blocks(self) -> int:
        return self._pool.get_num_free_blocks()

    def request(self, request_id: str) -> Request:
        return self.scheduler.requests[request_id]

    def recompute(self, request_id: str) -> None:
        """Has vLLM compute the KV that a request was loading, whatever `kv_load_failure_policy` says."""
        request = self.request(request_id)
        if not request.is_finished():
            request.num_computed_tokens = 0
            self.scheduler.failed_recving_kv_req_ids.add(request_id)

    def fail(self, request: Request) -> None:
        """Ends a waiting request with an error. The caller must keep it waiting while `is_failing`."""
        self.scheduler.encoder_cache_mismatch_reqs.add(request.request_id)
        allow_external_kv(request)  # Else vLLM overrules the connector and runs it.

    def is_failing(self, request_id: str) -> bool:
        return request_id in self.scheduler.encoder_cache_mismatch_reqs

    def pin(self, blocks: Sequence[int]) -> None:
        self._pool.touch(list(map(self._pool.blocks.__getitem__, blocks)))

    def unpin(self, blocks: Sequence[int]) -> None:
        self._pool.free_blocks(list(map(self._pool.blocks.__getitem__, blocks)))

    def has_one_user(self, blocks: Sequence[int]) -> bool:
        """Whether none of the blocks is shared with another request or a hold."""
        return all(
            self._pool.blocks[block].ref_cnt == 1 or self._pool.blocks[block].is_null for block in blocks
        )
