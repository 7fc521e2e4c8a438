"""The connector inside a worker. The model's thread only sets fences, and the worker agent does the rest."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.utils.network_utils import get_ip

from nixl_connector.engine import headroom
from nixl_connector.engine.kv_cache import describe, fingerprint, written
from nixl_connector.engine.metadata import EmptyWorkerMetadata, NixlConnectorMetadata, NixlHandshakeMetadata
from nixl_connector.engine.setup import WorkerSetup
from nixl_connector.handoff.layer_groups import LayerGroups
from nixl_connector.layout.geometry import RankGeometry
from nixl_connector.transport.worker.agent import WorkerAgent
from nixl_connector.transport.worker.nixl_agent import load_nixl


class NixlConnectorWorker:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, setup: WorkerSetup) -> None:
        load_nixl()  # Now, so that its absence is the one message that stops start-up.
        self._vllm_config, self._kv_cache_config, self._setup = vllm_config, kv_cache_config, setup
        self._fingerprint = fingerprint.config_fingerprint(vllm_config)
        self._is_last_stage = get_pp_group().is_last_rank
        self._cache: tuple[RankGeometry, list[torch.Tensor]] | None = None
        self._reserved_bytes = 0
        self._agent: WorkerAgent | None = None
        self._after_forward: list[int] = []  # Fences.
        self._layer_groups = LayerGroups(())
        self._written_first: set[str] = set()  # The layers whose KV is written before their attention.
        self._failed: set[str] = set()
        self._wants_output = False

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        """Describe the cache and start the agent. A sleep keeps the addresses, so this is done only once."""
        self._cache = describe.describe_cache(self._vllm_config, self._kv_cache_config, kv_caches)
        layers = written.followed_layers(self._vllm_config, self._cache[0])
        self._layer_groups = LayerGroups(layers)
        self._written_first = written.written_before_attention(self._vllm_config, layers)
        self._reserved_bytes = headroom.release(self._vllm_config)
        self.start()

    def start(self) -> None:
        self.stop()
        if self._cache is None:
            return
        geometry, regions = self._cache
        parallel = self._vllm_config.parallel_config
        on_one_host = parallel.nnodes == 1 and parallel.distributed_executor_backend != "ray"
        host = "127.0.0.1" if on_one_host else get_ip()
        self._agent = WorkerAgent(
            geometry,
            regions,
            self._setup.settings,
            receives=self._setup.receives,
            host=host,
            reserved_bytes=self._reserved_bytes,
        )

    def stop(self) -> None:
        if self._agent is not None:
            self._agent.stop()
            self._agent = None

    def get_handshake_metadata(self) -> NixlHandshakeMetadata | None:
        return None if self._agent is None else NixlHandshakeMetadata(self._agent.endpoint, self._fingerprint)

    def bind_connector_metadata(self, step: NixlConnectorMetadata) -> None:
        """Set the fences that go before the forward pass: those of loads, and of prefix hits to save.

        vLLM has queued its own zeroing and copying of blocks by now, so the fences come after those.
        """
        self._failed.update(step.failed)
        self._wants_output = step.wants_output
        if self._agent is None or not (step.saves or step.recvs):
            return
        for recv in step.recvs:
            for group, block in recv.zero:
                self._agent.zero(group, block)
        fences = [recv.fence for recv in step.recvs]
        if fences := fences + [save.fence for save in step.saves if save.cached]:
            self._agent.fence(fences)
        self._after_forward += [save.fence for save in step.saves if not save.cached]
        self._layer_groups.begin_step((save.fence, save.layer_groups) for save in step.saves)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No load is waited for. But the layer's attention is next, so its KV may be written already."""
        if self._after_forward and layer_name in self._written_first:
            self._note_written(layer_name)

    def save_kv_layer(self, layer_name: str) -> None:
        if self._after_forward and layer_name not in self._written_first:
            self._note_written(layer_name)

    def finish_forward(self) -> None:
        self._layer_groups.end_forward()

    def _note_written(self, layer_name: str) -> None:
        if (reports := self._layer_groups.note_written(layer_name)) and self._agent is not None:
            self._agent.report_when_done(reports)

    def end_forward(self) -> None:
        """Stand in for `wait_for_save` on every pipeline stage but the last, where a drafter may follow.

        With speculation, the V1 model runner of 0.32 and 0.33 never calls that hook on those stages.
        """
        if not self._is_last_stage:
            self.wait_for_save()

    def wait_for_save(self) -> None:
        """Set the fences for the blocks that this step computes. Despite vLLM's name, nothing waits."""
        if self._after_forward and self._agent is not None:
            self._agent.fence(self._after_forward)
            self._layer_groups.seal()
        self._after_forward = []

    def take_failed(self) -> set[str]:
        failed, self._failed = self._failed, set()
        return failed

    def build_connector_worker_meta(self) -> EmptyWorkerMetadata | None:
        wanted, self._wants_output = self._wants_output, False
        return EmptyWorkerMetadata() if wanted else None
