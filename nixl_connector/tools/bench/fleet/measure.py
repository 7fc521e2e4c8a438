"""Replays the trace behind each router, and times prompts that no peer has."""

import http.client
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from nixl_connector.errors import CommandError
from nixl_connector.tools.bench.engines import model
from nixl_connector.tools.bench.engines.answers import LOGPROB_TOLERANCE
from nixl_connector.tools.bench.engines.deployment import Json, complete
from nixl_connector.tools.bench.fleet import checks, trace
from nixl_connector.tools.bench.fleet.deployment import Deployment, counts_between, deploy, rises
from nixl_connector.tools.bench.fleet.plan import (
    BLOCK_TOKENS,
    FRESH_PROMPT_TOKENS,
    KV_HEADS,
    PREFILL_ENGINES,
    FleetPlan,
)
from nixl_connector.tools.bench.fleet.records import Fleet, Misses, Replay
from nixl_connector.tools.process import Server
from nixl_connector.tools.rpc import RemoteError

WARM_UP_ROUNDS = 3
MISS_PAIRS = 100  # For each P.
TURN_REQUESTS = 4  # For each client.

_Timed = tuple[float, Json]


class Measurements:
    """The two fleets take short turns, since a host's speed drifts by more than sharing saves."""

    def __init__(self, plan: FleetPlan, device: str, output: Path) -> None:
        self._plan, self._device, self._logs = plan, device, output.resolve() / "fleet"
        self._random = random.Random(0)
        self.found = Fleet(plan.id_tokens, plan.clients, trace.reuse(plan.requests), plan.trace_reuse)

    def run(self) -> None:
        try:
            with tempfile.TemporaryDirectory() as folder:
                model.build(Path(folder), self._device, KV_HEADS, self._plan.max_tokens)
                with deploy(self._plan, Path(folder), self._device, self._logs) as (off, on):
                    on.wait_for_peers()
                    for router in on.routers:
                        self.found.replays += self._replay(router, off, on)
                    self.found.misses = self._misses(off, on)
        except CommandError as error:
            raise RemoteError(str(error)) from None
        except (OSError, http.client.HTTPException) as error:
            raise RemoteError(f"{error}. The logs are in {self._logs}") from None

    def _replay(self, router: str, *fleets: Deployment) -> list[Replay]:
        servers, clients = [fleet.routers[router] for fleet in fleets], self._plan.clients
        # The warm-up pays for handshakes, and shows each P how fast it computes.
        _in_turns(servers, self._fresh_prompts(WARM_UP_ROUNDS * PREFILL_ENGINES))
        prompts, before = self._plan.prompts(salt=router), [fleet.pages() for fleet in fleets]
        timed = _in_turns(servers, prompts, clients, TURN_REQUESTS * clients)
        fewest_tokens = trace.fewest_tokens(prompts, BLOCK_TOKENS)
        off, on = (
            Replay(
                router,
                sharing,
                prompt_tokens=sum(map(len, prompts)),
                fewest_tokens=fewest_tokens,
                tokens=counts_between(pages, fleet.pages()),
                first_token_s=[elapsed_s for elapsed_s, _ in own],
            )
            for sharing, fleet, pages, own in zip((False, True), fleets, before, timed, strict=True)
        )
        expected, answers = ([answer for _, answer in own] for own in timed)
        checks.check_answers(router, answers, expected, LOGPROB_TOLERANCE[self._device])
        checks.check_handed_off(off)
        checks.check_handed_off(on)
        checks.check_shared(on, off)
        return [off, on]

    def _misses(self, off: Deployment, on: Deployment) -> Misses:
        """Every P takes part, since two processes can differ in speed by as much as a miss costs."""
        alone_s: list[float] = []
        sharing_s: list[float] = []
        before, count = on.pages(), min(MISS_PAIRS, len(self._plan.requests))
        for pair in zip(off.prefillers, on.prefillers, strict=True):
            alone, sharing = _in_turns(list(pair), self._fresh_prompts(count))
            alone_s += [elapsed_s for elapsed_s, _ in alone]
            sharing_s += [elapsed_s for elapsed_s, _ in sharing]
        lookups = rises(before, on.pages(), "vllm:nixl_prefix_lookups_total", "result")
        return Misses(FRESH_PROMPT_TOKENS, sharing_s, alone_s, lookups)

    def _fresh_prompts(self, count: int) -> list[list[int]]:
        return [self._random.choices(range(model.VOCAB_SIZE), k=FRESH_PROMPT_TOKENS) for _ in range(count)]


def _in_turns(
    servers: list[Server], prompts: list[list[int]], clients: int = 1, turn_requests: int = 1
) -> list[list[_Timed]]:
    """Sends all the prompts to each server, and never to two at once."""
    timed: list[list[_Timed]] = [[] for _ in servers]
    turns = list(zip(servers, timed, strict=True))
    with ThreadPoolExecutor(clients) as pool:
        for first in range(0, len(prompts), turn_requests):
            for server, own in turns:
                own += pool.map(partial(_timed, server), prompts[first : first + turn_requests])
            turns.reverse()  # So that neither gains by its place.
    return timed


def _timed(server: Server, prompt: list[int]) -> _Timed:
    """The answer has one token, so its time is the time to the first."""
    started = time.perf_counter()
    answer = complete(server, prompt)
    return time.perf_counter() - started, answer
