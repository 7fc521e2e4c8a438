"""A hybrid model on real engines. Only the decoder reports all hash boundaries, for comparison."""

import tempfile

import pytest

from tests.engines.fleet import HttpError, Spec, assert_clean, fleet, hand_off, model, random_prompt
from tests.events.subscriber import Subscriber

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
        return Spec(role, extra, flags=flags, model=model("qwen3-next"))

    with tempfile.TemporaryDirectory() as folder:
        specs = spec("kv_producer", folder), spec("kv_consumer", folder, report_all_hash_boundaries=True)
        with fleet(*specs) as started:
            yield started


@pytest.fixture
def pair(engines):
    for engine in engines:
        engine.heard = Subscriber(engine.flags["--kv-events-config"]["endpoint"])
        assert any(reset(engine) and engine.heard.receive(1) for _ in range(10)), "an idle reset is not heard"
    yield engines
    for engine in engines:
        engine.heard.close()


def reset(engine):
    assert_clean(engine)
    engine.post("/reset_prefix_cache", {})
    return True


def heard_until_reset(engine):
    """All that the engine has announced. Events have no other end mark than the one of a reset."""
    reset(engine)
    while True:
        for event in engine.heard.receive():
            if event["type"] == "AllBlocksCleared":
                return engine.heard
            engine.heard.apply(event)


def lengths(prefixes, prompt):
    return sorted(len(tokens) for tokens in prefixes.values() if list(tokens) == prompt[: len(tokens)])


def test_the_decoder_announces_each_block_and_boundary_once_where_vllm_leaves_an_orphan(pair):
    p, d = pair
    prompt = random_prompt(2 * BLOCK + 3 * UNIT + 9)
    hand_off(p, d, prompt)
    plain, heard = heard_until_reset(p), heard_until_reset(d)
    (full,) = heard.groups("full_attention")
    prefixes = heard.prefixes(full)
    assert lengths(prefixes, prompt) == [BLOCK, *range(2 * BLOCK, 2 * BLOCK + 4 * UNIT, UNIT)]
    assert heard.counts("stored", full) == dict.fromkeys(prefixes, 1)
    assert heard.orphans == []
    assert plain.orphans == [max(prefixes, key=lambda block_hash: len(prefixes[block_hash]))]


def test_a_failed_load_announces_nothing(pair):
    p, d = pair
    ticket = p.prefill(random_prompt(BLOCK + 100))
    with pytest.raises(HttpError, match="HTTP 500"):
        d.complete(random_prompt(BLOCK + 100), ticket)
    assert heard_until_reset(d).history == []


def test_promotion_and_eviction_remove_every_boundary(pair):
    p, d = pair
    prompt = random_prompt(BLOCK - 8)
    hand_off(p, d, prompt, max_tokens=12)
    for _ in range(BLOCKS):
        d.complete(random_prompt(UNIT + 1), max_tokens=1)
    heard = heard_until_reset(d)
    (full,) = heard.groups("full_attention")
    steps = [(step[0], step[2]) for step in heard.history if step[1] == full]
    count = BLOCK // UNIT - 1
    tail = [block_hash for _, block_hash in steps[:count]]
    assert steps[count : 2 * count] == [("removed", block_hash) for block_hash in reversed(tail)]
    assert heard.orphans == []
    assert lengths(heard.prefixes(full), prompt) == []
