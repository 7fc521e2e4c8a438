"""Sends a request's two legs, and decides what happens when one fails."""

import asyncio
import dataclasses
import re
import time
from dataclasses import dataclass, field

from nixl_connector.router import apis, bodies
from nixl_connector.router.blame import Faults, engines_of
from nixl_connector.router.engine import Rank, State
from nixl_connector.router.errors import ApiError
from nixl_connector.router.fleet import Fleet
from nixl_connector.router.leg import Call, Leg
from nixl_connector.router.metrics import Alone, Metrics
from nixl_connector.router.pool import Affinity
from nixl_connector.router.verdicts import Fault, Retry, judge_decode, judge_prefill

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
        self._faults = Faults(request.id, counts=request.call.api is not None)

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
        if api is apis.ANTHROPIC and bodies.forces_tool(body):
            return Alone.FORCED_TOOL
        if api is apis.CHAT_BATCH and not self._fleet.settings.concurrent:
            return Alone.SEQUENTIAL_BATCH
        if prompt and (threshold := self._fleet.settings.skip_prefill_below_tokens):
            rank = self._fleet.decode.pick(self._request.affinity)
            cached = rank.prefixes.pieces_of(prompt, since=time.monotonic() - CACHED_FOR_S) if rank else 0
            if prompt.tokens_after(cached) < threshold:
                self._decode_rank = rank if cached else None
                return Alone.SHORT_PROMPT
        return None

    async def _get_ticket(self) -> bodies.Ticket | Leg | None:
        """Returns the decode leg's ticket, or else a prefill leg whose refusal goes to the client."""
        while (api := self._request.call.api) and not self._alone:
            prefill = self._prefill or self._send_prefill(api, self._pick_prefill())
            if prefill is None:
                has_one = self._fleet.prefill.has_one_healthy()
                self._alone = Alone.PREFILL_FAILED if has_one else Alone.NO_PREFILL_ENGINE
            elif self._early_ticket:
                return self._early_ticket
            elif fault := await judge_prefill(prefill):
                self._faults.add(fault)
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
        pool, now = self._fleet.prefill, time.monotonic()
        failed = engines_of(self._faults.prefill)
        if len(failed) >= MAX_PREFILL_FAULTS:
            return None
        if not failed and self._can_be_trial(self._decode_rank) and (trial := pool.pick_for_trial(now)):
            return trial
        suspect = failed + engines_of(self._faults.loads)
        return pool.pick(self._request.affinity, avoid=suspect if pool.has_one_up(avoid=suspect) else failed)

    def _send_prefill(self, api: apis.Api, rank: Rank | None) -> Leg | None:
        if rank is None:
            return None
        call, body = self._request.call, self._request.body
        if api is apis.CHAT_BATCH and rank.early_ticket is None:
            # A batch's answer will not tell the address.
            call = dataclasses.replace(call, api=apis.CHAT, path=apis.CHAT.path)
            body = bodies.first_chat(body)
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
        now = time.monotonic()
        if failed := engines_of(self._faults.decode):
            rank = pool.pick_for_retry(request.affinity, failed, now)
        else:
            can_be_trial = self._can_be_trial(self._prefill.rank if self._prefill else None)
            rank = pool.pick_for_trial(now) if can_be_trial else None
        if (rank := rank or pool.pick(request.affinity)) is None:
            raise ApiError(503, "No decode engine is answering.")
        return rank

    def _can_be_trial(self, partner: Rank | None) -> bool:
        """Whether it can show that an engine has recovered. With two in doubt it would clear neither."""
        is_partner_failing = partner is not None and partner.state is State.FAILING
        return self._request.call.api is not None and not self._faults.decode and not is_partner_failing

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
        if broke_off:
            fault = dataclasses.replace(fault, reason=Retry.ERROR)
        self._faults.add(fault)
        faults = self._faults.decode
        can_move = not broke_off and self._fleet.decode.has_one_up(avoid=engines_of(faults))
        may_be_load = prefill is not None and fault.reason is Retry.ERROR
        is_lost = fault.reason in (Retry.LOST, Retry.UNREACHABLE)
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
        is_last_leg = len(self._faults.decode) + 1 >= MAX_DECODE_FAULTS
        if self._early_ticket and not is_last_leg:
            if not can_move:  # An early ticket fails if the prefill engine gets its leg too late.
                self._early_ticket = None
                return " with the real ticket"
            if not prefill.has_begun:
                return ""
        self._faults.add_load(prefill.rank.engine)
        self._drop_prefill()
        can_change = can_move or self._fleet.prefill.has_one_up(avoid=engines_of(self._faults.loads))
        if can_change and not is_last_leg and len(self._faults.loads) < MAX_FAILED_LOADS:
            return " with a new prefill"
        self._alone = Alone.LOAD_FAILED
        return " without a ticket"

    def _note_retry(self, fault: Fault, how: str) -> None:
        self._metrics.retries.labels(fault.engine.side, fault.reason).inc()
        self._faults.log_retry(fault, how)

    def _note_answer(self, decode: Leg) -> None:
        if not (decode.has_succeeded and self._request.call.api):
            return
        if prompt := self._request.affinity.prompt:
            decode.rank.prefixes.add(prompt, time.monotonic())
        served = [decode]
        if self._alone:
            self._metrics.without_prefill.labels(self._alone).inc()
        elif self._prefill:
            served.append(self._prefill)
        for leg in served:
            leg.rank.engine.note_success(leg.sent_at)
            if self._alone is not Alone.STORED_RESPONSE:  # Every engine but one rightly lacks it.
                self._faults.settle(leg.rank.engine)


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
