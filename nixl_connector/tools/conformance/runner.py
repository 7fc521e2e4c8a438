"""Runs cases, with the sources in another process and the targets in this one."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import lcm

from msgspec.structs import replace

from nixl_connector.config import TransferPath
from nixl_connector.errors import SetupError
from nixl_connector.fallbacks import Reason
from nixl_connector.metrics import Metric
from nixl_connector.testing.model_less.engine import ModelLessEngine
from nixl_connector.testing.model_less.records import Params, Request, Result, State
from nixl_connector.tools.conformance.cases import LOAD_TIMEOUT_S, Case, Side
from nixl_connector.tools.conformance.remote import RemoteEngine
from nixl_connector.tools.conformance.results import Verdict
from nixl_connector.tools.rpc import Remote, RemoteError
from nixl_connector.trust import Trust

WAIT_S = 1.5 * LOAD_TIMEOUT_S  # So that the connector's own verdict comes first.
POLL_S = 0.002


class Failure(Exception):
    pass


@dataclass(slots=True)
class _Target:
    """An engine, and what it has reported during the present case."""

    engine: ModelLessEngine
    before: State
    results: list[Result] = field(default_factory=list)

    def look(self, *, audit: bool = False) -> State:
        state = self.engine.state(audit=audit)
        self.results += state.results
        return state


class Runner:
    def __init__(self, remote: Remote, trust: Trust, device: str) -> None:
        self._remote, self._trust, self._device = remote, trust, device
        self._sources: dict[tuple[Side, int], RemoteEngine] = {}
        self._targets: dict[tuple[Side, int], ModelLessEngine] = {}
        self._news = threading.Event()
        self._seeds = itertools.count(1)

    def run(self, section: str, cases: Sequence[Case], path: TransferPath) -> Iterator[Verdict]:
        """Raises NoAnswer if the other process is lost."""
        try:
            for nth, case in enumerate(cases):
                try:
                    if not self._targets:
                        self._start_engines(cases[nth:], path)
                    nbytes = self._run(case, path)
                except (Failure, RemoteError, SetupError) as problem:
                    self._stop_engines()  # Whatever state they are in must not fail the next case.
                    yield Verdict(section, case.name, path.value, passed=False, problem=str(problem))
                else:
                    yield Verdict(section, case.name, path.value, passed=True, received_bytes=nbytes)
        finally:
            self._stop_engines()

    def _run(self, case: Case, path: TransferPath) -> int:
        sources = [self._sources[case.source, replica] for replica in range(case.replicas)]
        engines = [self._targets[case.target, replica] for replica in range(case.replicas)]
        targets = [_Target(engine, engine.state()) for engine in engines]
        for (nth, source), target in itertools.product(enumerate(sources), targets):
            seed = next(self._seeds)
            prefill = Request("same", seed, case.tokens)
            decode = Request(f"from {nth}", seed, case.tokens + case.added_tokens)
            if case.chunk_tokens:
                self._stream(case, source, prefill, target, decode)
            else:
                target.engine.load(decode, _ticket(source, prefill), case.local_tokens)
        nbytes = sum(self._judge(case, path, target) for target in targets)
        for source in sources:
            self._wait_released(source)
        return nbytes

    def _stream(
        self, case: Case, source: RemoteEngine, prefill: Request, target: _Target, decode: Request
    ) -> None:
        address = self._remote.address._replace(port=source.state().port)
        params = {"remote_host": address.host, "remote_port": address.port}
        target.engine.load(decode, params | {"remote_signature": self._trust.sign(address)})
        stride = lcm(case.source.deployment.block_tokens, case.target.deployment.block_tokens)

        def prefill_and_wait(computed: int, layers: tuple[str, ...] = ()) -> None:
            def has_landed() -> bool:
                target.look()
                tokens, wanted = computed - computed % stride, frozenset(layers) or None
                return bool(target.results) or target.engine.has_landed(decode.id, tokens, wanted)

            source.prefill(prefill, computed, layers)
            what = f"{'some layers of ' if layers else ''}the first {computed} tokens"
            self._wait(has_landed, f"{what} did not arrive while the prefill went on")
            if target.results:
                _check_result(case, target.results[0])
                raise Failure("the load ended before the prefill")

        for computed in (*range(case.chunk_tokens, case.tokens, case.chunk_tokens), case.tokens):
            if case.first_layers:
                prefill_and_wait(computed, case.first_layers)
            if computed < case.tokens:
                prefill_and_wait(computed)
        _ticket(source, prefill)

    def _judge(self, case: Case, path: TransferPath, target: _Target) -> int:
        def is_over() -> bool:
            target.look()
            return len(target.results) == case.replicas

        self._wait(is_over, "the load did not end")
        for result in target.results:
            _check_result(case, result)
        self._wait(lambda: not target.look().used_blocks, "the target did not free its blocks")
        state = target.look(audit=True)
        if stray_bytes := state.stray_bytes - target.before.stray_bytes:
            raise Failure(f"{stray_bytes} bytes changed that were not to be written")
        received = Counter(state.metric(Metric.RECEIVED)) - Counter(target.before.metric(Metric.RECEIVED))
        if path is not TransferPath.AUTO and set(received) - {path.value}:
            raise Failure(f"it took another path: bytes by path were {dict(received)}")
        if received.total() != (needed := sum(result.right_bytes for result in target.results)):
            raise Failure(f"{received.total()} bytes crossed the wire to bring {needed}")
        return needed

    def _wait_released(self, source: RemoteEngine) -> None:
        self._wait(lambda: not source.state().used_blocks, "the source did not release its blocks", 5)

    def _wait(self, is_done: Callable[[], bool], problem: str, timeout_s: float = WAIT_S) -> None:
        started_at = time.monotonic()
        while not is_done():
            if (waited_s := time.monotonic() - started_at) > timeout_s:
                raise Failure(f"{problem} (waited {timeout_s:g} s)")
            self._news.wait(max(POLL_S, waited_s / 4))
            self._news.clear()

    def _start_engines(self, cases: Sequence[Case], path: TransferPath) -> None:
        """Both processes at once: starting NIXL's agents is most of a run's work."""
        replicas = [(case, replica) for case in cases for replica in range(case.replicas)]

        def start_sources() -> None:
            for side, replica in dict.fromkeys((case.source, replica) for case, replica in replicas):
                spec = replace(side.spec(path, receives=False), host=self._remote.address.host)
                self._sources[side, replica] = RemoteEngine(self._remote, spec)

        with ThreadPoolExecutor(1) as beside:
            sources = beside.submit(start_sources)
            for side, replica in dict.fromkeys((case.target, replica) for case, replica in replicas):
                spec = side.spec(path, receives=True)
                self._targets[side, replica] = ModelLessEngine(
                    spec, self._trust, self._news.set, self._device
                )
            sources.result()

    def _stop_engines(self) -> None:
        with ExitStack() as stack:  # Sources first: no write may outlive its target's memory.
            for engines in (self._targets, self._sources):
                while engines:
                    stack.callback(engines.popitem()[1].stop)


def _ticket(source: RemoteEngine, request: Request) -> Params:
    if (params := source.prefill(request, request.tokens)) is None:
        raise Failure("the source has no free blocks")
    return params


def _check_result(case: Case, result: Result) -> None:
    ending = f"{result.reason}: {result.detail}" if result.detail else str(result.reason)
    if case.refusal is not None:
        name, source, target = case.refusal
        if result.reason is not Reason.INCOMPATIBLE:
            raise Failure(f"it was not refused, but {'loaded' if result.tokens else f'missed ({ending})'}")
        if not all(text in result.detail for text in (name, f"{source!r} on the s", f"{target!r} on the r")):
            raise Failure(f"the refusal does not name {name} with {source!r} and {target!r}: {result.detail}")
    elif result.reason is not None:
        raise Failure(f"no KV arrived ({ending}). {result.reason.advice}")
    elif result.wrong_bytes:
        raise Failure(f"{result.wrong_bytes} wanted bytes lie in runs that are wrong or missing")
    elif result.tokens != case.loaded_tokens:
        raise Failure(f"{result.tokens} tokens were loaded, not {case.loaded_tokens}")
