"""Sends a request's two legs, and decides what happens when one fails."""

import asyncio
import logging
import re
from dataclasses import dataclass

from nixl_connector.cli.route import bodies
from nixl_connector.cli.route.errors import ApiError, EngineLost
from nixl_connector.cli.route.leg import Call, Leg
from nixl_connector.cli.route.memory import Turn
from nixl_connector.cli.route.pool import Engine, Pool, Rank

logger = logging.getLogger(__name__)

MAX_PREFILL_ENGINES = 2
# How long a prefill leg may outlast the answer. It is nearly done by then, and its ticket is useful.
PREFILL_LINGER_S = 2.0
_BUSY_STATUSES = (408, 429)


@dataclass(frozen=True)
class Fleet:
    prefill: Pool
    decode: Pool
    concurrent: bool

    @property
    def engines(self) -> list[Engine]:
        return self.prefill.engines + self.decode.engines


class PrefillFailed(Exception):
    """The prefill leg brought no ticket, through no fault of the client."""


class Dispatch:
    """One client request. The client sees nothing before `run` returns, so any leg can be sent again.

    A failed prefill leg moves to another prefill engine, then the decode engine computes the prompt.
    A failed decode leg is sent again once only: the request itself may be what kills engines.
    """

    def __init__(self, fleet: Fleet, call: Call, path: str, body: bodies.Body, request_id: str) -> None:
        self._fleet = fleet
        self._call = call
        self._path = path
        self._body = body
        self._request_id = request_id
        self._last_turn: Turn | None = None
        self._home: Rank | None = None
        self._failed: list[Engine] = []
        self._prefill: Leg | None = None
        self._decode: Leg | None = None

    async def run(self, last_turn: Turn | None, home: Rank | None) -> Leg:
        """The leg whose answer goes to the client. `home` is the decode rank to use if it is healthy."""
        self._last_turn, self._home = last_turn, home
        use_prefill = bodies.gains_from_prefill(self._body)
        try:
            leg = await self._attempt(use_prefill)
            if not leg.failed or self._prefill is None:
                return leg
            cause = "it answered with an error"
        except EngineLost as error:
            cause = error.cause
        assert self._decode is not None
        # An engine that took the request and then failed it has most likely failed to load its KV,
        # perhaps from a prefill engine since replaced. A streamed Responses call just breaks off then.
        if self._decode.status and self._prefill is not None:
            self._prefill.rank.early_ticket = None
            self._home, use_prefill = self._decode.rank, False
        how = "" if use_prefill else " without a ticket"
        self._warn(self._decode.rank.engine, f"{cause}; sending the request again{how}")
        self.abort()
        return await self._attempt(use_prefill)

    def abort(self) -> None:
        """Hangs up on both legs."""
        for leg in (self._prefill, self._decode):
            if leg is not None:
                leg.close()
        self._prefill = self._decode = None

    def finish(self) -> None:
        """The client has its whole answer."""
        if self._prefill is not None and not self._prefill.begun.done():
            asyncio.get_running_loop().call_later(PREFILL_LINGER_S, self._prefill.close)
            self._prefill = None

    async def _attempt(self, use_prefill: bool) -> Leg:
        while use_prefill and len(self._failed) < MAX_PREFILL_ENGINES:
            rank = self._fleet.prefill.pick(avoid=self._failed)
            if rank is None:
                break
            try:
                return await self._hand_off(rank)
            except PrefillFailed as error:
                self._warn(rank.engine, f"{error}; going on without it")
                self._failed.append(rank.engine)
                rank.early_ticket = None
                self.abort()
        decode = self._send_decode(ticket=None)
        await decode.begun
        return decode

    async def _hand_off(self, rank: Rank) -> Leg:
        earlier = self._last_turn.ticket if self._last_turn else None
        self._last_turn = None  # Its hold is released once claimed, so it serves one leg only.
        prefill = self._prefill = Leg(self._call, rank, bodies.for_prefill(self._path, self._body, earlier))
        # vLLM 0.32 ignores the rank header on the Responses API.
        pinned = self._path != bodies.RESPONSES or len(rank.engine.ranks) == 1
        if self._fleet.concurrent and pinned:
            prefill.begun.add_done_callback(lambda _: _learn_address(prefill))
        # In the background mode the answer comes before the work, and would end the prefill leg.
        early = rank.early_ticket if pinned and not bodies.field(self._body, "background") else None
        decode = self._send_decode(early) if early else None
        await asyncio.wait(
            [leg.begun for leg in (prefill, decode) if leg], return_when=asyncio.FIRST_COMPLETED
        )
        if decode is None or not decode.begun.done():
            if 400 <= prefill.status < 500 and prefill.status not in _BUSY_STATUSES and _answered(prefill):
                if decode is not None:
                    decode.close()
                return prefill
            ticket = _ticket_of(prefill)
            decode = decode or self._send_decode(ticket)
        await decode.begun
        return decode

    def _send_decode(self, ticket: bodies.Ticket | None) -> Leg:
        rank = pick_decode(self._fleet, self._home)
        self._decode = Leg(self._call, rank, bodies.for_decode(self._body, ticket))
        return self._decode

    def _warn(self, engine: Engine, what: str) -> None:
        logger.warning("request %.80r: %s: %s", self._request_id, engine, what)


def pick_decode(fleet: Fleet, home: Rank | None) -> Rank:
    rank = fleet.decode.pick(prefer=home)
    if rank is None:
        raise ApiError(503, "No decode engine is answering.")
    return rank


def _answered(leg: Leg) -> bool:
    return not leg.begun.cancelled() and leg.begun.exception() is None


def _ticket_of(prefill: Leg) -> bodies.Ticket:
    if not _answered(prefill):
        raise PrefillFailed("no answer")
    if prefill.status != 200:
        raise PrefillFailed(f"it answered {prefill.status}")
    ticket = bodies.field(bodies.parse_object(prefill.opening) or {}, bodies.PARAMS)
    if not ticket or not isinstance(ticket, dict):
        raise PrefillFailed("its answer has no ticket (was it started with --kv-transfer-config?)")
    return ticket


def _learn_address(prefill: Leg) -> None:
    try:
        ticket = _ticket_of(prefill)
    except PrefillFailed:
        return
    # vLLM marks the ids of data-parallel ranks. Without their number we cannot pin one.
    if prefill.rank.engine.dp_size or not re.search(r"_dp\d+$", str(ticket.get("remote_engine_id"))):
        prefill.rank.early_ticket = bodies.early_ticket(ticket)
