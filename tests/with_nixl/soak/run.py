"""Hand-offs and prefix loads among two prefill and two decode processes, with aborts, freezes and kills.

One process of each kind is never harmed, so that whatever the others' deaths leak shows in it.
"""

import itertools
import random
import time
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from nixl_connector.fallbacks import Reason
from nixl_connector.metrics import Metric
from nixl_connector.testing.model_less.records import Request, Spec
from nixl_connector.testing.shapes import Attention, Deployment, Recurrent
from nixl_connector.tools.conformance.remote import RemoteEngine
from nixl_connector.tools.host import free_port
from nixl_connector.transport.worker.probe import MAX_DESCRIPTORS
from nixl_connector.values import MIB
from tests.with_nixl.processes import Process, spec, wait_for

LAYERS = (Attention(head_bytes=256), Attention(window_tokens=40), Recurrent())
TIMEOUT_S = 5  # Of loads and of leases.
MAX_IN_FLIGHT = 12
MAX_CACHED = 16
LONG_TOKENS = 1500
CHECKPOINT_TOKENS = 32  # A prefill leaves a prefix that peers can use only if its state ends a block.
MAX_GROWTH_MIB = 12
# Two pools would grow to a peak that depends on the host's timing, and be taken for leaks. UCX keeps a buffer
# for each descriptor that was ever in flight at once, and malloc keeps the memory of large temporaries.
STEADY_POOLS = {"UCX_TCP_TX_BUFS_GROW": str(2 * MAX_DESCRIPTORS), "MALLOC_MMAP_THRESHOLD_": str(MIB // 8)}
PREFIX = "prefix-"  # Begins the id of a request that has no ticket.


class Usage(NamedTuple):
    rss_mib: float
    threads: int
    descriptors: int


@dataclass(eq=False)
class Member:
    spec: Spec
    process: Process = None
    engine: RemoteEngine = None
    thaw_at: float | None = None

    def usage(self):
        process = psutil.Process(self.process.pid)
        return Usage(round(process.memory_info().rss / MIB, 1), process.num_threads(), process.num_fds())

    def sockets(self):
        connections = psutil.Process(self.process.pid).net_connections()
        return sorted((*socket.laddr, *socket.raddr, socket.status) for socket in connections if socket.raddr)


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    usage: list = field(default_factory=list)  # (hand-offs so far, the unharmed P's, the unharmed D's)
    problems: list = field(default_factory=list)


def _member(receives, path, prefix_peers=(), **deployment):
    timeouts = {"kv_load_timeout": TIMEOUT_S, "kv_lease_duration": TIMEOUT_S}
    shape = {"layers": LAYERS, "deployment": Deployment(num_blocks=1024, **deployment)}
    config = {"transfer_path": path, "staging_bytes": "4MiB", **timeouts}
    # Whether a prefix is loaded must not depend on how fast this host is.
    config |= {"share_prefixes": True, "always_load_prefixes": True, "prefix_lookup_timeout": TIMEOUT_S}
    config["prefix_peers"] = [f"127.0.0.1:{peer.spec.port}" for peer in prefix_peers]
    return Member(spec(receives=receives, port=free_port(), **shape, **config))


class Soak:
    def __init__(self, stack: ExitStack, logs, seed, show=lambda *usage: None):
        self._stack, self._logs, self._random = stack, logs, random.Random(seed)
        self._numbers, self._show = itertools.count(1), show
        self.p, self.mortal_p = _member(False, "auto"), _member(False, "host", tp=2, block_tokens=32)
        sources = self.p, self.mortal_p
        self.d = _member(True, "direct", sources)
        self.mortal_d = _member(True, "staged", sources, tp=2, layout="BLHNC")
        self._members = (self.p, self.mortal_p, self.d, self.mortal_d)
        self._in_flight = {}  # By request id: (request, source, target).
        self._cached = deque(maxlen=MAX_CACHED)  # (request, source) of the last prefills that left a prefix.
        self._stray_bytes = {}  # By process, the dead ones too.
        self.report = Report()
        self._counts = self.report.counts
        # One more is kept ready, so that a restart can come before the peers have noticed the death.
        *processes, self._spare = [self._launch() for _ in range(5)]
        for member, process in zip(self._members, processes, strict=True):
            member.process, member.engine = process, process.start(member.spec)

    def run(self, hand_offs, faults):
        harm = itertools.cycle(
            [
                lambda: self._kill_in_mid_write(self.mortal_d, self.p, self.mortal_d),
                lambda: self._kill_in_mid_write(self.mortal_p, self.mortal_p, self.d),
                lambda: self._restart(self.mortal_d),
                lambda: self._restart(self.mortal_p),
                lambda: self._freeze(self.mortal_p),
                lambda: self._freeze(self.mortal_d),
            ]
        )
        for stage in range(1, faults + 2):
            while self._counts["loaded"] < hand_offs * stage // (faults + 1):
                self._turn()
            if stage == 1:
                self._settle()
            self._note_usage()
            if stage <= faults:
                while any(member.thaw_at for member in self._members):
                    self._turn()
                next(harm)()
        self._settle()
        self._note_usage()
        self._judge()
        return self.report

    def _turn(self):
        up = [member for member in self._members if not member.thaw_at]
        sources, targets = ([m for m in up if m.spec.receives == receives] for receives in (False, True))
        if (
            sum(source in up and target in up for _, source, target in self._in_flight.values())
            < MAX_IN_FLIGHT
        ):
            if self._cached and self._random.random() < 0.25:
                self._ask_for_prefix(*self._random.choice(self._cached), self._random.choice(targets))
            else:
                self._request(self._random.choice(sources), self._random.choice(targets), self._draw_tokens())
        else:
            time.sleep(0.002)
        self._collect()

    def _draw_tokens(self):
        draw = self._random.randint
        return self._random.choice([draw(2, 100), draw(100, 400), draw(2, 12) * CHECKPOINT_TOKENS + 1])

    def _ask_for_prefix(self, earlier, source, target):
        """For a prompt that goes on from an earlier one, whose source may have evicted it or died since."""
        fate, tokens = self._random.random(), earlier.tokens + self._random.randint(1, 100)
        request = Request(f"{PREFIX}{next(self._numbers)}", earlier.seed, tokens)
        target.engine.load_prefix(request)
        self._in_flight[request.id] = request, source, target
        if fate < 0.2:
            time.sleep(self._random.random() * 0.008)
            if fate < 0.07:
                target.engine.abort(request.id)
            elif not source.thaw_at:
                source.engine.evict()
                self._cached = deque((one for one in self._cached if one[1] is not source), MAX_CACHED)
                self._counts["evictions"] += 1

    def _request(self, source, target, tokens):
        number, fate = next(self._numbers), self._random.random()
        request = Request(str(number), number, tokens)
        if fate < 0.02:
            source.engine.prefill(request, tokens // 2)
            source.engine.abort(request.id)
            self._counts["aborted on P"] += 1
        elif (params := source.engine.prefill(request, tokens)) is None:
            self._counts["turned away by a full P"] += 1
        elif fate < 0.03:
            self._counts["tickets never used"] += 1
        else:
            if tokens > CHECKPOINT_TOKENS and tokens % CHECKPOINT_TOKENS == 1:
                self._cached.append((request, source))
            target.engine.load(request, params)
            self._in_flight[request.id] = request, source, target
            if fate < 0.10:
                time.sleep(self._random.random() * 0.004)
                target.engine.abort(request.id)

    def _collect(self):
        for member in self._members:
            if member.thaw_at and time.monotonic() >= member.thaw_at:
                member.thaw_at = None
                member.process.thaw()
        for target in (self.d, self.mortal_d):
            if not target.thaw_at:
                self._look(target)

    def _look(self, member, audit=False):
        state = member.engine.state(audit=audit)
        self._stray_bytes[member.process] = state.stray_bytes
        for result in state.results:
            request, source, _ = self._in_flight.pop(result.request_id)
            self._counts["wrong bytes"] += result.wrong_bytes
            self._counts["right bytes"] += result.right_bytes
            if request.id.startswith(PREFIX):
                outcome = "loaded" if result.tokens else f"missed: {result.reason or 'not found'}"
                self._counts[f"prefixes {outcome}"] += 1
            elif result.tokens == request.tokens - 1:
                self._counts["loaded"] += 1
            elif result.reason is Reason.ABORTED:
                self._counts["aborted on D"] += 1
            else:
                self._counts[f"missed: {result.reason or 'all but a cached prefix'}"] += 1
                if (source, member) == (self.p, self.d):
                    self.report.problems.append(f"a miss between the unharmed engines: {result}")
        return state

    def _kill_in_mid_write(self, victim, source, target):
        """The victim is stopped first, to see that the other side is left with parts unanswered."""
        witness = target if victim is source else source
        for _ in range(50):
            self._drain()
            self._request(source, target, LONG_TOKENS)
            wait_for(lambda: self._look(witness).is_moving or self._collect() or not self._in_flight)
            victim.process.freeze()
            time.sleep(0.2)
            if self._look(witness).is_moving:
                self._counts["kills in mid-write"] += 1
                self._restart(victim)
                return
            victim.process.thaw()
        self.report.problems.append("no write was ever caught under way")

    def _restart(self, victim):
        victim.process.kill()
        victim.process, self._spare = self._spare, self._launch()
        victim.engine = victim.process.start(victim.spec)
        self._counts["kills and restarts"] += 1
        for request, _, target in list(self._in_flight.values()):
            if target is victim:
                del self._in_flight[request.id]
                self._counts["lost with their D"] += 1

    def _freeze(self, victim):
        victim.process.freeze()
        victim.thaw_at = time.monotonic() + TIMEOUT_S + 1
        self._counts["freezes"] += 1

    def _launch(self):
        return self._stack.enter_context(Process(self._logs / f"{next(self._numbers)}.log", env=STEADY_POOLS))

    def _drain(self):
        wait_for(lambda: self._collect() or not (self._in_flight or any(m.thaw_at for m in self._members)))

    def _settle(self):
        """With no more traffic, every block must come free and every dead peer be forgotten."""

        def is_settled(member):
            state = self._look(member)
            return (
                not (state.used_blocks or state.is_moving) and sum(state.metric(Metric.PEERS).values()) <= 2
            )

        self._drain()
        wait_for(lambda: all(map(is_settled, self._members)), timeout_s=90)

    def _note_usage(self):
        self.report.usage.append((self._counts["loaded"], self.p.usage(), self.d.usage()))
        self._show(*self.report.usage[-1])

    def _judge(self):
        states = [self._look(member, audit=True) for member in self._members]
        self._counts["stray bytes"] = sum(self._stray_bytes.values())
        self._counts["held blocks"] = sum(state.used_blocks for state in states)
        self._counts["quarantined blocks"] = sum(state.quarantined_blocks for state in states)
        for name in ("wrong bytes", "stray bytes", "held blocks", "quarantined blocks"):
            if self._counts[name]:
                self.report.problems.append(f"{self._counts[name]} {name}")
        first, *_, last = self.report.usage
        for name, member, before, after in zip("PD", (self.p, self.d), first[1:], last[1:], strict=True):
            grew = after.rss_mib > before.rss_mib + MAX_GROWTH_MIB
            if grew or after.threads > before.threads or after.descriptors > before.descriptors:
                self.report.problems.append(f"{name} grew from {before} to {after}, with {member.sockets()}")
