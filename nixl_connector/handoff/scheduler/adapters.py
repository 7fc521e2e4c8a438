"""What is in each LoRA adapter that the engine serves, as a text that two engines can compare."""

import hashlib
from collections import OrderedDict
from typing import NamedTuple

MAX_ADAPTERS = 65_536


class _Adapter(NamedTuple):
    version: str
    is_by_content: bool  # The version is a digest of its files. Otherwise it counts the loads of its name.
    repeats_in_place: bool  # Its requests all say `load_inplace`, though only the load meant it.
    is_loaded: bool = True


class _Last(NamedTuple):
    """The last load of a name, whose KV may be cached."""

    version: str
    snapshot: str | None = None


class Adapters:
    """By vLLM's id, as the workers keep them. Two ids can have one name while a request outlasts a reload."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._by_id: OrderedDict[int, _Adapter] = OrderedDict()
        self._by_name: OrderedDict[str, _Last] = OrderedDict()
        self._unknown_name = _Last("")  # Until one has been forgotten, it was never here.

    def will_be_read(self, adapter_id: int, *, in_place: bool) -> bool:
        """Whether a request for it makes the workers read its files."""
        adapter = self._by_id.get(adapter_id)
        return adapter is None or not adapter.is_loaded or (in_place and not adapter.repeats_in_place)

    def is_by_content(self, adapter_id: int) -> bool:
        return adapter_id in self._by_id and self._by_id[adapter_id].is_by_content

    def is_superseded(self, adapter_id: int, name: str) -> bool:
        return self.version(adapter_id) != self._by_name.get(name, self._unknown_name).version

    def version(self, adapter_id: int) -> str:
        adapter = self._by_id.get(adapter_id)
        return f"unknown on {self._engine}" if adapter is None else adapter.version

    def load(
        self,
        adapter_id: int,
        name: str,
        digest: str | None,
        *,
        snapshot: str | None = None,
        repeats_in_place: bool = False,
    ) -> bool:
        """Returns whether it replaces other content.

        Without a digest each load counts as new content, unless it is of the same `snapshot` from a hub.
        """
        before = self._by_name.pop(name, self._unknown_name)
        if snapshot is not None and snapshot == before.snapshot:
            version = before.version
        else:
            version = digest or hashlib.sha256(before.version.encode()).hexdigest()[:16]
        self._by_name[name] = _Last(version, snapshot)
        self._by_id[adapter_id] = _Adapter(version, digest is not None, repeats_in_place)
        self._by_id.move_to_end(adapter_id)
        if len(self._by_id) > MAX_ADAPTERS:
            self._by_id.popitem(last=False)
        if len(self._by_name) > MAX_ADAPTERS:
            self._by_name.popitem(last=False)
            self._unknown_name = _Last(self._engine)
        return before.version not in ("", version)

    def unload(self, adapter_id: int) -> None:
        """The next request with this id makes the workers read its files again."""
        if (adapter := self._by_id.get(adapter_id)) is not None:
            self._by_id[adapter_id] = adapter._replace(is_loaded=False)
