"""The order of a fleet's checks, and their limits."""

import asyncio
import time
from collections.abc import Iterator, Sequence

from nixl_connector.tools.doctor.findings import Finding, Status
from nixl_connector.tools.doctor.fleet import api, engines, settings
from nixl_connector.tools.doctor.fleet.engines import Engine
from nixl_connector.tools.doctor.fleet.hand_off import Pair

MAX_ENGINES = MAX_PAIRS = 256  # The first is for each side, so that every engine is in some pair.
MAX_AT_ONCE = 16
PAIRS_S = 600.0  # After this long, no more pairs are begun.


def examine(prefill: Sequence[str], decode: Sequence[str], key: str) -> Iterator[Finding]:
    for url in prefill:
        if url in decode:
            remedy = "An engine serves one side: take it out of the other."
            yield Finding("role", Status.FAIL, f"{url} is given as --prefill and as --decode.", remedy)
    met = asyncio.run(_meet(prefill, [url for url in decode if url not in prefill], key))
    yield from (finding for _, finding in met)
    fleet = [engine for engine, _ in met if engine is not None]
    yield from settings.compare(fleet)

    every = _every_pair(
        *([engine for engine in fleet if engine.side == side] for side in ("prefill", "decode"))
    )
    possible = [pair for pair in every if settings.can_hand_off(pair.prefill, pair.decode)]
    yield from asyncio.run(_HandOffs().check(possible[:MAX_PAIRS], key))
    if barred := len(prefill) * len(decode) - len(possible):
        message = f"{barred} of {len(prefill) * len(decode)} pairs were not tried, for the faults above."
        yield Finding("hand-off", Status.NOTE, message, "Mend those, and run this again.")
    if len(possible) > MAX_PAIRS:
        message = f"Only {MAX_PAIRS} of {len(possible)} pairs were tried, spread evenly over the engines."
        yield Finding("hand-off", Status.NOTE, message, "To try the rest, give fewer engines at a time.")


def _every_pair(prefill: Sequence[Engine], decode: Sequence[Engine]) -> list[Pair]:
    """In rounds that each have every engine of both sides."""
    more, fewer = max(len(prefill), len(decode)), min(len(prefill), len(decode))
    places = [(index, (index + shift) % fewer) for shift in range(fewer) for index in range(more)]
    if len(prefill) == more:
        return [Pair(prefill[one], decode[other]) for one, other in places]
    return [Pair(prefill[other], decode[one]) for one, other in places]


async def _meet(
    prefill: Sequence[str], decode: Sequence[str], key: str
) -> list[tuple[Engine | None, Finding]]:
    turns = asyncio.Semaphore(4 * MAX_AT_ONCE)

    async def meet(side: str, url: str) -> tuple[Engine | None, Finding]:
        async with turns:
            return await engines.meet(calls, side, url)

    async with api.connect(key) as calls:
        sides = {"prefill": prefill, "decode": decode}
        return await asyncio.gather(*(meet(side, url) for side, urls in sides.items() for url in urls))


class _HandOffs:
    """Tries one pair at a time on each decode engine, so that its counters show each on its own."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(MAX_AT_ONCE)
        self._deadline = time.monotonic() + PAIRS_S
        self._silent: set[str] = set()  # Waiting for these again would only cost time.

    async def check(self, pairs: Sequence[Pair], key: str) -> list[Finding]:
        locks = {pair.decode.url: asyncio.Lock() for pair in pairs}
        async with api.connect(key) as calls:
            return await asyncio.gather(*(self._check(calls, pair, locks[pair.decode.url]) for pair in pairs))

    async def _check(self, calls: api.Api, pair: Pair, lock: asyncio.Lock) -> Finding:
        async with lock, self._turns:
            if silent := self._silent & {pair.prefill.url, pair.decode.url}:
                message = f"not tried, as {min(silent)} gave no answer in another pair."
                return pair.finding(Status.NOTE, message, "Mend that, and run this again.")
            if time.monotonic() > self._deadline:
                message = f"not tried, as the other pairs took {PAIRS_S:g} s."
                return pair.finding(Status.FAIL, message, "Give fewer engines at a time.")
            try:
                return await pair.check(calls)
            except api.Failure as failure:
                if failure.status is not None:
                    return pair.finding(Status.FAIL, f"{failure}.", "See that engine's log.")
                self._silent.add(failure.url)
                remedy = "See its log, and whether it is paused, stuck or has a long queue."
                return pair.finding(Status.FAIL, f"{failure}.", remedy)
