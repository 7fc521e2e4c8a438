"""The key that loads the connector, in the places where people put it."""

import json
import sys
from importlib.metadata import entry_points

import pytest
import yaml

import nixl_connector
from nixl_connector.errors import SetupError

FLAG, EXTRA = "--kv-transfer-config", "kv_connector_extra_config"
KEY = {"kv_connector_module_path": "nixl_connector"}
BUILT_IN = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def multi(*children):
    return {"kv_connector": "MultiConnector", EXTRA: {"connectors": list(children)}}


@pytest.fixture
def serve(monkeypatch):
    """Calls the plugin as vLLM does."""
    (plugin,) = entry_points(group="vllm.general_plugins", name="nixl_connector")

    def serve(*words):
        words = [word if isinstance(word, str) else json.dumps(word) for word in words]
        monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", *words])
        plugin.load()()

    return serve


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ([FLAG, BUILT_IN | {EXTRA: KEY}], "outside kv_connector_extra_config"),
        ([FLAG, BUILT_IN | {EXTRA: {"module_path": "nixl_connector"}}], "outside"),
        ([FLAG, multi(BUILT_IN | {EXTRA: KEY})], "outside kv_connector_extra_config"),
        ([f"--kv_transfer_config={json.dumps(BUILT_IN | {EXTRA: KEY})}"], "outside"),
        ([f"{FLAG}.{EXTRA}.kv_connector_module_path", "nixl_connector"], "outside"),
        ([FLAG, BUILT_IN | {"kv_connector_module_path": "nixl-connector"}], "exactly so"),
        ([FLAG, BUILT_IN | {"kv_connector_module_path": "nixl_connector.NixlConnector"}], "exactly so"),
        ([FLAG, {"kv_connector": "nixl_connector"}], "exactly so"),
        ([FLAG, multi(BUILT_IN) | KEY], "inside its entry"),
        ([FLAG, BUILT_IN | KEY | {"verify": True}], "verify belongs one level down"),
    ],
)
def test_a_wrong_place_gives_the_remedy(serve, words, remedy):
    with pytest.raises(SetupError, match=remedy):
        serve(*words)


@pytest.mark.parametrize(
    "config",
    [
        BUILT_IN,
        BUILT_IN | KEY,
        BUILT_IN | KEY | {"kv_connector": "NixlPushConnector"},
        BUILT_IN | {"kv_connector_module_path": "nixl_connector_of_another_team"},
        multi(BUILT_IN | KEY, {"kv_connector": "OffloadingConnector"}, 7),
        {EXTRA: 7},
        [1],
        "{not JSON",
        "[" * 100_000,
    ],
    ids=lambda config: str(config)[:60],
)
def test_all_else_is_left_to_vllm(serve, config):
    assert serve(FLAG, config) is None


@pytest.mark.parametrize("as_text", [False, True])
def test_so_does_one_in_a_file(serve, tmp_path, as_text):
    config, path = BUILT_IN | {EXTRA: KEY}, tmp_path / "serve.yaml"
    serve("--config", str(path))  # That it is missing is for vLLM to say.
    path.write_text(
        yaml.safe_dump({"port": 1, "kv-transfer-config": json.dumps(config) if as_text else config})
    )
    with pytest.raises(SetupError, match="outside"):
        serve("--config", str(path))


def test_without_the_plugin_an_outer_multi_connector_still_gets_the_remedy():
    with pytest.raises(SetupError, match="inside its entry"):
        _ = nixl_connector.MultiConnector
