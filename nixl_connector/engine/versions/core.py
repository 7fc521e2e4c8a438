"""The engine around the connector, to which vLLM gives it no way in."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.outputs import KVConnectorOutput

from nixl_connector.engine.versions.neighbours import connectors_in, is_ours
from nixl_connector.engine.versions.reach import caller, require, wrap

MAX_DOZE_S = 0.1  # Whatever wants a step and cannot wake the engine waits no longer than this.


class Engine:
    """The scheduler that owns the connector, and the engine core that owns the scheduler."""

    def __init__(self, kv_cache_manager: Any) -> None:
        """To be called while the scheduler is being built."""
        self.manager, self._pool = kv_cache_manager, kv_cache_manager.block_pool
        self.scheduler = caller(lambda owner: getattr(owner, "kv_cache_manager", None) is kv_cache_manager)
        require(self.scheduler, "scheduler", "requests", "failed_recving_kv_req_ids", "set_pause_state")
        require(self.scheduler, "scheduler", "encoder_cache_mismatch_reqs", "recompute_kv_load_failures")
        require(self._pool, "block pool", "kv_event_queue")
        self.core = caller(lambda owner: hasattr(owner, "model_executor"))
        # Only a core with a process of its own sleeps on this queue. Any other is stepped by its caller.
        self._inbox = getattr(self.core, "input_queue", None)

    @property
    def can_be_woken(self) -> bool:
        return self._inbox is not None

    def wake(self) -> None:
        """From any thread. An idle engine then asks `has_pending_push_work` again."""
        if self._inbox is not None and self._inbox.empty():
            self._inbox.put_nowait((EngineCoreRequestType.WAKEUP, None))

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
            require(self.scheduler, "scheduler", "_update_from_kv_xfer_finished")
            wrap(self.scheduler, "scheduler", "schedule", schedule)

    def doze_between_steps(self, awaits_hub: Callable[[str], bool]) -> None:
        """Sleep, as an idle engine does, while every request waits for the hub. Any input ends the sleep.

        vLLM would take a thousand empty steps a second, each with a call to every worker. With concurrent
        dispatch that lasts the whole prefill, and it holds the GIL against the hub.
        """

        def take_input(original: Callable[[], None]) -> None:
            if self._has_no_step_due() and all(map(awaits_hub, self.scheduler.requests)):
                with inbox.not_empty:
                    inbox.not_empty.wait_for(lambda: inbox.queue, MAX_DOZE_S)
            original()

        inbox: Any = self._inbox
        if self.can_be_woken:
            require(self.core, "engine core", "engines_running")
            require(self.scheduler, "scheduler", "finished_req_ids", "finished_recving_kv_req_ids")
            wrap(self.core, "engine core", "_process_input_queue", take_input)

    def _has_no_step_due(self) -> bool:
        core, scheduler = self.core, self.scheduler
        return bool(scheduler.requests) and not (
            scheduler.running
            or scheduler.finished_req_ids
            or scheduler.finished_recving_kv_req_ids
            # Async scheduling always has a step in flight, if only an empty one.
            or any(step.total_num_scheduled_tokens for _, step, _ in core.batch_queue or ())
            or core.engines_running  # Ranks with expert layers step together.
            or getattr(core, "_deferred_inputs", None)  # From 0.35 on.
            or self.is_paused
            or self.is_shutting_down
            or self.neighbours  # Other connectors may need steps to make progress.
            or scheduler.ec_connector is not None
            or scheduler.connector.has_pending_push_work()
        )

    @property
    def is_shutting_down(self) -> bool:
        return self._inbox is not None and not self.core.is_running()

    @property
    def is_paused(self) -> bool:
        return bool(self.scheduler.pause_state != PauseState.UNPAUSED)

    @property
    def weight_version(self) -> str:
        return "" if self.core is None else str(self.core.get_weight_version())

    @property
    def is_asleep(self) -> bool:
        """Whether the cache's memory has been given up."""
        return self.core is not None and "kv_cache" in self.core.model_executor.sleeping_tags

    @property
    def neighbours(self) -> list[Any]:
        """The other connectors of a MultiConnector."""
        return [found for found in connectors_in(self.scheduler.connector) if not is_ours(found)]

    @property
    def recomputes_failures(self) -> bool:
        """Inside a MultiConnector vLLM goes by the outer policy, which our own configuration lacks."""
        return bool(self.scheduler.recompute_kv_load_failures)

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
        # Else vLLM overrules the connector and runs it: see `wants_all_computed`.
        request.skip_reading_prefix_cache, request.prefix_cache_hit_limit = False, None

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


def wants_all_computed(request: Any) -> bool:
    """Whether vLLM takes no KV from a connector for the request, as when it asks for prompt logprobs."""
    if hasattr(request, "skip_reading_external_kv"):  # From 0.34 on.
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def shorten_prompt(request: Any, tokens: int) -> None:
    """Have the request stop after its first `tokens` tokens. A recurrent state cannot be wound back."""
    # New objects, because the hub is still to read the whole prompt.
    for per_token in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (whole := getattr(request, per_token)) is not None:
            setattr(request, per_token, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request._prompt_embeds_per_block_hashes.clear()
    rehash(request)


def rehash(request: Any) -> None:
    del request.block_hashes[:]
    request.update_block_hashes()
