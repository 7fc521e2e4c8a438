"""The fabric model's clock and GIL. Real code takes no time here, so every figure is exact."""

import threading

import pytest

from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.model.clock import Clock, Process
from nixl_connector.tools.bench.fabric.model.gil import Burst, Rival
from nixl_connector.tools.bench.fabric.model.waiting import Waiting

MS = 1e-3


class World:
    def __init__(self, python_time_factor=0):
        self.clock = Clock(Constants(python_time_factor=python_time_factor, wake_us=0.1))
        self.waiting = Waiting(self.clock)
        self.origin_s = self.clock.now_s()
        self.ended_ms = {}

    def start(self, name, process, body, *, is_main=False):
        def timed():
            body()
            self.ended_ms[name] = (self.clock.now_s() - self.origin_s) / MS

        strand = self.clock.add(name, process)
        strand.is_main = is_main
        threading.Thread(target=self.clock.run, args=(strand, timed), daemon=True).start()
        return strand

    def run(self):
        self.clock.sleep(1000)
        return pytest.approx(self.ended_ms, abs=0.002)


@pytest.mark.parametrize(
    ("call", "processes", "ended_ms"),
    [("hold", 1, {"a": 2, "b": 4}), ("hold", 2, {"a": 2, "b": 2}), ("release", 1, {"a": 2, "b": 2})],
)
def test_threads_take_turns_only_while_they_hold_the_same_gil(call, processes, ended_ms):
    world, homes = World(), [Process(str(number)) for number in range(processes)]
    world.start("a", homes[0], lambda: getattr(world.clock, call)(2 * MS))
    world.start("b", homes[-1], lambda: getattr(world.clock, call)(2 * MS))
    assert world.run() == ended_ms


def test_a_busy_engine_delays_a_connectors_thread_but_not_its_own():
    world = World()

    def busy():
        return Process("busy", Rival(10 * MS, [Burst(1 * MS, 5 * MS, 2 * MS)], world.origin_s))

    world.start("before the burst", busy(), lambda: world.clock.sleep(0.5 * MS))
    world.start("in its first hold", busy(), lambda: world.clock.sleep(1.5 * MS))
    world.start("in its last", busy(), lambda: world.clock.sleep(5.5 * MS))
    world.start("main", busy(), lambda: world.clock.sleep(1.5 * MS), is_main=True)
    assert world.run() == {"before the burst": 0.5, "in its first hold": 3, "in its last": 6, "main": 1.5}


def test_a_signal_to_a_thread_that_already_waits_for_the_gil_ends_no_later_sleep():
    world, process, news = World(), Process("one"), []

    def listen():
        world.waiting.until(lambda: news, ["news"], None)
        world.clock.sleep(10 * MS)

    def tell_twice():
        news.append(True)
        for _ in range(2):
            world.waiting.signal("news")
            world.clock.hold(1 * MS)
            world.clock.catch_up()

    listener = world.start("listener", process, listen)
    world.start("teller", process, tell_twice)
    assert world.run() == {"teller": 2, "listener": 12}
    assert listener.gil_wait_s == pytest.approx(2 * MS, abs=2e-6)


def test_real_code_is_charged_and_the_models_own_is_not():
    world = World(python_time_factor=1)
    charged_s = []

    def work():
        return sum(range(100_000))

    @world.clock.modelled
    def stand_in():
        charged_s.append(world.clock.current.python_s)
        work()
        read()

    read = world.clock.modelled(lambda: charged_s.append(world.clock.current.python_s))
    world.start("worker", Process("one"), lambda: (work(), stand_in()))
    world.run()
    assert 0 < charged_s[0] == charged_s[1]
