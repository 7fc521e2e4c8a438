"""`share_prefixes` in vLLM's scheduler: which requests may load a prefix, and what each adds to the cache."""

from collections.abc import Callable
from functools import partial

from nixl_connector.engine import patches
from nixl_connector.engine.adapters import adapter_of
from nixl_connector.engine.prefix_cache import VllmPrefixCache
from nixl_connector.engine.vllm_types import Request, SchedulerOutput
from nixl_connector.handoff import routers
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.offers import Leads
from nixl_connector.handoff.scheduler.core import SchedulerCore
from nixl_connector.handoff.ticket import is_set


class PrefixSharing:
    def __init__(
        self,
        core: SchedulerCore,
        engine: patches.Engine,
        cache: VllmPrefixCache | None,
        prompt_of: Callable[[Request], Prompt],
        *,
        reads_hints: bool,
    ) -> None:
        """Without `cache` the engine only loads."""
        self._core, self._engine, self._cache = core, engine, cache
        self._prompt_of, self._reads_hints = prompt_of, reads_hints
        self._reports = core.prefix_reports

    def on_arrival(self, request: Request) -> None:
        """On vLLM's input thread, so that the look-up is over by the end of the step under way."""
        lora, adapters = request.lora_request, self._core.weights.adapters
        # The scheduler's thread has yet to learn the version of an adapter that the request brings.
        is_new = lora is not None and adapters.will_be_read(lora.lora_int_id, in_place=lora.load_inplace)
        may_be_refused = self._engine.is_shutting_down or self._engine.is_paused
        if is_new or may_be_refused or _expects_hand_off(request) or not _has_prompt(request):
            return
        if (leads := self._leads(request)) is not None:
            self._core.look_ahead(request.request_id, self._prompt_of(request), leads, adapter_of(request))

    def on_new_request(self, request: Request) -> None:
        if _has_prompt(request):
            self._core.share(
                request.request_id,
                self._prompt_of(request),
                self._leads(request),
                adapter=adapter_of(request),
                expects_hand_off=_expects_hand_off(request),
            )

    def on_step(self, output: SchedulerOutput) -> None:
        for request_id in output.preempted_req_ids or ():
            self._core.prefix_loads.note_preempted(request_id)
        scheduled = output.num_scheduled_tokens
        if not (
            prefills := [request_id for request_id in self._reports.prefilling if request_id in scheduled]
        ):
            return
        # vLLM caches what another connector loads within a step, and hears of a failure only after it.
        cache, step_tokens = None if self._engine.siblings else self._cache, sum(scheduled.values())
        for request_id in prefills:
            request = self._engine.request(request_id)
            self._reports.note_step(
                request_id,
                request.num_computed_tokens + scheduled[request_id],
                partial(cache.stamped, request)
                if cache and self._core.is_worth_serving(request_id)
                else None,
                self._core.weights.of(request_id, adapter_of(request)),
                step_tokens,
            )

    def on_finish(self, request: Request, *, completed: bool) -> None:
        """An aborted request counts too, as that is how vLLM ends one that has reached a stop string."""
        request_id = request.request_id
        if self._cache is None or request_id not in self._reports.requests:
            return
        if self._core.is_worth_serving(request_id) and (completed or not self._engine.siblings):
            self._reports.note_end(
                request_id,
                self._reports.requests[request_id].links.continued(request.output_token_ids),
                request.num_computed_tokens - request.num_in_flight_tokens,
                partial(self._cache.stamped, request),
                self._core.weights.of(request_id, adapter_of(request)),
            )

    def _leads(self, request: Request) -> Leads | None:
        """None for a request that takes no KV from a connector."""
        # vLLM turns prefix caching off for a pooler that needs every token's output.
        if patches.wants_all_computed(request) or (request.sampling_params is None and self._cache is None):
            return None
        params, actions = request.kv_transfer_params, request.kv_hints.actions if request.kv_hints else ()
        return self._core.leads(params, routers.prefix_hints(params, actions) if self._reads_hints else ())


def _has_prompt(request: Request) -> bool:
    """A streamed input has no whole prompt to name."""
    return not (request.resumable or request.abort_immediately)


def _expects_hand_off(request: Request) -> bool:
    return is_set(request.kv_transfer_params, "do_remote_prefill")
