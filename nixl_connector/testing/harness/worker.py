"""One rank: a real cache and a real worker-side connector around the stand-in forward pass."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.utils import get_pp_indices
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, record_kv_cache_layout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes

from nixl_connector.testing.harness.config import layer_spec
from nixl_connector.testing.harness.forward import Context, Forward, Layer
from nixl_connector.testing.harness.options import HarnessOptions
from nixl_connector.testing.harness.values import LayerValues

# The cache's size is set in blocks, so vLLM only has to find this sufficient.
AVAILABLE_BYTES = 1 << 46
# Until 0.35 an output also carries the inverse of its list of request ids.
OUTPUT_HAS_INDEX = "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters


class WrongKVError(AssertionError):
    """A request was about to attend to KV that its tokens do not give."""


@dataclass
class Controls:
    """How the forward pass behaves; all ranks of a harness share it, and it may change between steps."""

    write: bool = True
    # When off, contexts wait in `Worker.unchecked`, so that the check costs a timed run nothing.
    check: bool = True
    # Called with the scheduler's output in the middle of each rank's forward pass.
    during_forward: Callable[[Any], None] | None = None
    # Called with a layer's number and the step's tokens, when a rank has written it and before the hook.
    after_layer: Callable[[int, int], None] | None = None
    # Called when a rank's step has been queued whole, where a GPU's output would be waited for.
    before_output: Callable[[], None] | None = None


class Worker:
    """Answers the calls that vLLM's executor makes, under the names that vLLM gives them."""

    def __init__(self, config: Any, options: HarnessOptions, rank: int, controls: Controls) -> None:
        self.pp_rank, self.tp_rank = divmod(rank, options.tp)
        self.unchecked: list[Context] = []
        self.connector: Any = None
        self._driver: Any = None
        self._config = config
        self._options = options
        self._controls = controls
        self._device = torch.device(options.device)
        layers = range(*get_pp_indices(options.model.layers, self.pp_rank, options.pp))
        self._layers = {f"model.layers.{layer}.self_attn.attn": layer for layer in layers}
        self._backend = _attention_backend(options)
        for name in self._layers:
            config.compilation_config.static_forward_context[name] = _attention_layer(self._backend)
        self._groups = {
            "_TP": _group(self.tp_rank, options.tp),
            "_PP": _group(self.pp_rank, options.pp),
            "_DCP": _group(0, 1),
            "_PCP": _group(0, 1),
            "_WORLD": _group(rank, options.world_size),
        }

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Stands in for the process-wide state that tells a real worker which rank it is."""
        vars(parallel_state).update(self._groups)
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        try:
            yield
        finally:
            vars(parallel_state).update(dict.fromkeys(self._groups))
            kv_transfer_state._KV_CONNECTOR_AGENT = None

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {name: layer_spec(self._options, layer) for name, layer in self._layers.items()}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [layout.name for layout in get_supported_kv_cache_layouts([self._backend])]

    def set_kv_cache_layout(self, layout: str, *_interleave: int) -> None:
        record_kv_cache_layout(self._config.cache_config, layout)

    def determine_available_memory(self) -> int:
        return AVAILABLE_BYTES

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        kv_config = kv_cache_configs[self._groups["_WORLD"].rank]
        cache_config = self._config.cache_config
        cache_config.num_gpu_blocks = kv_config.num_blocks
        if hasattr(kv_config, "hash_block_size"):  # From 0.32 on.
            cache_config.hash_block_size = kv_config.hash_block_size
            cache_config.cache_hit_alignment_tokens = kv_config.cache_hit_alignment_tokens
        kernel_block_sizes = [self._options.kernel_block_size] * len(kv_config.kv_cache_groups)
        if self._device.type != "cpu":
            current_platform.set_device(torch.device(self._device.type, self._device.index or 0))
        # On CPU the built-in connector would pin P and D to one core. On a GPU it pins nothing.
        unpinned = mock.patch.object(type(current_platform), "discover_numa_topology", return_value=[])
        with set_current_vllm_config(self._config), unpinned if current_platform.is_cpu() else nullcontext():
            kv_transfer_state.ensure_kv_transfer_initialized(self._config, kv_config)
            self.connector = kv_transfer_state.get_kv_transfer_group()
            layout = cache_config.get_resolved_kv_cache_layout()
            self.caches = allocate_kv_cache(kv_config, self._device, layout, kernel_block_sizes)
            self._driver = ActiveKVConnector(self._config, self.caches)
        self.forward = Forward(self._describe_layers(kv_config), self._options.model.weights, self._device)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)

    def notify_kv_cache_ready(self) -> None:
        self.connector.on_kv_cache_ready()

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any] | None:
        metadata = self.connector.get_handshake_metadata()
        return None if metadata is None else {(self.pp_rank, self.tp_rank): metadata}

    def execute_model(self, step: Any) -> Any:
        self.forward.forget(step.finished_req_ids)
        if not step.total_num_scheduled_tokens:
            return self._driver.no_forward(step)
        self.unchecked += self.forward.admit(step)
        batch = SimpleNamespace(
            req_ids=list(step.num_scheduled_tokens),
            idx_mapping=None,
            num_tokens=step.total_num_scheduled_tokens,
        )
        with set_forward_context(None, self._config):
            self._driver.pre_forward(step, input_batch=batch)
            self._sampled = self._run_layers(step)
        self._driver.finish_forward()
        self._finished_request_ids = step.finished_req_ids
        return None

    def sample_tokens(self, _grammar: Any) -> Any:
        request_ids = list(self._sampled)
        index = (
            {"req_id_to_index": {name: i for i, name in enumerate(request_ids)}} if OUTPUT_HAS_INDEX else {}
        )
        output = ModelRunnerOutput(request_ids, sampled_token_ids=list(self._sampled.values()), **index)
        # From 0.35 on, a connector that polls hands over its results once the device has caught up.
        take_results = getattr(self._driver, "transfer_results_taker", lambda: None)()
        output.kv_connector_output = self._driver.post_forward(self._finished_request_ids)
        if self._device.type != "cpu":
            torch.accelerator.current_stream().synchronize()
        if self._controls.before_output is not None:
            self._controls.before_output()
        if take_results is not None:
            take_results(output)
        return output

    def check(self) -> int:
        """Checks the contexts that are waiting for it, and returns how many tokens they had."""
        contexts, self.unchecked = self.unchecked, []
        for context in contexts:
            if wrong := self.forward.count_wrong_words(context):
                raise WrongKVError(
                    f"{wrong} wrong words in the KV of the first {len(context.tokens)} tokens of "
                    f"{context.request_id} on PP rank {self.pp_rank}, TP rank {self.tp_rank}"
                )
        return sum(len(context.tokens) for context in contexts)

    def reset_mm_cache(self) -> None:
        """There is none, but vLLM asks when it clears its caches."""

    reset_encoder_cache = reset_mm_cache

    def shutdown(self) -> None:
        kv_transfer_state.ensure_kv_transfer_shutdown()
        self.connector = self._driver = None  # A NIXL agent's thread ends only with its last reference.

    def _run_layers(self, step: Any) -> dict[str, list[int]]:
        if self._controls.during_forward is not None:
            self._controls.during_forward(step)
        sampled = self.forward.run(step, write=self._controls.write)
        for name, layer in self._layers.items():
            self.connector.wait_for_layer_load(name)
            self.forward.write_layer(name)
            if self._controls.after_layer is not None:
                self._controls.after_layer(layer, step.total_num_scheduled_tokens)
            self.connector.save_kv_layer(name, self.caches[name], None)
        # After the writes: a request may hit blocks that another computes in this very step.
        if self._controls.check:
            self.check()
        return sampled

    def _describe_layers(self, kv_config: Any) -> list[Layer]:
        model = self._options.model
        first_head = 0 if model.mla else self.tp_rank * model.kv_heads // self._options.tp
        return [
            Layer(
                name,
                group_index,
                model.window_of(self._layers[name]),
                LayerValues(self.caches[name], kv_config.num_blocks, self._layers[name], first_head),
                is_drafters=model.window_is_drafters,
                is_replayed=model.window_is_replayed,
            )
            for group_index, group in enumerate(kv_config.kv_cache_groups)
            for name in group.layer_names
        ]


def _group(rank: int, size: int) -> SimpleNamespace:
    return SimpleNamespace(
        rank=rank,
        rank_in_group=rank,
        local_rank=rank,
        world_size=size,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        broadcast_object=lambda value, src=0: value,  # All ranks start from equal configs.
    )


def _attention_backend(options: HarnessOptions) -> Any:
    """Passes for a GPU backend, whose pages are plain and not packed."""
    answers = {
        "get_name": "FLASHMLA" if options.model.mla else "FLASH_ATTN",
        "is_mla": options.model.mla,
        "get_supported_kernel_block_sizes": [options.kernel_block_size or MultipleOf(1)],
    }
    methods = {name: staticmethod(lambda *_, _answer=value, **__: _answer) for name, value in answers.items()}
    return type("HarnessBackend", (AttentionBackend,), methods)


def _attention_layer(backend: Any) -> Any:
    """Connectors find the backend by asking the model's attention layers."""
    members = {"get_attn_backend": lambda _: backend, "kv_sharing_target_layer_name": None}
    layer_class: Any = type("HarnessAttention", (AttentionLayerBase,), members)
    layer_class.__abstractmethods__ = frozenset()
    return layer_class()
