"""Has the API server tell its engine of a prefill leg that it refuses. vLLM does so only for a decode leg.

With both legs sent at once, the decode engine would otherwise wait for a prefill that never begins.
"""

import functools
import secrets
import sys
from collections.abc import Callable
from typing import Any

from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import installing, require, wrap
from nixl_connector.handoff import routers
from nixl_connector.log import log

REJECTED_KEY = "rejected_prefill_leg"  # In the `kv_transfer_params` of the notice: the router's id.
_SERVING = "vllm.entrypoints.generate.base.serving"
_METHOD = "_with_kv_transfer_rejection_cleanup"


def report_rejections() -> None:
    """Does nothing in a process that has not imported vLLM's API server."""
    if (module := sys.modules.get(_SERVING)) is None:
        return
    with installing(Patch.REJECTIONS):
        require(module, "GenerateBaseServing", "ErrorResponse")
        serving = module.GenerateBaseServing
        require(serving, "_get_data_parallel_rank(raw_request)")
        if isinstance(vars(serving).get(_METHOD), functools.partialmethod):  # Only once.
            return

        async def create(
            original: Callable[..., Any], self: Any, awaitable: Any, request: Any, raw_request: Any
        ) -> Any:
            try:
                result = await original(self, awaitable, request, raw_request)
            except Exception:
                await _notify(self, request.kv_transfer_params, raw_request)
                raise
            if isinstance(result, module.ErrorResponse):
                await _notify(self, request.kv_transfer_params, raw_request)
            return result

        wrap(Patch.REJECTIONS, serving, **{_METHOD: create})
        if isinstance(wrapped := vars(serving).get(_METHOD), functools.partial):
            setattr(serving, _METHOD, functools.partialmethod(wrapped))  # So that it is given `self`.


async def _notify(serving: Any, params: Any, raw_request: Any) -> None:
    if raw_request is None or not routers.is_prefill_leg(params):
        return
    if shared_id := routers.shared_id(raw_request.headers.get("X-Request-Id"), params):
        try:
            await serving.engine_client.notify_kv_transfer_request_rejected(
                f"rejected-{secrets.token_hex(8)}",
                {REJECTED_KEY: shared_id},
                data_parallel_rank=serving._get_data_parallel_rank(raw_request),
            )
        except Exception as error:  # The client is owed the first error, and the engine may be why.
            log.warning("The engine could not be told of a refused prefill leg: %r", error)
