"""The troubleshooting page, held to the code."""

import ast
import re
from pathlib import Path

from nixl_connector.fallbacks import Reason

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/troubleshooting.md").read_text()
NODES = [
    node for file in (ROOT / "nixl_connector").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
]


def first_cells(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| (`[^|]*)\|", section, re.MULTILINE)))


def texts(nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def calls(name):
    return [node for node in NODES if isinstance(node, ast.Call) and getattr(node.func, "id", "") == name]


def test_every_reason_has_a_row():
    assert first_cells("A request got no KV") == list(Reason)


def test_every_quoted_message_exists():
    everything = "\n".join(texts(NODES))
    quoted = first_cells("The engine does not start") + first_cells("Other signs")
    assert len(quoted) > 30 and [text for text in quoted if text not in everything] == []


def test_every_start_up_error_has_a_row():
    quoted, missing = first_cells("The engine does not start"), []
    for call in calls("SetupError"):
        message = " ".join(texts(ast.walk(call)))
        is_its_own = message and "{problem}. " not in ast.unparse(call)
        if is_its_own and not any(text in message for text in quoted):
            missing.append(message)
    assert not missing


def test_every_check_has_a_row():
    checks = {call.args[0].value for call in calls("Finding") if isinstance(call.args[0], ast.Constant)}
    assert len(checks) > 10 and checks <= set(first_cells("Doctor"))
