"""The manual, held to the code."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

from nixl_connector.config import RETIRED_KEYS, Settings, read_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_reference_has_every_key_with_its_default():
    text = (ROOT / "docs" / "configuration.md").read_text()
    section = text.partition("## `kv_connector_extra_config`")[2].partition("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \| ([^|]*) \|", section, re.MULTILINE))
    keys = [key.name for key in dataclasses.fields(Settings)]
    assert list(rows) == [*keys, *RETIRED_KEYS]
    defaults = {key: rows[key].strip("`") for key in keys if rows[key] not in ("none", "`{}`")}
    assert read_settings(defaults) == Settings()
    assert not any(getattr(Settings(), key) for key in keys if key not in defaults)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_from_the_root_exist(page):
    paths = re.findall(r"`((?:nixl_connector|tests|launch|scripts)/[\w./-]*)", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w/-]+\.md)", PAGES[0].read_text()))
    assert listed == {str(page.relative_to(ROOT / "docs")) for page in PAGES[1:]}


def test_the_architecture_names_real_files_classes_and_hooks():
    package = ROOT / "nixl_connector"
    page = (ROOT / "docs" / "internals" / "architecture.md").read_text()
    paths = re.findall(r"`((?:engine|handoff|transport|layout)/[\w./]*)`", page)
    assert paths and [path for path in paths if not (package / path).exists()] == []
    methods = {
        f"{owner.name}.{member.name}"
        for path in package.rglob("*.py")
        for owner in ast.parse(path.read_text()).body
        if isinstance(owner, ast.ClassDef)
        for member in owner.body
        if isinstance(member, ast.FunctionDef)
    }
    named = re.findall(r"`([A-Z]\w+\.\w+)`", page)
    hooks = [f"NixlConnector.{hook}" for hook in re.findall(r"\*\*`(\w+)`\*\*", page)]
    assert named and hooks and {*named, *hooks} - methods == set()
