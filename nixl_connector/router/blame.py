"""The faults that one request has met, and which engines they count against. No I/O."""

import logging
from dataclasses import dataclass, field

from nixl_connector.router.engine import Engine
from nixl_connector.router.verdicts import Fault, Retry

logger = logging.getLogger(__name__)

# Any client can cause these, as by a wrong model or an image that cannot be fetched.
_MAY_BE_THE_REQUESTS = (Retry.REFUSED, Retry.ERROR, Retry.NO_TICKET)


@dataclass
class Faults:
    """One that the request may have caused counts only once another engine has done better."""

    request_id: str
    counts: bool  # Only a request that generates says anything about an engine.
    prefill: list[Fault] = field(default_factory=list)
    decode: list[Fault] = field(default_factory=list)
    loads: list[Fault] = field(default_factory=list)  # Of the prefill engine of each that may have failed.

    def add(self, fault: Fault) -> None:
        (self.prefill if fault.engine.side == "prefill" else self.decode).append(fault)
        if self.counts:
            fault.engine.faulted_at = fault.at
            if fault.reason not in _MAY_BE_THE_REQUESTS:
                fault.engine.note_failure(fault.at, fault.cause)

    def add_load(self, source: Engine) -> None:
        self.loads.append(Fault(source, Retry.ERROR, "a decode engine failed with its ticket"))

    def log_retry(self, fault: Fault, how: str) -> None:
        if fault.reason is not Retry.REFUSED:  # Or a client without a key could fill the log.
            self._warn(fault, f"; {how}")

    def settle(self, server: Engine) -> None:
        """This engine has served the request, so the others of its side had no excuse."""
        for fault in self.prefill + self.loads + self.decode:
            is_other = fault.engine.side == server.side and fault.engine is not server
            if is_other and fault.reason in _MAY_BE_THE_REQUESTS:
                fault.engine.note_failure(fault.at, fault.cause)
                if fault.reason is Retry.REFUSED:
                    self._warn(fault, ", unlike another engine. Check its served names and its API key")

    def _warn(self, fault: Fault, rest: str) -> None:
        logger.warning("request %.80r: %s: %s%s", self.request_id, fault.engine, fault.cause, rest)


def engines_of(faults: list[Fault]) -> list[Engine]:
    return [fault.engine for fault in faults]
