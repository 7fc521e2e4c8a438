"""Fault injection, as a worker extension: a step's seal waits until some of its layers have been written."""

import threading
from unittest import mock


class LateSeal:
    def delay_next_seal(self):
        """The step is cut into layers whatever the link, whose speed is the host's."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        worker, has_written = get_kv_transfer_group().worker, threading.Event()
        groups, mover = worker._layer_groups, worker._agent._writer._io
        begin_step, seal, write = groups.begin_step, worker.wait_for_save, mover.write
        self._layers_before_seal = layers = set()

        def note_write(peer, source, target, landed):
            (link,) = (link for link in worker._agent._writer._busy if link.session == landed.session)
            layers.update(*(piece.source.located.lane.layers for piece in link.pieces))
            has_written.set()
            return write(peer, source, target, landed)

        def seal_late():
            if worker._after_forward:
                has_written.wait(20)
                for patch in patches:
                    patch.stop()
            seal()

        patches = [
            mock.patch.object(groups, "begin_step", lambda saves: begin_step((f, 16) for f, _ in saves)),
            mock.patch.object(worker, "wait_for_save", seal_late),
            mock.patch.object(mover, "write", note_write),
        ]
        for patch in patches:
            patch.start()

    def layers_before_seal(self):
        return sorted(self._layers_before_seal)
