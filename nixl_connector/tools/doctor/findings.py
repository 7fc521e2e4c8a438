"""The result of one of doctor's checks, and how it is printed."""

from collections.abc import Sequence
from enum import StrEnum

import msgspec
from rich.table import Table
from rich.text import Text

from nixl_connector.log import printable

FORMAT_VERSION = 1


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"  # As designed, but it may not be what was wanted.
    WARN = "warn"  # Hand-offs work, but slowly or at risk.
    FAIL = "fail"


class Finding(msgspec.Struct, frozen=True):
    check: str
    status: Status
    message: str
    remedy: str = ""
    data: dict[str, str | float] = {}

    def __post_init__(self) -> None:
        assert self.remedy or self.status is Status.OK, "a finding comes with its remedy"


def from_error(check: str, error: object, remedy: str, status: Status = Status.FAIL) -> Finding:
    """Turns an error into a finding. Any text after its first sentence replaces `remedy`."""
    message, _, own_remedy = str(error).partition(". ")
    return Finding(check, status, message.removesuffix(".") + ".", own_remedy or remedy)


def is_healthy(findings: Sequence[Finding]) -> bool:
    return all(finding.status is not Status.FAIL for finding in findings)


def as_json(findings: Sequence[Finding]) -> str:
    report = {"format_version": FORMAT_VERSION, "healthy": is_healthy(findings), "findings": findings}
    return msgspec.json.format(msgspec.json.encode(report), indent=1).decode()


def as_row(finding: Finding) -> Table:
    colour = {Status.OK: "green", Status.NOTE: "cyan", Status.WARN: "yellow", Status.FAIL: "bold red"}
    row = Table.grid(padding=(0, 2, 0, 0))
    row.add_column(overflow="fold")
    row.add_column(overflow="fold")
    label = Text.assemble((f"{finding.status:<6}", colour[finding.status]), f"{finding.check:<13}")
    row.add_row(label, Text(printable(finding.message)))  # It may quote a peer.
    if finding.remedy:
        row.add_row("", Text(printable(f"-> {finding.remedy}")))
    return row
