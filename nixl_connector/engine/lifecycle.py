"""What a reset, a weight update and a sleep do to the hand-offs under way and to the KV that vLLM caches.

The patches report each of them. vLLM's own caches outlive an update, and keep no record of it.
"""

import secrets
import time
from collections.abc import Callable, Iterable
from itertools import chain
from weakref import WeakKeyDictionary, WeakSet

from nixl_connector.engine import patches
from nixl_connector.engine.vllm_types import Request
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.scheduler.core import SchedulerCore
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.log import log

DRAIN_BEFORE_SLEEP_S = 2.0
POLL_S = 0.002


def _adapter_name(request: Request) -> str | None:
    return request.lora_request.lora_name if request.lora_request else None


class VllmCachedKV:
    """Keeps vLLM from using KV of old weights. This is the scheduler core's `CachedKV`.

    An update empties the prefix cache. It also gives each request that runs through it a salt of its own,
    so that no other can find its blocks. With `allow_stale_kv` it does neither, and until the next reset
    every request that starts from cached KV counts as outdated.
    """

    def __init__(self, engine: patches.Engine, weights: Weights, *, allow_stale: bool) -> None:
        self._blocks, self._weights, self._allow_stale = patches.Blocks(engine), weights, allow_stale
        self._loads: WeakSet[Request] = WeakSet()  # Those that wait for us, and not for another connector.
        self._client_salts: WeakKeyDictionary[Request, str | None] = WeakKeyDictionary()  # Where replaced.
        self._admitted: list[Request] = []
        # No step has been scheduled since an update emptied the cache. A trainer may make a call for each
        # tensor, and finding the cached blocks takes a look at every block.
        self._is_emptied = False
        self._siblings = engine.siblings
        self._are_siblings_used = self._are_siblings_stale = False  # Since they were last reset.
        if not allow_stale:
            for sibling in self._siblings:
                patches.mute_while(sibling, lambda: self._are_siblings_stale)

    def allocated(self, request: Request, *, for_load: bool) -> None:
        """The request has been given blocks. How many of them hold KV is known at the end of the step."""
        (self._loads.add if for_load else self._loads.discard)(request)
        self._are_siblings_used = bool(self._siblings)
        if self._allow_stale and (self._weights.is_cache_stale or self._are_siblings_stale):
            self._admitted.append(request)

    def end_step(self) -> None:
        self._is_emptied = False
        while self._admitted:
            if (request := self._admitted.pop()).num_computed_tokens:
                self._weights.outdate(request.request_id)

    def take_back_loads(self) -> int:
        return self._blocks.take_back_loads(self._loads)

    def outdate(self, adapter_name: str | None) -> list[str]:
        users = [user for user in self._blocks.users() if adapter_name in (None, _adapter_name(user))]
        if not self._allow_stale:
            for request in users:
                self._isolate(request)
            if not self._is_emptied:
                self._blocks.evict_all()
                self._is_emptied = adapter_name is None  # Else a step in flight may cache others' blocks.
            if self._are_siblings_used and not self._are_siblings_stale:
                log.warning(
                    "The weights have changed, so hits of the other KV connectors are passed over until "
                    "/reset_prefix_cache?reset_external=true succeeds."
                )
        self._are_siblings_stale = self._are_siblings_used
        return [request.request_id for request in users]

    def outdate_ahead_of(self, request: Request) -> None:
        """The request replaces its adapter, so the others of that name may run on either content."""
        for other in self._blocks.unfinished():
            if other is not request and _adapter_name(other) == _adapter_name(request):
                self._outdate_request(other)

    def outdate_superseded(self, requests: Iterable[Request] | None = None) -> None:
        """Of these, or of all: those whose adapter's name has new content. vLLM caches KV by that name."""
        for request in self._blocks.unfinished() if requests is None else requests:
            lora = request.lora_request
            if lora and self._weights.adapters.is_superseded(lora.lora_int_id, lora.lora_name):
                self._outdate_request(request)

    def _outdate_request(self, request: Request) -> None:
        self._weights.outdate(request.request_id)
        if not self._allow_stale:
            self._isolate(request)

    def _isolate(self, request: Request) -> None:
        if request not in self._client_salts:
            self._client_salts[request] = request.cache_salt
            self._blocks.set_salt(request, secrets.token_hex(16))

    def is_empty(self) -> bool:
        return self._is_emptied or not self._blocks.cached()

    def after_reset(self, *, external: bool) -> None:
        """A reset has succeeded, so no request has any KV. With `external`, nor has another connector."""
        for request, salt in self._client_salts.items():
            self._blocks.set_salt(request, salt)
        self._client_salts.clear()
        self.outdate_superseded()
        if external:
            self._are_siblings_used = self._are_siblings_stale = False


class EngineLifecycle:
    """Does what the operator's or the trainer's command needs, before or after vLLM carries it out."""

    def __init__(self, engine: patches.Engine, core: SchedulerCore, cached: VllmCachedKV) -> None:
        self._blocks, self._core, self._cached = patches.Blocks(engine), core, cached

    def reset(self, do_it: Callable[[], bool], *, running: bool, external: bool) -> bool:
        """Give up our share of the KV, so that `do_it`, which is vLLM's own reset, can succeed."""
        if not running and self._blocks.users():
            return do_it()  # vLLM is going to decline, so nothing is given up for it.
        self._core.reset(self._cached, time.monotonic())
        with self._blocks.overlooking(lambda: chain(*self._core.recvs.quarantine.values())):
            succeeded = do_it()
        if succeeded:
            self._core.weights.forget_all()
            self._cached.after_reset(external=external)
        return succeeded

    def relabel(self, label: str) -> None:
        if self._core.weights.relabel(label):
            self._core.weights_changed(self._cached, time.monotonic())

    def begin_update(self) -> None:
        self._core.weights.begin_update()
        self._core.weights_changed(self._cached, time.monotonic())

    def end_update(self) -> None:
        self._core.weights.end_update()
        self._core.weights_changed(self._cached, time.monotonic())

    def prepare_to_sleep(self) -> None:
        """Wait for the last writes. vLLM has reset the cache, so nothing else is left of any hand-off."""
        deadline = time.monotonic() + DRAIN_BEFORE_SLEEP_S
        while any(writes := self._core.control.writes()) and time.monotonic() < deadline:
            time.sleep(POLL_S)
        if writes.incoming:
            raise RuntimeError(
                f"The KV cache cannot be released while {writes.incoming[0]} may still write to it. "
                f"{Reason.PEER_STALLED.advice}"
            )
