"""An engine with no model. It drives the same scheduler core, control thread and agents as vLLM does."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch

from nixl_connector.config import read_settings
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.commands import NULL_BLOCK, Tables
from nixl_connector.handoff.control.context import travelling_groups
from nixl_connector.handoff.layer_groups import MAX_GROUPS, LayerGroups
from nixl_connector.handoff.offers import Leads
from nixl_connector.handoff.scheduler.core import SchedulerCore
from nixl_connector.handoff.scheduler.recv_set import LoadResult, Recv
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.handoff.ticket import NO_HOLD, Ticket, write_ticket
from nixl_connector.layout.geometry import Group, Kind, RankGeometry
from nixl_connector.metrics import Metric, MetricType, Stats
from nixl_connector.testing.model_less.cache import AnyCache, Cache, Stretch
from nixl_connector.testing.model_less.prefix_cache import PrefixCache
from nixl_connector.testing.model_less.records import Params, Request, Result, Spec, State
from nixl_connector.testing.pool import Pool
from nixl_connector.transport.control.address import SideChannelConfig
from nixl_connector.transport.control.thread import ControlThread
from nixl_connector.transport.worker.agent import WorkerAgent
from nixl_connector.trust import Address, Trust

# They differ, so that a source's unwritten bytes show up in the target.
SOURCE_POISON, TARGET_POISON = 0x5A, 0xA5
ENGINE_ID = "model-less"  # The same for all, as it can be for data-parallel ranks.


@dataclass(slots=True)
class _Prefill:
    tables: Tables
    final_at: int  # How many tokens the core takes to be the whole prefill.
    computed: int = 0
    # Of a step that is under way: the layers that it has yet to write, and its fences.
    unwritten: frozenset[str] | None = None
    fences: list[int] = field(default_factory=list)


@dataclass(slots=True)
class _Load:
    request: Request
    recv: Recv | None
    start: int
    end: int = 0
    tables: Tables | None = None
    aborted: bool = False


class ModelLessEngine:
    """Prefills and loads tagged KV. One thread drives it, and calls `step` after each call of `on_news`."""

    def __init__(
        self,
        spec: Spec,
        trust: Trust,
        on_news: Callable[[], None],
        device: str = "cpu",
        bind_host: str = "127.0.0.1",
        make_cache: Callable[[RankGeometry, torch.device, int], AnyCache] = Cache,
    ) -> None:
        settings, self._groups = read_settings(spec.config), spec.ranks[0].groups
        self._layers = [{field.layer for field in rank.refined().fields} for rank in spec.ranks]
        poison = TARGET_POISON if spec.receives else SOURCE_POISON
        self._caches = [
            make_cache(geometry, place(device, rank, receives=spec.receives), poison)
            for rank, geometry in enumerate(spec.ranks)
        ]
        self._prefix_cache, self._shares = PrefixCache(self._groups, self._wipe), settings.share_prefixes
        with ExitStack() as started:
            self.agents = []
            for geometry, cache in zip(spec.ranks, self._caches, strict=True):
                self.agents.append(WorkerAgent(geometry, cache.regions, settings, receives=spec.receives))
                started.callback(self.agents[-1].stop)
            self.control_thread = ControlThread(
                [agent.endpoint for agent in self.agents],
                fingerprint=spec.fingerprint,
                settings=settings,
                trust=trust,
                where=SideChannelConfig(Address(spec.host, spec.port), Address(bind_host, spec.port), False),
                lookahead_tokens=spec.lookahead_tokens,
                on_news=on_news,
                stamp_of=self._prefix_cache.stamp_of if self._shares else None,
            )
            started.callback(self.control_thread.stop)
            self.stop = started.pop_all().close
        blocks = list(range(NULL_BLOCK + 1, spec.ranks[0].num_blocks))
        self._scattered = spec.scattered
        if spec.scattered:
            random.Random(len(blocks)).shuffle(blocks)
        self._pool = Pool(blocks, on_free=self._wipe_uncached)
        self._core = SchedulerCore(
            self.control_thread,
            self._pool,
            groups=travelling_groups(self.control_thread.info),
            lookahead_tokens=spec.lookahead_tokens,
            settings=replace(settings, allow_stale_kv=True),  # It has no weights, so any version will do.
            trust=trust,
            weights=Weights("", ENGINE_ID),
        )
        self._prefills: dict[str, _Prefill] = {}
        self._loads: dict[str, _Load] = {}
        self._results: list[Result] = []
        self._stray_bytes = 0
        self._totals = Stats()

    def prefill(self, request: Request, computed: int, layers: Sequence[str] = ()) -> Params | None:
        """Compute the prompt up to `computed`. Returns the ticket at its end, unless there is no room.

        With `layers`, the step computes only those, and goes on with the next call.
        """
        held = request.tokens - self._core.kept_back_tokens
        if request.id not in self._prefills:
            if (tables := self._allocate(request.tokens)) is None:
                self._core.saves.make_room(sum(self._table_lengths(request.tokens)))
                return None
            self._prefills[request.id] = _Prefill(tables, self._core.offer(request.id, request.prompt))
        prefill, done = self._prefills[request.id], computed == request.tokens
        tokens = [
            range(held if done else 0)
            if group.kind is Kind.STATE
            else range(prefill.computed, _block_end(group, computed) if done else computed)
            for group in self._groups
        ]
        stretch = Stretch(request.seed, prefill.tables, tokens, prefill.unwritten)
        if self._core.saves.is_saving(request.id):
            # A recurrent state is written only with the last chunk, so no earlier one may count as final.
            tokens_done = computed if done else min(computed, prefill.final_at - 1)
            self._core.save(request.id, tokens_done, lambda _: prefill.tables)
            prefill.fences += self._take_fences()
        if self._shares and done and not layers:
            self._cache_prefill(request, prefill, held)
        if layers:
            self._compute_layers(prefill, stretch, layers)
            return None
        for cache in self._caches:
            cache.write(stretch)
        self._set_fences(prefill.fences)
        prefill.computed, prefill.unwritten, prefill.fences = computed, None, []
        if not done:
            return None
        ticket = self._finish_prefill(request.id, completed=True) or self._core.ticket(NO_HOLD, 0, 0)
        return write_ticket(ticket, for_decode=True, engine_id=ENGINE_ID, tp_size=len(self.agents))

    def load(self, request: Request, params: Params, local_tokens: int = 0) -> None:
        """Fetch the prompt's KV after the first `local_tokens`. Ends in one `Result`."""
        self._core.ask(request.id, request.prompt, params, time.monotonic())
        self._loads[request.id] = _Load(request, self._core.recvs.requests.get(request.id), local_tokens)
        self.step()

    def load_prefix(self, request: Request) -> None:
        """Fetch what the `prefix_peers` have cached of the prompt. Ends in one `Result`."""
        self._core.share(request.id, request.prompt, Leads())
        self._loads[request.id] = _Load(request, None, 0)
        self.step()

    def evict(self) -> None:
        """Overwrite every free block of the prefix cache, as a burst of other requests would."""
        self._prefix_cache.evict(self._pool.free)

    def abort(self, request_id: str) -> None:
        if request_id in self._prefills:
            self._finish_prefill(request_id, completed=False)
        if (load := self._loads.get(request_id)) is not None:
            self._core.finish(request_id, completed=False)
            load.aborted = True
            if load.tables is None:
                self._give_up(load)

    def step(self) -> None:
        for request_id, result in self._core.take_results(time.monotonic(), *LoadResult).items():
            load = self._loads[request_id]
            assert load.tables is not None
            if result is LoadResult.LOADED and not load.aborted:
                self._results.append(self._check(self._loads.pop(request_id), load.tables))
                self._core.finish(request_id, completed=True)
            self._pool.release(_blocks_of(load.tables))
            load.tables = None
        for load in [load for load in self._loads.values() if load.tables is None]:
            self._schedule(load)
        self._set_fences(self._take_fences())

    def has_landed(self, request_id: str, tokens: int, layers: frozenset[str] | None = None) -> bool:
        """Whether a load that is under way has brought all that it needs of the first `tokens` tokens."""
        load = self._loads.get(request_id)
        if load is None or load.tables is None:
            return False
        wanted = [_wanted(group, load) for group in self._groups]
        early = [range(span.start, min(span.stop, tokens)) for span in wanted]
        stretch = Stretch(load.request.seed, load.tables, early, layers)
        return not any(cache.count_wrong(stretch) for cache in self._caches)

    def state(self, *, audit: bool = False) -> State:
        """Step and report. With `audit`, also search the whole cache for stray writes, if it is unused."""
        self.step()
        if audit and not self._pool.used_blocks:
            self.evict()
            self._stray_bytes += sum(cache.wipe_all() for cache in self._caches)
        samples = self._core.take_samples().items()
        self._totals.merge({k: v for k, v in samples if Metric[k].value.type is not MetricType.HISTOGRAM})
        totals = Stats()
        totals.merge(self._totals.samples)
        results, self._results = self._results, []
        quarantined = sum(map(len, self._core.recvs.quarantine.values()))
        counts = (self._pool.used_blocks, quarantined, self._stray_bytes)
        is_moving = any(self.control_thread.writes())
        return State(self.control_thread.address.port, *counts, is_moving, results, totals.samples)

    def _compute_layers(self, prefill: _Prefill, stretch: Stretch, layers: Sequence[str]) -> None:
        for cache, agent, own in zip(self._caches, self.agents, self._layers, strict=True):
            groups = LayerGroups(written := [layer for layer in layers if layer in own])
            groups.begin_step((fence, MAX_GROUPS) for fence in prefill.fences)
            for layer in written:
                cache.write(replace(stretch, layers=frozenset([layer])))
                if reports := groups.note_written(layer):
                    agent.report_when_done(reports)
        prefill.unwritten = frozenset().union(*self._layers).difference(layers)

    def _cache_prefill(self, request: Request, prefill: _Prefill, tokens: int) -> None:
        """As in vLLM, the blocks are cached and reported before they are written."""
        self._core.share(request.id, request.prompt, None)
        self._core.compute_here(request.id)
        stamped, weights = self._prefix_cache.add(prefill.tables, tokens), self._core.weights.version()
        self._core.prefix_reports.note_step(request.id, request.tokens, stamped, weights, request.tokens)
        prefill.fences += self._take_fences()

    def _finish_prefill(self, request_id: str, *, completed: bool) -> Ticket | None:
        ticket = self._core.finish(request_id, completed=completed)
        self._pool.release(_blocks_of(self._prefills.pop(request_id).tables))
        return ticket

    def _schedule(self, load: _Load) -> None:
        tokens = self._core.match(load.request.id, load.request.tokens, load.start, time.monotonic())
        if tokens == 0:
            self._give_up(load)
        elif tokens is not None and (tables := self._allocate(load.start + tokens)) is not None:
            self._stray_bytes += self._wipe(_blocks_of(tables))  # Written while they were free.
            load.tables, load.end = tables, load.start + tokens
            load.recv = self._core.recvs.requests[load.request.id]
            self._core.load(load.request.id, tokens, tables, starts={})

    def _give_up(self, load: _Load) -> None:
        self._core.finish(load.request.id, completed=False)
        del self._loads[load.request.id]
        if load.aborted or load.recv is None:
            self._results.append(Result(load.request.id, reason=Reason.ABORTED if load.aborted else None))
        else:
            self._results.append(Result(load.request.id, reason=load.recv.reason, detail=load.recv.detail))

    def _check(self, load: _Load, tables: Tables) -> Result:
        wanted = [_wanted(group, load) for group in self._groups]
        # Pages travel whole, so the rest of the last block may come along. It too must be the source's.
        tails = [
            range(0) if group.kind is Kind.STATE else range(load.end, _block_end(group, load.end))
            for group in self._groups
        ]
        right_bytes = wrong_bytes = 0
        for cache in self._caches:
            right, total = cache.take(Stretch(load.request.seed, tables, wanted))
            right_bytes += right + cache.take(Stretch(load.request.seed, tables, tails))[0]
            wrong_bytes += total - right
        changed_bytes = self._wipe(_blocks_of(tables))
        self._stray_bytes += 0 if wrong_bytes else changed_bytes
        return Result(load.request.id, load.end - load.start, right_bytes, wrong_bytes)

    def _table_lengths(self, tokens: int) -> list[int]:
        return [1 if g.kind is Kind.STATE else -(-tokens // g.block_tokens) for g in self._groups]

    def _allocate(self, tokens: int) -> Tables | None:
        if sum(lengths := self._table_lengths(tokens)) > len(self._pool.free):
            return None
        tables = [[self._pool.allocate() for _ in range(length)] for length in lengths]
        self._prefix_cache.evict(_blocks_of(tables))
        # A hold gives its blocks back last first, and blocks that descend are not one run.
        return tables if self._scattered else [sorted(table) for table in tables]

    def _wipe(self, blocks: Sequence[int]) -> int:
        return sum(cache.wipe(blocks) for cache in self._caches)

    def _wipe_uncached(self, blocks: Sequence[int]) -> None:
        self._wipe([block for block in blocks if self._prefix_cache.stamp_of(block) is None])

    def _take_fences(self) -> list[int]:
        saves, recvs = self._core.end_step(len(self._pool.free), is_empty=False)
        return [save.fence for save in saves] + [recv.fence for recv in recvs]

    def _set_fences(self, fences: list[int]) -> None:
        for agent in self.agents if fences else ():
            agent.fence(fences)


def device_name(device: str) -> str:
    """Return the device's name as its driver gives it, so that a result says what it ran on."""
    return torch.cuda.get_device_name(0) if device == "cuda" else "host memory"


def _wanted(group: Group, load: _Load) -> range:
    """Return the tokens that a load must bring, worked out independently of the planner.

    A window starts with the block that has its oldest token.
    """
    if group.kind is Kind.STATE:
        return range(load.end - 1, load.end)
    oldest = load.end - group.window_tokens + 1 if group.kind is Kind.WINDOW else 0
    return range(max(load.start, oldest - oldest % group.block_tokens), load.end)


def _blocks_of(tables: Tables) -> list[int]:
    return [block for table in tables for block in table]


def _block_end(group: Group, tokens: int) -> int:
    return tokens + -tokens % group.block_tokens


def place(device: str, rank: int, *, receives: bool) -> torch.device:
    """Pick a rank's device. Targets count from the last GPU down, so that KV crosses between GPUs."""
    if device != "cuda":
        return torch.device("cpu")
    return torch.device("cuda", (~rank if receives else rank) % torch.cuda.device_count())
