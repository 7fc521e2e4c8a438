"""Real engines with default settings and a secret, behind the real vllm-router, which cannot try again."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from nixl_connector.config import PORT_VARIABLE, SECRET_VARIABLE
from nixl_connector.tools import launcher, process
from nixl_connector.tools.host import free_port
from tests.e2e.fleet import (
    Client,
    HttpError,
    Spec,
    assert_clean,
    assert_same,
    eventually,
    fleet,
    random_prompt,
    rises,
    wait_healthy,
)
from tests.support.doctor import doctor

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.xdist_group("stock router")]

P_TOKENS = 512  # The decode engine takes longer prompts.


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    env = {SECRET_VARIABLE: "a secret for these two engines", "VLLM_SERVER_DEV_MODE": "1"}
    specs = (
        Spec("kv_producer", flags={"--max-model-len": P_TOKENS}, env=env),
        # So that a request's tokens cannot come from another of the same prompt.
        Spec("kv_consumer", flags={"--no-enable-prefix-caching": True}, env=env),
    )
    with fleet(*specs) as (p, d):
        sides = replace(p.plan, side="prefill"), replace(d.plan, side="decode")
        plan = launcher.plan_router("vllm-router", sides, "127.0.0.1", free_port(), admin=False)
        with plan.start(tmp_path_factory.mktemp("router")) as server:
            process.wait_healthy([server], 60)
            router = Client(server.url)
            for _ in range(2):  # P meets D in the first, and tells the router in the second.
                with rises(d.loaded_tokens, 39):
                    complete(router, random_prompt(40))
            yield p, d, router


def complete(router, prompt, **fields):
    return router.complete(prompt, model="tiny", **fields)


def test_layers_go_out_while_the_router_still_waits_for_the_prefill(site):
    (p, d, router), prompt = site, random_prompt(200)
    p.ask_workers("delay_next_seal")
    with rises(d.loaded_tokens, 199), rises(d.fallbacks(), 0):
        answer = complete(router, prompt)
    assert all(p.ask_workers("layers_before_seal"))
    assert_same(answer, d.alone(prompt))
    assert_clean(p, d)


def test_the_client_gets_the_prefill_engines_refusal_without_a_wait_for_a_whole_answer(site):
    p, d, router = site
    with (
        rises(d.fallbacks(reason="rejected"), 1),
        rises(d.metric("vllm:generation_tokens_total"), 0),
        pytest.raises(HttpError, match=r"HTTP 400.*maximum context length"),
    ):
        complete(router, random_prompt(P_TOKENS + 1), max_tokens=1000)
    assert_clean(p, d)


def test_a_client_that_hangs_up_costs_another_of_the_same_prompt_nothing(site):
    (p, d, router), prompt = site, random_prompt(200)
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 4, "temperature": 0}
    waiting = d.metric("vllm:num_requests_waiting")
    p.post("/pause?mode=keep", {})  # So that both queue on P.
    fallbacks, aborted = d.fallbacks().read(), d.fallbacks(reason="aborted").read()
    with ThreadPoolExecutor(1) as pool, rises(d.loaded_tokens, 199):
        with contextlib.closing(router.send("/v1/completions", body)):
            eventually(waiting.read, 1)
            staying = pool.submit(complete, router, prompt)
            eventually(waiting.read, 2)
        eventually(waiting.read, 1)
        p.post("/resume", {})
        answer = staying.result()
    # The request that left counts as a fallback, if D heard of its end from P before the router.
    assert d.fallbacks().read() - fallbacks == d.fallbacks(reason="aborted").read() - aborted <= 1
    assert_same(answer, d.alone(prompt))
    assert_clean(p, d)


def test_doctor_proves_the_hand_off_and_finds_the_other_length(site):
    p, d, _ = site
    before = d.loaded_tokens.read()
    with rises(d.fallbacks(), 0):
        found = doctor("--prefill", p.url, "--decode", d.url)
    moved = round(d.loaded_tokens.read() - before)
    assert moved > 50 and f"the KV of {moved} of {moved + 1} tokens moved" in found["hand-off", "ok"]
    assert [key for key in found if key[1] != "ok"] == [("length", "warn")]
    assert_clean(p, d)


def test_doctor_finds_swapped_roles_and_leaves_no_hold(site):
    p, d, _ = site
    with rises(d.metric("vllm:nixl_num_kv_expired_reqs_total"), 0):
        assert f"to {p.url}: no KV moved" in doctor("--prefill", d.url, "--decode", p.url)["role", "fail"]
        assert_clean(p, d)


def test_a_prefill_engine_that_restarts_at_another_address_fails_nobody_and_is_found_again(site):
    p, d, router = site
    process.stop([p.server], grace_s=0)
    p.side_port = free_port()
    p.plan = replace(p.plan, env={**p.plan.env, PORT_VARIABLE: str(p.side_port)})
    p.launch()
    wait_healthy(p)
    # The router may have taken P for unhealthy meanwhile. It refuses requests until its next check.
    eventually(lambda: is_serving(router), True, timeout_s=150)
    loaded, deadline = d.loaded_tokens.read(), time.monotonic() + 30
    while d.loaded_tokens.read() == loaded:
        assert time.monotonic() < deadline
        assert_same(complete(router, prompt := random_prompt(40)), d.alone(prompt))
    assert d.fallbacks(reason="unreachable").read() > 0


def is_serving(router):
    try:
        return bool(complete(router, random_prompt(5)))
    except HttpError as error:
        if error.status != 503:
            raise
        return False
