"""The entry point, and values as people type them."""

import argparse
import importlib.metadata
import shlex
import subprocess
import sys

import pytest

from nixl_connector import cli
from nixl_connector.tools import arguments


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"nixl-connector {importlib.metadata.version('nixl-connector')}\n"


def test_no_command_shows_the_commands(capsys):
    assert cli.main([]) == 2
    shown = capsys.readouterr().err
    assert all(name in shown for name in cli.COMMANDS)


@pytest.mark.slow
@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_ends_in_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    lines = capsys.readouterr().out.partition("examples:")[2].replace("\\\n", "").splitlines()
    commands = [line.strip().partition("  ")[0] for line in lines]  # A remark may follow.
    examples = [shlex.split(line, comments=True) for line in commands if f"nixl-connector {name}" in line]
    assert examples
    for words in examples:
        words = words[words.index("nixl-connector") + 1 :]
        end = next((index for index, word in enumerate(words) if word in ("|", ">", "&")), len(words))
        assert callable(cli.parse(words[:end]).run)


@pytest.mark.slow
def test_up_and_route_import_nothing_heavy():
    code = "import sys, nixl_connector.tools.up.command, nixl_connector.tools.route; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "vllm", "nixl"} & set(imported.split())


@pytest.mark.parametrize(
    ("text", "urls"),
    [
        ("http://p1:8100", ["http://p1:8100"]),
        (" HTTP://P1:8100/ ", ["http://p1:8100"]),
        ("p1:8100/v1/", ["http://p1:8100"]),
        ("8100", ["http://127.0.0.1:8100"]),
        ("[::1]:8100", ["http://[::1]:8100"]),
        ("https://gateway/pool-a/", ["https://gateway/pool-a"]),
        ("p1:8100, p2:8100,", ["http://p1:8100", "http://p2:8100"]),
    ],
)
def test_urls_as_people_type_them(text, urls):
    assert arguments.server_urls(text) == urls


@pytest.mark.parametrize("text", ["", "p1:port", "p1:99999", "tcp://p1:5600", "http://", "me:pw@p1", "p1 p2"])
def test_what_is_no_url_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        arguments.server_urls(text)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("10.0.0.1:5600", "10.0.0.1:5600"),
        (" tcp://Prefill-0.svc:5600/ ", "prefill-0.svc:5600"),
        ("[FD00:0::1]:5600", "[fd00::1]:5600"),
        ("localhost:5600", "127.0.0.1:5600"),
        ("5600", "127.0.0.1:5600"),
        (":5600", "127.0.0.1:5600"),
    ],
)
def test_addresses_as_people_type_them(typed, meant):
    assert str(arguments.address(typed)) == meant


@pytest.mark.parametrize("typed", ["", "host", "10.0.0.1", "host:0", "host:65536", "fd00::1", "a;b:5600"])
def test_what_is_no_address_is_refused_with_an_example(typed):
    with pytest.raises(argparse.ArgumentTypeError, match="HOST:PORT, such as"):
        arguments.address(typed)
