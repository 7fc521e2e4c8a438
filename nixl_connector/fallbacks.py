"""Why a request did not get its KV from a peer, and what the operator can do about it."""

from collections import Counter
from enum import StrEnum

from nixl_connector.log import log, printable

WARNING_INTERVAL_S = 10.0


class Reason(StrEnum):
    """The values travel in messages and label the fallback counter."""

    BAD_TICKET = "bad_ticket"
    UNTRUSTED = "untrusted"
    WRONG_ROLE = "wrong_role"
    UNREACHABLE = "unreachable"
    INCOMPATIBLE = "incompatible"
    UNKNOWN = "unknown"
    MISMATCH = "mismatch"
    EXPIRED = "expired"
    EVICTED = "evicted"
    ABORTED = "aborted"
    PREEMPTED = "preempted"
    RESET = "reset"
    WEIGHTS = "weights"
    TIMEOUT = "timeout"
    PEER_LOST = "peer_lost"
    PEER_STALLED = "peer_stalled"
    TRANSPORT = "transport"
    CHECKSUM = "checksum"
    OVERLOADED = "overloaded"
    INTERNAL = "internal"

    @classmethod
    def _missing_(cls, value: object) -> "Reason":
        """A later release may give a reason that this one lacks. Its message must still be read."""
        return cls.UNKNOWN

    @property
    def advice(self) -> str:
        return _ADVICE[self]

    @property
    def is_failure(self) -> bool:
        """Whether `kv_load_failure_policy` applies. The rest are the operator's own doing, and recompute."""
        return self not in (Reason.RESET, Reason.WEIGHTS)


_ADVICE = {
    Reason.BAD_TICKET: "The router must pass on the prefill engine's kv_transfer_params unchanged, "
    "and both engines must run this connector.",
    Reason.UNTRUSTED: "Give both engines the same NIXL_CONNECTOR_SECRET, or list the peer in allowed_peers.",
    Reason.WRONG_ROLE: "A kv_producer loads no KV: send the request to a decode engine, or use kv_both.",
    Reason.UNREACHABLE: "Check that the peer runs, that its VLLM_NIXL_SIDE_CHANNEL_HOST can be reached from "
    "here, and that both engines have the same NIXL_CONNECTOR_SECRET.",
    Reason.INCOMPATIBLE: "Start both engines with the same value.",
    Reason.UNKNOWN: "The ticket was used already, or the prefill ran on another engine or rank.",
    Reason.MISMATCH: "Send both legs the same prompt, media, LoRA and cache_salt.",
    Reason.EXPIRED: "Send the decode leg sooner, or raise kv_lease_duration on the prefill engine.",
    Reason.EVICTED: "The peer needed the memory. Send the decode leg sooner, or raise kv_grace_period there.",
    Reason.ABORTED: "The request was aborted on the peer: see its log.",
    Reason.PREEMPTED: "The peer is short of KV cache: give it more, or send it fewer requests at once.",
    Reason.RESET: "A cache was reset or an engine paused; no action is needed.",
    Reason.WEIGHTS: "Finish the weight update on every engine and reset their prefix caches.",
    Reason.TIMEOUT: "Check the peer and the network, or raise kv_load_timeout.",
    Reason.PEER_LOST: "The peer stopped or restarted: see its log.",
    Reason.PEER_STALLED: "The peer has left earlier writes unfinished. Revive it or end it.",
    Reason.TRANSPORT: "Run `nixl-connector doctor --peer HOST:PORT`, and check UCX_TLS and UCX_NET_DEVICES.",
    Reason.CHECKSUM: "Bytes changed on the way. Run `nixl-connector conformance` across this link.",
    Reason.OVERLOADED: "A limit on peers or open hand-offs was reached: spread the load over more engines.",
    Reason.INTERNAL: "This is a bug in nixl-connector: please report it with the traceback in the log.",
}


class Warnings:
    """Logs a reason with its remedy, but not more than once in an interval: clients can set the rate."""

    def __init__(self) -> None:
        self._quiet_until: dict[Reason, float] = {}
        self._withheld: Counter[Reason] = Counter()

    def warn(self, reason: Reason, now: float, what: str, detail: str = "") -> None:
        if now < self._quiet_until.get(reason, now):
            self._withheld[reason] += 1
            return
        self._quiet_until[reason] = now + WARNING_INTERVAL_S
        more = self._withheld.pop(reason, 0)
        cause = f"{reason}: {printable(detail)}" if detail else reason
        log.warning("%s (%s). %s%s", what, cause, reason.advice, f" [{more} more like it]" if more else "")
