"""A second NIXL agent beside a worker's own, for an option that NIXL sets for a whole agent or not at all."""

from abc import ABC, abstractmethod
from collections import Counter

from nixl_connector.config import Settings
from nixl_connector.handoff.data.io import TransportError
from nixl_connector.transport.worker.beacon import beacon_name, is_beacon_lit
from nixl_connector.transport.worker.nixl_agent import NixlAgent


class WithSecondAgent(NixlAgent, ABC):
    """It looks after the second agent's peers and writes. A subclass decides which writes those are."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._settings = settings
        self._second: NixlAgent | None = None  # Started for the first peer that might gain by it.
        self._second_users: Counter[str] = Counter()
        self.second_peers: set[str] = set()  # Those for which it has proved itself.

    def is_done(self, transfer: int) -> bool:
        if self._second and transfer not in self._transfers:
            return self._second.is_done(transfer)
        return super().is_done(transfer)

    def release(self, transfer: int) -> None:
        if self._second and transfer not in self._transfers:
            self._second.release(transfer)
        else:
            super().release(transfer)

    def disconnect(self, peer: str) -> None:
        super().disconnect(peer)
        if self._second and peer not in self._users:
            self.second_peers.discard(peer)
            for _ in range(self._second_users.pop(peer, 0)):
                self._second.disconnect(peer)

    def tidy(self) -> None:
        super().tidy()
        if self._second:
            self._second.tidy()

    def close(self) -> None:
        if self._second:
            self._second.close()
        super().close()

    @abstractmethod
    def _start_second(self) -> NixlAgent: ...

    def _second_for(self, peer: str) -> NixlAgent | None:
        """Only `connect` mends a connection, so once the second agent's has failed, the first takes over."""
        if self._second and peer in self._second._broken:
            self.second_peers.discard(peer)
        return self._second if peer in self.second_peers else None

    def _may_use_second(self, peer: str) -> bool:
        """A target judges our death by the first agent's connection, unless it has our beacon to go by."""
        return peer in self._writable and bool(is_beacon_lit(beacon_name(self._writable[peer])))

    def _connect_second(self, peer: str, *, on_gpu: bool) -> NixlAgent:
        """It is given the memory that is on a GPU, or else the rest. Raises SetupError or TransportError."""
        if self._second is None:
            second = self._start_second()
            try:
                for _, tensors in self._registered:
                    if tensors[0].is_cuda == on_gpu:
                        second.register(tensors)
            except TransportError:
                second.close()
                raise
            self._second = second
        self._second.connect(self._writable[peer])
        self._second_users[peer] += 1
        return self._second
