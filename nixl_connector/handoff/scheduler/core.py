"""The scheduler core: what each event of a request's life does to the save set and the recv set.

It knows nothing of vLLM, so the connector, the model-less engine and the simulator all drive this one class.
It never waits: it posts commands to the control thread, and reads that thread's events when it is called.
"""

import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from nixl_connector.config import Settings
from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import commands
from nixl_connector.handoff.commands import Tables
from nixl_connector.handoff.layer_groups import count_groups
from nixl_connector.handoff.links import Links
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.offers import Leads
from nixl_connector.handoff.scheduler.pins import Pins
from nixl_connector.handoff.scheduler.prefix_loads import PrefixLoads
from nixl_connector.handoff.scheduler.prefix_reports import PrefixReports
from nixl_connector.handoff.scheduler.recv_set import LoadResult, RecvSet, RecvSpec
from nixl_connector.handoff.scheduler.save_set import Save, SaveSet
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.handoff.ticket import NO_HOLD, Ticket, read_ticket
from nixl_connector.layout.geometry import Group, Kind
from nixl_connector.metrics import Samples, Stats
from nixl_connector.trust import Address, Trust


class Control(Protocol):
    """The control thread, as the scheduler's thread sees it."""

    address: Address

    def post(self, command: commands.Command) -> None: ...

    def take_event(self) -> commands.Event | None: ...

    def writes(self) -> commands.Writes: ...

    def take_samples(self) -> Samples: ...


class CachedKV(Protocol):
    """The KV that the engine itself keeps track of, which a reset or a weight update must reach too."""

    def take_back_loads(self) -> int:
        """Free the blocks of each load whose request has not run yet. Returns how many had succeeded."""

    def outdate(self, adapter_name: str | None) -> list[str]:
        """Keep new requests from finding KV of the old weights. Returns the requests that have some."""

    def is_empty(self) -> bool: ...


class SaveFence(NamedTuple):
    """A step completes some blocks. They may be read once every worker has passed this fence."""

    fence: int
    cached: bool = False  # They were final before the step, and need not wait for its forward pass.
    layer_groups: int = 1  # If more, the workers also report that many groups of layers, as each is written.


class RecvFence(NamedTuple):
    """A load has got its blocks. They are written once every worker has passed this fence."""

    fence: int
    zero: tuple[tuple[int, int], ...] = ()  # (group, block) for pages that the load may fill only in part.


class Conversation(NamedTuple):
    """A finished request whose KV the next turn's prefill may want back."""

    prompt: Prompt  # With its output.
    computed_tokens: int
    in_flight_tokens: int  # Of those, the ones in steps that have not ended.
    tables: Callable[[int], Tables]
    adapter: int | None


class SchedulerCore:
    def __init__(
        self,
        control: Control,
        pins: Pins,
        *,
        groups: dict[int, Group],
        lookahead_tokens: int,
        settings: Settings,
        trust: Trust,
        weights: Weights,
        receives: bool = True,
        misses_fail: bool = False,
        new_hold_id: Callable[[], str] = lambda: secrets.token_hex(12),
        on_news: Callable[[str], None] = lambda request_id: None,
        on_release: Callable[[commands.HoldReleased], None] = lambda event: None,
    ) -> None:
        """Hold ids must be unguessable, since whoever knows one can end its hold."""
        self.control, self.weights, self.stats = control, weights, Stats()
        self.saves = SaveSet(pins, self._post, self.stats, groups, lookahead_tokens, new_hold_id)
        self.recvs = RecvSet(pins, self._post, self.stats, weights, on_news)
        self.prefix_loads = PrefixLoads(self.recvs, self._post, self.stats, weights, settings)
        self.prefix_reports = PrefixReports(groups, lookahead_tokens)
        self.is_recurrent = any(group.kind is Kind.STATE for group in groups.values())
        # Not handed over: the prompt's last token, which the target samples from, or a drafter's lookahead.
        self.kept_back_tokens = max(1, lookahead_tokens)
        self._groups, self._settings, self._trust = groups, settings, trust
        self._lookahead_tokens, self._on_release = lookahead_tokens, on_release
        self._receives, self._misses_fail = receives, misses_fail
        self.targets = commands.TargetsChanged()
        self._is_paused = False
        self._fence_numbers = itertools.count()
        # Both lists go into the next step's metadata.
        self._save_fences: list[SaveFence] = []
        self._recv_fences: list[RecvFence] = []
        self._unplaced_tokens: int | None = None  # Of a request that was looked up but has got no blocks.

    # A request arrives.

    def note_arrival(self, request_id: str, prompt: Prompt, params: Mapping[str, Any] | None) -> None:
        """A leg has reached the process. Any thread may call this. `params` are those of a decode leg."""
        tokens = len(prompt.token_ids) - self.kept_back_tokens
        ticket = self._trusted_ticket(params) if params and self._receives and tokens > 0 else None
        self._post(commands.Arrived(request_id, prompt, tokens, ticket))

    def look_ahead(self, request_id: str, prompt: Prompt, leads: Leads, adapter: int | None = None) -> None:
        """Have peers' answers ready by the time of `share`. Any thread may call this."""
        if (spec := self._prefix_spec(prompt, adapter)).tokens >= spec.least_tokens:
            self.prefix_loads.look_ahead(request_id, spec, leads)

    def leads(self, params: object, hints: tuple[Address, ...] = ()) -> Leads:
        ticket = self._trusted_ticket(params) if isinstance(params, Mapping) else None
        return Leads(hints, None if ticket is None else ticket.address)

    def accept(self, request_id: str) -> None:
        """The scheduler has that leg now. Call this after its `offer`, and before its `ask` or `decline`."""
        self._post(commands.Accepted(request_id))

    def reject(self, shared_id: str) -> None:
        """The API server has refused a prefill leg. Any thread may call this."""
        self._post(commands.RejectLeg(shared_id))

    def offer(self, request_id: str, prompt: Prompt, shared_id: str = "") -> int:
        """Put a prefill leg in the save set. Returns how many of its tokens the engine is to compute."""
        whole = len(prompt.token_ids)
        tokens = whole - self.kept_back_tokens
        # A recurrent state cannot be wound back, so the prefill stops where the hand-off ends.
        prefill_tokens = tokens if self.is_recurrent else whole
        if tokens <= 0 or self._must_cut_media(prompt):
            return whole
        self.saves.add(request_id, prompt, tokens, prefill_tokens, shared_id)
        return prefill_tokens

    def ask(
        self,
        request_id: str,
        prompt: Prompt,
        params: Mapping[str, Any],
        now: float,
        *,
        adapter: int | None = None,
        is_earlier_turn: bool = False,
        is_asleep: bool = False,
    ) -> bool:
        """Put a request with a ticket in the recv set. Returns False if it must fail, whatever the policy."""
        save = self.saves.requests.get(request_id)
        # A prefill that stops early must still be left something to compute.
        own_tokens = save.tokens if save is not None and self.is_recurrent else len(prompt.token_ids)
        spec = RecvSpec(
            prompt,
            tokens=own_tokens - self.kept_back_tokens,
            required=self._misses_fail and not is_earlier_turn,
            least_tokens=self._settings.least_optional_tokens if is_earlier_turn else 1,
            adapter=adapter,
            any_weights=self._settings.allow_stale_kv,
            is_earlier_turn=is_earlier_turn,
            links=self.links(prompt) if self._settings.share_prefixes else None,
        )
        miss = partial(self.recvs.add_missed, request_id, now=now)
        try:
            ticket = read_ticket(params)
        except BadInput as problem:
            miss(spec, Reason.BAD_TICKET, str(problem))
            return True
        miss = partial(miss, ticket=ticket)
        if is_earlier_turn and ticket.hold == NO_HOLD and self._settings.share_prefixes:
            return True  # The turn is in that engine's prefix cache, and the ticket is only a lead.
        if not is_earlier_turn and ticket.finds_media_missing(prompt):
            # Computing it here would read the placeholders as text, and answer wrongly.
            miss(replace(spec, required=True), Reason.MISMATCH, "it came without its media")
            self.decline(params)
            return False
        if not self._trust.may_dial(ticket.address, ticket.signature):
            miss(spec, Reason.UNTRUSTED, f"the ticket names {ticket.address}")
        elif not self._receives:
            miss(spec, Reason.WRONG_ROLE, "")
        elif is_asleep:
            miss(spec, Reason.RESET, "the engine is asleep")
        elif ticket.is_early and self._must_cut_media(prompt):
            miss(spec, Reason.NOT_HELD, "a recurrent state cannot stop inside the prompt's last media item")
        elif spec.tokens > 0:
            self.recvs.add(request_id, spec, ticket)
        return True

    def share(
        self,
        request_id: str,
        prompt: Prompt,
        leads: Leads | None,
        *,
        adapter: int | None = None,
        expects_hand_off: bool = False,
    ) -> None:
        """Serve the request's KV once it is cached. With `leads`, also let it load a prefix from a peer."""
        spec = self._prefix_spec(prompt, adapter)
        links = spec.links
        if leads is not None and spec.tokens >= spec.least_tokens:
            links = self.prefix_loads.add(request_id, spec, leads, expects_hand_off=expects_hand_off)
        assert links is not None
        self.prefix_reports.add(request_id, links)

    def links(self, prompt: Prompt) -> Links:
        return Links(prompt, self._lookahead_tokens)

    def _prefix_spec(self, prompt: Prompt, adapter: int | None) -> RecvSpec:
        # A recurrent model's prefill may stop early, and must still be left something to compute.
        tokens = len(prompt.token_ids) - self.kept_back_tokens * (2 if self.is_recurrent else 1)
        # A load brings only a window's own blocks, which might be too few to hand on.
        tokens -= self.targets.window_slack_tokens
        links = self.links(prompt)
        return RecvSpec(
            prompt,
            tokens=min(tokens, links.tokens),
            required=False,
            least_tokens=self._settings.least_optional_tokens,
            adapter=adapter,
            any_weights=self._settings.allow_stale_kv,
            links=links,
        )

    def decline(self, params: Mapping[str, Any]) -> None:
        """Tell the source that a ticket's request will never run, so that it can release the hold."""
        if (ticket := self._trusted_ticket(params)) is not None:
            self._post(commands.DeclineTicket(ticket))

    def _trusted_ticket(self, params: Mapping[str, Any]) -> Ticket | None:
        with suppress(BadInput):
            ticket = read_ticket(params)
            if self._trust.may_dial(ticket.address, ticket.signature):
                return ticket
        return None

    def _must_cut_media(self, prompt: Prompt) -> bool:
        tokens = len(prompt.token_ids) - self.kept_back_tokens
        return self.is_recurrent and any(item.first_token + item.tokens > tokens for item in prompt.media)

    # A step is scheduled.

    def match(self, request_id: str, tokens: int, local_tokens: int, now: float) -> int | None:
        """How many of a waiting request's tokens to load after its local hit. None if not known yet."""
        self.take_events(now)
        external_tokens = self.recvs.match(request_id, local_tokens)
        if external_tokens == 0 and self.recvs.is_left_to_compute(request_id):
            external_tokens = self.prefix_loads.match(request_id, local_tokens)
        self._unplaced_tokens = None if external_tokens is None else tokens - local_tokens
        return external_tokens

    def compute_here(self, request_id: str) -> None:
        """The request has got blocks, and loads nothing into them."""
        self._unplaced_tokens = None
        self.recvs.remove(request_id)
        self.prefix_loads.note_running(request_id)
        self.prefix_reports.start(request_id)

    def load(
        self,
        request_id: str,
        tokens: int,
        tables: Tables,
        starts: dict[int, int],
        *,
        zero: tuple[tuple[int, int], ...] = (),
        idle: bool = False,
    ) -> None:
        """The request has got blocks for the tokens that `match` promised.

        With `idle`, no work that is queued on the workers can touch them, so the load waits for no step.
        """
        self._unplaced_tokens = None
        fence = None if idle and not zero else next(self._fence_numbers)
        if self.recvs.load(request_id, tokens, tables, starts, fence) and fence is not None:
            self._recv_fences.append(RecvFence(fence, zero))

    def save(
        self,
        request_id: str,
        computed_tokens: int,
        tables: Callable[[int], Tables],
        adapter: int | None = None,
        *,
        cached: bool = False,
        hit_tokens: int = 0,
        by_layer: bool = True,
    ) -> None:
        """Save the blocks that are final once `computed_tokens` are. With `cached`, they are a prefix hit."""
        fence, weights = next(self._fence_numbers), self.weights.of(request_id, adapter)
        if tokens := self.saves.save(request_id, computed_tokens, tables, weights, fence, hit_tokens):
            save = self.saves.requests[request_id]
            # While most of another such chunk is left to compute, that hides this one's transfer anyway.
            is_exposed = by_layer and not cached and save.tokens - save.saved_tokens < tokens * 3 // 4
            groups = count_groups(tokens * self.targets.token_wire_s) if is_exposed else 1
            self._save_fences.append(SaveFence(fence, cached, groups))

    def is_worth_serving(self, request_id: str) -> bool:
        """False for KV that several sets of weights went into, unless peers may use stale KV."""
        return request_id not in self.weights.outdated or self._settings.allow_stale_kv

    def preempted(self, request_ids: Iterable[str]) -> bool:
        """These requests have lost their blocks. Returns whether that unpins any."""
        return sum(map(self.saves.restart, request_ids)) > 0

    def wait_for_room(self, preempted: Iterable[str], now: float) -> bool:
        """A running request lacks a block. Returns whether to wait for one, rather than preempt another."""
        self.saves.make_room(1)
        # Preempting a request frees none of its saved blocks until they are unpinned here.
        return self.preempted(preempted) or self.saves.may_make_room(now)

    def end_step(self, free_blocks: int, *, is_empty: bool) -> tuple[list[SaveFence], list[RecvFence]]:
        """Evict holds if a waiting request found no room. Returns the fences that the workers must set."""
        if self._unplaced_tokens is not None and self.saves.pinned:
            # An estimate. It may be too low, since the next step evicts more.
            growing = [group for group in self._groups.values() if group.kind is Kind.FULL]
            needed = sum(self._unplaced_tokens // group.block_tokens for group in growing) + len(self._groups)
            # With blocks to spare the request may have met the token budget instead, unless nothing runs.
            if needed > free_blocks or is_empty:
                self.saves.make_room(max(needed - free_blocks, 1))
        elif is_empty and self.saves.pinned and self.recvs.has_idle_prefix and not self._is_paused:
            self.saves.make_room(1)  # It lacks room for the rest, and is not matched again to say so.
        for report in self.prefix_reports.take(self._fence_numbers.__next__):
            self._post(report)
            self._save_fences.append(SaveFence(report.fence, cached=not report.step_tokens))
        self.saves.end_step()
        self.recvs.end_step()
        self.prefix_loads.end_step()
        self._post(commands.Stepped())
        fences = self._save_fences, self._recv_fences
        self._save_fences, self._recv_fences, self._unplaced_tokens = [], [], None
        return fences

    @property
    def awaiting_peers(self) -> int:
        """How many requests can go no further until the control thread has news of them."""
        return self.recvs.awaiting_peers + self.prefix_loads.awaiting_peers

    def awaits_look_up(self, request_id: str) -> bool:
        """Whether a step could do nothing for the request until peers have said what they have cached."""
        return self.prefix_loads.is_looking(request_id) and request_id not in self.recvs.requests

    def note_idle(self) -> None:
        """The scheduler is sleeping for want of work, which must not pass for a long step."""
        self._post(commands.Stepped())

    # The control thread has news.

    def take_events(self, now: float) -> None:
        while event := self.control.take_event():
            if isinstance(event, commands.HoldReleased):
                self.saves.release(event.hold)
                self._on_release(event)
                self._unplaced_tokens = None  # It may fit now.
            elif isinstance(event, commands.TargetsChanged):
                self.targets = event
            elif isinstance(event, commands.PrefixFound):
                self.prefix_loads.take_answer(event)
            else:
                self.recvs.take_event(event, now)

    def take_results(self, now: float, *kinds: LoadResult) -> dict[str, LoadResult]:
        """The loads that have ended in one of these ways, by request."""
        self.take_events(now)
        return self.recvs.take_results(*kinds)

    def take_samples(self) -> Samples:
        self.stats.merge(self.control.take_samples())
        return self.stats.take()

    # A request finishes.

    def finish(
        self,
        request_id: str,
        *,
        completed: bool,
        conversation: Callable[[], Conversation | None] | None = None,
    ) -> Ticket | None:
        """Take a request out of both sets, whatever its phase. Returns the ticket for KV that stays held."""
        self.recvs.remove(request_id)
        self.prefix_loads.remove(request_id)
        self.prefix_reports.remove(request_id)
        save = self.saves.remove(request_id, self._settings.kv_lease_duration if completed else None)
        if completed and save is None and conversation is not None and (found := conversation()):
            save = self._keep_conversation(request_id, found)
        self.weights.forget(request_id)
        if not completed or save is None:
            return None
        ticket = self.ticket(save.hold, len(save.prompt.token_ids), len(save.prompt.media))
        return replace(ticket, media_ids=tuple(item.identifier for item in save.prompt.media))

    def ticket(self, hold: str, prompt_tokens: int, media: int) -> Ticket:
        address = self.control.address
        return Ticket(address, self._trust.sign(address), hold, prompt_tokens, media)

    def _keep_conversation(self, request_id: str, conversation: Conversation) -> Save | None:
        prompt, computed = conversation.prompt, conversation.computed_tokens
        tokens = min(computed - conversation.in_flight_tokens, len(prompt.token_ids) - self.kept_back_tokens)
        state_moved_on = self.is_recurrent and computed != tokens
        if tokens <= 0 or state_moved_on or not self.is_worth_serving(request_id):
            return None
        self.saves.add(request_id, prompt, tokens, tokens)
        self.save(request_id, tokens, conversation.tables, conversation.adapter, cached=True)
        return self.saves.remove(request_id, self._settings.decoder_kv_blocks_ttl, is_optional=True)

    # The operator or a trainer steps in.

    def note_paused(self, is_paused: bool) -> None:
        """Say whether the engine is paused. A paused one keeps no memory in use on its peers."""
        if is_paused == self._is_paused:
            return
        self._is_paused = is_paused
        self._post(commands.SetPaused(is_paused))
        if is_paused:
            # The targets of unfinished prefills hear `preempted`, free their blocks, and wait in a queue.
            self.preempted(sorted(filter(self.saves.is_saving, self.saves.started)))
            self.recvs.pause()
        else:
            self.recvs.resume()

    def reset(self, cached: CachedKV, now: float) -> None:
        """Give up all KV, ahead of a reset of the prefix cache that preempts every running request."""
        # Restarting comes first, so that those requests' targets hear `preempted` and ask again.
        self.preempted(list(self.saves.requests))
        self.saves.revoke_saved(Reason.RESET)
        if self._settings.share_prefixes:
            self._post(commands.StopServing())
        self._discard_loads(cached, Reason.RESET, now)

    def weights_changed(self, cached: CachedKV, now: float, adapter_name: str | None = None) -> None:
        """Holds stay: they name their weights, and a target that has yet to be updated can use them."""
        if not self._settings.allow_stale_kv:
            self._discard_loads(cached, Reason.WEIGHTS, now)
        self.weights.outdate_all(cached.outdate(adapter_name), is_cached=not cached.is_empty())

    def disconnect(self, cached: CachedKV, now: float) -> None:
        """End every hand-off, because the workers have new agents. No peer can reach the cache any more."""
        self.saves.revoke_saved(Reason.RESET)
        self._discard_loads(cached, Reason.RESET, now)
        self.recvs.end_quarantine()
        self._save_fences, self._recv_fences = [], []  # Only the old control thread knows their numbers.

    def reconnect(self, control: Control) -> None:
        """Go on with a new control thread, once the old one has stopped."""
        self.stats.merge(self.control.take_samples())
        self.control = control
        self.prefix_loads.forget_look_ups()  # Only now, as the input thread may have asked the old one.
        if self._is_paused:
            self._post(commands.SetPaused(is_paused=True))
        self.saves.offer_again()

    def _discard_loads(self, cached: CachedKV, reason: Reason, now: float) -> None:
        self.recvs.discard_all(reason, now)  # This pins what may still be written, before the next frees it.
        self.recvs.note_taken_back(cached.take_back_loads(), reason)

    def _post(self, command: commands.Command) -> None:
        self.control.post(command)
