"""A quick set of schedules, and the proof that the simulator can tell when the protocol is wrong."""

import dataclasses
import logging
from collections import Counter
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from nixl_connector.handoff import commands
from nixl_connector.handoff.control import version_1
from nixl_connector.handoff.control.controller import Controller
from nixl_connector.handoff.control.grants import Grant, Load
from nixl_connector.handoff.control.holds import Chunk
from nixl_connector.handoff.control.look_ups import LookUps
from nixl_connector.handoff.control.prefix_index import PrefixIndex
from nixl_connector.handoff.control.remote_sources import RemoteSource
from nixl_connector.handoff.control.source import Source
from nixl_connector.handoff.control.target import Target
from nixl_connector.handoff.control.watchdog import Watchdog
from nixl_connector.handoff.data.incoming import ClaimedPart
from nixl_connector.handoff.data.outgoing import Piece, Share
from nixl_connector.handoff.layer_groups import LayerGroups
from nixl_connector.handoff.names import Name, Prompt
from nixl_connector.handoff.scheduler.core import SchedulerCore
from nixl_connector.handoff.scheduler.prefix_loads import PrefixLoads
from nixl_connector.handoff.scheduler.recv_set import Recv, RecvPhase, RecvSet, RecvSpec
from nixl_connector.handoff.scheduler.save_set import SaveSet
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.layout.geometry import Kind
from nixl_connector.log import log
from nixl_connector.metrics import Metric
from tests.simulator import faults
from tests.simulator.invariants import Violation
from tests.simulator.world import SICKNESSES, World, shares_prefixes

pytestmark = pytest.mark.slow

SCHEDULES = 1500
RARE_SEEDS = (
    1515,  # A reset ends the load of a prefix.
    1641,  # A hold expires before its ticket comes back.
    2058,  # A calm schedule's long step falls between two jumps of the clock.
    53337,  # The first ask after a freeze goes unanswered, and only the next finds the hold gone.
)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, log.name)


def test_the_invariants_hold():
    seen = Counter()
    for seed in (*range(SCHEDULES), *RARE_SEEDS):
        try:
            world = World(seed)
            world.run()
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.simulator --replay {seed}")
            raise
        seen += world.summary()
    reasons = "checksum expired mismatch peer_lost peer_stalled reset timeout transport unknown"
    reasons += " unreachable weights evicted not_arrived stalled"
    assert set(seen) >= {
        *(f"fault: {kind}" for kind in (*faults.KINDS, *faults.OF_SHARING)),
        *(f"fallback: {reason}" for reason in reasons.split()),
        *(f"path: {path}" for path in ("direct", "staged", "host")),
        *(f"decoder: {sickness}" for sickness in SICKNESSES),
        *(f"prefix declined: {why}" for why in ("cost", "evicted", "weights", "reset", "timeout", "failed")),
        *(f"prefix of model: {model}" for model in ("full", "window", "state")),
        *(
            f"prefix: loaded {when}"
            for when in ("for a lapsed ticket", "after a preemption", "after a local hit")
        ),
        *(f"promise: a short wait for a {how} peer" for how in ("frozen", "cut off", "stuck worker", "dead")),
        *(f"promise: a prefix {does}" for does in ("moves", "rescues a ticket", "follows a preemption")),
        "next turn: loaded",
        "grant: some layers",
        "router: stock",
        "wire: 1",
        "wire: 2",
        "done is delivery: False",
        "timeouts: default",
    }
    assert seen["request: loaded"] > SCHEDULES
    assert seen["prefix: loaded"] > seen["sharing"] // 5


@pytest.mark.parametrize("fault", ["reset", "update"])
def test_a_prefix_that_has_landed_and_is_given_up_is_no_fallback(fault):
    for seed in (404, 2099):
        World(seed, only_faults=[fault]).run()


def test_a_seed_replays_exactly():
    def trace(seed):
        lines = []
        World(seed, lines.append).run()
        return lines

    for seed in range(5):
        assert trace(seed) == trace(seed) != trace(seed + 1)


# Each of these takes the real attribute, and returns one with a bug in it.


def blocks_are_not_quarantined(_):
    return False


def silence_proves_death(_):
    return lambda source, rank, now: True


def repeated_claims_are_written(real):
    def grant(as_source, target, claim, now):
        if claim.lease in as_source.leases and claim.number not in as_source.leases[claim.lease].writes:
            as_source.leases[claim.lease].last_grant = -1
        real(as_source, target, claim, now)

    return grant


def blocks_are_freed_before_the_workers_have_stopped(_):
    return lambda load: False


def a_load_needs_no_vouch(real):
    return lambda grant, rank, report: (real(grant, rank, report), grant.vouch(version_1.VOUCHED))


def recalled_slots_are_vouched_for(_):
    return lambda share: None


def a_write_is_over_when_it_has_left(real):
    return lambda *arguments, awaits_receipt: real(*arguments, awaits_receipt=False)


def slots_are_sent_before_they_are_gathered(real):
    return lambda piece, checksum, is_gathered: real(piece, None, lambda: True)


def blocks_are_offered_before_they_are_computed(real):
    return lambda as_source, save, now: (real(as_source, save, now), as_source.save_fence_passed(save, now))


def one_worker_speaks_for_a_layer(real):
    return lambda chunk, layers, ranks_by_layer: real(chunk, layers, dict.fromkeys(layers, 1))


def a_hook_vouches_for_the_layers_around_it(real):
    return lambda groups, layer: [
        report for other in sorted(groups._followed - {*groups._written}) for report in real(groups, other)
    ]


def a_second_hook_is_ignored(_):
    return lambda as_source, save, now: None


def layers_need_no_seal(real):
    def cut(load, lanes, groups, ready):
        return real(load, lanes, groups, ready._replace(is_sealed=True))

    return cut


def a_stock_routers_miss_is_an_error(real):
    def add(recvs, request_id, spec, ticket):
        spec = dataclasses.replace(spec, required=spec.required or ticket.is_only)
        real(recvs, request_id, spec, dataclasses.replace(ticket, is_only=False))

    return add


def blocks_are_loaded_while_still_in_use(real):
    return lambda as_target, load, now: (real(as_target, load, now), as_target.load_fence_passed(load, now))


def blocks_are_reused_without_telling_the_control_thread(_):
    return lambda saves, hold, reason: saves.release(hold)


def the_ticket_is_believed(_):
    return lambda name, other: min(name.tokens, other.tokens)


def checksums_are_ignored(real):
    return lambda as_target, rank, report, now: real(as_target, rank, replace(report, intact=True), now)


def aborted_loads_are_not_reported(real):
    def remove(recvs, request_id):
        if request_id in recvs.requests:
            recvs.requests[request_id].phase = RecvPhase.AVAILABLE
        real(recvs, request_id)

    return remove


def holds_never_expire(real):
    return lambda as_source, keep, now: real(as_source, replace(keep, keep_s=1e9), now)


def loads_never_time_out(_):
    return lambda watchdog, ask, now: None


def requests_are_heard_of_only_between_steps(_):
    return lambda core, request_id, prompt, params: None


def a_sick_decoder_keeps_its_leases(_):
    return lambda watchdog, source, now: None


def a_stall_is_blamed_on_the_source(_):
    return lambda as_target, ask, given: given


def parked_requests_are_never_woken(_):
    return lambda recvs, request_id: None


def everything_is_recomputed(_):
    return lambda recvs, request_id, local_tokens: 0


def a_hit_is_taken_to_cover_every_group(real):
    return lambda recvs, request_id, tokens, tables, _, fence: real(
        recvs, request_id, tokens, tables, {}, fence
    )


def kv_of_mixed_weights_passes_for_new(_):
    return lambda weights, request_id, adapter: weights.version(adapter)


def loads_survive_a_weight_update(_):
    return lambda core, cached, now: core.weights.outdate_all(cached.outdate(None), is_cached=False)


def a_conversation_includes_its_last_token(real):
    return lambda core, request_id, found: real(
        core,
        request_id,
        found._replace(
            prompt=Prompt((*found.prompt.token_ids, 98)), computed_tokens=found.computed_tokens + 1
        ),
    )


def stamps_are_not_checked_before_the_vouch(real):
    def share_written(as_source, *arguments):
        with patch.object(as_source.prefixes, "is_evicted", return_value=False):
            real(as_source, *arguments)

    return share_written


def blocks_are_indexed_before_their_fence(real):
    def command(controller, command, now):
        real(controller, command, now)
        for cached in command.cached if isinstance(command, commands.IndexBlocks) else ():
            controller.index.add(cached)

    return command


def a_prefix_of_any_weights_is_served(_):
    return lambda spec, ours: None


def a_window_is_served_where_it_is_not_whole(real):
    """It has only its last block, and others stand in for the rest."""

    def checkpoint(index, link_at, start, end, firsts):
        entries = real(index, link_at, start, end, firsts)
        last = real(index, link_at, start, end, dict.fromkeys(firsts, end - 1))
        others = index._run(index._full[0], link_at, range(end // index._step_tokens - 1))
        return entries or (last and {group: others + run for group, run in last.items()})

    return checkpoint


def an_earlier_state_is_served(real):
    def checkpoint(index, link_at, start, end, firsts):
        earlier = end - index._step_tokens
        is_recurrent = any(group.kind is Kind.STATE for group in index._groups.values())
        found = (
            is_recurrent and earlier and real(index, link_at, 0, earlier, dict.fromkeys(firsts, earlier - 1))
        )
        return found or real(index, link_at, start, end, firsts)

    return checkpoint


def look_ups_never_expire(_):
    return lambda look_ups, now: None


def a_prefix_load_never_times_out(_):
    return lambda watchdog, ask, now: None


def a_lapsed_ticket_is_not_rescued(_):
    return lambda recv, ended: False


def a_preempted_request_does_not_look_again(_):
    return lambda loads, request_id: loads.remove(request_id)


def no_prefix_is_loaded(_):
    return lambda loads, request_id, local_tokens: 0


def a_prefix_is_required(real):
    return lambda recvs, request_id, spec, *rest: real(
        recvs, request_id, dataclasses.replace(spec, required=True), *rest
    )


def a_prefix_miss_is_a_fallback(_):
    return lambda recvs, recv, reason, *rest: recvs._stats.add(Metric.FALLBACKS, label=reason.value)


def a_finished_request_keeps_its_wish(_):
    return lambda loads, request_id: None


PLANTED = [
    (ClaimedPart, "may_write_blocks", blocks_are_not_quarantined, "one writer"),
    (RemoteSource, "is_dead_to", silence_proves_death, "one writer"),
    (Source, "_grant", repeated_claims_are_written, "one writer"),
    (Load, "review_quarantine", blocks_are_freed_before_the_workers_have_stopped, "one writer"),
    (Piece, "post", a_write_is_over_when_it_has_left, "one writer"),
    (Grant, "end_share", a_load_needs_no_vouch, "never wrong"),
    (Share, "spoil", recalled_slots_are_vouched_for, "never wrong"),
    (Piece, "await_gather", slots_are_sent_before_they_are_gathered, "never wrong"),
    (Source, "save_blocks", blocks_are_offered_before_they_are_computed, "never wrong"),
    (Chunk, "pass_layers", one_worker_speaks_for_a_layer, "never wrong"),
    (LayerGroups, "note_written", a_hook_vouches_for_the_layers_around_it, "never wrong"),
    (Source, "layers_rewritten", a_second_hook_is_ignored, "never wrong"),
    (Load, "cut", layers_need_no_seal, "never wrong"),
    (RecvSet, "add", a_stock_routers_miss_is_an_error, "spared"),
    (Target, "load_blocks", blocks_are_loaded_while_still_in_use, "never wrong"),
    (SaveSet, "_revoke", blocks_are_reused_without_telling_the_control_thread, "never wrong"),
    (Name, "shared_tokens", the_ticket_is_believed, "never wrong"),
    (Target, "share_loaded", checksums_are_ignored, "never wrong"),
    (RecvSet, "load", a_hit_is_taken_to_cover_every_group, "never wrong"),
    (Weights, "of", kv_of_mixed_weights_passes_for_new, "never wrong"),
    (SchedulerCore, "weights_changed", loads_survive_a_weight_update, "never wrong"),
    (SchedulerCore, "_keep_conversation", a_conversation_includes_its_last_token, "never wrong"),
    (RecvSet, "remove", aborted_loads_are_not_reported, "never stranded"),
    (Source, "keep_hold", holds_never_expire, "never stranded"),
    (Watchdog, "_time_out", loads_never_time_out, "never stuck"),
    (RecvSet, "_note_news", parked_requests_are_never_woken, "never stuck"),
    (SchedulerCore, "note_arrival", requests_are_heard_of_only_between_steps, "really moves"),
    (Watchdog, "_let_go_if_stalled", a_sick_decoder_keeps_its_leases, "others move on"),
    (Target, "_cause", a_stall_is_blamed_on_the_source, "own stalls fail nothing"),
    (RecvSet, "match", everything_is_recomputed, "really moves"),
]
PLANTED_IN_SHARING = [
    (Source, "share_written", stamps_are_not_checked_before_the_vouch, "never wrong"),
    (Controller, "command", blocks_are_indexed_before_their_fence, "never wrong"),
    (RecvSpec, "weights_of_prefix", a_prefix_of_any_weights_is_served, "never wrong"),
    (PrefixIndex, "_checkpoint", a_window_is_served_where_it_is_not_whole, "never wrong"),
    (PrefixIndex, "_checkpoint", an_earlier_state_is_served, "never wrong"),
    (LookUps, "expire", look_ups_never_expire, "a short wait"),
    (Watchdog, "_check_prefix", a_prefix_load_never_times_out, "a short wait"),
    (Recv, "may_turn_to_prefix", a_lapsed_ticket_is_not_rescued, "a prefix really moves"),
    (PrefixLoads, "note_running", a_preempted_request_does_not_look_again, "a prefix really moves"),
    (PrefixLoads, "match", no_prefix_is_loaded, "a prefix really moves"),
    (RecvSet, "add_prefix", a_prefix_is_required, "only a saving"),
    (RecvSet, "_decline", a_prefix_miss_is_a_fallback, "only a saving"),
    (PrefixLoads, "remove", a_finished_request_keeps_its_wish, "never stranded"),
]
PLANTED += PLANTED_IN_SHARING
# These need a rare coincidence, which a quick set with every kind of fault would meet only by luck.
NEEDED_FAULTS = {
    repeated_claims_are_written: ["repeat"],
    a_second_hook_is_ignored: ["hook twice"],
    silence_proves_death: ["write late"],
    blocks_are_not_quarantined: ["write late", "abort"],
    a_write_is_over_when_it_has_left: ["write late", "abort"],
    a_load_needs_no_vouch: ["write late"],
    recalled_slots_are_vouched_for: ["write late"],
    kv_of_mixed_weights_passes_for_new: ["update"],
    loads_survive_a_weight_update: ["update"],
    stamps_are_not_checked_before_the_vouch: ["evict"],
    blocks_are_indexed_before_their_fence: ["stall"],
    a_prefix_of_any_weights_is_served: ["update"],
}
# Even then these take thousands of schedules, so the search begins at a seed that has caught them.
FIRST_SEEDS = {
    a_load_needs_no_vouch: 5022,
    recalled_slots_are_vouched_for: 1783,
    a_second_hook_is_ignored: 1032,
}


@pytest.mark.parametrize(("owner", "name", "bug", "invariant"), PLANTED, ids=[r[2].__name__ for r in PLANTED])
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, invariant):
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    needs_sharing = (owner, name, bug, invariant) in PLANTED_IN_SHARING
    first = FIRST_SEEDS.get(bug, 0)
    for seed in (
        seed for seed in range(first, first + 4 * SCHEDULES) if shares_prefixes(seed) == needs_sharing
    ):
        try:
            World(seed, only_faults=NEEDED_FAULTS.get(bug)).run()
        except Violation as violation:
            if str(violation).startswith(invariant):
                return
    pytest.fail(f"No schedule broke the invariant {invariant!r}.")
