"""The commands that the pages for operators give, held to the parsers."""

import re
import shlex

import pytest

from nixl_connector import cli
from tests.support.installs import ROOT


@pytest.mark.parametrize("page", ["deployment.md", "kubernetes.md", "rdma.md", "runbook.md"])
def test_our_commands_parse(page):
    blocks = "".join((ROOT / "docs" / page).read_text().split("```")[1::2])
    commands = re.findall(
        rf"(?:^|run |-- )nixl-connector ((?:{'|'.join(cli.COMMANDS)})\b.*)", blocks, re.MULTILINE
    )
    assert commands
    for command in commands:
        cli.parse(shlex.split(command, comments=True))
