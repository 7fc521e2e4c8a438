"""Tells the connector of resets, weight updates and sleeps. vLLM does so too late, or not at all."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from nixl_connector.engine.patches import release, updates
from nixl_connector.engine.patches.engine_loop import Engine
from nixl_connector.engine.patches.made_up_media import is_under_dynamo
from nixl_connector.engine.patches.multi_connector import connectors_in, is_ours
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import wrap
from nixl_connector.engine.vllm_types import EngineCore, LoRARequest

_Method = Callable[..., Any]


class Listener(Protocol):
    def reset(self, do_it: Callable[[], bool], *, running: bool, external: bool) -> bool: ...
    def relabel(self, label: str) -> None: ...
    def begin_update(self) -> None: ...
    def end_update(self) -> None: ...
    def prepare_to_sleep(self) -> None: ...


def listen_to_commands(engine: Engine, listener: Listener) -> None:
    def reset(
        original: _Method,
        reset_running_requests: bool = False,
        reset_connector: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        return listener.reset(
            lambda: bool(original(reset_running_requests, reset_connector, *args, **kwargs)),
            running=reset_running_requests,
            external=reset_connector,
        )

    wrap(Patch.RESET, engine.scheduler, reset_prefix_cache=reset)
    _listen_to_updates(engine, listener)
    _listen_to_sleep(engine, listener)


def _listen_to_updates(engine: Engine, listener: Listener) -> None:
    core, is_zeroed, is_in_transfer = engine.core, False, False
    whole_updates = (updates.RELOADS, *updates.unknown_worker_updates(core.model_executor))
    extension = updates.extension_methods(core.model_executor)
    # Dynamo updates through an extension, and keeps the version to itself. Elsewhere a trainer labels such an
    # update, and may make other calls on P than on D.
    by_extension = updates.extension_updates(extension) if is_under_dynamo(core.vllm_config) else []
    # From 0.34 an update may borrow an extensible cache's memory. The workers then register the cache anew,
    # without a handshake.
    cache_config = core.vllm_config.cache_config
    lends_cache = getattr(cache_config, "enable_extensible_kv_cache", not release.predates(0, 34))

    def begin(*, zeroes: bool = False, transfers: bool = False) -> None:
        nonlocal is_zeroed, is_in_transfer
        is_zeroed, is_in_transfer = zeroes, transfers
        listener.begin_update()

    def end() -> None:
        nonlocal is_zeroed, is_in_transfer
        is_zeroed = is_in_transfer = False
        listener.end_update()

    def run(call: Callable[[], Any], *, may_borrow: bool) -> Any:
        try:
            return call()
        finally:
            if lends_cache and may_borrow:
                _repeat_handshake(engine)

    def update(call: Callable[[], Any]) -> Any:
        begin()  # Before the call: one that fails may have changed some of the weights.
        result = run(call, may_borrow=True)
        end()
        return result

    def update_by_core(original: _Method, *args: Any, **kwargs: Any) -> Any:
        return update(partial(original, *args, **kwargs))

    def collective_rpc(original: _Method, method: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(original, method, *args, **kwargs)
        if method == updates.LABELS and "new_version" in (named := _named_arguments(*args, **kwargs)):
            result = call() if method in extension else []
            core.set_weight_version(str(named["new_version"]))
            return result
        if method in whole_updates or (method in by_extension and not is_in_transfer):
            return update(call)
        if method == updates.ZEROES:
            begin(zeroes=True)
        result = run(call, may_borrow=method in (updates.SENDS, updates.FINISHES))
        if method in updates.STARTS:
            begin(transfers=True)
        elif method == updates.FINISHES:
            end()
        return result

    def set_weight_version(original: _Method, weight_version: str, *args: Any, **kwargs: Any) -> Any:
        result = original(weight_version, *args, **kwargs)
        if is_zeroed:  # Then a trainer's own extension has filled the weights, unseen by us.
            end()
        listener.relabel(weight_version)
        return result

    wrap(Patch.WEIGHT_UPDATES, core, collective_rpc=collective_rpc, set_weight_version=set_weight_version)
    wrap(Patch.WEIGHT_UPDATES, core, **dict.fromkeys(updates.unknown_core_updates(core), update_by_core))


def _named_arguments(
    timeout: object = None, args: object = (), kwargs: object = None, *_: object, **__: object
) -> Mapping[str, object]:
    """Of the arguments of `collective_rpc` after the method: those that the workers get by name."""
    return kwargs if isinstance(kwargs, Mapping) else {}


def listen_to_adapters(
    core: EngineCore, on_load: Callable[[LoRARequest], None], on_unload: Callable[[int], None]
) -> None:
    def add_lora(original: _Method, lora_request: LoRARequest, *args: Any, **kwargs: Any) -> Any:
        # Each API server adds the adapters given at start-up, and the workers load them once.
        is_repeat = not lora_request.load_inplace and lora_request.lora_int_id in core.list_loras()
        result = original(lora_request, *args, **kwargs)
        if not is_repeat:
            on_load(lora_request)
        return result

    def remove_lora(original: _Method, lora_id: int, *args: Any, **kwargs: Any) -> Any:
        on_unload(lora_id)
        return original(lora_id, *args, **kwargs)

    wrap(Patch.ADAPTERS, core, add_lora=add_lora, remove_lora=remove_lora)


def _listen_to_sleep(engine: Engine, listener: Listener) -> None:
    """Drains writes before a sleep unmaps the cache. In 0.32, also ends and renews its registration."""
    executor = engine.core.model_executor
    has_hooks = all(
        hasattr(KVConnectorBase_V1, hook) for hook in ("unregister_kv_caches", "restore_kv_caches")
    )

    def unmap(original: _Method, *args: Any, **kwargs: Any) -> Any:
        if not engine.is_asleep:
            listener.prepare_to_sleep()
            if not has_hooks:
                executor.collective_rpc(_call_worker_side, args=("unregister_kv_caches",))
        return original(*args, **kwargs)

    def wake_up(original: _Method, *args: Any, **kwargs: Any) -> Any:
        was_asleep = engine.is_asleep
        result = original(*args, **kwargs)
        if was_asleep and not engine.is_asleep:
            executor.collective_rpc(_call_worker_side, args=("restore_kv_caches",))
            _repeat_handshake(engine)
        return result

    wrap(Patch.SLEEP, executor, sleep=unmap, discard=unmap)  # The engine core discards only the cache.
    if not has_hooks:
        wrap(Patch.WAKE_UP, executor, wake_up=wake_up)


def _repeat_handshake(engine: Engine) -> None:
    """Gives the scheduler side the workers' endpoints again, if every worker has one."""
    by_worker = engine.core.model_executor.get_kv_connector_handshake_metadata()
    if all(by_worker):
        by_rank = {rank: metadata for found in by_worker for rank, metadata in found.items()}
        engine.scheduler.connector.set_xfer_handshake_metadata_pp_aware(by_rank)


def _call_worker_side(_worker: Any, hook: str) -> None:
    (ours,) = filter(is_ours, connectors_in(get_kv_transfer_group()))
    getattr(ours, hook)()
