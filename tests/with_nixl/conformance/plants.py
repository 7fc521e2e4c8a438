"""Faults for the command to catch. Each is planted in the side that `SIDES` names.

As a program, this is the sending host, with whichever fault the file in its first argument names.
"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace as replace_field

from nixl_connector.cli import main
from nixl_connector.config import TransferPath
from nixl_connector.handoff import commands
from nixl_connector.handoff.control import context
from nixl_connector.handoff.control import source as source_module
from nixl_connector.handoff.data.writer import Writer
from nixl_connector.layout.extents import Runs
from nixl_connector.layout.geometry import Group
from nixl_connector.tools.conformance.listener import Engines
from nixl_connector.transport.worker.mover import Mover
from nixl_connector.transport.worker.nixl_agent import NixlAgent
from nixl_connector.transport.worker.staging import Staging


def wrap(owner, name, wrapper):
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **options: wrapper(original, *args, **options))


def flipped_bit():
    def write(original, mover, peer, source, *rest):
        mover._staging._slots[source.slots.first * mover._staging.slot_bytes + 5] ^= 1
        return original(mover, peer, source, *rest)

    return wrap(Mover, "write", write)


def short_write():
    def write(original, agent, peer, local, source, remote, target, *rest):
        cut = (0, max(1, int(source.length.sum()) - 1))
        return original(agent, peer, local, source.slice(*cut), remote, target.slice(*cut), *rest)

    return wrap(NixlAgent, "write", write)


def stray_write():
    """One more byte, at the start of the null block."""

    def write(original, agent, peer, local, source, remote, target, *rest):
        transfer, _ = original(agent, peer, local, Runs.single(0, 0, 1), remote, Runs.single(0, 0, 1))
        while not agent.is_done(transfer):
            pass
        return original(agent, peer, local, source, remote, target, *rest)

    return wrap(NixlAgent, "write", write)


def swapped_blocks():
    return wrap(commands, "blocks_at", lambda original, *args: original(*args)[::-1])


def another_path():
    return wrap(
        Writer, "__init__", lambda original, *args, **rest: original(*args[:-1], TransferPath.STAGED, **rest)
    )


def sent_too_early():
    def save(original, self, save, now):
        original(self, save, now)
        hold = self.holds.get(save.hold)
        for table in (hold.tables.setdefault(group, []) for group in range(3)):
            table += [block for block in range(1, 64) if block not in table][:20]
        self.save_fence_passed(replace_field(save, tokens=hold.tokens), now)

    return wrap(source_module.Source, "save_blocks", save)


def never_released():
    return patch.object(source_module.Source, "_release", lambda *_: None)


def skipped_scatter():
    return patch.object(Staging, "plan_scatter", lambda *_: lambda: None)


def more_than_the_window():
    return patch.object(Group, "needed", lambda group, start, end: (start, end))


def unchecked_model():
    return wrap(
        context,
        "lanes_between",
        lambda original, a, b, s: original(a, b, replace(s, enforce_handshake_compat=False)),
    )


SIDES = {skipped_scatter: "target", more_than_the_window: "both", unchecked_model: "both"}  # Else the source.

if __name__ == "__main__":
    planted = ExitStack()

    def describe(original, engines):
        """Each run begins with this call."""
        planted.close()
        if name := Path(sys.argv[1]).read_text():
            planted.enter_context(globals()[name]())
        return original(engines)

    with wrap(Engines, "describe", describe):
        main(sys.argv[2:])
