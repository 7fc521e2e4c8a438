"""Does what the writer and the loader decide, with the staging slots and NIXL. It is their `WorkerIO`."""

import time
from collections.abc import Callable
from typing import SupportsInt

from nixl_connector.handoff import wire
from nixl_connector.handoff.data.io import InSlots, IsPassed, Peer, Posted, Scatter
from nixl_connector.handoff.data.slots import Slots
from nixl_connector.handoff.notifications import Landed, Notification
from nixl_connector.handoff.orders import Report
from nixl_connector.layout.located import Cut, paired_runs
from nixl_connector.transport.worker.nixl_agent import Memory, NixlAgent
from nixl_connector.transport.worker.staging import Staging


class Mover:
    def __init__(self, nixl: NixlAgent, staging: Staging, report: Callable[[Report], None]) -> None:
        self._nixl, self._staging, self._report = nixl, staging, report

    def gather(self, cut: Cut, slots: Slots, *, checks: bool) -> SupportsInt | None:
        self._staging.gather(cut, slots)
        return self._staging.checksum(slots, cut.nbytes) if checks else None

    def plan_scatter(self, cut: Cut, slots: Slots) -> Scatter:
        return self._staging.plan_scatter(cut, slots)

    def fence(self) -> IsPassed:
        return self._staging.device.fence()

    def write(self, peer: Peer, source: Cut | InSlots, target: Cut | InSlots, landed: Landed) -> Posted:
        started_at, own, nbytes = time.perf_counter(), self._staging.info, landed.nbytes
        if isinstance(source, InSlots) and isinstance(target, InSlots):
            areas = _area(own, source, nbytes), _area(peer.info, target, nbytes)
            handle, descriptors = self._nixl.write_area(peer.name, *areas, wire.encode(landed)), 1
        else:
            if isinstance(source, Cut) and isinstance(target, Cut):
                ours, theirs = paired_runs(source, target)
            elif isinstance(source, Cut):
                theirs = (ours := source.runs()).packed()
            else:
                assert isinstance(target, Cut)
                ours = (theirs := target.runs()).packed()
            local, remote = _memory(own, source, nbytes), _memory(peer.info, target, nbytes)
            handle, descriptors = self._nixl.write(
                peer.name, local, ours, remote, theirs, wire.encode(landed)
            )
        return Posted(handle, descriptors, time.perf_counter() - started_at)

    def is_done(self, handle: int) -> bool:
        return self._nixl.is_done(handle)

    def notify(self, peer: Peer, notification: Notification) -> None:
        self._nixl.notify(peer.name, wire.encode(notification))

    def report(self, report: Report) -> None:
        self._report(report)


def _area(rank: wire.RankInfo, place: InSlots, nbytes: int) -> wire.Area:
    slots = rank.slot_area(place.slots.is_pinned)
    return wire.Area(
        slots.address + place.slots.first * rank.slot_bytes + place.start_byte, nbytes, slots.gpu
    )


def _memory(rank: wire.RankInfo, place: Cut | InSlots, nbytes: int) -> Memory:
    return Memory.of(rank.cache if isinstance(place, Cut) else [_area(rank, place, nbytes)])
