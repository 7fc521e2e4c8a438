"""`report_all_hash_boundaries` on vLLM's real scheduler, with blocks of 16 tokens hashed every 4."""

import random
from types import SimpleNamespace

import pytest

from nixl_connector.errors import SetupError
from nixl_connector.log import log
from tests.with_vllm.harnesses import assert_clean, finish, hand_off, harness, outcome, run_until

pytestmark = pytest.mark.slow

UNIT = 4
REPORT = {"report_all_hash_boundaries": True}
PROMPT = tuple(range(100, 145))  # Two blocks, three units and a token.


@pytest.fixture
def hybrid(start):
    return lambda role="kv_both", extra=REPORT, **options: start(role, unit=UNIT, extra=extra, **options)


def run(engine, prompt, **fields):
    return finish(engine.add(prompt, **fields), engine)


def full_group(subscriber):
    (group,) = subscriber.groups("full_attention")
    return group


def prefixes(subscriber):
    return sorted(subscriber.prefixes(full_group(subscriber)).values())


def cut(prompt, *ends):
    return [tuple(prompt[:end]) for end in ends]


def test_vllm_alone_announces_a_block_whose_parent_it_never_published(hybrid, heard):
    engine = hybrid(extra={})
    run(engine, PROMPT)
    assert len(heard(engine).orphans) == 1


@pytest.mark.parametrize(
    ("length", "ends"),
    [(5, (4,)), (13, (4, 8, 12)), (33, (16, 32)), (45, (16, 32, 36, 40, 44)), (32, (16, 20, 24, 28, 32))],
)
def test_every_boundary_is_announced_once_and_after_its_parent(hybrid, heard, length, ends):
    from nixl_connector.engine.patches import release

    if length == 32 and release.predates(0, 32):  # It keeps no entry short of a prompt's last token.
        ends = (16, 32)
    engine = hybrid()
    for _ in range(2):
        run(engine, PROMPT[:length])
    subscriber = heard(engine)
    assert subscriber.orphans == []
    assert prefixes(subscriber) == cut(PROMPT, *ends)
    assert {
        subscriber.copies[key]
        for key, entry in subscriber.entries.items()
        if key[0] == 0 and len(entry.tokens) == UNIT
    } <= {1}


@pytest.mark.parametrize("hash_lookahead", [0, 1])
@pytest.mark.parametrize(
    "parts",
    [([1], "cat", [5]), ([1, 2], "owl", range(6), "cat", [5], "dog", [1]), (range(24), "cat", range(11))],
    ids=["with-salt", "between-images", "image-from-the-block-before"],
)
def test_tokens_and_keys_are_those_of_an_engine_whose_blocks_are_one_unit(
    start, hybrid, publishing, parts, hash_lookahead
):
    from tests.with_vllm.media.seeing import compose

    request = compose(*parts)
    announced = []
    for engine in (
        hybrid(hash_lookahead=hash_lookahead),
        start("kv_both", block_size=UNIT, hash_lookahead=hash_lookahead),
    ):
        run(engine, cache_salt="salt", **request)
        announced.append(
            {key[1]: entry for key, entry in publishing.heard(engine).entries.items() if key[0] == 0}
        )
    units = {key: entry for key, entry in announced[0].items() if len(entry.tokens) == UNIT}
    lookahead = getattr(engine.config, "num_hash_lookahead_tokens", 0)
    assert [bool(entry.lookahead) for entry in units.values()] == [bool(lookahead)] * 3
    assert units.items() <= announced[1].items()
    assert any("cat" in str(entry.keys) or "dog" in str(entry.keys) for entry in units.values())


def test_a_decoder_announces_the_boundaries_of_what_it_loaded(hybrid, heard):
    p, d = hybrid("kv_producer"), hybrid("kv_consumer")
    assert outcome(hand_off(p, d, PROMPT, max_tokens=2)) == ("length", 44)
    assert prefixes(heard(d)) == cut(PROMPT, 16, 32, 36, 40, 44)
    assert set(heard(d).counts("stored", full_group(heard(d))).values()) == {1}
    assert heard(p).orphans == heard(d).orphans == []


def test_promotion_removes_them_before_the_full_block_is_announced(hybrid, heard):
    engine = hybrid()
    run(engine, PROMPT[:13], max_tokens=5)
    subscriber = heard(engine)
    group = full_group(subscriber)
    lengths = {block_hash: len(tokens) for block_hash, tokens in subscriber.prefixes(group).items()}
    steps = [(what, lengths[block_hash]) for what, owner, block_hash in subscriber.history if owner == group]
    stored = [("stored", 4), ("stored", 8), ("stored", 12)]
    assert steps[:7] == [*stored, ("removed", 12), ("removed", 8), ("removed", 4), ("stored", 16)]
    # vLLM then enters the prompt's end in its cache anew, and does serve it.
    assert steps[7:] == stored
    assert run(engine, PROMPT[:13]).local_tokens == 12


def test_a_boundary_that_prompts_share_goes_with_the_last_of_them(hybrid, heard):
    engine = hybrid()
    prompts = [PROMPT[:13], (*PROMPT[:9], 1, 2, 3, 4), PROMPT[:5]]
    jobs = [engine.add(prompt, max_tokens=2) for prompt in prompts]
    engine.step()
    manager = engine.scheduler.kv_cache_manager
    blocks = [manager.get_block_ids(job.request.request_id)[full_group(heard(engine))][0] for job in jobs]
    run_until(lambda: all(job.finished for job in jobs), engine)
    assert prefixes(heard(engine)) == sorted([*cut(PROMPT, 4, 8, 12), prompts[1][:12]])

    for block, left in zip(blocks, ([*cut(prompts[1], 4, 8, 12)], cut(PROMPT, 4), []), strict=True):
        manager.evict_blocks({block})
        assert_clean(engine)
        assert prefixes(heard(engine)) == left


def test_after_a_reset_they_are_announced_afresh(hybrid, heard):
    engine = hybrid()
    for _ in range(2):
        run(engine, PROMPT)
        assert prefixes(heard(engine)) == cut(PROMPT, 16, 32, 36, 40, 44)
        assert engine.core.reset_prefix_cache()
        assert_clean(engine)
        assert heard(engine).entries == {}


def cached(engine, group):
    """The hashes by which vLLM finds a block of the group."""
    from vllm.v1.core import kv_cache_utils as hashing

    keys = engine.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block._cache
    ours = [key for key in keys if hashing.get_group_id(key) == group]
    return {hashing.maybe_convert_block_hash(hashing.get_block_hash(key)) for key in ours}


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_under_churn_the_events_mirror_the_cache_and_nothing_else_changes(hybrid, heard, asynchronous):
    options = {"num_blocks": 24, "max_batched_tokens": 32, "async_scheduling": asynchronous}
    engines = reporting, plain = hybrid(**options), hybrid(extra={}, **options)
    chance, hits = random.Random(0), []
    for _ in range(40):
        prompts = [
            (*PROMPT[: chance.randint(5, 45)], *[chance.randrange(3)] * chance.randrange(9)) for _ in range(4)
        ]
        lengths = [chance.choice([1, 1, 20]) for _ in prompts]
        jobs = [[e.add(one, max_tokens=n) for one, n in zip(prompts, lengths, strict=True)] for e in engines]
        assert_clean(*engines)
        assert [job.local_tokens for job in jobs[0]] == [job.local_tokens for job in jobs[1]]
        hits += [job.local_tokens for job in jobs[0]]

        subscriber = heard(reporting)
        group = full_group(subscriber)
        expected = cached(reporting, group)
        assert expected == cached(plain, group)
        for block_hash in list(expected):  # And what leads up to each, inside its block.
            while len((entry := subscriber.entries[group, block_hash]).tokens) == UNIT:
                expected.add(block_hash)
                if (group, block_hash := entry.parent) not in subscriber.entries:
                    break
        assert {block_hash for owner, block_hash in subscriber.entries if owner == group} == expected

    assert subscriber.orphans == [] != heard(plain).orphans
    assert subscriber.counts("removed", group) and any(hit % 16 for hit in hits)
    (recurrent,) = subscriber.groups("mamba")
    ours, vllms = ([step for step in heard(e).history if step[1] == recurrent] for e in engines)
    assert ours == vllms != []


def test_without_kv_events_the_setting_says_that_it_is_idle(monkeypatch):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda message, *_: warnings.append(message))
    with harness("kv_both", REPORT):
        assert any("--kv-events-config" in message for message in warnings)


def test_a_vllm_without_the_wrapped_method_is_refused_at_start_up(monkeypatch):
    from vllm.v1.core.block_pool import BlockPool

    from nixl_connector.engine.patches import report_hash_boundaries

    pool = BlockPool(4, enable_caching=True, hash_block_size=UNIT, enable_kv_cache_events=True)
    monkeypatch.delattr(BlockPool, "cache_partial_block")
    with pytest.raises(SetupError, match="BlockPool has no cache_partial_block"):
        report_hash_boundaries(pool, SimpleNamespace(kv_cache_groups=[]))
