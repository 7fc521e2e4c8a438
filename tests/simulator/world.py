"""One schedule: a fleet and its requests, faults for a while, then healing, and a look at what is left."""

import random
from collections import Counter, defaultdict
from functools import partial
from unittest.mock import patch

from nixl_connector.config import Settings
from nixl_connector.handoff import wire
from nixl_connector.handoff.commands import Arrived
from nixl_connector.handoff.control.arrivals import LATE_S
from nixl_connector.handoff.control.pulse import PAUSE_S
from nixl_connector.metrics import Metric
from nixl_connector.trust import Address
from tests.simulator import faults, invariants, kv
from tests.simulator.engine import Engine
from tests.simulator.invariants import require
from tests.simulator.loop import Gate, Loop, Queue
from tests.simulator.router import Router
from tests.simulator.sharing import Sharing

CALM_SHARE = 0.2  # Of the schedules. In these nothing worse than a preemption or a long step happens.
SICK_SHARE = 0.1  # In these one decoder stops for as long as the other takes to be served.
SICKNESSES = ("paused", "hung", "stuck worker", "frozen")
SICK_PACE_S = 0.5
# As with an earlier release, as with a short queue, and as with a queue that is longer than the sample.
HEARTBEATS = ("names all", "samples all", "samples one")
MAX_STEPS = 50_000
MAX_WAIT_LEASES = 75
SHORT_TIMEOUTS = Settings(
    kv_lease_duration=4, kv_load_timeout=4, engine_ttl=20, decoder_kv_blocks_ttl=8, kv_recompute_threshold=0
)


def shares_prefixes(seed):
    """Whether the engines have prefix caches and share them. It takes no draw, so others' seeds stay put."""
    return seed % 5 in (0, 4)


class World:
    def __init__(self, seed, trace=None, only_faults=None):
        self.loop = loop = Loop(random.Random(seed), trace)
        self.sharing = Sharing(self) if shares_prefixes(seed) else None
        draw = loop.random()
        self.is_calm = draw < CALM_SHARE
        self.sickness = loop.pick(SICKNESSES) if draw > 1 - SICK_SHARE else None
        if self.is_calm or self.sickness:
            kinds = loop.pick((["preempt"], ["preempt", "long step"], ["long step"])) if self.is_calm else []
        else:
            kinds = only_faults or loop.rng.sample(faults.KINDS, loop.pick((2, 4, 7, 12)))
            if self.sharing and not only_faults:
                kinds += [kind for kind in faults.OF_SHARING if loop.random() < 0.5]
        self.faults = faults.Faults(self, kinds)
        self.settings = loop.pick((SHORT_TIMEOUTS, SHORT_TIMEOUTS, Settings()))
        self.heartbeat = HEARTBEATS[seed % len(HEARTBEATS)]
        self.keeps_conversations = loop.random() < 0.2
        self.model = loop.pick(list(kv.MODELS))
        self.lookahead_tokens = loop.pick((0, 0, 0, 2))
        self.kept_back_tokens = max(1, self.lookahead_tokens)
        self.link_cost = wire.LinkCost(loop.pick((1e5, 1e9)), loop.pick((0, 5e-6, 1e-3)))
        self.version = loop.pick((2,) * (11 if self.sharing else 3) + (1,))
        # Version 1 has no answer to a backend that reports a write as done before it has arrived.
        self.done_is_delivery = self.version == 1 or loop.random() < 0.8
        self.layer_grants = 0
        self.engines_by_id = {}  # The dead too.
        self._links = defaultdict(Gate)
        self.prefillers = [self._start(f"P{n}", Address("p", n + 1)) for n in range(loop.pick((1, 1, 2)))]
        decoders = 2 if self.sickness else loop.pick((1, 1, 2))
        self.decoders = [self._start(f"D{n}", Address("d", n + 1)) for n in range(decoders)]
        self.router = Router(self)
        for engine in self.engines if self.sharing else ():
            self.sharing.list_peers(engine)

    @property
    def engines(self):
        return self.prefillers + self.decoders

    def engine_at(self, address):
        return next(engine for engine in self.engines if engine.address == address)

    def link(self, one, other):
        return self._links[frozenset((one.address, other.address))]

    def restart(self, engine, after_s):
        def start(_):
            role = self.prefillers if engine in self.prefillers else self.decoders
            role[role.index(engine)] = successor = self._start(engine.name + "'", engine.address)
            if self.sharing:
                self.sharing.list_peers(successor)

        Queue(self.loop, engine.name, start, Gate(self.loop.now + after_s)).put("RESTART")

    def advance(self, seconds):
        for engine in self.engines:
            engine.frozen_s += seconds * (engine.gate.closed_until > self.loop.now + seconds)
        self.loop.advance(seconds)
        for engine in self.engines:
            engine.control_thread.timer.ring("tick")
            for worker in engine.workers:
                worker.tick()
            if engine.scheduler.requests:
                engine.scheduler.wake()

    def run(self):
        """Raises Violation, or whatever the code under test raises."""
        with patch.object(wire, "MAX_SAMPLE", 1 if self.heartbeat == "samples one" else wire.MAX_SAMPLE):
            self._run()

    def _run(self):
        if self.sickness:
            self._require_progress_beside_a_sick_decoder()
        elif self.sharing:
            self.sharing.send_whole_requests()
        for _ in range(
            0 if self.sickness else self.loop.pick((0, 1, 1, 2, 3) if self.sharing else (1, 2, 2, 3, 5))
        ):
            self.router.submit()
        self.run_until_answered()
        self.faults.left = 0
        if self.is_calm:
            self._require_transfers(self.router.jobs)
        self.run_until_clean()
        if self.is_calm:
            self._require_no_expiry()
            if self.sharing:
                self.sharing.require_a_promise()
        elif not self.faults.struck["other model"] and self.loop.random() < 0.25:
            self._require_recovery()
        if self.sharing:
            self.sharing.end()
        peers = partial(self._leftovers, invariants.peer_leftovers)
        self._run_until_none(peers, "bounded", pace_s=self.settings.engine_ttl + 1)

    def _require_progress_beside_a_sick_decoder(self):
        (sick, healthy), loop = self.decoders, self.loop
        workers = [worker.gate for worker in sick.workers]
        gates = {
            "paused": [sick.scheduler.pause],
            "hung": [sick.scheduler.gate, *workers],
            "stuck worker": workers[:1],
            "frozen": [sick.gate],
        }[self.sickness]
        jobs = [self.router.submit(plain=True, decoder=sick) for _ in range(loop.pick((1, 3, 8)))]
        for _ in range(loop.pick((0, 10, 30, 100))):  # It falls sick in any phase of these.
            loop.step()
        for gate in gates:
            gate.closed_until = 1e9  # Not NEVER, which is death.
        sick.scheduler.wake()
        self.settle()

        # Each turn of a prefiller's cache takes three ticks: to hear of a request, to let go, and to evict.
        # A decoder that is frozen, or steps with a stuck worker, says nothing of it, so add a grace period.
        says_nothing = self.sickness in ("frozen", "stuck worker")
        turn_s = 3 * SICK_PACE_S + says_nothing * self.settings.kv_grace_period
        deadline = PAUSE_S if self.sickness == "paused" else self.settings.kv_lease_duration
        deadline += loop.now + (len(jobs) + 2) * turn_s
        job = self.router.submit(plain=True, decoder=healthy)
        self.settle()
        while not (job.decoded and job.decoded.outcome):
            require(loop.now < deadline, "others move on", f"{job.name} waits for a {self.sickness} decoder")
            self.advance(SICK_PACE_S)
            self.settle()
        self._require_transfers([job])

        resume_at = loop.now + loop.pick((0, 1, 3)) * self.settings.kv_lease_duration
        self._run_until_none(lambda: loop.now < resume_at, "never stuck")
        for gate in gates:
            gate.closed_until = 0
        self.advance(0)
        self.run_until_answered()
        for job in jobs:
            require(
                job.decoded.outcome == "done", "own stalls fail nothing", f"{job.name} failed on resuming"
            )

    def _require_recovery(self):
        gates = [*self._links.values()]
        for engine in self.engines_by_id.values():
            gates += [] if engine.is_dead else engine.gates
        for gate in gates:
            gate.closed_until = 0
        self._run_until_none(lambda: self.loop.is_held_up, "never stuck")
        for _ in range(2):  # For a heartbeat to be answered, and then to be noticed.
            self.advance(self.settings.kv_lease_duration / 4)
            self.settle()
        for engine in self.engines:
            engine.scheduler.update_weights(0)
        job = self.router.submit(plain=True)
        self.run_until_answered()
        self._require_transfers([job])
        self.run_until_clean()

    def _require_transfers(self, jobs):
        for job in jobs:
            request = job.decoded
            if self.sharing:
                self.sharing.require_hand_off(job)
            elif job.due_tokens is not None:
                due = max(job.due_tokens - request.local_tokens, 0)
                detail = (
                    f"{request.id} loaded {request.loaded_tokens} of {due} tokens and is {request.outcome}"
                )
                require((request.loaded_tokens, request.outcome) == (due, "done"), "really moves", detail)

    def _require_no_expiry(self):
        # A concurrent leg can end before its hold is offered: it needed no KV, or had it before a preemption.
        all_loaded = all(job.decoded.loaded_tokens for job in self.router.jobs)
        if self.keeps_conversations or (self.router.is_concurrent and (self.faults.struck or not all_loaded)):
            return
        # An edited prompt's hold lingers in case its own prompt still comes, and may be evicted meanwhile.
        may_evict = sum(job.decode_prompt != job.prompt for job in self.router.jobs)
        for engine in self.prefillers:
            counted = engine.control_thread.controller.context.stats.samples
            may_evict -= sum(counted.get(Metric.EVICTED.name, {}).get("", ()))
            is_left = Metric.EXPIRED.name in counted or may_evict < 0
            require(not is_left, "never stranded", f"a hold on {engine.name} was left to run out")

    def run_until_answered(self):
        self._run_until_none(lambda: self.router.open_legs, "never stuck")

    def run_until_clean(self):
        self._run_until_none(partial(self._leftovers, invariants.hand_off_leftovers), "never stranded")

    def _leftovers(self, of_engine):
        return [name for engine in self.engines if not engine.is_dead for name in of_engine(engine)]

    def _run_until_none(self, pending, invariant, pace_s=None):
        """At the usual pace, a heartbeat is always in time: no wait ends merely because the clock jumped."""
        lease_s = self.settings.kv_lease_duration
        pace_s = pace_s or lease_s / 3
        deadline = self.loop.now + MAX_WAIT_LEASES * lease_s + 4 * pace_s
        self.settle()
        while found := pending():
            require(self.loop.now < deadline, invariant, found)
            if self._is_ask_due():
                self.advance(2 * LATE_S)
            else:
                self.advance(pace_s * (0.5 + self.loop.random() / 2))
            self.settle()

    def _is_ask_due(self):
        """Whether a control thread is about to ask for a request that waits behind a long step."""
        return any(
            engine.control_thread.controller.context.arrivals._fresh
            or any(isinstance(command, Arrived) for command in engine.control_thread.inbox)
            for engine in self.engines
            if engine.gate.closed_until <= self.loop.now
        )

    def settle(self):
        loop, faults = self.loop, self.faults
        while loop.step():
            if loop.steps > MAX_STEPS:
                require(False, "never stuck", "the engines are busy for ever")
            if faults.left:
                faults.meddle()

    def _start(self, name, address):
        engine = Engine(self, name, address)
        self.engines_by_id[engine.info.engine] = engine
        return engine

    def summary(self):
        """What this schedule exercised."""
        seen = Counter({f"fault: {kind}": count for kind, count in self.faults.struck.items()})
        seen.update([f"decoder: {self.sickness}"] if self.sickness else [])
        seen.update([f"wire: {self.version}", f"done is delivery: {self.done_is_delivery}"])
        seen.update(["router: stock"] * self.router.is_stock + ["grant: some layers"] * self.layer_grants)
        seen["steps"] = self.loop.steps
        seen[f"timeouts: {'short' if self.settings is SHORT_TIMEOUTS else 'default'}"] = 1
        for _, request in self.router.legs:
            if request.is_optional_load:
                seen[f"prefix: {'loaded' if request.loaded_tokens else 'missed'}"] += 1
            elif request.ticket is not None:
                leg = "next turn" if request.is_prefill else "request"
                seen[f"{leg}: {'loaded' if request.loaded_tokens else request.outcome or 'crashed'}"] += 1
        for engine in self.engines_by_id.values():
            fallbacks = engine.scheduler.core.stats.samples.get(Metric.FALLBACKS.name, {})
            seen.update(f"fallback: {reason}" for reason in fallbacks)
            received = engine.control_thread.controller.context.stats.samples.get(Metric.RECEIVED.name, {})
            seen.update(f"path: {path}" for path in received)
        return seen + self.sharing.summary() if self.sharing else seen
