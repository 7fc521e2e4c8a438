"""What must hold after every step, and what must be left at the end: nothing.

The fakes check the rest where it happens: "never wrong" in the forward pass, "one writer" as bytes land, and
"one report" as vLLM hears of a load.
"""

from nixl_connector.handoff.control.asks import AskPhase
from nixl_connector.handoff.control.grants import MAX_CACHE_SHARE, MAX_SLOTS


class Violation(AssertionError):
    pass


def require(condition, invariant, detail):
    if not condition:
        raise Violation(f"{invariant}: {detail}")


def check_scheduler(scheduler):
    pinned = sum(map(len, scheduler.saves.pinned.values())) + sum(
        map(len, scheduler.recvs.quarantine.values())
    )
    require(pinned == sum(scheduler.cache.pins), "pins conserved", "a pin has no owner")


def check_node(node):
    if len(node.sender.targets):
        _check_sender(node.sender)
    if len(node.receiver.sources):
        _check_receiver(node.receiver, node.context.card.ranks[0])


def _check_sender(sender):
    leases = writes = bound = 0
    for target in sender.targets:
        leases += len(target.leases)
        writes += target.writes
    for lease in sender.leases.values():
        writes -= lease.writes
        if (hold := lease.hold) is not None:
            bound += 1
            require(sender.holds.get(hold.id) is hold, "never stranded", "a lease outlived its hold")
    for hold in sender.holds:
        bound -= len(hold.leases)
    require(
        leases == len(sender.leases) and not writes and not bound, "conserved", "the leases do not add up"
    )


def _check_receiver(receiver, card):
    most_bytes = max(sum(card.geometry.region_bytes) * MAX_CACHE_SHARE, card.slot_bytes)
    claims = exposed = direct_bytes = 0
    slots = []
    for ask in receiver.asks.values():
        exposed += ask.exposed_blocks
        require(ask.phase is AskPhase.ENDED or not ask.exposed_blocks, "conserved", "an open ask is exposed")
        for flight in ask.flights.values():
            claims += 1
            direct_bytes += flight.part.nbytes * flight.direct
            if flight.slot:
                slots.append((flight.rank, flight.slot))
    for source in receiver.sources:
        claims -= source.claims
        for rank, nbytes in source.direct_bytes.items():
            direct_bytes -= nbytes
            require(
                nbytes <= most_bytes and source.slots[rank] <= MAX_SLOTS, "bounded", "a peer has too much"
            )
    landing = receiver.landing
    require(len(set(slots)) == len(slots), "one writer", "a slot is granted twice")
    require(
        not claims
        and not direct_bytes
        and exposed == landing.quarantined_blocks
        and len(slots) * card.slot_bytes == landing.granted_slot_bytes,
        "conserved",
        "the grants do not add up",
    )


def hand_off_leftovers(engine):
    """The names of the tables that still hold something of a request."""
    node, scheduler = engine.hub.node, engine.scheduler
    saves, recvs = scheduler.saves, scheduler.recvs
    tables = {
        "save set": saves.requests or saves.pinned,
        "recv set": recvs.requests or recvs.is_active,
        "quarantine": recvs.quarantine,
        "blocks": any(engine.cache.users),
        "holds": list(node.sender.holds),
        "leases": node.sender.leases,
        "asks": node.receiver.asks,
        "slots": node.receiver.landing.granted_slot_bytes,
    }
    return [f"{engine.name}'s {name}" for name, content in tables.items() if content]


def peer_leftovers(engine):
    node = engine.hub.node
    tables = {
        "targets": len(node.sender.targets),
        "sources": len(node.receiver.sources),
        "connections": engine.hub.dials,
        "NIXL peers": any(worker.targets or worker.sources for worker in engine.workers),
    }
    return [f"{engine.name}'s {name}" for name, content in tables.items() if content]
