"""The harness's check must notice every way in which KV can be misplaced."""

import pytest

pytestmark = pytest.mark.slow  # Imports torch.

BLOCKS, HEADS, SLOTS, CONTENT = 8, 2, 4, 8
TOKENS = list(range(100, 114))


@pytest.fixture
def written():
    import torch

    from nixl_connector.testing.harness.values import LayerValues, prefix_tags

    cache = torch.zeros(BLOCKS, HEADS, SLOTS, CONTENT, dtype=torch.bfloat16)
    LayerValues(cache, BLOCKS, 3, 2).write(torch.tensor([5, 1, 6, 2]), prefix_tags(TOKENS, 0), 1, 14)

    def wrong(layer=3, first_head=2, blocks=(5, 1, 6, 2), tokens=TOKENS, weights=0, start=1):
        values = LayerValues(cache, BLOCKS, layer, first_head)
        return values.count_wrong_words(torch.tensor(blocks), prefix_tags(tokens, weights), start, 14)

    return cache.view(torch.uint8), wrong


def test_writes_exactly_the_range(written):
    cache, wrong = written
    assert wrong() == 0
    assert int(cache.any(dim=3).any(dim=1).sum()) == 13


def test_one_flipped_bit_is_found(written):
    cache, wrong = written
    cache[2, 1, 1, 15] ^= 1
    assert wrong() == 1


@pytest.mark.parametrize(
    "change",
    [
        {"layer": 2},
        {"first_head": 0},
        {"blocks": (5, 6, 1, 2)},
        {"tokens": [7, *TOKENS[1:]], "start": 13},
        {"weights": 1},
        {"start": 0},
    ],
    ids=str,
)
def test_kv_of_something_else_is_found(written, change):
    _, wrong = written
    assert wrong(**change) > 0
