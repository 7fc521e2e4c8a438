"""Results as tables, for a terminal or as Markdown."""

import io
import statistics
import textwrap
from collections.abc import Callable, Iterable, Iterator

import rich.table
from rich.console import Console

from nixl_connector.tools.bench.cells import CONTENDERS, EVENT_DRIVEN_PEERS, OURS, RAW, SHIPPED_PEERS, Cell
from nixl_connector.tools.bench.fabric import report as fabric
from nixl_connector.tools.bench.fleet import report as fleet
from nixl_connector.tools.bench.results import (
    Results,
    Row,
    by_cell,
    median_first_token_s,
    speed_up,
    speed_ups,
)
from nixl_connector.tools.bench.table import Table, number, ratio
from nixl_connector.values import MIB

RAW_SHARE_FROM_BYTES = 32 * MIB
PEER_SETS = {"vs shipped": SHIPPED_PEERS, "vs event-driven": EVENT_DRIVEN_PEERS}

FIGURE_LABELS = {
    "hooks_plain_step_us": "Time in hooks, a step with nothing to do (µs)",
    "hooks_start_on_d_ms": "Time in hooks on D to start a 32k-token hand-off (ms)",
    "hooks_worst_step_on_d_ms": "The same hand-off, worst step on D (ms)",
    "hooks_worst_step_on_p_ms": "The same hand-off, worst step of the prefill on P (ms)",
    "idle_cpu_percent": "Idle engine (% of a core)",
    "first_contact_small_cache_ms": "First hand-off to a peer, 128 MiB cache (ms extra)",
    "first_contact_large_cache_ms": "First hand-off to a peer, 1,280 MiB cache (ms extra)",
    "unsaturated_hand_off_ms": "128 MiB from an idle P (ms)",
    "saturated_hand_off_ms": "128 MiB from a P saturated with 250 ms steps (ms)",
    "saturated_work_per_s": "Work of that P between hand-offs (matrix products a second)",
    "saturated_work_lost_ms": "Work that it loses to each hand-off (ms)",
    "host_memory_small_cache_mib": "Host memory in host-buffer mode, 1 GiB cache (MiB)",
    "host_memory_large_cache_mib": "Host memory in host-buffer mode, 3 GiB cache (MiB)",
    "lone_prefill_ms": "Real engines: lone prefill of 4,096 tokens in 8 chunks (ms)",
    "shaped_wire_ms": "Real engines: its 128 MiB on the shaped link (ms)",
    "shaped_first_token_ms": "Real engines: first token across that link (ms)",
    "wire_waited_percent": "Real engines: share of the wire time that the client waits for (%)",
    "decode_leg_tcp_ms": "Real engines: decode leg for 128 MiB cached on P, TCP (ms)",
    "decode_leg_native_ms": "Real engines: decode leg for 128 MiB cached on P, same host (ms)",
    "local_leg_ms": "Real engines: the same request with its KV already local (ms)",
    "token_gap_alone_ms": "Real engines: p99 token gap on D without hand-offs (ms)",
    "token_gap_tcp_ms": "Real engines: p99 token gap on D during hand-offs, TCP (ms)",
    "token_gap_native_ms": "Real engines: p99 token gap on D during hand-offs, same host (ms)",
}
CELL_HEADER = ["geometry", "link", "blocks", "at once", "tokens", "layers", "MiB"]


def as_text(results: Results) -> str:
    # Wider than any row, since rich would cut figures short to fit a terminal.
    console = Console(file=io.StringIO(), record=True, width=10_000, markup=False, emoji=False)
    for table in tables(results):
        grid = rich.table.Table(box=None, pad_edge=False)
        for index, name in enumerate(table.header):
            grid.add_column(name, justify="left" if index < table.text_columns else "right")
        for row in table.rows:
            grid.add_row(*row)
        console.print("", table.title, *textwrap.wrap(table.note, 110), "", grid, sep="\n")
    return "\n".join(map(str.rstrip, console.export_text().splitlines()))


def as_markdown(results: Results) -> str:
    parts = []
    for table in tables(results):
        rule = ["---" if index < table.text_columns else "--:" for index in range(len(table.header))]
        lines = [f"| {' | '.join(map(_escaped, row))} |" for row in (table.header, rule, *table.rows)]
        parts += [f"### {table.title}", textwrap.fill(table.note, 110), "\n".join(lines)]
    return "\n\n".join(filter(None, parts))


def tables(results: Results) -> list[Table]:
    rows = by_cell(results.matrix)
    found = [
        Table("Setting", "", ["what", "value"], [list(item) for item in results.setting.items()], 2),
        _times("Hand-off time", rows),
        _descriptors(rows),
        _scaling(by_cell(results.scaling)),
        _figures(results),
        _overlaps(results),
        *fleet.tables(results.fleet),
        Table("Summary", "Above 1 is in our favour.", ["measure", "cells", "value"], list(_summary(rows))),
        *fabric.tables(results.fabric),
        fabric.overlap_table(results.fabric_overlaps),
        Table("Failures", "These have no figures above.", ["failure"], [[text] for text in results.failures]),
    ]
    return [table for table in found if table.rows]


def _times(title: str, rows: dict[Cell, Row]) -> Table:
    names = _present(rows.values(), [*CONTENDERS, RAW])
    versus = {label: peers for label, peers in PEER_SETS.items() if speed_ups(rows.values(), peers)}
    note = (
        "Median milliseconds from the arrival of the requests on D to the last of their first tokens. "
        '"vs" is how many times faster we are than the faster of pull and push; "raw" is one NIXL write '
        "of the same size."
    )
    lines = [
        _cell_columns(cell)
        + [number(1e3 * row[name].median_s if name in row else None) for name in names]
        + [ratio(speed_up(row, peers)) for peers in versus.values()]
        for cell, row in rows.items()
    ]
    return Table(title, note, [*CELL_HEADER, *names, *versus], lines, 3)


def _descriptors(rows: dict[Cell, Row]) -> Table:
    note = 'Counted by each connector in one hand-off. "peer" is whichever built-in connector used fewer.'
    longest = max((cell.tokens for cell in rows), default=0)
    lines = []
    for cell, row in rows.items():
        counts = {name: timing.descriptors for name, timing in row.items() if timing.descriptors}
        peer = min((count for name, count in counts.items() if name not in (OURS, RAW)), default=None)
        if cell.concurrency == 1 and cell.tokens == longest and (peer or OURS in counts):
            both = (counts.get(OURS), peer)
            lines.append(_cell_columns(cell) + [f"{count:,.0f}" if count else "-" for count in both])
    return Table("Descriptors", note, [*CELL_HEADER, OURS, "peer"], lines, 3)


def _scaling(rows: dict[Cell, Row]) -> Table:
    names = _present(rows.values(), CONTENDERS)
    note = (
        "Median milliseconds, and in brackets microseconds a token, which stay level while growth is linear."
    )

    def entry(cell: Cell, seconds: float) -> str:
        return f"{number(1e3 * seconds)} ({number(1e6 * seconds / cell.tokens / cell.concurrency)})"

    lines = [
        _cell_columns(cell) + [entry(cell, row[name].median_s) if name in row else "-" for name in names]
        for cell, row in rows.items()
    ]
    return Table("Ten times the tokens and the concurrency", note, [*CELL_HEADER, *names], lines, 3)


def _figures(results: Results) -> Table:
    values = {(figure.name, figure.contender): figure.value for figure in results.figures}
    names = [name for name in CONTENDERS if any(figure.contender == name for figure in results.figures)]
    lines = [
        [label, *(number(values.get((key, name))) for name in names)]
        for key, label in FIGURE_LABELS.items()
        if any((key, name) in values for name in names)
    ]
    return Table("Other measures", "", ["measure", *names], lines)


def _overlaps(results: Results) -> Table:
    note = (
        "Real engines, 4,096 tokens. The first two figures are milliseconds: a lone prefill, and its KV on "
        "the shaped link. The rest are what the hand-off adds to the wait for each token, in percent of that "
        "wire time. The first token's is made up of the last two: how much later P's last layer ends, as it "
        "shares its cores with both ends of the link, and the wait after that."
    )
    shares = {
        "first token": ("last_layer_s", "first_token_s"),
        "second token": ("last_layer_s", "second_token_s"),
        "slower prefill": ("last_layer_s",),
        "after the last layer": ("first_token_s",),
    }
    lines = [
        [found.router, found.contender, str(found.chunks)]
        + [number(1e3 * median_first_token_s(found.lone)), number(1e3 * found.wire_s)]
        + [f"{found.waited_percent(*waits):.1f}" for waits in shares.values()]
        for found in sorted(results.overlaps, key=lambda found: (-found.chunks, found.router))
    ]
    return Table("Overlap", note, ["router", "connector", "chunks", "prefill", "wire", *shares], lines, 2)


def _summary(rows: dict[Cell, Row]) -> Iterator[list[str]]:
    def where(**wanted: str) -> list[Row]:
        return [row for cell, row in rows.items() if all(getattr(cell, k) == v for k, v in wanted.items())]

    mean, links = statistics.geometric_mean, dict.fromkeys(cell.link for cell in rows)
    scopes: list[tuple[str, Callable[[list[float]], float], list[Row]]] = [
        ("geometric mean", mean, where()),
        *((f"geometric mean, {link}", mean, where(link=link)) for link in links if len(links) > 1),
        ("geometric mean, scattered 8 KiB pages", mean, where(geometry="shard", blocks="scattered")),
        ("worst cell", min, where()),
    ]
    for label, peers in PEER_SETS.items():
        for scope, reduce, chosen in scopes:
            if ratios := speed_ups(chosen, peers):
                yield [f"Speed {label} peer, {scope}", str(len(ratios)), ratio(reduce(ratios))]
    large = [
        row for cell, row in rows.items() if cell.link == "tcp" and cell.wave_bytes >= RAW_SHARE_FROM_BYTES
    ]
    if shares := speed_ups(large, [RAW]):
        for scope, share in (
            ("geometric mean", statistics.geometric_mean(shares)),
            ("worst cell", min(shares)),
        ):
            yield [f"Share of a raw write's rate, TCP from 32 MiB, {scope}", str(len(shares)), f"{share:.0%}"]


def _present(rows: Iterable[Row], names: Iterable[str]) -> list[str]:
    found = {name for row in rows for name in row}
    return [name for name in names if name in found]


def _cell_columns(cell: Cell) -> list[str]:
    numbers = (cell.concurrency, cell.tokens, cell.layers, round(cell.wave_bytes / MIB))
    return [cell.geometry, cell.link, cell.blocks, *(f"{count:,}" for count in numbers)]


def _escaped(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")
