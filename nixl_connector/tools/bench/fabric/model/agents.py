"""NIXL's native agent and descriptor lists, over the modelled link. The names of methods are NIXL's.

A call holds the GIL or lets it go as it does in NIXL 1.5.1. Transfers behave as they do on UCX.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from nixl_connector.tools.bench.fabric.constants import Constants
from nixl_connector.tools.bench.fabric.model.clock import US, Clock
from nixl_connector.tools.bench.fabric.model.ledger import Area
from nixl_connector.tools.bench.fabric.model.link import Wire
from nixl_connector.tools.bench.fabric.model.memory import Memory
from nixl_connector.tools.bench.fabric.model.waiting import replace

Table = np.ndarray[Any, np.dtype[np.int64]]  # A row for each descriptor: address, length and device.
SPLIT_FROM_DESCRIPTORS = 1024  # UCX's posting threads take no smaller transfer.
_MEMORY_SECTION = b"MemSection"  # In metadata, between an agent's address and its keys.


@dataclass(frozen=True)
class Fabric:
    clock: Clock
    constants: Constants
    memory: Memory
    wire: Wire
    bindings: Any  # NIXL's native module, whose enumerations and errors stay in use.
    agents: dict[str, "Agent"]

    def install(self) -> None:
        clock, list_s = self.clock, self.constants.descriptor_list_us * US

        class Descriptors:
            @clock.modelled
            def __init__(self, segment: object, entries: Any = ()) -> None:
                if not isinstance(entries, np.ndarray):
                    entries = np.array([entry[:3] for entry in entries], np.int64).reshape(-1, 3)
                self.table = entries.view(np.int64)
                clock.hold(len(entries) * list_s)

            def descCount(self) -> int:
                return len(self.table)

        calls = {name: clock.modelled(call) for name, call in vars(Agent).items() if name[0] != "_"}
        timed_agent = type("nixlAgent", (Agent,), calls)
        replace(
            self.bindings,
            nixlAgent=lambda name, config: timed_agent(self, name),
            nixlXferDList=type("nixlXferDList", (Descriptors,), {}),
            nixlRegDList=type("nixlRegDList", (Descriptors,), {}),
        )


class _Prepared:
    """What is needed of a prepared list. It can have millions of rows, so little is kept."""

    def __init__(self, peer: str, table: Table, area: Area) -> None:
        self.peer, self.area = peer, area
        addresses, lengths = table[:, 0], table[:, 1]
        self.touches_next = np.diff(addresses) == lengths[:-1]
        is_uniform = (lengths == lengths[0]).all()
        self.lengths = np.broadcast_to(int(lengths[0]), len(table)) if is_uniform else lengths.copy()


@dataclass
class _Transfer:
    peer: str
    is_write: bool
    local: Area
    remote: Area
    nbytes: int
    descriptors: int
    notification: bytes
    posted_s: float = 0.0
    posting_s: float = 0.0
    ends_s: float | None = None


class Agent:
    def __init__(self, fabric: Fabric, name: str) -> None:
        self._fabric, self._name = fabric, name
        self._clock, self._constants, self._nixl = fabric.clock, fabric.constants, fabric.bindings
        self._call_s = fabric.constants.nixl_call_us * US
        self._posting_threads = 1
        self._registered: list[list[int]] = []  # Address and length.
        self._keys: dict[str, list[list[int]]] = {}  # What each loaded peer has registered.
        self._handles = itertools.count(1)
        self._lists: dict[int, _Prepared] = {}
        self._transfers: dict[int, _Transfer] = {}
        self._writes_until_s: defaultdict[str, float] = defaultdict(float)  # By peer.
        self._notifications: list[tuple[str, bytes]] = []
        fabric.agents[name] = self

    def getAvailPlugins(self) -> list[str]:
        return ["UCX"]

    def createBackend(self, backend: str, params: dict[str, str]) -> int:
        self._posting_threads = max(1, int(params.get("num_threads", 0)))
        return next(self._handles)

    def getBackendParams(self, backend: object) -> tuple[dict[str, str], list[str]]:
        return {}, ["DRAM_SEG", "VRAM_SEG"]

    getPluginParams = getBackendParams

    def registerMem(self, descriptors: Any, backends: object = ()) -> None:
        self._registered += descriptors.table[:, :2].tolist()

    def deregisterMem(self, descriptors: Any, backends: object = ()) -> None:
        for entry in descriptors.table[:, :2].tolist():
            self._registered.remove(entry)

    def getLocalMD(self) -> bytes:
        return self._metadata(self._registered)

    def getLocalPartialMD(self, descriptors: Any, with_address: bool, backends: object = ()) -> bytes:
        return self._metadata(descriptors.table[:, :2].tolist())

    def loadRemoteMD(self, metadata: bytes) -> bytes:
        name, _, keys = metadata.partition(_MEMORY_SECTION)
        self._keys.setdefault(name.decode(), []).extend(msgspec.json.decode(keys))
        return name

    def invalidateRemoteMD(self, peer: str | bytes) -> None:
        del self._keys[self._loaded(peer)]

    def checkRemoteMD(self, peer: str | bytes, descriptors: object) -> Any:
        return self._nixl.NIXL_SUCCESS if _text(peer) in self._keys else self._nixl.NIXL_ERR_NOT_FOUND

    def makeConnection(self, peer: str | bytes, backends: object = ()) -> None:
        self._loaded(peer)

    def prepXferDlist(self, peer: str | bytes, descriptors: Any, backends: object = ()) -> int:
        peer, table = _text(peer), descriptors.table
        registered = (
            self._registered if peer == self._nixl.NIXL_INIT_AGENT else self._keys[self._loaded(peer)]
        )
        self._lists[handle := next(self._handles)] = _Prepared(peer, table, self._area_of(table, registered))
        return handle

    def releasedDlistH(self, handle: int) -> None:
        del self._lists[handle]

    def makeXferReq(
        self,
        operation: object,
        local_list: int,
        local_rows: Any,
        remote_list: int,
        remote_rows: Any,
        notification: bytes = b"",
        backends: object = (),
        skip_merge: bool = False,
    ) -> int:
        local, remote = self._lists[local_list], self._lists[remote_list]
        local_rows, remote_rows = np.asarray(local_rows), np.asarray(remote_rows)
        nbytes = self._paired_bytes(local.lengths[local_rows], remote.lengths[remote_rows])
        # NIXL joins descriptors that follow each other on both sides, in the list and in memory.
        in_order = np.flatnonzero((np.diff(local_rows) == 1) & (np.diff(remote_rows) == 1))
        joined = local.touches_next[local_rows[in_order]] & remote.touches_next[remote_rows[in_order]]
        descriptors = len(local_rows) - (0 if skip_merge else int(np.count_nonzero(joined)))
        is_write = operation == self._nixl.NIXL_WRITE
        return self._request(
            _Transfer(remote.peer, is_write, local.area, remote.area, nbytes, descriptors, notification)
        )

    def createXferReq(
        self,
        operation: object,
        local: Any,
        remote: Any,
        peer: str | bytes,
        notification: bytes = b"",
        backends: object = (),
    ) -> int:
        peer, nbytes = self._loaded(peer), self._paired_bytes(local.table[:, 1], remote.table[:, 1])
        areas = self._area_of(local.table, self._registered), self._area_of(remote.table, self._keys[peer])
        is_write = operation == self._nixl.NIXL_WRITE
        return self._request(_Transfer(peer, is_write, *areas, nbytes, len(local.table), notification))

    def postXferReq(self, handle: int, notification: bytes = b"") -> Any:
        transfer, constants = self._transfers[handle], self._constants
        self._clock.catch_up()
        threads = self._posting_threads if transfer.descriptors >= SPLIT_FROM_DESCRIPTORS else 1
        transfer.notification = notification or transfer.notification
        transfer.posted_s = self._clock.now_s()
        transfer.posting_s = (
            constants.write_us + transfer.descriptors * constants.descriptor_us / threads
        ) * US
        source, target = (transfer.local, transfer.remote)[:: 1 if transfer.is_write else -1]
        posting_s = transfer.posted_s + constants.write_us * US, transfer.posted_s + transfer.posting_s
        transfer.ends_s = self._fabric.wire.carry(
            source, target, transfer.nbytes, transfer.descriptors, posting_s
        )
        if transfer.is_write:
            self._writes_until_s[transfer.peer] = transfer.ends_s - constants.link_latency_us * US
        self._clock.release(transfer.posting_s)
        return self._nixl.NIXL_IN_PROG

    def getXferStatus(self, handle: int) -> Any:
        transfer = self._transfers[handle]
        if transfer.ends_s is None:
            raise self._nixl.nixlNotPostedError("the transfer has not been posted")
        is_done = self._clock.now_s() >= transfer.ends_s
        if is_done and transfer.notification:  # On UCX nothing but this call sends it.
            self._notify(transfer.peer, transfer.notification)
            transfer.notification = b""
        self._clock.release(self._call_s)
        return self._nixl.NIXL_SUCCESS if is_done else self._nixl.NIXL_IN_PROG

    def getXferTelemetry(self, handle: int) -> Any:
        transfer = self._transfers[handle]
        self._clock.hold(self._call_s)
        return SimpleNamespace(
            postDuration=transfer.posting_s / US,
            xferDuration=(self._clock.now_s() - transfer.posted_s) / US,
            totalBytes=transfer.nbytes,
            descCount=transfer.descriptors,
        )

    def releaseXferReq(self, handle: int) -> None:
        del self._transfers[handle]
        self._clock.hold(self._call_s)

    def genNotif(self, peer: str | bytes, message: bytes | str, backends: object = ()) -> None:
        self._notify(self._loaded(peer), message.encode() if isinstance(message, str) else message)
        self._clock.release(self._call_s)

    def getNotifs(self, found: dict[str, list[bytes]], backends: object = ()) -> dict[str, list[bytes]]:
        self._clock.catch_up()
        found = {sender: list(messages) for sender, messages in found.items()}
        for sender, message in self._notifications:
            found.setdefault(sender, []).append(message)
        self._notifications.clear()
        self._clock.release(self._call_s)
        return found

    def _metadata(self, keys: list[list[int]]) -> bytes:
        return self._name.encode() + _MEMORY_SECTION + msgspec.json.encode(keys)

    def _loaded(self, peer: str | bytes) -> str:
        if (name := _text(peer)) not in self._keys:
            raise self._nixl.nixlNotFoundError(f"the metadata of {name} is not loaded")
        return name

    def _notify(self, peer: str, message: bytes) -> None:
        leaves_s = self._clock.now_s()
        if self._constants.notifications_queue:
            leaves_s = max(leaves_s, self._writes_until_s[peer])
        inbox = self._fabric.agents[peer]._notifications
        arrives_s = leaves_s + self._constants.notification_us * US
        self._clock.at(arrives_s, lambda _: inbox.append((self._name, message)))

    def _paired_bytes(self, local_lengths: Table, remote_lengths: Table) -> int:
        if not len(local_lengths) or not np.array_equal(local_lengths, remote_lengths):
            raise self._nixl.nixlInvalidParamError("the lists are empty, or their lengths differ")
        return int(local_lengths.sum())

    def _request(self, transfer: _Transfer) -> int:
        self._transfers[handle := next(self._handles)] = transfer
        self._clock.release(self._call_s + transfer.descriptors * self._constants.descriptor_list_us * US)
        return handle

    def _area_of(self, table: Table, registered: list[list[int]]) -> Area:
        first, end = int(table[:, 0].min()), int(table[table[:, 0].argmax(), :2].sum())
        area = self._fabric.memory.area_at(first)
        if area is None or end > area.end:
            raise NotImplementedError("the modelled link carries a transfer only within one modelled area")
        for address in first, end - 1:
            if not any(start <= address < start + length for start, length in registered):
                raise self._nixl.nixlNotFoundError("the memory is not registered, or its key is not loaded")
        return area


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name
