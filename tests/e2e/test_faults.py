"""Bad requests and sick peers, on real engines of two hosts. Over TCP, where a frozen peer stalls a write.

The tests share three engines. One that a test has ended is started again by the next test that needs it.
"""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from nixl_connector.tools.process import stop
from tests.e2e.fleet import (
    PREFILL_LEG,
    HttpError,
    Spec,
    assert_clean,
    assert_same,
    eventually,
    fleet,
    frozen,
    hand_off,
    random_prompt,
    rises,
    wait_healthy,
)
from tests.support.hosts import partition, two_hosts

pytestmark = [pytest.mark.engines, pytest.mark.slow]

OLD, NEW = "the-secret-that-is-going-out", "the-secret-that-is-coming-in"
BLOCKS, BLOCK = 96, 32
LEASE_S, GRACE_S, TIMEOUT_S = 8, 2, 4
TOKEN_BYTES = 4 * 4 * 64 * 2 * 4  # Layers, heads, head size, K and V, float32.


def spec(role, host, secrets, extra, **transfer):
    env = {
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "eth0",
        "NIXL_CONNECTOR_SECRET": secrets,
        "HF_HUB_OFFLINE": "1",
    }
    env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = host.ipv6
    flags = {"--block-size": BLOCK, "--num-gpu-blocks-override": BLOCKS, "--shutdown-timeout": 30}
    return Spec(role, {"staging_bytes": "32MiB", **extra}, transfer, flags, env, prefix=host.enter)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """P on one host, and a D of each failure policy on the other, midway through a change of secret."""
    with two_hosts(tmp_path_factory.mktemp("hosts")) as (here, there):
        holding = {"kv_lease_duration": LEASE_S, "kv_grace_period": GRACE_S, "side_channel_bind": "::"}
        loading = {"kv_lease_duration": LEASE_S, "kv_load_timeout": TIMEOUT_S, "transfer_path": "direct"}
        specs = (
            spec("kv_producer", here, f"{NEW},{OLD}", holding, engine_id="the-same-after-a-restart"),
            spec("kv_consumer", there, f"{OLD},{NEW}", loading, kv_load_failure_policy="recompute"),
            spec("kv_consumer", there, NEW, {"kv_load_timeout": TIMEOUT_S, "transfer_path": "staged"}),
        )
        with fleet(*specs) as (p, lenient, strict):
            for engine in (p, lenient, strict):
                warm_up(engine)
            yield SimpleNamespace(p=p, lenient=lenient, strict=strict, p_host=here, d_host=there)


def warm_up(engine):
    """The first request is slow, and must not eat into a lease."""
    engine.complete(random_prompt(40))


def restart(engine):
    stop([engine.server], grace_s=0)
    engine.launch()
    wait_healthy(engine)
    warm_up(engine)


def alive(engine):
    if not engine.server.pids():
        restart(engine)
    return engine


def kill(engine):
    engine.server.send_signal(signal.SIGKILL)
    eventually(engine.server.pids, [])


def paired(p, d):
    """The decode engine, past its first contact with P, whose probe would pass for KV on the wire."""
    prompt = random_prompt(20)
    alive(d).complete(prompt, p.prefill(prompt), max_tokens=1)
    return d


@pytest.fixture
def p(site):
    return alive(site.p)


@pytest.fixture
def lenient(site, p):
    yield paired(p, site.lenient)
    assert_alive_and_clean(p, site.lenient)


@pytest.fixture
def strict(site, p):
    yield paired(p, site.strict)
    assert_alive_and_clean(p, site.strict)


@pytest.fixture(params=["lenient", "strict"])
def d(request):
    """Each of the two decode engines in turn."""
    return request.getfixturevalue(request.param)


def assert_alive_and_clean(p, d):
    assert_clean(p, d, timeout_s=LEASE_S / 2)
    prompt = random_prompt(70)
    assert_same(hand_off(p, d, prompt, max_tokens=2), d.alone(prompt, max_tokens=2))


def assert_misses(d, prompt, ticket, reason=None, meanwhile=lambda: None):
    """Asserts that the request loads nothing, is recomputed or fails by policy, and leaves no wrong KV."""
    labels = {"reason": reason} if reason else {}
    with rises(d.loaded_tokens, 0), rises(d.fallbacks(**labels), 1), ThreadPoolExecutor() as pool:
        answer = pool.submit(d.complete, prompt, ticket)
        meanwhile()
        if d.spec.transfer.get("kv_load_failure_policy") == "recompute" or reason == "peer_stalled":
            assert_same(answer.result(), d.alone(prompt))
        else:
            with pytest.raises(HttpError, match="HTTP 500"):
                answer.result()
    assert_same(d.complete(prompt), d.alone(prompt))


def churn(engine):
    """Overwrites every block that is not held."""
    for _ in range(3):
        engine.complete(random_prompt(BLOCKS * BLOCK // 3), max_tokens=1)


# Requests.


def test_a_used_ticket_after_its_blocks_were_reused(p, d):
    prompt = random_prompt(20)  # Less than a block, so that the prefix cache cannot answer instead.
    ticket = p.prefill(prompt)
    with rises(d.loaded_tokens, 19):
        d.complete(prompt, ticket)
    churn(p)
    assert_misses(d, prompt, ticket, "unknown")
    assert_misses(d, random_prompt(20), ticket, "unknown")


def test_an_expired_ticket(p, lenient, strict):
    prompts = [random_prompt(100) for _ in range(2)]
    with rises(p.metric("vllm:nixl_num_kv_expired_reqs_total"), 2):
        tickets = [p.prefill(prompt) for prompt in prompts]
        assert_clean(p, timeout_s=2 * LEASE_S)
    churn(p)
    for d, prompt, ticket in zip((lenient, strict), prompts, tickets, strict=True):
        assert_misses(d, prompt, ticket, "expired")


def test_swapped_tickets(p, strict):
    prompts = [random_prompt(100), random_prompt(100)]
    tickets = [p.prefill(prompt) for prompt in prompts]
    for prompt, ticket in zip(prompts, reversed(tickets), strict=True):
        with rises(strict.loaded_tokens, 99):
            assert_same(strict.complete(prompt, ticket), strict.alone(prompt))


def test_a_ticket_for_another_prompt(p, d):
    assert_misses(d, random_prompt(100), p.prefill(random_prompt(100)), "mismatch")


@pytest.mark.parametrize(("change", "proven"), [("edited", 128), ("shortened", 128), ("lengthened", 199)])
def test_a_prompt_changed_between_the_legs(p, strict, change, proven):
    first = random_prompt(200)
    second = {
        "edited": [*first[:150], 7, *first[151:]],
        "shortened": first[:170],
        "lengthened": first + first,
    }[change]
    with rises(strict.loaded_tokens, proven):
        assert_same(strict.complete(second, p.prefill(first)), strict.alone(second))
    assert_same(strict.complete(second), strict.alone(second))


@pytest.mark.parametrize("lengths", [(10, 300), (300, 10), (90, 90, 1)])
def test_prompt_lists(p, strict, lengths):
    prompts = [random_prompt(length) for length in lengths]
    assert_same(hand_off(p, strict, prompts, moved=sum(lengths) - len(lengths)), strict.alone(prompts))


@pytest.mark.parametrize("prefill_n", [4, 1])
def test_several_choices(p, strict, prefill_n):
    prompt, sampling = random_prompt(30), {"temperature": 1, "seed": 5}
    with rises(strict.loaded_tokens, 4 * 29):
        answer = strict.complete(prompt, p.prefill(prompt, n=prefill_n, **sampling), n=4, **sampling)
    assert_same(answer, strict.alone(prompt, n=4, **sampling))


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 0}, {"echo": True}], ids=str)
def test_prompt_logprobs_are_computed_and_the_hold_released(p, strict, fields):
    prompt = random_prompt(80)
    answer, expected = hand_off(p, strict, prompt, moved=0, **fields), strict.alone(prompt, **fields)
    assert_same(answer, expected)
    found, wanted = (
        [
            entry[str(token)]["logprob"]
            for token, entry in zip(prompt, choice["prompt_logprobs"], strict=True)
            if entry
        ]
        for choice in (answer["choices"][0], expected["choices"][0])
    )
    assert len(found) == 79
    assert found == pytest.approx(wanted, abs=2e-3)


def test_retries_under_one_request_id(p, strict):
    prompt, headers = random_prompt(25), {"X-Request-Id": "retried"}
    _, ticket = (p.prefill(prompt, headers=headers) for _ in range(2))
    with rises(strict.loaded_tokens, 2 * 24), ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: strict.complete(prompt, ticket, headers=headers), range(2)))
    for answer in answers:
        assert_same(answer, strict.alone(prompt))


@pytest.mark.parametrize("fields", [{"model": "another"}, {"max_tokens": 10**6}], ids=str)
def test_a_request_that_the_decoder_rejects_releases_its_hold(p, strict, fields):
    prompt = random_prompt(100)
    with pytest.raises(HttpError, match="HTTP 40"):
        strict.complete(prompt, p.prefill(prompt), **fields)


def test_clients_that_hang_up_in_any_phase(p, strict, site):
    for delay_s in [0.002 * 1.5**step for step in range(14)]:
        prompt = random_prompt(300)
        body = {"prompt": prompt, "max_tokens": 500, "ignore_eos": True}
        leg = p.send(
            "/v1/completions", body | {"prompt": random_prompt(300), "kv_transfer_params": PREFILL_LEG}
        )
        time.sleep(delay_s)
        leg.close()
        ticket = p.prefill(prompt)
        with site.p_host.sending_at(100):
            leg = strict.send("/v1/completions", body | {"kv_transfer_params": ticket})
            time.sleep(delay_s)
            leg.close()
    # A request that ended before the decoder's engine saw it leaves a hold that nobody asks about.
    assert_clean(p, strict, timeout_s=2 * LEASE_S)


def test_any_json_to_either_engine(p, lenient, strict):
    prompt = random_prompt(20)
    expected, ticket = lenient.alone(prompt, max_tokens=1), p.prefill(prompt)
    odd = [None, True, -1, 2**31, 1e308, "", "x" * 5000, "tcp://*;\n", [], [[1]], {"a": {}}]
    cases = [ticket | {key: value} for key in ticket for value in odd[len(key) % 2 :: 2]]
    cases += [{"do_remote_prefill": value, "do_remote_decode": value} for value in odd]

    def send(engine, params):
        try:
            assert_same(engine.complete(prompt, params, max_tokens=1), expected)
        except HttpError as error:  # A prefill engine that is told to load can only fail.
            assert (engine, error.status) == (p, 500)

    with ThreadPoolExecutor(8) as pool:
        for sent in [pool.submit(send, engine, params) for params in cases for engine in (p, lenient)]:
            sent.result()
    assert_clean(p, lenient, timeout_s=2 * LEASE_S)


def test_a_ticket_of_the_built_in_connector(p, d):
    prompt = random_prompt(50)
    ticket = {"do_remote_prefill": True, "remote_block_ids": [[3, 4]], "remote_request_id": "cmpl-1-0"}
    assert_misses(d, prompt, ticket | {"remote_host": "127.0.0.1", "remote_port": p.side_port}, "bad_ticket")


def test_an_address_that_nobody_signed_is_not_dialled(p, d, site):
    script = "import socket; s = socket.create_server(('', 7000)); print('up'); print(s.accept())"
    with site.d_host.serve("bait", [sys.executable, "-c", script], "", {}) as bait:
        eventually(bait.log_tail, ["up"])
        prompt = random_prompt(50)
        ticket = p.prefill(prompt)
        forged = ticket | {"remote_host": "127.0.0.1", "remote_port": 7000}
        with pytest.raises(HttpError, match="HTTP 404"):
            d.complete(prompt, forged, model="another")
        assert_misses(d, random_prompt(50), forged, "untrusted")
        assert bait.log_tail() == ["up"]
    d.complete(prompt, ticket)


def test_strays_on_the_side_channel_are_counted(p, strict, site):
    dropped = p.metric("vllm:nixl_dropped_messages_total", reason="handshake")
    before = dropped.read()
    site.d_host.serve("stray", ["curl", "--noproxy", "*", f"http://{site.p_host.ipv4}:{p.side_port}"], "", {})
    eventually(dropped.peek, before + 1)  # Not `rises`, whose flush this very metric counts.


def test_the_secret_is_in_no_log_or_ticket(p, strict):
    prompt = random_prompt(20)
    ticket = p.prefill(prompt)
    strict.complete(prompt, ticket)
    for text in (str(ticket), p.log.read_text(), strict.log.read_text()):
        assert "the-secret" not in text


# Memory pressure.


def test_abandoned_tickets_do_not_hold_up_prefills(p, strict):
    evicted = p.metric("vllm:nixl_evicted_holds_total")
    before = evicted.read()
    for _ in range(9):  # Three times the cache.
        p.prefill(random_prompt(1000))
    assert evicted.read() - before >= 6
    assert_clean(p, timeout_s=2 * LEASE_S)


def test_many_loads_into_a_cache_that_fits_few(p, strict):
    prompts = [random_prompt(900) for _ in range(9)]
    with rises(strict.loaded_tokens, 9 * 899), ThreadPoolExecutor(9) as pool:
        answers = list(
            pool.map(lambda prompt: strict.complete(prompt, p.prefill(prompt), max_tokens=30), prompts)
        )
    assert_same(answers[-1], strict.alone(prompts[-1], max_tokens=30))


# Peers.


@contextmanager
def long_write(site):
    """Yields a prompt, its ticket, and a wait for some of its KV to cross the slow link."""
    prompt = random_prompt(1000)
    ticket, before = site.p.prefill(prompt), site.d_host.received_bytes()

    def wait_for_mid_write():
        eventually(lambda: site.d_host.received_bytes() - before > 50 * TOKEN_BYTES, True)

    with site.p_host.sending_at(16):
        yield prompt, ticket, wait_for_mid_write


def recover(p, d):
    """Waits until both are clean and D has had time to hear from P, which it refuses until then."""
    assert_clean(p, d, timeout_s=40)
    time.sleep(TIMEOUT_S / 2)


def test_a_prefill_engine_frozen_between_the_legs(p, d):
    prompt = random_prompt(100)
    ticket = p.prefill(prompt)
    with frozen(p):
        assert_misses(d, prompt, ticket, "timeout")
        assert_misses(d, random_prompt(100), ticket, "peer_stalled")
    recover(p, d)


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_write_that_lands_late_harms_nobody(p, d, site, fault):
    gauge = "vllm:nixl_quarantined_blocks" if d is site.lenient else "vllm:nixl_staging_used_bytes"
    others = [random_prompt(900) for _ in range(3)]
    with long_write(site) as (prompt, ticket, wait_for_mid_write), ExitStack() as faults:

        def strike():
            wait_for_mid_write()
            faults.enter_context(frozen(p) if fault == "frozen" else partition(site.p_host, site.d_host))

        assert_misses(d, prompt, ticket, "timeout", meanwhile=strike)
        assert d.metric(gauge).read() > 0
        expected = [d.complete(other) for other in others]  # These fill every block that is not set aside.
        before = site.d_host.received_bytes()
    recover(p, d)
    if fault == "cut off":  # A frozen process's kernel goes on sending, and may have had it all.
        assert site.d_host.received_bytes() - before > 10 * TOKEN_BYTES
    for other, answer in reversed(list(zip(others, expected, strict=True))):
        assert_same(d.complete(other), answer)


def test_a_decode_engine_frozen_in_mid_write(p, lenient, strict, site):
    with long_write(site) as (prompt, ticket, wait_for_mid_write), ThreadPoolExecutor() as pool:
        answer = pool.submit(lenient.complete, prompt, ticket)
        wait_for_mid_write()
        with frozen(lenient):
            other = random_prompt(30)
            assert_same(hand_off(p, strict, other), strict.alone(other))
            assert_clean(p, timeout_s=2 * LEASE_S)
            churn(p)
    assert_same(answer.result(), lenient.alone(prompt))
    recover(p, lenient)


def test_a_prefill_engine_killed_in_mid_write_and_restarted(p, lenient, strict, site):
    unused = [random_prompt(50) for _ in range(2)]
    tickets = [p.prefill(prompt) for prompt in unused]
    with long_write(site) as (prompt, ticket, wait_for_mid_write):

        def strike():
            wait_for_mid_write()
            kill(p)

        assert_misses(lenient, prompt, ticket, "peer_lost", meanwhile=strike)
    assert_misses(strict, unused[0], tickets[0], "unreachable")
    assert_clean(lenient, strict)
    for d in (lenient, strict):
        eventually(d.metric("vllm:nixl_peers").read, 0)

    restart(p)
    assert_misses(strict, unused[1], tickets[1], "unknown")


def test_a_decode_engine_killed_in_mid_write(p, lenient, site):
    d = paired(p, site.strict)
    with long_write(site) as (prompt, ticket, wait_for_mid_write):
        leg = d.send("/v1/completions", {"prompt": prompt, "kv_transfer_params": ticket})
        wait_for_mid_write()
        kill(d)
        leg.close()
    assert_clean(p, timeout_s=2 * LEASE_S)


def test_a_prefill_engine_serves_its_claims_after_sigterm(p, site):
    d = paired(p, site.lenient)
    with long_write(site) as (prompt, ticket, _), rises(d.loaded_tokens, 999):
        p.server.process.terminate()
        answer = d.complete(prompt, ticket)
    assert_same(answer, d.alone(prompt))
    eventually(p.server.pids, [], timeout_s=25)
