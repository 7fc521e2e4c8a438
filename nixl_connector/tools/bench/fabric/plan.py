"""The section's options, and the links and cells that they select."""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from nixl_connector.errors import CommandError
from nixl_connector.tools.arguments import argument, list_of, one_of
from nixl_connector.tools.bench.cells import CONCURRENCY, PLACEMENTS
from nixl_connector.tools.bench.fabric.cells import MAX_WAVE_TOKENS, SHAPES, TOKENS, FabricCell
from nixl_connector.tools.bench.fabric.constants import (
    FACTORS,
    MAIN_PRESET,
    PRESETS,
    VARIABLE,
    changed,
    read_assignment,
)
from nixl_connector.tools.bench.fabric.records import Link

EVERY_CONSTANT = "all"
# Large waves take most of a run's time, so a plain run has only these: on the main preset, and elsewhere.
PLAIN_MAIN_WAVE_TOKENS, PLAIN_WAVE_TOKENS = 131_072, 8192


FabricPlan = dict[Link, list[FabricCell]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "the fabric section, which is a model",
        "It also follows --contenders, --tokens, --blocks and --concurrency. Its defaults are 256, 8k and "
        "32k tokens, and 1 and 16 at once; without --all, the largest waves are left out.",
    )
    for name, read, described in (
        ("presets", one_of(PRESETS), f"{', '.join(PRESETS)} (default: all)"),
        ("shapes", one_of(SHAPES), f"{', '.join(SHAPES)} (default: all)"),
        ("constants", argument(read_assignment), "NAME=VALUE, in place of a preset's; the report lists them"),
        ("vary", one_of([*VARIABLE, EVERY_CONSTANT]), "constants to halve and double in turn, or all"),
    ):
        group.add_argument(f"--{name}", type=list_of(read), action="extend", metavar="LIST", help=described)


def refuse_options(args: argparse.Namespace) -> None:
    """For a run without this section, which would ignore them."""
    for name in "presets", "shapes", "constants", "vary":
        if getattr(args, name):
            raise CommandError(f"--{name} is an option of the fabric section. Add --sections fabric.")


def make_plan(args: argparse.Namespace) -> FabricPlan:
    def chosen(name: str, default: Sequence[Any] | Mapping[str, Any]) -> list[Any]:
        return list(dict.fromkeys(getattr(args, name) or default))

    axes = (
        chosen("shapes", SHAPES),
        chosen("tokens", TOKENS),
        chosen("concurrency", CONCURRENCY),
        chosen("blocks", PLACEMENTS),
    )
    cells = []
    for shape, tokens, concurrency, blocks in itertools.product(*axes):
        if tokens * concurrency > MAX_WAVE_TOKENS:
            raise CommandError(
                f"{concurrency} x {tokens} tokens are more than the model's {MAX_WAVE_TOKENS} at once. "
                "Lower --tokens or --concurrency."
            )
        cells.append(FabricCell(shape, tokens, concurrency, blocks))
        if (tokens, concurrency, blocks) == (TOKENS[0], 1, "scattered"):
            cells.append(FabricCell(shape, tokens, decoding=True))

    links, varied = [], chosen("vary", ())
    for preset in chosen("presets", PRESETS):
        constants = changed(PRESETS[preset], dict(args.constants or ()))
        if constants.scheduler_python_ms + constants.model_python_ms > constants.step_ms:
            raise CommandError(
                "scheduler_python_ms and model_python_ms come to more than a step. Raise step_ms."
            )
        links.append(Link(preset, constants))
        for name, factor in itertools.product(VARIABLE if EVERY_CONSTANT in varied else varied, FACTORS):
            scaled = changed(constants, {name: getattr(constants, name) * factor})
            links.append(Link(preset, scaled, name, factor))
    if args.all or args.tokens or args.concurrency:
        return dict.fromkeys(links, cells)

    def plain_cells(link: Link) -> list[FabricCell]:
        limit = PLAIN_MAIN_WAVE_TOKENS if link.preset == MAIN_PRESET and not varied else PLAIN_WAVE_TOKENS
        return [cell for cell in cells if cell.tokens * cell.concurrency <= limit]

    return {link: plain_cells(link) for link in links}
