"""Sends a request's two legs, and decides what happens when one fails."""

import asyncio
import dataclasses
import logging
import re
import time
from dataclasses import dataclass, field

from nixl_connector.router import apis, bodies
from nixl_connector.router.engine import Engine, Rank, State
from nixl_connector.router.errors import ApiError
from nixl_connector.router.fleet import Fleet
from nixl_connector.router.leg import Call, Leg
from nixl_connector.router.metrics import Alone, Metrics
from nixl_connector.router.pool import Affinity
from nixl_connector.router.verdicts import Fault, Retry, judge_decode, judge_prefill

logger = logging.getLogger(__name__)

MAX_PREFILL_FAULTS = 2
MAX_DECODE_FAULTS = 4
MAX_FAILED_LOADS = 2
MAX_DECODE_ENGINES_LOST = 2  # The request may be what kills them.
# How long a prefill leg may outlast the answer. It is nearly done, and its ticket updates the early ticket.
PREFILL_LINGER_S = 2.0
# A decode engine that was sent a prefix longer ago may well have evicted it, and would have to compute it.
CACHED_FOR_S = 300.0


@dataclass(frozen=True)
class Request:
    """A client's request. One that does not generate has no `call.api`, and `data` in place of a `body`."""

    id: str
    call: Call
    body: bodies.Body = field(default_factory=dict)
    data: bytes = b""
    affinity: Affinity = field(default_factory=Affinity)
    earlier_turn: bodies.Ticket | None = None  # For the KV that a decode engine kept from the conversation.
    stored_on: Rank | None = None  # The only one that has the response which the request refers to.


class Dispatch:
    """Sends one client request. The client sees nothing before `run` returns, so a leg can be sent again.

    - If the prefill leg fails, one other prefill engine is tried, and then the request goes without.
    - If the decode leg fails, it goes to another decode engine if one is up.
    - A decode engine's 500 may mean that its load has failed, for which either engine can be to blame. Then
      the prefill engine changes too. If that fails as well, or nothing can change, the request goes without.
    """

    def __init__(self, fleet: Fleet, metrics: Metrics, request: Request) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._request = request
        self._earlier_turn = request.earlier_turn
        self._prefill: Leg | None = None
        self._early_ticket: bodies.Ticket | None = None  # For the present prefill leg, until it proves wrong.
        self._decode: Leg | None = None
        self._decode_rank: Rank | None = None  # Where the next decode leg goes, if that is settled.
        self._alone: Alone | None = None  # Why there will be no more prefill legs.
        self._prefill_faults: list[Fault] = []
        self._decode_faults: list[Fault] = []
        self._failed_sources: list[Engine] = []  # The prefill engine of each load that may have failed.

    async def run(self) -> Leg:
        """Returns the leg whose answer goes to the client."""
        self._alone = self._why_alone()
        while True:
            ticket = await self._get_ticket()
            if isinstance(ticket, Leg):
                return ticket
            decode = self._send_decode(ticket)
            if self._early_ticket and not await self._is_early_ticket_right(decode):
                self._early_ticket = None
            elif (fault := await judge_decode(decode)) is None:
                self._note_answer(decode)
                return decode
            elif not self._recover(decode, fault):
                await decode.begun  # Raises if the engine was lost.
                return decode
            decode.close()

    def abort(self) -> None:
        """Hangs up on both legs."""
        self._drop_prefill()
        if self._decode is not None:
            self._decode.close()

    def finish(self) -> None:
        """Gives an unfinished prefill leg a little longer, once the client has its whole answer."""
        if self._prefill is not None and not self._prefill.has_begun:
            asyncio.get_running_loop().call_later(PREFILL_LINGER_S, self._prefill.close)
            self._prefill = None

    def _why_alone(self) -> Alone | None:
        body, api, prompt = self._request.body, self._request.call.api, self._request.affinity.prompt
        if api is None:
            return None
        if bodies.field(body, "previous_response_id"):
            return Alone.STORED_RESPONSE
        if bodies.needs_whole_prompt(api, body):
            return Alone.NEEDS_WHOLE_PROMPT
        if api is apis.CHAT_BATCH and not self._fleet.settings.concurrent:
            return Alone.SEQUENTIAL_BATCH
        if prompt and (threshold := self._fleet.settings.skip_prefill_below_tokens):
            self._decode_rank = self._pick_decode()
            cached = self._decode_rank.prefixes.pieces_of(prompt, since=time.monotonic() - CACHED_FOR_S)
            if prompt.tokens_after(cached) < threshold:
                return Alone.SHORT_PROMPT
        return None

    async def _get_ticket(self) -> bodies.Ticket | Leg | None:
        """Returns the decode leg's ticket, or else a prefill leg whose refusal goes to the client."""
        while (api := self._request.call.api) and not self._alone:
            prefill = self._prefill or self._send_prefill(api, self._pick_prefill())
            if prefill is None:
                self._alone = Alone.PREFILL_FAILED if self._prefill_faults else Alone.NO_PREFILL_ENGINE
            elif self._early_ticket:
                return self._early_ticket
            elif fault := await judge_prefill(prefill):
                self._prefill_faults.append(fault)
                self._blame(fault)
                self._note_retry(fault, "going on without it")
                self._drop_prefill()
            elif prefill.status != 200:
                return prefill
            elif api is not apis.CHAT_BATCH:
                return prefill.ticket
            elif prefill.rank.early_ticket is None:
                self._alone = Alone.SEQUENTIAL_BATCH
            elif prefill.call.api is api:
                return prefill.rank.early_ticket
            else:  # That leg only fetched the address.
                self._send_prefill(api, prefill.rank)
        return None

    def _pick_prefill(self) -> Rank | None:
        pool = self._fleet.prefill
        failed = [fault.engine for fault in self._prefill_faults]
        if len(failed) >= MAX_PREFILL_FAULTS:
            return None
        if self._can_be_trial() and (trial := pool.pick_for_trial(time.monotonic())):
            return trial
        suspect = [*failed, *self._failed_sources]
        return pool.pick(self._request.affinity, avoid=suspect if pool.has_one_up(avoid=suspect) else failed)

    def _send_prefill(self, api: apis.Api, rank: Rank | None) -> Leg | None:
        if rank is None:
            return None
        call, body = self._request.call, self._request.body
        if (
            api is apis.CHAT_BATCH and rank.early_ticket is None
        ):  # A batch's answer will not tell the address.
            call, body = (
                dataclasses.replace(call, api=apis.CHAT, path=apis.CHAT.path),
                bodies.first_chat(body),
            )
        prefill = self._prefill = Leg(call, rank, bodies.for_prefill(api, body, self._earlier_turn))
        self._earlier_turn = None  # Its hold is released once claimed, so it serves one leg only.
        if prompt := self._request.affinity.prompt:
            rank.prefixes.add(prompt, prefill.sent_at)
        # vLLM 0.32 and earlier ignore the rank header on the Responses API.
        if self._fleet.settings.concurrent and not (api is apis.RESPONSES and len(rank.engine.ranks) > 1):
            prefill.begun.add_done_callback(lambda _: _learn_address(prefill))
            # In the background mode the answer comes before the work, and would end the prefill leg.
            self._early_ticket = None if bodies.field(body, "background") else rank.early_ticket
        return prefill

    def _drop_prefill(self) -> None:
        if self._prefill is not None:
            self._prefill.close()
        self._prefill = self._early_ticket = None

    def _pick_decode(self) -> Rank:
        pool, request = self._fleet.decode, self._request
        if (home := request.stored_on) and home.engine in pool.engines and home.state is not State.SILENT:
            return home
        if self._can_be_trial() and (trial := pool.pick_for_trial(time.monotonic())):
            return trial
        failed = [fault.engine for fault in self._decode_faults]
        rank = pool.pick(request.affinity, avoid=failed) or pool.pick(request.affinity)
        if rank is None:
            raise ApiError(503, "No decode engine is answering.")
        return rank

    def _can_be_trial(self) -> bool:
        """Whether it can show that an engine has recovered. With two in doubt it would clear neither."""
        ranks = (self._decode_rank, self._prefill and self._prefill.rank)
        is_in_doubt = any(rank and rank.state is State.FAILING for rank in ranks)
        return bool(self._request.call.api) and not (
            is_in_doubt or self._prefill_faults or self._decode_faults
        )

    def _send_decode(self, ticket: bodies.Ticket | None) -> Leg:
        request, rank = self._request, self._decode_rank
        if rank is None or rank.state not in (State.UP, State.FAILING):
            rank = self._decode_rank = self._pick_decode()
        data = bodies.for_decode(request.body, ticket) if request.call.api else request.data
        self._decode = Leg(request.call, rank, data)
        return self._decode

    async def _is_early_ticket_right(self, decode: Leg) -> bool:
        """It is not if the prefill fails first, or is not where the decode engine was told."""
        prefill = self._prefill
        assert prefill is not None
        await asyncio.wait([prefill.begun, decode.begun], return_when=asyncio.FIRST_COMPLETED)
        if decode.has_begun or (prefill.has_succeeded and prefill.call.api is apis.CHAT_BATCH):
            return True
        return bodies.early_ticket(prefill.ticket or {}) == self._early_ticket

    def _recover(self, decode: Leg, fault: Fault) -> bool:
        """Prepares the next decode leg. Returns False if there will be none."""
        prefill = None if self._alone else self._prefill
        # That is how a streamed Responses call reports a failed load. If the engine has died, the next leg to
        # it will show that.
        broke_off = bool(prefill and decode.call.api is apis.RESPONSES and decode.has_broken_off)
        faults = self._decode_faults
        faults.append(dataclasses.replace(fault, reason=Retry.ERROR) if broke_off else fault)
        fault = faults[-1]
        can_move = not broke_off and self._fleet.decode.has_one_up(avoid=[one.engine for one in faults])
        may_be_load = prefill is not None and fault.reason is Retry.ERROR
        is_lost = fault.reason in (Retry.LOST, Retry.UNREACHABLE)
        if can_move or not may_be_load:
            self._blame(fault)
        if (
            len(faults) >= MAX_DECODE_FAULTS
            or sum(one.reason is Retry.LOST for one in faults) >= MAX_DECODE_ENGINES_LOST
            or self._request.stored_on
            or not (can_move or may_be_load or (is_lost and len(faults) == 1))
        ):
            return False
        if can_move or is_lost:
            self._decode_rank = None
        how = "sending it again"
        if prefill and may_be_load:
            how += self._replace_ticket(prefill, can_move)
        elif prefill and fault.reason is not Retry.UNREACHABLE and (is_lost or prefill.has_begun):
            self._drop_prefill()  # That engine may have taken the hold, or have released it.
        self._note_retry(fault, how)
        return True

    def _replace_ticket(self, prefill: Leg, can_move: bool) -> str:
        """Decides on the next ticket after a load that may have failed, and says it in words."""
        source = prefill.rank.engine
        is_last_leg = len(self._decode_faults) + 1 >= MAX_DECODE_FAULTS
        if self._early_ticket and not is_last_leg:
            if not can_move:  # An early ticket fails if the prefill engine gets its leg too late.
                self._early_ticket = None
                return " with the real ticket"
            if not prefill.has_begun:
                return ""
        source.note_failure(time.monotonic(), "a decode engine failed a request with its ticket")
        self._failed_sources.append(source)
        self._drop_prefill()
        can_change = can_move or self._fleet.prefill.has_one_up(avoid=self._failed_sources)
        if can_change and not is_last_leg and len(self._failed_sources) < MAX_FAILED_LOADS:
            return " with a new prefill"
        self._alone = Alone.LOAD_FAILED
        return " without a ticket"

    def _blame(self, fault: Fault) -> None:
        """Any client can cause a refusal, so one counts only when another engine has served the request."""
        if self._request.call.api and fault.reason is not Retry.REFUSED:
            fault.engine.note_failure(time.monotonic(), fault.cause)

    def _note_retry(self, fault: Fault, how: str) -> None:
        self._metrics.retries.labels(fault.engine.side, fault.reason).inc()
        if fault.reason is not Retry.REFUSED:
            logger.warning("request %.80r: %s: %s; %s", self._request.id, fault.engine, fault.cause, how)

    def _note_answer(self, decode: Leg) -> None:
        if not (decode.has_succeeded and self._request.call.api):
            return
        now = time.monotonic()
        decode.rank.engine.note_success(decode.sent_at)
        if prompt := self._request.affinity.prompt:
            decode.rank.prefixes.add(prompt, now)
        if self._alone:
            self._metrics.without_prefill.labels(self._alone).inc()
        elif self._prefill:
            self._prefill.rank.engine.note_success(self._prefill.sent_at)
        for fault in self._prefill_faults + self._decode_faults:
            if fault.reason is Retry.REFUSED and self._alone is not Alone.STORED_RESPONSE:
                cause = f"{fault.cause} to a request that another engine served (has it that model and key?)"
                logger.warning("request %.80r: %s: %s", self._request.id, fault.engine, cause)
                fault.engine.note_failure(now, cause)


def _learn_address(prefill: Leg) -> None:
    """Makes the rank's early ticket from the ticket that this leg brought, or drops it if the leg failed."""
    rank, ticket = prefill.rank, prefill.ticket
    if ticket is None:
        # Not for a refusal, or any client could switch the overlap off.
        if prefill.failed or (prefill.has_succeeded and prefill.call.api is not apis.CHAT_BATCH):
            rank.early_ticket = None
    # An id that ends in _dpN is a data-parallel rank's. We can pin a rank only if we know how many there are.
    elif rank.engine.dp_size or not re.search(r"_dp\d+$", str(ticket.get("remote_engine_id"))):
        rank.early_ticket = bodies.early_ticket(ticket)
