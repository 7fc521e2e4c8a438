"""The fleet section's tables."""

import math
import statistics
from collections.abc import Mapping, Sequence

from nixl_connector.tools.bench.fleet.records import Fleet, Misses, Replay
from nixl_connector.tools.bench.table import Table, number, ratio


def tables(fleet: Fleet | None) -> list[Table]:
    if fleet is None or not fleet.replays:
        return []
    return [_replays(fleet), *([_misses(fleet.misses)] if fleet.misses else [])]


def _replays(fleet: Fleet) -> Table:
    first = fleet.replays[0]
    note = (
        f"Real engines. {len(first.first_token_s):,} requests, {fleet.clients} at once, with "
        f"{first.prompt_tokens:,} prompt tokens, {fleet.id_tokens} for each id. Of their ids "
        f"{fleet.reuse:.1%} are repeats, and of the whole trace's {fleet.trace_reuse:.1%}. "
        '"on Ps" and "on D" are the prompt tokens computed there, and "vs fewest" is their sum over what one '
        "unbounded cache would leave to compute. The last three are milliseconds to the first token."
    )
    header = ["router", "sharing", "on Ps", "on D", "fewest", "vs fewest", "from peers", "declined"]
    rows = [_row(replay) for replay in sorted(fleet.replays, key=lambda one: (one.router, one.sharing))]
    return Table("A trace on a fleet", note, [*header, "mean", "median", "p90"], rows, 2)


def _row(replay: Replay) -> list[str]:
    tokens, times_s = replay.tokens, replay.first_token_s
    summary_s = statistics.mean(times_s), statistics.median(times_s), _quantile(times_s, 0.9)
    return [
        replay.router,
        "on" if replay.sharing else "off",
        *(f"{count:,}" for count in (tokens.computed_on_p, tokens.computed_on_d, replay.fewest_tokens)),
        ratio(tokens.computed / replay.fewest_tokens),
        f"{tokens.from_peers:,}",
        _itemised(tokens.declined),
        *(number(1e3 * seconds) for seconds in summary_s),
    ]


def _misses(misses: Misses) -> Table:
    note = (
        f"Median milliseconds to the first token of {len(misses.alone_s)} never-seen prompts of "
        f"{misses.prompt_tokens} tokens. Each goes straight to a P of the idle fleet and to one that does "
        'not share. "added" is the median difference within a pair, and the quartiles are of the same.'
    )
    added_s = [on - off for on, off in zip(misses.sharing_s, misses.alone_s, strict=True)]
    medians_s = map(statistics.median, (misses.alone_s, misses.sharing_s, added_s))
    figures_s = [*medians_s, _quantile(added_s, 0.25), _quantile(added_s, 0.75)]
    row = [_itemised(misses.lookups), *(number(1e3 * seconds) for seconds in figures_s)]
    header = ["lookups", "sharing off", "sharing on", "added", "lower quartile", "upper quartile"]
    return Table("What a miss costs", note, header, [row])


def _quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _itemised(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())) or "0"
