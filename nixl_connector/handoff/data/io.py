"""What the writer and the loader need of their worker: its device, NIXL, and its control thread."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, SupportsInt

from nixl_connector.handoff.data.slots import Slots
from nixl_connector.handoff.notifications import Landed, Notification
from nixl_connector.handoff.orders import Report
from nixl_connector.handoff.wire import RankInfo
from nixl_connector.layout.located import Cut

IsPassed = Callable[[], bool]
Scatter = Callable[[], None]


class TransportError(Exception):
    """A call to NIXL failed. This replaces NIXL's own exceptions, which share no base class."""


class Peer(NamedTuple):
    """A worker of another engine."""

    name: str  # NIXL's.
    info: RankInfo


class InSlots(NamedTuple):
    slots: Slots
    start_byte: int = 0


class Posted(NamedTuple):
    handle: int
    descriptors: int
    post_s: float


class WorkerIO(Protocol):
    """Copies are queued on the device, in order. Nothing waits for the device or for a peer."""

    def gather(self, cut: Cut, slots: Slots, *, checks: bool) -> SupportsInt | None:
        """With `checks`, returns the checksum, which may be read once a later fence has passed."""

    def plan_scatter(self, cut: Cut, slots: Slots) -> Scatter:
        """Does all that can be done before the bytes have landed."""

    def fence(self) -> IsPassed: ...

    def write(self, peer: Peer, source: Cut | InSlots, target: Cut | InSlots, landed: Landed) -> Posted: ...

    def is_done(self, handle: int) -> bool:
        """Once this returns True or raises, the handle is spent."""

    def notify(self, peer: Peer, notification: Notification) -> None: ...

    def report(self, report: Report) -> None: ...
