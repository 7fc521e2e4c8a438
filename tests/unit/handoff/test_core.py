"""The orders that the scheduler core keeps. The simulator shows that they suffice."""

import pytest

from nixl_connector.config import Settings
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.commands import (
    AddHold,
    Arrived,
    CancelAsk,
    EvictHolds,
    HoldReleased,
    KeepHold,
    RevokeHold,
    SetPaused,
)
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.core import Conversation, SchedulerCore
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.handoff.ticket import Ticket, write_ticket
from nixl_connector.layout.geometry import Group, Kind
from nixl_connector.trust import Trust
from tests.unit.handoff.scheduling import Recorder

PROMPT, TABLES = Prompt(range(33)), [[11, 12, 13]]


class Engine(Recorder):
    def __init__(self):
        super().__init__()
        self.core = SchedulerCore(
            self,
            self,
            groups={0: Group(Kind.FULL, 16)},
            lookahead_tokens=0,
            settings=Settings(),
            trust=Trust(),
            weights=Weights("v1", "engine"),
            new_hold_id=iter(("h0", "h1", "h2")).__next__,
        )

    def prefill(self, request_id, computed):
        self.core.offer(request_id, PROMPT)
        self.core.save(request_id, computed, lambda _: TABLES)

    def load(self, request_id):
        params = write_ticket(Ticket(self.address, "", "h", 33), for_decode=True, engine_id="", tp_size=1)
        self.core.ask(request_id, PROMPT, params, 0)
        self.core.load(request_id, self.core.match(request_id, 33, 0, 0), [[21, 22]], {})

    def take_back_loads(self):
        self.log.append(("take back", self.pinned))
        return 0

    def outdate(self, adapter):
        return ["running"]

    def is_empty(self):
        return True


def test_a_reset_restarts_then_revokes_then_discards():
    engine = Engine()
    engine.prefill("finished", 33)
    engine.core.finish("finished", completed=True)
    engine.prefill("running", 20)
    engine.load("loading")
    engine.log.clear()
    engine.core.reset(engine, 0)
    assert engine.log == [
        RevokeHold("h1", Reason.PREEMPTED),
        ("unpin", [11]),
        AddHold("h2", PROMPT, 32),
        RevokeHold("h0", Reason.RESET),
        ("unpin", [12, 11]),
        CancelAsk(0),
        ("unpin", []),
        ("take back", [21, 22]),
    ]


def test_a_request_is_out_of_both_sets_before_anything_else_is_asked_about_it():
    engine, seen = Engine(), []
    engine.load("r")
    engine.core.finish(
        "r", completed=True, conversation=lambda: seen.append(dict(engine.core.recvs.requests))
    )
    engine.prefill("both", 20)
    engine.load("both")
    assert engine.core.finish("both", completed=False) is None
    assert (seen, engine.core.saves.requests, engine.core.recvs.requests) == ([{}], {}, {})


def test_a_conversation_is_kept_unless_the_weights_changed_under_it():
    engine = Engine()
    engine.core.weights_changed(engine, 0)
    conversation = Conversation(PROMPT, 32, 0, lambda _: TABLES, None)
    old, new = (
        engine.core.finish(r, completed=True, conversation=lambda: conversation) for r in ("running", "r")
    )
    assert (old, new.hold, engine.posted(KeepHold)) == (None, "h0", [KeepHold("h0", 480, is_optional=True)])
    assert not engine.core.weights.outdated


def test_holds_are_evicted_for_a_request_that_found_no_room_unless_one_has_just_gone():
    engine = Engine()
    engine.prefill("held", 33)
    engine.core.match("waiting", 33, 0, 0)
    engine.core.end_step(free_blocks=2, is_empty=False)
    engine.core.match("waiting", 33, 0, 0)
    engine.events.append(HoldReleased("another"))
    engine.core.take_events(0)
    engine.core.end_step(free_blocks=2, is_empty=False)
    assert engine.posted(EvictHolds) == [EvictHolds(down_to_blocks=1)]


def test_a_new_control_thread_gets_the_waiting_offers_and_none_of_the_old_fences():
    engine, new = Engine(), Recorder()
    engine.prefill("running", 20)
    engine.core.offer("waiting", PROMPT)
    engine.core.disconnect(engine, 0)
    engine.core.reconnect(new)
    assert new.log == [AddHold("h1", PROMPT, 32)]
    assert engine.core.end_step(0, is_empty=True) == ([], [])


def test_a_new_control_thread_is_told_of_a_pause():
    engine, new = Engine(), Recorder()
    engine.core.note_paused(True)
    engine.core.reconnect(new)
    assert new.log == [SetPaused(is_paused=True)]


def test_a_pause_sends_the_targets_of_unfinished_prefills_back_to_their_queues():
    engine = Engine()
    engine.prefill("all saved", 33)
    engine.prefill("running", 20)
    for _ in range(2):
        engine.core.note_paused(True)
    assert engine.posted(SetPaused | RevokeHold) == [SetPaused(True), RevokeHold("h1", Reason.PREEMPTED)]


def test_each_shortage_gets_its_own_wait_for_an_eviction():
    engine = Engine()
    engine.prefill("held", 33)
    engine.core.finish("held", completed=True)

    def step(now, *, is_short):
        waits = is_short and engine.core.wait_for_room((), now)
        engine.core.end_step(0, is_empty=False)
        return waits

    assert [step(0, is_short=True), step(1, is_short=True), step(2, is_short=False)] == [True, False, False]
    assert step(100, is_short=True)


@pytest.mark.parametrize(("host", "is_asked"), [("127.0.0.1", True), ("10.0.0.7", False), ("a b", False)])
def test_an_arrival_names_only_a_peer_that_may_be_dialled(host, is_asked):
    engine = Engine()
    engine.core.note_arrival("r", PROMPT, {"remote_host": host, "remote_port": 5600})
    assert [arrived.ticket is not None for arrived in engine.posted(Arrived)] == [is_asked]
