"""Wraps one NIXL agent: its registered memory, peers and writes. Only one thread at a time may use it."""

import logging
import os
import secrets
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from nixl_connector import hosts
from nixl_connector.config import Settings
from nixl_connector.errors import SetupError
from nixl_connector.handoff.data.io import TransportError
from nixl_connector.handoff.wire import Area, Beacon
from nixl_connector.layout.extents import Runs, align
from nixl_connector.log import log
from nixl_connector.transport.worker import ucx_config
from nixl_connector.transport.worker.tcp_beacon import BeaconWatch, TcpBeacon
from nixl_connector.trust import LOOPBACK

INSTALL_NIXL = "Install it beside vLLM with `pip install 'nixl>=1.4.1'`."
# The progress thread sleeps on UCX's event descriptor. This only covers a wake-up that UCX might miss.
PROGRESS_TIMEOUT_US = 100_000
# Other backends' threads cannot be woken: they sleep for the whole of this whenever they find no work.
PROGRESS_PAUSE_US = 50
MAX_FORMER_PEERS = 4096
_MEMORY_SECTION = b"MemSection"  # In NIXL's metadata, between the addresses and the keys to memory.
_ENVIRONMENT = {
    "UCX_DEBUG_SIGNO": "0",  # Or UCX takes over SIGHUP.
    "UCX_RCACHE_MAX_UNRELEASED": "1024",  # Or its registration cache grows without bound.
    "UCX_TCP_CONN_NB": "y",  # Or dialling a peer that is cut off blocks the traffic with all others.
    "UCX_USE_MT_MUTEX": "y",  # Or the progress thread spins on a lock while the worker agent sends.
}
starting = threading.RLock()  # A backend reads the environment as it starts.


class Memory(NamedTuple):
    """The base addresses of registered areas on one device, for turning runs into NIXL descriptors."""

    addresses: np.ndarray[Any, np.dtype[np.int64]]
    gpu: int | None

    @classmethod
    def of(cls, areas: Sequence[Area]) -> "Memory":
        return cls(np.array([area.address for area in areas], np.int64), areas[0].gpu if areas else None)


@cache
def load_nixl() -> Any:
    """Import NIXL's private native module. Its public wrapper makes the progress thread spin on a core."""
    for variable, value in _ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    raise_exceptions = logging.raiseExceptions
    try:
        from nixl import _bindings
    except ImportError as error:
        raise SetupError(f"NIXL cannot be loaded: {error}. {INSTALL_NIXL}") from None
    finally:
        logging.raiseExceptions = raise_exceptions  # Importing NIXL clears it for the whole process.
    return _bindings


def _light_beacon() -> TcpBeacon | None:
    host = hosts.public_address(os.environ) or LOOPBACK
    try:
        return TcpBeacon(hosts.own_address(host))
    except OSError as error:
        log.warning(
            "Peers will not notice this worker's death, as it cannot listen at %s (%s). Set VLLM_HOST_IP to "
            "an address of this host.",
            host,
            error,
        )
        return None


class NixlAgent:
    def __init__(self, settings: Settings) -> None:
        self._nixl = load_nixl()
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = PROGRESS_TIMEOUT_US if set(settings.backends) == {"UCX"} else PROGRESS_PAUSE_US
        config.useListenThread = False  # It would hand metadata to anyone, on every interface.
        try:
            self._agent = self._call(self._nixl.nixlAgent, secrets.token_hex(12), config)
        except TransportError as error:
            raise SetupError(f"NIXL cannot start an agent ({error}). See `nixl-connector doctor`.") from None
        self._registered: list[tuple[Any, Sequence[torch.Tensor]]] = []
        self._users: Counter[str] = Counter()
        self._broken: set[str] = set()
        self._former: dict[str, None] = {}  # Peers that were disconnected before, oldest first.
        self._parked: set[str] = set()  # Peers that stay connected with no user: see `disconnect`.
        self._writable: dict[str, bytes] = {}  # The metadata of peers whose keys are loaded.
        self._unwatchable: set[str] = set()
        self._transfers: dict[int, str] = {}
        self._ended_when_posted = False  # The last write.
        self.watches: dict[str, BeaconWatch] = {}  # Only on LIBFABRIC.
        # As NIXL's own agent does, it goes on with those that it can start.
        with starting:
            outcomes = [(name, self._create_backend(name, settings)) for name in settings.backends]
        problems = [problem for _, problem in outcomes if problem]
        started = {name for name, problem in outcomes if problem is None}
        # UCX flushes each write. Others may report one as done while it is still on its way.
        self.done_is_delivery = started == {"UCX"}
        # LIBFABRIC greets a peer only once, and may retry a message to a dead one for ever.
        self._has_libfabric = "LIBFABRIC" in started
        self.has_only_libfabric = started == {"LIBFABRIC"}
        if len(problems) == len(settings.backends):
            raise SetupError(f"No NIXL backend can be started: {' '.join(problems)}")
        for problem in problems:
            log.warning("Going on without one of the backends. %s", problem)
        self._beacon = _light_beacon() if self._has_libfabric else None
        self.beacon = self._beacon.info if self._beacon else None

    def register(self, tensors: Sequence[torch.Tensor]) -> tuple[Area, ...]:
        """Register memory with NIXL. The tensors must be flat, of bytes, and on one device."""
        gpu = None if tensors[0].device.type == "cpu" else tensors[0].device.index
        areas = tuple(Area(tensor.data_ptr(), len(tensor), gpu) for tensor in tensors)
        entries = [(area.address, area.nbytes, gpu or 0, "") for area in areas]
        descriptors = self._nixl.nixlRegDList(self._segment(gpu), entries)
        self._call(self._agent.registerMem, descriptors, [])
        self._registered.append((descriptors, tensors))
        return areas

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def connect(self, metadata: bytes, beacon: Beacon | None = None, *, to_write: bool = True) -> str:
        """Load a peer's metadata, and return NIXL's name for it. Each call needs its own `disconnect`."""
        loaded = metadata if to_write else self._without_keys(metadata)
        try:
            peer = str(self._call(self._agent.loadRemoteMD, loaded).decode(errors="replace"))
        except TransportError:
            # NIXL drops the connection of a peer whose keys fail to load. That must not count as its death.
            self._unwatchable.update(user for user in self._users if user.encode() in metadata)
            raise
        if self._has_libfabric and beacon is not None and peer not in self.watches:
            self.watches[peer] = BeaconWatch(beacon)
        if to_write:
            self._writable[peer] = metadata
        if peer in self._broken and not self._has_libfabric:  # NIXL would keep the dead endpoint.
            self._remove(peer)
            self._call(self._agent.loadRemoteMD, self._writable.get(peer, loaded))
        self._users[peer] += 1
        self._parked.discard(peer)
        return peer

    def disconnect(self, peer: str) -> None:
        """Undo one `connect`. The last one removes the peer from NIXL, unless it was removed once before.

        UCX keeps a removed peer's socket for as long as both agents live, and never reuses it. So a peer that
        has come back stays connected until it is lost, or each return would leak a socket. On LIBFABRIC
        every peer stays: one that was removed would not answer a second greeting.
        """
        self._users[peer] -= 1
        if self._users[peer]:
            return
        del self._users[peer]
        self._writable.pop(peer, None)
        self._unwatchable.discard(peer)
        if watch := self.watches.pop(peer, None):
            watch.close()
        if self._has_libfabric or (peer in self._former and peer not in self._broken):
            self._parked.add(peer)
            return
        self._remove(peer)
        self._former[peer] = None
        if len(self._former) > MAX_FORMER_PEERS:
            del self._former[next(iter(self._former))]

    def write(
        self, peer: str, local: Memory, source: Runs, remote: Memory, target: Runs, notification: bytes = b""
    ) -> tuple[int, int]:
        """Post a write, and return its handle and descriptor count. On one host this call does the copy.

        The peer gets the notification after the last byte, but on UCX only once `is_done` has seen that.
        """
        source, target = align(source, target)
        lists = self._descriptors(local, source), self._descriptors(remote, target)
        return self._post(peer, lists, notification), len(source)

    def write_area(self, peer: str, source: Area, target: Area, notification: bytes) -> int:
        """Like `write` for a single descriptor, at a fraction of its time in Python."""
        lists = [
            self._nixl.nixlXferDList(self._segment(area.gpu), [(area.address, area.nbytes, area.gpu or 0)])
            for area in (source, target)
        ]
        return self._post(peer, lists, notification)

    def is_done(self, transfer: int) -> bool:
        """Whether a write has finished. Once this returns True or raises, the handle has been released."""
        done = self._progress(self._agent.getXferStatus, transfer)
        if done:
            self.release(transfer)
        return done

    def release(self, transfer: int) -> None:
        """Release a write's handle. That does not cancel it: an unfinished write may still land."""
        del self._transfers[transfer]
        with suppress(TransportError):
            self._call(self._agent.releaseXferReq, transfer)

    @property
    def sees_deaths(self) -> bool:
        return not self._has_libfabric

    def has_lost(self, peer: str) -> bool:
        """Whether the connection has failed. That can take two calls to show. A freeze is no failure."""
        if not self.sees_deaths:  # LIBFABRIC cannot tell, and asking could block this thread for ever.
            return False
        with suppress(TransportError):
            self.notify(peer, b"?")
        return peer in self._broken and peer not in self._unwatchable

    def notify(self, peer: str, notification: bytes) -> None:
        self._refuse_if_dead(peer)
        try:
            self._call(self._agent.genNotif, peer, notification)
        except TransportError:
            self._broken.add(peer)
            raise

    def take_notifications(self) -> list[bytes]:
        """They must be taken regularly, since NIXL queues them without bound."""
        return [frame for frames in self._call(self._agent.getNotifs, {}, []).values() for frame in frames]

    def tidy(self) -> None:
        for peer in [peer for peer in self._parked if self.has_lost(peer)]:
            self._parked.remove(peer)
            self._remove(peer)

    def close(self) -> None:
        for transfer in list(self._transfers):
            self.release(transfer)
        for peer in (*self._users, *self._parked):
            self._remove(peer)
        for descriptors, _ in self._registered:
            with suppress(TransportError):
                self._call(self._agent.deregisterMem, descriptors, [])
        del self._agent  # Ends the progress thread, which must not outlive the memory.
        self._registered.clear()
        for watch in self.watches.values():
            watch.close()
        if self._beacon:  # Last, since peers take it for proof that nothing more is written.
            self._beacon.close()

    def _create_backend(self, backend: str, settings: Settings) -> str | None:
        """Returns why it cannot be started, if it cannot."""
        if backend not in (plugins := self._agent.getAvailPlugins()):
            return f"backends names {backend!r}, but this NIXL has only {', '.join(plugins)}."
        params = {"num_threads": str(settings.num_threads)} if settings.num_threads else {}
        if backend == "UCX":
            params |= ucx_config.checked_params(settings.ucx_backend_params, os.environ)
        try:
            self._call(self._agent.createBackend, backend, params)
        except TransportError as error:
            if backend != "UCX":
                return (
                    f"NIXL cannot start its {backend} backend ({error}), as when this host lacks its "
                    "library, driver or device. Install those, or take it out of backends."
                )
            chosen = ", ".join(
                f"{name}={os.environ.get(name, '(unset)')}" for name in ("UCX_TLS", "UCX_NET_DEVICES")
            )
            return (
                f"NIXL cannot start its UCX backend ({error}) with {chosen}. Unset or correct these "
                "and ucx_backend_params; `nixl-connector doctor` lists what this host has."
            )
        return None

    def _without_keys(self, metadata: bytes) -> bytes:
        """Strip the memory keys from a peer's metadata, for a connection that only watches the peer.

        UCX maps a GPU's memory as it loads the key, and keeps it mapped, and so allocated, after the peer has
        died. NIXL can leave the keys out only on the peer's side, which an older release does not ask of it.
        """
        ours = self._agent.getLocalPartialMD(self._nixl.nixlRegDList(self._nixl.DRAM_SEG), True, [])
        addresses, section, _ = metadata.partition(_MEMORY_SECTION)
        return addresses + section + bytes(ours).rpartition(_MEMORY_SECTION)[2] if section else metadata

    def _refuse_if_dead(self, peer: str) -> None:
        """LIBFABRIC over TCP would dial it for ever. A peer that is still dying gets past this check."""
        if peer in self.watches and self.watches[peer].is_in_doubt():
            raise TransportError("the peer's worker has died, or is cut off")

    def _remove(self, peer: str) -> None:
        self._broken.discard(peer)
        with suppress(TransportError):  # Some versions of NIXL remove a failed peer themselves.
            self._call(self._agent.invalidateRemoteMD, peer)

    def _post(self, peer: str, lists: Sequence[Any], notification: bytes) -> int:
        self._refuse_if_dead(peer)
        if self._has_libfabric:
            # The peer never forgets a write that has none. When its 16-bit number comes round again, that
            # write counts towards the new one, whose notification is then delivered before its bytes.
            notification = notification or b"?"
        transfer = int(
            self._call(self._agent.createXferReq, self._nixl.NIXL_WRITE, *lists, peer, notification, [])
        )
        self._transfers[transfer] = peer
        self._ended_when_posted = self._progress(self._agent.postXferReq, transfer, notification)
        return transfer

    def _progress(self, call: Any, transfer: int, *arguments: object) -> bool:
        try:
            status = self._call(call, transfer, *arguments)
            if status not in (self._nixl.NIXL_SUCCESS, self._nixl.NIXL_IN_PROG):
                raise TransportError(str(status))
        except TransportError:
            self._broken.add(self._transfers[transfer])
            self.release(transfer)
            raise
        return bool(status == self._nixl.NIXL_SUCCESS)

    def _descriptors(self, memory: Memory, runs: Runs) -> Any:
        table = np.empty((len(runs), 3), np.int64)
        table[:, 0], table[:, 1], table[:, 2] = (
            memory.addresses[runs.region] + runs.offset,
            runs.length,
            memory.gpu or 0,
        )
        return self._nixl.nixlXferDList(self._segment(memory.gpu), table)

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    @staticmethod
    def _call(function: Any, *arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise TransportError(f"{type(error).__name__}: {error}") from None
