"""What is in each LoRA adapter that the engine serves, as a text that two engines can compare."""

import hashlib
from collections import OrderedDict
from typing import NamedTuple

MAX_ADAPTERS = 65_536


class _Adapter(NamedTuple):
    version: str
    is_by_content: bool  # The version is a digest of its files. Otherwise it counts the loads of its name.
    is_added: bool  # By the operator's command, and not by a request.
    is_loaded: bool = True


class Adapters:
    """By vLLM's id, as the workers keep them. Two ids can have one name while a request outlasts a reload."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._by_id: OrderedDict[int, _Adapter] = OrderedDict()
        self._by_name: OrderedDict[str, str] = OrderedDict()  # The last version, whose KV may be cached.
        self._forgotten: str | None = None  # Stands for the last version of a name that may have been here.

    def will_be_read(self, adapter_id: int, *, in_place: bool) -> bool:
        """Whether a request brings new content. vLLM 0.32 repeats a command's `in_place` in each request."""
        adapter = self._by_id.get(adapter_id)
        return adapter is None or not adapter.is_loaded or (in_place and not adapter.is_added)

    def is_by_content(self, adapter_id: int) -> bool:
        return adapter_id in self._by_id and self._by_id[adapter_id].is_by_content

    def version(self, adapter_id: int) -> str:
        adapter = self._by_id.get(adapter_id)
        return f"unknown on {self._engine}" if adapter is None else adapter.version

    def load(self, adapter_id: int, name: str, digest: str | None, *, is_added: bool = True) -> bool:
        """Returns whether it replaces other content. Without a digest, each load counts as new content."""
        before = self._by_name.pop(name, self._forgotten)
        version = self._by_name[name] = digest or hashlib.sha256((before or "").encode()).hexdigest()[:16]
        self._by_id[adapter_id] = _Adapter(version, is_by_content=digest is not None, is_added=is_added)
        self._by_id.move_to_end(adapter_id)
        if len(self._by_id) > MAX_ADAPTERS:
            self._by_id.popitem(last=False)
        if len(self._by_name) > MAX_ADAPTERS:
            self._by_name.popitem(last=False)
            self._forgotten = self._engine
        return before not in (None, version)

    def unload(self, adapter_id: int) -> None:
        """The next request with this id makes the workers read its files again."""
        if (adapter := self._by_id.get(adapter_id)) is not None:
            self._by_id[adapter_id] = adapter._replace(is_loaded=False)
