"""Hand-offs between real engines that speculate with a drafter, whose KV must arrive too.

The main model verifies every draft, so wrong KV in the drafter changes no answer. It shows in the drafts.
"""

import pytest

from tests.e2e.fleet import (
    HINTED,
    Spec,
    assert_clean,
    assert_same,
    fleet,
    hand_off,
    hand_off_by_layer,
    random_prompt,
    scratch,
    share_prefix,
)
from tests.support import drafters

pytestmark = [pytest.mark.engines, pytest.mark.slow]

CHUNKS = {"--max-num-batched-tokens": 128, "--max-num-seqs": 4}
ANSWER = {"max_tokens": 12}


def specs(model, speculation, flags):
    flags = CHUNKS | flags | {"--speculative-config": speculation}
    return [Spec(role, HINTED, model=model, flags=flags) for role in ("kv_producer", "kv_consumer")]


def accepting(engine, request):
    """The answer, and how many of its tokens were accepted drafts."""
    accepted = engine.metric("vllm:spec_decode_num_accepted_tokens_total")
    before = accepted.read()
    answer = request()
    return answer, accepted.read() - before


class Drafter:
    @pytest.mark.parametrize("length", [3, 41, 150])
    def test_its_kv_is_a_lone_engines_at_every_position(self, engines, length):
        """The drafter's last KV needs the prompt's last token, which a recurrent model's prefill skips."""
        (p, d), prompt = engines, random_prompt(length, seed=f"kv {length}")
        hand_off(p, d, prompt, max_tokens=1)
        self.assert_drafters_kv_is_right(d, prompt)

    def test_a_shared_prefix_has_its_kv_too(self, engines):
        prefix, rest = random_prompt(400, seed="shared"), random_prompt(10, seed="rest")
        assert share_prefix(*engines, prefix, rest, max_tokens=1)[1] > 200
        self.assert_drafters_kv_is_right(engines[1], prefix + rest)

    def assert_drafters_kv_is_right(self, d, prompt):
        length = len(prompt)
        (found,) = d.ask_workers("last_requests_kv", self.LAYER, str(length - 1))
        d.alone(prompt, max_tokens=1)
        (expected,) = d.ask_workers("last_requests_kv", self.LAYER, str(length - 1))
        assert len(found) == length - 1
        for position, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert any(one) and one == pytest.approx(other, abs=self.TOLERANCE), position

    def test_its_layers_wait_for_the_seal(self, engines):
        _, layers = hand_off_by_layer(*engines, random_prompt(100), max_tokens=1)
        assert self.LAYER not in layers


class TestEagle(Drafter):
    LAYER, TOLERANCE = "model.layers.3.self_attn.attn", 1e-3

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        target, head = drafters.eagle(scratch())
        speculation = {"method": "eagle", "model": str(head), "num_speculative_tokens": 3}
        with fleet(*specs(target, speculation, {})) as started:
            yield started
            assert_clean(*started)

    @pytest.mark.parametrize("length", [64, 65, 300])
    def test_as_many_drafts_are_accepted_as_on_a_lone_engine(self, engines, length):
        (p, d), prompt = engines, random_prompt(length, seed=length)
        answer, accepted = accepting(d, lambda: hand_off(p, d, prompt, **ANSWER))
        expected, accepted_alone = accepting(d, lambda: d.alone(prompt, **ANSWER))
        assert_same(answer, expected)
        assert accepted == accepted_alone >= 4


class TestMtpOfARecurrentModel(Drafter):
    LAYER, TOLERANCE = "mtp.layers.0.self_attn.attn", 0.1

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        speculation = {"method": "mtp", "num_speculative_tokens": 1}
        with fleet(*specs(drafters.mtp(scratch()), speculation, {"--dtype": "bfloat16"})) as started:
            yield started
            assert_clean(*started)

    def test_drafts_are_accepted(self, engines):
        (p, d), prompt = engines, random_prompt(200, seed=0)
        _, accepted = accepting(d, lambda: hand_off(p, d, prompt, **ANSWER))
        assert accepted >= 3
