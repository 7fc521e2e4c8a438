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
MISS_PAIRS = 100


class Measurements:
    """Run with sharing off first: its answers are what those with sharing on are held to."""

    def __init__(self, plan: FleetPlan, device: str, output: Path) -> None:
        self._plan, self._device, self._output = plan, device, output
        self._off: dict[str, tuple[Replay, list[Json]]] = {}
        self._random = random.Random(0)
        self.found = Fleet(plan.id_tokens, plan.clients, trace.reuse(plan.requests), plan.trace_reuse)

    def run(self, sharing: bool) -> None:
        if sharing and not self._off:
            raise RemoteError("there are no answers with sharing off to compare with")
        logs = self._output.resolve() / f"fleet-sharing-{'on' if sharing else 'off'}"
        try:
            with tempfile.TemporaryDirectory() as folder:
                model.build(Path(folder), self._device, KV_HEADS, self._plan.max_tokens)
                with deploy(self._plan, sharing, Path(folder), self._device, logs) as fleet:
                    self._with_sharing(fleet) if sharing else self._without_sharing(fleet)
        except CommandError as error:
            raise RemoteError(str(error)) from None
        except (OSError, http.client.HTTPException) as error:
            raise RemoteError(f"{error}. The logs are in {logs}") from None

    def _without_sharing(self, fleet: Deployment) -> None:
        for router in fleet.routers:
            replay, _ = self._off[router] = self._replay(fleet, router, sharing=False)
            self.found.replays.append(replay)

    def _with_sharing(self, fleet: Deployment) -> None:
        fleet.wait_for_peers()
        for router, (off, expected) in self._off.items():
            on, answers = self._replay(fleet, router, sharing=True)
            checks.check_answers(router, answers, expected, LOGPROB_TOLERANCE[self._device])
            checks.check_shared(on, off)
            self.found.replays.append(on)
        self.found.misses = self._misses(fleet)

    def _replay(self, fleet: Deployment, router: str, sharing: bool) -> tuple[Replay, list[Json]]:
        # The warm-up pays for handshakes, and shows each P how fast it computes.
        for _ in range(WARM_UP_ROUNDS * PREFILL_ENGINES):
            complete(fleet.routers[router], self._fresh_prompt())
        prompts, before = self._plan.prompts(salt=router), fleet.pages()
        with ThreadPoolExecutor(self._plan.clients) as clients:
            timed = list(clients.map(partial(_timed, fleet.routers[router]), prompts))
        replay = Replay(
            router,
            sharing,
            prompt_tokens=sum(map(len, prompts)),
            fewest_tokens=trace.fewest_tokens(prompts, BLOCK_TOKENS),
            tokens=counts_between(before, fleet.pages()),
            first_token_s=[elapsed_s for elapsed_s, _ in timed],
        )
        checks.check_handed_off(replay)
        return replay, [answer for _, answer in timed]

    def _misses(self, fleet: Deployment) -> Misses:
        assert fleet.alone is not None
        for _ in range(WARM_UP_ROUNDS):
            complete(fleet.alone, self._fresh_prompt())
        sharing_s: list[float] = []
        alone_s: list[float] = []
        turns, before = [(fleet.prefillers[0], sharing_s), (fleet.alone, alone_s)], fleet.pages()
        for _ in range(min(MISS_PAIRS, len(self._plan.requests))):
            prompt = self._fresh_prompt()
            for engine, times_s in turns:
                times_s.append(_timed(engine, prompt)[0])
            turns.reverse()  # So that neither gains by its place in the pair.
        lookups = rises(before, fleet.pages(), "vllm:nixl_prefix_lookups_total", "result")
        return Misses(FRESH_PROMPT_TOKENS, sharing_s, alone_s, lookups)

    def _fresh_prompt(self) -> list[int]:
        return self._random.choices(range(model.VOCAB_SIZE), k=FRESH_PROMPT_TOKENS)


def _timed(server: Server, prompt: list[int]) -> tuple[float, Json]:
    """The answer has one token, so its time is the time to the first."""
    started = time.perf_counter()
    answer = complete(server, prompt)
    return time.perf_counter() - started, answer
