"""Installs from a wheel and from a git URL. The latter's `up` runs in test_routers.py."""

import re

import pytest

from nixl_connector.tools.host import free_port
from nixl_connector.tools.process import Server
from tests.support import models
from tests.support.installs import LAUNCH, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(params=["from_wheel", "from_git"])
def installed(request):
    return request.getfixturevalue(request.param)


def test_the_install_is_whole_and_stands_alone(installed):
    (package,) = installed.home.glob("lib/python*/site-packages/nixl_connector")
    code = "import nixl_connector; print(*nixl_connector.__path__)"
    assert installed.run("python", "-c", code).strip() == str(package)
    assert {file.relative_to(package) for file in package.rglob("*.py")} == {
        file.relative_to(ROOT / "nixl_connector") for file in (ROOT / "nixl_connector").rglob("*.py")
    }
    (metadata,) = package.parent.glob("nixl_connector-*.dist-info")
    assert (package / "py.typed").exists() and (metadata / "licenses/LICENSE").exists()
    required = re.findall(r"^Requires-Dist: ([\w-]+)[^;\n]*$", (metadata / "METADATA").read_text(), re.M)
    assert "nixl" in required and not {"vllm", "torch"} & set(required)
    assert installed.run("nixl-connector", "--version").startswith("nixl-connector ")


def test_conformance_runs_from_the_install(installed):
    printed = installed.run("nixl-connector", "conformance", "--sections", "sharing", "--paths", "staged")
    assert "PASS: 4 of 4 cases passed" in printed
    assert (installed.home / "conformance.json").exists()


@pytest.mark.engines
def test_the_demo_from_a_wheel(from_wheel, tmp_path):
    files = "config.json", "generation_config.json", "model.safetensors", *models.TOKENIZER_FILES
    model = models.download(models.TOKENIZER, *files)
    options = ["--once", "--port", free_port(), "--log-dir", tmp_path]
    command = from_wheel.command(LAUNCH / "one-host.sh", model, *options)
    env = {**from_wheel.env, "CUDA_VISIBLE_DEVICES": ""}
    with Server("up", command, url="", log=tmp_path / "up.log", env=env) as up:
        assert up.process.wait(500) == 0, up.log.read_text()
    report = dict(re.findall(r"^([\w -]+): +(.*)$", up.log.read_text(), re.M))
    assert "sky" in report["Answer"]
    moved, prompt, mib = re.fullmatch(r"(\d+) of (\d+) prompt tokens, (.*) MiB", report["KV moved"]).groups()
    assert int(moved) == int(prompt) - 1
    bytes_per_token = 30 * 3 * 64 * 2 * 4  # Layers, heads, head size, K and V, float32.
    assert float(mib) + 0.01 >= int(moved) * bytes_per_token / 2**20
    assert report["Path"] in ("direct", "staged")
    assert "wire" in report["Hand-off"]
