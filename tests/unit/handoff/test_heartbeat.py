"""A heartbeat renews a queue of any length at one cost, and makes up for lost messages."""

import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.commands import AskEnded
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.ticket import Ticket
from tests.unit.handoff.controllers import ADDRESS, SourceDriver, TargetDriver, lines_run

LONG = 5 * wire.MAX_SAMPLE


class Queue:
    """A real source with requests in its queue, and a real target that asks for them as 1 to `size`."""

    def __init__(self, size, lose=lambda message: False):
        self.source, self.target, self.lose = SourceDriver(), TargetDriver(None), lambda message: False
        self.source.output.clear()
        self.deliver()
        self.source.report(orders.TargetConnected(self.target.session))
        self.target.command(commands.CancelAsk(0))
        for ask in range(1, size + 1):
            prompt = Prompt([ask] * 129)
            self.source.command(commands.AddHold(f"h{ask}", prompt, 128))
            self.target.command(commands.OpenAsk(ask, f"r{ask}", Ticket(ADDRESS), prompt, 128, None))
        self.run(3)
        self.target.output.clear()
        self.lose = lose

    def deliver(self):
        for sender, receiver in [(self.target, self.source), (self.source, self.target)] * 2:
            for message in sender.take(wire.Message):
                if not self.lose(message):
                    receiver.hear(message)

    def run(self, until, *, source_steps=True):
        while self.target.now < until:
            self.target.command(commands.Stepped())
            if source_steps:
                self.source.command(commands.Stepped())
            for probe in (self.source, self.target):
                probe.tick(probe.now + 1)
            self.deliver()

    @property
    def leased(self):
        return {lease.announce.ask for lease in self.source.controller.as_source.leases.values()}

    def endings(self):
        return {ended.ask: ended.reason for ended in self.target.take(AskEnded)}


def test_a_waiting_queue_keeps_its_leases_at_a_cost_that_does_not_grow():
    def cost(size):
        queue = Queue(size)
        queue.run(40)
        lines = lines_run(lambda: queue.run(140))
        assert (len(queue.leased), queue.endings()) == (size, {})
        return lines

    assert cost(4000) < 1.1 * cost(LONG)


def lose_the_messages_of(queue, probe, command):
    queue.lose = lambda message: True
    probe.command(command)
    queue.deliver()
    queue.lose = lambda message: False


def test_the_next_heartbeat_makes_up_for_a_lost_close():
    queue = Queue(LONG)
    lose_the_messages_of(queue, queue.target, commands.CancelAsk(LONG))
    assert LONG in queue.leased
    queue.run(6)
    assert queue.leased == set(range(1, LONG))


@pytest.mark.parametrize(("has_blocks", "by_s"), [(True, 6), (False, 26)])
def test_a_lost_miss_is_made_up_for_in_its_turn_or_at_once_for_a_load(has_blocks, by_s):
    queue = Queue(LONG)
    if has_blocks:
        queue.source.command(commands.SaveBlocks(f"h{LONG}", 1, 16, (), ""))
        queue.deliver()
        queue.target.load(LONG)
    lose_the_messages_of(queue, queue.source, commands.RevokeHold(f"h{LONG}", Reason.ABORTED))
    assert queue.endings() == {}
    queue.run(by_s)
    assert queue.endings() == {LONG: Reason.UNKNOWN}


def test_a_load_does_not_time_out_for_having_gone_unnamed_in_the_queue():
    queue = Queue(4000)
    queue.source.command(commands.SaveBlocks("h4000", 1, 0, (), ""))
    queue.source.report(orders.FencesPassed((1,)))
    queue.run(101)
    queue.target.load(4000)
    queue.run(110)
    assert queue.endings() == {}


def test_a_late_word_of_a_long_step_ends_no_ask():
    queue = Queue(LONG)
    queue.target.hear(wire.Alive(queue.target.session, step_s=31))
    queue.run(10)
    assert queue.endings() == {}


def test_asks_that_an_exception_left_with_a_lost_source_still_end():
    queue = Queue(10)
    queue.target.controller.as_target.sources.get(queue.target.session).retire()
    queue.run(4)
    assert queue.endings() == dict.fromkeys(range(1, 11), Reason.PEER_LOST)


def test_both_sides_give_up_the_whole_queue_when_heartbeats_stop():
    queue = Queue(LONG)
    queue.run(62)  # The last heartbeat is at 61.
    queue.lose = lambda message: True
    queue.run(90)
    assert (len(queue.leased), queue.endings()) == (LONG, {})
    queue.run(91)
    assert (queue.leased, queue.endings()) == (set(), dict.fromkeys(range(1, LONG + 1), Reason.TIMEOUT))
    assert sum(queue.source.controller.context.stats.samples["EXPIRED"][""]) >= LONG


def test_one_heartbeat_tells_the_whole_queue_of_a_stuck_source():
    queue = Queue(LONG)
    queue.run(32, source_steps=False)
    assert queue.endings() == {}
    queue.run(37, source_steps=False)
    assert queue.endings() == dict.fromkeys(range(1, LONG + 1), Reason.TIMEOUT)


@pytest.mark.parametrize(("takes_samples", "named"), [(True, (wire.MAX_SAMPLE, LONG)), (False, (LONG, None))])
def test_a_source_of_an_earlier_release_is_told_every_ask(takes_samples, named):
    target = TargetDriver(takes_samples=takes_samples)
    for ask in range(1, LONG):
        target.ask(ask)
    for ask in range(LONG):
        target.status(ask)
    target.tick(5)
    assert [(len(renew.asks), renew.open_asks) for renew in target.take(wire.Renew)] == [named]
