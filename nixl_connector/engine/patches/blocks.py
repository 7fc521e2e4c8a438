"""Takes KV out of use, at a reset or a weight update, while requests and peers still have blocks."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager

from nixl_connector.engine.patches.engine_loop import Engine
from nixl_connector.engine.patches.requests import set_salt
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import wrap
from nixl_connector.engine.vllm_types import Request, RequestStatus


class Blocks:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler, self._pool = engine, engine.scheduler, engine.manager.block_pool

    def unfinished(self) -> list[Request]:
        return [request for request in self._scheduler.requests.values() if not request.is_finished()]

    def users(self) -> list[Request]:
        """The unfinished requests that have KV, or are loading it."""
        return [request for request in self.unfinished() if request.num_computed_tokens]

    def take_back_loads(self, ended: Container[Request]) -> int:
        """Frees the blocks of every load that is over but whose request has not run. vLLM's reset cannot.

        A load is over if vLLM knows so, or if its request is in `ended`. Returns how many of them vLLM had
        counted as a success.
        """
        landed = 0
        for request in self._scheduler.requests.values():
            had_kv = bool(request.num_computed_tokens)
            is_reported = request.request_id in self._scheduler.finished_recving_kv_req_ids
            if request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED):
                if had_kv and not request.resumable:  # Its load is done, and it lacks room to run.
                    self._engine.manager.free(request)
                    request.num_computed_tokens = 0
                    landed += 1
            elif is_reported or request in ended:
                self._engine.manager.free(request)
                self._engine.recompute(request.request_id)
                landed += had_kv and is_reported
        return landed

    @contextmanager
    def overlooking(self, pinned: Callable[[], Iterable[int]]) -> Iterator[None]:
        """Lets the pool reset although these blocks, and those of steps still in flight, are not free.

        They lose their hashes like all others, and become free when they would have anyway.
        """

        def count_as_free(original: Callable[[], int]) -> int:
            deferred = (block.block_id for _, blocks in self._scheduler.deferred_frees for block in blocks)
            overlooked = {*pinned(), *deferred} - {self._pool.null_block.block_id}
            return original() + len(overlooked)

        count_free = self._pool.get_num_free_blocks
        wrap(Patch.RESET_PAST_BUSY_BLOCKS, self._pool, get_num_free_blocks=count_as_free)
        try:
            yield
        finally:
            self._pool.get_num_free_blocks = count_free  # type: ignore[method-assign]

    def cached(self) -> set[int]:
        """The blocks that are in the prefix cache."""
        return {block.block_id for block in self._pool.blocks if block.block_hash is not None}

    def evict_all(self) -> None:
        """Empties the prefix cache. Unlike a reset, this leaves every request its blocks."""
        self._pool.evict_blocks(self.cached())

    set_salt = staticmethod(set_salt)
