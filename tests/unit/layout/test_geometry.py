from dataclasses import replace

import msgspec
import pytest

from nixl_connector.layout.geometry import Group, Kind, RankGeometry
from nixl_connector.testing.shapes import Attention, Deployment, Recurrent, build

[GEOMETRY] = build([Recurrent(), Attention()], Deployment())


def test_a_geometry_survives_the_wire_and_does_not_grow_with_the_cache():
    [huge] = build([Recurrent(), Attention()], Deployment(num_blocks=1 << 24))
    frame = msgspec.msgpack.encode(huge)
    assert msgspec.msgpack.decode(frame, type=RankGeometry) == huge
    assert len(frame) < len(msgspec.msgpack.encode(GEOMETRY)) + 32


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"offset": GEOMETRY.fields[-1].offset + 1}, "the end of"),
        ({"offset": -1}, "offset"),
        ({"head_stride": 63}, "overlaps itself"),
        ({"block_stride": 0}, "overlaps itself"),
        ({"first_head": 1}, "first_head"),
        ({"cells": 15}, "16 tokens"),
        ({"rows": 0}, "rows"),
        ({"region": 1}, "region"),
        ({"group": 2}, "group"),
        ({"name": "x" * 513}, "name"),
        ({"name": GEOMETRY.fields[0].name}, "same name"),
    ],
)
@pytest.mark.parametrize("fields", ["fields", "fine_fields", "revised_fields"])
def test_a_bad_field_from_a_peer_is_rejected(fields, change, complaint):
    message = msgspec.json.decode(
        msgspec.json.encode(replace(GEOMETRY, fine_fields=GEOMETRY.fields, revised_fields=GEOMETRY.fields))
    )
    message[fields][-1] |= change
    with pytest.raises(msgspec.ValidationError, match=complaint):
        msgspec.convert(message, RankGeometry)


@pytest.mark.parametrize(
    "arguments",
    [
        {"kind": Kind.FULL, "block_tokens": 0},
        {"kind": Kind.FULL, "block_tokens": 16, "window_tokens": 4},
        {"kind": Kind.WINDOW, "block_tokens": 16},
        {"kind": Kind.STATE, "block_tokens": 16, "shards": 2},
        {"kind": Kind.FULL, "block_tokens": 16, "shards": 2, "interleave_tokens": 16},
    ],
)
def test_a_senseless_group_is_rejected(arguments):
    with pytest.raises(ValueError):
        Group(**arguments)


@pytest.mark.parametrize(
    ("group", "start", "needed"),
    [
        (Group(Kind.FULL, 16), 16, (16, 100)),
        (Group(Kind.WINDOW, 16, 32), 16, (69, 100)),
        (Group(Kind.WINDOW, 16, 32), 80, (80, 100)),
        (Group(Kind.WINDOW, 16, 32, chunked=True), 16, (96, 100)),
        (Group(Kind.STATE, 16), 16, (99, 100)),
    ],
)
def test_needed_tokens(group, start, needed):
    assert group.needed(start, 100) == needed
