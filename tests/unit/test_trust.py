import hmac

import pytest

from nixl_connector.trust import Address, AllowedPeers, Trust, parse_host

OLD, NEW = b"old secret, long enough", b"new secret, long enough"
PEER, LOCAL = Address("10.0.0.7", 5600), Address("127.0.0.1", 5600)


def allowing(*peers, **more):
    return Trust(allowed=tuple(map(AllowedPeers.parse, peers)), **more)


@pytest.mark.parametrize(
    ("address", "text"), [(PEER, "10.0.0.7:5600"), (Address("fd00::1", 1), "[fd00::1]:1")]
)
def test_the_signature_is_the_documented_one(address, text):
    expected = hmac.new(OLD, f"nixl-connector address {text}".encode(), "sha256").hexdigest()[:32]
    assert Trust((OLD,)).sign(address) == expected


def test_a_signature_covers_host_and_port():
    trust = Trust((OLD,))
    others = Address("10.0.0.8", 5600), Address("10.0.0.7", 5601), LOCAL
    assert [trust.may_dial(address, trust.sign(PEER)) for address in (PEER, *others)] == [1, 0, 0, 0]
    assert not any(trust.may_dial(PEER, forged) for forged in ("", "0" * 32, "\ud800"))


def test_neighbouring_stages_of_a_rotation_trust_each_other():
    stages = [Trust(secrets) for secrets in ((OLD,), (OLD, NEW), (NEW, OLD), (NEW,))]
    assert [[dialler.may_dial(PEER, signer.sign(PEER)) for signer in stages] for dialler in stages] == [
        [1, 1, 0, 0],
        [1, 1, 1, 1],
        [1, 1, 1, 1],
        [0, 0, 1, 1],
    ]


@pytest.mark.parametrize(
    ("trust", "local", "peer"),
    [
        (Trust(), True, False),
        (Trust(insecure=True), True, True),
        (Trust((OLD,)), False, False),
        (allowing("10.0.0.0/8", secrets=(OLD,)), False, True),
        (allowing("10.0.0.0/8", insecure=True), False, True),
        (allowing("localhost:5601"), False, False),
    ],
)
def test_who_is_dialled_without_a_signature(trust, local, peer):
    assert (trust.may_dial(LOCAL, ""), trust.may_dial(PEER, "")) == (local, peer)


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("10.0.0.7", ("10.0.0.7", 1), ("10.0.0.8", 1)),
        ("10.0.0.7/8", ("10.9.9.9", 65535), ("ten.example", 1)),
        ("10.0.0.0/8:5600-5607", ("10.0.0.1", 5607), ("10.0.0.1", 5608)),
        ("10.0.0.7:5600", ("10.0.0.7", 5600), ("10.0.0.7", 5599)),
        ("P.example:5600", ("p.example.", 5600), ("q.example", 5600)),
        ("*.pool.svc", ("p-0.pool.svc", 1), ("evilpool.svc", 1)),
        ("fd00::/64", ("fd00::1", 1), ("10.0.0.1", 1)),
        ("fd00::1:5600", ("fd00::1:5600", 1), ("fd00::1", 5600)),
        ("[fd00::1]:5600", ("fd00::1", 5600), ("fd00::1", 5601)),
        ("fd00::/64:5600", ("fd00::2", 5600), ("fd01::2", 5600)),
    ],
)
def test_allowed_peers(text, inside, outside):
    peers = AllowedPeers.parse(text)
    assert (Address(*inside) in peers, Address(*outside) in peers) == (True, False)


@pytest.mark.parametrize(
    "text", ["10.0.0.300", "*", "p*.example", "10.0.0.0/33", "::/0:5607-5600", "::/0:0", "::/0:65536"]
)
def test_allowed_peers_that_make_no_sense(text):
    with pytest.raises(ValueError):
        AllowedPeers.parse(text)


def test_a_host_has_one_spelling():
    typed = ["LOCALHOST", " 10.0.0.7 ", "[FD00:0::1]", "Prefill-0.svc"]
    assert list(map(parse_host, typed)) == ["127.0.0.1", "10.0.0.7", "fd00::1", "prefill-0.svc"]


@pytest.mark.parametrize("text", ["", "*", "a;b", "a:5600", "fe80::1%eth0", "a b", "a\nb", "a" * 254])
def test_a_host_cannot_carry_syntax(text):
    with pytest.raises(ValueError):
        parse_host(text)


def test_a_secret_is_never_printed():
    assert "old" not in repr(Trust((OLD,)))
