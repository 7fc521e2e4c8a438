"""Tickets that vllm-router and llm-d write themselves, and how long an engine waits on one."""

import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, routers, wire
from nixl_connector.handoff.control.awaited import MAX_REJECTIONS, ONLY_TICKET_S
from nixl_connector.handoff.control.remote_targets import UNASKED_S
from nixl_connector.handoff.names import Prompt, name_of
from nixl_connector.handoff.ticket import Ticket, read_ticket, write_ticket
from nixl_connector.router import bodies
from tests.support.routers import as_vllm_router_passes_on, llm_d_legs, vllm_router_id
from tests.unit.handoff.controllers import ADDRESS, PROMPT, Probe, SourceDriver, TargetDriver

TICKET = Ticket(ADDRESS, "0f1e2d3c", "a1b2c3", 1234)
PUSHING = write_ticket(TICKET, for_decode=True, engine_id="a.b_dp1", tp_size=1, push=True)
ONE, TWO = "1" * 32, "2" * 32


def test_the_signature_survives_vllm_router():
    ticket = read_ticket(as_vllm_router_passes_on(PUSHING, vllm_router_id(ONE)))
    assert ticket == Ticket(ADDRESS, "0f1e2d3c", is_only=True, shared_id=ONE, needs_prefill=True)
    assert routers.shared_id(f"cmpl-{vllm_router_id(ONE)}-0-9a8b7c6d", {}) == ONE


def test_the_key_changes_nothing_for_routers_that_pass_the_whole_ticket_or_for_ours():
    assert (PUSHING["transfer_mode"], read_ticket(PUSHING)) == ("push", TICKET)
    assert read_ticket(bodies.early_ticket(PUSHING)) == Ticket(ADDRESS, "0f1e2d3c")
    before = write_ticket(TICKET, for_decode=True, engine_id="a.b_dp1", tp_size=1, push=False)
    assert "transfer_mode" not in before and bodies.early_ticket(before) == bodies.early_ticket(PUSHING)
    assert PUSHING["remote_engine_id"].endswith("_dp1")  # By which our router knows a rank.


def test_llm_ds_legs_become_the_usual_ones():
    prefill, decode = llm_d_legs("id-1", ADDRESS.port)
    for params in (prefill, decode, decode):
        routers.translate_llm_d(params)
    assert (prefill["do_remote_decode"], routers.shared_id("cmpl-1", prefill)) == (True, "id-1")
    assert decode["do_remote_prefill"] and "do_remote_decode" not in decode
    assert read_ticket(decode) == Ticket(ADDRESS, is_only=True, shared_id="id-1")


@pytest.mark.parametrize("given", [None, 5, ["a"], "", "a" * 65, "a\n", "é"])
def test_an_id_that_is_no_plain_word_is_none(given):
    assert routers.shared_id(given, {"remote_decoder": {"kv_request_id": given}}) == ""
    assert routers.shared_id(given, {}) == ""


def ask(source, number, shared_id, prompt=PROMPT):
    source.hear(
        wire.Announce("s", number, name_of(prompt), 128, "", shared_id=shared_id, is_only_ticket=True)
    )


def misses(source):
    return [(miss.ask, miss.reason) for miss in source.take(wire.Miss)]


def other(number):
    return Prompt(range(number, number + 129))


@pytest.mark.parametrize("asks_first", [True, False])
def test_an_ask_takes_only_its_own_requests_hold(asks_first):
    source = SourceDriver()
    steps = [
        lambda: [ask(source, number, id_, other(1)) for number, id_ in enumerate((ONE, TWO))],
        lambda: [source.command(commands.AddHold(id_, other(1), 128, id_)) for id_ in (TWO, ONE)],
    ]
    for step in steps if asks_first else steps[::-1]:
        step()
    source.command(commands.RevokeHold(TWO, Reason.ABORTED))
    assert misses(source) == [(1, Reason.ABORTED)]


@pytest.mark.parametrize("asks_first", [True, False])
def test_a_refused_leg_ends_its_ask_at_once(asks_first):
    source = SourceDriver()
    ask(source, 0, TWO, other(1))
    steps = [lambda: ask(source, 1, ONE, other(1)), lambda: source.command(commands.RejectLeg(ONE))]
    for step in steps if asks_first else steps[::-1]:
        step()
    assert misses(source) == [(1, Reason.REJECTED)]


def test_only_so_many_refusals_are_remembered():
    source = SourceDriver()
    for number in range(MAX_REJECTIONS + 1):
        source.command(commands.RejectLeg(str(number)))
    for number in (0, 1):
        ask(source, number, str(number), other(1))
    assert misses(source) == [(1, Reason.REJECTED)]


def test_a_leg_that_never_comes_is_waited_for_briefly():
    source = SourceDriver()
    ask(source, 0, ONE, other(1))
    source.tick(ONLY_TICKET_S - 1)
    assert misses(source) == []
    source.tick(ONLY_TICKET_S)
    assert misses(source) == [(0, Reason.NOT_ARRIVED)]


def test_but_up_to_the_arrival_timeout_while_other_legs_keep_coming_late():
    source = SourceDriver()
    for number in range(11):
        ask(source, number, f"id{number}", other(number + 1))
    for second in range(1, 11):
        assert misses(source) == []
        source.now = second
        source.command(commands.AddHold(f"h{second}", other(second + 1), 128, f"id{second}"))
        source.command(commands.Stepped())
        source.tick(second)
    assert misses(source) == [(0, Reason.NOT_ARRIVED)]


@pytest.mark.parametrize("shared_id", [ONE, ""])
def test_a_source_that_nobody_calls_corrects_the_routers_address(shared_id):
    source = Probe("a" * 12)
    source.command(commands.AddHold("h", PROMPT, 128, shared_id))
    source.command(commands.SaveBlocks("h", 0, 128, (), ""))
    source.command(commands.KeepHold("h", 30))
    source.tick(UNASKED_S - 0.1)
    assert source.take(commands.TargetsChanged) == []
    source.tick(UNASKED_S)
    assert [news.take_router_tickets for news in source.take(commands.TargetsChanged)] == [True] * bool(
        shared_id
    )


@pytest.mark.parametrize("version", [None, 2], ids=["never paired", "paired before"])
def test_an_address_at_which_nothing_answers_is_given_up_soon(version):
    target = TargetDriver(version)
    target.command(commands.OpenAsk(1, "r", Ticket(ADDRESS, is_only=True), PROMPT, 128, None))
    target.tick(ONLY_TICKET_S - 1)
    assert target.take(commands.AskEnded) == []
    target.tick(ONLY_TICKET_S)
    assert [(ended.ask, ended.reason) for ended in target.take(commands.AskEnded)] == [
        (1, Reason.UNREACHABLE)
    ]


def test_but_not_a_source_that_is_slow_to_pair():
    target = TargetDriver(version=None)
    target.command(commands.OpenAsk(1, "r", Ticket(ADDRESS, is_only=True), PROMPT, 128, None))
    target.hear(wire.Alive(target.session))
    for second in range(1, 10):
        target.tick(second)
    assert target.take(commands.AskEnded) == []
