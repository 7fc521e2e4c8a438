"""The caller's end of a model-less engine that runs in a `conformance --listen` process."""

from collections.abc import Sequence

import msgspec

from nixl_connector.testing.model_less.records import Params, Request, Spec, State
from nixl_connector.tools.rpc import Remote


class RemoteEngine:
    """Starts an engine there, and has the methods of `ModelLessEngine`."""

    def __init__(self, remote: Remote, spec: Spec) -> None:
        self._remote = remote
        self._number = remote.call("start", spec)

    def prefill(self, request: Request, computed: int, layers: Sequence[str] = ()) -> Params | None:
        ticket: Params | None = self._remote.call("prefill", self._number, request, computed, layers)
        return ticket

    def load(self, request: Request, params: Params) -> None:
        self._remote.call("load", self._number, request, params)

    def load_prefix(self, request: Request) -> None:
        self._remote.call("load_prefix", self._number, request)

    def evict(self) -> None:
        self._remote.call("evict", self._number)

    def abort(self, request_id: str) -> None:
        self._remote.call("abort", self._number, request_id)

    def state(self, *, audit: bool = False) -> State:
        return msgspec.convert(self._remote.call("state", self._number, audit), State)

    def stop(self) -> None:
        self._remote.call("stop", self._number)
