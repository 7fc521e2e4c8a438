"""Hand-offs between real engines whose caches differ in shape.

Engines are slow to start, so each pair differs in several ways at once and is used in both directions.
"""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nixl_connector.tools import process
from nixl_connector.tools.host import free_port
from tests.e2e.fleet import (
    HINTED,
    SMALL_STAGING,
    Client,
    Spec,
    assert_clean,
    assert_same,
    fleet,
    hand_off,
    hand_off_by_layer,
    model,
    random_prompt,
    rises,
    share_prefix,
)
from tests.support import vllms
from tests.support.collector import PROMPT_EXPORT, Trace, collecting

pytestmark = [pytest.mark.engines, pytest.mark.slow]

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
TP2 = {"--tensor-parallel-size": 2}


def spec(kind, flags, extra=SMALL_STAGING, **options):
    return Spec("kv_both", extra, model=model(kind), flags={"--max-model-len": 1024, **flags}, **options)


@pytest.fixture(params=["there", "back"])
def pair(request, engines):
    yield engines if request.param == "there" else engines[::-1]
    assert_clean(*engines)
    assert [engine.fallbacks().read() for engine in engines] == [0, 0]


class TestSlidingWindowAcrossTpAndBlockSize:
    WINDOW = 96
    TOKEN_BYTES = 2 * 4 * 2 * 64 * 4  # Layers of each kind, heads, key and value, head size, float32.

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        chunks = {"--max-num-batched-tokens": 128, "--max-num-seqs": 4}
        small, large = {"--block-size": 32, **chunks}, {"--block-size": 64, **chunks, **TP2}
        with fleet(spec("gemma3", small), spec("gemma3", large)) as started:
            yield started

    # At 127 and 159 the oldest token in the decoder's window is the last of a block.
    @pytest.mark.parametrize("length", [2, 33, 65, WINDOW + 1, 127, 159, 300])
    def test_the_answer_is_right(self, engines, pair, length):
        prompt = random_prompt(length, seed=f"{length} {pair[0].side_port}")
        assert_same(hand_off(*pair, prompt), engines[0].alone(prompt))

    def test_only_the_window_moves(self, pair):
        prefill, decode = pair
        block = decode.flags["--block-size"]
        window_blocks = -(-(self.WINDOW - 1) // block)
        expected = (384 + window_blocks * block) * self.TOKEN_BYTES
        with rises(decode.metric("vllm:nixl_received_bytes_total"), expected):
            hand_off(prefill, decode, random_prompt(385))

    def test_a_prefix_hit_on_either_side(self, engines, pair):
        prefill, decode = pair
        for engine, moved in ((prefill, None), (decode, 70)):
            cached = random_prompt(193)
            engine.complete(cached)
            prompt = cached + random_prompt(70)
            assert_same(hand_off(prefill, decode, prompt, moved), engines[0].alone(prompt))


class ByLogprobs:
    """The second engine's caches differ from the first's, but its answers do not."""

    @pytest.mark.parametrize("length", [2, 33, 150])
    def test_the_answer_is_right(self, pair, length):
        prompt = random_prompt(length, seed=f"{length} {pair[0].spec.flags} {pair[0].spec.env}")
        assert_same(hand_off(*pair, prompt), pair[1].alone(prompt))

    def test_layers_go_out_in_mid_step(self, engines):
        prompt = random_prompt(60)
        assert_same(hand_off_by_layer(*engines[::-1], prompt)[0], engines[0].alone(prompt))


class TestMlaAcrossTp(ByLogprobs):
    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        with fleet(spec("deepseek", {}), spec("deepseek", TP2)) as started:
            yield started


class TestUnevenPipelineStages(ByLogprobs):
    """No stage has the layers of any other."""

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        flags = {"--pipeline-parallel-size": 2, "--max-num-batched-tokens": 64, "--max-num-seqs": 4}
        splits = (spec("llama", flags, env={"VLLM_PP_LAYER_PARTITION": split}) for split in ("1,3", "3,1"))
        with fleet(*splits) as started:
            yield started

    def test_the_stages_are_real(self, engines):
        assert [len(engine.ask_workers("how_it_runs")) for engine in engines] == [2, 2]


class TestFp8AcrossBlockSize(ByLogprobs):
    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        fp8 = {"--kv-cache-dtype": "fp8"}
        with fleet(spec("llama", fp8), spec("llama", fp8 | {"--block-size": 32})) as started:
            yield started

    def test_a_value_is_one_byte(self, pair):
        with rises(pair[1].metric("vllm:nixl_received_bytes_total"), 64 * 4 * 4 * 2 * 64):
            hand_off(*pair, random_prompt(65))


class TestVllmsOwnAttentionKernels:
    """Everywhere else the stand-in has torch do their work, which must use the cache as they do."""

    def test_they_read_and_write_what_the_stand_in_does(self):
        own = spec("llama", {"--block-size": 32}, env={"STAND_IN_TRITON_ATTENTION": "1"})
        with fleet(own, spec("llama", {})) as (triton, in_torch):
            for pair in ((triton, in_torch), (in_torch, triton)):
                prompt = random_prompt(40)
                assert_same(hand_off(*pair, prompt, max_tokens=1), in_torch.alone(prompt, max_tokens=1))


class TestTheCpuBuild(ByLogprobs):
    """Its attention packs pages in its own way, and its model runner is the older one."""

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        small, large = {"--block-size": 32}, {"--block-size": 64, **TP2}
        cpu = [spec("gemma3", flags, vllm=vllms.CPU_BUILD) for flags in (small, large)]
        with fleet(*cpu) as started:
            yield started


class Recurrent:
    """These run only in bfloat16, where TP alone can reorder close tokens. So distributions are compared."""

    TOLERANCE = 0.15
    DISTRIBUTION = {"max_tokens": 1, "logprobs": 20, "return_tokens_as_token_ids": True}  # noqa: RUF012

    @pytest.mark.parametrize("length", [3, 70, 300])
    def test_the_state_arrives(self, pair, length):
        prefill, decode = pair
        prompt = random_prompt(length, seed=f"{length} {prefill.spec.flags}")
        answer = hand_off(prefill, decode, prompt, **self.DISTRIBUTION)
        self.assert_alike(answer, decode.alone(prompt, **self.DISTRIBUTION))

    def test_only_its_attention_layers_go_out_in_mid_step(self, engines):
        prompt = random_prompt(70)
        answer, layers = hand_off_by_layer(*engines, prompt, **self.DISTRIBUTION)
        self.assert_alike(answer, engines[1].alone(prompt, **self.DISTRIBUTION))
        assert all(layer.endswith("self_attn.attn") for layer in layers)

    def test_a_cached_state_is_shared_at_its_checkpoint(self, pair):
        prefix, rest = random_prompt(700, seed=f"shared {pair[0].spec.flags}"), random_prompt(30, seed=1)
        answer, loaded = share_prefix(*pair, prefix, rest, **self.DISTRIBUTION)
        assert 350 < loaded < 700
        self.assert_alike(answer, pair[1].alone(prefix + rest, **self.DISTRIBUTION))

    def assert_alike(self, *answers):
        found, expected = (answer["choices"][0]["logprobs"]["top_logprobs"][0] for answer in answers)
        errors = [abs(found[token] - expected[token]) for token in found.keys() & expected.keys()]
        assert len(errors) >= 15
        assert sum(errors) / len(errors) < self.TOLERANCE


class TestMamba2AcrossTp(Recurrent):
    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        flags = {"--dtype": "bfloat16", "--enable-prefix-caching": True}
        with fleet(spec("granite", flags, HINTED), spec("granite", flags | TP2, HINTED)) as started:
            yield started

    @pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
    def test_a_prefix_hit_on_either_side(self, pair, side):
        engine = pair[side]
        cached = random_prompt(700, seed=f"{side} {pair[0].spec.flags}")
        engine.complete(cached, max_tokens=1)
        prompt, hits = cached + random_prompt(30, seed=0), engine.metric("vllm:prefix_cache_hits_total")
        hits_before, loaded_before = hits.read(), pair[1].loaded_tokens.read()
        answer = pair[1].complete(prompt, pair[0].prefill(prompt), **self.DISTRIBUTION)
        hit = hits.read() - hits_before
        assert hit > 0
        assert pair[1].loaded_tokens.read() - loaded_before == len(prompt) - 1 - side * hit
        self.assert_alike(answer, pair[1].alone(prompt, **self.DISTRIBUTION))


class TestGatedDeltaNetAcrossTpAndConvolutionLayout(Recurrent):
    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        flags = {"--dtype": "bfloat16"}
        specs = (
            spec("qwen3-next", flags, HINTED, env={"VLLM_SSM_CONV_STATE_LAYOUT": "SD"}),
            spec("qwen3-next", flags | TP2, HINTED, env={"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}),
        )
        with fleet(*specs) as started:
            yield started


def hand_off_from(prefill, decode, headers):
    """Returns the ticket."""
    ticket = prefill.prefill(prompt := random_prompt(20), headers=headers)
    with rises(decode.loaded_tokens, 19):
        decode.complete(prompt, ticket, max_tokens=1)
    return ticket


class TestDataParallelAndSpeculation:
    """The two ranks share a host and a configured engine id. Only the third engine speculates."""

    @pytest.fixture(scope="class")
    @classmethod
    def collector(cls):
        with collecting() as started:
            yield started

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls, collector):
        traced = {"--otlp-traces-endpoint": collector.endpoint}
        flags = traced | {"--data-parallel-size": 2, "--api-server-count": 1}
        flags |= {"--block-size": 32, "--max-num-batched-tokens": 80, "--max-num-seqs": 8}
        parallel = spec("llama", flags, transfer={"engine_id": "same"}, env=PROMPT_EXPORT)
        speculating = spec("llama", traced | {"--speculative-config": NGRAM}, env=PROMPT_EXPORT)
        with fleet(parallel, speculating) as started:
            yield started
            assert_clean(*started)

    @pytest.mark.parametrize(("source", "target"), [(0, 1), (1, 0)])
    def test_each_rank_is_a_peer_of_its_own(self, engines, source, target):
        parallel, _ = engines
        prompt = random_prompt(200)
        labels = {"source": "external_kv_transfer", "engine": str(target)}
        ticket = parallel.prefill(prompt, headers={"X-data-parallel-rank": str(source)})
        assert ticket["remote_port"] == parallel.side_port + source
        with rises(parallel.metric("vllm:prompt_tokens_by_source_total", **labels), len(prompt) - 1):
            answer = parallel.complete(prompt, ticket, headers={"X-data-parallel-rank": str(target)})
        assert_same(answer, parallel.alone(prompt))

    @pytest.mark.parametrize(
        ("step", "is_traced"), [(1, True), (-1, False)], ids=["from a rank", "to a rank, with no traceparent"]
    )
    def test_a_routed_hand_off_is_in_its_requests_trace(self, engines, collector, step, is_traced, tmp_path):
        (prefill, decode), port, prompt, client = engines[::step], free_port(), random_prompt(200), Trace()
        command = [sys.executable, "-m", "nixl_connector", "route", "--port", str(port)]
        command += ["--prefill", prefill.url, "--decode", decode.url]
        received = decode.metric("vllm:nixl_received_bytes_total")
        before = received.read()
        with process.Server("route", command, url=f"http://127.0.0.1:{port}", log=tmp_path / "log") as router:
            process.wait_healthy([router], 60)
            with rises(decode.loaded_tokens, len(prompt) - 1):
                answer = Client(router.url).complete(prompt, headers=client.headers if is_traced else {})

        (load,) = collector.wait_for("nixl.load", request=answer["id"], error=None)
        assert ((load.trace, load.parent) == (client.id, client.parent)) == is_traced
        legs = collector.wait_for("llm_request", 2, trace=load.trace, parent=load.parent)
        (decode_leg,) = (leg for leg in legs if leg.attributes["gen_ai.usage.completion_tokens"] > 1)
        assert decode_leg.start_ns < load.start_ns < load.end_ns < decode_leg.end_ns
        for phase in ("queue", "wire", "exposed"):
            (child,) = collector.wait_for(f"nixl.{phase}", trace=load.trace, parent=load.id)
            assert load.start_ns <= child.start_ns < child.end_ns <= load.end_ns
        assert load.attributes["nixl.bytes"] == received.read() - before
        assert load.attributes["nixl.tokens"] == len(prompt) - 1
        peer, path = load.attributes["nixl.peer"], load.attributes["nixl.path"]
        assert peer in [f"127.0.0.1:{prefill.side_port + rank}" for rank in range(2)]
        for series, label in [("peer_received_bytes", {"peer": peer}), ("received_bytes", {"path": path})]:
            assert decode.metric(f"vllm:nixl_{series}_total", **label).peek() >= load.attributes["nixl.bytes"]

    def test_a_hold_is_in_its_requests_trace(self, engines, collector):
        (prefill, decode), prompt, client = engines, random_prompt(100), Trace()
        hand_off(prefill, decode, prompt, headers=client.headers)
        (hold,) = collector.wait_for("nixl.hold", trace=client.id, parent=client.parent, error=None)
        assert hold.attributes["nixl.result"] == "loaded"

    def test_a_router_is_told_to_push_only_if_it_chooses_the_rank(self, engines):
        (parallel, other), pinned = engines, {"X-data-parallel-rank": "0"}
        for rank in "01":
            hand_off_from(parallel, other, {"X-data-parallel-rank": rank})
        assert hand_off_from(parallel, other, pinned).get("transfer_mode") == "push"
        assert "transfer_mode" not in hand_off_from(parallel, other, {})

    @pytest.mark.parametrize("dispatch", ["sequential", "concurrent"])
    def test_chunked_prefill_and_prefix_hits_across_ranks(self, engines, dispatch):
        """The whole matrix at once, so that each rank mixes prefills, loads and decodes in its steps."""
        parallel, lone = engines
        cases = list(itertools.product((0, 1), (0, 64, 224), (0, 96, 224)))  # Source rank, its hit, D's hit.
        prompts = [random_prompt(226 + 7 * index) for index in range(len(cases))]
        ranks = [{"headers": {"X-data-parallel-rank": str(rank)}} for rank in (0, 1)]
        for prompt, (source, source_hit, target_hit) in zip(prompts, cases, strict=True):
            parallel.complete(prompt[: source_hit + 1], max_tokens=1, **ranks[source])
            parallel.complete(prompt[: target_hit + 1], max_tokens=1, **ranks[1 - source])

        def both_legs(prompt, case):
            source = case[0]
            leg = legs.submit(parallel.prefill, prompt, **ranks[source])
            early = {"do_remote_prefill": True, "remote_host": "localhost"}
            early["remote_port"] = parallel.side_port + source
            ticket = early if dispatch == "concurrent" else leg.result()
            return parallel.complete(prompt, ticket, **ranks[1 - source])

        moved = sum(len(prompt) - 1 - case[2] for prompt, case in zip(prompts, cases, strict=True))
        with (
            rises(parallel.loaded_tokens, moved),
            ThreadPoolExecutor(len(cases)) as legs,
            ThreadPoolExecutor(len(cases)) as clients,
        ):
            answers = list(clients.map(both_legs, prompts, cases))
            for answer, expected in zip(answers, clients.map(lone.alone, prompts), strict=True):
                assert_same(answer, expected)

    def test_ngram_speculation_on_one_side(self, engines):
        plain, speculating = engines
        for prefill, decode in ((plain, speculating), (speculating, plain)):
            # With few tokens to choose from, the output is always found in the prompt, which yields drafts.
            prompt = [100] * 6 + [101] * 6 + [100 + token % 2 for token in random_prompt(200)]
            options = {"max_tokens": 24, "allowed_token_ids": [100, 101]}
            assert_same(hand_off(prefill, decode, prompt, **options), plain.alone(prompt, **options))
        assert speculating.metric("vllm:spec_decode_num_draft_tokens_total").read() > 0
