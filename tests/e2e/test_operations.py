"""What an operator does to a fleet under load, and what befalls it: two engines a side, behind `route`."""

import json
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from nixl_connector.tools import client, host, process
from tests.e2e.fleet import Client, Spec, eventually, fleet, random_prompt, wait_healthy
from tests.e2e.under_load.site import process_of

pytestmark = [pytest.mark.engines, pytest.mark.slow]

PROMPT_TOKENS, ANSWER_TOKENS, LONG_ANSWER_TOKENS = 200, 6, 60
PATIENCE_S = 120


@dataclass
class Site:
    ps: list
    ds: list
    file: Path
    router: Client
    server: process.Server

    def list_engines(self, without=()):
        sides = (("prefill", self.ps), ("decode", self.ds))
        lines = [f"{side} {one.url}\n" for side, engines in sides for one in engines if one not in without]
        self.file.write_text("".join(lines))

    def metrics_page(self):
        return client.fetch(f"{self.router.url}/metrics")

    def wait_for(self, state, *engines):
        def states():
            found = client.samples(self.metrics_page(), "nixl_router_engine_state")
            by_url = {one.labels["url"]: one.labels["state"] for one in found if one.value}
            return {by_url.get(engine.url) for engine in engines}

        eventually(states, {state}, PATIENCE_S)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The second prefill engine has vLLM's default, which is to abort its requests on SIGTERM."""
    folder, port = tmp_path_factory.mktemp("router"), host.free_port()
    graceful = {"--shutdown-timeout": PATIENCE_S}
    specs = [
        Spec("kv_producer", flags=graceful),
        Spec("kv_producer"),
        *[Spec("kv_consumer", flags=graceful)] * 2,
    ]
    command = [sys.executable, "-m", "nixl_connector", "route", "--engines-file", str(folder / "engines")]
    url = f"http://127.0.0.1:{port}"
    with fleet(*specs) as engines:
        site = Site(engines[:2], engines[2:], folder / "engines", Client(url), None)
        site.list_engines()
        with process.Server(
            "route", [*command, "--port", str(port)], url=url, log=folder / "log"
        ) as site.server:
            process.wait_healthy([site.server], 60)
            yield site
            print(site.server.log.read_text())


def begin(router, stream, tokens=ANSWER_TOKENS):
    body = {"prompt": random_prompt(PROMPT_TOKENS), "max_tokens": tokens, "ignore_eos": True}
    return router.open("/v1/completions", body | {"stream": stream, "return_token_ids": True})


def ask(router, stream):
    return finish(begin(router, stream), stream)


def finish(answer, stream):
    """Returns why the answer ended, and how many tokens it has."""
    with answer:
        texts = [line[6:] for line in answer if line.startswith(b"data: {")] if stream else [answer.read()]
    choices = [json.loads(text)["choices"][0] for text in texts]
    return choices[-1]["finish_reason"], sum(len(choice["token_ids"]) for choice in choices)


@contextmanager
def load(site, clients=4):
    """Keeps requests in flight, half of them streamed, and asserts that each gets its whole answer."""
    answers, is_over = [], threading.Event()

    def keep_asking(stream):
        while not is_over.wait(0.2):
            answers.append(ask(site.router, stream))

    def more_answers():
        wanted = len(answers) + 2 * clients
        eventually(lambda: len(answers) >= wanted or any(one.done() for one in asking), True, PATIENCE_S)

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(keep_asking, number % 2 == 0) for number in range(clients)]
        try:
            more_answers()
            yield
            more_answers()
        finally:
            is_over.set()
            for one in asking:
                one.result()
    print(f"{len(answers)} requests")
    assert Counter(answers) == {("length", ANSWER_TOKENS): len(answers)}


@contextmanager
def long_streams(site, decode):
    """They have begun when the block does, and so cannot move. At least one is on this engine."""
    streams = [begin(site.router, True, LONG_ANSWER_TOKENS) for _ in range(4)]
    assert client.total(site.metrics_page(), "nixl_router_engine_requests_in_flight", url=decode.url)
    yield
    assert [finish(stream, True) for stream in streams] == [("length", LONG_ANSWER_TOKENS)] * 4


def restart(*engines):
    for engine in engines:
        engine.server.process.terminate()
    for engine in engines:
        engine.server.process.wait(PATIENCE_S)
        engine.launch()
    wait_healthy(*engines)


def test_a_conversation_returns_to_the_engines_that_have_it(site):
    def computed():
        return sum(
            p.metric("vllm:prompt_tokens_by_source_total", source="local_compute").read() for p in site.ps
        )

    prompts, before = [random_prompt(512) for _ in range(3)], computed()
    for turn in range(3):
        for prompt in prompts:
            site.router.complete(prompt + [100] * 32 * turn, max_tokens=1)
    assert 3 * 512 <= computed() - before < 4 * 512  # No first turn is computed twice.


def test_a_rolling_restart_of_every_engine_loses_no_request_and_cuts_no_stream(site):
    (p0, p1), (d0, d1) = site.ps, site.ds
    with load(site):
        with long_streams(site, d0):
            site.list_engines(without=(p0, d0))
            site.server.process.send_signal(signal.SIGHUP)
            site.wait_for(None, p0, d0)
            restart(p0, d0)
        site.list_engines()
        site.wait_for("up", p0, d0)
        assert client.total(site.metrics_page(), "nixl_router_retries_total") == 0

        with long_streams(site, d1):
            restart(p1, d1)  # With no word to the router.
        site.wait_for("up", p1, d1)
    assert client.total(site.metrics_page(), "nixl_router_cut_streams_total") == 0
    assert all(d.loaded_tokens.read() >= PROMPT_TOKENS - 1 for d in site.ds)


def test_requests_leave_a_stuck_engine_core_and_return_when_it_goes_on(site):
    core = process_of(stuck := site.ps[0], "EngineCore")
    core.suspend()
    try:
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(ask, [site.router] * 4, [False, False, True, True]))
        assert answers == [("length", ANSWER_TOKENS)] * 4
        assert stuck.is_healthy()
        site.wait_for("stuck", stuck)
    finally:
        core.resume()
    site.wait_for("up", *site.ps, *site.ds)
