"""Passes the connector's samples to vLLM's log line and its /metrics."""

import time
from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from nixl_connector.config import TransferPath
from nixl_connector.engine.peer_series import PEER_METRICS, PeerSeries
from nixl_connector.fallbacks import Declined, Reason
from nixl_connector.log import log
from nixl_connector.metrics import Metric, MetricType, Stats
from nixl_connector.values import MIB

# These series are created at zero: one that first appears at 1 shows no increase, and alerts miss that event.
_LABEL_VALUES: dict[Metric, list[str]] = {
    Metric.FALLBACKS: list(Reason),
    Metric.DROPPED: ["handshake", "malformed", "oversized", "flood", "repeated"],
    Metric.RECEIVED: [TransferPath.DIRECT, TransferPath.STAGED, TransferPath.HOST],
    Metric.BANDWIDTH: [TransferPath.DIRECT, TransferPath.STAGED, TransferPath.HOST],
    Metric.PHASE: ["queue", "wire", "exposed"],
    Metric.PEERS: ["source", "target"],
    Metric.PREFIX_DECLINED: list(Declined),
    Metric.PREFIX_LOOKUPS: ["found", "none", "late", "untrusted"],
    Metric.PREFIX_PEERS: ["ready", "unready"],
}
_RECORD = {MetricType.COUNTER: "inc", MetricType.GAUGE: "set", MetricType.HISTOGRAM: "observe"}


def warn_if_unexported() -> None:
    if envs.VLLM_USE_RUST_FRONTEND:
        log.warning(
            "vLLM's Rust front end exports none of this connector's vllm:nixl_* series, so alerts on them "
            "stay silent. Fallbacks are still logged. Unset VLLM_USE_RUST_FRONTEND to get the series."
        )


@dataclass
class NixlKVConnectorStats(KVConnectorStats):
    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "NixlKVConnectorStats":
        total = Stats()
        total.merge(self.data)
        total.merge(other.data)
        return NixlKVConnectorStats(total.samples)

    def reduce(self) -> dict[str, int | float]:
        sizes, times_s = self._values(Metric.BYTES), self._values(Metric.XFER_TIME)
        return {
            "Loads": len(sizes),
            "MiB": round(sum(sizes) / MIB, 1),
            "Mean ms": round(sum(times_s) / max(len(times_s), 1) * 1e3, 1),
            "Fallbacks": int(sum(self._values(Metric.FALLBACKS))),
        }

    def _values(self, metric: Metric) -> list[float]:
        return [value for found in self.data.get(metric.name, {}).values() for value in found]


class PrometheusMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: Any,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._peers = PeerSeries(self._counter_cls, labelnames, per_engine_labelvalues)
        self._families = {
            metric: self._family(metric, labelnames) for metric in Metric if metric not in PEER_METRICS
        }
        for engine in per_engine_labelvalues:
            for metric in self._families:
                for label in _LABEL_VALUES.get(metric, [""]):
                    self._series(metric, engine, str(label))

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, by_label in transfer_stats_data.items():
            metric = Metric[name]
            for label, found in by_label.items():
                if metric in PEER_METRICS:
                    self._peers.add(metric, engine_idx, label, sum(found), time.monotonic())
                    continue
                record = getattr(self._series(metric, engine_idx, label), _RECORD[metric.value.type])
                for value in found:
                    record(value)

    def _family(self, metric: Metric, labelnames: list[str]) -> Any:
        series = metric.value
        labels = [*labelnames, series.label] if series.label else labelnames
        common = {"name": series.full_name, "documentation": series.help, "labelnames": labels}
        if series.type is MetricType.HISTOGRAM:
            return self._histogram_cls(**common, buckets=list(series.buckets))
        if series.type is MetricType.GAUGE:
            return self._gauge_cls(**common, multiprocess_mode="mostrecent")
        return self._counter_cls(**common)

    def _series(self, metric: Metric, engine: int, label: str) -> Any:
        return self._families[metric].labels(
            *self.per_engine_labelvalues[engine], *([label] if label else [])
        )
