"""A vLLM executor whose ranks all live in the calling thread."""

import copy
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.v1.executor.abstract import Executor
from vllm.v1.serial_utils import run_method

from nixl_connector.testing.harness.options import HarnessOptions
from nixl_connector.testing.harness.worker import Controls, Worker


class HarnessExecutor(Executor):  # type: ignore[misc]
    """Passes data as the single-process executor does, or by copy as the multiprocess one does."""

    supports_pp = True

    def __init__(self, config: Any, options: HarnessOptions, controls: Controls) -> None:
        self._aggregated = config.parallel_config.distributed_executor_backend == "mp"
        self.workers = [
            Worker(copy.deepcopy(config) if self._aggregated else config, options, rank, controls)
            for rank in range(options.world_size)
        ]
        super().__init__(config)

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        """The workers exist already."""

    def check_health(self) -> None:
        """A worker's failure is raised by the call that meets it."""

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        results = []
        for worker in self.workers:
            with worker.as_current():
                results.append(self._carry(run_method(worker, method, self._carry(args), kwargs or {})))
        return results

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        return self._output_of("execute_model", scheduler_output, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return self._output_of("sample_tokens", grammar_output, non_block)

    def _output_of(self, method: str, argument: Any, non_block: bool) -> Any:
        outputs = self.collective_rpc(method, args=(argument,))
        output = self.kv_output_aggregator.aggregate(outputs) if self._aggregated else outputs[0]
        if not non_block:
            return output
        future: Future[Any] = Future()
        future.set_result(output)
        return future

    def _carry(self, value: Any) -> Any:
        return pickle.loads(pickle.dumps(value)) if self._aggregated else value
