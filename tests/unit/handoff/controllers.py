"""A real controller whose peer, workers and scheduler are played by the test."""

import gc
import sys
from dataclasses import replace

from nixl_connector.config import Settings, TransferPath
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.controller import Controller
from nixl_connector.handoff.names import Prompt, alias_of, name_of
from nixl_connector.handoff.ticket import Ticket
from nixl_connector.testing import shapes
from nixl_connector.trust import Address

ADDRESS = Address("127.0.0.1", 5600)
PROMPT = Prompt(range(129))
TOKEN_BYTES = 2048
RECEIPT = wire.Receipt(gathered=False, descriptors=1, post_s=0.0)
FREE_DESCRIPTORS = wire.LinkCost(1e9, 0)
_AREA = wire.Area(4096, 2**21, None)
_MODEL = [shapes.Attention(heads=2, head_bytes=1024)]


def info(engine, verify=False, tp=1, causal=True):
    geometries = [replace(rank, causal=causal) for rank in shapes.build(_MODEL, shapes.Deployment(tp=tp))]
    beacon = wire.Beacon("127.0.0.1", 1, "token")
    ranks = tuple(
        wire.RankInfo(one, b"", (_AREA,), _AREA, 2**16, 4, 1e10, beacon=beacon) for one in geometries
    )
    return wire.EngineInfo(engine, {}, ranks, verify)


def lines_run(work):
    """A cost in lines of Python, since a time would depend on the host."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    gc.disable()  # Or the finalizers of other tests' garbage would count.
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
        gc.enable()
    return count


class Probe:
    """Keeps all that the controller puts out. Messages must survive the wire."""

    def __init__(self, engine, causal=True, tp=1, stamp_of=None, **settings):
        self.now, self.output = 0.0, []
        settings = Settings(**settings)
        own = info(engine, settings.verify, tp, causal)
        self.controller = Controller(Context(own, settings, self, stamp_of=stamp_of))

    def take(self, kind):
        taken = [item for item in self.output if isinstance(item, kind)]
        self.output = [item for item in self.output if not isinstance(item, kind)]
        return taken

    def command(self, command):
        self.controller.command(command, self.now)

    def report(self, report, rank=0):
        self.controller.report(rank, report, self.now)

    def report_all(self, report):
        for rank in range(len(self.controller.context.info.ranks)):
            self.report(report, rank)

    def tick(self, now):
        self.now = now
        self.controller.tick(now)

    def to_target(self, route, message):
        self.output.append(wire.decode_from_source(wire.encode(message)))

    def to_source(self, address, message):
        self.output.append(wire.decode_from_target(wire.encode(message)))

    def hang_up(self, address):
        self.output.append(address)

    def order(self, rank, order):
        wire.encode(order)
        self.output.append(order)

    def emit(self, event):
        self.output.append(event)


class SourceDriver(Probe):
    """Paired with session "s", and holding the first 128 tokens of PROMPT in blocks 1 to 8, as "h"."""

    def __init__(self, **settings):
        super().__init__("a" * 12, **settings)
        self.hold("h", PROMPT)
        self.hear(wire.Hello("s", wire.VERSIONS, info("b" * 12)))
        self.report_all(orders.TargetConnected("s", FREE_DESCRIPTORS))

    def hear(self, message):
        self.controller.as_source.receive(b"route", message, self.now)

    def hold(self, hold, prompt, is_optional=False, weights=""):
        self.command(commands.AddHold(hold, prompt, 128))
        self.command(
            commands.SaveBlocks(hold, 0, 128, (commands.TableSlice(0, 0, list(range(1, 9))),), weights)
        )
        self.report_all(orders.FencesPassed((0,)))
        self.command(commands.KeepHold(hold, 30, is_optional))

    def lease(self, ask=0, prompt=PROMPT, hold="h"):
        self.hear(wire.Announce("s", ask, name_of(prompt), 128, hold, alias=alias_of(prompt)))
        return self.take(wire.Status)[-1]


class TargetDriver(Probe):
    """Asking a source for PROMPT as ask 0. The source has answered with a wire version, if one is given."""

    session = "b" * 12 + "-0"

    def __init__(self, version=2, cost=FREE_DESCRIPTORS, source_tp=1, takes_samples=True, **settings):
        super().__init__("b" * 12, **settings)
        self.ask(0)
        if version is not None:
            source = info("a" * 12, tp=source_tp)
            self.hear(wire.Welcome(self.session, version, source, cost, 30, takes_samples))

    def hear(self, message):
        self.controller.as_target.receive(ADDRESS, message, self.now)

    def ask(self, ask, hold="h"):
        self.command(
            commands.OpenAsk(ask, f"request {ask}", Ticket(ADDRESS, "", hold, 129), PROMPT, 128, None)
        )

    def status(self, ask=0, ready_tokens=128, stage=wire.Stage.ADMITTED, **fields):
        self.hear(wire.Status(self.session, ask, 7 + ask, stage, 128, ready_tokens, **fields))

    def load(self, ask=0, start=0, table=range(1, 9)):
        self.command(commands.LoadBlocks(ask, 0, start, 128, [list(table)]))
        self.report_all(orders.FencesPassed((0,)))

    def written(self, grant, receipt=RECEIPT):
        self.hear(wire.Written(self.session, grant.ask, grant.number, receipt))

    def loaded(self, grant, rank=0, intact=True):
        self.report(
            orders.ShareLoaded(self.session, grant.ask, grant.number, {TransferPath.DIRECT: 1}, intact), rank
        )

    def complete(self, grant):
        self.written(grant)
        self.loaded(grant)

    def await_source(self, *progressed):
        self.report_all(orders.LoadsUnderWay(self.session, progressed, orders.Awaited.SOURCE))
