import json

import pytest

from nixl_connector.cli import main
from nixl_connector.tools.bench import report
from nixl_connector.tools.bench.cells import whole_cell
from nixl_connector.tools.bench.results import Figure, Overlap, Results, Timeline, Timing, Waits

SMALL_PAGES = whole_cell("shard", "tcp", 8192)
LARGE_PAGES = whole_cell("llama", "native", 8192, blocks="contiguous")


@pytest.fixture
def results():
    return Results(
        setting={"command": "bench --output 'a|b'", "hardware": "$^$"},
        matrix=[
            Timing(SMALL_PAGES, "ours", [0.1, 0.1, 9.0], 16),
            Timing(SMALL_PAGES, "pull", [0.9], 16384),
            Timing(SMALL_PAGES, "push", [0.8], 16000),
            Timing(SMALL_PAGES, "push-event", [0.3]),
            Timing(SMALL_PAGES, "raw", [0.06], 1),
            Timing(LARGE_PAGES, "ours", [0.4]),
            Timing(LARGE_PAGES, "pull", [0.2]),
            Timing(LARGE_PAGES, "push", [0.7]),
        ],
        scaling=[
            Timing(SMALL_PAGES, "ours", [0.1]),
            Timing(whole_cell("shard", "tcp", 256, 16), "ours", [0.1]),
        ],
        figures=[Figure("idle_cpu_percent", "pull", 99.0)],
        timelines=[
            Timeline("ours", [1.0, 2.0], [(0.0, 0), (2.1, 2**27)], 2.2, [0.5, 1.0, 1.5, 2.0], "$route")
        ],
        overlaps=[
            Overlap(
                "ours",
                1,
                "route",
                wire_s=0.5,
                lone=[Waits(last_s, 0.01, 0.02) for last_s in (1.0, 3.0, 2.0)],
                split=[Waits(last_s, 0.03, 0.05) for last_s in (1.1, 3.1, 9.0)],
            )
        ],
    )


def table(results, title):
    return next(found for found in report.tables(results) if found.title.startswith(title))


def test_the_peer_is_the_faster_one_in_each_cell_and_a_loss_is_shown(results):
    assert {row[0]: row[2] for row in table(results, "Summary").rows} == {
        "Speed vs shipped peer, geometric mean": "2.00x",
        "Speed vs shipped peer, geometric mean, tcp": "8.00x",
        "Speed vs shipped peer, geometric mean, native": "0.50x",
        "Speed vs shipped peer, geometric mean, scattered 8 KiB pages": "8.00x",
        "Speed vs shipped peer, worst cell": "0.50x",
        "Speed vs event-driven peer, geometric mean": "3.00x",
        "Speed vs event-driven peer, geometric mean, tcp": "3.00x",
        "Speed vs event-driven peer, geometric mean, scattered 8 KiB pages": "3.00x",
        "Speed vs event-driven peer, worst cell": "3.00x",
        "Share of a raw write's rate, TCP from 32 MiB, geometric mean": "60%",
        "Share of a raw write's rate, TCP from 32 MiB, worst cell": "60%",
    }


def test_descriptors_are_ours_and_those_of_the_peer_that_used_fewer(results):
    assert table(results, "Descriptors").rows[0][7:] == ["16", "16,000"]


def test_overlap_is_the_median_of_the_pairs_and_is_split_at_the_last_layer(results):
    assert table(results, "Overlap").rows == [
        ["route", "ours", "1", "2,010", "500", "24.0", "26.0", "20.0", "4.0"]
    ]


def test_text_keeps_each_row_whole_on_a_narrow_terminal(results, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    results.failures.append(failure := "[red]lost[/red] :smile: " + "and more " * 30 + "text")
    lines = report.as_text(results).splitlines()
    assert failure in lines
    assert table(results, "Descriptors").rows[0] in [line.split() for line in lines]


def test_markdown_keeps_text_inside_its_cell(results):
    assert "| command | bench --output 'a\\|b' |" in report.as_markdown(results).splitlines()


@pytest.mark.slow  # Imports matplotlib.
def test_show_prints_and_plots_saved_results(results, tmp_path, capsys):
    results.save(tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text())["format_version"] == 1
    assert main(["bench", "--show", str(tmp_path), "--output", str(tmp_path), "--markdown"]) == 0
    assert capsys.readouterr().out.strip() == report.as_markdown(results)
    assert {plot.name for plot in tmp_path.glob("*.png")} == {"matrix.png", "scaling.png", "timeline.png"}


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), ("[", "is not the results.json"), ('{"format_version": 2}', "format version 2")],
)
def test_show_refuses_other_files(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "results.json").write_text(content)
    assert main(["bench", "--show", str(tmp_path), "--output", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
