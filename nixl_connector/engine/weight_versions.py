"""Which weights computed a request's KV. vLLM's own caches outlive an update, and keep no record of it."""

import secrets
from typing import Any
from weakref import WeakKeyDictionary

from nixl_connector.engine import patches
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.log import log


class WeightVersions:
    """Keeps one rule: all KV is of the present weights, except that of the requests marked as outdated.

    So an update empties the prefix cache, and gives each request that runs through it a salt of its own,
    under which no other can find its blocks. With `allow_stale_kv` it does neither, and until the next
    reset any request that starts from cached KV is marked.
    """

    def __init__(self, engine: patches.Engine, blocks: patches.Blocks, *, allow_stale: bool) -> None:
        self.weights = Weights(engine.weight_version, engine=secrets.token_hex(8))
        self._engine, self._blocks, self._allow_stale = engine, blocks, allow_stale
        self._outdated: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()  # To the client's salt.
        self._admitted: list[Any] = []
        self._is_cache_stale = False
        self._siblings = engine.siblings
        self._are_siblings_used = self._are_siblings_stale = False  # Since they were last reset.
        if not allow_stale:
            for sibling in self._siblings:
                patches.mute_while(sibling, lambda: self._are_siblings_stale)

    def wanted_by(self, request: Any) -> str:
        return self.weights.version(request.lora_request.lora_name if request.lora_request else None)

    def of(self, request: Any) -> str:
        return self.weights.mixed if request in self._outdated else self.wanted_by(request)

    def is_useless(self, request: Any) -> bool:
        """Whether no peer would take the request's KV."""
        return request in self._outdated and not self._allow_stale

    def admit(self, request: Any) -> None:
        """The request has been given blocks. How many of them hold KV is known at the end of the step."""
        self._are_siblings_used = bool(self._siblings)
        if self._allow_stale and (self._is_cache_stale or self._are_siblings_stale):
            self._admitted.append(request)

    def end_step(self) -> None:
        while self._admitted:
            if (request := self._admitted.pop()).num_computed_tokens:
                self._outdated[request] = request.cache_salt

    def accept(self, request_id: str, weights: str) -> bool:
        """A load has landed. Returns whether it is stale."""
        request = self._engine.request(request_id)
        is_stale = weights != self.wanted_by(request)
        self._is_cache_stale |= is_stale
        return is_stale

    def outdate(self, adapter: str | None = None) -> None:
        """The weights have changed, or else this adapter's."""
        for request in self._blocks.users():
            lora = request.lora_request
            if adapter in (None, lora and lora.lora_name) and request not in self._outdated:
                self._outdated[request] = request.cache_salt
                if not self._allow_stale:
                    self._blocks.set_salt(request, secrets.token_hex(16))
        if self._allow_stale:
            self._is_cache_stale = bool(self._outdated or self._blocks.cached())
        else:
            self._blocks.evict_all()
        if self._are_siblings_used and not self._are_siblings_stale and not self._allow_stale:
            log.warning(
                "The weights have changed, so hits of the other KV connectors are passed over until "
                "/reset_prefix_cache?reset_external=true succeeds."
            )
        self._are_siblings_stale = self._are_siblings_used

    def forget(self, *, external: bool) -> None:
        """A reset has succeeded, so no request has any KV."""
        for request, salt in self._outdated.items():
            if request.cache_salt != salt:
                self._blocks.set_salt(request, salt)
        self._outdated.clear()
        self._is_cache_stale = False
        if external:
            self._are_siblings_used = self._are_siblings_stale = False
