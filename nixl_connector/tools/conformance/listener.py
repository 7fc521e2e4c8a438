"""`conformance --listen`: a process that runs model-less engines for its caller."""

import itertools
from typing import NoReturn

from nixl_connector.testing.model_less.engine import ModelLessEngine, device_name
from nixl_connector.testing.model_less.records import Params, Request, Spec, State
from nixl_connector.tools.listeners import say_ready
from nixl_connector.tools.rpc import Listener, RemoteError, Service
from nixl_connector.transport.worker.nixl_agent import load_nixl
from nixl_connector.trust import Address, Trust

MAX_WORKERS = 512
MAX_CACHE_BYTES = 2**32  # Of one engine.


def serve(address: Address, trust: Trust, device: str) -> NoReturn:
    listener = Listener(address, trust, "conformance")
    load_nixl()
    say_ready("conformance", address)
    engines = Engines(listener, trust, device)
    listener.serve(engines, engines.stop_all)


class Engines(Service):
    """The engines, by number. `RemoteEngine` is the caller's end."""

    def __init__(self, listener: Listener, trust: Trust, device: str) -> None:
        self._channel, self._trust, self._device = listener.channel, trust, device
        self._engines: dict[int, ModelLessEngine] = {}
        self._numbers = itertools.count()

    def work(self) -> bool:
        for engine in self._engines.values():
            engine.step()
        return False

    def describe(self) -> dict[str, str]:
        return {"sender_device": self._device, "sender_device_name": device_name(self._device)}

    def start(self, spec: Spec) -> int:
        if len(spec.ranks) + sum(len(engine.agents) for engine in self._engines.values()) > MAX_WORKERS:
            raise RemoteError(f"it runs at most {MAX_WORKERS} workers")
        if sum(sum(rank.region_bytes) for rank in spec.ranks) > MAX_CACHE_BYTES:
            raise RemoteError(f"it takes caches of at most {MAX_CACHE_BYTES} bytes")
        number, wake, host = next(self._numbers), self._channel.reactor.wake, self._channel.address.host
        self._engines[number] = ModelLessEngine(spec, self._trust, wake, self._device, host)
        return number

    def prefill(self, number: int, request: Request, computed: int, layers: list[str]) -> Params | None:
        return self._engines[number].prefill(request, computed, layers)

    def load(self, number: int, request: Request, params: Params) -> None:
        self._engines[number].load(request, params)

    def load_prefix(self, number: int, request: Request) -> None:
        self._engines[number].load_prefix(request)

    def evict(self, number: int) -> None:
        self._engines[number].evict()

    def abort(self, number: int, request_id: str) -> None:
        self._engines[number].abort(request_id)

    def state(self, number: int, audit: bool) -> State:
        return self._engines[number].state(audit=audit)

    def stop(self, number: int) -> None:
        self._engines.pop(number).stop()

    def stop_all(self) -> None:
        while self._engines:
            self._engines.popitem()[1].stop()
