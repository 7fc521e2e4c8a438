"""The connector inside a worker. The model's thread only sets fences; the worker agent does everything else."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.utils.network_utils import get_ip

from nixl_connector.engine import headroom
from nixl_connector.engine.kv_cache import describe, fingerprint
from nixl_connector.engine.metadata import NixlConnectorMetadata, NixlHandshakeMetadata
from nixl_connector.engine.setup import WorkerSetup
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
        self._after_forward: list[int] = []
        self._failed: set[str] = set()
        self._wants_answer = False

    def register(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        """Describe the cache, once: a sleep keeps its addresses, and it may wake before the weights."""
        self._cache = describe.describe_cache(self._vllm_config, self._kv_cache_config, kv_caches)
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

    def introduce(self) -> NixlHandshakeMetadata | None:
        return None if self._agent is None else NixlHandshakeMetadata(self._agent.endpoint, self._fingerprint)

    def begin_step(self, step: NixlConnectorMetadata) -> None:
        """vLLM has queued its own zeroing and copying of blocks by now, but not the forward pass."""
        self._failed.update(step.failed)
        self._wants_answer = step.wants_answer
        if self._agent is None or not (step.saves or step.recvs):
            return
        for recv in step.recvs:
            for group, block in recv.zero:
                self._agent.zero(group, block)
        if idle := [recv.fence for recv in step.recvs if recv.idle]:
            self._agent.fence(idle, waits=False)
        fences = [recv.fence for recv in step.recvs if not recv.idle]
        if fences := fences + [save.fence for save in step.saves if save.cached]:
            self._agent.fence(fences)
        self._after_forward += [save.fence for save in step.saves if not save.cached]

    def end_forward(self) -> None:
        """The model's own forward pass is queued. Only on the last stage can a drafter's follow.

        With speculation, the V1 model runner of 0.32 and 0.33 never calls `wait_for_save` on the others.
        """
        if not self._is_last_stage:
            self.end_step()

    def end_step(self) -> None:
        """The forward pass, and any drafter's, is queued."""
        if self._after_forward and self._agent is not None:
            self._agent.fence(self._after_forward)
        self._after_forward = []

    def take_failed(self) -> set[str]:
        failed, self._failed = self._failed, set()
        return failed

    def take_wants_answer(self) -> bool:
        wanted, self._wants_answer = self._wants_answer, False
        return wanted
