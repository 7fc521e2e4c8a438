"""The table of patches, held to its page, to the code that installs them, and to this version of vLLM."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from nixl_connector.errors import SetupError
from nixl_connector.testing.harness.options import CONNECTORS
from tests.support.multi import children
from tests.with_vllm.harnesses import harness
from tests.with_vllm.test_headroom import is_extensible, size_cache
from tests.with_vllm.trainer import reset

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ENGINE = ROOT / "nixl_connector/engine"
HEADINGS = {"Wraps": "Wrapped methods", "Uses": "State that is read or written", "Finds": "Stack walks"}


def rows(kind=None):
    from nixl_connector.engine.patches.table import Patch

    return [patch for patch in Patch if kind in (None, type(patch.value).__name__)]


def members(patch):
    """Each target as (class, member)."""
    return [tuple(target.split(".")) for target in patch.value.targets.split(", ")]


def line_of(patch):
    row = patch.value
    targets = ", ".join(f"`{target}`" for target in row.targets.split(", "))
    return f"| `{patch.name}` | {targets} | {row.purpose} | {row.versions} | {row.need} | {row.remedy} |"


@pytest.mark.parametrize("kind", HEADINGS)
def test_the_page_has_the_table(kind):
    page = (ROOT / "docs/internals/patches.md").read_text()
    section = page.partition(f"## {HEADINGS[kind]}\n")[2].partition("\n## ")[0]
    expected = [line_of(patch) for patch in rows(kind)]
    assert re.findall(r"^\| `.*", section, re.MULTILINE) == expected, "\n".join(expected)


def test_nothing_is_wrapped_without_a_row():
    from nixl_connector.engine.patches.table import Patch
    from nixl_connector.engine.patches.tools import wrap

    for patch, method in [(Patch.RESET, "schedule"), (Patch.PIN, "touch")]:
        with pytest.raises(ValueError, match=f"does not say that it wraps {method}"):
            wrap(patch, object(), **{method: print})


def test_the_row_decides_what_a_missing_target_does(caplog_vllm):
    from nixl_connector.engine.patches.tools import caller, wrap

    def install(patch):
        if patch in rows("Finds"):
            return caller(patch, lambda _: False)
        return wrap(patch, object(), **{members(patch)[0][1]: print})

    for patch in rows("Wraps") + rows("Finds"):
        caplog_vllm.clear()
        if patch.value.need == "required":
            with pytest.raises(SetupError, match=members(patch)[0][1]):
                install(patch)
        else:
            assert install(patch) is None
        assert (f"does not {patch.value.purpose}" in caplog_vllm.text) == (patch.value.need == "speed")


def patch_modules():
    from nixl_connector.engine import patches

    names = (found.name for found in pkgutil.iter_modules(patches.__path__))
    return [importlib.import_module(f"{patches.__name__}.{name}") for name in names]


def protocols_in(*modules):
    found = {value for module in modules for value in vars(module).values() if inspect.isclass(value)}
    return {cls for cls in found if cls.__module__.startswith("nixl") and vars(cls).get("_is_protocol")}


def declares(protocol, member):
    return member in inspect.get_annotations(protocol) or member in vars(protocol)


@pytest.fixture(scope="module")
def reached():
    """The rows and protocols that engines with every feature on, between them, install or check."""
    from vllm.config import ModelConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from nixl_connector.engine import headroom
    from nixl_connector.engine.patches import tools
    from tests.with_vllm.events.publishing import publishing_harness

    found = set()

    def spying_on(function):
        return lambda *arguments: found.add(arguments[-1]) or function(*arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("installing", "checked"):
            spy = spying_on(getattr(tools, name))
            for module in filter(lambda module: hasattr(module, name), patch_modules()):
                monkeypatch.setattr(module, name, spy)
        unwrapped = inspect.unwrap(KVConnectorFactory.get_connector_class_by_name)  # By an earlier test.
        monkeypatch.setattr(KVConnectorFactory, "get_connector_class_by_name", unwrapped)
        importlib.import_module("vllm.entrypoints.generate.base.serving")  # As an API server has.
        monkeypatch.setitem(CONNECTORS, "multi", {"kv_connector": "MultiConnector"})
        with harness("kv_both", children("ours-first", model_id="harness"), connector="multi") as engine:
            engine.metrics()

        monkeypatch.setattr(ModelConfig, "uses_mrope", True)
        extra = {"report_all_hash_boundaries": True, "share_prefixes": True}
        with publishing_harness(
            "kv_both", extra=extra, wakeable=True, policy="priority", older_runner=True
        ) as engine:
            engine.subscriber.close()
            assert reset(engine)
        if is_extensible():
            size_cache(engine.config)
            headroom.release(engine.config)
    return found


def applies_here(patch):
    from nixl_connector.engine.patches.release import predates

    if patch.value.versions == "all":
        return True
    bound, major, minor = re.fullmatch(r"(from|up to) (\d+)\.(\d+)", patch.value.versions).groups()
    return not predates(int(major), int(minor)) if bound == "from" else predates(int(major), int(minor) + 1)


def test_each_row_is_installed_on_just_the_versions_that_it_names(reached):
    """Of the uses of state, only those for speed have anything to install."""
    installable = [patch for patch in rows() if patch not in rows("Uses") or patch.value.need == "speed"]
    assert [patch for patch in installable if (patch in reached) != applies_here(patch)] == []


def test_all_state_that_a_row_names_is_used_and_checked():
    from nixl_connector.engine import vllm_types

    files = [path for path in ENGINE.rglob("*.py") if path.name not in ("table.py", "vllm_types.py")]
    source = "".join(path.read_text() for path in files)
    for patch in rows("Uses"):
        for owner, member in members(patch):
            assert re.search(rf"\.{member}\b", source), patch
            # What is in vllm_types.py stops start-up when it is missing, so a patch for speed has its own.
            is_common = declares(getattr(vllm_types, owner, object), member)
            assert is_common == (patch.value.need == "required"), patch
            assert is_common or any(declares(protocol, member) for protocol in protocols_in(*patch_modules()))


def test_every_protocol_is_checked_at_start_up(reached):
    """mypy allows only the uses that a protocol lists. With this, none of them can fail in a later step."""
    from nixl_connector.engine import vllm_types
    from nixl_connector.engine.patches.weights_and_sleep import Listener

    assert protocols_in(vllm_types, *patch_modules()) - reached == {Listener}  # Which is ours.
