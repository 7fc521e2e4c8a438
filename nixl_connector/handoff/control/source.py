"""The source's side of a hand-off: it leases holds to asks, has grants written, and vouches for them.

To vouch is to send `Written`, and the source does so only if the lease is still bound when the last worker
reports its share done. The scheduler revokes a hold before it frees the blocks, and the control thread
takes the scheduler's commands before any report. So a write that might have read reused blocks is never
vouched for, and revoking a hold need not wait for anyone. A hold of the prefix cache has no pins to revoke,
so its blocks' stamps are checked at that moment instead.
"""

import itertools
from collections import Counter

from nixl_connector.fallbacks import Reason, Warnings
from nixl_connector.handoff import commands, orders, wire
from nixl_connector.handoff.control.awaited import AwaitedLegs
from nixl_connector.handoff.control.context import RETRY_S, SILENCE_S, Context, travelling_groups
from nixl_connector.handoff.control.holds import Hold, HoldPhase, Holds
from nixl_connector.handoff.control.leases import Lease, LeasePhase
from nixl_connector.handoff.control.prefix_index import PrefixIndex
from nixl_connector.handoff.control.remote_targets import RemoteTarget, RemoteTargets, TargetPhase
from nixl_connector.handoff.control.served_prefixes import ServedPrefixes
from nixl_connector.handoff.control.shares import ShortWindow, shares_of
from nixl_connector.handoff.control.timers import Timers
from nixl_connector.handoff.names import alias_of, name_of, text_digest
from nixl_connector.metrics import Metric

# How long an early ask waits for a hold of its own, before it makes do with what another request of the
# same prompt has left.
OWN_HOLD_S = 2.0


class Source:
    def __init__(self, context: Context, index: PrefixIndex) -> None:
        self._context = context
        causal = all(rank.geometry.causal for rank in context.info.ranks)
        self.holds = Holds(travelling_groups(context.info), context.lookahead_tokens, causal=causal)
        self.targets = RemoteTargets(context)
        self.prefixes = ServedPrefixes(context, index)
        self.leases: dict[int, Lease] = {}
        self._awaited = AwaitedLegs(context.arrivals, context.settings.kv_arrival_timeout)
        self._timers: Timers[int] = Timers()  # When to look at each lease next.
        self._ranks_by_layer = Counter(
            layer for rank in context.info.ranks for layer in {field.layer for field in rank.geometry.fields}
        )
        self._warnings = Warnings()
        # Far from the numbers of any earlier engine at this address, whose grants may still be on their way.
        self._lease_numbers = itertools.count(int(context.info.engine[:12], 16) << 12)

    # The scheduler's commands.

    def add_hold(self, command: commands.AddHold, now: float) -> None:
        prompt = command.prompt
        names, text = filter(None, (alias_of(prompt), name_of(prompt))), b""
        if prompt.media:
            text = text_digest(prompt)
        hold = Hold(command.hold, tuple(names), command.tokens, command.shared_id, text, len(prompt.media))
        self.holds.add(hold)
        awaiting = (lease for name in hold.names for lease in self._awaited.under(name.digest))
        if lease := next((lease for lease in awaiting if hold.may_be_for(lease.announce.shared_id)), None):
            self._awaited.note_leg(lease, now)
            self._bind(lease, hold, now)

    def reject_leg(self, command: commands.RejectLeg, now: float) -> None:
        self._awaited.note_rejection(command.shared_id)
        for lease in list(self._awaited.under(command.shared_id)):
            self._fail(lease, Reason.REJECTED, now)

    def save_blocks(self, command: commands.SaveBlocks, now: float) -> None:
        if (hold := self.holds.get(command.hold)) is not None:
            self.holds.add_blocks(hold, command)
            self._answer_all(hold, now)

    def save_fence_passed(self, command: commands.SaveBlocks, now: float) -> None:
        """Every worker has computed the blocks, so they may be granted."""
        if (hold := self.holds.get(command.hold)) is not None:
            hold.make_ready(command.tokens)
            self._answer_all(hold, now)

    def layers_passed(self, command: commands.SaveBlocks, layers: tuple[str, ...], now: float) -> None:
        """One worker has computed these layers of the blocks."""
        if (hold := self.holds.get(command.hold)) is None:
            return
        for chunk in hold.chunks:
            is_news = chunk.tokens == command.tokens and chunk.pass_layers(layers, self._ranks_by_layer)
            if is_news and chunk is hold.chunks[0]:
                self._answer_all(hold, now)

    def layers_rewritten(self, command: commands.SaveBlocks, now: float) -> None:
        if (hold := self.holds.get(command.hold)) is not None and not hold.is_rewritten:
            hold.note_rewritten()
            self._answer_all(hold, now)

    def keep_hold(self, command: commands.KeepHold, now: float) -> None:
        if (hold := self.holds.get(command.hold)) is not None:
            hold.keep(command.keep_s, now, is_optional=command.is_optional)
            self.holds.refile(hold)
            if hold.shared_id:
                self.targets.note_stock_ticket(now)

    def revoke_hold(self, command: commands.RevokeHold) -> None:
        if (hold := self.holds.get(command.hold)) is not None:
            self._release(hold, command.reason)

    def evict_holds(self, command: commands.EvictHolds, now: float) -> None:
        """Release holds that nobody is waiting for, oldest first, once their grace period is over."""
        if now < self.targets.about_to_ask_until:
            return
        kept_by = now - self._context.settings.kv_grace_period
        while self.holds.block_count > command.down_to_blocks and (hold := self.holds.take_spare(kept_by)):
            # A kept conversation goes even while it is leased, unless it is being read. Otherwise two engines
            # could each be full of holds for requests that queue on the other, and neither would move.
            if all(self.leases[number].last_grant < 0 for number in hold.leases):
                self._context.stats.add(Metric.EVICTED)
                self._release(hold, Reason.EVICTED)

    def stop_serving(self, now: float) -> None:
        for number in list(self.prefixes.by_lease):
            self._fail(self.leases[number], Reason.RESET, now)

    def abandon(self, hold_id: str) -> None:
        """A command for this hold has raised."""
        if (hold := self.holds.get(hold_id)) is not None:
            self._release(hold, Reason.INTERNAL)
        else:
            self._context.io.emit(commands.HoldReleased(hold_id, Reason.INTERNAL))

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
                case wire.LookUp():
                    self.targets.tell(target, self.prefixes.answer(target, message))
                case wire.Renew():
                    self._renew(target, message, now)
                case wire.Grant() | wire.Claim():
                    self._grant(target, message, now)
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
        self._timers.start(lease.number, now + RETRY_S)
        if not announce.links:
            self.targets.note_ask(target, is_early=not announce.hold)
        self._find_hold(lease, now)
        if lease.phase is LeasePhase.AWAITING:
            self._awaited.add(lease)
            self._answer(lease, now)

    def _find_hold(self, lease: Lease, now: float) -> None:
        """Bind the lease to a hold of its name, or else to the ticket's hold, which may share a prefix.

        It stays unbound if its prefill leg may still come.
        """
        announce = lease.announce
        if announce.links:
            self._bind_to_prefix(lease, now)
            return
        named, ticketed = self.holds.named(announce.names), self.holds.get(announce.hold)
        usable = [hold for hold in named if hold.may_be_of(announce.weights)]
        why_absent = self.holds.why_absent(announce.hold, announce.names)
        # Identical prompts each take a hold of their own where there is one, so that none is left over.
        if unleased := [hold for hold in usable if not hold.leases and hold.may_be_for(announce.shared_id)]:
            self._bind(lease, max(unleased, key=lambda hold: (hold is ticketed, hold.ready_tokens)), now)
        elif self._awaited.is_rejected(lease):
            self._fail(lease, Reason.REJECTED, now)
        elif not named and self.holds.has_more_media(announce.text, announce.media):
            self._refuse_bare_placeholders(lease, now)
        elif self._awaited.may_still_come(lease, now, OWN_HOLD_S):
            return
        elif named:
            self._bind(lease, (usable or named)[0], now)
        elif ticketed and (
            why_absent is None or self.holds.supply(ticketed, announce.names, announce.tokens)
        ):
            self._bind(lease, ticketed, now)
        elif why_absent is not None:
            if why_absent is Reason.EXPIRED:
                self._context.stats.add(Metric.LATE)
            self._fail(lease, why_absent, now)
        elif not self._awaited.may_still_come(lease, now):
            self._fail(lease, Reason.UNKNOWN if announce.hold else Reason.NOT_ARRIVED, now)

    def _bind_to_prefix(self, lease: Lease, now: float) -> None:
        found = self.prefixes.hold(lease.number, lease.target, lease.announce)
        if isinstance(found, Reason):
            self._fail(lease, found, now)
        else:
            lease.bind(found, found.tokens)
            self._answer(lease, now)

    def _refuse_bare_placeholders(self, lease: Lease, now: float) -> None:
        """The target would compute them as text, and answer wrongly. An early ticket cannot tell it that.

        The hold stays, since this may be only the ask that the target makes ahead of its scheduler.
        """
        announce, detail = lease.announce, "it came without its media"
        miss = wire.Miss(lease.target.session, announce.ask, Reason.MISMATCH, detail, lacks_media=True)
        self.targets.tell(lease.target, miss)
        self._end(lease, now)

    def _bind(self, lease: Lease, hold: Hold, now: float) -> None:
        self._awaited.remove(lease)
        lease.bind(hold, self.holds.supply(hold, lease.announce.names, lease.announce.tokens))
        self.holds.refile(hold)
        if lease.tokens:
            self._answer(lease, now)
        else:
            self._fail(lease, Reason.MISMATCH, now)

    def _renew(self, target: RemoteTarget, renew: wire.Renew, now: float) -> None:
        asks = renew.asks
        if renew.open_asks is not None:
            target.renew(now)
            if len(target.leases) > renew.open_asks:  # A `Close` was lost. A status brings another.
                asks = tuple(dict.fromkeys((*asks, *target.leases)))
        for ask in asks:
            if (lease := self._lease(target, ask)) is not None:
                lease.renew(now)
                self._answer(lease, now)
            else:
                self.targets.tell(target, wire.Miss(target.session, ask, Reason.UNKNOWN))
        self.targets.tell(target, wire.Alive(target.session, self._context.pulse.step_s(now)))

    def _grant(self, target: RemoteTarget, grant: wire.Grant | wire.Claim, now: float) -> None:
        lease = self._lease(target, grant.ask)
        if lease is None or lease.number != grant.lease or lease.hold is None:
            self.targets.tell(target, wire.Miss(target.session, grant.ask, Reason.UNKNOWN))
        elif grant.number <= lease.last_grant:
            self._context.stats.add(Metric.DROPPED, label="repeated")
        elif target.writes >= wire.MAX_GRANTS:
            self._fail(lease, Reason.OVERLOADED, now)
        elif self.prefixes.is_evicted(lease.number):
            self._fail(lease, Reason.EVICTED, now)
        else:
            try:
                shares = shares_of(lease, lease.hold, grant)
            except ValueError as error:
                # A prefix hit has only the window's own blocks. That is no fault of the request or the pair.
                is_after_hit = isinstance(error, ShortWindow) and lease.hold.hit_tokens
                self._fail(lease, Reason.NOT_HELD if is_after_hit else Reason.INCOMPATIBLE, now, str(error))
                return
            lease.begin_write(grant.number, shares, now)
            for rank, share in shares.items():
                self._context.io.order(rank, share)

    def _close(self, target: RemoteTarget, close: wire.Close, now: float) -> None:
        if (lease := self._lease(target, close.ask)) is None:
            if not close.is_settled:
                self.targets.tell(target, wire.Closed(target.session, close.ask))
            return
        if close.is_settled:
            lease.settle()
        gives_up_waiting = lease.phase is LeasePhase.AWAITING and not close.keep
        self._end(lease, now, close=close)
        # It may have passed over its own hold for being of other weights, and no other ask will come for it.
        named = self.holds.named(lease.announce.names) if gives_up_waiting else []
        own = (hold for hold in named if hold.is_unleased and hold.may_be_for(lease.announce.shared_id))
        if (left := next(own, None)) is not None:
            self._release(left, Reason.UNKNOWN)

    # The workers' reports, and time.

    def share_written(self, rank: int, report: orders.ShareWritten, now: float) -> None:
        target = self.targets.get(report.session)
        assert target is not None, "a target is kept while it has writes"
        lease = self.leases[target.leases[report.ask]]
        share, is_spoiled = lease.writes[report.grant].shares[rank], report.receipt and report.receipt.spoiled
        if is_spoiled and share.relayed is not None and lease.phase is LeasePhase.BOUND:
            self._context.io.order(rank, share)  # That target would take the receipt for a vouch.
            return
        write = lease.end_share(rank, report)
        if report.broken:
            target.note_broken_write(now)
            self._dismiss(target, Reason.TRANSPORT, now, report.error)
        elif lease.phase is LeasePhase.ENDED:
            self._drop_if_quiet(lease)
        elif report.receipt is None:
            self._fail(lease, Reason.INTERNAL, now, report.error)
        elif write is not None and self.prefixes.is_evicted(lease.number):
            self._fail(lease, Reason.EVICTED, now)
        elif write is not None:
            self.targets.tell(target, wire.Written(target.session, report.ask, report.grant, write.receipt))
            assert lease.hold is not None
            lease.hold.note_read()
            if lease.announce.links and not write.receipt.spoiled:
                self._context.stats.add(Metric.PREFIX_SERVED, write.tokens)

    def tick(self, now: float) -> None:
        settings = self._context.settings
        self.targets.tick(now)
        for target in self.targets:
            if target.renewed_at is not None and now >= target.renewed_at + settings.kv_lease_duration:
                self._lapse(target, now)
        for lease in map(self.leases.__getitem__, self._timers.due(now, RETRY_S)):
            expires_at = lease.renewed_at + settings.kv_lease_duration
            if lease.phase is LeasePhase.AWAITING:
                self._find_hold(lease, now)
            elif lease.target.renewed_at is not None:
                self._timers.cancel(lease.number)  # Until `_lapse`.
            elif now < expires_at:
                self._timers.start(lease.number, expires_at)
            else:
                self._context.stats.add(Metric.EXPIRED)
                self._fail(lease, Reason.EXPIRED, now)
        for hold in self.holds.expired(now):
            self._expire(hold, now)
        for target in self.targets:
            if now >= target.heard_at + max(SILENCE_S, settings.kv_lease_duration):
                self._dismiss(target, Reason.PEER_LOST, now)
            if target.phase is TargetPhase.ENDING and not target.leases and now >= target.quiet_at:
                self.targets.forget(target)

    def _lapse(self, target: RemoteTarget, now: float) -> None:
        """The target has stopped renewing its leases as one, so each has its own deadline again."""
        target.lapse()
        for number in target.leases.values():
            if self.leases[number].phase is LeasePhase.BOUND:
                self._timers.start(number, now)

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
        step_s = self._context.pulse.step_s(now)
        answer: wire.Status | wire.Miss
        if lease.phase is LeasePhase.ENDED:
            answer = wire.Miss(session, ask, Reason.UNKNOWN)
        elif hold is None or hold.phase is HoldPhase.QUEUED:
            stage = wire.Stage.AWAITED if hold is None else wire.Stage.QUEUED
            answer = wire.Status(session, ask, lease.number, stage, step_s=step_s)
        elif wanted not in (None, hold.weights):
            self._fail(lease, Reason.WEIGHTS, now, f"the KV is of {hold.weights!r}, not {wanted!r}")
            return
        else:
            has_layers = hold.chunks and lease.target.version > 1 and not hold.is_rewritten
            answer = wire.Status(
                session,
                ask,
                lease.number,
                wire.Stage.ADMITTED,
                tokens=lease.tokens,
                ready_tokens=hold.ready_tokens,
                weights=hold.weights,
                hit_tokens=hold.hit_tokens,
                step_s=step_s,
                ready_layers=hold.chunks[0].ready_layers if has_layers else frozenset(),
                next_tokens=hold.chunks[0].tokens if has_layers else 0,
                is_rewritten=hold.is_rewritten,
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
        self, lease: Lease, now: float, *, reason: Reason = Reason.UNKNOWN, close: wire.Close | None = None
    ) -> None:
        hold = lease.hold
        self._unbind(lease)
        if hold is None or lease.announce.links:  # A hold of the prefix cache was this lease's alone.
            return
        if not hold.leases:
            if close is not None and close.keep:
                hold.await_next_ask(self._context.settings.kv_lease_duration, now, evictable=close.evictable)
            elif hold.is_called(lease.announce.names):
                self._release(hold, reason)
                return
            else:
                hold.linger(now)
        self.holds.refile(hold)

    def _unbind(self, lease: Lease) -> None:
        if lease.writes and lease.phase is LeasePhase.BOUND:
            self._context.order_all(orders.CancelWrites(lease.target.session, lease.number))
        self._awaited.remove(lease)
        self._timers.cancel(lease.number)
        self.prefixes.end(lease.number)
        lease.end()
        self._drop_if_quiet(lease)

    def _drop_if_quiet(self, lease: Lease) -> None:
        if lease.writes:
            return
        target = lease.target
        del self.leases[lease.number]
        target.remove_lease(lease.announce.ask)
        # A target whose session is ending learns the same from `UnknownSession`.
        if lease.awaits_closed and target.phase is TargetPhase.OPEN:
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
        self._context.io.emit(commands.HoldReleased(hold.id, reason, hold.was_read))
