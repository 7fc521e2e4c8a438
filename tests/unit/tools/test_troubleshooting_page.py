"""The troubleshooting page, held to the code."""

import ast
import re
from pathlib import Path

import pytest

from nixl_connector.fallbacks import Reason

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/troubleshooting.md").read_text()
MODULES = [ast.parse(file.read_text()) for file in (ROOT / "nixl_connector").rglob("*.py")]


def first_cells(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| (`[^|]*)\|", section, re.MULTILINE)))


QUOTED = first_cells("The engine does not start") + first_cells("Other signs")


def texts(tree):
    """The string literals, but for docstrings."""
    docstrings = [node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)]
    constants = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings]
    return [node.value for node in constants if isinstance(node.value, str)]


def calls(tree, name):
    found = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in found if ast.unparse(call.func).rpartition(".")[2] == name]


def message(call, function):
    """The literals in a call, with those that the function assigns to the variables in it."""
    names = {node.id for node in ast.walk(call) if isinstance(node, ast.Name)}
    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
    parts = [call, *(node for node in assignments if ast.unparse(node.targets[0]) in names)]
    return " ".join(text for part in parts for text in texts(part))


def start_up_errors(module):
    """Each SetupError's message. If one has no literal, every sentence in its module may be the message."""
    for function in ast.walk(module):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            for call in calls(function, "SetupError"):
                if literal := message(call, function):
                    yield literal
                else:
                    sentences = [text for text in texts(module) if " " in text and text.endswith(".")]
                    yield from sentences or [ast.unparse(call)]


def without_a_row(*modules):
    errors = [error for module in modules for error in start_up_errors(module)]
    return [error for error in errors if not any(text in error for text in QUOTED)]


def test_every_reason_has_a_row():
    assert first_cells("A request got no KV") == list(Reason)


def test_every_quoted_message_exists():
    everything = "\n".join(text for module in MODULES for text in texts(module))
    assert len(QUOTED) > 30 and [text for text in QUOTED if text not in everything] == []


def test_every_start_up_error_has_a_row():
    assert without_a_row(*MODULES) == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("def f(): raise errors.SetupError('A new error.')", "A new error."),
        ("def f():\n why = 'A new error.'\n raise SetupError(why)", "A new error."),
        ("T = ['Cannot listen on it.', 'A new error.']\ndef f(i): raise SetupError(T[i])", "A new error."),
        ("def f(): raise SetupError(elsewhere.WHY)", "SetupError(elsewhere.WHY)"),
    ],
    ids=["literal", "variable", "table", "unreadable"],
)
def test_an_error_without_a_row_is_noticed(source, found):
    assert without_a_row(ast.parse(source)) == [found]


def test_every_check_has_a_row():
    names = [call.args[0] for module in MODULES for call in calls(module, "Finding")]
    checks = {name.value for name in names if isinstance(name, ast.Constant)}
    assert len(checks) > 10 and checks <= set(first_cells("Doctor"))
