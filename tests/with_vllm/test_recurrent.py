"""Which tokens are handed off, and what is sampled, where half the layers are recurrent.

The harness has no recurrent forward pass, so these tests count tokens and check no KV. A state's bytes are
checked in kv_cache/test_describe.py, and on real models in tests/e2e/test_shapes.py and test_drafters.py.
"""

from unittest import mock

import pytest

from tests.with_vllm.events.conftest import heard, publishing, start  # noqa: F401
from tests.with_vllm.harnesses import PREFILL_LEG, assert_clean, finish, hand_off, outcome
from tests.with_vllm.trainer import reset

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


def sampled_with(p, job):
    """Runs the prefill leg, and returns the sampling parameters that the workers were given."""
    given = []
    p.controls.during_forward = lambda step: given.extend(
        new.sampling_params for new in step.scheduled_new_reqs
    )
    finish(p.submit(job), p)
    (params,) = given
    return params


def test_a_drafter_is_given_the_prompts_last_token_whatever_the_client_asked_for(hybrid):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.request import Request

    p, d = hybrid("kv_producer", drafts=1), hybrid("kv_consumer", drafts=1)
    last = PROMPT[-1]
    asked = SamplingParams(
        max_tokens=4,
        min_tokens=3,
        logprobs=2,
        stop_token_ids=[last, 0],
        allowed_token_ids=[1, 2],
        logit_bias={last: -100},
        structured_outputs=StructuredOutputsParams(choice=["yes", "no"]),
        extra_args={"kv_transfer_params": dict(PREFILL_LEG)},
    )
    asked._bad_words_token_ids = [[last]]
    job = p.prepare(PROMPT)
    job.request = Request("leg", list(PROMPT), asked, None, block_hasher=p.core.request_block_hasher)
    grammar = job.request.structured_output_request.grammar = mock.Mock(
        **{"accept_tokens.return_value": False}
    )

    params = sampled_with(p, job)
    assert params.allowed_token_ids == [last]
    assert not (
        params.min_tokens or params.bad_words_token_ids or params.logit_bias or params.structured_outputs
    )
    assert not grammar.mock_calls
    assert (params.logprobs, asked.allowed_token_ids) == (2, [1, 2])
    assert (job.finish_reason, len(job.tokens)) == ("length", 1)
    assert outcome(finish(d.add(PROMPT, job.ticket), p, d)) == ("length", 74)


@pytest.mark.parametrize(("drafts", "last"), [(0, 7), (1, 10**6)], ids=["no drafter", "beyond the logits"])
def test_sampling_is_otherwise_left_alone(hybrid, drafts, last):
    p, d = hybrid("kv_producer", drafts=drafts), hybrid("kv_consumer", drafts=drafts)
    job = p.prepare([*PROMPT, last], PREFILL_LEG)
    assert sampled_with(p, job).allowed_token_ids is None
    assert outcome(finish(d.add([*PROMPT, last], job.ticket), p, d)) == ("length", 75)
