"""What a source knows of the targets that have paired with it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from math import gcd

from msgspec.structs import replace

from nixl_connector.config import HOST_VARIABLE
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control.context import RETRY_S, SETTLE_S, Context
from nixl_connector.handoff.phases import move
from nixl_connector.layout.geometry import Incompatible, Kind
from nixl_connector.layout.planner import Lane
from nixl_connector.metrics import Metric

# Pairing costs milliseconds on the control thread, so a flood of greetings must not be able to fill it.
HELLOS_PER_S = 50
HELLO_BURST = wire.MAX_PEERS
INQUIRIES_PER_S = 5
SEQUENTIAL_ASKS = 2  # After so many in a row with a whole ticket, the router is taken to be sequential.
UNASKED_S = 2.0  # Behind a sequential router, some target has called by this long after a ticket.


class TargetPhase(Enum):
    PAIRING = auto()  # The workers are connecting and measuring.
    OPEN = auto()
    ENDING = auto()  # Takes no more asks, and is forgotten when its last write is over.


TARGET_MOVES = {
    TargetPhase.PAIRING: {TargetPhase.OPEN, TargetPhase.ENDING},
    TargetPhase.OPEN: {TargetPhase.ENDING},
    TargetPhase.ENDING: {TargetPhase.ENDING},
}


@dataclass(slots=True, eq=False)
class RemoteTarget:
    session: str
    route: bytes
    version: int
    lanes: tuple[Lane, ...]
    heard_at: float
    window_slack_tokens: int = 0
    phase: TargetPhase = TargetPhase.PAIRING
    costs: dict[int, wire.LinkCost | None] = field(default_factory=dict)  # By rank, as each reports.
    token_wire_s: float = 0  # How long a token's KV takes on the busiest worker's link, once it is open.
    leases: dict[int, int] = field(default_factory=dict)  # By ask.
    renewed_at: float | None = None  # When it last renewed all its leases, unless that has run out.
    writes: int = 0  # The grants being written, over all its leases.
    quiet_at: float = 0.0  # When the bytes of a failed write can no longer be on their way.

    @property
    def cost(self) -> wire.LinkCost:
        """The worst of its ranks', since a load ends with the slowest."""
        costs = [cost for cost in self.costs.values() if cost is not None]
        return wire.LinkCost(
            min((cost.bytes_per_s for cost in costs), default=0),
            max((cost.descriptor_s for cost in costs), default=0),
            any(cost.through_host for cost in costs),
        )

    def _time_a_token(self) -> float:
        nbytes: Counter[tuple[int, int]] = Counter()
        for lane in self.lanes:
            for end in enumerate((lane.source_rank, lane.target_rank)):
                nbytes[end] += round(lane.token_bytes)
        return self.cost.wire_s(max(nbytes.values(), default=0))

    def hear(self, route: bytes, now: float) -> None:
        self.route, self.heard_at = route, now

    def connect(self, rank: int, cost: wire.LinkCost | None, *, of_ranks: int) -> bool:
        """One more of our workers has connected. Returns whether it is the last, which opens the session."""
        self.costs[rank] = cost
        if len(self.costs) == of_ranks:
            self.phase = move(TARGET_MOVES, self.phase, TargetPhase.OPEN)
            self.token_wire_s = self._time_a_token()
        return self.phase is TargetPhase.OPEN

    def end(self) -> None:
        self.phase = move(TARGET_MOVES, self.phase, TargetPhase.ENDING)

    def add_lease(self, ask: int, number: int) -> None:
        self.leases[ask] = number

    def remove_lease(self, ask: int) -> None:
        del self.leases[ask]

    def renew(self, now: float) -> None:
        self.renewed_at = now

    def lapse(self) -> None:
        self.renewed_at = None

    def count_writes(self, change: int) -> None:
        self.writes += change

    def note_broken_write(self, now: float) -> None:
        self.quiet_at = now + SETTLE_S


class RemoteTargets:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_session: dict[str, RemoteTarget] = {}
        self._hellos_paid_until = self._described_at = float("-inf")
        # A target has requests that it cannot ask for until its pairing is done.
        self.about_to_ask_until = float("-inf")
        self._told = commands.TargetsChanged()  # To the scheduler.
        self._sequential_asks = 0
        self._knows_targets = False  # Any of an earlier release would be among them by now.
        self._first_ticket_at: float | None = None  # For a stock router.

    def __iter__(self) -> Iterator[RemoteTarget]:
        return iter(list(self._by_session.values()))

    def __len__(self) -> int:
        return len(self._by_session)

    def get(self, session: str) -> RemoteTarget | None:
        return self._by_session.get(session)

    def tell(self, target: RemoteTarget, message: wire.FromSource) -> None:
        self._context.io.to_target(target.route, message)

    def greet(self, route: bytes, hello: wire.Hello, now: float) -> None:
        if (known := self.get(hello.session)) is not None:
            known.hear(route, now)
            if known.phase is TargetPhase.OPEN:
                self._welcome(known)
        elif self._hellos_paid_until > now + HELLO_BURST / HELLOS_PER_S:
            self._context.stats.add(Metric.DROPPED, label="flood")
        elif len(self) >= wire.MAX_PEERS:
            self._refuse(route, hello.session, Reason.OVERLOADED, f"it has {wire.MAX_PEERS} peers")
        else:
            self._hellos_paid_until = max(self._hellos_paid_until, now) + 1 / HELLOS_PER_S
            self._pair(route, hello, now)
        if hello.has_asks and hello.session in self._by_session:
            self.about_to_ask_until = now + 2 * RETRY_S

    def describe(self, route: bytes, inquiry: wire.Inquiry, now: float) -> None:
        if now < self._described_at + 1 / INQUIRIES_PER_S:
            self._context.stats.add(Metric.DROPPED, label="flood")
            return
        self._described_at, info = now, self._context.info
        ranks = (
            replace(r, agent=b"", cache=(), pinned=None, beacon=None, staging=replace(r.staging, address=0))
            for r in info.ranks
        )
        reply = wire.InquiryReply(inquiry.session, wire.VERSIONS, replace(info, ranks=tuple(ranks)))
        self._context.io.to_target(route, reply)

    def connected(self, rank: int, report: orders.TargetConnected) -> None:
        target = self.get(report.session)
        if target is None or target.phase is not TargetPhase.PAIRING:
            return
        if report.error:
            self._refuse(target.route, target.session, Reason.TRANSPORT, report.error)
            self.forget(target)
        elif target.connect(rank, report.cost, of_ranks=len(self._context.info.ranks)):
            self._welcome(target)
            self._tell_scheduler()

    def note_ask(self, target: RemoteTarget, *, is_early: bool) -> None:
        before = self._sequential_asks, self._knows_targets
        self._sequential_asks = 0 if is_early else min(self._sequential_asks + 1, SEQUENTIAL_ASKS)
        self._knows_targets |= target.version > 1
        if before != (self._sequential_asks, self._knows_targets):
            self._tell_scheduler()

    def note_stock_ticket(self, now: float) -> None:
        if self._first_ticket_at is None:
            self._first_ticket_at = now

    def tick(self, now: float) -> None:
        """If nobody calls, the router has the address of our last life. Only a `push` ticket corrects it."""
        is_unasked = self._first_ticket_at is not None and now >= self._first_ticket_at + UNASKED_S
        if is_unasked and not self._knows_targets:
            self._knows_targets = True
            self._tell_scheduler()

    def forget(self, target: RemoteTarget) -> None:
        del self._by_session[target.session]
        self._context.order_all(orders.Disconnect(target.session))
        self._tell_scheduler()

    def _tell_scheduler(self) -> None:
        is_concurrent = self._sequential_asks < SEQUENTIAL_ASKS
        taking_layers = (target for target in self if target.version > 1)
        news = commands.TargetsChanged(
            token_wire_s=max((one.token_wire_s for one in taking_layers), default=0) if is_concurrent else 0,
            take_router_tickets=self._knows_targets and all(target.version > 1 for target in self),
            window_slack_tokens=max((target.window_slack_tokens for target in self), default=0),
        )
        if news != self._told:
            self._told = news
            self._context.io.emit(news)

    def _pair(self, route: bytes, hello: wire.Hello, now: float) -> None:
        context = self._context
        if hello.info.engine == context.info.engine:  # NIXL cannot connect an agent to itself.
            detail = f"that address is this engine's own, as when the peer has not set {HOST_VARIABLE}"
            context.io.to_target(route, wire.Refusal(hello.session, Reason.TRANSPORT, detail, is_own=True))
            return
        try:
            if not (versions := set(hello.versions) & set(wire.VERSIONS)):
                raise Incompatible("the wire version", wire.VERSIONS, hello.versions)
            lanes = context.lanes(context.info, hello.info, is_checked=hello.is_checked)
        except Incompatible as difference:
            self._refuse(route, hello.session, Reason.INCOMPATIBLE, str(difference))
            return
        slack = _window_slack_tokens(lanes, context.info, hello.info)
        self._by_session[hello.session] = RemoteTarget(hello.session, route, max(versions), lanes, now, slack)
        if hello.wants_alive:  # So a target that took us for stalled asks again before the workers are done.
            context.io.to_target(route, wire.Alive(hello.session))
        context.order_all(
            orders.ConnectTarget(hello.session, hello.info, context.info.verify or hello.info.verify)
        )

    def _welcome(self, target: RemoteTarget) -> None:
        context = self._context
        welcome = wire.Welcome(
            target.session,
            target.version,
            context.info,
            target.cost,
            context.settings.kv_lease_duration,
            takes_samples=True,
            shares_prefixes=context.stamp_of is not None and target.version > 1,
        )
        self.tell(target, welcome)

    def _refuse(self, route: bytes, session: str, reason: Reason, detail: str) -> None:
        self._context.io.to_target(route, wire.Refusal(session, reason, wire.clip(detail)))


def _window_slack_tokens(lanes: tuple[Lane, ...], source: wire.EngineInfo, target: wire.EngineInfo) -> int:
    ours, theirs = (info.ranks[0].geometry.groups for info in (source, target))
    pairs = {(ours[lane.source_group], theirs[lane.target_group]) for lane in lanes}
    return max(
        (
            their.block_tokens - gcd(our.block_tokens, their.block_tokens)
            for our, their in pairs
            if our.kind is Kind.WINDOW
        ),
        default=0,
    )
