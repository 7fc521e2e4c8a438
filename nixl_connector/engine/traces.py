"""Makes each load and each hold a span in its request's trace. It exists only with --otlp-traces-endpoint.

Spans go to vLLM's own tracer provider, which queues them for a thread of its own and drops what does not fit.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, StatusCode
from vllm import tracing

from nixl_connector.engine.vllm_types import Request
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, wire
from nixl_connector.handoff.scheduler.recv_set import Recv, RecvPhase
from nixl_connector.log import log, printable


class _Load(NamedTuple):
    span: Span
    request: Request
    started_at: float
    started_ns: int  # The same moment, since the epoch.

    def epoch_ns(self, at: float) -> int:
        return self.started_ns + max(0, round((at - self.started_at) * 1e9))


class _Hold(NamedTuple):
    span: Span
    is_turn: bool


class Traces:
    """Runs on the scheduler's thread. It keeps only the spans that are sampled and have yet to end."""

    def __init__(self, endpoint: str) -> None:
        # vLLM gives an engine core its provider only if an API server started it. With several API servers,
        # as under data parallelism, or with none, it has none yet.
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            tracing.init_tracer("vllm.engine_core", endpoint)
        self._tracer = trace.get_tracer("nixl_connector")
        self._requests: WeakValueDictionary[str, Request] = WeakValueDictionary()
        self._loads: dict[Recv, _Load] = {}
        self._holds: dict[str, _Hold] = {}
        self._has_failed = False

    def on_new_request(self, request: Request) -> None:
        self._requests[request.request_id] = request

    def recv_began(self, recv: Recv) -> None:
        with self._guard():
            request, started_ns, started_at = (
                self._requests[recv.request_id],
                time.time_ns(),
                time.monotonic(),
            )
            kind = "turn" if recv.spec.is_earlier_turn else "prefix" if recv.is_optional else "prefill"
            if (span := self._start("nixl.load", request, kind, started_ns)).is_recording():
                self._loads[recv] = _Load(span, request, started_at, started_ns)

    def recv_ended(self, recv: Recv, *, is_loaded: bool) -> None:
        if (load := self._loads.pop(recv, None)) is None:
            return
        with self._guard():
            span = load.span
            span.set_attribute("nixl.result", "loaded" if is_loaded else _fate(recv, load.request))
            span.set_attribute("nixl.attempts", recv.attempts)
            if recv.ticket is not None:
                span.set_attribute("nixl.peer", str(recv.ticket.address))
            if recv.reason is not None:
                _note_reason(span, recv.reason, recv.detail, is_error=not recv.is_usual_miss)
            if recv.report is not None:
                self._add_report(load, recv.report, is_loaded=is_loaded)
            span.end(load.epoch_ns(time.monotonic()))

    def hold_began(self, request: Request, hold: str, blocks: int, *, is_turn: bool) -> None:
        """The request has finished, and these blocks stay pinned until a peer has had them."""
        with self._guard():
            span = self._start("nixl.hold", request, "turn" if is_turn else "prefill", time.time_ns())
            if span.is_recording():
                span.set_attribute("nixl.blocks", blocks)
                self._holds[hold] = _Hold(span, is_turn)

    def hold_ended(self, released: commands.HoldReleased) -> None:
        if (hold := self._holds.pop(released.hold, None)) is None:
            return
        with self._guard():
            if released.reason is Reason.UNKNOWN:  # A peer has let it go.
                hold.span.set_attribute("nixl.result", "loaded" if released.was_read else "unneeded")
            else:
                hold.span.set_attribute("nixl.result", "lost")
                _note_reason(hold.span, released.reason, is_error=not hold.is_turn)
            hold.span.end()

    def end_holds(self) -> None:
        """The control thread that would have released them has been replaced."""
        for hold in list(self._holds):
            self.hold_ended(commands.HoldReleased(hold, Reason.RESET))

    def _start(self, name: str, request: Request, kind: str, started_ns: int) -> Span:
        """Without a valid `traceparent`, the span starts a trace of its own, as vLLM's does."""
        parent = tracing.extract_trace_context(request.trace_headers) or Context()
        attributes = {"nixl.kind": kind, "nixl.request_id": wire.clip(printable(request.request_id))}
        return self._tracer.start_span(name, parent, attributes=attributes, start_time=started_ns)

    def _add_report(self, load: _Load, report: commands.AskReport, *, is_loaded: bool) -> None:
        load.span.set_attribute("nixl.bytes", report.nbytes)
        if report.path is not None:
            load.span.set_attribute("nixl.path", report.path.value)
        if is_loaded:
            load.span.set_attribute("nixl.tokens", report.tokens)
        parent = trace.set_span_in_context(load.span, Context())
        for phase, (start, end) in report.phases.items():
            if is_loaded or phase != "exposed":  # That one ends with the last byte.
                load.span.set_attribute(f"nixl.{phase}_seconds", end - start)
                child = self._tracer.start_span(f"nixl.{phase}", parent, start_time=load.epoch_ns(start))
                child.end(load.epoch_ns(end))

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """The provider and its sampler may be anybody's, and an exception here would end the engine."""
        try:
            yield
        except Exception:
            if not self._has_failed:
                log.exception("A hand-off's span was lost. Any more that are lost are not logged.")
            self._has_failed = True


def _fate(recv: Recv, request: Request) -> str:
    if recv.reason is not None:
        return "failed" if recv.phase is RecvPhase.DOOMED else "recomputed"
    return "aborted" if request.is_finished() else "unneeded"


def _note_reason(span: Span, reason: Reason, detail: str = "", *, is_error: bool) -> None:
    span.set_attribute("nixl.reason", reason.value)
    if is_error:
        span.set_status(StatusCode.ERROR, f"{reason}: {printable(detail)}" if detail else reason.value)
