"""What must hold after every step, and what must be left at the end: nothing.

The fakes check the rest where it happens: "never wrong" in the forward pass, "one writer" as bytes land, and
"one result" as vLLM hears of a load.
"""

from nixl_connector.handoff.control.asks import AskPhase
from nixl_connector.handoff.control.grants import MAX_OPEN_GRANTS
from nixl_connector.handoff.data.windows import MAX_CACHE_SHARE, MAX_SLOTS


class Violation(AssertionError):
    pass


def require(condition, invariant, detail):
    if not condition:
        raise Violation(f"{invariant}: {detail}")


class OpenRecvs(set):
    """Watches the recv set as the traces do, which keep a span for each recv until they hear of its end."""

    recv_began = set.add

    def recv_ended(self, recv, *, is_loaded):
        require(recv in self, "one result", "a watcher heard twice of a recv's end")
        self.remove(recv)


def check_scheduler(scheduler):
    pinned = sum(map(len, scheduler.core.saves.pinned.values())) + sum(
        map(len, scheduler.core.recvs.quarantine.values())
    )
    require(pinned == sum(scheduler.cache.pins.values()), "pins conserved", "a pin has no owner")


def check_controller(controller):
    if len(controller.as_source.targets):
        _check_source(controller.as_source)
    if len(controller.as_target.sources):
        _check_target(controller.as_target)


def _check_source(as_source):
    leases = writes = bound = 0
    served = set()
    for target in as_source.targets:
        leases += len(target.leases)
        writes += target.writes
    for lease in as_source.leases.values():
        writes -= len(lease.writes)
        if lease.hold is not None and lease.announce.links:
            served.add(lease.number)
        elif (hold := lease.hold) is not None:
            bound += 1
            require(as_source.holds.get(hold.id) is hold, "never stranded", "a lease outlived its hold")
    require(served == as_source.prefixes.by_lease.keys(), "conserved", "the served prefixes do not add up")
    for hold in as_source.holds:
        bound -= len(hold.leases)
    require(
        leases == len(as_source.leases) and not writes and not bound, "conserved", "the leases do not add up"
    )


def check_index(engine):
    index = engine.control_thread.controller.index
    by_link = [entry for entries in index._by_link.values() for entry in entries.values()]
    is_one_to_one = len(by_link) == len(index) and all(index._by_block[e.block] is e for e in by_link)
    require(is_one_to_one, "bounded", "the prefix index has other than one entry for a block")


def _check_target(as_target):
    for ask in as_target.asks.values():
        if (load := ask.load) is not None:
            require(len(load.grants) <= MAX_OPEN_GRANTS, "bounded", "a load has too many grants")
            require(
                ask.phase is AskPhase.ENDED or not load.quarantined,
                "conserved",
                "an open ask has a quarantine",
            )


def check_worker(worker):
    info, taken = worker.info, []
    most_bytes = max(sum(info.geometry.region_bytes) * MAX_CACHE_SHARE, info.slot_bytes)
    for feed in worker.loader.feeds.values():
        parts = [part for shares in feed.shares.values() for share in shares for part in share.parts.values()]
        held = [part.slots for part in parts if part.slots]
        counts = sum(part.cut.nbytes for part in parts if part.direct), sum(slots.count for slots in held)
        require(counts == (feed.direct_bytes, feed.slots), "conserved", "a source's memory does not add up")
        require(feed.direct_bytes <= most_bytes and feed.slots <= MAX_SLOTS, "bounded", "a peer has too much")
        taken += held
    taken += [piece.slots for link in worker.writer.links.values() for piece in link.pieces if piece.slots]
    numbers = [number for slots in taken for number in range(slots.first, slots.first + slots.count)]
    require(len(set(numbers)) == len(numbers), "one writer", "a slot has two uses")
    require(
        len(numbers) == worker.to_receive.in_use + worker.to_send.in_use, "conserved", "a slot has no owner"
    )


def hand_off_leftovers(engine):
    """The names of the tables that still hold something of a request."""
    controller, scheduler = engine.control_thread.controller, engine.scheduler
    saves, recvs = scheduler.core.saves, scheduler.core.recvs
    loads, reports = scheduler.core.prefix_loads, scheduler.core.prefix_reports
    look_ups = controller.as_target.look_ups
    tables = {
        "save set": saves.requests or saves.pinned,
        "recv set": recvs.requests or recvs.is_active or recvs.awaiting_peers,
        "watched recvs": scheduler.open_recvs,
        "quarantine": recvs.quarantine,
        "blocks": engine.cache.used_blocks,
        "holds": list(controller.as_source.holds),
        "count of held blocks": controller.as_source.holds.block_count,
        "arrivals": len(controller.context.arrivals),
        "leases": controller.as_source.leases,
        "served prefixes": controller.as_source.prefixes.by_lease,
        "look-ups": len(look_ups) or any(question.search for question in look_ups._questions.values()),
        "landed prefixes": recvs._landed_prefixes,
        "prefix loads": loads.awaiting_peers or loads.wishes or loads._ahead or loads._loads,
        "prefix reports": reports.requests or reports.prefilling or reports._computed or reports._computing,
        "fences": controller._fences,
        "asks": controller.as_target.asks,
        "slots": any(controller.slot_bytes_in_use.values())
        or any(worker.to_send.in_use or worker.to_receive.in_use for worker in engine.workers),
        "shares": any(worker.writer._busy or worker.loader._busy for worker in engine.workers),
        "count of quarantined blocks": any(worker.loader._quarantined for worker in engine.workers),
    }
    return [f"{engine.name}'s {name}" for name, content in tables.items() if content]


def peer_leftovers(engine):
    controller = engine.control_thread.controller
    tables = {
        "targets": len(controller.as_source.targets),
        "sources": len(controller.as_target.sources),
        "questions": controller.as_target.look_ups._questions,
        "lapses": controller.as_target.prefix_peers._lapses,
        "refusals": controller.as_target.prefix_peers._refusals,
        "connections": engine.control_thread.dials,
        "NIXL peers": any(worker.writer.links or worker.loader.feeds for worker in engine.workers),
    }
    return [f"{engine.name}'s {name}" for name, content in tables.items() if content]
