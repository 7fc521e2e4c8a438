"""The fleet section's options, and the replay that they ask for."""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from nixl_connector.errors import CommandError
from nixl_connector.tools.arguments import whole_number
from nixl_connector.tools.bench.engines import model
from nixl_connector.tools.bench.fleet import trace
from nixl_connector.values import MIB

PREFILL_ENGINES = 3
BLOCK_TOKENS = 32  # The least that vLLM takes on CPU.
KV_HEADS = 1  # Fewer than in the engines section, so that every cache can keep a whole replay.
TOKEN_BYTES = model.KV_BYTES // model.PROMPT_TOKENS * KV_HEADS // model.HEADS
FRESH_PROMPT_TOKENS = 512  # Of the prompts that warm the engines up, and of those that miss.
ENGINE_BYTES = 2048 * MIB  # About what an engine on CPU takes beside its cache.

DEFAULT_REQUESTS, MAX_REQUESTS = 200, 20_000
DEFAULT_ID_TOKENS = {"cpu": 32, "cuda": trace.TRACE_ID_TOKENS}
MAX_TRACE_BYTES = 64 * MIB
MAX_REPLAY_TOKENS = 2**25
_FORMAT = (
    'Give a file with one request on each line, as in Mooncake\'s: {"input_length": 600, "hash_ids": [0, 1]}'
)
_LOWER = "Lower --requests or --id-tokens."


@dataclass(frozen=True)
class FleetPlan:
    requests: list[trace.Request]
    trace_reuse: float  # Of the whole trace.
    id_tokens: int
    clients: int

    def prompts(self, salt: str) -> list[list[int]]:
        return [trace.prompt(request, self.id_tokens, model.VOCAB_SIZE, salt) for request in self.requests]

    @cached_property
    def max_tokens(self) -> int:
        """The longest request that an engine gets, with room for its answer."""
        longest = max(request.tokens(self.id_tokens) for request in self.requests)
        return max(longest, FRESH_PROMPT_TOKENS) + BLOCK_TOKENS

    @cached_property
    def cache_bytes(self) -> int:
        """Enough for one engine to keep a whole replay beside the requests in flight.

        An earlier replay needs no room, since the oldest blocks are evicted first.
        """
        kept = trace.fewest_tokens(self.prompts(""), BLOCK_TOKENS) + len(self.requests) * BLOCK_TOKENS
        return (kept + (self.clients + 1) * self.max_tokens) * TOKEN_BYTES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the fleet section (its clients are the first of --concurrency)"
    ).add_argument
    add("--trace", type=Path, metavar="FILE", help="requests to replay, in Mooncake's format")
    add(
        "--requests",
        type=whole_number(1, MAX_REQUESTS),
        metavar="N",
        help=f"most requests to replay, in whole conversations (default: {DEFAULT_REQUESTS})",
    )
    defaults = ", ".join(f"{tokens} on {device}" for device, tokens in DEFAULT_ID_TOKENS.items())
    add(
        "--id-tokens",
        type=whole_number(BLOCK_TOKENS, trace.TRACE_ID_TOKENS),
        metavar="N",
        help=f"tokens that stand for each id of the trace (default: {defaults})",
    )


def refuse_options(args: argparse.Namespace) -> None:
    """For a run without the section."""
    for name in ("trace", "requests", "id_tokens"):
        if getattr(args, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise CommandError(f"{flag} is for the fleet section. Run it with --sections fleet --trace FILE.")


def make_plan(args: argparse.Namespace, clients: int) -> FleetPlan:
    if args.trace is None:
        raise CommandError(f"the fleet section needs --trace FILE. {_FORMAT}")
    if args.peer:
        raise CommandError("the fleet section runs on one host. Run it without --peer.")
    whole, count = _read(args.trace.expanduser()), args.requests or DEFAULT_REQUESTS
    if not (requests := trace.select(whole, count)):
        raise CommandError(
            f"every conversation of the trace has more requests than {count}. Raise --requests."
        )
    plan = FleetPlan(requests, trace.reuse(whole), args.id_tokens or DEFAULT_ID_TOKENS[args.device], clients)
    if (tokens := sum(request.tokens(plan.id_tokens) for request in requests)) > MAX_REPLAY_TOKENS:
        raise CommandError(
            f"the replay has {tokens:,} tokens, and the limit is {MAX_REPLAY_TOKENS:,}. {_LOWER}"
        )
    if args.device == "cpu":
        _check_memory(plan)
    return plan


def _read(path: Path) -> list[trace.Request]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_TRACE_BYTES + 1)
    except OSError as error:
        raise CommandError(f"cannot read the trace {path}: {error.strerror}. Check --trace.") from None
    if len(text) > MAX_TRACE_BYTES:
        raise CommandError(
            f"the trace {path} is larger than {MAX_TRACE_BYTES // MIB} MiB. Give its first lines (head -n)."
        )
    try:
        return trace.parse(text)
    except ValueError as error:
        raise CommandError(f"cannot use the trace {path}: {error}. {_FORMAT}") from None


def _check_memory(plan: FleetPlan) -> None:
    needed_bytes = 2 * (PREFILL_ENGINES + 1) * (plan.cache_bytes + ENGINE_BYTES)
    if needed_bytes > (free_bytes := psutil.virtual_memory().available):
        raise CommandError(
            f"engines whose caches keep the whole replay take {needed_bytes / 2**30:.1f} GiB, and "
            f"{free_bytes / 2**30:.1f} GiB are free. {_LOWER}"
        )
