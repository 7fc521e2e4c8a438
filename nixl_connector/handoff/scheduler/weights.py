"""Which weights an engine runs, as a text that two engines can compare, and which of its KV is older."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from nixl_connector.handoff.names import mixed_version
from nixl_connector.handoff.scheduler.adapters import Adapters

MAX_VERSION_CHARS = 200


@dataclass(slots=True)
class Weights:
    """The updates since start-up. The checkpoint that an engine started from is compared at pairing."""

    label: str  # The trainer's word, which vLLM calls the weight version.
    engine: str  # Unique to this engine.
    updates: int = 0  # Since the label last changed.
    is_updating: bool = False
    adapters: Adapters = field(init=False)
    outdated: set[str] = field(default_factory=set)  # The requests that have KV of earlier weights.
    is_cache_stale: bool = False  # The prefix cache may have such KV. It matters only with `allow_stale_kv`.

    def __post_init__(self) -> None:
        self.adapters = Adapters(self.engine)

    @property
    def mixed(self) -> str:
        return mixed_version(self.engine)

    def version(self, adapter: int | None = None) -> str:
        if self.is_updating:
            return self.mixed
        text = repr(self.label) + (f" + {self.updates} updates" if self.updates else "")
        if adapter is not None:
            text += f" with LoRA {self.adapters.version(adapter)}"
        return text if len(text) <= MAX_VERSION_CHARS else hashlib.sha256(text.encode()).hexdigest()

    def of(self, request_id: str, adapter: int | None) -> str:
        """The version of a request's KV."""
        return self.mixed if request_id in self.outdated else self.version(adapter)

    # The trainer's commands.

    def relabel(self, label: str) -> bool:
        """Returns whether the label is new, and so the KV computed so far is out of date."""
        if label == self.label:  # Saying it again must not hide an update.
            return False
        self.label, self.updates = label, 0
        return True

    def begin_update(self) -> None:
        self.is_updating = True

    def end_update(self) -> None:
        self.is_updating = False
        self.updates += 1

    # The KV of earlier weights.

    def outdate(self, request_id: str) -> None:
        self.outdated.add(request_id)

    def outdate_all(self, request_ids: Iterable[str], *, is_cached: bool) -> None:
        """The weights have changed while these requests, and perhaps the prefix cache, had KV."""
        self.outdated.update(request_ids)
        self.is_cache_stale = is_cached or bool(self.outdated)

    def accept(self, version: str, adapter: int | None) -> bool:
        """KV of this version has been loaded. Returns whether it is stale."""
        is_stale = version != self.version(adapter)
        self.is_cache_stale |= is_stale
        return is_stale

    def forget(self, request_id: str) -> None:
        self.outdated.discard(request_id)

    def forget_all(self) -> None:
        """A reset has succeeded, so no KV is left."""
        self.outdated.clear()
        self.is_cache_stale = False
