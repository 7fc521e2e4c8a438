"""`prefix_peers`: as it is typed, and as its names are followed. The name service is a stand-in."""

import queue

import pytest

from nixl_connector import hosts
from nixl_connector.config import read_settings, read_trust
from nixl_connector.errors import SetupError
from nixl_connector.transport.control import resolver
from nixl_connector.trust import Address


def peers(given):
    return read_settings({"share_prefixes": True, "prefix_peers": given}).prefix_peers


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("10.0.0.7, Engines.svc:7000", [("10.0.0.7", 5600), ("engines.svc", 7000)]),
        (["tcp://10.0.0.7:5600-5601", "10.0.0.7"], [("10.0.0.7", 5600), ("10.0.0.7", 5601)]),
        ([5601, "localhost:5602"], [("127.0.0.1", 5601), ("127.0.0.1", 5602)]),
        (["[fd00::7]:1-2", "fd00::8"], [("fd00::7", 1), ("fd00::7", 2), ("fd00::8", 5600)]),
        (["node1-2", "node1-2:7"], [("node1-2", 5600), ("node1-2", 7)]),
        ("", []),
    ],
)
def test_peers_as_people_type_them(given, read):
    assert list(peers(given)) == read


@pytest.mark.parametrize(
    "given", ["http://a:8000", "10.0.0.0/8", "*.svc", "10.0.0.256", "a:9-8", "a:70000", "a:1-2000", {"a": 1}]
)
def test_anything_else_is_refused_with_an_example(given):
    with pytest.raises(SetupError, match=r'prefix_peers .* side channels, such as "10.0.0.7:5600"'):
        peers(given)


def test_peers_beyond_loopback_need_the_secret_once_sharing_is_on():
    read_trust(read_settings({"prefix_peers": "engines.svc"}), {})
    with pytest.raises(SetupError, match=r"prefix_peers lists engines\.svc:5600.*NIXL_CONNECTOR_SECRET"):
        read_trust(read_settings({"share_prefixes": True, "prefix_peers": "engines.svc"}), {})


def test_a_name_is_followed_through_scaling_and_a_failure_of_its_resolver(monkeypatch):
    answers = iter([[], ["10.0.0.1", "10.0.0.2", "fd00::2"], [], ["10.0.0.1", "10.0.0.3"]])
    monkeypatch.setattr(hosts, "resolve", lambda name: next(answers, []))
    monkeypatch.setattr(resolver, "REFRESH_S", 0.001)
    told = queue.Queue()
    following = resolver.PeerResolver(peers("engines.svc 10.0.0.9:1"), Address("10.0.0.1", 5600), told.put)
    try:
        assert [sorted(map(str, told.get(timeout=30))) for _ in range(3)] == [
            ["10.0.0.9:1"],
            ["10.0.0.2:5600", "10.0.0.9:1"],
            ["10.0.0.3:5600", "10.0.0.9:1"],
        ]
    finally:
        following.stop()
