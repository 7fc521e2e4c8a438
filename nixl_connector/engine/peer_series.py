"""The series that are labelled by peer. Peers come and go, so these must also be removed."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from prometheus_client import Counter
from prometheus_client.mmap_dict import MmapedDict, mmap_key

from nixl_connector.metrics import MAX_NAMED_PEERS, OTHER_PEERS, Metric

GONE_S = 600.0  # A peer without a load for this long gives up its series when a new one needs the room.
PEER_METRICS = tuple(metric for metric in Metric if metric.value.label == "peer")
_Labels = dict[str, str]
_Series = tuple[Metric, _Labels]


class PeerSeries:
    def __init__(
        self, counter_class: Any, label_names: Sequence[str], values_by_engine: Mapping[int, Sequence[object]]
    ) -> None:
        self._labels = {
            engine: dict(zip(label_names, map(str, values), strict=True))
            for engine, values in values_by_engine.items()
        }
        # When each named peer was last counted, the most recent last.
        self._seen_at = {engine: OrderedDict[str, float]() for engine in values_by_engine}
        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") if counter_class is Counter else None
        self._counters = _InFile(Path(folder)) if folder else _InRegistry(counter_class, label_names)
        for engine in values_by_engine:
            self._create(engine, OTHER_PEERS)

    def add(self, metric: Metric, engine: int, peer: str, amount: float, now: float) -> None:
        label = peer if peer != OTHER_PEERS and self._admit(engine, peer, now) else OTHER_PEERS
        self._counters.add(self._one_of(metric, engine, label), amount)

    def _admit(self, engine: int, peer: str, now: float) -> bool:
        seen_at = self._seen_at[engine]
        if peer not in seen_at:
            if len(seen_at) >= MAX_NAMED_PEERS:
                oldest = next(iter(seen_at))
                if now < seen_at[oldest] + GONE_S:
                    return False
                del seen_at[oldest]
                self._counters.remove(self._all_of(engine, oldest))
            self._create(engine, peer)
        seen_at[peer] = now
        seen_at.move_to_end(peer)
        return True

    def _create(self, engine: int, peer: str) -> None:
        """All at once, so that a peer's first failure shows as an increase."""
        for series in self._all_of(engine, peer):
            self._counters.add(series, 0)

    def _all_of(self, engine: int, peer: str) -> list[_Series]:
        return [self._one_of(metric, engine, peer) for metric in PEER_METRICS]

    def _one_of(self, metric: Metric, engine: int, peer: str) -> _Series:
        result = {"result": metric.value.result} if metric.value.result else {}
        return metric, {**self._labels[engine], "peer": peer, **result}


class _InRegistry:
    """Counters of the class that vLLM has chosen."""

    def __init__(self, counter_class: Any, label_names: Sequence[str]) -> None:
        self._families = {
            name: counter_class(
                name=name,
                documentation=series.help,
                labelnames=[*label_names, "peer", *(["result"] if series.result else [])],
            )
            for name, series in {metric.value.full_name: metric.value for metric in PEER_METRICS}.items()
        }

    def add(self, series: _Series, amount: float) -> None:
        metric, labels = series
        self._families[metric.value.full_name].labels(*labels.values()).inc(amount)

    def remove(self, gone: Iterable[_Series]) -> None:
        for metric, labels in gone:
            if hasattr(family := self._families[metric.value.full_name], "remove"):  # Ray's have none.
                family.remove(*labels.values())


class _InFile:
    """Counters for several API servers, which serve the sum of all the files in one folder.

    prometheus_client never takes a series out of its own file there, so these have one that can be replaced.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"counter_nixl-{os.getpid()}.db"
        self._totals: dict[str, float] = {}
        self._file = self._write_afresh()

    def add(self, series: _Series, amount: float) -> None:
        key = _key(series)
        self._totals[key] = self._totals.get(key, 0.0) + amount
        self._file.write_value(key, self._totals[key], 0.0)

    def remove(self, gone: Iterable[_Series]) -> None:
        for series in gone:
            del self._totals[_key(series)]
        self._file.close()
        self._file = self._write_afresh()

    def _write_afresh(self) -> Any:
        """Under another name at first, so that no scrape sees half of it."""
        draft = self._path.with_suffix(".draft")
        draft.unlink(missing_ok=True)
        file: Any = MmapedDict(str(draft))  # type: ignore[no-untyped-call]
        for key, total in self._totals.items():
            file.write_value(key, total, 0.0)
        draft.replace(self._path)
        return file


def _key(series: _Series) -> str:
    metric, labels = series
    name = metric.value.full_name
    return mmap_key(name, f"{name}_total", list(labels), list(labels.values()), metric.value.help)
