"""The protocol of one engine, as source and as target. The control thread hands it every input."""

from nixl_connector.handoff import commands, orders
from nixl_connector.handoff.control.context import Context, travelling_groups
from nixl_connector.handoff.control.prefix_index import PrefixIndex
from nixl_connector.handoff.control.source import Source
from nixl_connector.handoff.control.target import Target
from nixl_connector.handoff.control.watchdog import Watchdog
from nixl_connector.metrics import Metric

TICK_S = 0.1  # Deadlines are checked this often.
_Fenced = commands.SaveBlocks | commands.LoadBlocks | commands.IndexBlocks
_FROM_OTHER_THREADS = (commands.Arrived, commands.RejectLeg, commands.LookUp, commands.SetPrefixPeers)


class Controller:
    def __init__(self, context: Context) -> None:
        self.context, self._pulse, self._arrivals = context, context.pulse, context.arrivals
        self.index = PrefixIndex(travelling_groups(context.info), context.stamp_of or (lambda block: None))
        self.as_source = Source(context, self.index)
        self.as_target = Target(context, self.index)
        self._watchdog = Watchdog(context, self.as_target)
        # By fence: how many workers have yet to pass it, the command that waits for that, and since when.
        self._fences: dict[int, tuple[int, _Fenced, float]] = {}
        # A fence is the workers' to pass only once its step has been scheduled, which can itself take long.
        # Only the last step's are watched, so that one that vLLM loses with a failed step is not for good.
        self._unsent_fences: set[int] = set()
        self._due_fences: set[int] = set()
        self._gauges: dict[tuple[Metric, str], int] = {}
        self.slot_bytes_in_use: dict[int, int] = {}  # By rank.
        geometries = tuple(rank.geometry for rank in context.info.ranks)
        for rank in range(len(geometries)):
            context.io.order(rank, orders.AssignRank(rank, geometries))

    def command(self, command: commands.Command, now: float) -> None:
        if not isinstance(command, _FROM_OTHER_THREADS):
            self._pulse.hear_scheduler()
        try:
            self._obey(command, now)
        except Exception:
            # The scheduler has no deadline of its own, and would wait for this hold or ask for good.
            if (hold := getattr(command, "hold", None)) is not None:
                self.as_source.abandon(hold)
            elif (ask := getattr(command, "ask", None)) is not None:
                self.as_target.abandon(ask, now)
            elif isinstance(command, commands.LookUp):
                self.as_target.look_ups.abandon(command.request_id)
            raise

    def _obey(self, command: commands.Command, now: float) -> None:
        match command:
            case commands.Stepped():
                if self._unsent_fences:
                    self._due_fences, self._unsent_fences = self._unsent_fences, set()
                for request_id in self._arrivals.note_step(now):
                    self.as_target.drop_placeholder(request_id, now)
            case commands.Arrived():
                self._arrivals.note_arrival(command, now)
            case commands.Accepted():
                self._arrivals.forget(command.request_id)
                self.as_target.drop_placeholder(command.request_id, now)
            case commands.SetPaused():
                self._pulse.pause(command.is_paused, now)
            case commands.AddHold():
                self.as_source.add_hold(command, now)
            case commands.RejectLeg():
                self.as_source.reject_leg(command, now)
            case commands.SaveBlocks():
                self._await_fence(command.fence, command, now)
                self.as_source.save_blocks(command, now)
            case commands.KeepHold():
                self.as_source.keep_hold(command, now)
            case commands.RevokeHold():
                self.as_source.revoke_hold(command)
            case commands.EvictHolds():
                self.as_source.evict_holds(command, now)
            case commands.IndexBlocks():
                self._await_fence(command.fence, command, now)
            case commands.StopServing():
                self.as_source.stop_serving(now)
            case commands.SetPrefixPeers():
                self.as_target.prefix_peers.set_listed(command.addresses, now)
            case commands.LookUp():
                self.as_target.look_ups.open(command, now)
            case commands.OpenAsk():
                self.as_target.open_ask(command, now)
            case commands.LoadBlocks(fence=int(fence)):
                self._await_fence(fence, command, now)
                self.as_target.load_blocks(command, now)
            case commands.LoadBlocks():
                self.as_target.load_blocks(command, now)
                self.as_target.load_fence_passed(command, now)
            case commands.CancelAsk():
                self.as_target.cancel_ask(command, now)
            case commands.DeclineTicket():
                self.as_target.decline_ticket(command, now)

    def report(self, rank: int, report: orders.Report, now: float) -> None:
        """Take a worker's report. The caller must first pass on all waiting commands: see `source.py`."""
        match report:
            case orders.FencesPassed():
                for fence in report.fences:
                    self._pass_fence(fence, now)
            case orders.LayersPassed():
                for save in self._saves_of(report.fences):
                    self.as_source.layers_passed(save, report.layers, now)
            case orders.LayersRewritten():
                for save in self._saves_of(report.fences):
                    self.as_source.layers_rewritten(save, now)
            case orders.TargetConnected():
                self.as_source.targets.connected(rank, report)
            case orders.ShareWritten():
                self.as_source.share_written(rank, report, now)
            case orders.ShareLoaded():
                self.as_target.share_loaded(rank, report, now)
            case orders.Claimed():
                self.as_target.relay.claimed(rank, report)
            case orders.LoadFailed():
                self.as_target.load_failed(report, now)
            case orders.LoadStopped():
                self.as_target.load_stopped(rank, report)
            case orders.LoadsUnderWay():
                self.as_target.loads_under_way(rank, report, now)
            case orders.SlotsInUse():
                self.slot_bytes_in_use[rank] = report.nbytes
            case orders.SourceGone():
                self.as_target.source_gone(rank, report, now)

    def tick(self, now: float) -> None:
        has_work = bool(self._arrivals) or self.as_source.holds.any_unfinished or self.as_target.asks.any_open
        self._pulse.expect(now, scheduler=has_work, workers=bool(self._due_fences))
        for arrived in self._arrivals.take_late(now):
            self.as_target.open_placeholder(arrived, now)
        self.as_source.tick(now)
        self._watchdog.tick(now)
        self.as_target.look_ups.tick(now)
        self._note_gauges()

    def was_frozen(self, frozen_s: float, now: float) -> None:
        """The control thread has not run for this long. `now` leaves that time out, so no peer is blamed."""
        self._pulse.note_frozen(frozen_s)
        if frozen_s >= self.context.settings.kv_lease_duration / 2:
            self._pulse.note_stall(now)

    def _note_gauges(self) -> None:
        gauges = {
            (Metric.STAGING, ""): sum(self.slot_bytes_in_use.values()),
            (Metric.PEERS, "source"): len(self.as_target.sources),
            (Metric.PEERS, "target"): len(self.as_source.targets),
        }
        if self.context.settings.share_prefixes:
            peers = self.as_target.prefix_peers
            gauges[Metric.PREFIX_PEERS, "ready"] = ready = peers.count_ready()
            gauges[Metric.PREFIX_PEERS, "unready"] = len(peers.asked) - ready
        for (metric, label), value in gauges.items() - self._gauges.items():
            self.context.stats.add(metric, value, label)
        self._gauges = gauges

    def writes(self) -> commands.Writes:
        return commands.Writes(
            incoming=[ask.source.address for ask in self.as_target.asks.values() if ask.loading_ranks],
            outgoing=sum(target.writes for target in self.as_source.targets),
        )

    def _await_fence(self, fence: int, command: _Fenced, now: float) -> None:
        self._fences[fence] = len(self.context.info.ranks), command, now
        self._unsent_fences.add(fence)

    def _saves_of(self, fences: tuple[int, ...]) -> list[commands.SaveBlocks]:
        known = (self._fences[fence][1] for fence in fences if fence in self._fences)
        return [command for command in known if isinstance(command, commands.SaveBlocks)]

    def _pass_fence(self, fence: int, now: float) -> None:
        if fence not in self._fences:  # It was set for a control thread that has been replaced.
            return
        ranks_left, command, set_at = self._fences.pop(fence)
        if ranks_left > 1:
            self._fences[fence] = ranks_left - 1, command, set_at
            return
        self._unsent_fences.discard(fence)
        self._due_fences.discard(fence)
        self._pulse.hear_workers()
        if isinstance(command, commands.SaveBlocks):
            self.as_source.save_fence_passed(command, now)
        elif isinstance(command, commands.LoadBlocks):
            self.as_target.load_fence_passed(command, now)
        else:
            self.context.prefill_rate.note_step(command.step_tokens, set_at, now)
            for cached in command.cached:
                self.index.add(cached)
