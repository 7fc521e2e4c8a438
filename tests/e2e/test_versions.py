"""Each official vLLM against the newest, on real engines, as in a fleet that is being upgraded.

The oldest has the oldest NIXL too.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import metadata

import pytest

from tests.e2e.fleet import (
    HINTED,
    SMALL_STAGING,
    Spec,
    assert_clean,
    assert_same,
    fleet,
    fork_server,
    hand_off,
    hand_off_by_layer,
    model,
    random_prompt,
    share_prefix,
)
from tests.support import vllms

pytestmark = [pytest.mark.engines, pytest.mark.slow]


@contextmanager
def one_of_each(name, config):
    with ThreadPoolExecutor() as pool:  # Each takes long to import.
        list(pool.map(fork_server, vllms.OFFICIAL))
    with fleet(*(Spec("kv_both", config, model=model(name), vllm=one) for one in vllms.OFFICIAL)) as started:
        yield dict(zip(vllms.OFFICIAL, started, strict=True))


class HandOffs:
    @pytest.mark.parametrize("version", vllms.OFFICIAL)
    def test_it_runs_as_on_a_gpu(self, engines, version):
        assert engines[version].ask_workers("how_it_runs") == [
            {
                "vllm": version,
                "nixl": vllms.OLDEST_NIXL if version == vllms.OLDEST else metadata.version("nixl"),
                "runner": "vllm.v1.worker.gpu.model_runner",
                "executor": "uni",
                "async_scheduling": True,
            }
        ]

    @pytest.mark.parametrize("version", vllms.OFFICIAL[:-1])
    def test_kv_goes_both_ways(self, engines, version):
        older, newest = engines[version], engines[vllms.NEWEST]
        for prefill, decode in ((older, newest), (newest, older)):
            prompt = random_prompt(150)
            assert_same(hand_off(prefill, decode, prompt), decode.alone(prompt))
        assert_clean(older, newest)

    @pytest.mark.parametrize("version", vllms.OFFICIAL)
    def test_its_hooks_send_layers_in_mid_step(self, engines, version):
        prefill, prompt = engines[version], random_prompt(150)
        decode = next(engine for engine in engines.values() if engine is not prefill)
        assert_same(hand_off_by_layer(prefill, decode, prompt)[0], decode.alone(prompt))


class TestLlama(HandOffs):
    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        with one_of_each("llama", SMALL_STAGING) as started:
            yield started


class TestGemma3SharingPrefixes(HandOffs):
    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        with one_of_each("gemma3", HINTED) as started:
            yield started

    @pytest.mark.parametrize("version", vllms.OFFICIAL[:-1])
    def test_prefixes_go_both_ways(self, engines, version):
        older, newest = engines[version], engines[vllms.NEWEST]
        for source, asker in ((older, newest), (newest, older)):
            prefix, rest = random_prompt(170), random_prompt(10)
            answer, loaded = share_prefix(source, asker, prefix, rest)
            assert loaded in (128, 160)  # Blocks are of 64 tokens from 0.34 on, and of 16 before.
            assert_same(answer, asker.alone(prefix + rest))
