"""What a schedule has on top when its engines share prefixes: their settings, traffic and promises."""

from collections import Counter
from dataclasses import replace

from nixl_connector.handoff.commands import SetPrefixPeers
from nixl_connector.handoff.control.context import RETRY_S
from nixl_connector.handoff.control.watchdog import PREFIX_STALL_S
from nixl_connector.handoff.links import LINK_TOKENS
from nixl_connector.metrics import Metric
from nixl_connector.trust import AllowedPeers
from tests.simulator.invariants import check_index, require
from tests.simulator.scheduler import State

ALL_ENGINES = tuple(map(AllowedPeers.parse, ("p:1-2", "d:1-2")))
STEM_TOKENS = (16, 33, 50, 64, 80, 96, 100, 115, 115, 128)
PACE_S = 0.25


class Sharing:
    def __init__(self, world):
        self._world, self._loop = world, world.loop
        self._is_listed = self._loop.random() < 0.4  # Otherwise only hints and tickets say whom to ask.
        self._seen = Counter()

    def draw_settings(self, settings):
        pick, is_calm = self._loop.pick, self._world.is_calm
        return replace(
            settings,
            share_prefixes=is_calm or self._loop.random() < 0.9,
            always_load_prefixes=is_calm or pick((False, True)),
            prefix_lookup_timeout=pick((0.05, 0.05, 1.0)),
            kv_recompute_threshold=pick((0, 0, 20, 64)),
            allowed_peers=ALL_ENGINES,
        )

    def list_peers(self, engine):
        """The list may have the engine itself. Steps here are too short to be timed, so a rate is drawn."""
        engine.control_thread.controller.context.prefill_rate.token_s = self._loop.pick((0, 0, 3e-4, 1e-2))
        if self._is_listed and engine.settings.share_prefixes:
            listed = [other.address for other in self._world.engines if self._loop.random() < 0.6]
            engine.control_thread.post(SetPrefixPeers(frozenset(listed)))

    def draw_prompt(self):
        """Most have some of one stem, and then a tail that another may have too."""
        pick = self._loop.pick
        return (pick((50, 50, 50, 50, 51)),) * pick(STEM_TOKENS) + (pick((60, 61)),) * pick((1, 2, 5, 12))

    def draw_hints(self):
        return tuple(engine.address for engine in self._world.engines if self._loop.random() < 0.75)

    def send_whole_requests(self):
        """Each comes while the last is in any phase, so that it may look for blocks that are half made."""
        world, loop = self._world, self._loop
        if loop.random() < 0.7:  # Faults are few, and would be spent before there was anything to load.
            world.router.submit_whole((50,) * STEM_TOKENS[-1] + (60,) * 5, loop.pick(world.engines))
            while loop.step():
                pass
        for _ in range(loop.pick((1, 2, 3))):
            world.router.submit_whole(self.draw_prompt(), loop.pick(world.engines), self.draw_hints())
            for _ in range(loop.pick((0, 10, 30, 100))):
                if loop.step():
                    world.faults.meddle()

    def require_hand_off(self, job):
        """The decoder's own hit counts. After one, a prefiller's window may not fill a larger block."""
        request = job.decoded
        has_whole_window = (
            self._world.model != "window" or not job.prefilled.local_tokens + job.prefilled.loaded_tokens
        )
        if job.due_tokens is not None and has_whole_window:
            detail = (
                f"{request.id} began at {request.first_token}, not {job.due_tokens}, and is {request.outcome}"
            )
            require(
                request.outcome == "done" and request.first_token >= job.due_tokens, "really moves", detail
            )

    def require_a_promise(self):
        """For the end of a calm schedule, when nothing else is going on."""
        world, pick = self._world, self._loop.pick
        if world.version == 1:
            return
        for _ in range(4):  # For the last long step to end, and a peer that it made late to answer a probe.
            world.advance(world.settings.kv_lease_duration / 4)
            world.settle()
        source = pick(world.engines)
        target = pick([engine for engine in world.engines if engine is not source])
        promises = self._a_prefix_moves, self._a_sick_peer_costs_little
        promises += self._a_lapsed_ticket_is_rescued, self._a_preempted_leg_loads_again
        pick(promises)((70,) * pick((66, 97, 101, 140)), source, target)
        world.run_until_answered()
        world.run_until_clean()

    def _a_prefix_moves(self, prompt, source, target):
        """The two prompts part at any token, which need not be at a checkpoint of the source's."""
        world, shared = self._world, len(prompt) - self._loop.pick((0, 10, 20, 40))
        self._compute(prompt, source)
        prompt = prompt[:shared] + (71,) * 5
        due = self._worth_a_look_up(prompt, shared - world.lookahead_tokens, source, target)
        request = world.router.submit_whole(prompt, target, (source.address,))
        while self._loop.step():
            require(not source.cache.used_blocks, "pins nothing", f"{source} keeps blocks for a prefix")
        self._require_loaded(request, due, "moves")

    def _a_lapsed_ticket_is_rescued(self, prompt, source, target):
        job = self._world.router.submit_in_turn(prompt, source, target, is_ticket_late=True)
        self._world.run_until_answered()
        most = min(len(prompt) - self._world.kept_back_tokens, self._reported_tokens(job))
        if due := self._servable(prompt, most, source, target):
            self._require_loaded(job.decoded, due, "rescues a ticket")

    def _a_preempted_leg_loads_again(self, prompt, source, target):
        world = self._world
        job = world.router.submit_in_turn(prompt, source, target)
        self._step_until(lambda: job.decoded and job.decoded.state is State.RUNNING)
        job.decoded.lacks_block = True
        self._step_until(lambda: job.decoded.state is State.WAITING)
        target.scheduler.evict(len(target.cache.free))
        job.decoded.loaded_tokens = 0
        world.run_until_answered()
        most = len(prompt) - world.kept_back_tokens * (2 if world.model == "state" else 1)
        due = self._worth_a_look_up(prompt, min(most, self._reported_tokens(job)), source, target)
        self._require_loaded(job.decoded, due, "follows a preemption")

    def _a_sick_peer_costs_little(self, prompt, source, target):
        world, loop = self._world, self._loop
        self._compute(prompt, source)
        request = world.router.submit_whole(prompt, target, (source.address,))
        if is_asked := loop.random() < 0.75:  # It falls sick in any phase of the load.
            while request.state is State.WAITING and not request.outcome and loop.step():
                pass
            for _ in range(loop.pick((0, 3, 10, 20, 40))):
                loop.step()
        sickness = loop.pick(("frozen", "cut off", "stuck worker", "dead"))
        gate = {"cut off": world.link(source, target), "stuck worker": source.workers[0].gate}.get(
            sickness, source.gate
        )
        gate.closed_until = 1e9
        if sickness == "dead":
            world.faults.inflict("crash", source)
        # A peer that never answered gets the look-up's time, and one that made an offer a stall's on top.
        may_offer = is_asked or sickness == "stuck worker"
        deadline = loop.now + target.settings.prefix_lookup_timeout + may_offer * (PREFIX_STALL_S + RETRY_S)
        world.settle()
        while request.is_put_off or (request.state is State.LOADING):  # It may still wait for blocks after.
            require(loop.now < deadline + PACE_S, "a short wait", f"{request.id} waits for a {sickness} peer")
            world.advance(PACE_S)
            world.settle()
        self._seen[f"promise: a short wait for a {sickness} peer"] += 1
        if sickness != "dead":
            gate.closed_until = 0
        world.advance(0)

    def _compute(self, prompt, source):
        self._world.router.submit_whole(prompt, source)
        self._world.run_until_answered()

    def _step_until(self, condition):
        while not condition():
            require(self._loop.step(), "really moves", "a calm hand-off waits for time to pass")

    def _reported_tokens(self, job):
        return job.prefilled.end_token - self._world.lookahead_tokens

    def _worth_a_look_up(self, prompt, most, source, target):
        # An engine leaves itself enough of a window to hand on to a peer with larger blocks.
        left_tokens = self._world.kept_back_tokens + target.scheduler.core.targets.window_slack_tokens
        tokens = self._servable(prompt, min(most, len(prompt) - left_tokens), source, target)
        return tokens if tokens >= target.settings.kv_recompute_threshold else 0

    def _servable(self, prompt, most, source, target):
        return source.scheduler.longest_prefix(prompt, most - most % LINK_TOKENS, target.cache.block_tokens)

    def _require_loaded(self, request, due, promise):
        detail = f"{request.id} loaded {request.loaded_tokens} of {due} tokens and is {request.outcome}"
        require((request.loaded_tokens, request.outcome) == (due, "done"), "a prefix really moves", detail)
        self._seen[f"promise: a prefix {promise}"] += due > 0

    def end(self):
        """Listed peers stay paired for good, so they are taken off the lists."""
        self._is_listed = False
        for engine in self._world.engines:
            check_index(engine)
            engine.control_thread.post(SetPrefixPeers(frozenset()))

    def summary(self):
        seen = self._seen + Counter(["sharing"])
        for engine in self._world.engines_by_id.values():
            seen += engine.scheduler.seen
            for stats in (engine.scheduler.core.stats, engine.control_thread.controller.context.stats):
                seen.update(
                    f"prefix declined: {why}" for why in stats.samples.get(Metric.PREFIX_DECLINED.name, {})
                )
                seen.update(f"look-up: {end}" for end in stats.samples.get(Metric.PREFIX_LOOKUPS.name, {}))
            if Metric.PREFIX_LOADED.name in engine.scheduler.core.stats.samples:
                seen[f"prefix of model: {self._world.model}"] += 1
        return seen
