"""docs/internals/protocol.md, held to the code."""

import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest

from nixl_connector.handoff import wire
from nixl_connector.handoff.ticket import Ticket, write_ticket
from tests.unit.handoff.controllers import ADDRESS

ROOT = Path(__file__).parents[3]
HANDOFF = ROOT / "nixl_connector" / "handoff"
PAGE = (ROOT / "docs" / "internals" / "protocol.md").read_text()


def rows(heading):
    """Of each table whose first column has this heading."""
    tables = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    return [line.split("|")[1:-1] for line in "".join(tables).splitlines()]


def names(cell):
    return re.findall(r"`([\w.]+)`", cell)


def imported(module):
    (path,) = HANDOFF.rglob(f"{module}.py")
    return import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))


@pytest.mark.parametrize(("side", "messages"), [("target", wire.FromTarget), ("source", wire.FromSource)])
def test_every_message_is_listed_with_its_fields(side, messages):
    listed = {names(kind)[0]: ("session", *names(fields)) for kind, fields, _ in rows(f"From the {side}")}
    assert listed == {
        kind.__struct_config__.tag: kind.__struct_encode_fields__ for kind in get_args(messages)
    }


def test_every_key_of_the_ticket_is_listed():
    with_media = Ticket(ADDRESS, media=1, media_ids=("cat",))
    ticket = write_ticket(with_media, for_decode=True, engine_id="", tp_size=1, push=True)
    assert {key for keys, _ in rows("Key") for key in names(keys)} == set(ticket)


def test_the_timers_and_limits_are_the_codes():
    listed = {names(constant)[0]: float(value.replace(",", "")) for constant, value, *_ in rows("Constant")}
    assert {f"wire.{name}" for name in vars(wire) if name.startswith("MAX_")} <= set(listed)
    for constant, value in listed.items():
        module, name = constant.split(".")
        assert getattr(imported(module), name) == value, constant


def test_the_phases_are_the_codes():
    with_tables = {path.stem for path in HANDOFF.rglob("*.py") if "_MOVES = " in path.read_text()}
    listed = {names(record)[0].split(".")[0]: moves for record, _, moves in rows("Record")}
    assert set(listed) == with_tables
    for module, moves in listed.items():
        (table,) = (value for name, value in vars(imported(module)).items() if name.endswith("_MOVES"))
        found = {(start, end) for start, *ends in map(names, moves.split(";")) for end in ends}
        assert found == {(start.name, end.name) for start in table for end in table[start] if end != start}
