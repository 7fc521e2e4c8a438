"""What a run found, as it is written to JSON, and the comparisons drawn from it."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from nixl_connector.errors import CommandError
from nixl_connector.tools.bench.cells import OURS, Cell
from nixl_connector.tools.bench.fabric.records import FabricOverlap, FabricTiming
from nixl_connector.tools.bench.fleet.records import Fleet

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"


class Timing(msgspec.Struct, frozen=True):
    cell: Cell
    contender: str
    seconds: list[float]  # One for each run of the whole wave.
    descriptors: float | None = None  # In one wave, by the connector's own metric.

    @property
    def median_s(self) -> float:
        return statistics.median(self.seconds)


class Figure(msgspec.Struct, frozen=True):
    name: str  # Ends in its unit.
    contender: str
    value: float


class Timeline(msgspec.Struct, frozen=True):
    """One request on real engines, in seconds since the client sent it."""

    contender: str
    chunk_ends_s: list[float]
    wire: list[tuple[float, int]]  # When, and the bytes carried until then.
    first_token_s: float
    layer_ends_s: list[float] = []
    router: str = ""


class Waits(msgspec.Struct, frozen=True):
    last_layer_s: float  # From the request until the prefill's last attention has ended.
    first_token_s: float  # From then on, like the next.
    second_token_s: float


class Overlap(msgspec.Struct, frozen=True):
    """Runs on real engines, in pairs: of P alone, and of P and D across a link that takes `wire_s`."""

    contender: str
    chunks: int
    router: str
    wire_s: float
    lone: list[Waits]
    split: list[Waits]

    def waited_percent(self, *waits: str) -> float:
        """What the hand-off adds to these fields of `Waits`, as a share of the wire time."""
        added_s = (
            sum(getattr(split, name) - getattr(lone, name) for name in waits)
            for lone, split in zip(self.lone, self.split, strict=True)
        )
        return 100 * statistics.median(added_s) / self.wire_s


def median_first_token_s(runs: Iterable[Waits]) -> float:
    return statistics.median(run.last_layer_s + run.first_token_s for run in runs)


class Results(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    setting: dict[str, str] = {}  # Command, hardware and versions.
    matrix: list[Timing] = []
    scaling: list[Timing] = []
    figures: list[Figure] = []
    timelines: list[Timeline] = []
    failures: list[str] = []
    fabric: list[FabricTiming] = []  # From a model.
    overlaps: list[Overlap] = []
    fabric_overlaps: list[FabricOverlap] = []
    fleet: Fleet | None = None

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")


class _Version(msgspec.Struct):
    format_version: int


def load(path: Path) -> Results:
    try:
        text = path.read_bytes()
        if (version := msgspec.json.decode(text, type=_Version).format_version) != FORMAT_VERSION:
            raise CommandError(f"{path} has format version {version}. This release reads {FORMAT_VERSION}.")
        return msgspec.json.decode(text, type=Results)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise CommandError(f"{path} is not the results.json of a benchmark run: {error}") from None


Row = dict[str, Timing]  # One cell, by contender.


def by_cell(timings: Iterable[Timing]) -> dict[Cell, Row]:
    rows: dict[Cell, Row] = {}
    for timing in timings:
        rows.setdefault(timing.cell, {})[timing.contender] = timing
    return rows


def fastest(row: Row, contenders: Sequence[str]) -> Timing | None:
    return min((row[name] for name in contenders if name in row), key=lambda t: t.median_s, default=None)


def speed_up(row: Row, peers: Sequence[str]) -> float | None:
    """How many times faster we are than the fastest of `peers` in this cell."""
    peer = fastest(row, peers)
    return peer.median_s / row[OURS].median_s if peer is not None and OURS in row else None


def speed_ups(rows: Iterable[Row], peers: Sequence[str]) -> list[float]:
    return [ratio for row in rows if (ratio := speed_up(row, peers)) is not None]
