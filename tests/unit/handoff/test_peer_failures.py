import pytest

from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.commands import AskEnded, AskOutcome, AskReport, OpenAsk
from nixl_connector.handoff.names import Prompt
from nixl_connector.handoff.peer_failures import PeerFailures
from nixl_connector.handoff.scheduler.recv_set import RecvSet, RecvSpec
from nixl_connector.handoff.scheduler.weights import Weights
from nixl_connector.handoff.ticket import Ticket
from nixl_connector.metrics import MAX_NAMED_PEERS
from nixl_connector.trust import Address, AllowedPeers, Trust
from tests.unit.handoff.scheduling import Recorder

PEER = Address("127.0.0.1", 5600)
SPEC = RecvSpec(Prompt(range(70)), 69, required=False)
SECRET = Trust((b"new", b"old"), (AllowedPeers.parse("127.0.0.0/8"),))
ON_LOOPBACK = Trust()


class Engine(Recorder):
    def __init__(self, trust=ON_LOOPBACK):
        super().__init__()
        self.recvs = RecvSet(self, self.post, self.stats, Weights("", "engine"))
        self.recvs.add_watcher(PeerFailures(self.stats, trust))

    def ask(self, address=PEER, signature="", spec=SPEC):
        self.recvs.add("r", spec, Ticket(address, signature, "hold", 70))
        return self

    def end(self, reason, outcome=AskOutcome.MISSED, has_answered=True):
        ask = self.posted(OpenAsk)[-1].ask
        self.recvs.take_event(AskEnded(ask, outcome, reason, report=AskReport(has_answered)), 0)
        return self

    def unreachable(self, *ticket):
        return self.ask(*ticket).end(Reason.UNREACHABLE, has_answered=False)

    @property
    def failed(self):
        return {peer: count for peer, (count,) in self.stats.samples.get("PEER_FAILED", {}).items()}


@pytest.mark.parametrize("secret", SECRET.secrets)
def test_a_signed_address_is_named_although_nothing_ever_answered_there(secret):
    assert Engine(SECRET).unreachable(PEER, Trust((secret,)).sign(PEER)).failed == {str(PEER): 1}


@pytest.mark.parametrize("trust", [ON_LOOPBACK, Trust(insecure=True), SECRET])
def test_addresses_that_a_client_made_up_are_not(trust):
    engine = Engine(trust)
    for port in (1, 2, 3):
        engine.unreachable(Address("127.0.0.1", port), SECRET.sign(PEER))
    assert engine.failed == {"other": 3}


@pytest.mark.parametrize(("since", "label"), [(MAX_NAMED_PEERS - 1, str(PEER)), (MAX_NAMED_PEERS, "other")])
def test_a_peer_that_once_answered_is_named_when_it_is_dead_until_many_have_come_since(since, label):
    engine = Engine()
    for address in (PEER, *(Address("127.0.0.2", port) for port in range(since))):
        engine.ask(address).end(None, AskOutcome.LOADED)
    assert engine.unreachable().failed == {label: 1}


def test_a_request_counts_once_however_often_it_asks():
    engine = Engine().ask().end(Reason.TIMEOUT, AskOutcome.ASK_AGAIN).end(Reason.PEER_LOST)
    engine.recvs.remove("r")
    assert engine.failed == {str(PEER): 1}


def test_what_is_not_the_peers_doing_does_not_count_against_it():
    engine = Engine()
    for reason in (Reason.RESET, Reason.WEIGHTS, Reason.STALLED, Reason.NOT_HELD):
        engine.ask().end(reason)
    engine.ask(spec=RecvSpec(SPEC.prompt, 69, False, is_earlier_turn=True)).end(Reason.EXPIRED)
    engine.ask().recvs.remove("r")
    engine.ask().recvs.discard_all(Reason.RESET, 0)
    engine.recvs.add_missed("r", SPEC, Reason.UNTRUSTED, "", 0, Ticket(PEER))
    assert engine.failed == {}


@pytest.mark.parametrize(
    ("reason", "failed"), [(Reason.EVICTED, 0), (Reason.TIMEOUT, 1), (Reason.UNREACHABLE, 1)]
)
def test_a_shared_prefix_counts_only_if_the_peer_is_sick(reason, failed):
    engine = Engine()
    engine.recvs.add_prefix("r", SPEC, PEER, 1.0)
    assert engine.end(reason, has_answered=False).failed.get(str(PEER), 0) == failed
