"""Keeps the control thread told of the addresses that `prefix_peers` stands for."""

import threading
from collections.abc import Callable, Sequence

from nixl_connector import hosts
from nixl_connector.log import log
from nixl_connector.trust import Address

REFRESH_S = 5.0


class PeerResolver:
    """It has a thread of its own, since a look-up of a name can block for many seconds."""

    def __init__(
        self, peers: Sequence[Address], own: Address, tell: Callable[[frozenset[Address]], None]
    ) -> None:
        self._peers, self._own, self._tell = peers, own, tell
        self._ips: dict[str, list[str]] = {peer.host: [peer.host] for peer in peers if peer.ip is not None}
        self._names = list(dict.fromkeys(peer.host for peer in peers if peer.ip is None))
        self._told: frozenset[Address] = frozenset()
        self._stopped = threading.Event()
        self._publish()
        if self._names:
            threading.Thread(target=self._run, name="nixl-resolver", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            for name in self._names:
                self._resolve(name)
                self._publish()
            self._stopped.wait(REFRESH_S)

    def _resolve(self, name: str) -> None:
        found = hosts.resolve(name)
        # A host with both kinds of address is one engine, and listens on IPv4.
        found = [ip for ip in found if ":" not in ip] or found
        if not found and name not in self._ips:
            log.warning("%s in prefix_peers has no address yet. It is tried every %g s.", name, REFRESH_S)
        # If the resolver fails the engines are still there, and one that has gone costs nothing.
        self._ips[name] = found or self._ips.get(name, [])

    def _publish(self) -> None:
        found = {Address(ip, peer.port) for peer in self._peers for ip in self._ips.get(peer.host, ())}
        if (others := frozenset(found - {self._own})) != self._told:
            self._told = others
            self._tell(others)
