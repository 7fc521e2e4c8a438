"""How `make test` shares the tests between its workers, as most of them wait more than they compute.

A file stays on one worker. Real engines take every core, so their tests come last, and all on one worker.
"""

import os

import pytest

from nixl_connector.cli.up import host

LONGEST = "tests/test_official_vllm.py"  # It goes first, so that it is over before the engines start.


def pytest_configure():
    """A port is chosen a moment before it is bound, so each worker chooses from its own."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        share = len(host.PORTS) // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        host.PORTS = host.PORTS[int(worker.removeprefix("gw")) * share :][:share]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group("engines" if has_engines(item) else file_of(item)))
    yield  # To pytest's own ordering, which keeps together the tests that share a fixture.
    items.sort(key=lambda item: (has_engines(item), file_of(item) != LONGEST))


def has_engines(item):
    return item.get_closest_marker("engines") is not None


def file_of(item):
    return item.nodeid.partition("::")[0]
