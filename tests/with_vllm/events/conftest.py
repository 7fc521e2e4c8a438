import importlib

import pytest

from tests.with_vllm.harnesses import assert_clean


@pytest.fixture
def publishing():
    """Imported late, because it imports vLLM."""
    return importlib.import_module("tests.with_vllm.events.publishing")


@pytest.fixture
def heard(publishing):
    return publishing.heard


@pytest.fixture
def start(publishing):
    started = []

    def start(role, **options):
        started.append(publishing.publishing_harness(role, **options))
        return started[-1]

    yield start
    try:
        assert_clean(*started)
    finally:
        for engine in started:
            engine.subscriber.close()
            engine.close()
