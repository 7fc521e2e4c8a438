"""What the tests of every platform share: the environment of its processes, and the check of a hand-off."""

import os
import sys
from pathlib import Path

import pytest

from nixl_connector.tools import client, host
from tests.e2e.fleet import eventually
from tests.support import vllms

ADDRESS = "192.0.2.1"  # Of the host that `isolated` makes. Its name resolves to this.


def environment(platform, vllm):
    """Under which a process finds the platform, and this official vLLM on the stand-in for a GPU."""
    packages = Path(sys.prefix, f"platform-{platform}")
    assert packages.is_dir(), f"{packages} is missing: run `scripts/setup {platform}`"
    env = host.cpu_environment() | vllms.serving_environment(vllm)
    del env["VLLM_HOST_IP"], env["VLLM_SERVER_DEV_MODE"]  # Those are for the recipe to set, or the platform.
    return env | {
        "PYTHONPATH": os.pathsep.join([str(packages), env["PYTHONPATH"]]),
        "PATH": os.pathsep.join(
            [str(packages / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        ),
    }


def loaded_tokens(metrics_url):
    """The prompt tokens that an engine has had from a connector, by vLLM's own count."""
    return client.loaded_tokens(client.fetch(metrics_url))


def assert_handed_off(ask, lone, loaded, prompt, moved=None):
    """Asserts that the platform answers as the engine `lone` does, and that the tokens moved.

    `ask(body)` posts to the platform's /v1/completions, adding its model's name. `loaded()` is the count of
    its decode engines. That must rise by `moved`: by default, all the prompt's tokens but the last.
    """
    reference = lone.alone(prompt)
    if moved is None:
        moved = reference["usage"]["prompt_tokens"] - 1
    before = loaded()
    answer = ask({"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 1, "ignore_eos": True})
    (found,), (expected,) = answer["choices"], reference["choices"]
    assert found["text"] == expected["text"]
    logprobs = expected["logprobs"]["token_logprobs"]
    assert found["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=2e-3)
    eventually(lambda: loaded() - before, moved, timeout_s=60)
