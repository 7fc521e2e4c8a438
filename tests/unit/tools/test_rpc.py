import argparse

import pytest

from nixl_connector.tools.rpc import address


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("10.0.0.1:5600", "10.0.0.1:5600"),
        (" tcp://Prefill-0.svc:5600/ ", "prefill-0.svc:5600"),
        ("[FD00:0::1]:5600", "[fd00::1]:5600"),
        ("localhost:5600", "127.0.0.1:5600"),
        ("5600", "127.0.0.1:5600"),
        (":5600", "127.0.0.1:5600"),
    ],
)
def test_addresses_as_people_type_them(typed, meant):
    assert str(address(typed)) == meant


@pytest.mark.parametrize("typed", ["", "host", "10.0.0.1", "host:0", "host:65536", "fd00::1", "a;b:5600"])
def test_what_is_no_address_is_refused_with_an_example(typed):
    with pytest.raises(argparse.ArgumentTypeError, match="HOST:PORT, such as"):
        address(typed)
