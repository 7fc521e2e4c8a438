import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.commands import AddHold, KeepHold, RevokeHold, SaveBlocks
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.save_set import SaveSet
from nixl_connector.layout.geometry import Group, Kind
from tests.unit.handoff.scheduling import Recorder

FULL, STATE = Group(Kind.FULL, 16), Group(Kind.STATE, 16)
TABLE = [11, 12, 13, 14, 15]


def saving(*groups, lookahead=0, tokens=69, prefill_tokens=70):
    recorder = Recorder()
    saves = SaveSet(
        recorder,
        recorder.post,
        recorder.stats,
        dict(enumerate(groups)),
        lookahead,
        iter(("h0", "h1")).__next__,
    )
    saves.add("r", Prompt(range(tokens + 1)), tokens, prefill_tokens)
    return saves, recorder


def compute(saves, steps, *tables):
    for computed in steps:
        saves.save("r", computed, lambda _: tables, "weights", fence=0)


def saved(recorder):
    return [(save.tokens, *save.blocks) for save in recorder.posted(SaveBlocks)]


def test_each_block_is_saved_once_in_the_step_that_completes_it():
    saves, recorder = saving(FULL)
    compute(saves, (10, 20, 30, 50, 70, 71), TABLE)
    assert saved(recorder) == [(16, (0, 0, [11])), (48, (0, 1, [12, 13])), (69, (0, 3, [14, 15]))]
    assert (recorder.pinned, saves.is_saving("r")) == (TABLE, False)


def test_a_drafters_kv_is_final_only_once_the_following_tokens_are_computed():
    saves, recorder = saving(FULL, lookahead=2, tokens=68)
    compute(saves, (17, 18, 69, 70), TABLE)
    assert [tokens for tokens, _ in saved(recorder)] == [16, 64, 68]


def test_a_state_is_saved_only_at_the_end():
    saves, recorder = saving(FULL, STATE, prefill_tokens=69)
    compute(saves, (64, 69), TABLE, [21])
    assert saved(recorder) == [(64, (0, 0, [11, 12, 13, 14])), (69, (0, 4, [15]), (1, 0, [21]))]


def test_of_a_window_only_the_end_is_saved_and_null_blocks_are_not_pinned():
    saves, recorder = saving(Group(Kind.WINDOW, 128, window_tokens=128), tokens=1024, prefill_tokens=1025)
    compute(saves, (512, 1025), [1, 2, 3, 4, 5, 0, 7, 8])
    assert (saved(recorder), recorder.pinned) == ([(512,), (1024, (0, 5, [0, 7, 8]))], [7, 8])


def test_a_finished_request_keeps_its_pins_until_the_control_thread_lets_go():
    saves, recorder = saving(FULL)
    compute(saves, [70], TABLE)
    assert saves.remove("r", keep_s=30).hold == "h0"
    assert (recorder.log[-1], recorder.pinned, saves.requests) == (KeepHold("h0", 30), TABLE, {})
    saves.release("h0")
    saves.release("h0")
    assert recorder.log[-2:] == [KeepHold("h0", 30), ("unpin", [15, 14, 13, 12, 11])]


@pytest.mark.parametrize(
    ("end", "reason"),
    [
        (lambda saves: saves.remove("r", keep_s=None), Reason.ABORTED),
        (lambda saves: saves.remove("r", keep_s=30), Reason.ABORTED),
        (lambda saves: saves.revoke_saved(Reason.RESET), Reason.RESET),
    ],
)
def test_the_control_thread_is_told_before_any_block_is_unpinned(end, reason):
    saves, recorder = saving(FULL)
    compute(saves, [20], TABLE)
    end(saves)
    assert recorder.log[-2:] == [RevokeHold("h0", reason), ("unpin", [11])]
    assert not saves.is_saving("r")


def test_a_preempted_request_starts_a_new_hold():
    saves, recorder = saving(FULL)
    assert not saves.restart("r")
    compute(saves, [20], TABLE)
    assert saves.restart("r")
    compute(saves, [20], [31, 32])
    assert ([offer.hold for offer in recorder.posted(AddHold)], recorder.pinned) == (["h0", "h1"], [31])


def test_a_reset_spares_a_request_that_has_not_started():
    saves, recorder = saving(FULL)
    saves.revoke_saved(Reason.RESET)
    assert (recorder.posted(RevokeHold), saves.is_saving("r")) == ([], True)
