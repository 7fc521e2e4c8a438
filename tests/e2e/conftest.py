import pytest

from tests.support.installs import install


@pytest.fixture(scope="session")
def from_wheel(tmp_path_factory):
    return install("wheel", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def from_git(tmp_path_factory):
    return install("git", tmp_path_factory.mktemp("git"))
