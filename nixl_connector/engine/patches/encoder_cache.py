"""Keeps a worker from reaching an image that it has not encoded and cannot encode, which ends the engine.

A worker encodes and evicts only as the scheduler tells it to. Each guard closes one way in which the
scheduler can be wrong, and is installed only where vLLM has not closed it.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any, Protocol, cast

from nixl_connector.engine.patches import release
from nixl_connector.engine.patches.made_up_media import is_made_up, is_under_dynamo
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import caller, checked, installing, require, wrap
from nixl_connector.engine.vllm_types import Request, Scheduler
from nixl_connector.log import log

_POSITION_DELTA = "mrope_position_delta"
_NO_CONTENT = "came without its content. Send the media with the decode leg too."
_MADE_UP = (
    "came as made-up embeddings, as Dynamo sends them. Its hand-off missed, or it was preempted. "
    "Send the request again."
)


class _EncodingScheduler(Scheduler, Protocol):
    encoder_cache_manager: object
    max_num_encoder_input_tokens: int
    policy: Enum


class _MediaItem(Protocol):
    data: dict[str, Any] | None
    modality: str


def guard_encoder(vllm_config: Any) -> None:
    """Installs the guards that this engine needs. To be called while the scheduler is being built."""
    found = caller(Patch.FIND_SCHEDULER, lambda owner: hasattr(owner, "encoder_cache_manager"))
    scheduler = checked(found, _EncodingScheduler)
    if vllm_config.model_config.uses_mrope and not release.predates(0, 35):
        _check_position_delta()
    if not scheduler.max_num_encoder_input_tokens:
        return
    if release.predates(0, 34) and release.is_tested():  # Later versions have only the V2 model runner.
        require(type(vllm_config), "use_v2_model_runner")
    if not getattr(vllm_config, "use_v2_model_runner", True):
        _send_all_media(scheduler)
    rolls_back = hasattr(scheduler.encoder_cache_manager, "try_rollback_allocations")
    if scheduler.policy.value != "fcfs" and not rolls_back:
        _spare_encoding_requests(scheduler)
    # Under Dynamo a decode worker gets made-up items whatever its kv_role says.
    if vllm_config.kv_transfer_config.is_kv_consumer or is_under_dynamo(vllm_config):
        _fail_metadata_only_items(scheduler, vllm_config)


def drop_position_delta(params: object) -> None:
    """Removes the field of kv_transfer_params by which vLLM 0.35 shifts a request without media.

    Any client can set it. Such a request only gets the KV of a prompt without media, whose shift is zero.
    """
    if isinstance(params, dict):
        params.pop(_POSITION_DELTA, None)


def _check_position_delta() -> None:
    from vllm.distributed.kv_transfer.kv_connector import utils

    with installing(Patch.DROP_POSITION_DELTA):
        if getattr(utils, "MROPE_POSITION_DELTA_KEY", None) != _POSITION_DELTA:
            raise release.unsupported(
                f"vLLM's tickets have no {_POSITION_DELTA}, but may have another like it"
            )


def _send_all_media(scheduler: Scheduler) -> None:
    """Sends the workers all of a new request's media, even those whose KV it already has.

    vLLM withholds these, and never sends them to the V1 model runner later. That runner needs them if the
    request is preempted and has to compute the KV after all.
    """
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

    def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        for new in output.scheduled_new_reqs:
            new.mm_features = scheduler.requests[new.req_id].mm_features
        return output

    with installing(Patch.SEND_ALL_MEDIA):
        require(SchedulerOutput, "scheduled_new_reqs")
        require(NewRequestData, "req_id", "mm_features")
        wrap(Patch.SEND_ALL_MEDIA, scheduler, schedule=schedule)


def _spare_encoding_requests(scheduler: _EncodingScheduler) -> None:
    """Puts off by one step the preemption of a request whose image this step is to encode.

    Priority scheduling would take it out of the step, and still count the image as encoded for all who
    share it.
    """
    encoding: set[str] = set()

    def allocate(original: Callable[..., Any], request: Request, *args: Any, **kwargs: Any) -> Any:
        encoding.add(request.request_id)
        return original(request, *args, **kwargs)

    def can_be_preempted(original: Callable[..., bool], request: Request, *args: Any, **kwargs: Any) -> bool:
        return request.request_id not in encoding and original(request, *args, **kwargs)

    def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        encoding.clear()
        return output

    wrap(Patch.SPARE_ENCODING_REQUESTS, scheduler.encoder_cache_manager, allocate=allocate)
    wrap(Patch.SPARE_ENCODING_REQUESTS, scheduler, _request_blocks_can_be_freed=can_be_preempted)
    wrap(Patch.SPARE_ENCODING_REQUESTS, scheduler, schedule=schedule)


def _fail_metadata_only_items(scheduler: Scheduler, vllm_config: Any) -> None:
    """Fails a request that would encode an item without content. A consumer accepts such items, for loads."""
    from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver
    from vllm.multimodal import inputs

    metadata = PlaceholderMetadataResolver(vllm_config.model_config)
    under_dynamo = is_under_dynamo(vllm_config)
    # From 0.35 on vLLM fails such a request itself, unless it has `ec_transfer_params`.
    vllm_checks = hasattr(scheduler, "_reject_on_missing_encoder_input")

    def can_encode(item: _MediaItem) -> bool:
        return any(
            value.data is not None
            and not value.field.keep_on_cpu
            and key not in metadata.fields_for(item.modality)
            for key, value in (item.data or {}).items()
        )

    def schedule_inputs(
        original: Callable[..., Any],
        request: Request,
        num_computed_tokens: int,
        num_new_tokens: int,
        encoder_compute_budget: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        plan = original(request, num_computed_tokens, num_new_tokens, encoder_compute_budget, *args, **kwargs)
        is_checked = vllm_checks and not request.ec_transfer_params
        items = [request.mm_features[index] for index in plan[0]]
        if any(is_made_up(request, index, under_dynamo=under_dynamo) for index in plan[0]):
            cause = _MADE_UP
        elif is_checked or all(can_encode(cast(_MediaItem, item)) for item in items):
            return plan
        else:
            cause = _NO_CONTENT
        log.warning("Request %r fails: it has no KV for an item that %s", request.request_id, cause)
        scheduler.encoder_cache_mismatch_reqs.add(request.request_id)
        return [], 0, encoder_compute_budget, *([] for _ in plan[3:])

    with installing(Patch.FAIL_METADATA_ONLY):
        require(metadata, "fields_for(modality)")
        checked(inputs.MultiModalFeatureSpec, _MediaItem)
        require(inputs.MultiModalFieldElem, "data", "field")
        require(inputs.BaseMultiModalField, "keep_on_cpu")
        wrap(Patch.FAIL_METADATA_ONLY, scheduler, _try_schedule_encoder_inputs=schedule_inputs)
