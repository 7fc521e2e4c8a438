"""Runs the chosen sections, one contender at a time, and shows how far it is."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rich.console import Console

from nixl_connector.tools.bench import measures
from nixl_connector.tools.bench.cells import CONTENDERS, OURS, RAW, Cell, by_engine_pair, scaling_cells
from nixl_connector.tools.bench.engines import launch, model
from nixl_connector.tools.bench.fabric import measure as fabric
from nixl_connector.tools.bench.fabric.cells import SHAPES, FabricCell
from nixl_connector.tools.bench.fabric.figures import worst_cells
from nixl_connector.tools.bench.fabric.plan import FabricPlan
from nixl_connector.tools.bench.fabric.records import Link
from nixl_connector.tools.bench.fleet.measure import Measurements
from nixl_connector.tools.bench.fleet.plan import FleetPlan
from nixl_connector.tools.bench.hosts import Hosts, start_hosts
from nixl_connector.tools.bench.results import Figure, Results
from nixl_connector.tools.rpc import RemoteError
from nixl_connector.trust import Address

T = TypeVar("T")
SECTIONS = ("matrix", "scaling", *measures.FIGURE_SECTIONS, "engines", "fabric", "fleet")
LOG_FILE = "rigs.log"  # Of the harnesses. Users' scripts may collect it by this name.


@dataclass(frozen=True)
class Plan:
    sections: list[str]
    contenders: list[str]
    cells: list[Cell]
    repeats: int
    device: str
    peer: Address | None
    output: Path
    fabric: FabricPlan
    fleet: FleetPlan | None

    @property
    def link(self) -> str:
        """For the sections that use only one."""
        return self.cells[0].link


Task = tuple[str, Callable[[], None]]


def run_plan(plan: Plan, results: Results, console: Console) -> None:
    """Adds to `results` as it goes, so that an interrupted run keeps what it has."""
    with ExitStack() as stack:
        with _shown(console, "loading vLLM"):
            hosts = stack.enter_context(start_hosts(plan.device, plan.peer, plan.output / LOG_FILE))
            results.setting |= hosts.describe()
        tasks = [task for section in plan.sections for task in _tasks(section, plan, hosts, results)]
        for number, (title, task) in enumerate(tasks, start=1):
            try:
                with _shown(console, f"[{number}/{len(tasks)}] {title}"):
                    task()
            except RemoteError as error:
                results.failures.append(f"{title}: {error}")
                console.print(f"FAILED {title}: {error}", style="red", markup=False)
    results.figures += [Figure(w.name, w.timing.contender, w.value) for w in worst_cells(results.fabric)]


@contextmanager
def _shown(console: Console, title: str) -> Iterator[None]:
    # No spinner: its thread would take processor time from what is being measured.
    started = time.monotonic()
    console.print(f"{title} ...", end=" ", markup=False)
    try:
        yield
    finally:
        console.print(f"{time.monotonic() - started:.1f} s")


def _tasks(section: str, plan: Plan, hosts: Hosts, results: Results) -> Iterator[Task]:
    def timings(into: list[T], measure: Callable[..., Iterable[T]], *args: object) -> Callable[[], None]:
        return lambda: into.extend(measure(hosts, *args, plan.repeats))

    def figures(contender: str) -> Callable[[], None]:
        def measure() -> None:
            found = measures.FIGURE_SECTIONS[section](hosts, contender, plan.link)
            results.figures += [Figure(name, contender, value) for name, value in found.items()]

        return measure

    def engines(contender: str, link: str, chunks: int) -> Callable[[], None]:
        return lambda: launch.measure(contender, link, chunks, plan.device, plan.output, results)

    def overlaps(modelled: Link, cells: list[FabricCell]) -> Callable[[], None]:
        return lambda: results.fabric_overlaps.extend(fabric.time_overlaps(hosts, modelled, cells))

    links = list(dict.fromkeys(cell.link for cell in plan.cells))
    if section in ("matrix", "scaling"):
        cells, into = (
            (plan.cells, results.matrix)
            if section == "matrix"
            else (scaling_cells(plan.link), results.scaling)
        )
        for index, group in enumerate(by_engine_pair(cells)):
            # The order rotates, so that no contender always runs first or after the same other one.
            first = index % len(plan.contenders)
            for name in plan.contenders[first:] + plan.contenders[:first]:
                title = f"{section}: {group[0].geometry}, {group[0].layers} layers, {group[0].link}: {name}"
                yield title, timings(into, measures.time_cells, name, group)
        for link in links if section == "matrix" else ():
            on_link = [cell for cell in cells if cell.link == link]
            yield f"{section}: {link}: {RAW}", timings(into, measures.time_raw_writes, on_link)
    elif section == "fabric":
        for (modelled, on_it), shape, name in itertools.product(plan.fabric.items(), SHAPES, plan.contenders):
            of_shape = [cell for cell in on_it if cell.shape == shape]
            if of_shape and not CONTENDERS[name].event_driven:  # The model has no progress thread.
                task = timings(results.fabric, fabric.time_cells, name, modelled, of_shape)
                yield f"{section} model: {modelled}, {shape}: {name}", task
            lone = [cell for cell in of_shape if cell == FabricCell(shape, cell.tokens)]
            if lone and name == OURS and not modelled.varied:
                yield f"{section} model: {modelled}, {shape}: overlap", overlaps(modelled, lone)
    elif section == "engines":
        for link, chunks, name in itertools.product(links, model.CHUNKS, plan.contenders):
            # Only the overlap depends on the chunks, and only TCP can be shaped.
            if not CONTENDERS[name].event_driven and (link == "tcp" or chunks == model.CHUNKS[0]):
                yield f"{section}: {link}, chunks: {chunks}: {name}", engines(name, link, chunks)
    elif section == "fleet":
        assert plan.fleet is not None
        fleet = Measurements(plan.fleet, plan.device, plan.output)
        results.fleet = fleet.found
        yield f"{section}: sharing off and on", fleet.run
    else:
        for name in plan.contenders:
            yield f"{section}: {name}", figures(name)
