"""vLLM's CPU worker, which is its GPU worker with the device's calls taken out."""

import os
from importlib import metadata
from unittest import mock

import torch
import vllm
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker

from stand_in_gpu import attention, interpreter, mamba


class StandInWorker(CPUWorker):
    def init_device(self):
        torch.cuda.get_device_capability = lambda device=None: (9, 0)  # A kernel asks, to pick its tile.
        interpreter.adapt()
        mamba.return_checkpoints()
        if os.environ.get("STAND_IN_TRITON_ATTENTION") != "1":
            attention.replace_triton_kernels()
        super().init_device()

    # For the tests to ask, through /collective_rpc.

    def how_it_runs(self):
        runners = [
            cls.__module__ for cls in type(self.model_runner).__mro__ if cls.__name__ == "GPUModelRunner"
        ]
        return {
            "vllm": vllm.__version__,
            "nixl": metadata.version("nixl"),
            "runner": runners[0],
            "executor": self.parallel_config.distributed_executor_backend,
            "async_scheduling": self.scheduler_config.async_scheduling,
        }

    def last_requests_kv(self, layer, tokens):
        """The start of head 0's key for the first `tokens` tokens, by the runner's own block table."""
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        (group,) = [index for index, group in enumerate(groups) if layer in group.layer_names]
        table = self.model_runner.block_tables.input_block_tables[group][0]
        cache = self.compilation_config.static_forward_context[layer].kv_cache
        position = torch.arange(int(tokens))
        return cache[table[position // cache.shape[2]].long(), 0, position % cache.shape[2], :8].tolist()

    # The CPU worker ignores these. The GPU worker's own call the connector's hooks.

    wake_up = Worker.wake_up

    def sleep(self, level=1):
        # It asserts that no memory was taken meanwhile.
        with mock.patch("torch.accelerator.get_memory_info", lambda: (0, 0)):
            Worker.sleep(self, level)

    @property
    def sleep_mode_backend(self):
        """Keeps the weights and spoils the cache, as a sleep of level 1 does."""

        def suspend(*_):
            for cache in self.model_runner.kv_caches:
                cache.untyped_storage().fill_(0x42)

        return mock.Mock(suspend=suspend)
