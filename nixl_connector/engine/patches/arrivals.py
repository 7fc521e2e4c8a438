"""Tells the connector of a request as it reaches the engine's process. vLLM does so only between steps."""

from collections.abc import Callable
from typing import Any

from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import wrap
from nixl_connector.engine.vllm_types import EngineCore, Request


def listen_to_arrivals(core: EngineCore, on_arrival: Callable[[Request, bool], None]) -> None:
    """`on_arrival` is called on vLLM's input thread, before the scheduler's thread can have the request.

    It is also told whether the request named its data-parallel rank.
    """

    def preprocess(original: Callable[..., Any], request: object, *args: Any, **kwargs: Any) -> Any:
        result = original(request, *args, **kwargs)
        on_arrival(result[0], getattr(request, "data_parallel_rank", None) is not None)
        return result

    wrap(Patch.ARRIVALS, core, preprocess_add_request=preprocess)
