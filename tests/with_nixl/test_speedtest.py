"""`nixl-connector speedtest` in host memory. Nothing here depends on how long anything takes."""

import json
import os
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace

from nixl_connector import cli
from nixl_connector.testing.model_less.engine import ModelLessEngine
from nixl_connector.tools.listeners import local_listener
from nixl_connector.tools.rpc import Remote
from nixl_connector.tools.speedtest import side
from nixl_connector.tools.speedtest.cells import GEOMETRIES, MAX_TOKENS, Cell
from nixl_connector.tools.speedtest.pages import PageCache, Pages, fill, wrong_pages
from tests.with_nixl.processes import SECRET, TRUST

pytestmark = pytest.mark.slow
SMALL = ["speedtest", "--device", "cpu", "--geometries", "gqa-tp8", "--tokens", "64", "--runs", "2"]
LAYERS, BLOCKS, PAGE_BYTES = 80, 4, 8192
ENVIRONMENT = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "FATAL", "OMP_NUM_THREADS": "1"}


def test_a_run_measures_every_cell_and_imports_no_vllm(tmp_path):
    # Both processes inherit the path, and no `except` can hide this import.
    (tmp_path / "vllm.py").write_text("import os; os._exit(99)")
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    env = os.environ | {"PYTHONPATH": path, "NIXL_CONNECTOR_SECRET": SECRET, "UCX_LOG_LEVEL": "error"}
    output = tmp_path / "results.json"
    words = [sys.executable, "-m", "nixl_connector", *SMALL, "--paths", "direct,staged", "--output", output]
    run = subprocess.run(words, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

    found = json.loads(output.read_text())
    assert (found["format_version"], found["passed"]) == (1, True)
    rows = found["rows"]
    assert [(row["cell"]["blocks"], *row["paths_taken"]) for row in rows] == [
        (blocks, path) for blocks in ("contiguous", "scattered") for path in ("direct", "staged")
    ]
    for row in rows:
        assert row["nbytes"] == LAYERS * BLOCKS * PAGE_BYTES
        assert len(row["ours_s"]) == len(row["raw_s"]) == len(row["per_block_s"]) > 0
        assert (row["per_block_descriptors"] == LAYERS) == (row["cell"]["blocks"] == "contiguous")
    assert {"link_bytes_per_s", "descriptor_post_s", "gather_bytes_per_s"} < set(found["constants"])
    assert "kernel_launch_s" not in found["constants"] and "needs a GPU" in run.stdout
    assert [facts["UCX_LOG_LEVEL"] for facts in found["setting"].values()] == ["error", "error"]
    assert "NIXL_CONNECTOR_SECRET" not in run.stdout + output.read_text()


@pytest.fixture(scope="module")
def source():
    with local_listener("the source", "speedtest", "cpu", env=ENVIRONMENT, trust=TRUST) as (address, _):
        yield str(address)


def flip_a_bit_of_a_hand_off(monkeypatch):
    take = PageCache.take

    def flip_and_take(cache, stretch):
        if stretch.tokens[0]:
            cache.regions[0][stretch.tables[0][-1] * PAGE_BYTES + PAGE_BYTES - 1] ^= 1
        return take(cache, stretch)

    monkeypatch.setattr(PageCache, "take", flip_and_take)


def load_a_block_too_few(monkeypatch):
    load = ModelLessEngine.load
    monkeypatch.setattr(ModelLessEngine, "load", lambda *args: load(*args, local_tokens=16))


def shorten_plain_writes(monkeypatch, *, raw):
    call = Remote.call

    def shortened(remote, method, *args):
        if method == "write" and args[0].layers == LAYERS and (args[0] == args[0].packed()) == raw:
            args = (*(replace(pages, layers=LAYERS - 1) for pages in args[:2]), *args[2:])
        return call(remote, method, *args)

    monkeypatch.setattr(Remote, "call", shortened)


@pytest.mark.parametrize(
    ("plant", "problem"),
    [
        (flip_a_bit_of_a_hand_off, "a hand-off left wrong bytes in 1 of 320 pages"),
        (load_a_block_too_few, "a hand-off brought 48 tokens, not 64"),
        (lambda patch: shorten_plain_writes(patch, raw=True), "a plain write left wrong bytes in 4 of"),
        (lambda patch: shorten_plain_writes(patch, raw=False), "a plain write left wrong bytes in 4 of"),
        (lambda patch: patch.setattr(side, "AGENT_THREAD", "renamed"), "no thread named renamed"),
    ],
    ids=["flipped bit", "too few tokens", "short raw write", "short write by block", "renamed thread"],
)
def test_a_fault_fails_the_run(source, plant, problem, monkeypatch, tmp_path, capsys):
    for name, value in {**ENVIRONMENT, "NIXL_CONNECTOR_SECRET": SECRET}.items():
        monkeypatch.setenv(name, value)
    plant(monkeypatch)
    output = tmp_path / "results.json"
    assert cli.main([*SMALL, "--peer", source, "--output", str(output)]) == 1
    found = json.loads(output.read_text())
    assert problem in found["error"] and problem in capsys.readouterr().err
    assert (found["passed"], found["rows"]) == (False, [])


def test_values_differ_by_run_layer_page_and_word(monkeypatch):
    monkeypatch.setattr("nixl_connector.tools.speedtest.pages.PIECE_BYTES", 3 * 64)
    memory, pages = torch.zeros(3 * 4 * 64, dtype=torch.uint8), Pages(3, 4, 64, [2, 0, 3, 1])
    words = []
    for seed in (1, 2):
        assert wrong_pages(memory, pages, seed) == 12
        fill(memory, pages, seed)
        assert wrong_pages(memory, pages, seed) == 0
        words += memory.view(torch.int64).tolist()
    assert len(set(words)) == len(words)


def test_the_longest_prompt_is_within_the_limit_of_memory():
    for name in GEOMETRIES:
        (rank,) = Cell(name, MAX_TOKENS, "scattered", "auto").spec(receives=False).ranks
        assert sum(rank.region_bytes) <= side.MAX_MEMORY_BYTES


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--tokens", "1000"], "not a multiple of 16"),
        (["--tokens", "128k"], "to 65536"),
        (["--geometries", "llama"], "one of gqa-tp1"),
    ],
)
def test_bad_input_is_refused(words, problem, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["speedtest", *words])
    assert problem in capsys.readouterr().err
