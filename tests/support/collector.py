"""An OTLP collector on loopback. It speaks gRPC, which is what vLLM exports by default."""

import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

PROMPT_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": "50"}  # By default, spans leave in a batch every 5 s.


class Trace:
    """A client's side of one trace."""

    def __init__(self, flags="01"):
        self.id, self.parent = secrets.token_hex(16), secrets.token_hex(8)
        self.headers = {"traceparent": f"00-{self.id}-{self.parent}-{flags}"}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self._called, self._answering = [], threading.Event(), threading.Lock()

    def Export(self, request, context):
        self._called.set()
        with self._answering:
            for resource in request.resource_spans:
                self.spans += [_plain(span) for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    @contextmanager
    def stuck(self):
        """Answers no export until the block ends. Yields whether one is waiting."""
        with self._answering:
            self._called.clear()
            yield self._called.is_set

    def find(self, name, request="", **fields):
        """`request` is the id in an answer, with which the engine's own id starts."""
        found = [span for span in self.spans if span.name == name and fields.items() <= vars(span).items()]
        return [span for span in found if span.attributes.get("nixl.request_id", "").startswith(request)]

    def wait_for(self, name, count=1, timeout_s=30, **fields):
        deadline = time.monotonic() + timeout_s
        while len(found := self.find(name, **fields)) < count and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(found) == count, f"{name} with {fields}: {found}"
        return found


@contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(0).wait()


def _plain(span):
    return SimpleNamespace(
        name=span.name,
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
        attributes={one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes},
    )
