"""What a run found: as JSON, and as a matrix."""

from collections.abc import Iterator

import msgspec
from rich import box
from rich.table import Table
from rich.text import Text

from nixl_connector.log import printable
from nixl_connector.tools.conformance.cases import SECTIONS

FORMAT_VERSION = 1
MAX_LISTED_FAILURES = 20


class Verdict(msgspec.Struct, frozen=True):
    section: str
    case: str
    path: str
    passed: bool
    received_bytes: int = 0
    problem: str = ""


class Results(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    passed: bool = False  # Every chosen case has run, and passed.
    error: str = ""  # Why the run ended early.
    seconds: float = 0.0
    setting: dict[str, str] = {}
    cases: list[Verdict] = []

    def json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"

    def matrix(self) -> Table:
        paths = list(dict.fromkeys(verdict.path for verdict in self.cases))
        table = Table("section", "", *paths, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
        for section in dict.fromkeys(verdict.section for verdict in self.cases):
            table.add_row(section, SECTIONS[section].title, *(self._cell(section, path) for path in paths))
        return table

    def summary(self) -> Iterator[str]:
        failures = [verdict for verdict in self.cases if not verdict.passed]
        for verdict in failures[:MAX_LISTED_FAILURES]:
            problem = printable(verdict.problem)
            yield f"FAILED {verdict.section}, {verdict.path} path, {verdict.case}: {problem}"
        if len(failures) > MAX_LISTED_FAILURES:
            yield f"... and {len(failures) - MAX_LISTED_FAILURES} more."
        if self.setting:  # Empty if the sender was lost at once.
            yield f"From {self.setting['sender_device_name']} to {self.setting['receiver_device_name']}."
        mib = sum(verdict.received_bytes for verdict in self.cases) / 2**20
        counts = f"{len(self.cases) - len(failures)} of {len(self.cases)} cases passed"
        word = "PASS" if self.passed else "FAIL"
        yield f"{word}: {counts}, {mib:.0f} MiB checked, in {self.seconds:.0f} s."

    def _cell(self, section: str, path: str) -> Text:
        passes = [v.passed for v in self.cases if (v.section, v.path) == (section, path)]
        if all(passes):
            return Text(f"{len(passes)} ok" if passes else "-", style="green")
        return Text(f"{passes.count(False)} FAIL", style="bold red")
