"""How `make test` shares the tests between its workers, as most of them wait more than they compute.

A file stays on one worker. So do all tests of real engines, which come last, as they can take every core.
"""

import pytest

BESIDE_ENGINES = "tests/with_vllm/test_official_vllm.py"  # One process, which mostly waits.
ALONE = "tests/e2e/test_faults.py"  # Its timeouts are short, so it runs when all else is over.


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group("engines" if has_engines(item) else file_of(item)))
    yield  # To pytest's own ordering, which keeps together the tests that share a fixture.
    items.sort(key=lambda item: (file_of(item) == BESIDE_ENGINES, has_engines(item), file_of(item) == ALONE))


def has_engines(item):
    return item.get_closest_marker("engines") is not None


def file_of(item):
    return item.nodeid.partition("::")[0]
