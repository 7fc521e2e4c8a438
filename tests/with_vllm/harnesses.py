"""vLLM's real scheduler and NIXL with no model. A harness's forward pass raises if it is given wrong KV."""

import gc
import os
import time
from contextlib import contextmanager
from functools import cache

from nixl_connector.handoff import commands
from nixl_connector.testing.harness.options import IDLE_STEP_SLEEP_S, PREFILL_LEG, HarnessOptions
from nixl_connector.tools.host import free_port

os.environ.setdefault("UCX_NET_DEVICES", "lo")

BLOCK = 16
SOON_S = 15  # Ample on a slow host, and too short for a lease or a load to time out.


@cache
def harness_class():
    from nixl_connector.testing.harness.engine import Harness

    gc.freeze()  # As vLLM does. Collecting over all its modules would stop each control thread for a second.
    return Harness


def harness(role, extra=(), **options):
    extra_config = {"staging_bytes": "4MiB", **dict(extra)}
    return harness_class()(HarnessOptions(role, extra_config=extra_config, **{"port": free_port()} | options))


def run_until(done, *harnesses, timeout_s=30.0):
    """Steps the harnesses in turn, at the pace of vLLM's loop, until `done()` is true."""
    deadline = time.monotonic() + timeout_s
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the engines did not get there in {timeout_s:g} s")
        ran_forward = [harness.step() for harness in harnesses]
        if not any(ran_forward):
            time.sleep(IDLE_STEP_SLEEP_S)


def finish(job, *harnesses):
    run_until(lambda: job.finished, *harnesses)
    return job


def prefill(p, prompt, **fields):
    """The prefill leg. Returns the ticket."""
    return finish(p.add(prompt, PREFILL_LEG, **fields), p).ticket


def hand_off(p, d, prompt, **fields):
    return finish(d.add(prompt, prefill(p, prompt), **fields), p, d)


def early_ticket(p):
    """What a router that sends both legs at once gives the decoder."""
    return {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": p.options.port}


def outcome(job):
    return job.finish_reason, job.external_tokens


def leftovers(engine):
    side = engine.connector.scheduler
    controller = side.control_thread.controller
    tables = {
        "blocks": engine.used_blocks,
        "requests": len(engine.scheduler.requests),
        "save set": len(side.core.saves.requests) + len(side.core.saves.pinned),
        "recv set": len(side.core.recvs.requests)
        + len(side.core.recvs.quarantine)
        + side.core.recvs.is_active,
        "holds": len(list(controller.as_source.holds)) + len(controller.as_source.leases),
        "asks": len(controller.as_target.asks),
        "slots": sum(controller.slot_bytes_in_use.values()),
    }
    return {name: size for name, size in tables.items() if size}


def assert_clean(*harnesses, timeout_s=SOON_S):
    """Well within a lease, every table is empty and the engines have gone to sleep."""
    try:
        run_until(
            lambda: not any(leftovers(r) or r.has_work for r in harnesses), *harnesses, timeout_s=timeout_s
        )
    except TimeoutError:
        raise AssertionError([leftovers(r) for r in harnesses]) from None


def fallbacks(engine):
    """The reasons counted so far."""
    counted = {}
    for stats in engine.connector_stats:
        for reason, (count,) in stats.get("FALLBACKS", {}).items():
            counted[reason] = counted.get(reason, 0) + count
    return counted


@contextmanager
def recorded_saves(engine):
    """Collects every `SaveBlocks` that the scheduler side gives its control thread."""
    control_thread, saves = engine.connector.scheduler.control_thread, []

    def post(command):
        if isinstance(command, commands.SaveBlocks):
            saves.append(command)
        type(control_thread).post(control_thread, command)

    control_thread.post = post
    try:
        yield saves
    finally:
        del control_thread.post


@contextmanager
def held_writes(engine):
    """Fault injection: workers take claims, but start no write until the block ends. Yields their count."""
    writers = [worker.connector.worker._agent._writer for worker in engine.workers]
    for writer in writers:
        writer._start_piece = lambda link, now: False
    try:
        yield lambda: sum(len(link.queue) for writer in writers for link in list(writer._busy))
    finally:
        for worker, writer in zip(engine.workers, writers, strict=True):
            del writer._start_piece
            worker.connector.worker._agent._reactor.wake()
