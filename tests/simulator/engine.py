"""One life of one engine, with a shape, settings and a clock of its own."""

from dataclasses import replace

from nixl_connector.config import TransferPath
from nixl_connector.handoff import wire
from tests.simulator import kv
from tests.simulator.caching_scheduler import CachingScheduler
from tests.simulator.control_thread import ControlThread
from tests.simulator.loop import NEVER, Gate, Queue
from tests.simulator.scheduler import Scheduler
from tests.simulator.worker import Worker

MAX_PROMPT_TOKENS = 160
_AREA = wire.Area(0, 0, None)


def _layers_of(geometry):
    """The group of each, in order. A recurrent layer's first field stands for it."""
    fields = {field.name.split(".")[1]: field for field in reversed(geometry.fields)}
    return {field.layer: field.group for _, field in sorted(fields.items())}


class Engine:
    def __init__(self, world, name, address):
        pick = world.loop.pick
        self._loop, self.name, self.address = world.loop, name, address
        self.gate = Gate()
        self.frozen_s = 0.0  # Which the control thread's clock leaves out.
        self._clock_offset_s = pick((0, 17.5, 86_400, 3e7))
        self.tp, self.chunk_tokens = pick((1, 1, 1, 2)), pick((40, 64, 256, 256))
        self.checkpoint = int(world.faults.strikes("other model"))
        self.misses_fail = pick((False, True))
        self.settings = replace(
            world.settings,
            transfer_path=pick((TransferPath.AUTO, *TransferPath)),
            verify=world.loop.random() < 0.15,
        )
        if world.sharing:
            self.settings = world.sharing.draw_settings(self.settings)
        send_slots = pick((1, 3, 8))
        self.info = self._draw_info(world, part_slots=max((send_slots - 1) // 2, 1))
        self.cache = kv.Cache(self.info.ranks[0].geometry, not world.sharing or pick((False, False, True)))
        self.layers = _layers_of(self.info.ranks[0].geometry)
        # Recurrent layers never call the hook, and in some engines another does not either.
        self.hooked = [name for name in self.layers if name.endswith(".kv")][pick((0, 0, 1)) :]
        self.workers = [Worker(world, self, rank, send_slots) for rank in range(self.tp)]
        self.control_thread = ControlThread(world, self)
        self.scheduler = (CachingScheduler if world.sharing else Scheduler)(world, self)

    def __repr__(self):
        return self.name

    @property
    def now(self):
        return self._loop.now + self._clock_offset_s

    @property
    def gates(self):
        return [
            self.gate,
            self.scheduler.gate,
            self.scheduler.pause,
            *(worker.gate for worker in self.workers),
        ]

    @property
    def is_dead(self):
        return self.gate.closed_until == NEVER

    def queue(self, name, handle, *gates):
        return Queue(self._loop, f"{self.name} {name}", handle, self.gate, *gates)

    def lanes_from(self, source):
        return self.control_thread.controller.context.lanes(source.info, self.info)

    def _draw_info(self, world, part_slots):
        pick = world.loop.pick
        block_tokens, prompts_that_fit = pick((16, 32, 32)), pick((1, 1, 2, 6))
        num_blocks = (
            1 + prompts_that_fit * len(set(kv.MODELS[world.model])) * MAX_PROMPT_TOKENS // block_tokens
        )
        cache, slots = (
            () if self.settings.transfer_path is TransferPath.HOST else (_AREA,),
            pick((1, 2, 6, 24)),
        )
        ranks = tuple(
            wire.RankInfo(geometry, b"", cache, _AREA, kv.SLOT_BYTES, slots, 1e10, part_slots)
            for geometry in kv.geometries(world.model, self.tp, block_tokens, num_blocks)
        )
        fingerprint = {"checkpoint": str(self.checkpoint)}
        return wire.EngineInfo(
            f"{world.loop.rng.getrandbits(48):012x}", fingerprint, ranks, self.settings.verify
        )
