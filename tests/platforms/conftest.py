import socket

import pytest


@pytest.fixture(scope="session", autouse=True)
def is_isolated():
    """These platforms listen on every interface, and leave daemons behind."""
    if socket.gethostname() != "isolated":
        pytest.exit("run these tests by `make dynamo` or `make ray`, which cut them off from this host", 2)
