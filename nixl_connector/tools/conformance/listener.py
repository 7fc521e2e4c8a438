"""A process that runs model-less engines for one caller at a time."""

import itertools
import traceback
from typing import NoReturn

import msgspec

from nixl_connector.errors import CommandError, SetupError
from nixl_connector.testing.model_less.engine import ModelLessEngine, device_name
from nixl_connector.tools.conformance import remote
from nixl_connector.tools.conformance.remote import Reply
from nixl_connector.tools.rpc import Line
from nixl_connector.transport.worker.nixl_agent import load_nixl
from nixl_connector.trust import Address, Trust

MAX_WORKERS = 512
MAX_CACHE_BYTES = 2**32  # Of one engine.
_decode_call = msgspec.msgpack.Decoder(remote.Call).decode


class Host:
    def __init__(self, listen: Address, trust: Trust, device: str) -> None:
        self._listen, self._trust, self._device = listen, trust, device
        self._engines: dict[int, ModelLessEngine] = {}
        self._numbers = itertools.count()
        self._caller = b""
        try:
            self._line = Line(trust, listen, self._answer)
        except SetupError as error:
            cause = str(error).partition(". ")[0]  # The rest is advice for an engine.
            raise CommandError(f"{cause}. Give --listen an address of this host and a free port.") from None

    def serve(self) -> NoReturn:
        with self._line:
            try:
                load_nixl()
                print(f"{remote.READY} at {self._listen}. Ctrl-C ends it.", flush=True)
                while True:
                    self._line.reactor.run_once(None)
                    for engine in self._engines.values():
                        engine.step()
            finally:
                self._stop_all()

    def _answer(self, route: bytes, frame: bytes) -> bytes:
        try:
            reply = self._do(route, _decode_call(frame))
        except (msgspec.DecodeError, SetupError) as error:
            reply = Reply(error=str(error))
        except Exception as error:
            traceback.print_exception(error)
            reply = Reply(error=repr(error))
        return msgspec.msgpack.encode(reply)

    def _do(self, route: bytes, call: remote.Call) -> Reply:
        if isinstance(call, remote.Begin):
            if call.release != remote.release():
                return Reply(error=f"it runs nixl-connector {remote.release()}, and both hosts need the same")
            self._caller = route
            self._stop_all()
            return Reply(device=self._device, device_name=device_name(self._device))
        if route != self._caller:
            return Reply(error="another run has taken this listener over")
        match call:
            case remote.Start():
                return self._start(call)
            case remote.Stop():
                self._engines.pop(call.engine).stop()
            case remote.Prefill():
                return Reply(params=self._engines[call.engine].prefill(call.request, call.computed))
            case remote.Load():
                self._engines[call.engine].load(call.request, call.params)
            case remote.Abort():
                self._engines[call.engine].abort(call.request_id)
            case remote.Look():
                return Reply(state=self._engines[call.engine].state(audit=call.audit))
        return Reply()

    def _start(self, call: remote.Start) -> Reply:
        ranks = call.spec.ranks
        if len(ranks) + sum(len(engine.agents) for engine in self._engines.values()) > MAX_WORKERS:
            return Reply(error=f"it runs at most {MAX_WORKERS} workers")
        if sum(sum(rank.region_bytes) for rank in ranks) > MAX_CACHE_BYTES:
            return Reply(error=f"it takes caches of at most {MAX_CACHE_BYTES} bytes")
        number, wake = next(self._numbers), self._line.reactor.wake
        self._engines[number] = ModelLessEngine(call.spec, self._trust, wake, self._device, self._listen.host)
        return Reply(engine=number)

    def _stop_all(self) -> None:
        while self._engines:
            self._engines.popitem()[1].stop()
