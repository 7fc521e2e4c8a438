"""The fabric section's options, its check of the bytes, and the figures that it draws from its waves."""

import argparse
import json
from pathlib import Path

import pytest

from nixl_connector.errors import CommandError
from nixl_connector.tools.bench import command, report
from nixl_connector.tools.bench.fabric.cells import FabricCell
from nixl_connector.tools.bench.fabric.constants import FACTS, PRESETS, VARIABLE, Constants
from nixl_connector.tools.bench.fabric.figures import MEASURES, worst_cells
from nixl_connector.tools.bench.fabric.model.clock import Process
from nixl_connector.tools.bench.fabric.model.ledger import Ledger
from nixl_connector.tools.bench.fabric.records import FabricTiming, Link, ThreadTime, Wave
from nixl_connector.tools.bench.results import Results, load

RDMA = Link("400g", PRESETS["400g"])
LONG = FabricCell("tp8", 8192)


def plan_of(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.make_plan(parser.parse_args(words)).fabric


def timing(contender, wire_times, cell=LONG, link=RDMA):
    """A hand-off that takes so many times its wire time, and whose transfer is half of that."""
    whole_s = wire_times * FabricTiming(link, cell, contender, []).wire_s
    thread = ThreadTime("D", "nixl-control", False, 0.001, 0, 0)
    wave = Wave(whole_s, whole_s / 4, 3 * whole_s / 4, 0.004, 0.032, 96, 1, 1, 1, [thread])
    return FabricTiming(link, cell, contender, [wave])


def test_a_plain_run_leaves_out_the_largest_waves_and_all_does_not():
    def counts(*words):
        return {str(link): sum(not c.decoding for c in cells) for link, cells in plan_of(*words).items()}

    assert counts("--sections", "fabric") == {"400g": 40, "nvlink": 24, "tcp": 24}
    assert counts("--all", "--sections", "fabric") == {"400g": 48, "nvlink": 48, "tcp": 48}


def test_constants_are_set_and_then_halved_and_doubled():
    words = ["--sections", "fabric", "--presets", "NVLink", "--constants", "Descriptor-US=3"]
    assert [link.constants.descriptor_us for link in plan_of(*words, "--vary", "descriptor_us")] == [
        3,
        1.5,
        6,
    ]
    assert len({link.constants for link in plan_of(*words, "--vary", "all")}) == 1 + 2 * len(VARIABLE)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [("speed=1", "one of the names gpu_link"), ("wake_us", "a number"), ("gpu_link_gb_per_s=0", "from 0.1")],
)
def test_a_bad_constant_is_named(assignment, message, capsys):
    with pytest.raises(SystemExit):
        plan_of("--sections", "fabric", "--constants", assignment)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--presets", "tcp"], "Add --sections fabric"),
        (["--sections", "fabric", "--tokens", "128k"], "Lower --tokens or --concurrency"),
        (["--sections", "fabric", "--constants", "step_ms=2"], "Raise step_ms"),
        (["--sections", "fabric", "--device", "cuda"], "without --device cuda"),
        (["--sections", "fabric", "--contenders", "pull-event"], "Give ours, pull or push"),
    ],
)
def test_what_the_model_cannot_run_is_refused(words, message):
    with pytest.raises(CommandError, match=message):
        plan_of(*words)


def test_every_constant_has_a_source_and_every_figure_a_definition():
    assert tuple(FACTS) == Constants.__struct_fields__
    page = (Path(__file__).parents[3] / "docs" / "benchmarks.md").read_text()
    assert [name for name in MEASURES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("count", ["out_of_cache_bytes", "sent_bytes", "received_bytes", "into_cache_bytes"])
@pytest.mark.parametrize("tokens", [254, 257])
def test_too_few_or_too_many_bytes_on_one_rank_fail_a_wave(count, tokens):
    cell, ledger = FabricCell("tp4-8", 256), Ledger(landed_s=1)
    sources, targets = [Process("P") for _ in range(4)], [Process("D") for _ in range(8)]
    for counter in ledger.out_of_cache_bytes, ledger.sent_bytes:
        counter.update(dict.fromkeys(sources, 255 * 80 * 1024))
    for counter in ledger.received_bytes, ledger.into_cache_bytes:
        counter.update(dict.fromkeys(targets, 255 * 80 * 512))
    ledger.check(cell, sources, targets, answered_s=2)
    with pytest.raises(ValueError, match="answered before"):
        ledger.check(cell, sources, targets, answered_s=0)
    counter = getattr(ledger, count)
    rank = list(counter)[-1]
    counter[rank] = counter[rank] // 255 * tokens
    with pytest.raises(ValueError, match="and not"):
        ledger.check(cell, sources, targets, answered_s=2)


def test_each_figure_is_from_the_worst_of_its_own_cells():
    wave, tcp = FabricCell("tp1", 8192, 16), Link("tcp", PRESETS["tcp"])
    timings = [
        *(timing("ours", 4), timing("pull", 12), timing("push", 8)),
        timing("ours", 5, wave),
        timing("ours", 50, FabricCell("tp1", 8192, blocks="contiguous")),
        *(timing("ours", 40, link=tcp), timing("pull", 20, link=tcp)),
        timing("ours", 99, link=Link("400g", Constants(wake_us=40), "wake_us", 2)),
    ]
    assert {w.name: w.value for w in worst_cells(timings) if w.timing.contender == "ours"} == pytest.approx(
        {
            "fabric_worst_link_share": 0.4,
            "fabric_worst_hand_off_link_share": 0.2,
            "fabric_worst_python_ms_per_gib": 4,
            "fabric_worst_control_messages": 96,
            "fabric_worst_scheduler_ms": 32,
            "fabric_worst_speed_ratio": 0.5,
            "fabric_worst_tp8_speed_ratio": 2,
        }
    )


def test_saved_results_are_labelled_a_model_and_show_a_ranking_that_does_not_survive(tmp_path):
    doubled = Link("400g", Constants(wake_us=40), "wake_us", 2)
    timings = [timing("ours", 2), timing("pull", 4), timing("ours", 8, link=doubled)]
    Results(fabric=[*timings, timing("pull", 4, link=doubled)]).save(tmp_path / "results.json")
    tables = report.tables(load(tmp_path / "results.json"))
    assert [table.title.startswith("A MODEL") for table in tables] == [True] * 5
    assert tables[3].rows == [
        ["400g", "2.00x", "2.00x", "2.00x", "1", "0", "0"],
        ["400g, wake_us x 2", "0.50x", "0.50x", "0.50x", "1", "1", "1"],
    ]


def test_results_from_before_the_section_still_open(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"format_version": 1, "setting": {"hosts": "one"}}))
    assert [table.title for table in report.tables(load(tmp_path / "results.json"))] == ["Setting"]
