"""Finds and patches our siblings: the other connectors of a MultiConnector, which tells none of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import caller, wrap
from nixl_connector.engine.vllm_types import KVConnector


def sibling_names() -> list[str]:
    """The names of the connectors, ours among them, in the MultiConnector that is building this one."""
    return [child.get("kv_connector") for child in _sibling_configs()]


def has_p2p_sibling() -> bool:
    """Whether one of those is an OffloadingConnector with the tier that hands KV to other engines."""
    extras = (child.get("kv_connector_extra_config") or {} for child in _sibling_configs())
    tiers = (tier for extra in extras for tier in extra.get("secondary_tiers") or ())
    return any(isinstance(tier, dict) and tier.get("type") == "p2p" for tier in tiers)


def _sibling_configs() -> list[Any]:
    parent = caller(Patch.FIND_MULTI_CONNECTOR, lambda owner: hasattr(type(owner), "sub_connectors"))
    return [] if parent is None else list(parent._kv_transfer_config.kv_connector_extra_config["connectors"])


def connectors_in(outermost: KVConnector) -> list[KVConnector]:
    """The connector itself or, for a MultiConnector, all those nested in it."""
    if not hasattr(outermost, "sub_connectors"):
        return [outermost]
    return [connector for child in outermost.sub_connectors for connector in connectors_in(child)]


def is_ours(connector: KVConnector) -> bool:
    return any(cls.__module__.startswith("nixl_connector.") for cls in type(connector).__mro__)


def mute_while(sibling: KVConnector, is_muted: Callable[[], bool]) -> None:
    """Passes over a connector's hits. To it, that looks as if another connector had won."""

    def match(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tokens, is_async = original(*args, **kwargs)
        return (0, False) if tokens and is_muted() else (tokens, is_async)

    wrap(Patch.MUTE_SIBLINGS, sibling, get_num_new_matched_tokens=match)


def claim_stats(ours: type) -> None:
    """Has MultiConnector read our stats with our class. It goes by name, and would get the built-in one."""

    def by_name(original: Callable[..., Any], connector_name: str, *args: Any, **kwargs: Any) -> Any:
        return ours if connector_name == ours.__name__ else original(connector_name, *args, **kwargs)

    if not isinstance(vars(KVConnectorFactory).get("get_connector_class_by_name"), partial):  # Only once.
        wrap(Patch.STATS_CLASS, KVConnectorFactory, get_connector_class_by_name=by_name)
