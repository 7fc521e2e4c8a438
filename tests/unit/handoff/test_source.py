"""The source's rules, one at a time. Their interplay is the simulator's business."""

import pytest
from msgspec.structs import replace

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.names import Prompt, name_of
from nixl_connector.layout.planner import Part
from tests.unit.handoff.controllers import PROMPT, RECEIPT, TOKEN_BYTES, SourceDriver, info

EDITED = Prompt([*range(100), *[7] * 29])


def grant(status, first, end, number=0, lanes=(0,)):
    return wire.Grant("s", status.ask, status.lease, number, tuple((lane, first, end) for lane in lanes))


def reasons(source):
    return [miss.reason for miss in source.take(wire.Miss)]


def test_a_grant_is_written_once_and_vouched_for():
    source = SourceDriver()
    first = grant(source.lease(), 32, 64)
    source.hear(first)
    source.hear(first)
    assert source.take(orders.WriteShare) == [
        orders.WriteShare("s", 0, first.lease, 0, (orders.Span(0, Part(32, 64, 32 * TOKEN_BYTES), (3, 4)),))
    ]
    source.report(orders.ShareWritten("s", 0, 0, RECEIPT))
    assert source.take(wire.Written) == [wire.Written("s", 0, 0, RECEIPT)]


def test_one_vouch_follows_the_last_rank():
    source = SourceDriver(tp=2)
    source.hear(grant(source.lease(), 0, 128, lanes=(0, 1)))
    assert [share.spans[0].lane for share in source.take(orders.WriteShare)] == [0, 1]
    source.report(orders.ShareWritten("s", 0, 0, replace(RECEIPT, spoiled=True)), rank=1)
    assert source.take(wire.Written) == []
    source.report(orders.ShareWritten("s", 0, 0, RECEIPT), rank=0)
    assert source.take(wire.Written) == [
        wire.Written("s", 0, 0, replace(RECEIPT, descriptors=2, spoiled=True))
    ]


@pytest.mark.parametrize("lanes", [(), (0, 0), (1,)])
def test_a_grant_for_no_lane_a_lane_twice_or_an_unknown_one_is_refused(lanes):
    source = SourceDriver()
    source.hear(grant(source.lease(), 0, 32, lanes=lanes))
    assert (reasons(source), source.take(orders.WriteShare)) == ([Reason.INCOMPATIBLE], [])


def test_a_spoiled_claim_of_version_1_is_written_again_before_it_is_vouched_for():
    source = SourceDriver()
    source.hear(wire.Claim("s", 0, source.lease().lease, 0, 0, Part(0, 32, 32 * TOKEN_BYTES), slot=1))
    source.report(orders.ShareWritten("s", 0, 0, replace(RECEIPT, spoiled=True)))
    first, again = source.take(orders.WriteShare)
    assert (again, first.relayed.slot, source.take(wire.Written)) == (first, 1, [])
    source.report(orders.ShareWritten("s", 0, 0, RECEIPT))
    assert source.take(wire.Written) == [wire.Written("s", 0, 0, RECEIPT)]


def test_a_prefix_lm_serves_only_the_very_same_prompt():
    assert (SourceDriver().lease(prompt=EDITED).tokens, SourceDriver(causal=False).lease().tokens) == (
        64,
        128,
    )
    source = SourceDriver(causal=False)
    source.hear(wire.Announce("s", 0, name_of(EDITED), 128, "h"))
    assert reasons(source) == [Reason.MISMATCH]


def test_a_write_from_a_revoked_hold_is_not_vouched_for():
    source = SourceDriver()
    status = source.lease()
    source.hear(grant(status, 0, 32))
    source.command(commands.RevokeHold("h", Reason.RESET))
    assert (reasons(source), source.take(wire.Closed)) == ([Reason.RESET], [])
    source.report(orders.ShareWritten("s", 0, 0, RECEIPT))
    assert source.take(wire.Written | wire.Closed) == [wire.Closed("s", 0, status.lease)]


@pytest.mark.parametrize(("first", "end", "writes"), [(48, 64, 1), (48, 80, 0), (64, 80, 0)])
def test_only_the_proven_prefix_can_be_granted(first, end, writes):
    source = SourceDriver()
    status = source.lease(prompt=EDITED)
    source.hear(grant(status, first, end))
    assert (status.tokens, len(source.take(orders.WriteShare))) == (64, writes)


def test_the_name_outranks_the_ticket():
    source = SourceDriver()
    source.hold("other", EDITED)
    source.lease(prompt=EDITED, hold="h")
    source.hear(wire.Close("s", 0))
    assert source.take(commands.HoldReleased) == [commands.HoldReleased("other")]


def test_a_renewed_hold_neither_expires_nor_yields():
    source = SourceDriver()
    source.lease()
    for now in range(20, 200, 20):
        source.tick(now)
        source.hear(wire.Renew("s", (0,)))
        source.command(commands.EvictHolds(down_to_blocks=0))
    assert source.take(commands.HoldReleased) == []
    source.tick(210)
    assert source.take(commands.HoldReleased) == [commands.HoldReleased("h", Reason.EXPIRED)]


@pytest.mark.parametrize(("is_being_read", "released"), [(False, ["h", "turn"]), (True, ["h"])])
def test_a_kept_conversation_yields_even_if_renewed_but_last(is_being_read, released):
    source = SourceDriver()
    source.hold("turn", EDITED, is_optional=True)
    status = source.lease(prompt=EDITED, hold="turn")
    if is_being_read:
        source.hear(grant(status, 0, 32))
    source.hear(wire.Decline("s", "h"))
    source.take(commands.HoldReleased)
    source.tick(1)
    source.hold("h", PROMPT)  # The younger of the two, and still the first to go.
    source.tick(5)
    source.command(commands.EvictHolds(down_to_blocks=0))
    assert [event.hold for event in source.take(commands.HoldReleased)] == released


def test_an_unclaimed_hold_yields_after_the_grace_period_and_a_late_asker_is_told_so():
    source = SourceDriver()
    for now, released in ((1.9, []), (2.0, [commands.HoldReleased("h", Reason.EVICTED)])):
        source.tick(now)
        source.command(commands.EvictHolds(down_to_blocks=0))
        assert source.take(commands.HoldReleased) == released
    source.hear(wire.Announce("s", 0, name_of(PROMPT), 128, "h"))
    assert reasons(source) == [Reason.EVICTED]


def test_asks_and_grants_beyond_the_limits_are_refused(monkeypatch):
    monkeypatch.setattr(wire, "MAX_ASKS", 1)
    monkeypatch.setattr(wire, "MAX_GRANTS", 1)
    source = SourceDriver()
    status = source.lease()
    source.hear(wire.Announce("s", 1, name_of(PROMPT), 128, "h"))
    for number in range(2):
        source.hear(grant(status, 0, 32, number))
    assert (reasons(source), len(source.take(orders.WriteShare))) == ([Reason.OVERLOADED] * 2, 1)


def test_greetings_beyond_the_limits_are_refused_or_dropped(monkeypatch):
    monkeypatch.setattr(wire, "MAX_PEERS", 1)
    source = SourceDriver()
    source.hear(wire.Hello("t", (1,), info("c")))
    assert [refusal.reason for refusal in source.take(wire.Refusal)] == [Reason.OVERLOADED]
    monkeypatch.setattr(wire, "MAX_PEERS", 2)
    for number in range(600):
        source.hear(wire.Hello(f"flood-{number}", (7,), info("c")))
    assert 510 <= len(source.take(wire.Refusal)) <= 513


def test_an_early_ask_waits_for_the_arrival_timeout_whatever_the_grace_period():
    source = SourceDriver(kv_grace_period=0)
    assert source.lease(prompt=EDITED, hold="").stage is wire.Stage.AWAITED
    source.tick(9)
    assert reasons(source) == []
    source.tick(10)
    assert reasons(source) == [Reason.NOT_ARRIVED]


def test_a_hold_of_old_weights_does_not_shadow_a_fresh_one():
    source = SourceDriver()
    source.hear(wire.Announce("s", 0, name_of(PROMPT), 128, "", weights="new"))
    source.hold("fresh", PROMPT, weights="new")
    assert (source.take(wire.Status)[-1].weights, reasons(source)) == ("new", [])


def test_without_a_fresh_one_it_is_the_reason():
    source = SourceDriver()
    source.hear(wire.Announce("s", 0, name_of(PROMPT), 128, "", weights="new"))
    source.tick(2)
    assert reasons(source) == [Reason.WEIGHTS]


@pytest.mark.parametrize("ticket", ["later", "another prompt's", ""])
def test_a_reset_is_not_blamed_for_what_became_of_a_later_hold(ticket):
    source = SourceDriver()
    source.command(commands.RevokeHold("h", Reason.RESET))
    source.hold("later", PROMPT)
    for now in (20, 30):
        source.hear(wire.Renew("s", ()))
        source.tick(now)
    source.hear(wire.Announce("s", 0, name_of(PROMPT), 128, ticket))
    source.tick(32)
    assert reasons(source) == [Reason.EXPIRED]


def test_an_alias_finds_a_hold_whose_adapter_is_in_another_folder():
    def prompt(path, has_alias=True):
        return Prompt(range(129), (None, "lora", path), alias_scope=(None, "lora") if has_alias else None)

    source = SourceDriver()
    for hold in ("1", "2"):
        source.hold(hold, prompt("/on/p"))
    assert source.lease(0, prompt("/on/d"), hold="gone").tokens == 128
    assert source.lease(1, prompt("/on/p", has_alias=False), hold="gone").tokens == 128  # An earlier release.
    source.hear(wire.Announce("s", 2, name_of(prompt("/on/d")), 128, "gone"))
    assert reasons(source) == [Reason.UNKNOWN]


@pytest.mark.parametrize(("is_checked", "refusals"), [(True, 1), (False, 0)])
def test_a_target_that_has_the_check_off_is_not_refused_for_its_model(is_checked, refusals):
    source, other = SourceDriver(), replace(info("c"), fingerprint={"model": "other"})
    source.hear(wire.Hello("t", wire.VERSIONS, other, is_checked=is_checked))
    assert len(source.take(wire.Refusal)) == refusals


@pytest.mark.parametrize(("wants_alive", "answers"), [(True, 1), (False, 0)])
def test_only_a_greeting_that_asks_for_it_is_answered_ahead_of_the_welcome(wants_alive, answers):
    source = SourceDriver()
    source.hear(wire.Hello("t", wire.VERSIONS, info("c"), wants_alive=wants_alive))
    assert len(source.take(wire.Alive)) == answers


@pytest.mark.parametrize(("keep", "released"), [(False, ["h"]), (True, [])])
def test_an_early_ask_that_ends_while_it_hopes_for_its_own_weights_leaves_no_hold(keep, released):
    source = SourceDriver()
    source.hear(wire.Announce("s", 0, name_of(PROMPT), 128, "", "newer"))
    assert source.take(wire.Status)[-1].stage is wire.Stage.AWAITED
    source.hear(wire.Close("s", 0, keep))
    assert [event.hold for event in source.take(commands.HoldReleased)] == released


@pytest.mark.parametrize("is_settled", [True, False])
def test_a_close_is_answered_only_if_memory_waits_for_that(is_settled):
    source = SourceDriver()
    source.hear(grant(source.lease(), 0, 32))
    source.report(orders.ShareWritten("s", 0, 0, RECEIPT))
    source.hear(wire.Close("s", 0, is_settled=is_settled))
    assert len(source.take(wire.Closed)) == (not is_settled)
