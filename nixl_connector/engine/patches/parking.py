"""Keeps the requests that wait for a peer's answer out of vLLM's waiting queue.

In every step vLLM looks each waiting request up in the prefix cache, and only then asks the connector. With a
long queue on a prefill engine, that would take a decoder longer than its forward pass.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

from nixl_connector.engine.patches import release
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import checked, installing, wrap
from nixl_connector.engine.vllm_types import Request


class _Queue(Protocol):
    def remove_requests(self, requests: Iterable[Request]) -> None: ...


class _QueueingScheduler(Protocol):
    waiting: _Queue
    deferred_waiting: Collection[Request]

    def get_request_counts(self) -> tuple[int, int]: ...
    def _enqueue_waiting_request(self, request: Request) -> None: ...


class Parking:
    """A parked request still counts as waiting, in vLLM's loop and in its metrics."""

    def __init__(self) -> None:
        self._is_on = False
        self._put_off: dict[str, Request] = {}  # Still in vLLM's queue, which must not change in mid-step.
        self._parked: dict[str, Request] = {}
        self._woken: dict[str, Request] = {}  # Not yet back in it.

    def install(self, vllm_scheduler: object) -> None:
        def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._requeue()
            return original(*args, **kwargs)

        def count(original: Callable[[], tuple[int, int]]) -> tuple[int, int]:
            running, waiting = original()
            return running, waiting + len(self._parked) + len(self._woken)

        if not release.is_tested():
            return
        with installing(Patch.PARK_REQUESTS):
            self._scheduler = scheduler = checked(vllm_scheduler, _QueueingScheduler)
            self._queues = [checked(scheduler.waiting, _Queue)]
            if hasattr(scheduler, "async_kv_waiting"):  # From 0.34 on.
                self._queues.append(checked(scheduler.async_kv_waiting, _Queue))
            self._tally = getattr(scheduler, "queued_workload_tally", None)  # From 0.35 on.
            wrap(Patch.PARK_REQUESTS, scheduler, get_request_counts=count, schedule=schedule)
            self._is_on = True

    def put_off(self, request: Request) -> None:
        if self._is_on:
            self._put_off[request.request_id] = request

    def wake(self, request_id: str) -> None:
        """The request joins the end of the queue, where a sequential router would have put it."""
        self._put_off.pop(request_id, None)
        if (request := self._parked.pop(request_id, None)) is not None:
            self._woken[request_id] = request

    def forget(self, request: Request) -> None:
        """The request has finished."""
        self.wake(request.request_id)
        if self._woken.pop(request.request_id, None) is not None and self._tally is not None:
            self._tally.discard(self, request)

    def _requeue(self) -> None:
        woken, self._woken = self._woken, {}
        for request in woken.values():
            self._scheduler._enqueue_waiting_request(request)
        # vLLM overrules the connector for some requests, and does not defer those.
        leaving = [
            request for request in self._put_off.values() if request in self._scheduler.deferred_waiting
        ]
        self._put_off.clear()
        if leaving:
            for queue in self._queues:
                queue.remove_requests(leaving)
        for request in leaving:
            self._parked[request.request_id] = request
            if self._tally is not None:
                self._tally.add(self, request)
