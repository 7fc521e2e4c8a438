import json
from dataclasses import replace

import pytest

from nixl_connector.errors import BadInput
from nixl_connector.handoff.ticket import Ticket, is_set, read_media_ids, read_ticket, write_ticket
from nixl_connector.trust import Address

TICKET = Ticket(Address("10.0.0.7", 5600), "0f1e2d3c", "a1b2c3", 1234)
# Routers and engines of other releases read and write this. Fields may be added; none may change.
GOLDEN = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [[]],
    "remote_engine_id": "prefill-0",
    "remote_request_id": "nc1.a1b2c3.0f1e2d3c",
    "remote_host": "10.0.0.7",
    "remote_port": 5600,
    "remote_signature": "0f1e2d3c",
    "remote_num_tokens": 1234,
    "tp_size": 2,
}


def test_the_golden_ticket():
    written = write_ticket(TICKET, for_decode=True, engine_id="prefill-0", tp_size=2)
    assert json.loads(json.dumps(written)).items() >= GOLDEN.items()
    assert read_ticket(GOLDEN) == TICKET


@pytest.mark.parametrize(
    "change",
    [
        {"remote_port": 5600.0, "remote_num_tokens": 1234.0},
        {"remote_port": "5600"},
        {"remote_signature": None},
        {"remote_block_ids": None},
        {"transfer_id": "added by a router", "later": {"field": [1]}},
    ],
)
def test_it_survives_routers(change):
    assert read_ticket(GOLDEN | change) == TICKET


def test_one_that_a_router_wrote_is_concurrent():
    ticket = read_ticket({"remote_host": "LocalHost", "remote_port": 5600, "remote_request_id": "cmpl-1"})
    assert (ticket, ticket.is_early, TICKET.is_early) == (Ticket(Address("127.0.0.1", 5600)), True, False)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"remote_host": None}, "remote_host"),
        ({"remote_host": "evil;10.0.0.1"}, "remote_host"),
        ({"remote_host": "tcp://evil"}, "remote_host"),
        ({"remote_port": None}, "remote_port is missing"),
        *(({"remote_port": port}, "remote_port") for port in (65536, -1, 1.5, True, [1], float("nan"))),
        ({"remote_signature": "evil" * 65}, "remote_signature"),
        ({"remote_num_tokens": "evil"}, "remote_num_tokens"),
        ({"remote_request_id": "cmpl-1", "remote_block_ids": [[1, 2]]}, "built-in NixlConnector"),
    ],
)
def test_a_bad_one_is_refused_without_being_quoted(change, problem):
    with pytest.raises(BadInput, match=problem) as refusal:
        read_ticket(GOLDEN | change)
    assert "evil" not in str(refusal.value)


def test_media_identifiers_are_only_for_a_prompt_of_the_same_shape():
    ticket = replace(TICKET, media=2, media_ids=("cat", "chien enragé"))
    params = json.loads(json.dumps(write_ticket(ticket, for_decode=True, engine_id="", tp_size=1)))
    assert read_media_ids(params, 1234, 2) == ticket.media_ids
    assert read_media_ids(params, 1234, 1) == read_media_ids(params, 1233, 2) == ()
    assert read_media_ids(params | {"remote_request_id": "by a router"}, 1234, 2) == ()
    assert read_media_ids(params | {"remote_port": None}, 1234, 2) == ()


@pytest.mark.parametrize("ids", ["c", [1], [""], ["\ud800"], ["c" * 257], ["c"] * 1025])
def test_unfit_media_identifiers_are_left_out_and_the_ticket_stands(ids):
    assert read_ticket(GOLDEN | {"remote_media_ids": ids}) == TICKET
    if isinstance(ids, list):
        written = write_ticket(replace(TICKET, media_ids=ids), for_decode=True, engine_id="", tp_size=1)
        assert "remote_media_ids" not in written


def test_flags_are_read_by_truth_value():
    params = ({"flag": True}, {"flag": "false"}, {"flag": 0}, {}, None, ["flag"])
    assert [is_set(each, "flag") for each in params] == [True, True, False, False, False, False]
