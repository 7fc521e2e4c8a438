"""Gives the remedy where the key that loads this connector is in the wrong place.

vLLM may then never import the connector, and run the built-in one without a word. So `check_command_line` is
a plugin, which vLLM calls whichever connector it runs. It changes nothing in vLLM.
"""

import json
import re
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from nixl_connector.config import MODULE, MODULE_KEY, Settings
from nixl_connector.errors import SetupError

# vLLM's other two names choose a direction, and one connector serves the routers of both.
CONNECTOR_NAMES = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
_FLAG = "--kv-transfer-config"


def check_command_line() -> None:
    check_key_placement(transfer_config(sys.argv[1:]))


def check_key_placement(config: Mapping[str, Any]) -> None:
    """Refuses a --kv-transfer-config that is meant to load this connector, and would not."""
    given = config.get("kv_connector_extra_config")
    extra = given if isinstance(given, Mapping) else {}
    name, module = config.get("kv_connector"), config.get(MODULE_KEY)
    if module == MODULE and name is not None and name not in CONNECTOR_NAMES:
        raise misplaced_on(name)
    if module != MODULE and any(map(_means_us, (module, name, *extra.values()))):
        raise SetupError(
            f'To load this connector, write "kv_connector": "NixlConnector", "{MODULE_KEY}": "{MODULE}", '
            "exactly so, beside kv_role and outside kv_connector_extra_config."
        )
    if module == MODULE and (ours := [key.name for key in fields(Settings) if key.name in config]):
        raise SetupError(f"{ours[0]} belongs one level down. Move it into kv_connector_extra_config.")
    children = extra.get("connectors")
    for child in children if isinstance(children, list) else ():
        if isinstance(child, Mapping):
            check_key_placement(child)


def misplaced_on(connector: object) -> SetupError:
    return SetupError(
        f"{MODULE_KEY} is beside {reprlib.repr(connector)}, which is not in this package. Put it beside "
        '"kv_connector": "NixlConnector"; in a MultiConnector, that is inside its entry in "connectors".'
    )


def _means_us(value: object) -> bool:
    """Whether it is our package's name in some spelling, or that with the class's name after it."""
    return bool(re.fullmatch(r"nixl[-_]connector([.:]nixlconnector)?", str(value).strip().lower()))


def transfer_config(words: Sequence[str]) -> dict[str, Any]:
    """From a --config file, from JSON, or key by key as in `--kv-transfer-config.kv_role ROLE`."""
    config: dict[str, Any] = {}
    for keys, text in _assignments(words):
        with suppress(ValueError, TypeError, AttributeError, RecursionError):  # vLLM reports these itself.
            inner = config
            for key in keys[:-1]:
                inner = inner.setdefault(key, {})
            value: Any = json.loads(text) if text.lstrip().startswith(("{", "[")) else text
            inner.update({keys[-1]: value} if keys else value)
    return config


def _assignments(words: Sequence[str]) -> Iterator[tuple[list[str], str]]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, has_value, value = word.partition("=")
        flag, *keys = name.split(".")
        if flag.replace("_", "-") == _FLAG:
            yield keys, value if has_value else following
        elif name == "--config":
            yield from _assignments(_words_in(value if has_value else following))


def _words_in(path: str) -> list[str]:
    """The one setting of vLLM's YAML file that matters here, as on a command line."""
    import yaml  # vLLM, which alone calls this, depends on it.

    with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError):
        for key, value in yaml.safe_load(Path(path).read_bytes()).items():
            if f"--{key}".replace("_", "-") == _FLAG:
                return [_FLAG, value if isinstance(value, str) else json.dumps(value)]
    return []
