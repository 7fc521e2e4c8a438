"""`nixl-connector bench`: its options, and what it leaves behind."""

import argparse
import datetime
import importlib.util
import shlex
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console

from nixl_connector.errors import CommandError
from nixl_connector.tools.arguments import address, list_of, one_of, whole_number
from nixl_connector.tools.bench import agent, cells, report
from nixl_connector.tools.bench.engines import launch
from nixl_connector.tools.bench.fabric import plan as fabric
from nixl_connector.tools.bench.fleet import plan as fleet
from nixl_connector.tools.bench.results import RESULTS_FILE, Results, load
from nixl_connector.tools.bench.runner import LOG_FILE, SECTIONS, Plan, run_plan
from nixl_connector.tools.host import installed_version, is_cpu_build, visible_gpus
from nixl_connector.tools.rpc import RemoteError
from nixl_connector.values import MIB

EXAMPLES = """\
  nixl-connector bench                                  a few cells, in about a minute
  nixl-connector bench --all                            every section, cell and contender
  nixl-connector bench --all --sections matrix          the whole matrix alone
  nixl-connector bench --geometries mla --tokens 256,8k --contenders ours,pull
  nixl-connector bench --sections fabric                a model of RDMA, NVLink and TCP between GPUs
  nixl-connector bench --sections fleet --trace FILE    a trace on real engines, sharing off and on
  nixl-connector bench --device cuda --listen 10.0.0.1:7600    on the prefill host
  nixl-connector bench --device cuda --peer 10.0.0.1:7600      on the decode host
  nixl-connector bench --show bench-results/results.json --markdown
"""

# For each list: what a plain run takes, and what --all takes.
SELECTIONS: dict[str, tuple[Collection[Any], Collection[Any]]] = {
    "sections": (["matrix"], SECTIONS),
    "contenders": ([cells.OURS, *cells.SHIPPED_PEERS], cells.CONTENDERS),
    "geometries": (["llama", "shard"], cells.GEOMETRIES),
    "links": (cells.LINKS, cells.LINKS),
    "blocks": (cells.PLACEMENTS, cells.PLACEMENTS),
    "tokens": ([256, 2048], cells.TOKENS),
    "concurrency": ([1], cells.CONCURRENCY),
}
OUTPUT = Path("bench-results")
COUNT_LIMITS = {"tokens": (32, 2**20), "concurrency": (1, 256)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = partial(whole_number, k=1024)
    select = parser.add_argument_group("what to measure (lists take commas)")
    select.add_argument("--all", action="store_true", help="take everything in each list that is not given")
    for name, (plain, everything) in SELECTIONS.items():
        read = count(*COUNT_LIMITS[name]) if name in COUNT_LIMITS else one_of(everything)
        described = f"{', '.join(map(str, everything))} (default: {','.join(map(str, plain))})"
        select.add_argument(f"--{name}", type=list_of(read), action="extend", metavar="LIST", help=described)
    select.add_argument(
        "--repeats",
        type=count(1, 1000),
        default=1,
        metavar="N",
        help="fewest runs of a cell; small ones get 3 or 7",
    )
    select.add_argument(
        "--wave-mib",
        type=count(1, 2**20),
        default=512,
        metavar="N",
        help="concurrent hand-offs keep as many layers as fit this (default: 512)",
    )
    fabric.add_arguments(parser)
    fleet.add_arguments(parser)
    where = parser.add_argument_group("where")
    where.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="of the caches (default: cpu)"
    )
    mode = where.add_mutually_exclusive_group()
    mode.add_argument(
        "--listen", type=address, metavar="HOST:PORT", help="be the prefill host of a --peer run"
    )
    mode.add_argument(
        "--peer", type=address, metavar="HOST:PORT", help="run P on the host that listens there"
    )
    mode.add_argument(
        "--show", type=Path, metavar="JSON", help="measure nothing; print and plot earlier results"
    )
    where.add_argument(
        "--output", type=Path, metavar="DIR", help=f"for JSON, plots and logs (default: {OUTPUT})"
    )
    where.add_argument("--markdown", action="store_true", help="print the tables as Markdown")


def run(args: argparse.Namespace) -> int:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    if args.show:
        path = args.show / RESULTS_FILE if args.show.is_dir() else args.show
        return _publish(load(path), args.output or path.parent, args.markdown, console)
    if (vllm_version := installed_version("vllm")) is None:
        raise CommandError("the benchmark drives vLLM. Install nixl-connector where vLLM is installed.")
    cpu_build = is_cpu_build(vllm_version)
    if args.device == "cuda" and (cpu_build or not visible_gpus()):
        raise CommandError(
            "--device cuda needs a GPU and a CUDA build of vLLM. Leave it out to use host memory."
        )
    if args.listen:
        agent.serve(args.listen, args.device)
    plan = make_plan(args)
    if "engines" in plan.sections:
        launch.check_requirements(plan.device, cpu_build)
    if plan.fleet and plan.device == "cpu" and not cpu_build:
        raise CommandError("this vLLM serves only on GPUs. Add --device cuda to run the fleet section.")
    _make_folder(plan.output)
    command = shlex.join(["nixl-connector", *sys.argv[1:]])
    results = Results(setting={"command": command, "date": datetime.date.today().isoformat()})
    try:
        run_plan(plan, results, console)
    except RemoteError as error:
        raise CommandError(f"{error}. The log is {plan.output / LOG_FILE}") from None
    finally:
        replays = results.fleet and results.fleet.replays
        if any((results.matrix, results.scaling, results.figures, results.fabric, replays, results.failures)):
            results.save(plan.output / RESULTS_FILE)
    return _publish(results, plan.output, args.markdown, console)


def make_plan(args: argparse.Namespace) -> Plan:
    chosen = {
        name: list(dict.fromkeys(getattr(args, name) or (everything if args.all else plain)))
        for name, (plain, everything) in SELECTIONS.items()
    }
    if args.peer and "engines" in chosen["sections"]:
        if args.sections:
            raise CommandError("the engines section shapes a link on one host. Run it without --peer.")
        chosen["sections"].remove("engines")
    if args.device == "cuda" and "fabric" in chosen["sections"]:
        if args.sections:
            raise CommandError("the fabric section models its GPUs. Run it without --device cuda.")
        chosen["sections"].remove("fabric")
    if "fleet" in chosen["sections"] and not args.sections and args.trace is None:
        chosen["sections"].remove("fleet")
    if "fleet" not in chosen["sections"]:
        fleet.refuse_options(args)
    if "fabric" not in chosen["sections"]:
        fabric.refuse_options(args)
    elif chosen["sections"] == ["fabric"] and not {cells.OURS, *cells.SHIPPED_PEERS} & {
        *chosen["contenders"]
    }:
        raise CommandError("the fabric section has no event-driven contenders. Give ours, pull or push.")
    axes = (chosen[name] for name in ("geometries", "links", "tokens", "concurrency", "blocks"))
    matrix = cells.matrix(args.wave_mib * MIB, *axes)
    largest = max(matrix, key=lambda cell: cell.wave_bytes)
    needed_bytes = largest.wave_bytes * (1 if args.peer else 2)
    # The model's caches take no memory, and the fleet has its own.
    has_caches = args.device == "cpu" and not {*chosen["sections"]} <= {"fabric", "fleet"}
    if has_caches and needed_bytes > (free_bytes := psutil.virtual_memory().available):
        raise CommandError(
            f"the caches for {largest} take {needed_bytes / 2**30:.1f} GiB, and {free_bytes / 2**30:.1f} GiB "
            "are free. Lower --tokens or --wave-mib."
        )
    return Plan(
        chosen["sections"],
        chosen["contenders"],
        matrix,
        args.repeats,
        args.device,
        args.peer,
        args.output or OUTPUT,
        fabric.make_plan(args) if "fabric" in chosen["sections"] else {},
        fleet.make_plan(args, chosen["concurrency"][0]) if "fleet" in chosen["sections"] else None,
    )


def _publish(results: Results, folder: Path, markdown: bool, console: Console) -> int:
    print(report.as_markdown(results) if markdown else report.as_text(results))
    if importlib.util.find_spec("matplotlib"):
        _make_folder(folder)
        importlib.import_module("nixl_connector.tools.bench.plots").draw(results, folder)
    else:
        console.print("For plots: pip install 'nixl-connector[plots]'", markup=False)
    console.print(f"Files are in {folder}", markup=False)
    return 1 if results.failures else 0


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(
            f"cannot make the folder {folder}: {error.strerror}. Give another --output."
        ) from None
