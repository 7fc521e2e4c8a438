"""An engine with no model. It drives the save set and the recv set as the connector in vLLM does."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

from nixl_connector.config import SideChannelConfig, read_settings
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands
from nixl_connector.handoff.control.context import travelling_groups
from nixl_connector.handoff.scheduler.recv_set import LoadResult, RecvSet, RecvSpec
from nixl_connector.handoff.scheduler.save_set import SaveSet
from nixl_connector.handoff.scheduler.scheduling import Scheduling, Tables
from nixl_connector.handoff.ticket import Ticket, read_ticket, write_ticket
from nixl_connector.layout.geometry import Group, Kind
from nixl_connector.metrics import Metric, MetricType, Stats
from nixl_connector.testing.model_less.cache import Cache, Stretch
from nixl_connector.testing.model_less.pool import Pool, blocks_of
from nixl_connector.testing.model_less.records import Params, Request, Result, Spec, State
from nixl_connector.transport.control.thread import ControlThread
from nixl_connector.transport.worker.agent import WorkerAgent
from nixl_connector.trust import Address, Trust

# They differ, so that a source's unwritten bytes show up in the target.
SOURCE_POISON, TARGET_POISON = 0x5A, 0xA5
ENGINE_ID = "bare"  # The same for all, as it can be for data-parallel ranks.


@dataclass(slots=True)
class _Prefill:
    tables: Tables
    computed: int = 0


@dataclass(slots=True)
class _Load:
    request: Request
    start: int
    end: int = 0
    tables: Tables | None = None
    aborted: bool = False
    miss: tuple[Reason | None, str] = (None, "")


class ModelLessEngine:
    """For one thread, which calls `step` whenever `on_news` has been called."""

    def __init__(
        self,
        spec: Spec,
        trust: Trust,
        on_news: Callable[[], None],
        device: str = "cpu",
        bind_host: str = "127.0.0.1",
    ) -> None:
        self._trust, self._settings, self._groups = trust, read_settings(spec.config), spec.ranks[0].groups
        self._kept_back_tokens = max(1, spec.lookahead_tokens)
        poison = TARGET_POISON if spec.receives else SOURCE_POISON
        self._caches = [
            Cache(geometry, _place(device, ~rank if spec.receives else rank), poison)
            for rank, geometry in enumerate(spec.ranks)
        ]
        with ExitStack() as started:
            self.agents = []
            for geometry, cache in zip(spec.ranks, self._caches, strict=True):
                self.agents.append(
                    WorkerAgent(geometry, cache.regions, self._settings, receives=spec.receives)
                )
                started.callback(self.agents[-1].stop)
            self.control_thread = ControlThread(
                [agent.endpoint for agent in self.agents],
                fingerprint=spec.fingerprint,
                settings=self._settings,
                trust=trust,
                where=SideChannelConfig(Address(spec.host, spec.port), Address(bind_host, spec.port), False),
                lookahead_tokens=spec.lookahead_tokens,
                on_news=on_news,
            )
            started.callback(self.control_thread.stop)
            self.stop = started.pop_all().close
        self._pool = Pool(spec.ranks[0], scattered=spec.scattered, on_free=self._wipe)
        self._scheduling = Scheduling(self._pool, self.control_thread.post)
        groups, new_hold_id = travelling_groups(self.control_thread.info), partial(secrets.token_hex, 12)
        self._saves = SaveSet(self._scheduling, groups, spec.lookahead_tokens, new_hold_id)
        self._recvs = RecvSet(self._scheduling)
        self._prefills: dict[str, _Prefill] = {}
        self._loads: dict[str, _Load] = {}
        self._results: list[Result] = []
        self._stray_bytes = 0
        self._totals = Stats()

    def prefill(self, request: Request, computed: int) -> Params | None:
        """Compute the prompt up to `computed`. Returns the ticket at its end, unless there is no room."""
        held = request.tokens - self._kept_back_tokens
        if request.id not in self._prefills:
            if (tables := self._pool.allocate(request.tokens)) is None:
                self._saves.make_room(self._pool.blocks_for(request.tokens))
                return None
            self._prefills[request.id] = _Prefill(tables)
            self._saves.add(request.id, request.prompt, held, request.tokens)
        prefill, done = self._prefills[request.id], computed == request.tokens
        tokens = [
            range(held if done else 0)
            if group.kind is Kind.STATE
            else range(prefill.computed, _block_end(group, computed) if done else computed)
            for group in self._groups
        ]
        for cache in self._caches:
            cache.write(Stretch(request.seed, prefill.tables, tokens))
        prefill.computed = computed
        self._pass(self._saves.save(request.id, computed, lambda _: prefill.tables, weights=""))
        if not done:
            return None
        hold = self._finish_prefill(request.id, self._settings.kv_lease_duration)
        assert hold is not None
        ticket = Ticket(self.control_thread.address, self._trust.sign(self.control_thread.address), *hold)
        return write_ticket(ticket, for_decode=True, engine_id=ENGINE_ID, tp_size=len(self.agents))

    def load(self, request: Request, params: Params, local_tokens: int = 0) -> None:
        """Fetch the prompt's KV after the first `local_tokens`. Ends in one `Result`."""
        ticket = read_ticket(params)
        if not self._trust.may_dial(ticket.address, ticket.signature):
            self._results.append(Result(request.id, reason=Reason.UNTRUSTED))
            return
        self._loads[request.id] = _Load(request, local_tokens)
        spec = RecvSpec(request.tokens - self._kept_back_tokens, required=False)
        self._recvs.add(request.id, spec, ticket, request.prompt)
        self.step()

    def abort(self, request_id: str) -> None:
        if request_id in self._prefills:
            self._finish_prefill(request_id, lease_s=None)
        if (load := self._loads.get(request_id)) is not None:
            self._recvs.remove(request_id)
            load.aborted, load.miss = True, (Reason.ABORTED, "")
            if load.tables is None:
                self._give_up(load)

    def step(self) -> None:
        while self.control_thread.events:
            self._take(self.control_thread.events.popleft())
        for request_id, report in self._recvs.take_reports(*LoadResult).items():
            load = self._loads[request_id]
            assert load.tables is not None
            if report is LoadResult.LOADED and not load.aborted:
                self._results.append(self._check(self._loads.pop(request_id), load.tables))
            self._pool.unpin(blocks_of(load.tables))
            load.tables = None
        for load in [load for load in self._loads.values() if load.tables is None]:
            self._schedule(load)

    def has_landed(self, request_id: str, tokens: int) -> bool:
        """Whether a load that is under way has brought all that it needs of the first `tokens` tokens."""
        load = self._loads.get(request_id)
        if load is None or load.tables is None:
            return False
        wanted = [_wanted(group, load) for group in self._groups]
        early = [range(span.start, min(span.stop, tokens)) for span in wanted]
        return not any(c.count_wrong(Stretch(load.request.seed, load.tables, early)) for c in self._caches)

    def state(self, *, audit: bool = False) -> State:
        """With `audit`, a cache that holds nothing is searched for strays from end to end."""
        self.step()
        if audit and not self._pool.used_blocks:
            self._stray_bytes += sum(cache.wipe_all() for cache in self._caches)
        for samples in (self.control_thread.take_samples(), self._scheduling.stats.take()):
            self._totals.merge(
                {k: v for k, v in samples.items() if Metric[k].value.type is not MetricType.HISTOGRAM}
            )
        totals = Stats()
        totals.merge(self._totals.samples)
        results, self._results = self._results, []
        quarantined = sum(map(len, self._recvs.quarantine.values()))
        counts = (self._pool.used_blocks, quarantined, self._stray_bytes)
        is_moving = any(self.control_thread.writes())
        return State(self.control_thread.address.port, *counts, is_moving, results, totals.samples)

    def _finish_prefill(self, request_id: str, lease_s: float | None) -> tuple[str, int] | None:
        hold = self._saves.finish(request_id, lease_s)
        self._pool.unpin(blocks_of(self._prefills.pop(request_id).tables))
        return hold

    def _take(self, event: commands.Event) -> None:
        if isinstance(event, commands.HoldReleased):
            self._saves.release(event.hold)
            return
        if isinstance(event, commands.AskEnded) and event.reason is not None:
            for request_id, receiving in self._recvs.requests.items():
                if receiving.ask == event.ask:
                    self._loads[request_id].miss = event.reason, event.detail
        self._recvs.take(event, time.monotonic())

    def _schedule(self, load: _Load) -> None:
        tokens = self._recvs.match(load.request.id, load.start)
        if tokens == 0:
            self._give_up(load)
        elif tokens is not None and (tables := self._pool.allocate(load.start + tokens)) is not None:
            self._stray_bytes += self._wipe(blocks_of(tables))  # Written while they were free.
            load.tables, load.end = tables, load.start + tokens
            self._pass(self._recvs.load(load.request.id, tokens, tables))

    def _give_up(self, load: _Load) -> None:
        self._recvs.remove(load.request.id)
        del self._loads[load.request.id]
        self._results.append(Result(load.request.id, reason=load.miss[0], detail=load.miss[1]))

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
        changed_bytes = self._wipe(blocks_of(tables))
        self._stray_bytes += 0 if wrong_bytes else changed_bytes
        return Result(load.request.id, load.end - load.start, right_bytes, wrong_bytes)

    def _wipe(self, blocks: Sequence[int]) -> int:
        return sum(cache.wipe(blocks) for cache in self._caches)

    def _pass(self, fence: int | None) -> None:
        if fence is not None:
            for agent in self.agents:
                agent.fence([fence])


def device_name(device: str) -> str:
    """As the driver gives it, so that a result says what it ran on."""
    return torch.cuda.get_device_name(0) if device == "cuda" else "host memory"


def _wanted(group: Group, load: _Load) -> range:
    """Worked out here, not asked of the planner. A window starts with the block that has its oldest token."""
    if group.kind is Kind.STATE:
        return range(load.end - 1, load.end)
    oldest = load.end - group.window_tokens + 1 if group.kind is Kind.WINDOW else 0
    return range(max(load.start, oldest - oldest % group.block_tokens), load.end)


def _block_end(group: Group, tokens: int) -> int:
    return tokens + -tokens % group.block_tokens


def _place(device: str, rank: int) -> torch.device:
    """Targets count from the last GPU down, so that on one host the KV has to cross."""
    return torch.device("cuda", rank % torch.cuda.device_count()) if device == "cuda" else torch.device("cpu")
