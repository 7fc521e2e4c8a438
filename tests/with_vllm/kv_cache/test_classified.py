"""Every cache class, field and default CUDA backend of the importable vLLM is one that we have a ruling on.

The source is read and not imported, since many models and backends import only with a GPU.
"""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from nixl_connector.engine.kv_cache import attention, specs

pytestmark = pytest.mark.slow

VLLM = Path(find_spec("vllm").origin).parent
ROOTS = {"KVCacheSpec", "SingleTypeKVCacheManager"}
NEVER_A_LAYERS = {*ROOTS, "UniformTypeKVCacheSpecs", "_HiSparseAuxiliaryManager"}
WHOLE_PAGE_BACKENDS = {"TURBOQUANT"}  # It packs keys and values in a format of its own.


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


@cache
def parsed(path):
    return ast.parse(path.read_bytes())


@cache
def cache_classes():
    """The roots and all that derive from them, anywhere in vLLM."""
    bases_by_file = {
        path: set(re.findall(r"\w+", " ".join(re.findall(r"class \w+\(([^)]*)\)", path.read_text("utf-8")))))
        for path in VLLM.rglob("*.py")
    }
    found, names, new = [], set(), ROOTS
    while new:
        names |= new
        files = [path for path, bases in bases_by_file.items() if bases & names]
        found = [
            node
            for path in files
            for node in nodes(parsed(path), ast.ClassDef)
            if node.name in ROOTS or any(ast.unparse(base).rpartition(".")[2] in names for base in node.bases)
        ]
        new = {node.name for node in found} - names
    return found


def test_every_spec_and_manager_is_read_or_refused():
    names = {node.name for node in cache_classes()}
    assert {"MambaSpec", "HiddenStateCacheSpec", "RSWAManager"} <= names
    assert names - NEVER_A_LAYERS <= {*specs.POLICY_OF_CLASS, *specs.PAGE_CLASSES, *specs.REFUSED_CLASSES}


def test_every_field_of_a_class_that_we_read_has_a_meaning():
    interface = nodes(parsed(VLLM / "v1/kv_cache_interface.py"), ast.ClassDef)
    owners = [node for node in interface if node.name in ("KVCacheGroup", "KVCacheGroupSpec")]
    for node in cache_classes():
        if node.name not in specs.REFUSED_CLASSES:
            owners += [node] if "Spec" in node.name else nodes(node, ast.ClassDef)[1:]  # A manager's Params.
    fields = {line.target.id for owner in owners for line in owner.body if isinstance(line, ast.AnnAssign)}
    assert {"bounded_replay", "enable_kv_transfer", "head_size"} <= fields
    assert fields - specs.KNOWN_FIELDS == set()


def test_every_default_cuda_backend_is_plain_or_known_to_move_whole():
    functions = nodes(parsed(VLLM / "platforms/cuda.py"), ast.FunctionDef)
    (priorities,) = (node for node in functions if node.name == "_get_backend_priorities")
    names = {
        n.attr for n in nodes(priorities, ast.Attribute) if ast.unparse(n.value) == "AttentionBackendEnum"
    }
    assert {"FLASH_ATTN", "FLASHMLA_SPARSE"} <= names
    plain = attention.PLAIN_BACKENDS | attention.REVISED_PLAIN_BACKENDS
    assert names - plain - WHOLE_PAGE_BACKENDS == set()

    # We go by the name that a backend gives itself, which need not be the one that selects it.
    members = nodes(parsed(VLLM / "v1/attention/backends/registry.py"), ast.Assign)
    paths = {ast.unparse(member.targets[0]): member.value for member in members}
    for name in names:
        module = VLLM.parent.joinpath(*ast.literal_eval(paths[name]).split(".")[:-1]).with_suffix(".py")
        assert f'"{name}"' in module.read_text("utf-8")
