"""Whatever a client, a peer or an operator sends is read or refused. Nothing else comes out."""

import copy
import math
from contextlib import suppress
from dataclasses import fields
from unittest import mock

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from nixl_connector import config, hosts
from nixl_connector.errors import BadInput, SetupError
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.links import Links
from nixl_connector.handoff.names import Name, name_of
from nixl_connector.handoff.offers import Leads
from nixl_connector.handoff.ticket import Ticket, read_ticket, write_ticket
from nixl_connector.layout.planner import Part
from nixl_connector.transport.control.address import read_side_channel
from nixl_connector.trust import Trust
from tests.unit.handoff import controllers
from tests.unit.handoff.messages import FROM_SOURCE, FROM_TARGET
from tests.unit.handoff.test_ticket import GOLDEN

fuzz = settings(
    max_examples=2 * settings().max_examples,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

EDGES = [0, 1, 2, 3, 7, 15, 16, 17, 64, 127, 128, 129, 4096, 2**31, 2**44, 2**63 - 1, 2**64 - 1, -1, -(2**63)]
WORDS = [
    "",
    "state",
    "window",
    "queued",
    "preempted",
    "transport",
    "nc1.",
    "::",
    "[::1]:0",
    "1e999",
    "\n",
    "٣",
]
numbers = st.sampled_from(EDGES) | st.floats()
texts = st.sampled_from(WORDS) | st.text(max_size=8) | st.text("0123456789.:/-_[], esmi", max_size=12)
scalars = st.none() | st.booleans() | numbers | texts
flat = scalars | st.lists(scalars, max_size=3) | st.dictionaries(texts, scalars, max_size=2)
any_json = flat | st.lists(flat, max_size=2) | st.sampled_from([10**4000, "9" * 100_000 + "!", "\ud800"])


def places(value):
    """Every (container, key) in a decoded frame."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def like(value):
    """Mostly of the right type, so that the message gets past the decoder."""
    if isinstance(value, list):
        return st.sampled_from([[], value * 2, value[1:], [1, 1], [2**62]])
    by_type = {int: st.sampled_from(EDGES), float: numbers, str: texts, bytes: st.binary(max_size=40)}
    return by_type.get(type(value), flat)


@st.composite
def bent(draw, messages):
    """The frame of one of the messages, with up to three values changed."""
    plain = msgpack.unpackb(wire.encode(draw(st.sampled_from(messages))), strict_map_key=False)
    for _ in range(draw(st.integers(0, 3))):
        container, key = draw(
            st.sampled_from([p for p in places(plain) if p[1] not in ("type", "session")] or [({}, 0)])
        )
        if container:
            container[key] = copy.deepcopy(draw(like(container[key])))
    return msgpack.packb(plain)


@st.composite
def damaged(draw):
    frame = wire.encode(draw(st.sampled_from(FROM_TARGET + FROM_SOURCE)))
    at = draw(st.integers(0, len(frame)))
    return frame[:at] + draw(st.binary(max_size=6)) + frame[at + draw(st.integers(0, 6)) :]


@fuzz
@given(st.binary() | damaged() | bent(FROM_TARGET + FROM_SOURCE))
def test_frames(frame):
    for decode in (wire.decode_from_target, wire.decode_from_source):
        with suppress(BadInput):
            message = decode(frame)
            assert decode(wire.encode(message)) == message


@pytest.mark.parametrize(
    "value", [b"\x91" * 10**6, b"\xdd\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"], ids=len
)
def test_endless_nesting_and_impossible_lengths(value):
    with pytest.raises(BadInput):
        wire.decode_from_target(b"\x83\xa4type\xa3bye\xa7session\xa1s\xa5later" + value)


_LEASE = controllers.SourceDriver().lease().lease
_PART = Part(0, 32, 32 * controllers.TOKEN_BYTES)
TO_SOURCE = [
    *(wire.Hello(session, (1,), controllers.info("c")) for session in ("s", "t")),
    *(wire.Announce("s", ask, name_of(controllers.PROMPT), 128, hold) for ask, hold in ((1, "h"), (2, ""))),
    *(wire.Claim("s", 0, _LEASE, number, 0, _PART, (1, 2), 1) for number in range(3)),
    *(wire.Grant("s", 0, _LEASE, number, ((0, 0, 32),)) for number in range(3)),
    wire.Renew("s", (0, 1)),
    wire.Close("s", 0),
    wire.Decline("s", "h"),
    wire.Bye("s"),
]


@fuzz
@given(st.lists(bent(TO_SOURCE), min_size=1, max_size=6))
def test_a_source_outlives_any_target(frames):
    source = controllers.SourceDriver()
    source.lease()
    for frame in frames:
        with suppress(BadInput):
            source.hear(wire.decode_from_target(frame))
        for meeting in source.take(orders.ConnectTarget):
            source.report(orders.TargetConnected(meeting.session))
        source.tick(source.now + 0.7)
    for share in source.take(orders.WriteShare):
        assert {block for span in share.spans for block in span.blocks} <= set(range(1, 9))
        source.report(orders.ShareWritten(share.session, share.ask, share.grant, controllers.RECEIPT))
    for now in (100, 200):
        source.tick(now)
    assert [event.hold for event in source.take(commands.HoldReleased)] == ["h"]
    assert not (source.controller.as_source.leases or len(source.controller.as_source.targets))


_SESSION = controllers.TargetDriver.session
WELCOME = wire.Welcome(_SESSION, 2, controllers.info("a" * 12), wire.LinkCost(1e9, 1e-6), 30)
STATUS = wire.Status(_SESSION, 0, 7, wire.Stage.ADMITTED, 128, 128)
TO_TARGET = [
    WELCOME,
    STATUS,
    *(wire.Written(_SESSION, 0, number, controllers.RECEIPT) for number in range(2)),
    wire.Refusal(_SESSION, Reason.INCOMPATIBLE, ""),
    wire.UnknownSession(_SESSION, "a" * 12, 8),
    wire.Alive(_SESSION),
    wire.Miss(_SESSION, 0, Reason.UNKNOWN),
    wire.Closed(_SESSION, 0, 7),
]


@fuzz
@given(
    bent([WELCOME]),
    bent([STATUS]),
    st.lists(bent(TO_TARGET), max_size=5),
    st.sampled_from(config.TransferPath),
)
def test_a_target_outlives_any_source(welcome, status, frames, path):
    target = controllers.TargetDriver(version=None, transfer_path=path)
    target.load()
    for frame in (welcome, status, *frames):
        with suppress(BadInput):
            target.hear(wire.decode_from_source(frame))
        for share in target.take(orders.LoadShare):
            assert {block for span in share.spans for block in span.blocks} <= set(range(1, 9))
            target.report(orders.ShareLoaded(share.session, share.ask, share.grant, {path: 1}))
        target.tick(target.now + 0.3)
    for now in (100, 200):
        target.tick(now)
    assert [ended.ask for ended in target.take(commands.AskEnded)] == [0]


_LINKS = Links(controllers.PROMPT, 0)
_CACHED = range(11, 19)
_PREFIX_ASK = wire.Announce("s", 0, Name(0, b"", {}), 128, "", links=_LINKS.between(0, 128))
TO_SHARING_SOURCE = [
    _PREFIX_ASK,
    *(wire.LookUp("s", 0, start // 16, _LINKS.between(start, 128), 128, "w") for start in (0, 64)),
    *(wire.Grant("s", 0, _LEASE, number, ((0, 0, 32),)) for number in range(2)),
    wire.Claim("s", 0, _LEASE, 2, 0, _PART, (1, 2), 1),
    wire.Renew("s", (0,)),
    wire.Close("s", 0),
]


def sharing_source():
    """It has the first 128 tokens of the prompt in its prefix cache, and none of them in its hold."""
    stamps = {block: object() for block in _CACHED}
    source = controllers.SourceDriver(share_prefixes=True, stamp_of=stamps.get)
    source.command(commands.RevokeHold("h", Reason.RESET))
    cached = commands.CachedBlocks(_LINKS, "w", 0, 0, list(stamps), list(stamps.values()))
    source.command(commands.IndexBlocks(1, (cached,)))
    source.report_all(orders.FencesPassed((1,)))
    return source


def test_the_fuzzed_source_serves_a_prefix_to_an_honest_target():
    source = sharing_source()
    for message in TO_SHARING_SOURCE[:4]:
        source.hear(message)
    assert [found.tokens for found in source.take(wire.Found)] == [128, 128]
    assert [share.spans[0].blocks for share in source.take(orders.WriteShare)] == [(11, 12)]


@fuzz
@given(bent([_PREFIX_ASK]), st.lists(bent(TO_SHARING_SOURCE), min_size=1, max_size=6))
def test_a_sharing_source_outlives_any_target(ask, frames):
    source = sharing_source()
    for frame in (ask, *frames):
        with suppress(BadInput):
            source.hear(wire.decode_from_target(frame))
        source.tick(source.now + 0.7)
    for share in source.take(orders.WriteShare):
        assert {block for span in share.spans for block in span.blocks} <= set(_CACHED)
        source.report(orders.ShareWritten(share.session, share.ask, share.grant, controllers.RECEIPT))
    for now in (100, 200):
        source.tick(now)
    assert not (source.controller.as_source.leases or source.controller.as_source.prefixes.by_lease)


SHARING_WELCOME = replace(WELCOME, shares_prefixes=True)
FOUND = wire.Found(_SESSION, 0, 128, True, None, 1e-6, 1e-3)
TO_ASKER = [*TO_TARGET, replace(FOUND, tokens=64), replace(FOUND, refusal=Reason.WEIGHTS)]


@fuzz
@given(bent([SHARING_WELCOME]), bent([FOUND]), bent([STATUS]), st.lists(bent(TO_ASKER), max_size=4))
def test_a_look_up_and_its_load_outlive_any_source(welcome, found, status, frames):
    target = controllers.Probe("b" * 12, share_prefixes=True, prefix_lookup_timeout=1)
    as_target, address = target.controller.as_target, controllers.ADDRESS
    target.command(commands.LookUp("r", _LINKS, 128, None, Leads(ticketed=address), True))
    target.command(commands.OpenAsk(0, "r", Ticket(address), controllers.PROMPT, 128, None, links=_LINKS))
    target.command(commands.LoadBlocks(0, None, 0, 128, [list(range(1, 9))]))
    for frame in (welcome, found, status, *frames):
        with suppress(BadInput):
            as_target.receive(address, wire.decode_from_source(frame), target.now)
        for share in target.take(orders.LoadShare):
            assert {block for span in share.spans for block in span.blocks} <= set(range(1, 9))
            target.report(
                orders.ShareLoaded(share.session, share.ask, share.grant, {config.TransferPath.DIRECT: 1})
            )
        target.tick(target.now + 0.3)
    for now in (100, 200):
        target.tick(now)
    (answer,) = target.take(commands.PrefixFound)
    assert answer.offer is None or (answer.offer.tokens <= 128 and not math.isnan(answer.offer.saved_s(0)))
    assert [ended.ask for ended in target.take(commands.AskEnded)] == [0]
    assert not len(as_target.look_ups)


@fuzz
@given(
    st.dictionaries(st.sampled_from([*GOLDEN, "remote_num_media", "remote_media_ids"]), any_json, max_size=3)
)
def test_tickets(change):
    with suppress(BadInput):
        ticket = read_ticket(GOLDEN | change)
        again = read_ticket(write_ticket(ticket, for_decode=True, engine_id="", tp_size=1))
        assert again.address == ticket.address
        assert not Trust((b"secret",)).may_dial(ticket.address, ticket.signature)


KEYS = st.sampled_from([key.name for key in fields(config.Settings)])
VARIABLES = st.sampled_from([config.HOST_VARIABLE, config.PORT_VARIABLE, config.SECRET_VARIABLE])


@fuzz
@given(st.dictionaries(KEYS | texts, any_json, max_size=2), st.dictionaries(VARIABLES, texts, max_size=2))
def test_configuration(extra, environ):
    try:
        found = config.read_settings(extra)
        trust = config.read_trust(found, environ)
        with mock.patch.object(hosts, "resolve", return_value=[]):  # No made-up name goes to a resolver.
            where = read_side_channel(found, trust, environ, dp_rank=1)
    except SetupError as error:
        assert str(error).isprintable() and len(str(error)) < 600
    else:
        assert 0 < where.bind.port <= 65_535
        assert where.bind.is_loopback or trust.secrets or trust.insecure
