"""A hybrid model on real engines. Only the decoder reports all hash boundaries, for comparison."""

import tempfile

import pytest

from tests.e2e.fleet import (
    SMALL_STAGING,
    HttpError,
    Spec,
    assert_clean,
    fleet,
    hand_off,
    model,
    random_prompt,
)
from tests.support.subscriber import Subscriber

pytestmark = [pytest.mark.engines, pytest.mark.slow]

BLOCK, UNIT, BLOCKS = 512, 64, 24


@pytest.fixture(scope="module")
def engines():
    def spec(role, folder, **extra):
        flags = {
            "--dtype": "bfloat16",
            "--block-size": BLOCK,
            "--prefix-match-unit": UNIT,
            "--num-gpu-blocks-override": BLOCKS,
            "--max-num-seqs": 4,
            "--enable-prefix-caching": True,
            "--kv-events-config": {"enable_kv_cache_events": True, "endpoint": f"ipc://{folder}/{role}"},
        }
        return Spec(role, SMALL_STAGING | extra, flags=flags, model=model("qwen3-next"))

    with tempfile.TemporaryDirectory() as folder:
        specs = spec("kv_producer", folder), spec("kv_consumer", folder, report_all_hash_boundaries=True)
        with fleet(*specs) as started:
            for engine in started:
                engine.subscriber = Subscriber(engine.flags["--kv-events-config"]["endpoint"])
            yield started
            for engine in started:
                engine.subscriber.close()


def heard(engine):
    """The subscriber, brought up to date: it applies events until those of a sentinel request come."""
    sentinel, subscriber = random_prompt(UNIT + 2), engine.subscriber
    engine.complete(sentinel, max_tokens=1)
    while not any(entry.tokens == tuple(sentinel[:UNIT]) for entry in subscriber.entries.values()):
        for event in subscriber.receive():
            subscriber.apply(event)
    return subscriber


def chain(subscriber, prompt):
    """The hashes that the attention group has for prefixes of the prompt, by their length."""
    (group,) = subscriber.groups("full_attention")
    prefixes = subscriber.prefixes(group).items()
    return {
        len(tokens): block_hash for block_hash, tokens in prefixes if list(tokens) == prompt[: len(tokens)]
    }


def steps(subscriber, since):
    (group,) = subscriber.groups("full_attention")
    return [(step[0], step[2]) for step in subscriber.history[since:] if step[1:2] == (group,)]


def test_the_decoder_announces_each_block_and_boundary_once_where_vllm_leaves_an_orphan(engines):
    p, d = engines
    since, prompt = len(heard(d).history), random_prompt(2 * BLOCK + 3 * UNIT + 9)
    hand_off(p, d, prompt)
    hashes = chain(heard(d), prompt)
    assert list(hashes) == [BLOCK, *range(2 * BLOCK, 2 * BLOCK + 4 * UNIT, UNIT)]
    stored = [block_hash for what, block_hash in steps(d.subscriber, since) if what == "stored"]
    assert stored[:-1] == list(hashes.values())
    assert d.subscriber.orphans == []
    assert hashes[max(hashes)] in heard(p).orphans


def test_a_failed_load_announces_nothing(engines):
    p, d = engines
    since, ticket = len(heard(d).history), p.prefill(random_prompt(BLOCK + 100))
    with pytest.raises(HttpError, match="HTTP 500"):
        d.complete(random_prompt(BLOCK + 100), ticket)
    assert [what for what, _ in steps(heard(d), since)].count("stored") == 1  # The sentinel's.


def test_promotion_and_eviction_remove_every_boundary(engines):
    p, d = engines
    prompt = random_prompt(BLOCK - 8)
    hand_off(p, d, prompt, max_tokens=12)
    tail = list(chain(heard(d), prompt).values())
    assert len(tail) == BLOCK // UNIT - 1
    for _ in range(BLOCKS):
        heard(d)
    assert chain(d.subscriber, prompt) == {}
    # Until the block was full and then, as vLLM enters the prompt's end anew, until it was evicted.
    life = [("stored", one) for one in tail] + [("removed", one) for one in reversed(tail)]
    assert [step for step in steps(d.subscriber, 0) if step[1] in tail] == life * 2
    assert d.subscriber.orphans == []


def test_an_idle_engine_announces_a_reset_at_once(engines):
    for engine in engines:
        subscriber = heard(engine)
        assert_clean(engine)
        engine.post("/reset_prefix_cache", {})
        while subscriber.entries:
            for event in subscriber.receive():
                subscriber.apply(event)
        assert subscriber.history[-1] == ("cleared",)
