"""What engines of other releases rely on. Add frames to golden_frames.json; never change one."""

import json
from pathlib import Path
from typing import get_args

import msgpack
import pytest

from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, notifications, orders, wire
from nixl_connector.layout.planner import Part
from tests.unit.handoff.controllers import SourceDriver, TargetDriver, info
from tests.unit.handoff.messages import FROM_SOURCE, FROM_TARGET

GOLDEN = json.loads(Path(__file__).with_name("golden_frames.json").read_text())
each_message = pytest.mark.parametrize("message", FROM_TARGET + FROM_SOURCE, ids=lambda m: type(m).__name__)


def unpack(frame):
    return msgpack.unpackb(frame, strict_map_key=False)


def golden(message):
    return bytes.fromhex(GOLDEN[message.__struct_config__.tag])


def decode(frame, like):
    return (wire.decode_from_target if like in FROM_TARGET else wire.decode_from_source)(frame)


def without_new_fields(new, old):
    if isinstance(old, dict):
        return {key: without_new_fields(new[key], old[key]) for key in old}
    return list(map(without_new_fields, new, old)) if isinstance(old, list) and len(old) == len(new) else new


def with_new_fields(value):
    if isinstance(value, list):
        return list(map(with_new_fields, value))
    if not isinstance(value, dict):
        return value
    tables = "facts", "tails"
    return {"later": [{"a": 1}]} | {k: v if k in tables else with_new_fields(v) for k, v in value.items()}


def test_every_message_has_an_example():
    assert {type(message) for message in FROM_TARGET} == set(get_args(wire.FromTarget))
    assert {type(message) for message in FROM_SOURCE} == set(get_args(wire.FromSource))


def test_the_frames_are_plain_messagepack():
    part = {"first_token": 16, "end_token": 32, "nbytes": 64, "start_byte": 8}
    where = {"lane": 4, "part": part, "blocks": [5, 6], "slot": 7}
    claim = {"type": "claim", "session": "s", "ask": 1, "lease": 2, "number": 3} | where
    assert unpack(bytes.fromhex(GOLDEN["claim"])) == claim


@each_message
def test_a_golden_frame_is_still_read(message):
    assert decode(golden(message), message) == message


@each_message
def test_a_golden_frame_is_still_written(message):
    old = unpack(golden(message))
    assert without_new_fields(unpack(wire.encode(message)), old) == old


@each_message
def test_unknown_fields_are_ignored(message):
    assert decode(msgpack.packb(with_new_fields(unpack(golden(message)))), message) == message


@pytest.mark.parametrize(
    ("notification", "plain"),
    [
        (
            notifications.Claims(
                "s", (notifications.Claim(1, 2, 3, 4, 5, Part(16, 32, 64, 8), (6,), 7, True),)
            ),
            [
                0,
                "s",
                [
                    [
                        1,
                        2,
                        3,
                        4,
                        5,
                        {"first_token": 16, "end_token": 32, "nbytes": 64, "start_byte": 8},
                        [6],
                        7,
                        True,
                    ]
                ],
            ],
        ),
        (notifications.Landed("s", 4, 64, True, -10, 9), [1, "s", 4, 64, True, -10, 9]),
        (notifications.Received("s", 9), [2, "s", 9]),
    ],
)
def test_notifications_are_fixed_and_may_gain_fields_at_the_end(notification, plain):
    assert unpack(wire.encode(notification)) == plain
    assert notifications.decode(msgpack.packb([*plain, "later"])) == notification


@pytest.mark.parametrize("frame", [b"?", b"", msgpack.packb([7, "s"]), msgpack.packb([1, "s", -1, 0, True])])
def test_any_other_notification_is_ignored(frame):
    assert notifications.decode(frame) is None


def test_an_unknown_reason_is_still_a_miss():
    frame = msgpack.packb({"type": "miss", "session": "s", "ask": 1, "reason": "solar_flare"})
    assert wire.decode_from_source(frame) == wire.Miss("s", 1, Reason.UNKNOWN)


@pytest.mark.parametrize("kind", ["teleport", "alive"])
def test_an_unknown_or_misdirected_message_is_refused(kind):
    with pytest.raises(BadInput):
        wire.decode_from_target(msgpack.packb({"type": kind, "session": "s"}))


@pytest.mark.parametrize(
    ("ours", "theirs", "agreed"), [((1,), (1, 2), 1), ((1, 2), (1,), 1), ((1, 2), (3, 2, 1), 2)]
)
def test_the_highest_common_version_is_agreed(monkeypatch, ours, theirs, agreed):
    monkeypatch.setattr(wire, "VERSIONS", ours)
    source = SourceDriver()
    source.hear(wire.Hello("later", theirs, info("c")))
    source.report(orders.TargetConnected("later"))
    assert source.take(wire.Welcome)[-1].version == agreed


def test_with_no_common_version_both_sides_name_the_cause():
    source = SourceDriver()
    source.hear(wire.Hello("later", (7,), info("c")))
    (refusal,) = source.take(wire.Refusal)
    assert refusal.detail == "the wire version is (1, 2) on the sender but (7,) on the receiver"

    (ended,) = TargetDriver(version=7).take(commands.AskEnded)
    assert ended.detail == "the wire version is 7 on the sender but (1, 2) on the receiver"
    assert ended.reason is refusal.reason is Reason.INCOMPATIBLE


def test_a_profile_gives_no_way_into_memory_and_cannot_be_flooded():
    source = SourceDriver()
    for _ in range(100):
        source.hear(wire.Inquiry("unpaired"))
    (profile,) = source.take(wire.InquiryReply)
    own = source.controller.context.info
    assert (profile.versions, profile.info.fingerprint) == (wire.VERSIONS, own.fingerprint)
    assert [rank.geometry for rank in profile.info.ranks] == [rank.geometry for rank in own.ranks]
    assert not any(
        rank.agent or rank.cache or rank.pinned or rank.beacon or rank.staging.address
        for rank in profile.info.ranks
    )
    source.now += 1
    source.hear(wire.Inquiry("unpaired"))
    assert source.take(wire.InquiryReply)
