"""What can go wrong. Each schedule draws a few kinds, so that rare combinations are not drowned out."""

from collections import Counter

from tests.simulator.loop import NEVER

OF_MESSAGES = ("drop", "delay", "repeat")
OF_WRITES = ("write late", "break link", "corrupt", "fail write")
OF_TICKETS = ("swap ticket", "reuse ticket", "lose ticket", "reject", "reject prefill")
OF_SCHEDULERS = ("abort", "preempt", "reset", "update", "pause", "long step")
OF_ENGINES = (*OF_SCHEDULERS, "freeze", "stall", "partition", "disconnect", "crash", "lag")
KINDS = (*OF_MESSAGES, *OF_WRITES, *OF_TICKETS, *OF_ENGINES, "other model", "hook twice")
OF_SHARING = ("evict", "late ticket")  # These come on top, where engines share prefixes.
DURATIONS_S = (0.3, 1.5, 1.5, 6, 6, 40)


class Faults:
    def __init__(self, world, kinds):
        self._world, self._loop, self._kinds = world, world.loop, kinds
        self._of_messages = [kind for kind in kinds if kind in OF_MESSAGES]
        self._of_engines = [kind for kind in kinds if kind in (*OF_ENGINES, "evict")]
        self._rate = self._loop.pick((0.05, 0.15, 0.3))
        self.left = self._loop.pick((2, 4, 8, 12))
        self.struck = Counter()

    def strikes(self, kind):
        return kind in self._kinds and self._draw([kind], self._rate) is not None

    def of_message(self):
        return self._draw(self._of_messages, self._rate)

    def meddle(self):
        """Between two steps."""
        if (kind := self._draw(self._of_engines, self._rate / 6)) is not None:
            self.inflict(kind, self._loop.pick(self._world.engines))

    def inflict(self, kind, engine):
        self._loop.note(engine.name, kind.upper())
        if not engine.is_dead:
            getattr(self, "_" + kind.replace(" ", "_"))(engine)

    def _draw(self, kinds, rate):
        if not (self.left and kinds and self._loop.random() < rate):
            return None
        kind = self._loop.pick(kinds)
        self.left -= 1
        self.struck[kind] += 1
        return kind

    def _close(self, gate):
        gate.closed_until = self._loop.now + self._loop.pick(DURATIONS_S)

    def _abort(self, engine):
        if requests := list(engine.scheduler.requests.values()):
            engine.scheduler.call(engine.scheduler.abort, self._loop.pick(requests))

    def _preempt(self, engine):
        if self._world.sharing:  # Most requests run for a step or two, so a blind strike would seldom hit.
            busy = [one for one in self._world.engines if one.scheduler.is_running and not one.is_dead]
            engine = self._loop.pick(busy or [engine])
        engine.scheduler.call(engine.scheduler.run_short)

    def _evict(self, engine):
        """It strikes an engine that is serving a prefix, if there is one, since that is a short while."""
        serving = [e for e in self._world.engines if e.control_thread.controller.as_source.prefixes.by_lease]
        scheduler = self._loop.pick(serving or [engine]).scheduler
        scheduler.call(scheduler.evict)

    def _reset(self, engine):
        engine.scheduler.call(engine.scheduler.reset)

    def _update(self, engine):
        """New weights without a reset, for one engine or for all. Each gets to it in its own time."""
        generation = engine.scheduler.generation + 1
        for updated in self._loop.pick(([engine], self._world.engines)):
            updated.scheduler.call(updated.scheduler.update_weights, generation)

    def _pause(self, engine):
        self._close(engine.scheduler.pause)
        engine.scheduler.wake()

    def _long_step(self, engine):
        """In a calm schedule it is shorter than the lease and the load timeout, and the engine's only one."""
        scheduler, duration_s = engine.scheduler, self._loop.pick(DURATIONS_S)
        if self._world.is_calm:
            if scheduler.gate.closed_until:
                return
            duration_s = self._world.settings.kv_lease_duration * self._loop.pick((0.1, 0.3, 0.6))
            # The clock jumps by up to a third of a lease. One jump may overshoot the step's end, but one
            # that the scheduler has yet to catch up with counts towards the step.
            if scheduler.requests:
                duration_s -= self._loop.now - scheduler.ran_at
        for gate in (scheduler.gate, *(worker.gate for worker in engine.workers)):
            gate.closed_until = self._loop.now + duration_s

    def _freeze(self, engine):
        self._close(engine.gate)

    def _stall(self, engine):
        self._close(self._loop.pick(engine.workers).gate)

    def _partition(self, engine):
        self._close(self._world.link(engine, self._loop.pick(self._world.engines)))

    def _disconnect(self, engine):
        for connection in engine.control_thread.dials.values():
            connection.reset()

    def _lag(self, _):
        self._world.advance(self._loop.pick((0.2, 0.7, 1.2)))

    def _crash(self, engine):
        engine.gate.closed_until = NEVER
        for worker in engine.workers:
            for write in worker.mover.unarrived:
                write.sever()
        for other in self._world.engines:
            if (connection := other.control_thread.dials.get(engine.address)) is not None:
                connection.reset()
        self._world.restart(engine, after_s=self._loop.pick((0, 0, 1.5, 6)))
