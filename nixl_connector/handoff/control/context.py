"""What an engine's source and target sides share: its description, settings, state and I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from nixl_connector.config import Settings
from nixl_connector.handoff.commands import Event
from nixl_connector.handoff.control.arrivals import Arrivals
from nixl_connector.handoff.control.prefill_rate import PrefillRate
from nixl_connector.handoff.control.pulse import Pulse
from nixl_connector.handoff.orders import Order
from nixl_connector.handoff.wire import EngineInfo, FromSource, FromTarget
from nixl_connector.layout.geometry import Group, Incompatible
from nixl_connector.layout.planner import Lane, pair
from nixl_connector.metrics import Stats
from nixl_connector.trust import Address

RETRY_S = 1.0  # Between repeats of a message that must be answered.
SETTLE_S = 1.0  # For bytes that were in a socket's buffer when their connection broke.
HEARTBEAT_S = 5.0
SILENCE_S = 30.0  # After which an idle peer is forgotten. Never taken as proof that it has stopped writing.


class ControlIO(Protocol):
    """The protocol's outputs: to peers, workers and the scheduler. None may block, raise or call back."""

    def to_target(self, route: bytes, message: FromSource) -> None: ...

    def to_source(self, address: Address, message: FromTarget) -> None:
        """Dials the address if there is no connection to it."""

    def hang_up(self, address: Address) -> None: ...

    def order(self, rank: int, order: Order) -> None: ...

    def emit(self, event: Event) -> None: ...


@dataclass(frozen=True, slots=True)
class Context:
    info: EngineInfo
    settings: Settings
    io: ControlIO
    lookahead_tokens: int = 0  # How many following tokens a position's KV depends on.
    stats: Stats = field(default_factory=Stats)
    pulse: Pulse = field(default_factory=Pulse)
    arrivals: Arrivals = field(default_factory=Arrivals)
    prefill_rate: PrefillRate = field(default_factory=PrefillRate)
    stamp_of: Callable[[int], object] | None = None  # See prefix_index.py. None: the cache is not shared.

    def order_all(self, order: Order) -> None:
        for rank in range(len(self.info.ranks)):
            self.io.order(rank, order)

    def lanes(self, source: EngineInfo, target: EngineInfo, *, is_checked: bool = True) -> tuple[Lane, ...]:
        settings = self.settings if is_checked else replace(self.settings, enforce_handshake_compat=False)
        return lanes_between(source, target, settings)


def lanes_between(source: EngineInfo, target: EngineInfo, settings: Settings) -> tuple[Lane, ...]:
    """Plan the lanes between two engines. Raises Incompatible unless the target can use the source's KV."""
    if settings.enforce_handshake_compat:
        sent, wanted = source.resolved_fingerprint, target.resolved_fingerprint
        if sent is None or wanted is None:
            sent, wanted = source.fingerprint, target.fingerprint
        for entry in sorted(sent.keys() | wanted.keys()):
            if sent.get(entry) != wanted.get(entry):
                raise Incompatible(entry, sent.get(entry), wanted.get(entry), _paths(source, target, entry))
    return pair([rank.geometry for rank in source.ranks], [rank.geometry for rank in target.ranks])


def _paths(source: EngineInfo, target: EngineInfo, entry: str) -> str:
    """Which models these are, if the difference is in a model's files. A digest alone does not say."""
    is_in_files = entry == "model" or entry.startswith("config.")
    if is_in_files and source.model_path and target.model_path:
        return f"the models {source.model_path!r} and {target.model_path!r}"
    return ""


def travelling_groups(info: EngineInfo) -> dict[int, Group]:
    """The cache groups that hold KV to hand over, by index."""
    used = {field.group for rank in info.ranks for field in rank.geometry.fields}
    return {index: info.ranks[0].geometry.groups[index] for index in sorted(used)}
