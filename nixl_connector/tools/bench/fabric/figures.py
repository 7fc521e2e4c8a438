"""The section's headline figures, each from its worst cell."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from nixl_connector.tools.bench.cells import OURS, SHIPPED_PEERS
from nixl_connector.tools.bench.fabric.cells import SHAPES, TOKENS, FabricCell
from nixl_connector.tools.bench.fabric.constants import MAIN_PRESET
from nixl_connector.tools.bench.fabric.records import FabricTiming, Link

Row = dict[str, FabricTiming]  # One cell on one link, by contender.


class Measure(NamedTuple):
    label: str
    applies: Callable[[FabricTiming], bool]
    value: Callable[[FabricTiming, Row], float | None]
    higher_is_better: bool = False


class Worst(NamedTuple):
    name: str
    value: float
    timing: FabricTiming


def by_cell(timings: Iterable[FabricTiming]) -> dict[tuple[Link, FabricCell], Row]:
    rows: dict[tuple[Link, FabricCell], Row] = {}
    for timing in timings:
        rows.setdefault((timing.link, timing.cell), {})[timing.contender] = timing
    return rows


def speed_up(row: Row) -> float | None:
    """How many times as fast our whole hand-off is as that of the faster built-in connector."""
    peers_s = [row[name].mean("hand_off_s") for name in SHIPPED_PEERS if name in row]
    return min(peers_s) / row[OURS].mean("hand_off_s") if peers_s and OURS in row else None


def _is_long(timing: FabricTiming) -> bool:
    cell = timing.cell
    return timing.link.preset == MAIN_PRESET and cell.blocks == "scattered" and cell.tokens >= TOKENS[1]


def _is_short(timing: FabricTiming, *, decoding: bool = False) -> bool:
    cell = timing.cell
    return timing.link.preset == MAIN_PRESET and cell == FabricCell(cell.shape, TOKENS[0], decoding=decoding)


def _is_ours(timing: FabricTiming) -> bool:
    return timing.contender == OURS and not timing.cell.decoding


MEASURES = {
    "fabric_worst_link_share": Measure(
        "Share of the link during the transfer",
        _is_long,
        lambda timing, _: timing.wire_s / timing.mean("transfer_s"),
        higher_is_better=True,
    ),
    "fabric_worst_hand_off_link_share": Measure(
        "Share of the link during the whole hand-off",
        _is_long,
        lambda timing, _: timing.wire_s / timing.mean("hand_off_s"),
        higher_is_better=True,
    ),
    "fabric_worst_python_ms_per_gib": Measure(
        "Python time in one worker (ms a GiB)",
        _is_long,
        lambda timing, _: 1e3 * timing.mean("worker_python_s_per_gib"),
    ),
    "fabric_worst_control_messages": Measure(
        "Messages between control threads (a hand-off)",
        lambda timing: _is_long(timing) and _is_ours(timing),
        lambda timing, _: timing.mean("messages") / timing.cell.concurrency,
    ),
    "fabric_worst_scheduler_ms": Measure(
        "Time in either scheduler's process (ms a hand-off)",
        _is_long,
        lambda timing, _: 1e3 * timing.mean("scheduler_python_s") / timing.cell.concurrency,
    ),
    "fabric_worst_speed_ratio": Measure(
        "Speed against the faster built-in, any preset and cell",
        _is_ours,
        lambda _, row: speed_up(row),
        higher_is_better=True,
    ),
    "fabric_worst_tp8_speed_ratio": Measure(
        "Speed against the faster built-in, TP 8 and TP 4 to 8",
        lambda timing: _is_long(timing) and _is_ours(timing) and SHAPES[timing.cell.shape].decode_tp > 1,
        lambda _, row: speed_up(row),
        higher_is_better=True,
    ),
    "fabric_worst_fixed_cost_ms": Measure(
        "256 tokens: the hand-off less its wire time (ms)",
        _is_short,
        lambda timing, _: 1e3 * (timing.mean("hand_off_s") - timing.wire_s),
    ),
    "fabric_worst_quiet_fixed_cost_ms": Measure(
        "The same in the quickest wave (ms)",
        _is_short,
        lambda timing, _: 1e3 * (min(wave.hand_off_s for wave in timing.waves) - timing.wire_s),
    ),
    "fabric_worst_landing_beside_decode_ms": Measure(
        "256 tokens beside decode steps: until the KV is in place, less its wire time (ms)",
        lambda timing: _is_short(timing, decoding=True),
        lambda timing, _: 1e3 * (timing.mean("landed_s") - timing.wire_s),
    ),
}


def worst_cells(timings: Sequence[FabricTiming]) -> Iterator[Worst]:
    """For each measure and contender. Links with a halved or doubled constant take no part."""
    rows = by_cell(timing for timing in timings if not timing.link.varied).values()
    for name, measure in MEASURES.items():
        for contender in dict.fromkeys(timing.contender for timing in timings):
            found = [
                Worst(name, value, timing)
                for row in rows
                if (timing := row.get(contender)) is not None
                and measure.applies(timing)
                and (value := measure.value(timing, row)) is not None
            ]
            if found:
                yield (min if measure.higher_is_better else max)(found, key=lambda worst: worst.value)
