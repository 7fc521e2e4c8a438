"""Life inside MultiConnector, which hides from each connector that there are others."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from nixl_connector.engine.patches.tools import caller, wrap


def sibling_names() -> list[str]:
    """To be called while a connector is being built: the names in the MultiConnector that builds it."""
    parent = caller(lambda owner: hasattr(type(owner), "sub_connectors"))
    children = [] if parent is None else parent._kv_transfer_config.kv_connector_extra_config["connectors"]
    return [child.get("kv_connector") for child in children]


def connectors_in(outermost: Any) -> list[Any]:
    if not hasattr(outermost, "sub_connectors"):
        return [outermost]
    return [connector for child in outermost.sub_connectors for connector in connectors_in(child)]


def is_ours(connector: Any) -> bool:
    return any(cls.__module__.startswith("nixl_connector.") for cls in type(connector).__mro__)


def mute_while(sibling: Any, is_muted: Callable[[], bool]) -> None:
    """Pass over a connector's hits. To it, that looks as if another connector had won."""

    def match(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tokens, is_async = original(*args, **kwargs)
        return (0, False) if tokens and is_muted() else (tokens, is_async)

    wrap(sibling, type(sibling).__name__, "get_num_new_matched_tokens", match)


def claim_stats(ours: type) -> None:
    """MultiConnector alone finds a class by its name, to read its stats, and would get the built-in one."""

    def by_name(original: Callable[..., Any], connector_name: str, *args: Any, **kwargs: Any) -> Any:
        return ours if connector_name == ours.__name__ else original(connector_name, *args, **kwargs)

    if not isinstance(vars(KVConnectorFactory).get("get_connector_class_by_name"), partial):  # Only once.
        wrap(KVConnectorFactory, "connector factory", "get_connector_class_by_name", by_name)
