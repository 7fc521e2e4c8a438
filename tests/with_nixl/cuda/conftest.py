import pytest

from tests.with_nixl.cuda import driver
from tests.with_nixl.forks import Forks


@pytest.fixture(scope="session")
def driver_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    driver.build(folder)
    return folder


@pytest.fixture(scope="package")
def parent(driver_folder, tmp_path_factory):
    # The stand-in's first kernel would import torch's compiler, which takes each fork over a second.
    with Forks(tmp_path_factory.mktemp("forks"), driver.environment(driver_folder), "torch._dynamo") as forks:
        yield forks


@pytest.fixture
def process(parent):
    """Starts a process on the stand-in driver, with these variables."""
    yield parent.new
    parent.kill_all()
