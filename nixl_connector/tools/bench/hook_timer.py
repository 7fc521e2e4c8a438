"""Measures how long an engine's thread spends inside a connector."""

import inspect
import time
from collections.abc import Callable, Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

# Next to empty in every contender and called for each layer, so that timing them would measure the timer.
PER_LAYER_HOOKS = ("wait_for_layer_load", "save_kv_layer")


def wrap_hooks(connector: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    hooks = {
        name
        for interface in (KVConnectorBase_V1, SupportsHMA)
        for name, member in vars(interface).items()
        if inspect.isfunction(member) and not name.startswith("_") and name not in PER_LAYER_HOOKS
    }
    for name in hooks:
        setattr(connector, name, wrap(getattr(connector, name)))


class HookTimer:
    """Counts wall time, so that waiting for the interpreter lock in a hook counts too."""

    def __init__(self, connectors: Iterable[Any]) -> None:
        self._total_s = 0.0
        self._inside = False
        for connector in connectors:
            wrap_hooks(connector, self._timed)

    def take_s(self) -> float:
        total_s, self._total_s = self._total_s, 0.0
        return total_s

    def _timed(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return hook(*args, **kwargs)
            self._inside = True
            started = time.perf_counter()
            try:
                return hook(*args, **kwargs)
            finally:
                self._total_s += time.perf_counter() - started
                self._inside = False

        return timed
