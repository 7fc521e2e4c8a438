"""Puts the parts of the model together, in place of the real ones."""

import importlib
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.model.agents import Fabric
from nixl_connector.tools.bench.fabric.model.clock import Clock
from nixl_connector.tools.bench.fabric.model.gpu import Gpus
from nixl_connector.tools.bench.fabric.model.ledger import Ledger
from nixl_connector.tools.bench.fabric.model.link import Wire
from nixl_connector.tools.bench.fabric.model.memory import Memory
from nixl_connector.tools.bench.fabric.model.sockets import Network
from nixl_connector.tools.bench.fabric.model.waiting import Waiting, replace
from nixl_connector.transport import reactor
from nixl_connector.transport.control.side_channel import SideChannel
from nixl_connector.transport.worker import batching


class Machines:
    def __init__(self, constants: Constants, process_globals: Sequence[tuple[Any, str]] = ()) -> None:
        self.constants = constants
        self.clock = Clock(constants, process_globals)
        self.waiting = Waiting(self.clock)
        self.memory, self.ledger = Memory(), Ledger()
        self.gpus = Gpus(self.clock, constants, self.memory, self.ledger)
        self.wire = Wire(constants, self.ledger)

    def install(self) -> None:
        """There is no way back, so this is for a process that does nothing else."""
        os.environ[batching.VARIABLE] = "false"  # The model has no batched copies.
        # As between hosts. Without one, peers are screened over plain TCP, which is not modelled.
        os.environ[SECRET_VARIABLE] = secrets.token_hex(32)
        bindings = importlib.import_module("nixl._bindings")
        Fabric(self.clock, self.constants, self.memory, self.wire, bindings, {}).install()
        Network(self.waiting, self.constants).install()
        self.gpus.install()
        self.waiting.install()
        replace(reactor, _ppoll=self.waiting.ppoll)
        replace(
            SideChannel,
            to_target=self._counted(SideChannel.to_target),
            to_source=self._counted(SideChannel.to_source),
        )

    def _counted(self, send: Callable[..., bool]) -> Callable[..., bool]:
        def count_and_send(*arguments: Any) -> bool:
            self.ledger.messages += 1
            return send(*arguments)

        return count_and_send
