"""Slows the link, and measures how much of the transfer's time the prefill hides behind each router."""

import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPResponse
from typing import NamedTuple

from nixl_connector.tools.bench.cells import OURS
from nixl_connector.tools.bench.engines import link, model
from nixl_connector.tools.bench.engines.answers import Answers
from nixl_connector.tools.bench.engines.deployment import Deployment, Json, post
from nixl_connector.tools.bench.results import Overlap, Timeline, Waits

WIRE_SHARE_OF_PREFILL = 0.6
# A prefill's time varies by about as much as our hand-off adds to it. The others' add far more.
OUR_RUNS, RUNS = 21, 7
SAMPLE_PERIOD_S = 0.005
TWO_TOKENS: Json = {"stream": True, "max_tokens": 2, "ignore_eos": True}


class _Run(NamedTuple):
    """One request, in seconds since the client sent it."""

    sent_at: float
    layer_ends_s: list[float]  # Of the prefill.
    tokens_s: list[float]

    @property
    def waits(self) -> Waits:
        last_layer_s = self.layer_ends_s[-1]
        return Waits(last_layer_s, *(at_s - last_layer_s for at_s in self.tokens_s))


class OverlapMeasurements:
    def __init__(self, engines: Deployment, answers: Answers) -> None:
        self._engines, self._answers = engines, answers

    def usual_wire_s(self) -> float:
        return WIRE_SHARE_OF_PREFILL * statistics.median(self._lone().tokens_s[0] for _ in range(RUNS))

    def measure(self, wire_s: float) -> tuple[list[Overlap], list[Timeline]]:
        """`wire_s` is how long the transfer is to take."""
        routers = self._engines.router_names
        runs = OUR_RUNS if self._engines.contender == OURS else RUNS
        lone: list[Waits] = []
        split: dict[str, list[Waits]] = {router: [] for router in routers}
        with link.shaped(model.KV_BYTES / wire_s):
            for _ in range(runs):  # In turn, so that a drift of the machine's speed hits all.
                lone.append(self._lone().waits)
                for router in routers:
                    split[router].append(self._split(router).waits)
                self._answers.check()
            timelines = [self._timeline(router) for router in routers]
        self._answers.check()
        named = self._engines.contender, self._engines.chunks
        found = [Overlap(*named, router, wire_s, lone, split[router]) for router in routers]
        return found, timelines

    def _timeline(self, router: str) -> Timeline:
        """Samples the link during one more request."""
        before_bytes, samples = link.carried_bytes(), []
        with ThreadPoolExecutor(1) as pool:
            request = pool.submit(self._split, router)
            while not request.done():
                samples.append((time.monotonic(), link.carried_bytes() - before_bytes))
                time.sleep(SAMPLE_PERIOD_S)
        run, layers = request.result(), self._engines.layers
        wire = [(at - run.sent_at, nbytes) for at, nbytes in samples if at >= run.sent_at]
        chunk_ends_s = run.layer_ends_s[layers - 1 :: layers]
        return Timeline(
            self._engines.contender, chunk_ends_s, wire, run.tokens_s[0], run.layer_ends_s, router
        )

    def _lone(self) -> _Run:
        return self._run(partial(post, self._engines.prefiller, self._answers.new_prompt(), **TWO_TOKENS))[0]

    def _split(self, router: str) -> _Run:
        prompt = self._answers.new_prompt()
        run, answer = self._run(partial(self._engines.send, router, prompt, **TWO_TOKENS))
        self._answers.add(prompt, answer)
        return run

    def _run(self, send: Callable[[], HTTPResponse]) -> tuple[_Run, Json]:
        """Also returns the stream's first event."""
        self._engines.take_layer_ends()
        sent_at, events, tokens_s = time.monotonic(), [], []
        with send() as stream:
            for line in (line for line in stream if line.startswith(b"data: {")):
                at_s = time.monotonic() - sent_at
                events.append(json.loads(line.removeprefix(b"data: ")))
                tokens_s += [at_s] * len(events[-1]["choices"][0]["logprobs"]["tokens"])
        layer_ends = self._engines.take_layer_ends()[: self._engines.chunks * self._engines.layers]
        return _Run(sent_at, [at - sent_at for at in layer_ends], tokens_s), events[0]
