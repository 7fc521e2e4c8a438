"""Conversations that span requests."""

import pytest

from nixl_connector.router import memory
from tests.unit.router.mocks import HELLO, TEXT

FRESH = {"do_remote_decode": True}
NEXT_TURN = [*HELLO, {"role": "assistant", "content": TEXT}, {"role": "user", "content": "Why?"}]


@pytest.fixture
def both_ways(routed):
    options = ("--dispatch", "sequential", "--enable-admin")
    return routed.start(*options, decode=2, prepare=lambda engine: setattr(engine, "gives_tickets", True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("naming", "messages"),
    [
        ({"extra_body": {"conversation_id": "c"}}, NEXT_TURN[2:]),
        ({"extra_body": {"session_id": "c"}}, NEXT_TURN[2:]),
        ({"extra_headers": {"X-Session-ID": "c"}}, NEXT_TURN[2:]),
        ({}, NEXT_TURN),
    ],
)
def test_the_next_turn_takes_the_decode_ticket_to_prefill(both_ways, naming, messages, stream):
    routed = both_ways
    answer = routed.chat(stream=stream, **naming)
    assert not any(
        getattr(part, "kv_transfer_params", None) for part in (list(answer) if stream else [answer])
    )
    routed.chat(messages, **naming)
    assert routed.p.seen[1].params == routed.d.ticket(routed.d.seen[0])
    assert routed.order == ["p0", "d0", "p0", "d0"]
    assert "conversation_id" not in routed.d.seen[0].body


def test_a_ticket_serves_one_turn_of_its_own_conversation_and_key(both_ways):
    routed = both_ways
    routed.chat()
    routed.chat([{"role": "user", "content": "Goodbye"}, *NEXT_TURN[1:]])
    routed.chat(NEXT_TURN, extra_headers={"Authorization": "Bearer another"})
    routed.chat(NEXT_TURN)
    routed.chat(NEXT_TURN)
    assert [seen.params == FRESH for seen in routed.p.seen] == [True, True, True, False, True]


def test_a_reset_forgets_conversations(both_ways):
    both_ways.chat()
    both_ways.http("/reset_prefix_cache", b"")
    both_ways.chat(NEXT_TURN)
    assert both_ways.p.seen[-1].params == FRESH


@pytest.mark.parametrize("messages", ["text", [1, None], {"role": "assistant"}, []])
def test_odd_messages_are_left_for_the_engine_to_judge(both_ways, messages):
    both_ways.chat()
    assert both_ways.http("/v1/chat/completions", {"messages": messages})[0] == 200


def test_the_table_forgets_its_oldest_entry(monkeypatch):
    monkeypatch.setattr(memory, "MAX_ENTRIES", 2)
    table = memory.Table()
    for key in (b"a", b"b", b"a", b"c"):
        table.put(key, key)
    assert [table.get(key) for key in (b"a", b"b", b"c")] == [b"a", None, b"c"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_followed_to_the_engine_that_has_it(routed, stream):
    responses = routed.start(decode=2).client.responses
    answer = responses.create(model="m", input="Hello", stream=stream)
    first = [*answer][0].response if stream else answer  # noqa: RUF015 - reads the stream to its end
    assert routed.p.seen[0].body["store"] is False
    responses.retrieve(first.id)
    responses.create(model="m", input="Why?", previous_response_id=first.id)
    responses.cancel(first.id)
    assert routed.order == ["p0", "d0", "d0", "d0", "d0"]
