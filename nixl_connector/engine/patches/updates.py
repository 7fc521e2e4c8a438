"""Knows which methods of vLLM's worker and engine core change the weights, and warns of new ones."""

import re
from collections.abc import Iterable
from typing import Any

from nixl_connector.engine.patches.release import predates, unsupported
from nixl_connector.engine.vllm_types import EngineCore, Executor
from nixl_connector.log import log

STARTS = ("start_weight_update", "start_draft_weight_update")
SENDS, FINISHES = "update_weights", "finish_weight_update"
RELOADS, ZEROES = "reload_weights", "reset_weights"  # The second came with 0.32.
# vLLM's workers lack this call. It stands for /update_weight_version where a platform passes on only RPCs.
LABELS = "update_weight_version"
_WORKER_CALLS = (*STARTS, SENDS, FINISHES, RELOADS, ZEROES)
_CHANGES_NOTHING = re.compile(r"(_|(get|has|is|list|supports|compute|save)_)\w*|\w+_weight_transfer_engine")
# As trainers name them: update_weights_from_path, update_named_param, but not init_weight_update_group.
_EXTENSION_UPDATE = re.compile(
    r"(update|(re)?load|refit|receive|sync)_(\w+_)?(weight|(named|model)_param)\w*(?<!_group)"
)


def unknown_worker_updates(executor: Executor) -> list[str]:
    """Checks that the workers have the calls that we listen for. Returns their others that may be updates."""
    methods = executor.collective_rpc(_methods_of_worker)[0]
    expected = [name for name in _WORKER_CALLS if name != ZEROES or not predates(0, 32)]
    if methods and (missing := [name for name in expected if name not in methods]):
        raise unsupported(f"vLLM's worker has no {missing[0]}, so a change of weights could go unnoticed")
    return _unknown_updates("worker", methods, _WORKER_CALLS)


def extension_methods(executor: Executor) -> list[str]:
    """The methods that a trainer's worker extension has added."""
    return list(executor.collective_rpc(_methods_of_extension)[0])


def extension_updates(methods: Iterable[str]) -> list[str]:
    """Those of them whose names say that they change the weights."""
    found = sorted(filter(_EXTENSION_UPDATE.fullmatch, {*methods} - {LABELS}))
    if found:
        log.info("Each call of the worker extension's %s counts as a weight update.", " or ".join(found))
    return found


def unknown_core_updates(core: EngineCore) -> list[str]:
    """The engine core's methods that we do not know and that may be updates."""
    return _unknown_updates("engine core", _methods_by_vllm(core), ["set_weight_version"])


def _unknown_updates(what: str, methods: Iterable[str], known: Iterable[str]) -> list[str]:
    found = sorted(
        name for name in {*methods} - {*known} if "weight" in name and not _CHANGES_NOTHING.fullmatch(name)
    )
    for name in found:
        log.warning(
            "vLLM's %s has a method %s that this nixl-connector does not know. Each call of it counts as a "
            "weight update. Label updates with /update_weight_version, or use a newer nixl-connector.",
            what,
            name,
        )
    return found


def _methods_of_worker(worker: Any) -> list[str]:
    """Lists a worker's methods. It runs there, as the engine core need not be able to import its class."""
    return _methods_by_vllm(getattr(worker, "worker", worker))  # Executors call through a wrapper.


def _methods_of_extension(worker: Any) -> list[str]:
    owner = getattr(worker, "worker", worker)
    return [*{*dir(type(owner))} - {*_methods_by_vllm(owner), *_WORKER_CALLS}]


def _methods_by_vllm(owner: object) -> list[str]:
    """The methods that vLLM's own classes define."""
    classes = (cls for cls in type(owner).__mro__ if cls.__module__.startswith("vllm."))
    members = (vars(cls).items() for cls in classes if cls.__name__ != "WorkerBase")
    return [name for items in members for name, member in items if callable(member)]
