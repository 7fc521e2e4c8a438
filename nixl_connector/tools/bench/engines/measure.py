"""The measurements on real engines. `launch` runs this module inside a private network namespace."""

import itertools
import json
import os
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
from nixl_connector.tools.bench.cells import ucx_environment
from nixl_connector.tools.bench.engines import link, model
from nixl_connector.tools.bench.engines.answers import Answers
from nixl_connector.tools.bench.engines.deployment import (
    Deployment,
    Json,
    complete,
    deploy,
    post,
)
from nixl_connector.tools.bench.engines.overlap import OverlapMeasurements
from nixl_connector.tools.bench.results import RESULTS_FILE, Figure, Overlap, Results, median_first_token_s

WARM_UP_REQUESTS = 3  # They pay for handshakes, and show a router where P is.
LEG_RUNS = 7
# The same for every contender, so that a faster one is not handed more work.
HAND_OFF_PERIOD_S = 0.75
HAND_OFFS_BESIDE_STREAM = 12


class Measurements:
    def __init__(self, engines: Deployment, answers: Answers) -> None:
        self._engines, self._answers = engines, answers
        self._cached_prompt = answers.new_prompt()
        for router in engines.router_names * WARM_UP_REQUESTS:
            with engines.send(router, self._cached_prompt) as response:
                answers.add(self._cached_prompt, json.load(response))
        answers.check()

    def decode_leg(self, link_name: str) -> dict[str, float]:
        legs_s = [self._decode_leg_s() for _ in range(LEG_RUNS)]
        self._answers.check()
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
        self._answers.check()
        if link_name == "tcp":
            window_s = HAND_OFFS_BESIDE_STREAM * HAND_OFF_PERIOD_S
            found["token_gap_alone_ms"] = 1e3 * self._p99_gap_s(lambda: time.sleep(window_s))
        return found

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

    def _decode_leg_s(self) -> float:
        prompt, request_id = self._cached_prompt, uuid.uuid4().hex
        ticket = self._engines.prefill_leg(prompt, request_id)
        elapsed_s, answer = _timed(
            lambda: complete(self._engines.decoder, prompt, request_id, kv_transfer_params=ticket)
        )
        self._answers.add(prompt, answer)
        return elapsed_s


def _timed(request: Callable[[], Json]) -> tuple[float, Json]:
    started = time.perf_counter()
    answer = request()
    return time.perf_counter() - started, answer


def _overlap_figures(found: Overlap) -> dict[str, float]:
    """The figures of the main cell."""
    return {
        "lone_prefill_ms": 1e3 * median_first_token_s(found.lone),
        "shaped_wire_ms": 1e3 * found.wire_s,
        "shaped_first_token_ms": 1e3 * median_first_token_s(found.split),
        "wire_waited_percent": found.waited_percent("last_layer_s", "first_token_s"),
    }


def main(
    contender: str, link_name: str, chunks: str, device: str, folder: str, logs: str, wire_s: str
) -> None:
    """With a `wire_s` of 0, the link's rate follows from this contender's prefill."""
    link.bring_up()
    os.environ |= ucx_environment(link_name, device, loopback=True)
    os.environ |= {SECRET_VARIABLE: secrets.token_hex(32), "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # For reading the layers' times.
    model.build(Path(folder) / "model", device)
    results, figures, is_main = Results(), {}, int(chunks) == model.CHUNKS[0]
    with deploy(contender, int(chunks), Path(folder) / "model", device, Path(logs)) as engines:
        answers = Answers(engines, device)
        measurements = Measurements(engines, answers)
        if is_main:
            figures = measurements.decode_leg(link_name) | measurements.token_gap(link_name)
        if link_name == "tcp":
            overlap = OverlapMeasurements(engines, answers)
            results.overlaps, results.timelines = overlap.measure(float(wire_s) or overlap.usual_wire_s())
            figures |= _overlap_figures(results.overlaps[0]) if is_main else {}
    results.figures = [Figure(name, contender, value) for name, value in figures.items()]
    results.save(Path(folder) / RESULTS_FILE)


if __name__ == "__main__":
    main(*sys.argv[1:])
