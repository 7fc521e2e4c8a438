"""Repeats on vLLM 0.35 the tests that need vLLM but no model. One process, as the import takes a while."""

import pytest

from tests.newest import run_on_newest

TESTS = [
    "tests/contract",
    "tests/engine/test_describe.py",
    "tests/engine/test_identity.py",
    "tests/features",
    "tests/events",
    "tests/media",
]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_on_the_newest_vllm():
    run_on_newest("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not engines", *TESTS)
