"""Keeps vLLM from using KV of old weights. Its own caches outlive an update, and keep no record of it."""

import secrets
from weakref import WeakKeyDictionary, WeakSet

from nixl_connector.engine import patches
from nixl_connector.engine.vllm_types import Request
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.log import log


def adapter_of(request: Request) -> str | None:
    return request.lora_request.lora_name if request.lora_request else None


class VllmCachedKV:
    """The scheduler core's `CachedKV`. All KV is of the present weights, except that of outdated requests.

    To keep that true, an update empties the prefix cache. It also gives each request that runs through it a
    salt of its own, so that no other can find its blocks. With `allow_stale_kv` it does neither, and until
    the next reset every request that starts from cached KV counts as outdated.
    """

    def __init__(self, engine: patches.Engine, weights: Weights, *, allow_stale: bool) -> None:
        self._blocks, self._weights, self._allow_stale = patches.Blocks(engine), weights, allow_stale
        self._loads: WeakSet[Request] = WeakSet()  # Those that wait for us, and not for another connector.
        self._client_salts: WeakKeyDictionary[Request, str | None] = WeakKeyDictionary()  # Where replaced.
        self._admitted: list[Request] = []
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
        while self._admitted:
            if (request := self._admitted.pop()).num_computed_tokens:
                self._weights.outdate(request.request_id)

    def take_back_loads(self) -> int:
        return self._blocks.take_back_loads(self._loads)

    def outdate(self, adapter: str | None) -> list[str]:
        users = [request for request in self._blocks.users() if adapter in (None, adapter_of(request))]
        if not self._allow_stale:
            for request in users:
                if request not in self._client_salts:
                    self._client_salts[request] = request.cache_salt
                    self._blocks.set_salt(request, secrets.token_hex(16))
            self._blocks.evict_all()
            if self._are_siblings_used and not self._are_siblings_stale:
                log.warning(
                    "The weights have changed, so hits of the other KV connectors are passed over until "
                    "/reset_prefix_cache?reset_external=true succeeds."
                )
        self._are_siblings_stale = self._are_siblings_used
        return [request.request_id for request in users]

    def is_empty(self) -> bool:
        return not self._blocks.cached()

    def after_reset(self, *, external: bool) -> None:
        """A reset has succeeded, so no request has any KV. With `external`, nor has another connector."""
        for request, salt in self._client_salts.items():
            self._blocks.set_salt(request, salt)
        self._client_salts.clear()
        if external:
            self._are_siblings_used = self._are_siblings_stale = False
