"""Counts each failed load against its peer. The control thread counts those that succeed."""

from collections import OrderedDict

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.scheduler.recv_set import Recv
from nixl_connector.metrics import MAX_NAMED_PEERS, OTHER_PEERS, Metric, Stats
from nixl_connector.trust import Address, Trust

_NOT_THE_PEERS_FAULT = (Reason.RESET, Reason.WEIGHTS, Reason.STALLED, Reason.NOT_HELD)


class PeerFailures:
    """Any client can write a ticket, so an address becomes a label only if an engine is known to have had it.

    A signature shows that, and so does an answer. Leave to dial it does not: that can cover a network.
    """

    def __init__(self, stats: Stats, trust: Trust) -> None:
        self._stats, self._secrets = stats, Trust(trust.secrets)
        self._answered: OrderedDict[Address, None] = OrderedDict()  # The most recent last.

    def recv_began(self, recv: Recv) -> None:
        pass

    def recv_ended(self, recv: Recv, *, is_loaded: bool) -> None:
        if recv.ticket is None or recv.report is None:
            return
        address = recv.ticket.address
        if recv.report.has_answered or recv.is_optional:  # Only a peer's own offer leads to a prefix's load.
            self._note_answer(address)
        if recv.reason is None or recv.reason in _NOT_THE_PEERS_FAULT or recv.is_usual_miss:
            return
        is_known = address in self._answered or self._is_signed(address, recv.ticket.signature)
        self._stats.add(Metric.PEER_FAILED, label=str(address) if is_known else OTHER_PEERS)

    def _is_signed(self, address: Address, signature: str) -> bool:
        return bool(self._secrets.secrets) and self._secrets.may_dial(address, signature)

    def _note_answer(self, address: Address) -> None:
        self._answered[address] = None
        self._answered.move_to_end(address)
        if len(self._answered) > MAX_NAMED_PEERS:
            self._answered.popitem(last=False)
