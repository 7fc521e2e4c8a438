"""One owner for each piece of state: records change themselves, by their tables."""

import ast
from pathlib import Path

import pytest

from nixl_connector import handoff
from nixl_connector.handoff.control.asks import ASK_MOVES
from nixl_connector.handoff.control.holds import HOLD_MOVES, Hold, HoldPhase
from nixl_connector.handoff.control.leases import LEASE_MOVES
from nixl_connector.handoff.control.remote_sources import SOURCE_MOVES
from nixl_connector.handoff.control.remote_targets import TARGET_MOVES
from nixl_connector.handoff.names import name_of
from nixl_connector.handoff.phases import IllegalMove
from nixl_connector.handoff.scheduler.recv_set import RECV_MOVES
from tests.unit.handoff.controllers import PROMPT

TABLES = (HOLD_MOVES, LEASE_MOVES, TARGET_MOVES, ASK_MOVES, SOURCE_MOVES, RECV_MOVES)
MUTATORS = {"add", "append", "clear", "discard", "extend", "pop", "popleft", "remove", "setdefault", "update"}


def foreign_writes(source):
    """The statements that change a field of any object but `self`, or set a phase without `move`."""
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign([ast.Attribute(_, "phase")], value) if not ast.unparse(value).startswith("move("):
                found.append(node)
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                found += [node] * is_anothers_field(node)
            case ast.Call(ast.Attribute(changed, method)) if method in MUTATORS:
                # `Stats.add` is that object's own method, and not a container's.
                found += [node] * (is_anothers_field(changed) and not ast.unparse(changed).endswith("stats"))
    return [ast.unparse(node) for node in found]


def is_anothers_field(node):
    while isinstance(node, ast.Subscript):
        node = node.value
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"


def test_no_object_writes_anothers_fields():
    files = Path(handoff.__file__).parent.rglob("*.py")
    assert [(file.name, write) for file in files for write in foreign_writes(file.read_text())] == []


@pytest.mark.parametrize(
    "statement",
    [
        "lease.writes += 1",
        "self.hold.tokens, self.tokens = 1, 2",
        "del target.leases[ask]",
        "hold.leases.add(1)",
        "self.phase = HoldPhase.FINISHED",
    ],
)
def test_such_a_write_is_found(statement):
    assert len(foreign_writes(statement)) == 1


@pytest.mark.parametrize("table", TABLES, ids=lambda table: type(next(iter(table))).__name__)
def test_a_table_has_every_phase_and_can_reach_each(table):
    first, *others = type(next(iter(table)))
    assert list(table) == [first, *others]
    assert set(others) <= {to for phase, moves in table.items() for to in moves if to is not phase}


def test_a_move_that_is_not_in_the_table_is_refused():
    hold = Hold("h", (name_of(PROMPT),), 128)
    with pytest.raises(IllegalMove, match=r"HoldPhase\.QUEUED cannot become HoldPhase\.FINISHED"):
        hold.keep(30, 0, is_optional=False)
    assert hold.phase is HoldPhase.QUEUED and not hold.is_unleased
