"""The metrics and log lines of a load that has succeeded, and the report on any ask that has ended."""

import logging
from weakref import WeakSet

from nixl_connector.config import TransferPath
from nixl_connector.handoff import wire
from nixl_connector.handoff.commands import AskReport
from nixl_connector.handoff.control.asks import Ask
from nixl_connector.handoff.control.context import Context
from nixl_connector.handoff.control.grants import Load
from nixl_connector.handoff.control.remote_sources import RemoteSource
from nixl_connector.log import log
from nixl_connector.metrics import Metric
from nixl_connector.values import MIB


class LoadMetrics:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._logged: WeakSet[RemoteSource] = WeakSet()  # The sources whose link has been described.

    def report(self, ask: Ask, now: float) -> AskReport:
        load, behind_s = ask.load, self._context.pulse.frozen_s
        phases = {
            name: (start + behind_s, end + behind_s) for name, (start, end) in _phases(ask, now).items()
        }
        if load is None:
            return AskReport(ask.source.has_answered, phases)
        tokens = load.command.end - load.command.start
        return AskReport(ask.source.has_answered, phases, tokens, dict(load.bytes_by_path))

    def record(self, ask: Ask, load: Load, now: float) -> None:
        source, welcome, report = ask.source, ask.source.welcome, self.report(ask, now)
        if (path := report.path) is None or welcome is None:
            return
        nbytes = report.nbytes
        phases_s = {phase: end - start for phase, (start, end) in report.phases.items()}
        add = self._context.stats.add
        add(Metric.XFER_TIME, phases_s["wire"])
        add(Metric.POST_TIME, sum(receipt.post_s for receipt in load.receipts))
        add(Metric.BYTES, nbytes)
        add(Metric.DESCRIPTORS, sum(receipt.descriptors for receipt in load.receipts))
        add(Metric.BANDWIDTH, nbytes / max(phases_s["wire"], 1e-9), path.value)
        for phase, seconds in phases_s.items():
            add(Metric.PHASE, seconds, phase)
        for part_path, part_bytes in report.bytes_by_path.items():
            add(Metric.RECEIVED, part_bytes, part_path.value)
        peer = str(source.address)
        add(Metric.PEER_LOADED, 1, peer)
        add(Metric.PEER_RECEIVED, nbytes, peer)
        add(Metric.PEER_EXPOSED, phases_s["exposed"], peer)

        if source not in self._logged:
            self._log_link(source, welcome.cost, path)
        if log.isEnabledFor(logging.DEBUG):
            times = ", ".join(f"{phase} {seconds * 1e3:.1f} ms" for phase, seconds in phases_s.items())
            size = f"{report.tokens} tokens, {nbytes / MIB:.1f} MiB"
            log.debug(
                "Loaded %r from %s: %s, %s path, %s.", ask.request_id, source.address, size, path, times
            )

    def _log_link(self, source: RemoteSource, cost: wire.LinkCost, path: TransferPath) -> None:
        self._logged.add(source)
        gbps, floor_gbps = cost.bytes_per_s * 8 / 1e9, self._context.settings.min_bandwidth_gbps
        descriptor_us = cost.descriptor_s * 1e6
        found = f"{path} path, {gbps:.3g} Gbit/s for each worker, {descriptor_us:.1f} us a descriptor"
        if cost.through_host:
            log.warning(
                "KV from %s goes through pinned host memory, since writes between the GPUs are slower. "
                "That means no GPUDirect or peer access: run `nixl-connector doctor --peer %s`.",
                source.address,
                source.address,
            )
        if gbps >= floor_gbps:
            log.info("Paired with %s: %s.", source.address, found)
        else:
            remedy = f"UCX may have fallen back to TCP: run `nixl-connector doctor --peer {source.address}`"
            log.warning(
                "Slow link to %s: %s, below min_bandwidth_gbps %g. %s.",
                source.address,
                found,
                floor_gbps,
                remedy,
            )


def _phases(ask: Ask, now: float) -> dict[str, tuple[float, float]]:
    load = ask.load
    if load is None or load.first_grant_at is None:
        return {"queue": (ask.asked_at, now)}
    return {
        "queue": (ask.asked_at, load.first_grant_at),
        "wire": (load.first_grant_at, now),
        "exposed": (max(load.started_at, ask.complete_at or now), now),
    }
