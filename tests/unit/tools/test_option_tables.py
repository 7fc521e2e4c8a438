"""The manual's option tables, held to the parsers."""

import argparse
import re
from pathlib import Path

import pytest

from nixl_connector.tools import route
from nixl_connector.tools.conformance import command as conformance
from nixl_connector.tools.doctor import command as doctor
from nixl_connector.tools.speedtest import command as speedtest
from nixl_connector.tools.up import command as up


@pytest.mark.parametrize(
    ("command", "page"),
    [
        (route, "router.md"),
        (up, "deployment.md"),
        (conformance, "conformance.md"),
        (doctor, "troubleshooting.md"),
        (speedtest, "speedtest.md"),
    ],
)
def test_the_table_lists_exactly_the_options(command, page):
    parser = argparse.ArgumentParser(add_help=False)
    command.add_arguments(parser)
    text = (Path(__file__).parents[3] / "docs" / page).read_text()
    first_cells = " ".join(re.findall(r"^\| (`--[^|]*)\|", text, re.MULTILINE))
    assert set(re.findall(r"--[\w-]+", first_cells)) == set(re.findall(r"--[\w-]+", parser.format_usage()))
