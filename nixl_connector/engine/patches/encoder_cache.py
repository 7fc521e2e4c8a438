"""Keeps a worker from reaching an image that it has not encoded and cannot encode, which ends the engine.

A worker encodes and evicts on the scheduler's word alone. Each guard closes one way in which that word can
be wrong, and is installed only where vLLM has not closed it.
"""

from collections.abc import Callable
from typing import Any

from nixl_connector.engine.patches import release
from nixl_connector.engine.patches.tools import caller, require, wrap
from nixl_connector.log import log

_POSITION_DELTA = "mrope_position_delta"


def guard_encoder(vllm_config: Any) -> None:
    """To be called while the scheduler is being built."""
    scheduler = caller(lambda owner: hasattr(owner, "encoder_cache_manager"))
    require(scheduler, "scheduler", "encoder_cache_manager", "max_num_encoder_input_tokens", "policy")
    if vllm_config.model_config.uses_mrope and not release.predates(0, 35):
        _check_position_delta()
    if not scheduler.max_num_encoder_input_tokens:
        return
    if release.predates(0, 34) and release.is_tested():  # The older model runner is gone since.
        require(type(vllm_config), "configuration", "use_v2_model_runner")
    if not getattr(vllm_config, "use_v2_model_runner", True):
        _send_all_media(scheduler)
    rolls_back = hasattr(scheduler.encoder_cache_manager, "try_rollback_allocations")
    if scheduler.policy.value != "fcfs" and not rolls_back:
        _spare_encoding_requests(scheduler)
    if vllm_config.kv_transfer_config.is_kv_consumer:
        _fail_metadata_only_items(scheduler, vllm_config.model_config)


def drop_position_delta(params: object) -> None:
    """vLLM 0.35 shifts the positions of a request without media by this field, on anyone's word.

    Such a request only ever gets the KV of a prompt without media, for which the shift is zero.
    """
    if isinstance(params, dict):
        params.pop(_POSITION_DELTA, None)


def _check_position_delta() -> None:
    from vllm.distributed.kv_transfer.kv_connector import utils

    if getattr(utils, "MROPE_POSITION_DELTA_KEY", None) != _POSITION_DELTA:
        raise release.unsupported(f"vLLM's tickets have no {_POSITION_DELTA}, but may have another like it")


def _send_all_media(scheduler: Any) -> None:
    """vLLM withholds the pixels of an image whose KV a new request already has, as every loaded one does.

    The older model runner is not sent them later either, when a preempted request has to compute that KV.
    """
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

    def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        for new in output.scheduled_new_reqs:
            new.mm_features = scheduler.requests[new.req_id].mm_features
        return output

    require(SchedulerOutput, "output", "scheduled_new_reqs")
    require(NewRequestData, "new request", "req_id", "mm_features")
    wrap(scheduler, "scheduler", "schedule", schedule)


def _spare_encoding_requests(scheduler: Any) -> None:
    """Priority scheduling can take a request out of the step that was to encode its image.

    The image still counts as encoded, for all who share it. So that preemption waits for the next step.
    """
    encoding: set[str] = set()

    def allocate(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        encoding.add(request.request_id)
        return original(request, *args, **kwargs)

    def can_be_preempted(original: Callable[..., bool], request: Any, *args: Any, **kwargs: Any) -> bool:
        return request.request_id not in encoding and original(request, *args, **kwargs)

    def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        encoding.clear()
        return output

    wrap(scheduler, "scheduler", "_allocate_encoder_inputs", allocate)
    wrap(scheduler, "scheduler", "_request_blocks_can_be_freed", can_be_preempted)
    wrap(scheduler, "scheduler", "schedule", schedule)


def _fail_metadata_only_items(scheduler: Any, model_config: Any) -> None:
    """A consumer accepts an item that is only its size, counting on a load that may never come."""
    from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver
    from vllm.multimodal import inputs

    metadata = PlaceholderMetadataResolver(model_config)
    # From 0.35 on vLLM fails such a request itself, unless it has `ec_transfer_params`.
    vllm_checks = hasattr(scheduler, "_reject_on_missing_encoder_input")
    require(metadata, "media metadata", "fields_for(modality)")
    require(inputs.MultiModalFeatureSpec, "media item", "data", "modality")
    require(inputs.MultiModalFieldElem, "media value", "data", "field")
    require(inputs.BaseMultiModalField, "media field", "keep_on_cpu")

    def can_encode(item: Any) -> bool:
        return any(
            value.data is not None
            and not value.field.keep_on_cpu
            and key not in metadata.fields_for(item.modality)
            for key, value in (item.data or {}).items()
        )

    def schedule_inputs(
        original: Callable[..., Any],
        request: Any,
        num_computed_tokens: int,
        num_new_tokens: int,
        encoder_compute_budget: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        plan = original(request, num_computed_tokens, num_new_tokens, encoder_compute_budget, *args, **kwargs)
        is_checked = vllm_checks and not request.ec_transfer_params
        if is_checked or all(can_encode(request.mm_features[index]) for index in plan[0]):
            return plan
        log.warning(
            "Request %r fails: it has no KV for an item that came without its content. "
            "Send the media with the decode leg too.",
            request.request_id,
        )
        scheduler.encoder_cache_mismatch_reqs.add(request.request_id)
        return [], 0, encoder_compute_budget, *([] for _ in plan[3:])

    wrap(scheduler, "scheduler", "_try_schedule_encoder_inputs", schedule_inputs)
