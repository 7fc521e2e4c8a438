"""What a running engine says about itself on its side channel, and whether two of them suit each other."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nixl_connector.config import HOST_VARIABLE, MODULE, MODULE_KEY, PORT_VARIABLE, SECRET_VARIABLE, Settings
from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff import wire
from nixl_connector.handoff.control.context import RETRY_S, lanes_between
from nixl_connector.layout.geometry import Incompatible
from nixl_connector.tools.channel import Channel, NoAnswer
from nixl_connector.tools.doctor.findings import Finding, Status
from nixl_connector.transport.control.screening import Found
from nixl_connector.trust import Address, Trust

ANSWER_S = 8.0
_WHERE = (
    f"Give the engine's {HOST_VARIABLE} and {PORT_VARIABLE} (plus its DP rank), which it logs at start-up."
)
_NOT_REACHED = "reach", f"{_WHERE} Check that it has finished starting, and that no firewall is in the way."
_REMEDIES: dict[str, tuple[str, str]] = {
    Found.OPEN: ("secret", f"Give that engine the same {SECRET_VARIABLE}, or unset it here."),
    Found.LOCKED: (
        "secret",
        f"Set {SECRET_VARIABLE} here as that engine has it. While a secret is being changed, give the whole "
        "list, as in old,new: an engine loads from peers with any in its list, but listens with the first.",
    ),
    Found.BUILT_IN: (
        "reach",
        "It was sent no message, and is unharmed. The two connectors cannot exchange KV: to run this one, "
        f'add "{MODULE_KEY}": "{MODULE}" to that engine\'s --kv-transfer-config.',
    ),
    Found.HTTP: ("reach", f"{_WHERE} Or check engines by their URLs, with --prefill and --decode."),
    Found.OTHER: ("reach", _WHERE),
}


class Peer(NamedTuple):
    address: Address
    info: wire.EngineInfo
    versions: Sequence[int]

    @property
    def receives(self) -> bool:
        return any(rank.slots for rank in self.info.ranks)


def ask(channel: Channel, address: Address, message: wire.FromTarget, timeout_s: float) -> wire.FromSource:
    """Repeats the message until it is answered, as an engine would. Raises NoAnswer."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        channel.send(address, wire.encode(message))
        while time.monotonic() < deadline and channel.wait(address, RETRY_S):
            try:
                answer = wire.decode_from_source(channel.receive(address, 0))
            except BadInput:
                raise NoAnswer("what answers is no engine of a release that this one can read") from None
            if answer.session == message.session:
                return answer
    raise NoAnswer(f"it did not answer within {timeout_s:g} s")


def inquire(channel: Channel, address: Address) -> wire.InquiryReply:
    answer = ask(channel, address, wire.Inquiry(secrets.token_hex(12)), ANSWER_S)
    if not isinstance(answer, wire.InquiryReply):
        raise NoAnswer("it does not describe itself")
    return answer


def meet(address: Address, trust: Trust) -> tuple[Peer | None, list[Finding]]:
    """Asks an engine to describe itself. The peer is None unless it answers and shares a wire version."""
    where: dict[str, str | float] = {"peer": str(address)}
    try:
        with Channel(trust) as channel:
            reply = inquire(channel, address)
    except NoAnswer as error:
        check, remedy = _REMEDIES.get(str(error), _NOT_REACHED)
        return None, [Finding(check, Status.FAIL, f"{address}: {error}.", remedy, where)]

    peer = Peer(address, reply.info, reply.versions)
    role = "sends and receives" if peer.receives else "only sends"
    proof = "It shares this secret." if trust.secrets else "It has no secret either."
    found = [
        Finding(
            "reach", Status.OK, f"{address} has {len(peer.info.ranks)} worker(s) and {role}.", data=where
        ),
        Finding("secret", Status.OK, proof, data=where),
    ]
    if common := set(peer.versions) & set(wire.VERSIONS):
        return peer, [*found, Finding("wire", Status.OK, f"Version {max(common)}.", data=where)]
    message = f"It speaks wire versions {peer.versions}, and this release {wire.VERSIONS}."
    return None, [*found, Finding("wire", Status.FAIL, message, "Install one release on both.", where)]


def check_pair(first: Peer, second: Peer, settings: Settings) -> Iterator[Finding]:
    directions = [(a, b) for a, b in ((first, second), (second, first)) if b.receives]
    if not directions:
        yield Finding("compatible", Status.FAIL, "Neither engine receives KV.", Reason.WRONG_ROLE.advice)
    for source, target in directions:
        way = f"{source.address} to {target.address}"
        try:
            if not set(source.versions) & set(target.versions):
                raise Incompatible("the wire version", source.versions, target.versions)
            lanes_between(source.info, target.info, settings)
        except Incompatible as error:
            data: dict[str, str | float] = {
                "field": error.field,
                "sender": str(error.source),
                "receiver": str(error.target),
            }
            # The way back matters only to engines that hand a conversation's KV back.
            is_usual = (source, target) == directions[0]
            status = Status.FAIL if is_usual else Status.WARN
            yield Finding("compatible", status, f"{way}: {error}.", Reason.INCOMPATIBLE.advice, data)
        else:
            yield Finding("compatible", Status.OK, f"KV can go from {way}.")
