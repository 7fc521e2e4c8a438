"""Sends a request's two legs, and decides what happens when one fails."""

import asyncio
import logging
import re
from dataclasses import dataclass, field

from nixl_connector.router import bodies
from nixl_connector.router.errors import ApiError, EngineLost
from nixl_connector.router.leg import Call, Leg
from nixl_connector.router.pool import Engine, Pool, Rank

logger = logging.getLogger(__name__)

MAX_PREFILL_ENGINES = 2
# How long a prefill leg may outlast the answer. It is nearly done, and its ticket updates the early ticket.
PREFILL_LINGER_S = 2.0
_BUSY_STATUSES = (408, 429)


@dataclass(frozen=True)
class Fleet:
    """The engines of both sides. If `concurrent`, a request's two legs may leave together."""

    prefill: Pool
    decode: Pool
    concurrent: bool

    @property
    def engines(self) -> list[Engine]:
        return self.prefill.engines + self.decode.engines


class PrefillFailed(Exception):
    """The prefill leg brought no ticket, through no fault of the client."""


@dataclass
class Dispatch:
    """Sends one client request. The client sees nothing before `run` returns, so a leg can be sent again.

    - If the decode engine fails the request, its load has most likely failed. A leg that had an early ticket
      is sent again with the real one, and a leg that had the real one is sent again with none.
    - If the prefill leg fails, one other prefill engine is tried, and then the request goes without.
    - If the decode engine is lost, the request is sent again only once, as it may be what kills engines.
    """

    fleet: Fleet
    call: Call
    path: str
    body: bodies.Body
    request_id: str
    earlier_turn: bodies.Ticket | None  # For the KV that a decode engine kept from the conversation.
    home: Rank | None  # The decode rank to prefer.
    _failed: list[Engine] = field(default_factory=list)
    _prefill: Leg | None = None
    _decode: Leg | None = None

    async def run(self) -> Leg:
        """Returns the leg whose answer goes to the client."""
        try:
            return await self._attempt()
        except EngineLost as error:
            assert self._decode is not None
            self._warn(self._decode.rank.engine, f"{error.cause}; sending the request again")
        self.abort()
        return await self._attempt()

    def abort(self) -> None:
        """Hangs up on both legs."""
        for leg in (self._prefill, self._decode):
            if leg is not None:
                leg.close()
        self._prefill = self._decode = None

    def finish(self) -> None:
        """Gives an unfinished prefill leg a little longer, once the client has its whole answer."""
        if self._prefill is not None and not self._prefill.begun.done():
            asyncio.get_running_loop().call_later(PREFILL_LINGER_S, self._prefill.close)
            self._prefill = None

    async def _attempt(self) -> Leg:
        while bodies.gains_from_prefill(self.body) and len(self._failed) < MAX_PREFILL_ENGINES:
            rank = self.fleet.prefill.pick(avoid=self._failed)
            if rank is None:
                break
            try:
                if answer := await self._hand_off(rank):
                    return answer
                break
            except PrefillFailed as error:
                self._warn(rank.engine, f"{error}; going on without it")
                self._failed.append(rank.engine)
                rank.early_ticket = None
                self.abort()
        decode = self._send_decode(ticket=None)
        await decode.begun
        return decode

    async def _hand_off(self, rank: Rank) -> Leg | None:
        """Sends both legs. Returns the one that answers the client, or None if the KV could not be used."""
        prefill, early_ticket = self._send_prefill(rank)
        if early_ticket:
            decode = self._send_decode(early_ticket)
            await asyncio.wait([prefill.begun, decode.begun], return_when=asyncio.FIRST_COMPLETED)
            if not decode.begun.done() and bodies.early_ticket(_ticket_of(prefill) or {}) != early_ticket:
                decode.close()  # The prefill has failed, or is not where the decode engine was told.
            # The early ticket fails if the prefill engine gets its leg too late. The real one still works.
            elif await self._answers(decode, otherwise="with the real ticket"):
                return decode
        await asyncio.wait([prefill.begun])
        if 400 <= prefill.status < 500 and prefill.status not in _BUSY_STATUSES and _answered(prefill):
            return prefill
        if (ticket := _ticket_of(prefill)) is None:
            raise PrefillFailed(_why_no_ticket(prefill))
        decode = self._send_decode(ticket)
        return decode if await self._answers(decode, otherwise="without a ticket") else None

    async def _answers(self, decode: Leg, otherwise: str) -> bool:
        """Waits for the decode leg to begin its answer. If it fails, closes it and logs what comes next."""
        try:
            await decode.begun
            if not decode.failed:
                return True
        except EngineLost:
            if not decode.status:  # Else it broke off, as a streamed Responses call does after a failed load.
                raise
        self._warn(decode.rank.engine, f"it failed the request; sending it again {otherwise}")
        decode.close()
        return False

    def _send_prefill(self, rank: Rank) -> tuple[Leg, bodies.Ticket | None]:
        """Starts the prefill leg. Also returns an early ticket if the decode leg may leave at once."""
        body = bodies.for_prefill(self.path, self.body, self.earlier_turn)
        self.earlier_turn = None  # Its hold is released once claimed, so it serves one leg only.
        prefill = self._prefill = Leg(self.call, rank, body)
        # vLLM 0.32 ignores the rank header on the Responses API.
        if not self.fleet.concurrent or (self.path == bodies.RESPONSES and len(rank.engine.ranks) > 1):
            return prefill, None
        prefill.begun.add_done_callback(lambda _: _learn_address(prefill))
        # In the background mode the answer comes before the work, and would end the prefill leg.
        return prefill, None if bodies.field(self.body, "background") else rank.early_ticket

    def _send_decode(self, ticket: bodies.Ticket | None) -> Leg:
        rank = self._decode.rank if self._decode else pick_decode(self.fleet, self.home)
        self._decode = Leg(self.call, rank, bodies.for_decode(self.body, ticket))
        return self._decode

    def _warn(self, engine: Engine, what: str) -> None:
        logger.warning("request %.80r: %s: %s", self.request_id, engine, what)


def pick_decode(fleet: Fleet, home: Rank | None) -> Rank:
    rank = fleet.decode.pick(prefer=home)
    if rank is None:
        raise ApiError(503, "No decode engine is answering.")
    return rank


def _answered(leg: Leg) -> bool:
    return not leg.begun.cancelled() and leg.begun.exception() is None


def _ticket_of(prefill: Leg) -> bodies.Ticket | None:
    if not _answered(prefill) or prefill.status != 200:
        return None
    ticket = bodies.field(bodies.parse_object(prefill.opening) or {}, bodies.PARAMS)
    return ticket if ticket and isinstance(ticket, dict) else None


def _why_no_ticket(prefill: Leg) -> str:
    if not _answered(prefill):
        return "no answer"
    if prefill.status != 200:
        return f"it answered {prefill.status}"
    return "its answer has no ticket (is it paused, or started without --kv-transfer-config?)"


def _learn_address(prefill: Leg) -> None:
    """Makes the rank's early ticket from the ticket that this leg brought."""
    if (ticket := _ticket_of(prefill)) is None:
        return
    # An id that ends in _dpN is a data-parallel rank's. We can pin a rank only if we know how many there are.
    if prefill.rank.engine.dp_size or not re.search(r"_dp\d+$", str(ticket.get("remote_engine_id"))):
        prefill.rank.early_ticket = bodies.early_ticket(ticket)
