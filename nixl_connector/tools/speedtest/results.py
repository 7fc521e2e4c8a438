"""What a run found, as its JSON has it."""

import msgspec

from nixl_connector.tools.speedtest.cells import Cell

FORMAT_VERSION = 1


class CpuTime(msgspec.Struct, frozen=True):
    """Of one side's threads, as the mean for a hand-off."""

    agent_s: float
    control_s: float


class Row(msgspec.Struct, frozen=True):
    cell: Cell
    nbytes: int
    paths_taken: list[str]
    ours_s: list[float]  # One for each run, as in the next two.
    raw_s: list[float]
    per_block_s: list[float]
    per_block_descriptors: int  # In the last run.
    source_cpu: CpuTime
    target_cpu: CpuTime
    batched_copies: bool = False  # Whether the connector switched them on for this link.


class Results(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    passed: bool = False  # Every cell has run, and all its bytes were right.
    error: str = ""  # Why the run ended early.
    seconds: float = 0.0
    setting: dict[str, dict[str, str]] = {}  # Of the source and of the target.
    constants: dict[str, float] = {}
    rows: list[Row] = []
