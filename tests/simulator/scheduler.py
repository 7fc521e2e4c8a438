"""In place of vLLM's scheduler and `engine.scheduler`: drives the real save set and recv set.

As under asynchronous scheduling, blocks are freed and given out again while earlier steps have yet to run.
"""

import itertools
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders
from nixl_connector.handoff.commands import NULL_BLOCK
from nixl_connector.handoff.control.context import travelling_groups
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.recv_set import LoadResult, RecvSet, RecvSpec
from nixl_connector.handoff.scheduler.save_set import SaveSet
from nixl_connector.handoff.scheduler.scheduling import Scheduling
from nixl_connector.handoff.ticket import Ticket
from nixl_connector.layout.geometry import Kind
from tests.simulator.invariants import check_scheduler, require
from tests.simulator.kv import right_kv


class State(Enum):
    WAITING = auto()
    LOADING = auto()
    RUNNING = auto()


@dataclass(eq=False)
class Request:
    id: str
    token_ids: tuple
    ticket: Ticket | None = None  # None on the prefill leg.
    local_tokens: int = 0  # Its hit in the prefix cache.
    on_finish: object = field(default=lambda ticket: None, repr=False)
    state: State = State.WAITING
    end_token: int = 0  # It finishes when this many are computed.
    computed: int = 0
    tables: list = field(default_factory=list)
    ask: int = -1
    outcome: str = ""  # "done", "failed" or "aborted".
    loaded_tokens: int = 0

    def __repr__(self):
        return f"{self.id} ({len(self.token_ids)} tokens, {self.local_tokens} cached, {self.ticket})"


def _hit_in(group, local_tokens):
    """How much of a prefix hit a group has."""
    return 0 if group.replayed else local_tokens


class Scheduler:
    def __init__(self, world, engine):
        self._world, self._engine, self.cache = world, engine, engine.cache
        self._groups = travelling_groups(engine.info)
        self._is_recurrent = any(group.kind is Kind.STATE for group in self._groups.values())
        self.scheduling = Scheduling(engine.cache, engine.control_thread.post)
        hold_ids = (f"{engine.info.engine}h{number}" for number in itertools.count())
        self.saves = SaveSet(self.scheduling, self._groups, world.lookahead_tokens, hold_ids.__next__)
        self.recvs = RecvSet(self.scheduling)
        self.requests = {}
        self.granted = {}  # By ask: the blocks that it may fill, each with its life at the time.
        self.weights = 0
        self._thread = engine.queue("scheduler", self._run)

    def call(self, method, *arguments):
        self._thread.put(partial(method, *arguments))

    def wake(self):
        self._thread.ring(self._step)

    def _run(self, work):
        if work() or work != self._step:
            self.wake()
        check_scheduler(self)

    # What clients and operators do.

    def arrive(self, request):
        self.requests[request.id], prompt = request, Prompt(request.token_ids)
        tokens = len(request.token_ids) - self._world.kept_back_tokens
        request.end_token = len(request.token_ids)
        if request.ticket is not None:
            spec = RecvSpec(tokens, required=self._engine.misses_fail, weights=str(self.weights))
            self.recvs.add(request.id, spec, request.ticket, prompt)
            return
        if self._is_recurrent:
            request.end_token = tokens
        self.saves.add(request.id, prompt, tokens, request.end_token)

    def reject(self, request):
        request.outcome = "aborted"
        self.scheduling.post(commands.DeclineTicket(request.ticket))

    def abort(self, request):
        if request.id in self.requests and not request.outcome:
            self._finish(request, "aborted")

    def preempt(self, request):
        if request.state is State.RUNNING and not request.outcome:
            self._free(request)
            self.saves.restart(request.id, Reason.PREEMPTED)

    def reset(self, new_weights):
        self.saves.revoke_saved(Reason.RESET)
        self.recvs.discard_all(Reason.RESET, self._engine.now)
        for request in self.requests.values():
            self.preempt(request)
        self.weights += new_weights

    # One step.

    def _step(self):
        """Returns whether the next step may have something to do."""
        reports = self.recvs.take_reports(*LoadResult)
        for request_id, report in reports.items():
            self._hear(self.requests.get(request_id), report)
        self._take_events()
        running = [request for request in self.requests.values() if request.state is State.RUNNING]
        for request in running:
            self._compute(request)
        admitted = self._admit()
        return bool(running or admitted or self.recvs.reports)

    def _take_events(self):
        events = self._engine.control_thread.events
        while events:
            if isinstance(event := events.popleft(), commands.HoldReleased):
                self.saves.release(event.hold)
            else:
                self.recvs.take(event, self._engine.now)

    def _admit(self):
        admitted = False
        for request in [request for request in self.requests.values() if request.state is State.WAITING]:
            local = request.local_tokens
            if (external := self.recvs.match(request.id, local)) is None:
                continue
            if not self._allocate(request, local + external):
                break
            admitted = True
            if external:
                self._load(request, local, local + external)
            else:
                self.recvs.remove(request.id)
                request.state, request.computed = State.RUNNING, local
                self._on_workers(self._wipe, [block for table in request.tables for block in table])
        return admitted

    def _allocate(self, request, present_tokens):
        size = self.cache.block_tokens
        spans = [
            (0, 1)
            if group.kind is Kind.STATE
            else (group.needed(0, present_tokens)[0] // size, -(-request.end_token // size))
            for group in self._groups.values()
        ]
        if (lacking := sum(end - first for first, end in spans) - len(self.cache.free)) > 0:
            self.saves.make_room(lacking)
            return False
        request.tables = [
            [NULL_BLOCK] * first + [self.cache.allocate() for _ in range(first, end)] for first, end in spans
        ]
        return True

    def _load(self, request, start, end):
        request.state, request.computed = State.LOADING, end
        request.ask, tables = self.recvs.requests[request.id].ask, self._tables(request, end)
        starts = {index: _hit_in(group, start) for index, group in self._groups.items()}
        self.granted[request.ask] = {
            block: self.cache.lives[block]
            for index, table in enumerate(tables)
            for block in table[starts[index] // self.cache.block_tokens :]
            if block
        }
        self._fence(self.recvs.load(request.id, end - start, tables, starts))

    def _hear(self, request, report):
        require(request and request.state is State.LOADING, "one report", "vLLM was not waiting for it")
        if request.outcome:
            self._free(self.requests.pop(request.id))
        elif report is LoadResult.LOADED:
            del self.granted[request.ask]
            request.state, request.loaded_tokens = State.RUNNING, request.computed - request.local_tokens
            self._on_workers(self._check, self._stretches(request, request.local_tokens, request.computed))
        else:
            self._free(request)
            if report is LoadResult.FAILED:
                require(self._engine.misses_fail, "one report", "a request failed under the recompute policy")
                self._finish(request, "failed")

    def _compute(self, request):
        start, size = request.computed, self.cache.block_tokens
        if start == request.end_token:
            self._finish(request, "done")
            return
        for group, table in zip(self._groups.values(), request.tables, strict=True):
            if group.kind is Kind.WINDOW:
                behind = group.needed(0, start)[0] // size
                self.cache.release(table[:behind])
                table[:behind] = [NULL_BLOCK] * behind
        request.computed = end = min(start + self._engine.chunk_tokens, request.end_token)
        self._on_workers(self._forward, self._stretches(request, start, end, whole=True))
        if self.saves.is_saving(request.id):
            self._fence(self.saves.save(request.id, end, partial(self._tables, request), str(self.weights)))

    def _finish(self, request, outcome):
        request.outcome = outcome
        self.recvs.remove(request.id)
        lease_s = self._engine.settings.kv_lease_duration if outcome == "done" else None
        hold = self.saves.finish(request.id, lease_s)
        if request.state is not State.LOADING:  # Else vLLM keeps its blocks until the load is reported.
            self._free(self.requests.pop(request.id))
        request.on_finish(hold and Ticket(self._engine.address, "", *hold))

    def _free(self, request):
        for table in request.tables:
            self.cache.release(table)
        request.state, request.tables = State.WAITING, []

    def _tables(self, request, tokens):
        return [table[: -(-tokens // self.cache.block_tokens)] for table in request.tables]

    # The workers' share, which they get to later.

    def _stretches(self, request, start, end, whole=False):
        """(group, blocks, first token, right values) for those of the tokens that each group keeps."""
        found = []
        for index, group in self._groups.items():
            first, table = group.needed(_hit_in(group, start), end)[0], request.tables[index]
            if group.kind is not Kind.STATE:
                first = start if whole else first
                table = table[first // self.cache.block_tokens :]
            right = right_kv(request.token_ids, index, self._engine.checkpoint, self.weights)
            found.append((index, table[:], first, right[first:end]))
        return found

    def _on_workers(self, work, argument):
        for worker in self._engine.workers:
            worker.model.put(partial(work, argument))

    def _fence(self, fence):
        if fence is not None:
            self._on_workers(self._pass, fence)

    def _pass(self, fence, worker):
        worker.reports.put(orders.FencesPassed((fence,)))

    def _wipe(self, blocks, worker):
        for head in worker.heads:
            for block in blocks:
                self.cache.wipe(head, block)

    def _forward(self, stretches, worker):
        for head in worker.heads:
            for stretch in stretches:
                self.cache.write(head, *stretch)

    def _check(self, stretches, worker):
        for head in worker.heads:
            for group, blocks, first, right in stretches:
                found = self.cache.read(head, group, blocks, first, first + len(right))
                require(found == right, "never wrong", "the model was given wrong KV")
