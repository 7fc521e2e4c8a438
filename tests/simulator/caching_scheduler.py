"""The model of vLLM's scheduler with a prefix cache, which it may share as `engine/scheduler.py` does.

A block gets its stamp when its step is scheduled, long before it has any KV. Equal tokens make equal stamps,
as in vLLM, so only a stamp's identity shows that the block has not been given out in between.
"""

from collections import Counter
from functools import partial

from nixl_connector.handoff.commands import NULL_BLOCK
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.scheduler.recv_set import LoadResult
from nixl_connector.handoff.ticket import NO_HOLD
from nixl_connector.layout.geometry import Kind
from nixl_connector.metrics import Metric
from tests.simulator.invariants import require
from tests.simulator.kv import right_kv
from tests.simulator.scheduler import OUTPUT_TOKEN, Scheduler, State, params_of


class CachingScheduler(Scheduler):
    def __init__(self, world, engine):
        super().__init__(world, engine)
        self._shares = engine.settings.share_prefixes
        # Windows and states are cached at each multiple of this, and at the end of a prompt's last block.
        self._checkpoint_tokens = world.loop.pick((32, 64, 1024))
        self._unmet_tickets = 0  # Each may count as one fallback.
        self._step_tokens = 0
        self._rescues, self._resumed = set(), set()  # Requests.
        self.seen = Counter()

    def longest_prefix(self, token_ids, most, first_block_tokens=1):
        """How many of the tokens are cached. A window must be whole from a multiple of the last argument."""
        size, stamps = self.cache.block_tokens, set(self.cache.stamps.values())

        def is_whole(index, group, end):
            first = group.needed(0, end)[0]
            first -= first % first_block_tokens if group.kind is Kind.WINDOW else 0
            return all(
                self._stamp(index, token_ids, at) in stamps for at in range(first // size, end // size)
            )

        ends = range(most - most % size, 0, -size)
        return next((end for end in ends if all(is_whole(*item, end) for item in self._groups.items())), 0)

    def _run(self, work):
        super()._run(work)
        counted = self.core.stats.samples.get(Metric.FALLBACKS.name, {})
        fallbacks = sum(map(sum, counted.values()))
        require(fallbacks <= self._unmet_tickets, "only a saving", "a prefix miss counted as a fallback")

    # What clients and operators do.

    def _receive(self, request):
        if self._shares and not (request.is_decode or request.is_rejected):
            self.core.look_ahead(request.id, Prompt(request.token_ids), self._leads(request))
        super()._receive(request)

    def _add(self, request):
        self._unmet_tickets += request.ticket is not None
        if self._shares:
            prompt, leads = Prompt(request.token_ids), self._leads(request)
            self.core.share(request.id, prompt, leads, expects_hand_off=request.is_decode)
        super()._add(request)

    def _leads(self, request):
        return self.core.leads(request.ticket and params_of(request.ticket), request.hints)

    def evict(self, count=None):
        """Other requests come and go, and overwrite some of the free blocks or all."""
        count = count or self._world.loop.pick((1, 3, 1000, 1000))
        blocks = [self.cache.allocate() for _ in range(min(count, len(self.cache.free)))]
        self._on_workers(self._wipe, blocks)
        self.cache.release(blocks)

    def reset(self):
        super().reset()
        self.cache.stamps.clear()

    def take_back_loads(self):
        for request in (landed := self._in_state(State.LANDED)):
            self._free(request)
        return super().take_back_loads() + len(landed)

    def outdate(self, adapter):
        self.cache.stamps.clear()
        return super().outdate(adapter)

    def is_empty(self):
        return not self.cache.stamps

    # Hits in the cache.

    def _stamp(self, index, token_ids, position):
        return index, token_ids[: (position + 1) * self.cache.block_tokens]

    def _local_hit(self, request):
        if request.first_token is not None and request not in self._resumed:
            self._resumed.add(request)
            if self._world.loop.random() < 0.8:  # It was preempted because others needed its blocks.
                self.evict()
        return self.longest_prefix(request.token_ids, request.end_token - 1)

    def _allocate(self, request, present_tokens):
        cache, spans = self.cache, self._spans(request, present_tokens)
        blocks = {stamp: block for block, stamp in cache.stamps.items()}
        hits = [
            []  # A cached state is copied into a block of the request's own.
            if group.kind is Kind.STATE
            else [
                blocks[self._stamp(index, request.token_ids, position)]
                for position in range(first, request.local_tokens // cache.block_tokens)
            ]
            for (index, group), (first, _) in zip(self._groups.items(), spans, strict=True)
        ]
        in_use = sum(bool(cache.users[block]) for hit in hits for block in hit)
        if sum(end - first for first, end in spans) - in_use > len(cache.free):
            return False
        request.tables = [
            [NULL_BLOCK] * first + list(map(cache.touch, hit))
            for (first, _), hit in zip(spans, hits, strict=True)
        ]
        for table, (_, end) in zip(request.tables, spans, strict=True):
            table += [cache.allocate() for _ in range(len(table), end)]
        return True

    def _compute_here(self, request):
        super()._compute_here(request)
        self._note_start(request)

    def _load(self, request, start, end):
        recv = self.core.recvs.requests[request.id]
        request.is_optional_load = recv.is_optional
        (self._rescues.add if recv.lapse is not None else self._rescues.discard)(request)
        super()._load(request, start, end)

    def _hear(self, request, result):
        super()._hear(request, result)
        if result is LoadResult.LOADED and request.state is State.RUNNING:
            request.state = State.LANDED
            self.seen["prefix: loaded for a lapsed ticket"] += request in self._rescues
            self.seen["prefix: loaded after a preemption"] += request in self._resumed
            self.seen["prefix: loaded after a local hit"] += (
                request.is_optional_load and request.local_tokens > 0
            )
            self._cache_blocks(request, request.local_tokens)

    def _admit(self):
        landed = self._in_state(State.LANDED)
        for request in landed:
            if self._world.loop.random() < 0.6:  # Otherwise this step has no room for it.
                self._unmet_tickets -= not request.is_optional_load
                self.core.compute_here(request.id)
                request.state = State.RUNNING
                self._note_start(request)
        return super()._admit() or bool(landed)

    def _note_start(self, request):
        if request.first_token is None:
            request.first_token = request.computed

    # Entering the cache.

    def _schedule(self, request):
        start = request.computed
        self._release_checkpoints(request, but_for=start)  # The step goes on from that state.
        stretches = super()._schedule(request)
        self._step_tokens += request.computed - start
        self._cache_blocks(request, start)
        return stretches + self._copy_states(request, start)

    def _checkpoints(self, request):
        last = request.end_token - 1
        every = range(self._checkpoint_tokens, request.end_token + 1, self._checkpoint_tokens)
        return sorted({*every, last - last % self.cache.block_tokens} - {0})

    def _cache_blocks(self, request, start):
        size, checkpoints = self.cache.block_tokens, self._checkpoints(request)
        for (index, group), table in zip(self._groups.items(), request.tables, strict=True):
            if group.kind is Kind.STATE or group.replayed:
                continue
            for at in range(start // size, request.computed // size):
                is_read = (group.needed(0, end)[0] // size <= at < end // size for end in checkpoints)
                if table[at] != NULL_BLOCK and (group.kind is Kind.FULL or any(is_read)):
                    self._cache(request, index, at, table[at])

    def _copy_states(self, request, start):
        """Returns what the forward pass is to write for that."""
        stretches, generation = [], -1 if request.is_mixed else self.generation
        for index, group in self._groups.items():
            for end in self._checkpoints(request) if group.kind is Kind.STATE else ():
                if start < end <= request.computed and self.cache.free:
                    position = end // self.cache.block_tokens - 1
                    block = request.checkpoints[position] = self.cache.allocate()
                    self._cache(request, index, position, block)
                    right = right_kv(request.token_ids, index, self._engine.checkpoint, generation)
                    stretches.append((index, [block], end - 1, right[end - 1 : end]))
        return stretches

    def _cache(self, request, index, position, block):
        # No other request hits KV of mixed weights, but it has a stamp like any other.
        self.cache.stamps[block] = self._stamp(-1 if request.is_mixed else index, request.token_ids, position)

    def _release_checkpoints(self, request, but_for=0):
        for position in list(request.checkpoints):
            if (position + 1) * self.cache.block_tokens != but_for:
                self.cache.release([request.checkpoints.pop(position)])

    def _free(self, request):
        self._release_checkpoints(request)
        super()._free(request)

    # What the core is told of that.

    def _report(self, scheduled, preempted):
        super()._report(scheduled, preempted)
        for request_id in preempted:
            self.core.prefix_loads.note_preempted(request_id)
        core, step_tokens, self._step_tokens = self.core, self._step_tokens, 0
        for request in scheduled:
            if request.id in core.prefix_reports.prefilling:
                stamped = partial(self._stamped, request) if core.is_worth_serving(request.id) else None
                weights = core.weights.of(request.id, None)
                core.prefix_reports.note_step(request.id, request.computed, stamped, weights, step_tokens)

    def _take_out(self, request):
        core, is_done = self.core, request.outcome == "done"
        if request.id in core.prefix_reports.requests and core.is_worth_serving(request.id):
            output = (OUTPUT_TOKEN,) * (is_done and not request.is_prefill)
            links = core.prefix_reports.requests[request.id].links.continued(output)
            stamped, weights = partial(self._stamped, request), core.weights.of(request.id, None)
            core.prefix_reports.note_end(request.id, links, request.computed, stamped, weights)
        if not (self._shares and request.keeps_conversation and self._world.model == "full"):
            return super()._take_out(request)
        core.finish(request.id, completed=is_done)
        return core.ticket(NO_HOLD, 0, 0) if is_done else None

    def _stamped(self, request, index, positions):
        if self._groups[index].kind is Kind.STATE:
            blocks = request.checkpoints
        else:
            blocks = dict(enumerate(request.tables[index] if request.tables else ()))
        blocks = [blocks.get(at, NULL_BLOCK) for at in positions]
        return blocks, list(map(self.cache.stamps.get, blocks))
