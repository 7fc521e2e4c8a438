"""The section's tables. Every title says that they come from a model."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from nixl_connector.tools.bench.cells import CONTENDERS, OURS
from nixl_connector.tools.bench.fabric.constants import FACTS
from nixl_connector.tools.bench.fabric.figures import MEASURES, by_cell, speed_up, worst_cells
from nixl_connector.tools.bench.fabric.records import FabricOverlap, FabricTiming, Link, ThreadTime
from nixl_connector.tools.bench.table import Table, number, ratio

TITLE = "A MODEL of a fabric"


def tables(timings: Sequence[FabricTiming]) -> list[Table]:
    plain = [timing for timing in timings if not timing.link.varied]
    names = [name for name in CONTENDERS if any(timing.contender == name for timing in timings)]
    return [_constants(plain), _cells(plain, names), _threads(plain), _varied(timings), _worst(plain, names)]


def overlap_table(overlaps: Sequence[FabricOverlap]) -> Table:
    note = (
        "Ours, for one prompt in scattered blocks, with the two legs sent in turn and at once. Times are "
        'mean modelled milliseconds. "slower" is how much longer the prefill lasts with both at once, in '
        'percent, if each of our kernels stops the model. The "wait" lasts from the answer of P to the first '
        "token of D."
    )
    lines = [
        [found.link.preset, found.cell.shape, f"{found.cell.tokens:,}"]
        + [number(1e3 * found.cell.link_bytes / found.link.constants.link_bytes_per_s)]
        + [number(1e3 * found.in_turn.prefill_s), f"{found.slowdown_percent:.2f}"]
        + [number(1e3 * way.wait_s) for way in (found.in_turn, found.at_once)]
        + [f"{way.writes:,.0f}" for way in (found.in_turn, found.at_once)]
        for found in overlaps
    ]
    ways = [f"{what} {way}" for what in ("wait", "writes") for way in ("in turn", "at once")]
    header = ["preset", "shape", "tokens", "wire", "prefill", "slower", *ways]
    return Table(f"{TITLE}: overlap", note, header, lines, 2)


def _constants(timings: Sequence[FabricTiming]) -> Table:
    links = list(dict.fromkeys(timing.link for timing in timings))
    note = (
        "The connectors' real code ran over a modelled link, GPU and GIL, each thread on a clock of its own. "
        "No figure in these tables was measured on a fabric. Sources are those of the presets' values, which "
        "--constants replaces. All connectors have their defaults, so on tcp the built-in ones send from GPU "
        "memory; their host-buffer mode is not modelled."
    )
    lines = [
        [name, fact.meaning, fact.source, *(f"{getattr(link.constants, name):g}" for link in links)]
        for name, fact in FACTS.items()
        if links
    ]
    return Table(f"{TITLE}: constants", note, ["name", "meaning", "source", *map(str, links)], lines, 3)


def _cells(timings: Sequence[FabricTiming], names: Sequence[str]) -> Table:
    note = (
        "Mean modelled milliseconds from the arrival of the requests on D to the last of their first tokens. "
        '"wire" is the bytes of the busiest GPU at the link\'s full rate. "vs" is how many times as fast we '
        'are as the faster of pull and push. The later columns are ours. "before" lasts until KV first '
        'moves, the "transfer" until its last byte is in D\'s cache, and "after" is the rest. The shares are '
        "the wire time over the transfer, and over the whole hand-off. Python is time with the GIL in the "
        "worst worker, for each GiB that it moves. Scheduler time and messages are for one hand-off. The "
        'counts are for a wave and all ranks. "decoding" is scattered, while D\'s GPUs run decode steps.'
    )
    ours: dict[str, Callable[[FabricTiming], str]] = {
        "before": lambda t: number(1e3 * t.mean("first_move_s")),
        "transfer": lambda t: number(1e3 * t.mean("transfer_s")),
        "after": lambda t: number(1e3 * (t.mean("hand_off_s") - t.mean("landed_s"))),
        "share": lambda t: f"{t.wire_s / t.mean('transfer_s'):.2f}",
        "of whole": lambda t: f"{t.wire_s / t.mean('hand_off_s'):.2f}",
        "Python/GiB": lambda t: number(1e3 * t.mean("worker_python_s_per_gib")),
        "scheduler": lambda t: number(1e3 * t.mean("scheduler_python_s") / t.cell.concurrency),
        "messages": lambda t: number(t.mean("messages") / t.cell.concurrency),
        "writes": lambda t: f"{t.mean('transfers'):,.0f}",
        "descriptors": lambda t: f"{t.mean('descriptors'):,.0f}",
        "kernels": lambda t: f"{t.mean('kernels'):,.0f}",
    }
    lines = [
        [link.preset, cell.shape, "decoding" if cell.decoding else cell.blocks]
        + [f"{cell.concurrency:,}", f"{cell.tokens:,}", number(1e3 * next(iter(row.values())).wire_s)]
        + [number(1e3 * row[name].mean("hand_off_s") if name in row else None) for name in names]
        + [ratio(speed_up(row))]
        + [column(row[OURS]) if OURS in row else "-" for column in ours.values()]
        for (link, cell), row in by_cell(timings).items()
    ]
    header = ["preset", "shape", "blocks", "at once", "tokens", "wire", *names, "vs", *ours]
    return Table(f"{TITLE}: hand-off time", note, header, lines, 3)


def _threads(timings: Sequence[FabricTiming]) -> Table:
    note = (
        "Mean modelled milliseconds of a wave, from its prefill until P lets go: with the GIL, in calls that "
        'release it, and waiting for it. "hooks" is an engine\'s own thread while it is in the connector.'
    )
    worst = {
        (w.timing.link, w.timing.cell): w.timing for w in worst_cells(timings) if w.timing.contender == OURS
    }
    lines = []
    for (link, cell), timing in worst.items():
        threads: dict[tuple[str, str, str], list[ThreadTime]] = defaultdict(list)
        for spent in (spent for wave in timing.waves for spent in wave.threads):
            threads[spent.process, "worker" if spent.in_worker else "scheduler", spent.thread].append(spent)
        for thread, times in sorted(threads.items()):
            totals_s = [
                sum(getattr(t, kind) for t in times) for kind in ("python_s", "native_s", "gil_wait_s")
            ]
            lines.append(
                [f"{link}, {cell}", *thread, *(number(1e3 * s / len(timing.waves)) for s in totals_s)]
            )
    header = ["cell", "process", "side", "thread", "Python", "released", "waiting"]
    return Table(f"{TITLE}: our threads in the worst cells", note, header, lines, 4)


def _varied(timings: Sequence[FabricTiming]) -> Table:
    note = (
        "Our speed against the faster built-in connector. A cell changes sides if the faster of the two is "
        "not the one that it is with the preset's own constants, however close they are."
    )
    ratios: dict[Link, dict[object, float]] = defaultdict(dict)
    for (link, cell), row in by_cell(timings).items():
        if (found := speed_up(row)) is not None and not cell.decoding:
            ratios[link][cell] = found
    plain = {link.preset: cells for link, cells in ratios.items() if not link.varied}
    lines = []
    for link, cells in ratios.items() if any(link.varied for link in ratios) else ():
        before = plain.get(link.preset, {})
        changes = sum((found < 1) != (before[cell] < 1) for cell, found in cells.items() if cell in before)
        spread = min(cells.values()), statistics.geometric_mean(cells.values()), max(cells.values())
        slower = sum(found < 1 for found in cells.values())
        lines.append([str(link), *map(ratio, spread), *map(str, (len(cells), slower, changes))])
    header = ["link", "worst", "geometric mean", "best", "cells", "we are slower", "change sides"]
    return Table(f"{TITLE}: each constant halved and doubled", note, header, lines)


def _worst(timings: Sequence[FabricTiming], names: Sequence[str]) -> Table:
    note = "Where a row does not say otherwise: on the 400g preset, with scattered blocks, from 8k tokens."
    found = {(worst.name, worst.timing.contender): worst for worst in worst_cells(timings)}
    lines = []
    for name, measure in MEASURES.items():
        values = [found[name, who].value if (name, who) in found else None for who in names]
        ours = found.get((name, OURS))
        if any(value is not None for value in values):
            where = f"{ours.timing.link}, {ours.timing.cell}" if ours else "-"
            lines.append([measure.label, name, where, *("-" if v is None else f"{v:,.2f}" for v in values)])
    return Table(f"{TITLE}: worst cells", note, ["measure", "figure", "our worst cell", *names], lines, 3)
