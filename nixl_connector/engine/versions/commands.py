"""A trainer's commands to the engine, of which vLLM tells a connector nothing, or too late."""

from collections.abc import Callable
from typing import Any, Protocol

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from nixl_connector.engine.versions.core import Engine
from nixl_connector.engine.versions.neighbours import connectors_in, is_ours
from nixl_connector.engine.versions.reach import require, wrap

_Method = Callable[..., Any]


class Listener(Protocol):
    def reset(self, do_it: Callable[[], bool], *, running: bool, external: bool) -> bool: ...

    def relabel(self, label: str) -> None: ...

    def begin_update(self) -> None: ...

    def end_update(self) -> None: ...

    def load_adapter(self, name: str, path: str) -> None: ...

    def prepare_to_sleep(self) -> None: ...


def listen_to_commands(engine: Engine, listener: Listener) -> None:
    def reset(original: _Method, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return listener.reset(
            lambda: bool(original(reset_running_requests, reset_connector)),
            running=reset_running_requests,
            external=reset_connector,
        )

    wrap(engine.scheduler, "scheduler", "reset_prefix_cache", reset)
    if engine.core is not None:
        _listen_to_updates(engine, listener)
        _listen_to_sleep(engine, listener)


def _listen_to_updates(engine: Engine, listener: Listener) -> None:
    core = engine.core
    # From 0.34 an update may borrow such a cache's memory. The workers then register anew, and tell nobody.
    lends_cache = getattr(core.vllm_config.cache_config, "enable_extensible_kv_cache", False)

    def set_weight_version(original: _Method, weight_version: str) -> None:
        original(weight_version)
        listener.relabel(weight_version)

    def collective_rpc(original: _Method, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method == "reload_weights":  # If it fails, it may have loaded some.
            listener.begin_update()
        try:
            result = original(method, *args, **kwargs)
        finally:
            if lends_cache and method in ("update_weights", "finish_weight_update", "reload_weights"):
                _repeat_handshake(engine)
        if method in ("start_weight_update", "start_draft_weight_update"):
            listener.begin_update()
        elif method in ("finish_weight_update", "reload_weights"):
            listener.end_update()
        return result

    def add_lora(original: _Method, lora_request: Any) -> Any:
        # Each API server adds the adapters given at start-up, and the workers load them once.
        is_repeat = not lora_request.load_inplace and lora_request.lora_int_id in core.list_loras()
        result = original(lora_request)
        if not is_repeat:
            listener.load_adapter(lora_request.lora_name, lora_request.lora_path)
        return result

    require(core, "engine core", "list_loras")
    for wrapper in (set_weight_version, collective_rpc, add_lora):
        wrap(core, "engine core", wrapper.__name__, wrapper)


def _listen_to_sleep(engine: Engine, listener: Listener) -> None:
    """A sleep unmaps the cache, which voids its registration. vLLM has hooks for that from 0.33 on."""
    executor, has_hooks = engine.core.model_executor, hasattr(KVConnectorBase_V1, "restore_kv_caches")

    def unmap(original: _Method, *args: Any, **kwargs: Any) -> None:
        if not engine.is_asleep:
            listener.prepare_to_sleep()
            if not has_hooks:
                executor.collective_rpc(_call_worker_side, args=("unregister_kv_caches",))
        original(*args, **kwargs)

    def wake_up(original: _Method, *args: Any, **kwargs: Any) -> None:
        was_asleep = engine.is_asleep
        original(*args, **kwargs)
        if was_asleep and not engine.is_asleep:
            executor.collective_rpc(_call_worker_side, args=("restore_kv_caches",))
            _repeat_handshake(engine)

    require(executor, "executor", "sleeping_tags")
    wrap(executor, "executor", "sleep", unmap)
    wrap(executor, "executor", "discard", unmap)  # The engine core discards nothing but the cache.
    if not has_hooks:
        wrap(executor, "executor", "wake_up", wake_up)


def _repeat_handshake(engine: Engine) -> None:
    by_worker = engine.core.model_executor.get_kv_connector_handshake_metadata()
    if all(by_worker):
        by_rank = {rank: metadata for found in by_worker for rank, metadata in found.items()}
        engine.scheduler.connector.set_xfer_handshake_metadata_pp_aware(by_rank)


def _call_worker_side(_worker: Any, hook: str) -> None:
    (ours,) = filter(is_ours, connectors_in(get_kv_transfer_group()))
    getattr(ours, hook)()
