"""One engine's whole protocol state, with a method for each kind of input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nixl_connector.handoff import commands, orders
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.source import Sender
from nixl_connector.handoff.control.target import Receiver
from nixl_connector.metrics import Metric
from nixl_connector.trust import Address

TICK_S = 0.1  # Deadlines are checked this often.


@dataclass(slots=True)
class _Mark:
    ranks_left: int
    passed: Callable[[float], None]


class Node:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.sender = Sender(context)
        self.receiver = Receiver(context)
        self._marks: dict[int, _Mark] = {}
        self._gauges: dict[tuple[Metric, str], int] = {}
        geometries = tuple(rank.geometry for rank in context.card.ranks)
        for rank in range(len(geometries)):
            context.outlet.order(rank, orders.Join(rank, geometries))

    def command(self, command: commands.Command, now: float) -> None:
        match command:
            case commands.Offer():
                self.sender.offer(command, now)
            case commands.Save():
                self._await_mark(command.mark, partial(self.sender.saved, command))
                self.sender.save(command, now)
            case commands.Keep():
                self.sender.keep(command, now)
            case commands.Revoke():
                self.sender.revoke(command)
            case commands.Yield():
                self.sender.give_way(command.down_to_blocks, now)
            case commands.Ask():
                self.receiver.ask(command, now)
            case commands.Load():
                self._await_mark(command.mark, partial(self.receiver.cleared, command))
                self.receiver.load(command, now)
            case commands.Cancel():
                self.receiver.cancel(command, now)
            case commands.Reject():
                self.receiver.reject(command, now)

    def report(self, rank: int, report: orders.Report, now: float) -> None:
        """Every command given before the report was made must have been taken first: see `sender`."""
        match report:
            case orders.Passed():
                for mark in report.marks:
                    self._marks[mark].ranks_left -= 1
                    if not self._marks[mark].ranks_left:
                        self._marks.pop(mark).passed(now)
            case orders.Met():
                self.sender.targets.met(rank, report)
            case orders.Wrote():
                self.sender.wrote(report, now)
            case orders.Landed():
                self.receiver.landed(report, now)
            case orders.Gone():
                self.receiver.gone(rank, report, now)

    def tick(self, now: float) -> None:
        self.sender.tick(now)
        self.receiver.tick(now)
        self.note_gauges()

    def note_gauges(self) -> None:
        gauges = {
            (Metric.STAGING, ""): self.receiver.landing.granted_slot_bytes,
            (Metric.PEERS, "source"): len(self.receiver.sources),
            (Metric.PEERS, "target"): len(self.sender.targets),
        }
        for (metric, label), value in gauges.items() - self._gauges.items():
            self.context.tally.add(metric, value, label)
        self._gauges = gauges

    # These two may be called from any thread: each copies what it reads in one step.

    def writers(self) -> list[Address]:
        """The peers that may still write to this engine's memory."""
        return [ask.source.address for ask in list(self.receiver.asks.values()) if ask.flights]

    def is_writing(self) -> bool:
        return any(lease.writes for lease in list(self.sender.leases.values()))

    def _await_mark(self, mark: int, passed: Callable[[float], None]) -> None:
        self._marks[mark] = _Mark(len(self.context.card.ranks), passed)
