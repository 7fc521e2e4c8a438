"""What the connector uses of vLLM's objects while the engine serves, under vLLM's own names.

mypy refuses any use that is not listed here, and `patches/expected.py` checks at start-up that the installed
vLLM has all that is. vLLM's configuration stays untyped: it is read at start-up, so a change shows at once.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Annotated, Any, Protocol

import torch
import vllm.v1.request

SET_LATER = "The owner sets this attribute only after it has built the connector."


class RequestStatuses(Protocol):
    WAITING: object
    PREEMPTED: object
    FINISHED_STOPPED: object
    FINISHED_LENGTH_CAPPED: object


RequestStatus: RequestStatuses = vllm.v1.request.RequestStatus


class LoRARequest(Protocol):
    lora_name: str
    lora_path: str
    lora_int_id: int
    load_inplace: bool


class PlaceholderRange(Protocol):
    offset: int
    length: int


class MultiModalFeatureSpec(Protocol):
    identifier: str
    data: Mapping[str, Any] | None
    mm_position: PlaceholderRange


class SamplingParams(Protocol):
    allowed_token_ids: list[int] | None


class PrefillStats(Protocol):
    num_cached_tokens: int
    num_local_cached_tokens: int


class Request(Protocol):
    request_id: str
    status: object
    resumable: bool
    abort_immediately: bool
    kv_transfer_params: Any  # As the client sent them.
    ec_transfer_params: Any
    kv_hints: Any
    trace_headers: Mapping[str, str] | None
    cache_salt: str | None
    lora_request: LoRARequest | None
    mm_features: Sequence[MultiModalFeatureSpec]
    sampling_params: SamplingParams | None
    structured_output_request: object
    prefill_stats: PrefillStats | None  # Until its first output.
    max_tokens: int
    prompt_token_ids: Sequence[int] | None
    prompt_embeds: torch.Tensor | None
    prompt_is_token_ids: Sequence[bool] | None
    output_token_ids: Sequence[int]
    all_token_ids: Sequence[int]
    num_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    block_hashes: list[bytes]
    _all_token_ids: list[int]
    _prompt_embeds_per_block_hashes: dict[object, bytes]

    def is_finished(self) -> bool: ...
    def update_block_hashes(self) -> None: ...


class KVCacheBlock(Protocol):
    block_id: int
    block_hash: bytes | None
    ref_cnt: int
    is_null: bool


class KVCacheBlocks(Protocol):
    blocks: Sequence[Sequence[KVCacheBlock]]  # By cache group.

    def get_block_ids(self) -> tuple[list[int], ...]: ...


class BlockPool(Protocol):
    blocks: Sequence[KVCacheBlock]
    null_block: KVCacheBlock
    kv_event_queue: list[Any]
    hash_block_size: int

    def get_num_free_blocks(self) -> int: ...
    def touch(self, blocks: Sequence[KVCacheBlock]) -> None: ...
    def free_blocks(self, blocks: Sequence[KVCacheBlock]) -> None: ...
    def evict_blocks(self, block_ids: set[int]) -> None: ...


class SingleTypeKVCacheManager(Protocol):
    def remove_skipped_blocks(self, request_id: str, tokens: int) -> None: ...


class KVCacheCoordinator(Protocol):
    single_type_managers: Sequence[SingleTypeKVCacheManager]


class KVCacheConfig(Protocol):
    num_blocks: int
    needs_kv_cache_zeroing: bool
    kv_cache_groups: Sequence[Any]  # These differ between versions: see kv_cache/specs.py.
    kv_cache_tensors: Sequence[Any]


class KVCacheManager(Protocol):
    block_pool: BlockPool
    coordinator: KVCacheCoordinator
    kv_cache_config: KVCacheConfig
    empty_kv_cache_blocks: KVCacheBlocks

    def free(self, request: Request) -> None: ...
    def get_blocks(self, request_id: str) -> KVCacheBlocks: ...
    def get_block_ids(self, request_id: str) -> tuple[list[int], ...]: ...


class SchedulerOutput(Protocol):
    num_scheduled_tokens: Mapping[str, int]
    preempted_req_ids: set[str] | None
    has_sync_kv_loads: bool


class KVConnectorOutput(Protocol):
    finished_recving: set[str] | None


class KVConnector(Protocol):
    """Ours, a MultiConnector, or another connector in it."""

    def has_pending_push_work(self) -> bool: ...
    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], object]) -> None: ...


class Scheduler(Protocol):
    connector: KVConnector
    requests: Mapping[str, Request]
    pause_state: object
    recompute_kv_load_failures: bool
    finished_recving_kv_req_ids: set[str]
    failed_recving_kv_req_ids: set[str]
    encoder_cache_mismatch_reqs: set[str]
    deferred_frees: Annotated[Iterable[tuple[int, Sequence[KVCacheBlock]]], SET_LATER]


class Executor(Protocol):
    sleeping_tags: Container[str]

    def collective_rpc(self, method: object, *, args: tuple[object, ...] = ()) -> list[Any]: ...
    def get_kv_connector_handshake_metadata(self) -> list[Mapping[tuple[int, int], object]]: ...


class EngineCore(Protocol):
    vllm_config: Any
    model_executor: Executor

    def get_weight_version(self) -> str: ...
    def set_weight_version(self, weight_version: str) -> None: ...
    def list_loras(self) -> set[int]: ...
