"""Hands one fresh prompt from a prefill engine to a decode engine, as a sequential router does."""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from nixl_connector.config import HOST_VARIABLE
from nixl_connector.errors import BadInput
from nixl_connector.fallbacks import Reason
from nixl_connector.handoff.ticket import read_ticket
from nixl_connector.tools.doctor.findings import Finding, Status
from nixl_connector.tools.doctor.fleet import settings
from nixl_connector.tools.doctor.fleet.api import Api, Failure
from nixl_connector.tools.doctor.fleet.counters import Counters, Verdict
from nixl_connector.tools.doctor.fleet.engines import Engine
from nixl_connector.trust import Address

LEG_S = 60.0  # Longer than the default kv_load_timeout, so that the engine names the cause first.
SETTLE_S = 2.0  # The connector's counters can trail the answer.
POLL_S = 0.25
ATTEMPTS = 3
PROMPT_BYTES = 48  # Random ones, in hexadecimal: under 150 tokens, before the template.
NO_SUCH_MODEL = "nixl-connector doctor releases its ticket"


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _Answer(msgspec.Struct):
    usage: _Usage
    prompt_token_ids: list[int] | None = None  # Only of a chat.
    kv_transfer_params: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class _Attempt:
    verdict: Verdict
    tokens: int
    rise: Counters
    source: Address  # The side channel that the ticket names.
    refusal: Failure | None  # Of the decode leg.
    prompts_differ: bool


@dataclass(frozen=True, slots=True)
class Pair:
    prefill: Engine
    decode: Engine

    async def check(self, api: Api) -> Finding:
        """Raises Failure if the prefill engine refuses, or either engine gives no answer."""
        for _ in range(ATTEMPTS):
            try:
                attempt = await self._attempt(api)
            except BadInput as problem:
                message = f"the prefill engine gave no ticket of this connector: {problem}."
                return self.finding(Status.FAIL, message, "Give the engine's own URL, not a router's.")
            if attempt.verdict is not Verdict.UNCLEAR:
                break
        return self._explain(attempt)

    def finding(
        self, status: Status, message: str, remedy: str = "", check: str = "hand-off", **data: str | float
    ) -> Finding:
        where = {"prefill": self.prefill.url, "decode": self.decode.url}
        return Finding(
            check, status, f"{self.prefill.url} to {self.decode.url}: {message}", remedy, where | data
        )

    async def _attempt(self, api: Api) -> _Attempt:
        path, body = self._request()
        leg = body | {"kv_transfer_params": {"do_remote_decode": True}}
        prefilled = await api.json(self.prefill.url, path, _Answer, leg, LEG_S)
        if not (ticket := prefilled.kv_transfer_params):
            raise BadInput("its answer has no kv_transfer_params")
        source, tokens = read_ticket(ticket).address, prefilled.usage.prompt_tokens
        decoded = refusal = rise = None
        try:
            before, leg = await self._counters(api), body | {"kv_transfer_params": ticket}
            try:
                decoded = await api.json(self.decode.url, path, _Answer, leg, LEG_S)
            except Failure as failure:
                if failure.status is None:
                    raise
                refusal = failure
            rise = await self._rise(api, before, tokens)
        finally:
            if decoded is None or rise is None or not rise.proves_load(tokens):
                await _release(api, self.prefill, ticket)
            if decoded is not None and decoded.kv_transfer_params:  # It has kept the conversation.
                await _release(api, self.decode, decoded.kv_transfer_params)
        differ = decoded is not None and decoded.prompt_token_ids != prefilled.prompt_token_ids
        verdict = Verdict.NOT_MOVED if refusal or differ else rise.judge(tokens, str(source))
        return _Attempt(verdict, tokens, rise, source, refusal, differ)

    def _request(self) -> tuple[str, dict[str, Any]]:
        text = secrets.token_bytes(PROMPT_BYTES).hex(" ")
        body = {"model": settings.common_name(self.prefill, self.decode), "max_tokens": 1}
        # The salt keeps even the template's own tokens out of every prefix cache's reach.
        salted = body | {"cache_salt": secrets.token_hex(16), "return_token_ids": True}
        if self.prefill.has_template and self.decode.has_template:
            return "/v1/chat/completions", salted | {"messages": [{"role": "user", "content": text}]}
        return "/v1/completions", salted | {"prompt": text}

    async def _counters(self, api: Api) -> Counters:
        page = await api.text(self.decode.url, "/metrics")
        try:
            return Counters.read(page)
        except (ValueError, KeyError, OverflowError):
            raise Failure(self.decode.url, "/metrics", "did not answer as vLLM does", 200) from None

    async def _rise(self, api: Api, before: Counters, tokens: int) -> Counters:
        """Reads the counters until they prove the load, or have had time to show why there was none."""
        deadline = time.monotonic() + SETTLE_S
        while True:
            rise = (await self._counters(api)).since(before)
            if min(rise.loaded_tokens, rise.computed_tokens) < 0:
                what = "has counters that fell, as when an engine restarts or several share its URL"
                raise Failure(self.decode.url, "/metrics", what, 200)
            if rise.proves_load(tokens) or time.monotonic() >= deadline:
                return rise
            await asyncio.sleep(POLL_S)

    def _explain(self, attempt: _Attempt) -> Finding:
        rise, tokens = attempt.rise, attempt.tokens
        if attempt.verdict is Verdict.MOVED and rise.is_only(tokens):
            message = f"the KV of {rise.loaded_tokens:.0f} of {tokens} tokens moved."
            return self.finding(Status.OK, message, tokens=tokens, loaded_tokens=rise.loaded_tokens)
        if attempt.verdict is Verdict.MOVED:
            return self.finding(Status.OK, "KV moved, amid other traffic.", tokens=tokens)
        if attempt.prompts_differ:
            message = "they turn a chat into different tokens, so its KV cannot be used."
            return self.finding(Status.FAIL, message, settings.SAME_TEMPLATE, "template")
        reasons = ", ".join(reason for reason, _ in rise.fallbacks.most_common())
        see_log = f"Its log has the peer and the remedy of each fallback: look for {attempt.source}."
        if attempt.verdict is Verdict.UNCLEAR:
            message = (
                f"not proven. In each of {ATTEMPTS} tries the decode engine counted a fallback ({reasons}), "
                "and its counters cannot tell whether it was this request's or another's."
            )
            return self.finding(Status.WARN, message, see_log, reason=reasons)
        failed = f"no KV moved, and {attempt.refusal}" if attempt.refusal else "no KV moved"
        if not rise.fallbacks:
            remedy = "It counted no fallback. See its log, and check that its URL is one engine's."
            return self.finding(Status.FAIL, f"{failed}.", remedy)
        if len(rise.fallbacks) > 1:
            message = f"{failed}. Amid other traffic, the decode engine counted {reasons}."
            return self.finding(Status.FAIL, message, see_log, reason=reasons)
        (reason,) = rise.fallbacks
        message = f"{failed}. The decode engine counted `{reason}`"
        if rise.loaded_tokens or rise.computed_tokens > tokens or rise.fallbacks[reason] > 1:
            message += ", though amid other traffic, whose fallback that may be"
        check = "role" if reason is Reason.WRONG_ROLE else "hand-off"
        return self.finding(
            Status.FAIL, f"{message}.", self._remedy(reason, attempt.source), check, reason=reasons
        )

    def _remedy(self, reason: Reason, source: Address) -> str:
        if reason is Reason.WRONG_ROLE:
            return "That engine is a kv_producer. List it under --prefill, or give it kv_consumer or kv_both."
        if reason is Reason.INCOMPATIBLE:
            roots = [engine.models[0].root for engine in (self.prefill, self.decode)]
            models = f"They serve {roots[0]!r} and {roots[1]!r}. " if roots[0] != roots[1] else ""
            return f"{models}The decode engine's log names the setting that differs, and both values."
        # On another host, that address leads nowhere, to another engine, or to the decode engine.
        if source.is_loopback and reason in (Reason.UNREACHABLE, Reason.UNKNOWN, Reason.TRANSPORT):
            return (
                f"The ticket names {source}. Between hosts or containers, set {HOST_VARIABLE} on the prefill "
                f"engine. Otherwise: {reason.advice}"
            )
        return f"The ticket names {source}. {reason.advice}"


async def _release(api: Api, holder: Engine, ticket: dict[str, Any]) -> None:
    """An engine declines the ticket of any request that it refuses, even its own, and that ends the hold."""
    params = ticket | {"do_remote_prefill": True, "do_remote_decode": False}
    body = {"model": NO_SUCH_MODEL, "prompt": "-", "max_tokens": 1, "kv_transfer_params": params}
    with suppress(Failure):
        await api.json(holder.url, "/v1/completions", _Answer, body)
