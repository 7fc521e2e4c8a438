"""What a target knows of the sources that it has paired with, their health included."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import orders, wire
from nixl_connector.handoff.control.context import HEARTBEAT_S, RETRY_S, SETTLE_S, Context
from nixl_connector.handoff.phases import move
from nixl_connector.layout.geometry import Incompatible
from nixl_connector.layout.planner import Lane
from nixl_connector.trust import Address

STALLED_S = 600.0  # For how long after its last use a stalled source is remembered, and called again.


class SourcePhase(Enum):
    PAIRING = auto()
    OPEN = auto()
    REFUSED = auto()  # Remembered for a while, so that each request does not try again.
    RETIRED = auto()  # Stays while it may still write. New asks pair afresh.


SOURCE_MOVES = {
    SourcePhase.PAIRING: {SourcePhase.OPEN, SourcePhase.REFUSED, SourcePhase.RETIRED},
    SourcePhase.OPEN: {SourcePhase.RETIRED},
    SourcePhase.REFUSED: {SourcePhase.RETIRED},
    SourcePhase.RETIRED: {SourcePhase.RETIRED},
}


@dataclass(slots=True, eq=False, weakref_slot=True)
class RemoteSource:
    session: str
    address: Address
    heard_at: float
    used_at: float
    call_at: float  # When to send the next `Hello` or `Renew`.
    phase: SourcePhase = SourcePhase.PAIRING
    welcome: wire.Welcome | None = None
    refusal: tuple[Reason, str] = (Reason.PEER_LOST, "")
    lanes: tuple[Lane, ...] = ()
    stalled_at: float | None = None  # When it last timed out, unless it has since recovered.

    has_answered: bool = False
    # It has answered a greeting and then stalled, so an answer proves nothing.
    is_pairing_stuck: bool = False

    # What each of our ranks last said that its loads from this source wait for, and when.
    awaited: dict[int, tuple[orders.Awaited, float]] = field(default_factory=dict)

    # Its death is proven when its control connection has closed and its workers are gone as well.
    hung_up: bool = False
    gone_at: dict[int, float] = field(default_factory=dict)  # By target rank.

    @property
    def is_only_remembered(self) -> bool:
        """Whether it stands for a stalled address, and no request has wanted it since `call_afresh`."""
        return self.welcome is None and self.stalled_at is not None and self.used_at < self.heard_at

    @property
    def takes_samples(self) -> bool:
        return self.welcome is not None and self.welcome.takes_samples

    @property
    def shares_prefixes(self) -> bool:
        return self.phase is SourcePhase.OPEN and self.welcome is not None and self.welcome.shares_prefixes

    @property
    def is_relayed(self) -> bool:
        return self.welcome is not None and self.welcome.version == 1

    @property
    def timeout_reason(self) -> Reason:
        return Reason.TIMEOUT if self.has_answered else Reason.UNREACHABLE

    def hear(self, now: float) -> None:
        self.heard_at, self.has_answered = now, True

    def excuse_silence(self, now: float) -> None:
        if self.stalled_at is None:
            self.heard_at = now

    def use(self, now: float) -> None:
        self.used_at = now

    def call_again_at(self, when: float) -> None:
        self.call_at = when

    def open(self, welcome: wire.Welcome, lanes: tuple[Lane, ...]) -> None:
        self.phase = move(SOURCE_MOVES, self.phase, SourcePhase.OPEN)
        self.welcome, self.lanes, self.is_pairing_stuck = welcome, lanes, False

    def refuse(self, reason: Reason, detail: str) -> None:
        """Pairing has failed. Only an incompatibility is remembered, since other causes may pass."""
        to = SourcePhase.REFUSED if reason is Reason.INCOMPATIBLE else SourcePhase.RETIRED
        self.phase = move(SOURCE_MOVES, self.phase, to)
        self.refusal = reason, detail

    def retire(self, *, hung_up: bool = False) -> None:
        self.phase = move(SOURCE_MOVES, self.phase, SourcePhase.RETIRED)
        self.hung_up |= hung_up

    def stall(self, now: float, *, was_pairing_stuck: bool = False) -> None:
        self.stalled_at = now
        self.is_pairing_stuck |= was_pairing_stuck or (self.has_answered and self.welcome is None)

    def recover_if_heard(self) -> None:
        if self.stalled_at is not None and self.heard_at > self.stalled_at and not self.is_pairing_stuck:
            self.stalled_at = None

    def note_awaited(self, rank: int, awaited: orders.Awaited, now: float) -> None:
        self.awaited[rank] = awaited, now

    def awaited_by(self, rank: int, *, since: float) -> orders.Awaited:
        """A worker that has said nothing is itself what its loads wait for."""
        awaited, said_at = self.awaited.get(rank, (orders.Awaited.DEVICE, since))
        return awaited if said_at >= since else orders.Awaited.DEVICE

    def note_gone(self, rank: int, now: float) -> None:
        self.gone_at.setdefault(rank, now)

    def is_dead_to(self, rank: int, now: float) -> bool:
        return self.hung_up and now >= self.gone_at.get(rank, now) + SETTLE_S


class RemoteSources:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_session: dict[str, RemoteSource] = {}
        self._by_address: dict[Address, list[RemoteSource]] = {}  # Only the last of each can be unretired.
        self._numbers = itertools.count()

    def __iter__(self) -> Iterator[RemoteSource]:
        return iter(list(self._by_session.values()))

    def __len__(self) -> int:
        return len(self._by_session)

    def get(self, session: str) -> RemoteSource | None:
        return self._by_session.get(session)

    def at(self, address: Address) -> list[RemoteSource]:
        return list(self._by_address.get(address, ()))

    def current(self, address: Address) -> RemoteSource | None:
        known = self._by_address.get(address)
        return known[-1] if known and known[-1].phase is not SourcePhase.RETIRED else None

    def lease_s(self, source: RemoteSource) -> float:
        """The length of its leases. Until it has said, ours is the best guess."""
        return source.welcome.lease_s if source.welcome else self._context.settings.kv_lease_duration

    def tell(self, source: RemoteSource, message: wire.FromTarget) -> None:
        self._context.io.to_source(source.address, message)

    def reach(self, address: Address, now: float, *, to_ask: bool) -> RemoteSource | None:
        """The peer now at `address`, greeted if it is new. None if there are too many peers."""
        if (known := self.current(address)) is not None:
            known.use(now)
            return known
        if len(self) >= wire.MAX_PEERS:
            if (spare := next((source for source in self if source.is_only_remembered), None)) is None:
                return None
            self.forget(spare)
        source = self._add(address, now, used_at=now)
        self.greet(source, now, has_asks=to_ask)
        return source

    def greet(self, source: RemoteSource, now: float, *, has_asks: bool) -> None:
        source.call_again_at(now + RETRY_S)
        info, is_checked = self._context.info, self._context.settings.enforce_handshake_compat
        self.tell(
            source, wire.Hello(source.session, wire.VERSIONS, info, has_asks, is_checked, wants_alive=True)
        )

    def call_afresh(self, source: RemoteSource, now: float) -> None:
        """Replace a stalled source's session. Its address stays stalled until something answers there."""
        self.forget(source)
        if now < source.used_at + STALLED_S:
            self._add(source.address, now, source.used_at).stall(
                now, was_pairing_stuck=source.is_pairing_stuck
            )

    def open(self, source: RemoteSource, welcome: wire.Welcome, now: float) -> None:
        """Finish pairing, or raise Incompatible. The source may have checked too."""
        if welcome.version not in wire.VERSIONS:
            raise Incompatible("the wire version", welcome.version, wire.VERSIONS)
        source.open(welcome, self._context.lanes(welcome.info, self._context.info))
        source.call_again_at(now + self._renewal_s(welcome))
        verify = self._context.info.verify or welcome.info.verify
        self._context.order_all(
            orders.ConnectSource(source.session, welcome.info, welcome.cost, verify, source.is_relayed)
        )

    def renew(self, source: RemoteSource, asks: tuple[int, ...], now: float, *, of: int) -> None:
        assert source.welcome is not None
        source.call_again_at(now + self._renewal_s(source.welcome))
        self.tell(source, wire.Renew(source.session, asks, of if source.takes_samples else None))

    def forget(self, source: RemoteSource) -> None:
        del self._by_session[source.session]
        self._by_address[source.address].remove(source)
        if source.welcome is not None:
            if not source.hung_up:
                self.tell(source, wire.Bye(source.session))
            self._context.order_all(orders.Disconnect(source.session))
        if not self._by_address[source.address]:
            del self._by_address[source.address]
            self._context.io.hang_up(source.address)

    def _add(self, address: Address, now: float, used_at: float) -> RemoteSource:
        session = f"{self._context.info.engine}-{next(self._numbers)}"
        source = self._by_session[session] = RemoteSource(session, address, now, used_at, call_at=now)
        self._by_address.setdefault(address, []).append(source)
        return source

    def _renewal_s(self, welcome: wire.Welcome) -> float:
        # Several renewals can be lost before either side gives up on the other.
        return min(HEARTBEAT_S, welcome.lease_s / 6, self._context.settings.kv_load_timeout / 4)
