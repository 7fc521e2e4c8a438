"""The measurements on real engines. `launch` runs this module inside a private network namespace."""

import itertools
import os
import random
import secrets
import statistics
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.tools import client
from nixl_connector.tools.bench.cells import ucx_environment
from nixl_connector.tools.bench.engines import link, model
from nixl_connector.tools.bench.engines.deployment import (
    Deployment,
    Json,
    complete,
    deploy,
    metrics_page,
    post,
)
from nixl_connector.tools.bench.results import RESULTS_FILE, Figure, Results, Timeline

WIRE_SHARE_OF_PREFILL = 0.6
PREFILL_RUNS = 7
LEG_RUNS = 7
# The same for every contender, so that a faster one is not handed more work.
HAND_OFF_PERIOD_S = 0.75
HAND_OFFS_BESIDE_STREAM = 12
SAMPLE_PERIOD_S = 0.03
LOGPROB_TOLERANCE = {"cpu": 0.01, "cuda": 0.3}


class Measurements:
    def __init__(self, engines: Deployment, device: str) -> None:
        self._engines = engines
        self._tolerance = LOGPROB_TOLERANCE[device]
        self._random = random.Random(0)
        self._unchecked: list[tuple[list[int], Json]] = []
        self._loaded_tokens = 0.0
        self._cached_prompt = self._new_prompt()
        # The first request pays for handshakes, and shows a router where P is.
        for _ in range(2):
            self._request_s(self._cached_prompt)
        self._check()

    def decode_leg(self, link_name: str) -> dict[str, float]:
        legs_s = [self._decode_leg_s() for _ in range(LEG_RUNS)]
        self._check()
        found = {f"decode_leg_{link_name}_ms": 1e3 * statistics.median(legs_s)}
        if link_name == "tcp":
            local_s = [self._prefill_s(self._cached_prompt) for _ in legs_s]
            found["local_leg_ms"] = 1e3 * statistics.median(local_s)
        return found

    def token_gap(self, link_name: str) -> dict[str, float]:
        def hand_offs() -> None:
            for _ in range(HAND_OFFS_BESIDE_STREAM):
                next_at = time.monotonic() + HAND_OFF_PERIOD_S
                self._decode_leg_s()
                time.sleep(max(0, next_at - time.monotonic()))

        found = {f"token_gap_{link_name}_ms": 1e3 * self._p99_gap_s(hand_offs)}
        self._check()
        if link_name == "tcp":
            window_s = HAND_OFFS_BESIDE_STREAM * HAND_OFF_PERIOD_S
            found["token_gap_alone_ms"] = 1e3 * self._p99_gap_s(lambda: time.sleep(window_s))
        return found

    def overlap(self, wire_s: float) -> tuple[dict[str, float], Timeline]:
        """Slows the link, and measures how much of the transfer's time the prefill hides.

        `wire_s` is how long the transfer is to take. If it is 0, that follows from this contender's prefill.
        """
        prefills_s = [self._prefill_s(self._new_prompt()) for _ in range(PREFILL_RUNS)]
        wire_s = wire_s or WIRE_SHARE_OF_PREFILL * statistics.median(prefills_s)
        lone_s, split_s = [], []
        with link.shaped(model.KV_BYTES / wire_s):
            for _ in range(PREFILL_RUNS):  # In turn, so that a drift of the machine's speed hits both.
                lone_s.append(self._prefill_s(self._new_prompt()))
                split_s.append(self._request_s(self._new_prompt()))
                self._check()
            timeline = self._timeline()
        self._check()
        lone, split = statistics.median(lone_s), statistics.median(split_s)
        figures = {
            "lone_prefill_ms": 1e3 * lone,
            "shaped_wire_ms": 1e3 * wire_s,
            "shaped_first_token_ms": 1e3 * split,
            "wire_waited_percent": 100 * (split - lone) / wire_s,
        }
        return figures, timeline

    def _timeline(self) -> Timeline:
        """Samples the wire and P's chunks during one more request. A chunk ends when P's cache use rises."""
        prompt, chunk_ends_s, wire = self._new_prompt(), [], []
        not_kv_bytes, used = link.carried_bytes(), 0.0
        with ThreadPoolExecutor(1) as pool:
            started = time.perf_counter()
            request = pool.submit(self._request_s, prompt)
            while not request.done():
                page = metrics_page(self._engines.prefiller)
                not_kv_bytes += len(page)
                now_s = time.perf_counter() - started
                wire.append((now_s, link.carried_bytes() - not_kv_bytes))
                if (now_used := client.total(page, "vllm:kv_cache_usage_perc")) > used:
                    chunk_ends_s.append(now_s)
                    used = now_used
                time.sleep(SAMPLE_PERIOD_S)
        return Timeline(self._engines.contender, chunk_ends_s, wire, request.result())

    def _p99_gap_s(self, meanwhile: Callable[[], None]) -> float:
        """The 99th percentile of the gaps between a stream's tokens on D while `meanwhile` runs."""
        arrivals: list[float] = []
        begun, enough = threading.Event(), threading.Event()
        fields = {"stream": True, "ignore_eos": True, "logprobs": None, "max_tokens": model.MAX_TOKENS - 16}

        def read_stream() -> None:
            with post(self._engines.decoder, [1, 2, 3], None, **fields) as stream:
                for _ in (line for line in stream if line.startswith(b"data:")):
                    arrivals.append(time.perf_counter())
                    begun.set()
                    if enough.is_set():
                        return

        with ThreadPoolExecutor(1) as pool:
            reader = pool.submit(read_stream)
            try:
                begun.wait(HAND_OFFS_BESIDE_STREAM * HAND_OFF_PERIOD_S)
                meanwhile()
            finally:
                enough.set()
            reader.result()
        gaps_s = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
        return statistics.quantiles(gaps_s, n=100, method="inclusive")[-1]

    def _prefill_s(self, prompt: list[int]) -> float:
        return _timed(lambda: complete(self._engines.prefiller, prompt))[0]

    def _request_s(self, prompt: list[int]) -> float:
        elapsed_s, answer = _timed(lambda: self._engines.request(prompt))
        self._unchecked.append((prompt, answer))
        return elapsed_s

    def _decode_leg_s(self) -> float:
        prompt, request_id = self._cached_prompt, uuid.uuid4().hex
        ticket = self._engines.prefill_leg(prompt, request_id)
        elapsed_s, answer = _timed(
            lambda: complete(self._engines.decoder, prompt, request_id, kv_transfer_params=ticket)
        )
        self._unchecked.append((prompt, answer))
        return elapsed_s

    def _check(self) -> None:
        """Raises unless D has loaded every prompt since the last check, and answered with P's logprobs."""
        answers, self._unchecked = self._unchecked, []
        for prompt, answer in answers:
            found, expected = _logprobs(answer), _logprobs(complete(self._engines.prefiller, prompt))
            if (
                max(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True))
                > self._tolerance
            ):
                raise ValueError(f"D answered with logprobs {found}, and P with {expected}")
        before = self._loaded_tokens
        self._loaded_tokens = client.loaded_tokens(metrics_page(self._engines.decoder))
        if self._loaded_tokens - before < (wanted := len(answers) * (model.PROMPT_TOKENS - 1)):
            raise ValueError(f"D loaded {self._loaded_tokens - before:.0f} of {wanted} tokens")

    def _new_prompt(self) -> list[int]:
        return self._random.choices(range(model.VOCAB_SIZE), k=model.PROMPT_TOKENS)


def _timed(request: Callable[[], Json]) -> tuple[float, Json]:
    started = time.perf_counter()
    answer = request()
    return time.perf_counter() - started, answer


def _logprobs(answer: Json) -> list[float]:
    return sorted(answer["choices"][0]["logprobs"]["top_logprobs"][0].values())[-5:]


def main(contender: str, link_name: str, device: str, folder: str, logs: str, wire_ms: str) -> None:
    link.bring_up()
    os.environ |= ucx_environment(link_name, device, loopback=True)
    os.environ |= {SECRET_VARIABLE: secrets.token_hex(32), "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    model.build(Path(folder) / "model", device)
    results = Results()
    with deploy(contender, Path(folder) / "model", device, Path(logs)) as engines:
        measurements = Measurements(engines, device)
        figures = measurements.decode_leg(link_name) | measurements.token_gap(link_name)
        if link_name == "tcp":
            shaped_figures, timeline = measurements.overlap(float(wire_ms) / 1e3)
            figures |= shaped_figures
            results.timelines.append(timeline)
    results.figures = [Figure(name, contender, value) for name, value in figures.items()]
    results.save(Path(folder) / RESULTS_FILE)


if __name__ == "__main__":
    main(*sys.argv[1:])
