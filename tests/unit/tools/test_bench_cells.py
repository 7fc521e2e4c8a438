import pytest

from nixl_connector.tools.bench import cells
from nixl_connector.tools.bench.cells import whole_cell
from nixl_connector.values import MIB


def whole_matrix(limit_mib):
    axes = (list(cells.GEOMETRIES), cells.LINKS, cells.TOKENS, cells.CONCURRENCY, cells.PLACEMENTS)
    return cells.matrix(limit_mib * MIB, *axes)


@pytest.mark.parametrize(
    ("geometry", "page_kib"), [("llama", 64), ("shard", 8), ("reshard", 64), ("mla", 18)]
)
def test_page_sizes(geometry, page_kib):
    cell = whole_cell(geometry, "tcp", tokens=16)
    assert cell.wave_bytes == cell.layers * page_kib * 1024


def test_only_concurrent_waves_lose_layers_and_only_as_many_as_they_must():
    matrix = whole_matrix(512)
    assert len(set(matrix)) == 96
    for cell in matrix:
        all_layers = cells.GEOMETRIES[cell.geometry].model.layers
        if cell.concurrency == 1:
            assert cell.layers == all_layers
        else:
            assert cell.wave_bytes <= 512 * MIB
            assert cell.layers == all_layers or cell.wave_bytes / cell.layers * (cell.layers + 1) > 512 * MIB


def test_the_limit_can_be_lifted_and_never_leaves_a_model_without_layers():
    assert {cell.layers for cell in whole_matrix(16 * 1024)} == {32, 27}
    assert min(cell.layers for cell in whole_matrix(1)) == 1


def test_cells_share_engines_only_if_the_engines_would_be_the_same():
    matrix = whole_matrix(512)
    groups = cells.by_engine_pair(matrix)
    assert sum(map(len, groups)) == len(matrix)
    assert all(len({(cell.geometry, cell.model, cell.link) for cell in group}) == 1 for group in groups)
