"""A table of the report, and how its numbers are written."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # The rest are numbers.


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2}f}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"
