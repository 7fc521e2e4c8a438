"""One engine's whole protocol state, with a method for each kind of input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nixl_connector.handoff import commands, orders
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.source import Source
from nixl_connector.handoff.control.target import Target
from nixl_connector.metrics import Metric
from nixl_connector.trust import Address

TICK_S = 0.1  # Deadlines are checked this often.


@dataclass(slots=True)
class _Fence:
    ranks_left: int
    passed: Callable[[float], None]


class Controller:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.as_source = Source(context)
        self.as_target = Target(context)
        self._fences: dict[int, _Fence] = {}
        self._gauges: dict[tuple[Metric, str], int] = {}
        geometries = tuple(rank.geometry for rank in context.info.ranks)
        for rank in range(len(geometries)):
            context.io.order(rank, orders.AssignRank(rank, geometries))

    def command(self, command: commands.Command, now: float) -> None:
        match command:
            case commands.AddHold():
                self.as_source.offer(command, now)
            case commands.SaveBlocks():
                self._await_fence(command.fence, partial(self.as_source.saved, command))
                self.as_source.save(command, now)
            case commands.KeepHold():
                self.as_source.keep(command, now)
            case commands.RevokeHold():
                self.as_source.revoke(command)
            case commands.EvictHolds():
                self.as_source.give_way(command.down_to_blocks, now)
            case commands.OpenAsk():
                self.as_target.ask(command, now)
            case commands.LoadBlocks():
                self._await_fence(command.fence, partial(self.as_target.cleared, command))
                self.as_target.load(command, now)
            case commands.CancelAsk():
                self.as_target.cancel(command, now)
            case commands.DeclineTicket():
                self.as_target.reject(command, now)

    def report(self, rank: int, report: orders.Report, now: float) -> None:
        """Every command given before the report was made must have been taken first: see `sender`."""
        match report:
            case orders.FencesPassed():
                for fence in report.fences:
                    self._fences[fence].ranks_left -= 1
                    if not self._fences[fence].ranks_left:
                        self._fences.pop(fence).passed(now)
            case orders.TargetConnected():
                self.as_source.targets.met(rank, report)
            case orders.WriteFinished():
                self.as_source.wrote(report, now)
            case orders.CommitFinished():
                self.as_target.landed(report, now)
            case orders.SourceGone():
                self.as_target.gone(rank, report, now)

    def tick(self, now: float) -> None:
        self.as_source.tick(now)
        self.as_target.tick(now)
        self.note_gauges()

    def note_gauges(self) -> None:
        gauges = {
            (Metric.STAGING, ""): self.as_target.grants.granted_slot_bytes,
            (Metric.PEERS, "source"): len(self.as_target.sources),
            (Metric.PEERS, "target"): len(self.as_source.targets),
        }
        for (metric, label), value in gauges.items() - self._gauges.items():
            self.context.stats.add(metric, value, label)
        self._gauges = gauges

    # These two may be called from any thread: each copies what it reads in one step.

    def writers(self) -> list[Address]:
        """The peers that may still write to this engine's memory."""
        return [ask.source.address for ask in list(self.as_target.asks.values()) if ask.transfers]

    def is_writing(self) -> bool:
        return any(lease.writes for lease in list(self.as_source.leases.values()))

    def _await_fence(self, fence: int, passed: Callable[[float], None]) -> None:
        self._fences[fence] = _Fence(len(self.context.info.ranks), passed)
