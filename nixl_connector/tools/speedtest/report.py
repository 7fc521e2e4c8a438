"""The results as lines of text. Rows have fixed widths, so that each can be printed once it is measured."""

from collections.abc import Iterator, Mapping
from statistics import median

from nixl_connector.log import printable
from nixl_connector.tools.speedtest.results import Row

_GB_PER_S, _US = ("GB/s", 1e-9), ("µs", 1e6)
CONSTANTS = {
    "link_bytes_per_s": ("link rate", _GB_PER_S),
    "write_latency_s": ("latency of a tiny write", _US),
    "write_post_s": ("host time to post a write", _US),
    "descriptor_post_s": ("host time to post a descriptor", _US),
    "descriptor_link_s": ("link time of a descriptor, at most", _US),
    "kernel_launch_s": ("host time to launch a kernel", _US),
    "event_record_s": ("host time to record an event", _US),
    "event_query_s": ("host time to query an event", _US),
    "gather_bytes_per_s": ("gather of 8 KiB rows", _GB_PER_S),
    "scatter_bytes_per_s": ("scatter of 8 KiB rows", _GB_PER_S),
    "device_to_host_bytes_per_s": ("device to pinned host memory", _GB_PER_S),
    "host_to_device_bytes_per_s": ("pinned host memory to device", _GB_PER_S),
}

_CELL = "{:<8} {:>6} {:<10} {:<13}"
_SPEED = _CELL + " {:>6} {:>4} {:>8} {:>7} {:>8} {:>7} {:>8} {:>7} {:>7}"
_CPU = _CELL + " {:>9} {:>9} {:>11} {:>11}"
_CELL_TITLES = ("geometry", "tokens", "blocks", "path")
SPEED_HEADING = (
    f"{'Median of the runs':<52} {'ours':>16} {'raw write':>16} {'a descriptor a block':>24}\n"
    + _SPEED.format(*_CELL_TITLES, "MiB", "runs", *("ms", "GB/s") * 3, "count")
)
CPU_HEADING = f"{'CPU time of our threads':<40} {'agent, ms a GiB':>19} {'control, ms a hand-off':>23}\n" + (
    _CPU.format(*_CELL_TITLES, *("source", "target") * 2)
)


def setting_lines(setting: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    yield "Setting:"
    for name in {**setting["source"], **setting["target"]}:
        source, target = (setting[side].get(name, "(unset)") for side in ("source", "target"))
        value = source if source == target else f"{source} at the source, {target} at the target"
        yield printable(f"  {name:<36} {value}")


def constant_lines(constants: Mapping[str, float]) -> Iterator[str]:
    yield "Constants:"
    for key, (name, (unit, scale)) in CONSTANTS.items():
        value = f"{constants[key] * scale:.2f} {unit}" if key in constants else "needs a GPU"
        yield f"  {name:<36} {value}"


def speed_line(row: Row) -> str:
    medians_s = map(median, (row.ours_s, row.raw_s, row.per_block_s))
    figures = [f"{value:.2f}" for time_s in medians_s for value in (time_s * 1e3, row.nbytes / time_s / 1e9)]
    size = f"{row.nbytes / 2**20:.0f}"
    return _SPEED.format(*_cell(row), size, len(row.ours_s), *figures, row.per_block_descriptors)


def cpu_line(row: Row) -> str:
    sides = (row.source_cpu, row.target_cpu)
    agents = (f"{side.agent_s * 1e3 / (row.nbytes / 2**30):.1f}" for side in sides)
    return _CPU.format(*_cell(row), *agents, *(f"{side.control_s * 1e3:.2f}" for side in sides))


def _cell(row: Row) -> tuple[str, int, str, str]:
    taken = "+".join(row.paths_taken)
    path = taken if taken == row.cell.path else f"{row.cell.path}: {taken}"
    return row.cell.geometry, row.cell.tokens, row.cell.blocks, path
