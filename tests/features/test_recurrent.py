"""Updates, resets and turns where half the layers are recurrent. These rigs count tokens, and check no KV."""

import pytest

from tests.contract.rigs import PREFILL_LEG, assert_clean, finish, hand_off, outcome
from tests.events.conftest import heard, publishing, start  # noqa: F401
from tests.features.trainer import reset

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 175))


@pytest.fixture
def hybrid(start):  # noqa: F811
    return lambda role, **options: start(role, unit=4, max_batched_tokens=32, max_seqs=4, **options)


@pytest.mark.parametrize("resets", [False, True])
def test_an_update_after_each_step_of_a_prefill(hybrid, heard, resets):  # noqa: F811
    p, d = hybrid("kv_producer", async_scheduling=True), hybrid("kv_consumer", async_scheduling=True)
    for steps in (1, 2):
        leg = p.add(PROMPT, PREFILL_LEG)
        for _ in range(steps):
            p.step()
        for engine in (p, d):
            engine.core.set_weight_version(f"step-{steps}")
            assert not resets or reset(engine)
        job = finish(d.add(PROMPT, finish(leg, p).ticket, max_tokens=3), p, d)
        assert outcome(job) == ("length", 74 if resets else 0)
        assert resets or finish(p.add(PROMPT), p).local_tokens == 0
        for engine in (p, d):
            engine.core.set_weight_version(f"step-{steps} again")
    assert_clean(p, d)
    assert not heard(d).entries
    assert outcome(hand_off(p, d, PROMPT)) == ("length", 74)


@pytest.mark.parametrize(("kept", "taken"), [(95, 94), (90, 0)], ids=["continued", "edited"])
def test_a_state_is_taken_back_only_at_its_exact_length(hybrid, kept, taken):
    extra = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 1}
    p, d = hybrid("kv_both", extra=extra), hybrid("kv_consumer", extra=extra)
    job = hand_off(p, d, PROMPT, max_tokens=20)
    assert reset(p)
    history = [*[*PROMPT, *job.tokens][:kept], *range(500, 510)]
    leg = finish(p.add(history, {**job.ticket, "do_remote_decode": True}), p, d)
    assert outcome(leg) == ("length", taken)
    job = finish(d.add(history, leg.ticket), p, d)
    assert job.local_tokens + job.external_tokens == len(history) - 1
    assert reset(d)
