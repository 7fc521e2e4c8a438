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
    with Forks(tmp_path_factory.mktemp("forks"), driver.environment(driver_folder)) as forks:
        yield forks


@pytest.fixture
def process(parent):
    """Starts a process on the stand-in driver, with these variables."""
    yield parent.new
    parent.kill_all()
