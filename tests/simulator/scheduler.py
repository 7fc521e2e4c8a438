"""A model of vLLM's scheduler, which drives the real scheduler core as `engine/scheduler.py` does.

As under asynchronous scheduling, blocks are freed and given out again while earlier steps have yet to run.
"""

import itertools
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from nixl_connector.handoff import orders
from nixl_connector.handoff.commands import NULL_BLOCK
from nixl_connector.handoff.control.context import travelling_groups
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.core import Conversation, SchedulerCore
from nixl_connector.handoff.scheduler.recv_set import LoadResult
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.handoff.ticket import Ticket, write_ticket
from nixl_connector.layout.geometry import Kind
from nixl_connector.trust import Trust
from tests.simulator.invariants import OpenRecvs, check_scheduler, require
from tests.simulator.kv import right_kv, strands_of
from tests.simulator.loop import Gate

OUTPUT_TOKEN = 77  # The one that every decode leg samples.


class State(Enum):
    WAITING = auto()
    LOADING = auto()
    LANDED = auto()  # Its load has succeeded, and it has yet to run.
    RUNNING = auto()


@dataclass(eq=False)
class Request:
    id: str
    token_ids: tuple
    is_prefill: bool
    ticket: Ticket | None = None  # On a prefill leg, that of the conversation's last turn.
    local_tokens: int = 0  # Its hit in the prefix cache.
    on_finish: object = field(default=lambda ticket: None, repr=False)
    keeps_conversation: bool = False
    shared_id: str = ""  # The router's for both legs.
    is_rejected: bool = False
    is_parked: bool = False  # It is not looked up until the core has news of it.
    state: State = State.WAITING
    lacks_block: bool = False  # In its next step.
    is_mixed: bool = False  # Its KV is of several sets of weights.
    end_token: int = 0  # It finishes when this many are computed.
    computed: int = 0
    tables: list = field(default_factory=list)
    ask: int = -1
    outcome: str = ""  # "done", "failed" or "aborted".
    loaded_tokens: int = 0
    # These matter only where engines have a prefix cache.
    hints: tuple = ()  # Where the router says that its prefix is.
    is_put_off: bool = False  # When it was last looked up.
    is_optional_load: bool = False  # Its last load was of a prefix, for which it had no ticket.
    first_token: int | None = None  # The first that it computed, before any preemption.
    checkpoints: dict = field(default_factory=dict)  # By position: blocks with a copy of its recurrent state.

    def __repr__(self):
        return f"{self.id} ({len(self.token_ids)} tokens, {self.local_tokens} cached, {self.ticket})"

    @property
    def is_decode(self):
        return not self.is_prefill and self.ticket is not None


def params_of(ticket):
    params = write_ticket(ticket, for_decode=True, engine_id="", tp_size=1, push=True)
    if ticket.is_only:  # All that vllm-router keeps.
        kept = ("do_remote_prefill", "remote_engine_id", "remote_host", "remote_port")
        return {key: params[key] for key in kept} | {
            "remote_request_id": f"___decode_addr_d_{ticket.shared_id}"
        }
    return params


def _hit_in(group, local_tokens):
    """How much of a prefix hit a group has."""
    return 0 if group.replayed else local_tokens


class Scheduler:
    def __init__(self, world, engine):
        self._world, self._engine, self.cache = world, engine, engine.cache
        self._groups = travelling_groups(engine.info)
        hold_ids = (f"{engine.info.engine}h{number}" for number in itertools.count())
        self.generation = 0  # Of the weights.
        self.core = SchedulerCore(
            engine.control_thread,
            engine.cache,
            groups=self._groups,
            lookahead_tokens=world.lookahead_tokens,
            settings=engine.settings,
            trust=Trust(insecure=True),
            weights=Weights("0", engine.info.engine),
            misses_fail=engine.misses_fail,
            new_hold_id=hold_ids.__next__,
            on_news=self._unpark,
        )
        self.open_recvs = OpenRecvs()
        self.core.recvs.add_watcher(self.open_recvs)
        if engine.chunk_tokens < 64:  # In a quarter of the engines, loads wait for each other.
            self.core.recvs.window.max_loads = 1
        self.requests = {}
        self.granted = {}  # By ask: the blocks that it may fill, each with its life at the time.
        self.gate = Gate()  # Closed during a long step.
        self.pause = Gate()
        self.ran_at = 0.0
        self._has_woken = False
        self._thread = engine.queue("scheduler", self._run, self.gate)
        self.input = engine.queue("input", self._receive)

    @property
    def is_running(self):
        return bool(self._in_state(State.RUNNING))

    def call(self, method, *arguments):
        self._thread.put(partial(method, *arguments))

    def wake(self):
        self._thread.ring(self._step)

    def _run(self, work):
        self.ran_at = self._world.loop.now
        if work() or work != self._step:
            self.wake()
        check_scheduler(self)

    # What clients and operators do.

    def _receive(self, request):
        """On vLLM's input thread, which runs on during a step."""
        if request.is_prefill and request.is_rejected:
            request.outcome = "aborted"
            self.core.reject(request.shared_id)
            return
        if request.is_prefill or request.is_decode:
            params = None if request.is_prefill else params_of(request.ticket)
            self.core.note_arrival(request.id, Prompt(request.token_ids), params)
        self.call(self._reject if request.is_rejected else self._add, request)

    def _add(self, request):
        self.requests[request.id], prompt = request, Prompt(request.token_ids)
        request.end_token = (
            self.core.offer(request.id, prompt, request.shared_id)
            if request.is_prefill
            else len(prompt.token_ids)
        )
        if request.is_prefill or request.is_decode:
            self.core.accept(request.id)
        if request.ticket is not None:
            params, now = params_of(request.ticket), self._engine.now
            self.core.ask(request.id, prompt, params, now, is_earlier_turn=request.is_prefill)

    def _reject(self, request):
        request.outcome = "aborted"
        self.core.accept(request.id)
        self.core.decline(params_of(request.ticket))

    def abort(self, request):
        if request.id in self.requests and not request.outcome:
            self._finish(request, "aborted")

    def run_short(self):
        for request in self._in_state(State.RUNNING):
            request.lacks_block = True

    def reset(self):
        self.core.reset(self, self._engine.now)
        for request in self._in_state(State.RUNNING):
            self._free(request)
        self.core.weights.forget_all()

    def update_weights(self, generation):
        if self.core.weights.relabel(str(generation)):
            self.generation = generation
            for request in self._in_state(State.RUNNING):
                request.is_mixed |= bool(request.computed)
            self.core.weights_changed(self, self._engine.now)

    # The core's `CachedKV`. A prefix hit in this class is only a number, so there is no cache to empty.

    def take_back_loads(self):
        for request in self._in_state(State.LOADING):
            self._free(request)
            request.state = State.LOADING  # vLLM still waits for the load's result.
        return 0

    def outdate(self, adapter):
        return [request.id for request in self._in_state(State.RUNNING) if request.computed]

    def is_empty(self):
        return True

    # One step, in vLLM's order.

    def _step(self):
        """Returns whether the next step may have something to do."""
        core, now = self.core, self._engine.now
        is_paused = self.pause.closed_until > self._world.loop.now
        core.note_paused(is_paused)
        for request_id, result in core.take_results(now, *LoadResult).items():
            self._hear(self.requests.get(request_id), result)
        if is_paused:  # Its metadata still goes out.
            saves, recvs = core.end_step(len(self.cache.free), is_empty=True)
            self._set_fences([*recvs, *saves])
            return False
        self._has_woken = False
        running, preempted, scheduled = self._in_state(State.RUNNING), [], {}
        for request in running:
            if request.computed == request.end_token:
                self._finish(request, "done")
            elif not request.lacks_block:
                scheduled[request] = self._schedule(request)
            elif not core.wait_for_room(preempted, now):
                self._free(request)
                preempted.append(request.id)
            request.lacks_block = False
        admitted = not preempted and self._admit()

        self._report(scheduled, preempted)
        saves, recvs = core.end_step(len(self.cache.free), is_empty=not (running or admitted))
        self._set_fences([*recvs, *(save for save in saves if save.cached)])
        if scheduled:
            self._forward([stretch for stretches in scheduled.values() for stretch in stretches], saves)
        self._set_fences([save for save in saves if not save.cached])
        return bool(running or admitted or core.recvs.results or self._has_woken)

    def _report(self, scheduled, preempted):
        self.core.preempted(preempted)
        for request in scheduled:
            if self.core.saves.is_saving(request.id):
                self.core.save(request.id, request.computed, partial(self._tables, request))

    def _in_state(self, state):
        return [request for request in self.requests.values() if request.state is state]

    def _admit(self):
        admitted = False
        for request in self._in_state(State.WAITING):
            if request.is_parked:
                continue
            local = request.local_tokens = self._local_hit(request)
            external = self.core.match(request.id, request.end_token, local, self._engine.now)
            request.is_put_off = external is None
            if external is None:
                request.is_parked = self.core.recvs.is_put_off(request.id)
                continue
            if self.core.recvs.must_fail(request.id):
                self._finish(request, "failed")
                continue
            if not self._allocate(request, local + external):
                break
            admitted = True
            if external:
                self._load(request, local, local + external)
            else:
                self._compute_here(request)
        return admitted

    def _local_hit(self, request):
        return request.local_tokens

    def _compute_here(self, request):
        self.core.compute_here(request.id)
        request.state, request.computed = State.RUNNING, request.local_tokens
        own = [block for table in request.tables for block in table if block not in self.cache.stamps]
        self._on_workers(self._wipe, own)

    def _unpark(self, request_id):
        self.requests[request_id].is_parked = False
        self._has_woken = True

    def _spans(self, request, present_tokens):
        """For each group, the first position at which the request needs a block, and the end."""
        size = self.cache.block_tokens
        return [
            (0, 1)
            if group.kind is Kind.STATE
            else (group.needed(0, present_tokens)[0] // size, -(-request.end_token // size))
            for group in self._groups.values()
        ]

    def _allocate(self, request, present_tokens):
        spans = self._spans(request, present_tokens)
        if sum(end - first for first, end in spans) > len(self.cache.free):
            return False
        request.tables = [
            [NULL_BLOCK] * first + [self.cache.allocate() for _ in range(first, end)] for first, end in spans
        ]
        return True

    def _load(self, request, start, end):
        request.state, request.computed = State.LOADING, end
        request.ask, tables = self.core.recvs.requests[request.id].ask, self._tables(request, end)
        starts = {index: _hit_in(group, start) for index, group in self._groups.items()}
        size = self.cache.block_tokens
        self.granted[request.ask] = {
            block: self.cache.lives[block]
            for index, table in enumerate(tables)
            for block in table[(self._groups[index].kind is not Kind.STATE) * starts[index] // size :]
            if block
        }
        idle = self._world.loop.random() < 0.5 and not any(
            worker.model.items for worker in self._engine.workers
        )
        self.core.load(request.id, end - start, tables, starts, idle=idle)

    def _hear(self, request, result):
        require(request and request.state is State.LOADING, "one result", "vLLM was not waiting for it")
        if request.outcome:
            self._free(self.requests.pop(request.id))
        elif result is LoadResult.LOADED:
            del self.granted[request.ask]
            request.state, request.loaded_tokens = State.RUNNING, request.computed - request.local_tokens
            self._on_workers(self._check, self._stretches(request, request.local_tokens, request.computed))
        else:
            self._free(request)
            if result is LoadResult.FAILED:
                require(not request.is_optional_load, "only a saving", "a prefix miss failed a request")
                require(not request.ticket.is_only, "spared", "a miss failed a request that has no retry")
                require(self._engine.misses_fail, "one result", "a request failed under the recompute policy")
                self._finish(request, "failed")

    def _schedule(self, request):
        """Returns what the forward pass is to write."""
        start, size = request.computed, self.cache.block_tokens
        for group, table in zip(self._groups.values(), request.tables, strict=True):
            if group.kind is Kind.WINDOW:
                behind = group.needed(0, start)[0] // size
                self.cache.release(table[:behind])
                table[:behind] = [NULL_BLOCK] * behind
        request.computed = end = min(start + self._engine.chunk_tokens, request.end_token)
        return self._stretches(request, start, end, whole=True)

    def _finish(self, request, outcome):
        request.outcome = outcome
        ticket = self._take_out(request)
        if request.state is not State.LOADING:  # Else vLLM keeps its blocks until the load has a result.
            self._free(self.requests.pop(request.id))
        request.on_finish(ticket)

    def _take_out(self, request):
        conversation = partial(self._conversation, request) if request.keeps_conversation else None
        return self.core.finish(request.id, completed=request.outcome == "done", conversation=conversation)

    def _conversation(self, request):
        prompt = Prompt((*request.token_ids, OUTPUT_TOKEN))
        return Conversation(prompt, request.computed, 0, partial(self._tables, request), None)

    def _free(self, request):
        for table in request.tables:
            self.cache.release(table)
        request.state, request.tables, request.is_mixed = State.WAITING, [], False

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
            generation = -1 if request.is_mixed else self.generation
            right = right_kv(request.token_ids, index, self._engine.checkpoint, generation)
            found.append((index, table[:], first, right[first:end]))
        return found

    def _on_workers(self, work, argument):
        for worker in self._engine.workers:
            worker.model.put(partial(work, argument))

    def _set_fences(self, fences):
        if fences:
            self._on_workers(self._pass, tuple(fence.fence for fence in fences))

    def _pass(self, fences, worker):
        worker.reports.put(orders.FencesPassed(fences))

    def _wipe(self, blocks, worker):
        for strand in strands_of(self._engine.layers, worker.heads):
            for block in blocks:
                self.cache.wipe(strand, block)

    def _forward(self, stretches, saves):
        """Each layer is a step of its own, so anything can happen between two."""
        groups = [(save.fence, save.layer_groups) for save in saves]
        self._on_workers(lambda groups, worker: worker.layer_groups.begin_step(groups), groups)
        for layer, group in self._engine.layers.items():
            own = [stretch for stretch in stretches if stretch[0] == group]
            if self._world.faults.strikes("hook twice"):  # The first time, only some of the tokens are there.
                halves = [(*where, values[: len(values) // 2]) for *where, values in own if len(values) > 1]
                self._on_workers(partial(self._run_layer, layer), halves)
            self._on_workers(partial(self._run_layer, layer), own)

    def _run_layer(self, layer, stretches, worker):
        for strand in strands_of([layer], worker.heads):
            for stretch in stretches:
                self.cache.write(strand, *stretch)
        for report in worker.layer_groups.note_written(layer) if layer in self._engine.hooked else ():
            worker.reports.put(report)

    def _check(self, stretches, worker):
        for group, blocks, first, right in stretches:
            layers = [layer for layer, its in self._engine.layers.items() if its == group]
            for strand in strands_of(layers, worker.heads):
                found = self.cache.read(strand, group, blocks, first, first + len(right))
                require(found == right, "never wrong", "the model was given wrong KV")
