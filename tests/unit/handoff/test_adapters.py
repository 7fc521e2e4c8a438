from nixl_connector.handoff.scheduler import adapters
from nixl_connector.handoff.scheduler.adapters import Adapters
from nixl_connector.handoff.scheduler.weights import Weights


def test_a_version_is_written_as_earlier_releases_write_it():
    weights = Weights("v1", "engine")
    weights.adapters.load(1, "local", "a" * 32)
    weights.adapters.load(2, "on a hub", None)
    assert weights.version(1) == f"'v1' with LoRA {'a' * 32}"
    assert weights.version(2) == "'v1' with LoRA e3b0c44298fc1c14"


def test_a_request_that_outlasts_a_reload_keeps_its_own_adapters_version():
    known = Adapters("engine")
    assert [known.load(1, "name", "old"), known.load(2, "name", "old"), known.load(3, "name", "new")] == [
        0,
        0,
        1,
    ]
    known.unload(1)
    assert [known.version(one) for one in (1, 3)] == ["old", "new"]
    assert [known.is_superseded(one, "name") for one in (1, 3)] == [True, False]
    assert [known.will_be_read(one, in_place=False) for one in (1, 3, 4)] == [True, False, True]


def test_a_flag_that_every_request_repeats_is_no_reload():
    known = Adapters("engine")
    known.load(1, "one", "digest"), known.load(2, "two", "digest", repeats_in_place=True)
    assert [known.will_be_read(one, in_place=True) for one in (1, 2)] == [True, False]


def test_loading_the_same_snapshot_from_a_hub_again_changes_nothing():
    known = Adapters("engine")
    assert [known.load(1, "name", None, snapshot=commit) for commit in ("a", "a", "b", None, None)] == [
        0,
        0,
        1,
        1,
        1,
    ]


def test_what_is_forgotten_matches_no_other_engine(monkeypatch):
    monkeypatch.setattr(adapters, "MAX_ADAPTERS", 2)
    ours, theirs = Adapters("ours"), Adapters("theirs")
    for known in (ours, theirs):
        for number in range(3):
            known.load(number, f"name {number}", None)
    assert [ours.version(one) == theirs.version(one) for one in range(3)] == [False, True, True]
    assert ours.load(0, "name 0", "any")  # Its old KV may still be cached.
