"""Why a request did not get its KV from a peer, and what the operator can do about it."""

from collections import Counter
from enum import StrEnum

from nixl_connector.log import log, printable

WARNING_INTERVAL_S = 10.0


class Reason(StrEnum):
    """Each member has a value, which is sent in messages and labels the fallback counter, and a remedy."""

    advice: str

    BAD_TICKET = (
        "bad_ticket",
        "The router must pass on the prefill engine's kv_transfer_params unchanged, "
        "and both engines must run this connector.",
    )
    UNTRUSTED = (
        "untrusted",
        "Give both engines the same NIXL_CONNECTOR_SECRET, or list the peer in allowed_peers.",
    )
    WRONG_ROLE = (
        "wrong_role",
        "A kv_producer loads no KV: send the request to a decode engine, or use kv_both.",
    )
    UNREACHABLE = (
        "unreachable",
        "Check that the peer runs, with this connector and the same NIXL_CONNECTOR_SECRET, and that its "
        "VLLM_NIXL_SIDE_CHANNEL_HOST can be reached from here: `nixl-connector doctor --peer` tells.",
    )
    INCOMPATIBLE = "incompatible", "Start both engines with the same value."
    UNKNOWN = "unknown", "The ticket was used already, or the prefill ran on another engine or rank."
    NOT_ARRIVED = (
        "not_arrived",
        "No request with this prompt reached the peer in time. Send it the prefill leg, with the same chat "
        "template and DP rank, or raise kv_arrival_timeout there. If a prefill URL of vllm-router has "
        "several engines behind it, turn concurrent_dispatch off on them and restart the router.",
    )
    REJECTED = "rejected", "The prefill engine refused its leg of the request: see its log."
    NOT_HELD = "not_held", "The prefill engine cannot hand over this kind of request; no action is needed."
    MISMATCH = (
        "mismatch",
        "Send both legs the same prompt, media, LoRA and cache_salt, through the same chat template. "
        "`nixl-connector doctor --prefill URL --decode URL` compares the engines' templates.",
    )
    EXPIRED = (
        "expired",
        "Check that the router passes the prefill engine's kv_transfer_params on with the decode leg. If it "
        "does, send that leg sooner, or raise kv_lease_duration on the prefill engine.",
    )
    EVICTED = (
        "evicted",
        "The peer needed the memory. Send the decode leg sooner, or raise kv_grace_period there.",
    )
    ABORTED = "aborted", "The request was aborted on the peer: see its log."
    PREEMPTED = "preempted", "The peer is short of KV cache: give it more, or send it fewer requests at once."
    RESET = "reset", "A cache was reset or an engine paused; no action is needed."
    WEIGHTS = "weights", "Finish the weight update on every engine and reset their prefix caches."
    STALLED = (
        "stalled",
        "Peers do not keep memory for an engine that is paused, frozen or stuck in a step. If it was not "
        "paused, check its GPUs; if its steps are that long, raise kv_lease_duration and kv_load_timeout.",
    )
    TIMEOUT = (
        "timeout",
        "Check the peer and the network, or raise kv_load_timeout if its steps are that long.",
    )
    PEER_LOST = "peer_lost", "The peer stopped or restarted: see its log."
    PEER_STALLED = (
        "peer_stalled",
        "The peer has timed out, and is not asked again until it answers. Revive it or end it.",
    )
    TRANSPORT = (
        "transport",
        "Run `nixl-connector doctor --peer HOST:PORT`, and check UCX_TLS and UCX_NET_DEVICES.",
    )
    CHECKSUM = "checksum", "Bytes changed on the way. Run `nixl-connector conformance` across this link."
    OVERLOADED = (
        "overloaded",
        "A limit on peers or open hand-offs was reached: spread the load over more engines.",
    )
    INTERNAL = "internal", "This is a bug in nixl-connector: please report it with the traceback in the log."

    def __new__(cls, value: str, advice: str) -> "Reason":
        member = str.__new__(cls, value)
        member._value_, member.advice = value, advice
        return member

    @classmethod
    def _missing_(cls, value: object) -> "Reason":
        """Read a reason that only a later release has as UNKNOWN, so that its message still decodes."""
        return cls.UNKNOWN

    @property
    def is_failure(self) -> bool:
        """Whether `kv_load_failure_policy` applies. A miss that we or the operator chose never fails."""
        return self not in _CHOSEN


_CHOSEN = {
    Reason.NOT_HELD,
    Reason.EVICTED,
    Reason.PREEMPTED,
    Reason.RESET,
    Reason.WEIGHTS,
    Reason.STALLED,
    Reason.PEER_STALLED,
    Reason.OVERLOADED,
}


class Declined(StrEnum):
    """Why a prefix that a peer had cached was not loaded. That is no fallback, as none was promised."""

    COST = "cost"
    EVICTED = "evicted"
    WEIGHTS = "weights"
    OVERLOADED = "overloaded"
    RESET = "reset"
    TIMEOUT = "timeout"
    FAILED = "failed"

    @classmethod
    def of(cls, reason: Reason) -> "Declined":
        return cls.__members__.get(reason.name, cls.FAILED)


class Warnings:
    """Logs each reason with its remedy at most once in an interval, so that clients cannot flood the log."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}
        self._withheld: Counter[str] = Counter()

    def warn(self, reason: Reason, now: float, what: str, detail: str = "") -> None:
        cause = f"{reason}: {printable(detail)}" if detail else reason
        self.warn_of(reason, now, f"{what} ({cause})", reason.advice)

    def warn_of(self, kind: str, now: float, what: str, advice: str) -> None:
        """For what is no fallback, and so has its own remedy. There must be few kinds."""
        if now < self._quiet_until.get(kind, now):
            self._withheld[kind] += 1
            return
        self._quiet_until[kind] = now + WARNING_INTERVAL_S
        more = self._withheld.pop(kind, 0)
        log.warning("%s. %s%s", what, advice, f" [{more} more like it]" if more else "")
