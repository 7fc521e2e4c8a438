"""The router's own /metrics."""

import enum
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nixl_connector.router.engine import State
from nixl_connector.router.fleet import Fleet
from nixl_connector.router.verdicts import Retry

_FIRST_OUTPUT_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)


class Alone(enum.StrEnum):
    """Why a decode engine served a request without a prefill engine."""

    NO_PREFILL_ENGINE = enum.auto()
    PREFILL_FAILED = enum.auto()
    LOAD_FAILED = enum.auto()
    SHORT_PROMPT = enum.auto()
    NEEDS_WHOLE_PROMPT = enum.auto()
    STORED_RESPONSE = enum.auto()
    FORCED_TOOL = enum.auto()
    SEQUENTIAL_BATCH = enum.auto()


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "nixl_router_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self.in_flight = Gauge("nixl_router_requests_in_flight", "Requests under way.", registry=registry)
        self.cut_streams = Counter(
            "nixl_router_cut_streams", "Streams that an engine did not finish.", registry=registry
        )
        self.first_output = Histogram(
            "nixl_router_first_output_seconds",
            "From a streamed request's arrival to its first token.",
            buckets=_FIRST_OUTPUT_BUCKETS_S,
            registry=registry,
        )
        self.retries = Counter(
            "nixl_router_retries",
            "Legs that failed and were replaced.",
            ["side", "reason"],
            registry=registry,
        )
        self.without_prefill = Counter(
            "nixl_router_without_prefill",
            "Requests that a decode engine served alone.",
            ["reason"],
            registry=registry,
        )
        # A series that first appears at 1 shows no increase, and alerts miss that event.
        for retry in Retry:
            for pool in (fleet.prefill, fleet.decode):
                self.retries.labels(pool.side, retry)
        for alone in Alone:
            self.without_prefill.labels(alone)
        registry.register(_Engines(fleet))


class _Engines(Collector):
    """Reads the fleet at each scrape, so that an engine's series leave with it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        labels = ["side", "url"]
        states = GaugeMetricFamily(
            "nixl_router_engine_state", "1 for an engine's present state.", labels=[*labels, "state"]
        )
        in_flight = GaugeMetricFamily(
            "nixl_router_engine_requests_in_flight", "Legs under way on an engine.", labels=labels
        )
        failures = CounterMetricFamily(
            "nixl_router_engine_failures", "Failures that were laid to an engine.", labels=labels
        )
        for engine in self._fleet.engines:
            for state in State:
                states.add_metric([engine.side, engine.url, state], state is engine.state)
            in_flight.add_metric([engine.side, engine.url], engine.in_flight)
            failures.add_metric([engine.side, engine.url], engine.total_failures)
        yield from (states, in_flight, failures)
        yield GaugeMetricFamily(
            "nixl_router_engine_list_stale",
            "1 while the engines file or a name cannot be read.",
            value=self._fleet.engine_list.is_stale,
        )
