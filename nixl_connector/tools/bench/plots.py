"""Results as pictures. Needs matplotlib."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nixl_connector.tools.bench.cells import CONTENDERS, OURS, RAW, Cell
from nixl_connector.tools.bench.results import Results, Row, Timeline, by_cell
from nixl_connector.values import MIB

COLOURS = {
    OURS: "#0072b2",
    "pull": "#d55e00",
    "push": "#e69f00",
    "pull-event": "#cc79a7",
    "push-event": "#009e73",
    RAW: "#999999",
}
LABELS = {
    OURS: "nixl-connector",
    "pull": "built-in pull",
    "push": "built-in push",
    "pull-event": "pull, event-driven",
    "push-event": "push, event-driven",
    RAW: "one raw NIXL write",
}
CHUNK_COLOURS = ("#e3e3e3", "#f1f1f1")
DOTS_PER_INCH = 130


def draw(results: Results, folder: Path) -> None:
    figures = {
        "matrix": results.matrix and _rates(by_cell(results.matrix)),
        "scaling": results.scaling and _scaling(by_cell(results.scaling)),
        "timeline": results.timelines and _timelines(results.timelines),
    }
    for name, figure in figures.items():
        path = folder / f"{name}.png"
        if isinstance(figure, Figure):
            figure.supxlabel(
                results.setting.get("hardware", ""), fontsize="x-small", color="grey", parse_math=False
            )
            figure.savefig(path, dpi=DOTS_PER_INCH)
        else:
            path.unlink(missing_ok=True)  # It would be an earlier run's.


def _rates(rows: dict[Cell, Row]) -> Figure:
    """A panel for each link. Each bar is all the bytes of its cells over all their time."""
    links = list(dict.fromkeys(cell.link for cell in rows))
    groups = list(dict.fromkeys((cell.geometry, cell.blocks) for cell in rows))
    figure = Figure(figsize=(max(7, 1.3 * len(groups)), 1 + 2.6 * len(links)), layout="constrained")
    for axes, link in zip(_panels(figure, len(links), 1), links, strict=True):
        names = [name for name in COLOURS if any(name in row for row in rows.values())]
        width = 0.8 / len(names)
        for place, group in enumerate(groups):
            chosen = {c: row for c, row in rows.items() if (c.geometry, c.blocks) == group and c.link == link}
            for index, name in enumerate(names):
                if chosen and all(name in row for row in chosen.values()):
                    rate = sum(c.wave_bytes for c in chosen) / sum(
                        row[name].median_s for row in chosen.values()
                    )
                    x = place - 0.4 + width * (index + 0.5)
                    axes.bar(x, rate / 1e9, width, color=COLOURS[name], label=LABELS[name])
        axes.set_xticks(range(len(groups)), ["\n".join(group) for group in groups])
        axes.set(ylabel="GB/s", title=f"Hand-off rate, {'TCP' if link == 'tcp' else 'native transport'}")
    _legend(figure)
    return figure


def _scaling(rows: dict[Cell, Row]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    longer, more = _panels(figure, 1, 2)
    for name in CONTENDERS:
        times_ms = {cell: 1e3 * row[name].median_s for cell, row in rows.items() if name in row}
        for axes, points in (
            (longer, {cell.tokens: ms for cell, ms in times_ms.items() if cell.concurrency == 1}),
            (more, {cell.concurrency: ms for cell, ms in times_ms.items() if cell.concurrency > 1}),
        ):
            if points:
                axes.plot(list(points), list(points.values()), "o-", color=COLOURS[name], label=LABELS[name])
    longer.set(xlabel="tokens in one hand-off", ylabel="ms", xlim=(0, None), ylim=(0, None))
    more.set(xlabel="hand-offs at once", xlim=(0, None), ylim=(0, None))
    _legend(figure)
    return figure


def _timelines(timelines: list[Timeline]) -> Figure:
    figure = Figure(figsize=(9, 0.9 + 1.35 * len(timelines)), layout="constrained")
    end_s = 1.03 * max(timeline.first_token_s for timeline in timelines)
    panels = _panels(figure, len(timelines), 1)
    for axes, timeline in zip(panels, timelines, strict=True):
        for nth, (start_s, stop_s) in enumerate(pairwise([0.0, *timeline.chunk_ends_s])):
            axes.axvspan(start_s, stop_s, facecolor=CHUNK_COLOURS[nth % 2], label="prefill chunk")
        for at_s in timeline.layer_ends_s:
            axes.axvline(at_s, color="#888888", lw=0.6, label="end of a layer")
        times_s = [at_s for at_s, _ in timeline.wire]
        axes.plot(
            times_s,
            [size / MIB for _, size in timeline.wire],
            color=COLOURS[OURS],
            label="KV across the link",
        )
        axes.axvline(timeline.first_token_s, color="black", linestyle="--", label="first token")
        axes.set(xlim=(0, end_s), ylim=(0, None), ylabel="MiB")
        behind = f", behind {timeline.router}" if timeline.router else ""
        title = f"{LABELS[timeline.contender]}{behind} (chunks: {len(timeline.chunk_ends_s)})"
        axes.set_title(title, loc="left", fontsize="medium", parse_math=False)
    panels[-1].set_xlabel("seconds since the request")
    _legend(figure)
    return figure


def _panels(figure: Figure, rows: int, columns: int) -> list[Any]:
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return panels


def _legend(figure: Figure) -> None:
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=4, frameon=False)
