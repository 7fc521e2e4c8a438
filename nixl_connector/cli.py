"""The `nixl-connector` command: picks a subcommand and imports only that one.

A subcommand is a module with `EXAMPLES` (text for the end of its help),
`add_arguments(parser)` and `run(args) -> exit status`. It raises `CommandError` for
whatever the user can put right. It may have `prepare(words) -> words`, to rewrite what
argparse would misread, and an `UNKNOWN_OPTION_HINT`.
"""

import argparse
import importlib
import importlib.metadata
import shlex
import sys
from collections.abc import Sequence
from types import ModuleType

from nixl_connector.errors import CommandError

# Name: (module under nixl_connector.tools, summary).
COMMANDS = {
    "up": ("up.command", "start prefill and decode engines with a router in front"),
    "route": ("route", "serve the OpenAI API in front of prefill and decode engines"),
    "doctor": ("doctor.command", "find out why a link or a fleet is slow or broken"),
    "conformance": ("conformance.command", "check every cache shape byte for byte over real NIXL"),
    "bench": ("bench.command", "measure this connector beside the ones built into vLLM"),
    "speedtest": ("speedtest.command", "time a hand-off beside plain NIXL writes, with no vLLM"),
}

EXAMPLES = """\
  nixl-connector up HuggingFaceTB/SmolLM2-135M-Instruct
  nixl-connector route --prefill p1:8100 --decode d1:8200
  nixl-connector COMMAND --help
"""

EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words:
        build_parser(chosen=None).print_help(sys.stderr)
        return 2
    args = parse(words)
    try:
        status: int = args.run(args)
    except CommandError as error:
        print(f"nixl-connector {words[0]}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return status


def parse(words: Sequence[str]) -> argparse.Namespace:
    command = _import_command(words[0]) if words[0] in COMMANDS else None
    parser = build_parser(chosen=words[0])
    args, unknown = parser.parse_known_args(getattr(command, "prepare", list)(words))
    if unknown:
        hint = getattr(command, "UNKNOWN_OPTION_HINT", f"See `{parser.prog} {words[0]} --help`.")
        parser.exit(2, f"{parser.prog} {words[0]}: error: unknown arguments: {shlex.join(unknown)}. {hint}\n")
    return args


def build_parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only `chosen` gets its options, since some commands take seconds to import."""
    parser = argparse.ArgumentParser(
        prog="nixl-connector",
        description="Disaggregated prefill and decode for vLLM, over NIXL.",
        epilog=f"examples:\n{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {importlib.metadata.version('nixl-connector')}"
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # Or every prefix of a flag would be public surface.
        )
        if name == chosen:
            module = _import_command(name)
            module.add_arguments(subparser)
            subparser.epilog = f"examples:\n{module.EXAMPLES}"
            subparser.set_defaults(run=module.run)
    return parser


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f"nixl_connector.tools.{COMMANDS[name][0]}")
