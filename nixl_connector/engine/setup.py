"""From vLLM's configuration to ours. Whatever cannot work is refused here, before the engine serves."""

import dataclasses
import importlib.util
import os
from dataclasses import dataclass
from typing import Any

from nixl_connector.engine import unsafe, versions
from nixl_connector.engine.versions.reach import caller
from nixl_connector.handoff.errors import SetupError
from nixl_connector.handoff.settings import (
    Path,
    Settings,
    SideChannel,
    read_settings,
    read_side_channel,
    read_trust,
)
from nixl_connector.handoff.trust import Trust
from nixl_connector.transport.agent import INSTALL_NIXL


@dataclass(frozen=True, slots=True)
class Setup:
    settings: Settings
    trust: Trust
    side_channel: SideChannel
    receives: bool
    misses_fail: bool
    switched_off: dict[unsafe.Feature, str]  # With the reason.


def read_setup(vllm_config: Any, kv_cache_config: Any = None) -> Setup:
    """Without the cache, which vLLM plans only after loading the model, some checks are left for later."""
    transfer = vllm_config.kv_transfer_config
    settings = read_settings(transfer.kv_connector_extra_config or {})
    groups = () if kv_cache_config is None else kv_cache_config.kv_cache_groups
    switched_off = unsafe.check(unsafe.Configuration(vllm_config, groups, settings, versions.sibling_names()))
    settings = dataclasses.replace(settings, transfer_path=_path(vllm_config, settings.transfer_path))
    trust = read_trust(settings, os.environ)
    side_channel = read_side_channel(
        settings, trust, os.environ, vllm_config.parallel_config.data_parallel_index
    )
    misses_fail = transfer.kv_load_failure_policy == "fail"
    return Setup(settings, trust, side_channel, transfer.is_kv_consumer, misses_fail, switched_off)


def check_while_configuring() -> None:
    """vLLM builds a connector only after loading the weights, but looks its class up within seconds."""
    vllm_config = caller(lambda owner: type(owner).__name__ == "VllmConfig")
    if vllm_config is None or vllm_config.kv_transfer_config.kv_connector_module_path != "nixl_connector":
        return
    read_setup(vllm_config)
    if importlib.util.find_spec("nixl") is None:
        raise SetupError(f"NIXL is not installed. {INSTALL_NIXL}")


def _path(vllm_config: Any, path: Path) -> Path:
    cache_device = vllm_config.device_config.device_type
    buffer_device = str(vllm_config.kv_transfer_config.kv_buffer_device).strip().lower()
    if buffer_device == cache_device:
        return path
    if buffer_device != "cpu":
        raise SetupError(
            f"kv_buffer_device is {buffer_device!r}, but the KV cache is on {cache_device!r}. "
            'Remove it, or set it to "cpu".'
        )
    if path is Path.DIRECT:
        raise SetupError(
            'transfer_path "direct" cannot go through kv_buffer_device "cpu". Remove one of them.'
        )
    return Path.HOST
