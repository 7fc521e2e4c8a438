"""The class that vLLM loads, in the scheduler and in each worker. It passes each hook to its side."""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from nixl_connector.engine import headroom, patches
from nixl_connector.engine.kv_cache import describe
from nixl_connector.engine.metadata import EmptyWorkerMetadata, NixlConnectorMetadata, NixlHandshakeMetadata
from nixl_connector.engine.prometheus import NixlKVConnectorStats, PrometheusMetrics
from nixl_connector.engine.scheduler import NixlConnectorScheduler
from nixl_connector.engine.setup import read_setup, read_worker_setup
from nixl_connector.engine.vllm_types import (
    KVCacheBlocks,
    KVCacheConfig,
    KVCacheManager,
    KVConnectorOutput,
    Request,
    SchedulerOutput,
)
from nixl_connector.engine.worker import NixlConnectorWorker


class NixlConnector(KVConnectorBase_V1, SupportsHMA):
    """Moves KV blocks between engines over NIXL. vLLM, Dynamo and Ray Serve all test for this class name."""

    scheduler: NixlConnectorScheduler
    worker: NixlConnectorWorker
    if hasattr(KVConnectorBase_V1, "_cache_hit_source"):  # From 0.32 on.
        _cache_hit_source = type(KVConnectorBase_V1._cache_hit_source).P2P

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.WORKER:
            self.worker = NixlConnectorWorker(
                vllm_config, kv_cache_config, read_worker_setup(vllm_config, kv_cache_config)
            )
        else:
            self._setup = read_setup(vllm_config, kv_cache_config)

    # What vLLM asks of the class.

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Ask for heads outermost in a page, which keeps writes long under unequal TP. Any layout works."""
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Ask for a cache that UCX can register and export. From vLLM 0.34 on, the default one is neither.

        No other hook runs before a worker sizes an extensible cache, so staging memory is reserved here.
        """
        from vllm.config.kv_transfer import KVCacheAccess

        headroom.reserve(kv_transfer_config)
        if str(kv_transfer_config.kv_buffer_device).strip().lower() == "cpu":
            return KVCacheAccess.IN_PROCESS
        return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> NixlKVConnectorStats:
        return NixlKVConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: Any,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> PrometheusMetrics:
        patches.claim_stats(cls)
        return PrometheusMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The scheduler side.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        patches.guard_encoder(self._vllm_config)
        if self._setup.settings.report_all_hash_boundaries:
            patches.report_hash_boundaries(kv_cache_manager.block_pool, self._kv_cache_config)
        self._engine = patches.Engine(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], NixlHandshakeMetadata]
    ) -> None:
        """The workers are ready, so the scheduler side can be built. They report again after a sleep."""
        workers = [metadata[rank] for rank in sorted(metadata)]
        if hasattr(self, "scheduler"):
            self.scheduler.reconnect(workers)
        else:
            self.scheduler = NixlConnectorScheduler(
                self._vllm_config, self._kv_cache_config, self._setup, self._engine, workers
            )

    def on_new_request(self, request: Request) -> None:
        self.scheduler.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self.scheduler.get_num_new_matched_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return describe.travelling_group_ids(self._kv_cache_config)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self.scheduler.update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> NixlConnectorMetadata:
        return self.scheduler.build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self.scheduler.update_connector_output(connector_output)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        # vLLM frees the request at once. The blocks that a peer needs have been pinned since they were saved.
        return False, self.scheduler.request_finished(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        return self.scheduler.has_pending_block_frees()

    def has_pending_push_work(self) -> bool:
        return self.scheduler.has_pending_push_work()

    def reset_cache(self) -> bool:
        self.scheduler.reset_cache()
        return True

    def get_kv_connector_stats(self) -> NixlKVConnectorStats | None:
        samples = self.scheduler.core.take_samples() if self.role == KVConnectorRole.SCHEDULER else None
        return NixlKVConnectorStats(samples) if samples else None

    # The worker side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.worker.register_kv_caches(kv_caches)

    def unregister_kv_caches(self) -> None:
        self.worker.stop()

    def restore_kv_caches(self) -> None:
        self.worker.start()

    def get_handshake_metadata(self) -> NixlHandshakeMetadata | None:
        return self.worker.get_handshake_metadata()

    def bind_connector_metadata(self, connector_metadata: NixlConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.worker.bind_connector_metadata(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Nothing to do: `bind_connector_metadata` starts loads, as this hook can follow the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        self.worker.wait_for_layer_load(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """A replayed CUDA graph skips this, which only delays its layers. So the graphs can stay whole."""
        self.worker.save_kv_layer(layer_name)

    def finish_forward(self) -> None:
        self.worker.finish_forward()

    def wait_for_save(self) -> None:
        self.worker.wait_for_save()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        self.worker.end_forward()
        failed = self.worker.take_failed()
        return KVConnectorTransferResults(finished_recving=set(failed), failed_recving=failed)

    def build_connector_worker_meta(self) -> EmptyWorkerMetadata | None:
        return self.worker.build_connector_worker_meta()

    def shutdown(self) -> None:
        if hasattr(self, "worker"):
            self.worker.stop()
        elif hasattr(self, "scheduler"):  # Start-up may have failed before it was built.
            self.scheduler.shutdown()
