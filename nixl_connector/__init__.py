"""Moves KV blocks between vLLM's prefill and decode engines over NIXL.

The public surface is the `NixlConnector` class that vLLM loads, its configuration, its metrics and the
`nixl-connector` command. Every submodule is private.
"""

from typing import Any

from nixl_connector.errors import SetupError
from nixl_connector.placement import CONNECTOR_NAMES, misplaced_on

__all__ = ["NixlConnector"]


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that the commands work where vLLM is not installed.
    if name in CONNECTOR_NAMES:
        from nixl_connector.engine.connector import NixlConnector
        from nixl_connector.engine.setup import check_while_configuring

        check_while_configuring()
        return NixlConnector
    if name in ("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector"):
        raise SetupError(
            f"--kv-offloading-size replaces kv_connector with {name}, so no KV would be handed off. "
            "Drop it, and list both connectors in a MultiConnector."
        )
    if name.endswith("Connector"):
        raise misplaced_on(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
