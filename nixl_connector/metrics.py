"""What the connector counts. `engine/prometheus.py` turns `Stats` into Prometheus series."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

MAX_SAMPLES = 4096  # The most that one histogram keeps between two engine steps.
MAX_NAMED_PEERS = 256  # The most that have series of their own, on one engine.
OTHER_PEERS = "other"  # The label of those that have none.


class MetricType(Enum):
    COUNTER = auto()
    GAUGE = auto()
    HISTOGRAM = auto()


class Series(NamedTuple):
    name: str
    type: MetricType
    help: str
    label: str = ""
    buckets: tuple[float, ...] = ()
    result: str = ""  # The value of a second label, for metrics that share a name.

    @property
    def full_name(self) -> str:
        return f"vllm:nixl_{self.name}"


_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0, 5.0)
_BYTES = tuple(2.0**power for power in range(11, 35, 2))
_DESCRIPTORS = (10, 20, 30, 50, 75, 100, 200, 400, 1000, 2000, 4000, 10_000, 20_000, 50_000)
_RATES = tuple(gbps * 1e9 / 8 for gbps in (0.1, 1, 2.5, 5, 10, 25, 50, 100, 200, 400, 800, 1600, 3200))
_COUNTER, _GAUGE, _HISTOGRAM = MetricType
_PEER_LOADS = Series("peer_loads", _COUNTER, "Loads from each peer.", "peer")


class Metric(Enum):
    value: Series

    # The names and buckets of these are vLLM's, so that existing dashboards keep working.
    XFER_TIME = Series("xfer_time_seconds", _HISTOGRAM, "First claim to last byte.", "", _SECONDS[1:])
    POST_TIME = Series("post_time_seconds", _HISTOGRAM, "Time spent posting a load's writes.", "", _SECONDS)
    BYTES = Series("bytes_transferred", _HISTOGRAM, "Bytes in a load.", "", _BYTES)
    DESCRIPTORS = Series("num_descriptors", _HISTOGRAM, "NIXL descriptors in a load.", "", _DESCRIPTORS)
    FAILED = Series("num_failed_transfers", _COUNTER, "Hand-offs that failed, handshakes included.")
    UNSENT = Series("num_failed_notifications", _COUNTER, "Control messages that could not be sent.")
    EXPIRED = Series("num_kv_expired_reqs", _COUNTER, "Holds whose lease ran out.")
    LATE = Series("num_notifications_after_expiry", _COUNTER, "Asks that came after the lease ran out.")
    DECLINED = Series("num_declined_expired_reads", _COUNTER, "Loads not made as the lease had run out.")

    PHASE = Series("phase_seconds", _HISTOGRAM, "Time in each phase of a load.", "phase", (*_SECONDS, 30))
    RECEIVED = Series("received_bytes", _COUNTER, "Bytes of KV loaded.", "path")
    BANDWIDTH = Series("bandwidth_bytes_per_second", _HISTOGRAM, "A load's rate.", "path", _RATES)
    FALLBACKS = Series("fallbacks", _COUNTER, "Requests that did not get their KV from a peer.", "reason")
    EVICTED = Series("evicted_holds", _COUNTER, "Unclaimed holds that gave way to other requests.")
    STALE = Series("stale_loads", _COUNTER, "Loads of another weight version, under allow_stale_kv.")
    DROPPED = Series("dropped_messages", _COUNTER, "Control messages and connections dropped.", "reason")

    PEER_LOADED = _PEER_LOADS._replace(result="loaded")
    PEER_FAILED = _PEER_LOADS._replace(result="failed")
    PEER_RECEIVED = Series("peer_received_bytes", _COUNTER, "Bytes of KV loaded from each peer.", "peer")
    PEER_EXPOSED = Series("peer_exposed_seconds", _COUNTER, "The exposed time of each peer's loads.", "peer")

    PREFIX_LOADED = Series("prefix_loaded_tokens", _COUNTER, "Tokens loaded from peers' prefix caches.")
    PREFIX_SERVED = Series("prefix_served_tokens", _COUNTER, "Tokens written to peers from the prefix cache.")
    PREFIX_DECLINED = Series(
        "prefix_declined_tokens", _COUNTER, "Tokens that a peer had cached, and were not loaded.", "reason"
    )
    PREFIX_LOOKUPS = Series("prefix_lookups", _COUNTER, "Prompts looked up in peers' caches.", "result")
    PREFIX_PEERS = Series("prefix_peers", _GAUGE, "The other engines in prefix_peers.", "state")

    HELD = Series("held_blocks", _GAUGE, "Blocks held for peers.")
    QUARANTINED = Series("quarantined_blocks", _GAUGE, "Blocks of ended loads that a peer may still write.")
    STAGING = Series("staging_used_bytes", _GAUGE, "Staging memory granted to peers, over all workers.")
    PEERS = Series("peers", _GAUGE, "Engines that this one is paired with.", "role")


_TYPES = {metric.name: metric.value.type for metric in Metric}
Samples = dict[str, dict[str, list[float]]]  # By metric, then label. Plain types, as vLLM serialises it.


@dataclass(slots=True)
class Stats:
    samples: Samples = field(default_factory=dict)

    def add(self, metric: Metric, value: float = 1, label: str = "") -> None:
        """Record a value. Counters sum their values, gauges keep the last, and histograms keep each."""
        self._extend(metric._name_, label, [value])

    def merge(self, samples: Samples) -> None:
        for name, by_label in samples.items():
            for label, values in by_label.items():
                self._extend(name, label, values)

    def _extend(self, name: str, label: str, values: list[float]) -> None:
        found, kind = self.samples.setdefault(name, {}).setdefault(label, []), _TYPES[name]
        if kind is _HISTOGRAM:
            found += values[: MAX_SAMPLES - len(found)]
        elif values:
            found[:] = [sum(found) + sum(values) if kind is _COUNTER else values[-1]]

    def take(self) -> Samples:
        samples, self.samples = self.samples, {}
        return samples
