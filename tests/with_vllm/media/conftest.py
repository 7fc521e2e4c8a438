import importlib

import pytest

from tests.with_vllm.harnesses import assert_clean


@pytest.fixture
def seeing():
    """Imported late, because it imports vLLM."""
    return importlib.import_module("tests.with_vllm.media.seeing")


@pytest.fixture
def start(seeing):
    """Starts harnesses. Afterwards those with their guards must hold nothing."""
    started = {}

    def start(role, guarded=True, **options):
        engine = seeing.seeing_harness(role, guarded=guarded, **options)
        started[engine] = guarded
        return engine

    yield start
    try:
        if all(started.values()):
            assert_clean(*started)
    finally:
        for engine in started:
            engine.close()
