"""Requests that return to the engines with their prefix, and those that skip the prefill."""

import pytest

from nixl_connector.cli import main
from nixl_connector.router import apis, bodies, dispatch, prefixes
from nixl_connector.router.pool import Affinity, Pool
from nixl_connector.router.prefixes import Prefixes, Prompt
from tests.unit.router.mocks import TEXT, eventually

SEQUENTIAL = ("--dispatch", "sequential")
SYSTEM = {"role": "system", "content": "Be brief. " * 60}


def turn(name, number):
    messages = [SYSTEM, {"role": "user", "content": f"I am {name}. " * 800}]
    return messages + [{"role": "assistant", "content": TEXT}, {"role": "user", "content": "Why?"}] * number


def prompt(api=apis.COMPLETIONS, **body):
    return Prompt(api, bodies.parse_request(bodies.encode(body)))


def engines_of(routed, messages, **options):
    routed.order.clear()
    routed.chat(messages, **options)
    return tuple(routed.order)


def test_conversations_spread_out_and_each_returns_to_its_own_engines(routed):
    routed.start(*SEQUENTIAL, prefill=3, decode=3)
    first = {name: engines_of(routed, turn(name, 0)) for name in ("one", "two", "six")}
    assert len({engine for pair in first.values() for engine in pair}) == 6
    for number in (1, 2):
        for name in reversed(first):
            assert engines_of(routed, turn(name, number)) == first[name]


def test_without_affinity_they_take_turns(routed):
    routed.start(*SEQUENTIAL, "--no-affinity", prefill=2, decode=2)
    assert [engines_of(routed, turn("one", number)) for number in range(2)] == [("p0", "d0"), ("p1", "d1")]


@pytest.mark.parametrize(
    ("side", "loads", "returns"),
    [
        ("prefill", (1, 0), True),
        ("prefill", (2, 0), False),
        ("decode", (4, 0), True),
        ("decode", (5, 0), False),
        ("decode", (129, 100), True),
        ("decode", (130, 100), False),
    ],
)
def test_load_outweighs_a_prefix(side, loads, returns):
    pool, text = Pool(side, None), prompt(prompt="x" * 5000)
    pool.update(["has it", "lacks it"])
    for engine, load in zip(pool.engines, loads, strict=True):
        engine.mark_up(None)
        engine.ranks[0].legs.update(range(load))
    pool.engines[0].ranks[0].prefixes.add(text, now=0)
    assert (pool.pick(Affinity(text)).engine.url == "has it") is returns


@pytest.mark.parametrize("other", [{"model": "adapter"}, {"cache_salt": "tenant"}])
def test_a_prefix_is_of_one_model_and_salt(other):
    seen = Prefixes()
    seen.add(prompt(prompt="x" * 2000), now=0)
    assert seen.pieces_of(prompt(prompt="x" * 1100 + "y" * 900)) == 2
    assert seen.pieces_of(prompt(prompt="x" * 2000, **other)) == 0


def test_the_ends_of_the_oldest_prompts_are_forgotten_first(monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_PIECES", 6)
    seen, old, new = Prefixes(), prompt(prompt="x" * 2100), prompt(prompt="y" * 2100)
    seen.add(old, now=1), seen.add(new, now=2)
    assert (seen.pieces_of(old), seen.pieces_of(new), seen.pieces_of(old, since=1.5)) == (2, 4, 0)


def test_a_huge_prompt_takes_few_entries():
    assert len(prompt(prompt="x" * 20 * 2**20).digests) == 2048 + 19


@pytest.mark.parametrize(
    ("api", "body", "tokens"),
    [
        (apis.COMPLETIONS, {"prompt": "x" * 398}, 100),
        (apis.COMPLETIONS, {"prompt": [7] * 100, "prompt_embeds": None}, 100),
        (apis.TOKENS, {"token_ids": [100_000] * 100}, 100),
        (apis.COMPLETIONS, {"prompt": 'a quoted "image_url": is text'}, pytest.approx(8, abs=1)),
        (apis.TOKENS, {"token_ids": [1], "features": {}}, float("inf")),
        (apis.CHAT, {"messages": [{"content": [{"image_url": {"url": "u"}}]}]}, float("inf")),
        (apis.ANTHROPIC, {"messages": [{"content": [{"type": "image", "source": {}}]}]}, float("inf")),
    ],
)
def test_the_estimate_of_tokens(api, body, tokens):
    assert prompt(api, **body).tokens_after(0) == tokens


def test_no_prompt_skips_the_prefill_by_default(routed):
    assert engines_of(routed.start(), [{"role": "user", "content": "Hi"}]) == ("p0", "d0")


def test_a_prompt_with_little_left_to_compute_skips_the_prefill(routed, monkeypatch):
    routed.start(*SEQUENTIAL, "--skip-prefill-below", "256", "--enable-admin", decode=2)
    assert engines_of(routed, [{"role": "user", "content": "Hi"}]) == ("d0",)
    assert engines_of(routed, turn("one", 0)) == ("p0", "d1")
    assert engines_of(routed, turn("one", 1)) == ("d1",)
    assert routed.ds[1].seen[-1].params is None
    assert engines_of(routed, turn("one", 30)) == ("p0", "d1")
    assert routed.metric("without_prefill_total", reason="short_prompt") == 2

    routed.http("/reset_prefix_cache", b"")
    assert engines_of(routed, turn("one", 31))[0] == "p0"
    monkeypatch.setattr(dispatch, "CACHED_FOR_S", 0)
    assert engines_of(routed, turn("one", 32))[0] == "p0"


def test_skipping_needs_affinity(capsys):
    assert (
        main(["route", "--prefill", "1", "--decode", "2", "--no-affinity", "--skip-prefill-below", "1k"]) == 1
    )
    assert "leave one out" in capsys.readouterr().err


def test_a_burst_that_does_not_skip_is_spread_by_the_load_after_its_prefills(routed, background):
    routed.start(*SEQUENTIAL, "--skip-prefill-below", "16", decode=2).chat(turn("one", 0))
    for engine in routed.engines:
        engine.gates.add("answer")
    answers = [background(routed.chat, turn("one", 20)) for _ in range(8)]
    eventually(lambda: len(routed.p.seen) == 9)
    routed.p.gates.clear()
    eventually(lambda: sum(len(engine.seen) for engine in routed.ds) == 9)
    assert [len(engine.seen) for engine in routed.ds] == [7, 2]
    routed.d.gates.clear(), routed.ds[1].gates.clear()
    assert all(answer.result() for answer in answers)
