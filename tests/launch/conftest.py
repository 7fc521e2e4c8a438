import pytest

from tests import models
from tests.launch.installs import install


@pytest.fixture(scope="session")
def from_wheel(tmp_path_factory):
    return install("wheel", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def from_git(tmp_path_factory):
    return install("git", tmp_path_factory.mktemp("git"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return str(models.build("llama", tmp_path_factory.mktemp("models")))
