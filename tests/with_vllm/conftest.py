import pytest

from nixl_connector.log import log
from tests.with_vllm.harnesses import assert_clean, harness

EXECUTORS = {
    "single-process": {},
    "multiprocess-async": {"aggregated": True, "async_scheduling": True},
    "single-process-async": {"async_scheduling": True},
}


@pytest.fixture(params=EXECUTORS)
def executor(request):
    return EXECUTORS[request.param]


@pytest.fixture
def start():
    """Starts harnesses, and afterwards checks that they hold nothing."""
    started = []

    def start(role, extra=(), **options):
        started.append(harness(role, extra, **options))
        return started[-1]

    yield start
    try:
        assert_clean(*started)
    finally:
        for engine in started:
            engine.close()


@pytest.fixture
def p(start, executor):
    return start("kv_producer", max_batched_tokens=40, max_seqs=8, **executor)


@pytest.fixture
def d(start, executor):
    return start("kv_consumer", **executor)


@pytest.fixture(params=["fail", "recompute"])
def policy(request):
    return request.param


@pytest.fixture
def from_0_32():
    """For a test of what vLLM 0.31 lacks. `make test` runs none of those on it."""
    from nixl_connector.engine.patches import release

    if release.predates(0, 32):
        pytest.skip("vLLM has this from 0.32 on")


@pytest.fixture
def caplog_vllm(caplog):
    """vLLM's logger passes nothing up to the root, where caplog listens."""
    import vllm  # noqa: F401 - its first import sets up logging, and would remove the handler.

    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)
