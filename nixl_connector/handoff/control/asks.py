"""One request's hand-off as the target sees it, from the question to the source's last word."""

import logging
from dataclasses import dataclass
from enum import Enum, auto

from nixl_connector.config import TransferPath
from nixl_connector.handoff import wire
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.grants import Load, PartTransfer
from nixl_connector.handoff.control.remote_sources import RemoteSource
from nixl_connector.log import log
from nixl_connector.metrics import Metric
from nixl_connector.values import MIB


class AskPhase(Enum):
    ASKING = auto()  # No answer yet.
    LEASED = auto()
    ENDED = auto()  # The scheduler has been told. Stays until nothing can be written for it.


@dataclass(slots=True, eq=False)
class Ask:
    request_id: str
    source: RemoteSource
    announce: wire.Announce
    asked_at: float
    heard_at: float
    sent_at: float  # Of the last message that must be repeated until it is answered.
    phase: AskPhase = AskPhase.ASKING
    status: wire.Status | None = None
    complete_at: float | None = None  # When the source had it all, or the ask began if that was later.
    load: Load | None = None
    keep_hold: bool = False
    quarantined_blocks: int = 0

    @property
    def id(self) -> int:
        return self.announce.ask

    @property
    def transfers(self) -> dict[int, PartTransfer]:
        return self.load.transfers if self.load is not None else {}

    @property
    def admitted(self) -> wire.Status | None:
        return self.status if self.status is not None and self.status.stage is wire.Stage.ADMITTED else None


def count_part(context: Context, ask: Ask, load: Load, transfer: PartTransfer, receipt: wire.Receipt) -> None:
    assert ask.source.welcome is not None
    source_rank = ask.source.welcome.info.ranks[ask.source.lanes[transfer.lane].source_rank]
    if not (source_rank.cache and context.info.ranks[transfer.rank].cache):
        path = TransferPath.HOST
    else:
        path = TransferPath.DIRECT if transfer.direct and not receipt.gathered else TransferPath.STAGED
    load.bytes_by_path[path] += transfer.part.nbytes
    load.descriptors += receipt.descriptors
    load.post_s += receipt.post_s


def count_load(context: Context, ask: Ask, load: Load, now: float) -> None:
    if load.first_claim_at is None:
        return
    nbytes, path = load.bytes_by_path.total(), load.bytes_by_path.most_common(1)[0][0]
    phases_s = {
        "queue": load.first_claim_at - ask.asked_at,
        "wire": now - load.first_claim_at,
        "exposed": now - max(load.started_at, ask.complete_at or now),
    }
    add = context.stats.add
    add(Metric.XFER_TIME, phases_s["wire"])
    add(Metric.POST_TIME, load.post_s)
    add(Metric.BYTES, nbytes)
    add(Metric.DESCRIPTORS, load.descriptors)
    add(Metric.BANDWIDTH, nbytes / max(phases_s["wire"], 1e-9), path.value)
    for phase, seconds in phases_s.items():
        add(Metric.PHASE, seconds, phase)
    for part_path, part_bytes in load.bytes_by_path.items():
        add(Metric.RECEIVED, part_bytes, part_path.value)

    if not ask.source.path_logged:
        _log_first_contact(context, ask.source, path)
    if log.isEnabledFor(logging.DEBUG):
        times = ", ".join(f"{phase} {seconds * 1e3:.1f} ms" for phase, seconds in phases_s.items())
        size = f"{load.order.end - load.order.start} tokens, {nbytes / MIB:.1f} MiB"
        log.debug(
            "Loaded %r from %s: %s, %s path, %s.", ask.request_id, ask.source.address, size, path, times
        )


def _log_first_contact(context: Context, source: RemoteSource, path: TransferPath) -> None:
    assert source.welcome is not None
    source.path_logged = True
    cost, floor_gbps = source.welcome.cost, context.settings.min_bandwidth_gbps
    gbps = cost.bytes_per_s * 8 / 1e9
    found = f"{path} path, {gbps:.3g} Gbit/s for each worker, {cost.descriptor_s * 1e6:.1f} us a descriptor"
    if gbps >= floor_gbps:
        log.info("Paired with %s: %s.", source.address, found)
    else:
        remedy = f"UCX may have fallen back to TCP: run `nixl-connector doctor --peer {source.address}`"
        log.warning(
            "Slow link to %s: %s, below min_bandwidth_gbps %g. %s.", source.address, found, floor_gbps, remedy
        )
