"""An executor whose ranks are modelled processes, which take each step side by side."""

import pickle
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vllm.v1.serial_utils import run_method

from nixl_connector.testing.harness.executor import HarnessExecutor
from nixl_connector.testing.harness.options import HarnessOptions
from nixl_connector.testing.harness.worker import Controls, Worker
from nixl_connector.tools.bench.fabric.model.clock import Process
from nixl_connector.tools.bench.fabric.model.waiting import Waiting

STEP_METHODS = ("execute_model", "sample_tokens")


class Mailbox:
    """Carries values to a thread of another process, in the time that it takes to wake."""

    def __init__(self, waiting: Waiting) -> None:
        self._waiting, self._clock = waiting, waiting.clock
        self._items: deque[Any] = deque()
        self.put = self._clock.modelled(self._put)

    def get(self, timeout_s: float | None = None) -> Any:
        """Raises what was put, if that is an exception."""
        if not self._waiting.until(lambda: self._items, [self], timeout_s):
            raise TimeoutError(f"still waiting after {timeout_s:.0f} modelled seconds")
        if isinstance(item := self._items.popleft(), Exception):
            raise item
        return item

    def _put(self, item: object) -> None:
        self._clock.catch_up()
        self._items.append(item)
        self._waiting.signal(self)


class RankExecutor(HarnessExecutor):
    def __init__(
        self,
        waiting: Waiting,
        processes: Sequence[Process],
        config: Any,
        options: HarnessOptions,
        controls: Controls,
    ) -> None:
        self._ranks = [(Mailbox(waiting), Mailbox(waiting)) for _ in processes]
        for rank, process in enumerate(processes):
            waiting.start_process(process, partial(self._serve, rank))
        super().__init__(config, options, controls)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        call = method, pickle.dumps(args), kwargs or {}
        if method in STEP_METHODS:
            for calls, _ in self._ranks:
                calls.put(call)
            return [pickle.loads(answers.get()) for _, answers in self._ranks]
        results = []
        for calls, answers in self._ranks:  # In turn, since a rank's start-up patches what all of them share.
            calls.put(call)
            results.append(pickle.loads(answers.get()))
        return results

    def _serve(self, rank: int) -> None:
        calls, answers = self._ranks[rank]
        while True:
            method, args, kwargs = calls.get()
            worker: Worker = self.workers[rank]
            try:
                with worker.as_current():
                    answers.put(pickle.dumps(run_method(worker, method, pickle.loads(args), kwargs)))
            except Exception as error:
                answers.put(error)
