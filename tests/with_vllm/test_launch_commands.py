"""The `vllm` commands of the manifest and of the manual, held to vLLM's own parsers."""

import re
import shlex

import pytest

from tests.support import manifest
from tests.support.installs import ROOT, run

pytestmark = pytest.mark.slow


def parse(add_arguments, words):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    add_arguments(parser)
    return parser.parse_args(words)


@pytest.mark.parametrize(("side", "role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_the_engines_of_the_manifest_recompute_a_miss_and_drain(side, role):
    from vllm.entrypoints.cli.serve import make_arg_parser

    words = manifest.command(side)
    args = parse(make_arg_parser, words[2:])
    config = args.kv_transfer_config
    assert words[:2] == ["vllm", "serve"] and args.shutdown_timeout > 0
    assert (config.kv_connector_module_path, config.kv_role) == ("nixl_connector", role)
    assert config.kv_load_failure_policy == "recompute"


def test_the_benchmarks_of_the_sizing_page_parse_and_never_repeat_their_prompts():
    from vllm.benchmarks.serve import add_cli_args

    page = (ROOT / "docs/sizing.md").read_text()
    (function,) = re.findall(r"^bench\(\) .*?^}", page, re.MULTILINE | re.DOTALL)
    calls = re.findall(r"^ *bench http.*", page, re.MULTILINE)
    script = "\n".join(['vllm() { echo "$@"; }', "RANDOM=1", function, *calls])
    commands = [shlex.split(line) for line in run("bash", "-c", script).splitlines()]
    assert len({parse(add_cli_args, words[2:]).seed for words in commands}) == len(calls) > 1
