"""Installing the package into a platform's image must change nothing there."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from nixl_connector.tools.doctor.software import LEAST_NIXL
from tests.support import vllms

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
OURS = [Requirement(text) for text in PROJECT["dependencies"]]

# The oldest version that each platform's own requirements allow, from the metadata of its packages.
THROUGH_VLLM = {
    "numpy": "2.0",  # By opencv-python-headless.
    "psutil": "7.0",  # vLLM takes any, so an image has the newest of its day.
    "rich": "13.7.1",  # By fastapi[standard].
    "yarl": "1.17.0",  # By aiohttp.
}
PLATFORMS = {
    "ai-dynamo[vllm] 1.6.1": {
        "vllm": "0.31.0",
        "nixl": "1.4.1",
        "aiohttp": "3.14.3",
        "msgspec": "0.19.0",
        "prometheus-client": "0.23.1",
        "pyzmq": "26.0.0",
    },
    "ray[llm] 2.61.0": {
        "vllm": "0.34.0",
        "nixl": "1.5.2",
        "aiohttp": "3.14.4",
        "msgspec": "0.19.0",  # As for psutil.
        "prometheus-client": "0.18.0",
        "pyzmq": "25.0.0",
    },
}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_platform_has_all_that_we_need(platform):
    has = THROUGH_VLLM | PLATFORMS[platform]
    assert has["vllm"] in vllms.OFFICIAL
    for ours in OURS:
        assert not ours.extras and ours.specifier.contains(has[ours.name]), ours


def test_nothing_but_nixls_next_major_version_is_too_new():
    limits = [f"{ours.name}{limit}" for ours in OURS for limit in ours.specifier if limit.operator != ">="]
    assert limits == ["nixl<2"]


def test_the_oldest_nixl_that_is_allowed_is_the_one_that_is_tested():
    assert f"nixl>={vllms.OLDEST_NIXL},<2" in PROJECT["dependencies"]
    assert ".".join(map(str, LEAST_NIXL)) == vllms.OLDEST_NIXL
