"""The source's side of a hand-off: it leases holds to asks, has claims written, and vouches for the writes.

To vouch is to send `Written`, and the source does so only if the lease is still bound when the worker
reports the write done. The scheduler revokes a hold before it frees the blocks, and the control thread
takes the scheduler's commands before any report. So a write that might have read reused blocks is never
vouched for, and revoking a hold need not wait for anyone.
"""

import itertools

from nixl_connector.fallbacks import Reason, Warnings
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control.context import SILENCE_S, Context, travelling_groups
from nixl_connector.handoff.control.holds import Hold, HoldPhase, Holds
from nixl_connector.handoff.control.leases import Lease, LeasePhase
from nixl_connector.handoff.control.remote_targets import RemoteTarget, RemoteTargets, TargetPhase
from nixl_connector.handoff.names import name_of
from nixl_connector.metrics import Metric


class Source:
    def __init__(self, context: Context) -> None:
        self._context = context
        causal = all(rank.geometry.causal for rank in context.info.ranks)
        self.holds = Holds(travelling_groups(context.info), context.lookahead_tokens, causal=causal)
        self.targets = RemoteTargets(context)
        self.leases: dict[int, Lease] = {}
        self._awaiting: dict[int, Lease] = {}
        self._warnings = Warnings()
        # Far from the numbers of any earlier engine at this address, whose claims may still be on their way.
        self._lease_numbers = itertools.count(int(context.info.engine[:12], 16) << 12)

    # The scheduler's commands.

    def add_hold(self, command: commands.AddHold, now: float) -> None:
        hold = Hold(command.hold, name_of(command.prompt), command.tokens)
        self.holds.add(hold)
        for lease in self._awaiting.values():
            if lease.announce.name.digest == hold.name.digest:
                self._bind(lease, hold, now)
                return

    def save_blocks(self, command: commands.SaveBlocks, now: float) -> None:
        if (hold := self.holds.get(command.hold)) is not None:
            hold.add_blocks(command)
            self._answer_all(hold, now)

    def save_fence_passed(self, command: commands.SaveBlocks, now: float) -> None:
        """Every worker has computed the blocks, so targets may claim them."""
        if (hold := self.holds.get(command.hold)) is not None:
            hold.make_ready(command.tokens)
            self._answer_all(hold, now)

    def keep_hold(self, command: commands.KeepHold, now: float) -> None:
        if (hold := self.holds.get(command.hold)) is not None:
            hold.keep(command.keep_s, now, is_optional=command.is_optional)

    def revoke_hold(self, command: commands.RevokeHold) -> None:
        if (hold := self.holds.get(command.hold)) is not None:
            self._release(hold, command.reason)

    def evict_holds(self, command: commands.EvictHolds, now: float) -> None:
        """Release holds that nobody is waiting for, oldest first, once their grace period is over."""
        excess_blocks = sum(hold.block_count for hold in self.holds) - command.down_to_blocks
        asked_by = now - self._context.settings.kv_grace_period
        spare = [hold for hold in self.holds if self._may_evict(hold) and hold.unleased_since <= asked_by]
        for hold in sorted(spare, key=lambda hold: (bool(hold.leases), hold.unleased_since)):
            if excess_blocks <= 0:
                break
            excess_blocks -= hold.block_count
            self._context.stats.add(Metric.EVICTED)
            self._release(hold, Reason.EVICTED)

    def _may_evict(self, hold: Hold) -> bool:
        # A kept conversation goes even while it is leased, unless it is being read. Otherwise two engines
        # could each be full of holds for requests that queue on the other, and neither would move.
        is_unread = all(self.leases[number].last_claim < 0 for number in hold.leases)
        return hold.is_unleased or (hold.is_optional and is_unread)

    # A target's messages.

    def receive(self, route: bytes, message: wire.FromTarget, now: float) -> None:
        if isinstance(message, wire.Hello):
            self.targets.greet(route, message, now)
        elif isinstance(message, wire.Inquiry):
            self.targets.describe(route, message, now)
        elif isinstance(message, wire.Decline):
            if (hold := self.holds.get(message.hold)) is not None and not hold.leases:
                self._release(hold, Reason.UNKNOWN)
        elif (target := self.targets.get(message.session)) is None:
            unknown = wire.UnknownSession(
                message.session, self._context.info.engine, next(self._lease_numbers)
            )
            self._context.io.to_target(route, unknown)
        elif target.phase is TargetPhase.OPEN:
            target.hear(route, now)
            match message:
                case wire.Announce():
                    self._announce(target, message, now)
                case wire.Renew():
                    self._renew(target, message, now)
                case wire.Claim():
                    self._claim(target, message, now)
                case wire.Close():
                    self._close(target, message, now)
                case wire.Bye():
                    self._dismiss(target, Reason.PEER_LOST, now)

    def _announce(self, target: RemoteTarget, announce: wire.Announce, now: float) -> None:
        if (known := self._lease(target, announce.ask)) is not None:
            self._answer(known, now)
            return
        if len(target.leases) >= wire.MAX_ASKS:
            self.targets.tell(target, wire.Miss(target.session, announce.ask, Reason.OVERLOADED))
            return
        lease = Lease(next(self._lease_numbers), target, announce, opened_at=now, renewed_at=now)
        self.leases[lease.number] = lease
        target.add_lease(announce.ask, lease.number)
        self._find_hold(lease, now, may_wait=not announce.hold)

    def _find_hold(self, lease: Lease, now: float, *, may_wait: bool) -> None:
        """Bind the lease to a hold of its name, or else to the ticket's hold, which may share a prefix."""
        named, ticketed = self.holds.named(lease.announce.name), self.holds.get(lease.announce.hold)
        # Identical prompts each take a hold of their own where there is one, so that none is left over.
        if unleased := [hold for hold in named if not hold.leases]:
            self._bind(lease, max(unleased, key=lambda hold: (hold is ticketed, hold.ready_tokens)), now)
        elif may_wait:
            self._awaiting[lease.number] = lease
            self._answer(lease, now)
        elif named:
            self._bind(lease, named[0], now)
        elif (withdrawn := self.holds.why_withdrawn(lease.announce.name)) is not None:
            self._fail(lease, withdrawn, now)
        elif ticketed is not None:
            self._bind(lease, ticketed, now)
        else:
            reason = self.holds.why_absent(lease.announce.hold)
            if reason is Reason.EXPIRED:
                self._context.stats.add(Metric.LATE)
            self._fail(lease, reason, now)

    def _bind(self, lease: Lease, hold: Hold, now: float) -> None:
        self._awaiting.pop(lease.number, None)
        lease.bind(hold, self.holds.supply(hold, lease.announce.name, lease.announce.tokens))
        if lease.tokens:
            self._answer(lease, now)
        else:
            self._fail(lease, Reason.MISMATCH, now)

    def _renew(self, target: RemoteTarget, renew: wire.Renew, now: float) -> None:
        self.targets.tell(target, wire.Alive(target.session))
        for ask in renew.asks:
            if (lease := self._lease(target, ask)) is not None:
                lease.renew(now)
                self._answer(lease, now)
            else:
                self.targets.tell(target, wire.Miss(target.session, ask, Reason.UNKNOWN))

    def _claim(self, target: RemoteTarget, claim: wire.Claim, now: float) -> None:
        lease = self._lease(target, claim.ask)
        if lease is None or lease.number != claim.lease or lease.hold is None:
            self.targets.tell(target, wire.Miss(target.session, claim.ask, Reason.UNKNOWN))
        elif claim.number <= lease.last_claim:
            self._context.stats.add(Metric.DROPPED, label="repeated")
        elif target.writes >= wire.MAX_CLAIMS:
            self._fail(lease, Reason.OVERLOADED, now)
        else:
            try:
                blocks = _claimed_blocks(lease, lease.hold, claim)
            except ValueError as error:
                self._fail(lease, Reason.INCOMPATIBLE, now, str(error))
                return
            lease.begin_write(claim, now)
            self._context.io.order(target.lanes[claim.lane].source_rank, orders.WritePart(claim, blocks))

    def _close(self, target: RemoteTarget, close: wire.Close, now: float) -> None:
        if (lease := self._lease(target, close.ask)) is not None:
            self._end(lease, now, keep_hold=close.keep)
        else:
            self.targets.tell(target, wire.Closed(target.session, close.ask))

    # The workers' reports, and time.

    def write_finished(self, report: orders.WriteFinished, now: float) -> None:
        target = self.targets.get(report.session)
        assert target is not None, "a target is kept while it has writes"
        lease = self.leases[target.leases[report.ask]]
        lease.end_write()
        if report.broken:
            target.note_broken_write(now)
            self._dismiss(target, Reason.TRANSPORT, now, report.error)
        elif lease.phase is LeasePhase.ENDED:
            self._drop_if_quiet(lease)
        elif report.receipt is None:
            self._fail(lease, Reason.INTERNAL, now, report.error)
        else:
            self.targets.tell(target, wire.Written(target.session, report.ask, report.number, report.receipt))

    def tick(self, now: float) -> None:
        settings = self._context.settings
        for lease in list(self.leases.values()):
            if lease.phase is LeasePhase.AWAITING and now >= lease.opened_at + settings.kv_grace_period:
                self._find_hold(lease, now, may_wait=False)
            elif lease.phase is LeasePhase.BOUND and now >= lease.renewed_at + settings.kv_lease_duration:
                self._context.stats.add(Metric.EXPIRED)
                self._fail(lease, Reason.EXPIRED, now)
        for hold in self.holds:
            if hold.is_unleased and now >= hold.expires_at:
                self._expire(hold, now)
        for target in self.targets:
            if now >= target.heard_at + max(SILENCE_S, settings.kv_lease_duration):
                self._dismiss(target, Reason.PEER_LOST, now)
            if target.phase is TargetPhase.ENDING and not target.leases and now >= target.quiet_at:
                self.targets.forget(target)

    # Leases and holds each end in one place.

    def _lease(self, target: RemoteTarget, ask: int) -> Lease | None:
        return self.leases[target.leases[ask]] if ask in target.leases else None

    def _answer_all(self, hold: Hold, now: float) -> None:
        for number in sorted(hold.leases):
            self._answer(self.leases[number], now)

    def _answer(self, lease: Lease, now: float) -> None:
        """Tell the target where its ask stands, or fail the lease if the KV is of other weights."""
        session, hold = lease.target.session, lease.hold
        ask, wanted = lease.announce.ask, lease.announce.weights
        answer: wire.Status | wire.Miss
        if lease.phase is LeasePhase.ENDED:
            answer = wire.Miss(session, ask, Reason.UNKNOWN)
        elif hold is None or hold.phase is HoldPhase.QUEUED:
            stage = wire.Stage.AWAITED if hold is None else wire.Stage.QUEUED
            answer = wire.Status(session, ask, lease.number, stage)
        elif wanted not in (None, hold.weights):
            self._fail(lease, Reason.WEIGHTS, now, f"the KV is of {hold.weights!r}, not {wanted!r}")
            return
        else:
            answer = wire.Status(
                session, ask, lease.number, wire.Stage.ADMITTED, lease.tokens, hold.ready_tokens, hold.weights
            )
        self.targets.tell(lease.target, answer)

    def _dismiss(self, target: RemoteTarget, reason: Reason, now: float, detail: str = "") -> None:
        target.end()
        for number in list(target.leases.values()):
            self._fail(self.leases[number], reason, now, detail)

    def _fail(self, lease: Lease, reason: Reason, now: float, detail: str = "") -> None:
        self._tell_miss(lease, reason, detail)
        self._end(lease, now, reason=reason)

    def _tell_miss(self, lease: Lease, reason: Reason, detail: str = "") -> None:
        if lease.phase is not LeasePhase.ENDED:
            miss = wire.Miss(lease.target.session, lease.announce.ask, reason, wire.clip(detail))
            self.targets.tell(lease.target, miss)

    def _end(
        self, lease: Lease, now: float, *, reason: Reason = Reason.UNKNOWN, keep_hold: bool = False
    ) -> None:
        hold = lease.hold
        self._unbind(lease)
        if hold is None or hold.leases:
            return
        if keep_hold:
            hold.await_next_ask(self._context.settings.kv_lease_duration, now)
        elif hold.name.digest == lease.announce.name.digest:
            self._release(hold, reason)
        else:
            hold.linger(now)

    def _unbind(self, lease: Lease) -> None:
        if lease.writes and lease.phase is LeasePhase.BOUND:
            self._context.order_all(orders.CancelWrites(lease.target.session, lease.number))
        lease.end()
        self._awaiting.pop(lease.number, None)
        self._drop_if_quiet(lease)

    def _drop_if_quiet(self, lease: Lease) -> None:
        if lease.writes:
            return
        target = lease.target
        del self.leases[lease.number]
        target.remove_lease(lease.announce.ask)
        # Only a target that has claimed has memory waiting for this. One whose session is ending learns
        # the same from `UnknownSession`.
        if lease.last_claim >= 0 and target.phase is TargetPhase.OPEN:
            self.targets.tell(target, wire.Closed(target.session, lease.announce.ask, lease.number))

    def _expire(self, hold: Hold, now: float) -> None:
        if not hold.presented:
            self._context.stats.add(Metric.EXPIRED)
            self._warnings.warn(
                Reason.EXPIRED, now, "No peer asked for a prompt's KV before its lease ran out"
            )
        self._release(hold, Reason.UNKNOWN if hold.presented else Reason.EXPIRED)

    def _release(self, hold: Hold, reason: Reason) -> None:
        for number in sorted(hold.leases):
            self._tell_miss(self.leases[number], reason)
            self._unbind(self.leases[number])
        self.holds.remove(hold, reason)
        self._context.io.emit(commands.HoldReleased(hold.id))


def _claimed_blocks(lease: Lease, hold: Hold, claim: wire.Claim) -> tuple[int, ...]:
    """The blocks to read for a claim. Raises ValueError unless its part is both on offer and computed."""
    if claim.lane >= len(lease.target.lanes):
        raise ValueError("the claim is for a lane that does not exist")
    part, lane = claim.part, lease.target.lanes[claim.lane]
    positions = lane.source_positions(part)
    final = hold.ready_tokens == hold.tokens or part.end_token <= hold.ready_tokens
    if not final or lane.floor(part.end_token - 1) >= lease.tokens:
        raise ValueError("the claim is for KV that is not on offer")
    if (blocks := commands.blocks_at(hold.tables.get(lane.source_group, []), positions)) is None:
        raise ValueError(
            f"the receiver needs token {part.first_token}, which has left the sender's attention window: "
            "--block-size or --disable-hybrid-kv-cache-manager differs"
        )
    return blocks
