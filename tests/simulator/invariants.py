"""What must hold after every step, and what must be left at the end: nothing.

The fakes check the rest where it happens: "never wrong" in the forward pass, "one writer" as bytes land, and
"one result" as vLLM hears of a load.
"""

from nixl_connector.handoff.control.asks import AskPhase
from nixl_connector.handoff.control.grants import MAX_CACHE_SHARE, MAX_SLOTS


class Violation(AssertionError):
    pass


def require(condition, invariant, detail):
    if not condition:
        raise Violation(f"{invariant}: {detail}")


def check_scheduler(scheduler):
    pinned = sum(map(len, scheduler.core.saves.pinned.values())) + sum(
        map(len, scheduler.core.recvs.quarantine.values())
    )
    require(pinned == sum(scheduler.cache.pins.values()), "pins conserved", "a pin has no owner")


def check_controller(controller):
    if len(controller.as_source.targets):
        _check_source(controller.as_source)
    if len(controller.as_target.sources):
        _check_target(controller.as_target, controller.context.info.ranks[0])


def _check_source(as_source):
    leases = writes = bound = 0
    for target in as_source.targets:
        leases += len(target.leases)
        writes += target.writes
    for lease in as_source.leases.values():
        writes -= lease.writes
        if (hold := lease.hold) is not None:
            bound += 1
            require(as_source.holds.get(hold.id) is hold, "never stranded", "a lease outlived its hold")
    for hold in as_source.holds:
        bound -= len(hold.leases)
    require(
        leases == len(as_source.leases) and not writes and not bound, "conserved", "the leases do not add up"
    )


def _check_target(as_target, info):
    most_bytes = max(sum(info.geometry.region_bytes) * MAX_CACHE_SHARE, info.slot_bytes)
    claims = direct_bytes = 0
    slots = []
    for ask in as_target.asks.values():
        for transfer in ask.transfers.values():
            claims += 1
            direct_bytes += transfer.part.nbytes * transfer.direct
            if transfer.slot:
                slots.append((transfer.rank, transfer.slot))
    for source in as_target.sources:
        claims -= source.claims
        for rank, nbytes in source.direct_bytes.items():
            direct_bytes -= nbytes
            require(
                nbytes <= most_bytes and source.slots[rank] <= MAX_SLOTS, "bounded", "a peer has too much"
            )
    grants = as_target.grants
    for ask in map(as_target.asks.get, grants._quarantined):
        require(ask and ask.phase is AskPhase.ENDED, "conserved", "a quarantine has no ended ask")
    require(len(set(slots)) == len(slots), "one writer", "a slot is granted twice")
    require(
        not claims and not direct_bytes and len(slots) * info.slot_bytes == grants.granted_slot_bytes,
        "conserved",
        "the grants do not add up",
    )


def hand_off_leftovers(engine):
    """The names of the tables that still hold something of a request."""
    controller, scheduler = engine.control_thread.controller, engine.scheduler
    saves, recvs = scheduler.core.saves, scheduler.core.recvs
    tables = {
        "save set": saves.requests or saves.pinned,
        "recv set": recvs.requests or recvs.is_active or recvs.awaiting_peers,
        "quarantine": recvs.quarantine,
        "blocks": engine.cache.used_blocks,
        "holds": list(controller.as_source.holds),
        "count of held blocks": controller.as_source.holds.block_count,
        "arrivals": len(controller.context.arrivals),
        "leases": controller.as_source.leases,
        "asks": controller.as_target.asks,
        "slots": controller.as_target.grants.granted_slot_bytes,
    }
    return [f"{engine.name}'s {name}" for name, content in tables.items() if content]


def peer_leftovers(engine):
    controller = engine.control_thread.controller
    tables = {
        "targets": len(controller.as_source.targets),
        "sources": len(controller.as_target.sources),
        "connections": engine.control_thread.dials,
        "NIXL peers": any(worker.targets or worker.sources for worker in engine.workers),
    }
    return [f"{engine.name}'s {name}" for name, content in tables.items() if content]
