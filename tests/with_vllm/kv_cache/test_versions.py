"""The newest vLLM's own specs and configurations. It cannot run a model without a GPU, but it builds them."""

import pickle
import sys
from pathlib import Path

import pytest

from nixl_connector.config import Settings
from nixl_connector.engine.kv_cache.fingerprint import fingerprints
from nixl_connector.layout.planner import pair
from tests.support import models, vllms
from tests.with_vllm.kv_cache.caches import Engine

pytestmark = pytest.mark.slow


def introductions(directory, tp):
    """This vLLM's version, and what an engine of each kind of model would tell a peer."""
    import vllm

    engines = [Engine(models.build(kind, directory), backend="FLASH_ATTN", tp=tp) for kind in models.KINDS]
    return vllm.__version__, [
        (fingerprints(engine.config, Settings())[0], engine.describe()[0]) for engine in engines
    ]


def test_the_cpu_build_and_the_newest_vllm_can_exchange_kv(tmp_path_factory, tmp_path):
    directory, file = tmp_path_factory.getbasetemp() / "models", tmp_path / "introductions"
    old_version, old = introductions(directory, tp=1)
    vllms.run_on(vllms.NEWEST, "-m", "tests.with_vllm.kv_cache.test_versions", directory, file)
    new_version, new = pickle.loads(file.read_bytes())
    assert (old_version[:4], new_version[:4]) == ("0.32", "0.35")
    for (old_fingerprint, old_ranks), (new_fingerprint, new_ranks) in zip(old, new, strict=True):
        assert old_fingerprint == new_fingerprint
        assert pair(old_ranks, new_ranks)
        assert pair(new_ranks, old_ranks)


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(introductions(Path(sys.argv[1]), tp=2)))
