"""A refusal for another checkpoint names the two models, since their digests tell an operator nothing."""

import pytest
from msgspec.structs import replace

from nixl_connector.config import Settings
from nixl_connector.handoff.control.context import lanes_between
from nixl_connector.layout.geometry import Incompatible
from tests.unit.handoff.controllers import info


def engine(path, **fingerprint):
    return replace(info("a"), fingerprint=fingerprint, model_path=path)


@pytest.mark.parametrize(
    ("entry", "path", "is_named"),
    [
        ("model", "/tuned", True),
        ("config.rope_theta", "/tuned", True),
        ("dtype", "/tuned", False),
        ("model", "", False),
    ],
)
def test_the_paths_are_named_where_they_explain_the_difference(entry, path, is_named):
    with pytest.raises(Incompatible) as refusal:
        lanes_between(engine("/base", **{entry: "1"}), engine(path, **{entry: "2"}), Settings())
    assert ("the models '/base' and '/tuned'" in str(refusal.value)) == is_named


def test_the_same_checkpoint_may_have_two_paths():
    assert lanes_between(engine("/here", model="1"), engine("/there", model="1"), Settings())
